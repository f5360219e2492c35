"""e-prop (Bellec et al. 2020): a run of a network that differentiates to the rule's gradient, not to BPTT's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp

from ..batch import Inputs
from ..circuit.core import INPUT, Block, Circuit, Port, Runner, Span, State, Trace, pass_on
from ..circuit.terms import Dense, Plastic, Route, Sparse
from ..errors import InputError
from . import eligibility
from .select import Backend

_OTHERWISE = 'rule="bptt" can train it.'


def on(backend: Backend) -> Backend:
    """The back end that runs as this one does, and differentiates to the rule's gradient."""
    if backend.run_by_traces is None:
        return Backend(backend.name, partial(_run, eligibility.run, backend.run))
    return backend._replace(run=partial(_run, backend.run_by_traces, backend.run))


def _run(by_traces: Runner, as_usual: Runner, circuit: Circuit, inputs: Inputs, state: State, span: Span) -> Trace:
    """The rule filters every trace with the readout's decay.

    Filtering the loss's slope backward through the readout gives the same sum, for any readout cell and with memory the
    size of the outputs. So the readouts are cut off, and differentiated as usual; the rest ends in their currents.
    """
    check(circuit)
    readouts = _readouts(circuit)
    late = {name for index in readouts for name in circuit.blocks[index].outputs}
    feeders = {index: _feeder(circuit.blocks[index], late) for index in readouts}
    currents = [name for feeder in feeders.values() for name in feeder.outputs]
    kept = (*currents, *(name for name in (*circuit.outputs, *circuit.recorded) if name not in late))
    body = replace(
        circuit,
        blocks=tuple(feeders.get(index, block) for index, block in enumerate(circuit.blocks)),
        outputs=kept[:1],
        recorded=kept,
        counted=tuple(name for name in circuit.counted if name not in late),
    )
    first = State(tuple(() if index in feeders else own for index, own in enumerate(state.blocks)), state.lines)
    _, counts, signals, last = by_traces(body, inputs, first, span)
    if not readouts:
        return Trace.of(circuit, signals, counts, last)

    drives = jnp.concatenate([signals[name] for name in currents], axis=-1)
    starts = accumulate((body.widths()[name] for name in currents), initial=0)
    tail = Circuit(
        drives.shape[-1],
        tuple(_fed(circuit.blocks[index], late, starts) for index in readouts),
        outputs=(),
        counted=tuple(name for name in circuit.counted if name in late),
        recorded=tuple(name for name in dict.fromkeys((*circuit.outputs, *circuit.recorded)) if name in late),
        dtype=circuit.dtype,
    )
    end = as_usual(tail, drives, State(tuple(state.blocks[index] for index in readouts), {}), span)
    states = dict(enumerate(last.blocks)) | dict(zip(readouts, end.state.blocks, strict=True))
    return Trace.of(circuit, signals | end.signals, counts | end.counts, State(tuple(states.values()), last.lines))


def check(circuit: Circuit) -> None:
    """Raise an ``InputError`` that says why, unless e-prop can train this circuit."""
    if any(isinstance(term, Plastic) for term in circuit.terms()):
        raise InputError(f'rule="eprop" has no trace for plastic weights, which change within a trial. {_OTHERWISE}')
    if circuit.norms:
        raise InputError(f'rule="eprop" learns step by step, and batch norm needs all the steps first. {_OTHERWISE}')
    for block in circuit.blocks:
        for term in block.terms():
            if (jax.tree.leaves(term) and type(term) not in (Dense, Sparse)) or block.stateful():
                what = f"a {type(term).__name__.lower()}" if term.reach == term.delay else "a delay for each neuron"
                raise InputError(
                    f'rule="eprop" keeps a trace for each weight of a matrix, but {term.source!r} is sent '
                    f"through {what}. {_OTHERWISE}"
                )
    if unheard := _unheard(circuit):
        raise InputError(
            f'rule="eprop" sends the error back within one step, but {unheard[0]!r} reaches no output without a '
            f"delay, so it would never learn. Give it a projection with no delay to an output, or else {_OTHERWISE}"
        )


def _unheard(circuit: Circuit) -> list[str]:
    """The blocks with weights that no learning signal reaches, each by its first signal."""
    heard = set(circuit.outputs)
    unheard = []
    for block in circuit.blocks[::-1]:
        if heard & set(block.outputs):
            heard |= {term.source or INPUT for term in block.terms() if term.delay == 0}
        elif any(jax.tree.leaves(term) for term in block.terms()):
            unheard.append(block.outputs[0])
    return unheard


def _readouts(circuit: Circuit) -> list[int]:
    """The blocks whose signals go to the outputs alone: straight, or through blocks that only scale or drop them."""
    found: list[int] = []
    for index, block in reversed(list(enumerate(circuit.blocks))):
        readers = [
            (place, term)
            for place, reader in enumerate(circuit.blocks)
            for term in reader.terms()
            if term.source in block.outputs
        ]
        only_passed_on = all(
            place in found and not circuit.blocks[place].rest and not jax.tree.leaves(term) and term.delay == 0
            for place, term in readers
        )
        if block.ports and only_passed_on and (readers or set(block.outputs) & set(circuit.outputs)):
            found.insert(0, index)
    return found


def _feeder(readout: Block, late: set[str]) -> Block:
    """A block that sends what reaches a readout's ports from before the readouts."""
    ports = tuple(Port(tuple(t for t in port.terms if t.source not in late), port.bias) for port in readout.ports)
    names = tuple(f"port {place} of {readout.outputs[0]}" for place in range(len(ports)))
    return Block(pass_on, readout.width, names, ports)


def _fed(readout: Block, late: set[str], starts: Iterator[int]) -> Block:
    """The readout, with what its feeder sends taken from the input: for each port, from the next of these channels."""
    fed = [(port, Route(INPUT, ((next(starts), 0, readout.width),))) for port in readout.ports]
    return replace(readout, ports=tuple(Port((own, *(t for t in port.terms if t.source in late))) for port, own in fed))
