"""e-prop (Bellec et al. 2020): a run of a network that differentiates to the rule's gradient, not to BPTT's."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from ..circuit.core import INPUT, Block, Circuit, Port, Span, State, Trace, pass_on
from ..circuit.terms import Dense, Plastic, Sparse
from ..errors import InputError
from . import eligibility, staged

_OTHERWISE = 'rule="bptt" can train it.'


def run(circuit: Circuit, inputs: jax.Array, state: State, span: Span) -> Trace:
    """A ``Runner``.

    The rule filters every trace with the readout's decay. Filtering the loss's slope backward through the readout
    gives the same sum, for any readout cell and with memory the size of the outputs. So the readouts are cut off, and
    differentiated as usual; the rest of the circuit ends in their currents.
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
    _, counts, signals, last = eligibility.run(body, inputs, first, span.moment(), span.lengths)
    if not readouts:
        return Trace.of(circuit, signals, counts, last)

    cells = tuple(_keeping_only(circuit.blocks[index], late) for index in readouts)
    drives = tuple(tuple(signals[name] for name in feeder.outputs) for feeder in feeders.values())
    ended, sent = staged.scan(cells, drives, State(tuple(state.blocks[index] for index in readouts), {}), span)
    signals = signals | {name: jnp.where(span.alive(), values, 0) for name, values in sent.items()}
    counts = {name: signals[name].sum(0) if name in late else counts[name] for name in circuit.counted}
    states = dict(enumerate(last.blocks)) | dict(zip(readouts, ended.blocks, strict=True))
    return Trace.of(circuit, signals, counts, State(tuple(states.values()), last.lines))


def check(circuit: Circuit) -> None:
    """Raise an ``InputError`` that says why, unless e-prop can train this circuit."""
    if any(isinstance(term, Plastic) for term in circuit.terms()):
        raise InputError(f'rule="eprop" has no trace for plastic weights, which change within a trial. {_OTHERWISE}')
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


def _keeping_only(readout: Block, late: set[str]) -> Block:
    """The readout without what its feeder sends."""
    return replace(readout, ports=tuple(Port(tuple(t for t in p.terms if t.source in late)) for p in readout.ports))
