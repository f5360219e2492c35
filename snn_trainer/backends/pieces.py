"""A circuit cut into pieces that run one after another, each through all steps of all trials.

There are two reasons to cut. Batch norm needs the whole of a signal before anything may read it. And what follows from
still inputs alone is the same at every step, so it makes a first piece, which takes one step.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..batch import Inputs, StillInputs, as_floats
from ..circuit.core import INPUT, Block, Circuit, Norm, Port, Span, State, Trace, pass_on
from ..circuit.plan import plan, sent_by
from ..circuit.terms import Filter, Route, Term
from ..errors import InputError
from .cpu import slabs

_STILL = -1  # The number of the piece that takes one step.
_DATA = f"{INPUT}:imported"


class Statistics(NamedTuple):
    """Of each channel of a signal, over the ``samples`` values that lie inside the trials."""

    mean: jax.Array
    variance: jax.Array
    samples: jax.Array


def run_in_pieces(
    run: Callable[..., Trace],
    circuit: Circuit,
    inputs: Inputs,
    span: Span,
    state: State | None = None,
    isolates_channels: bool = False,
) -> tuple[Trace, dict[str, Statistics]]:
    """Whole trials, and the statistics of the circuit's ``norms``.

    Args:
        run: takes a piece, its inputs, its span and ``state=``, as ``simulate`` does.
        state: the first one, for a circuit without norms. By default it is the rest.
        isolates_channels: gives a piece of their own to the wide blocks after a norm whose channels keep to
            themselves, so that the CPU's kernels can run those in slabs.
    """
    kept = (*circuit.outputs, *circuit.recorded)
    still: set[str] = set()
    if isinstance(inputs, StillInputs) and INPUT not in (*kept, *circuit.counted):
        divided, found = _with_still_products(circuit)
        if found and (state is None or state.lines.keys().isdisjoint([INPUT, *found])):
            circuit, still = divided, found
    if not still and not circuit.norms:
        return run(circuit, inputs, span, state=state), {}

    piece_of = piece_numbers(circuit, still, isolates_channels)
    norms = {norm.signal: norm for norm in circuit.norms}
    known: dict[str, Inputs] = {INPUT: inputs}
    counts: dict[str, jax.Array] = {}
    statistics: dict[str, Statistics] = {}
    for number in sorted(set(piece_of)):
        blocks = [block for block, own in zip(circuit.blocks, piece_of, strict=True) if own == number]
        read_later = _read_by([block for block, own in zip(circuit.blocks, piece_of, strict=True) if own > number])
        sent = [name for block in blocks for name in block.outputs]
        wanted = tuple(name for name in sent if name in kept or name in read_later)
        counted = tuple(name for name in circuit.counted if name in sent)
        blocks = [_standardising(block, norms, statistics) for block in blocks]
        imported = [name for name in _read_by(blocks) if name not in sent] or [INPUT]
        sizes = [len(norms[name].scale) if name in norms else known[name].shape[2] for name in imported]
        parts = math.gcd(*sizes) if number > 0 and number % 2 else 1
        blocks, fed = _fed(blocks, {name: known[name] for name in imported}, parts)
        piece = Circuit(fed.shape[2], tuple(blocks), (), counted, wanted, circuit.dtype)
        if number == _STILL:
            assert isinstance(fed, StillInputs)
            trace = run(piece, fed.frame[None], span._replace(steps=1))
            known |= {name: replace(fed, frame=values[0]) for name, values in trace.signals.items()}
        else:
            trace = run(piece, fed, span, state=None if state is None else _state_of(blocks, state))
            known |= trace.signals
        counts |= trace.counts
        statistics |= {name: _statistics(known[name], len(norms[name].scale), span) for name in sent if name in norms}
    return Trace.of(circuit, {name: as_floats(known[name]) for name in kept}, counts, None), statistics


def piece_numbers(circuit: Circuit, still: Collection[str] = (), isolates_channels: bool = False) -> list[int]:
    """For each block, the first piece in which it can run: a later one than any signal that it reads standardised.

    The odd pieces are those whose channels are isolated.
    """
    normed = {norm.signal for norm in circuit.norms}
    ready: dict[str, int] = {}
    numbers = [0] * len(circuit.blocks)
    for stage in plan(circuit):
        sent = sent_by(circuit, stage)
        blocks = [circuit.blocks[index] for index in stage]
        read = _read_by(blocks)
        if looped := normed.intersection(sent, read):
            raise InputError(
                f"Batch norm needs all the steps of its input first, but {min(looped).partition(':')[0]} lies in a "
                "loop, so its input depends on its result. Put the norm on a projection that enters the loop."
            )
        number = max([0, *(ready.get(name, 0) for name in read)])
        if any(name in still for name in sent):
            number = _STILL
        elif isolates_channels and all(term.keeps_to_channels for block in blocks for term in block.terms()):
            number |= not normed.isdisjoint(read) and blocks[0].width > 2 * slabs.WIDEST
        else:
            number += number % 2
        ready |= {name: number + (name in normed) for name in sent}
        for index in stage:
            numbers[index] = number
    return numbers


def _state_of(blocks: list[Block], whole: State) -> State:
    """For the one piece that holds all the blocks with a state."""
    states = filter(None, whole.blocks)
    return State(tuple(next(states) if block.rest or block.stateful() else () for block in blocks), whole.lines)


def _read_by(blocks: list[Block]) -> list[str]:
    """The input, if they read it, comes first."""
    names = {name for block in blocks for term in block.terms() for name in (term.source, *term.watched) if name}
    return sorted(names, key=lambda name: (name != INPUT, name))


def _with_still_products(circuit: Circuit) -> tuple[Circuit, set[str]]:
    """The circuit with a block for each product of a still signal, and the signals that blocks send still."""
    returned = {*circuit.outputs, *circuit.recorded, *circuit.counted}
    normed = {norm.signal for norm in circuit.norms}
    still = {INPUT}
    blocks: list[Block] = []

    def is_still(term: Term) -> bool:
        return term.source in still - normed and term.reach == 0 and type(term).rest is Term.rest

    def taken_out(term: Term, width: int) -> Term:
        if term.weights is None or not is_still(term):
            return term
        name = f"{INPUT}:product {len(blocks)}"
        blocks.append(Block(pass_on, width, (name,), (Port((term,)),)))
        still.add(name)
        return Route.whole(name, width)

    for block in circuit.blocks:
        if not block.rest and returned.isdisjoint(block.outputs) and all(map(is_still, block.terms())):
            still.update(block.outputs)
        else:
            ports = (replace(own, terms=tuple(taken_out(x, block.width) for x in own.terms)) for own in block.ports)
            block = replace(block, ports=tuple(ports))
        blocks.append(block)
    return replace(circuit, blocks=tuple(blocks)), still - {INPUT}


def _statistics(signal: Inputs, channels: int, span: Span) -> Statistics:
    """A still signal's one frame counts once for each of its trial's steps."""
    alive = span.alive()
    values, weights = (signal.frame, alive.sum(0)) if isinstance(signal, StillInputs) else (as_floats(signal), alive)
    values = values.reshape(weights.size, channels, -1)
    weights = weights.reshape(-1, 1).astype(values.dtype)
    count = weights.sum() * values.shape[2]
    return Statistics(*_moments(values, weights / jnp.maximum(count, 1)), count)


@jax.custom_jvp
def _moments(values: jax.Array, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean and variance, from (rows, channels, neurons) values and the (rows, 1) share of each."""
    mean = (shares * values.sum(2)).sum(0)
    return mean, (shares * ((values - mean[:, None]) ** 2).sum(2)).sum(0)


@_moments.defjvp
def _moments_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Written out, so that the deviations need not be stored."""
    values, shares = primals
    mean, variance = _moments(values, shares)
    d_mean, d_squares = ((shares * x.sum(2)).sum(0) for x in (tangents[0], values * tangents[0]))
    return (mean, variance), (d_mean, 2 * (d_squares - mean * d_mean))


def _standardising(block: Block, norms: Mapping[str, Norm], statistics: Mapping[str, Statistics]) -> Block:
    """The block with each norm as one factor a neuron and a part of its bias, so that the kernels apply it."""

    def standardising(port: Port) -> Port:
        terms, bias = list(port.terms), port.bias
        for place, term in enumerate(terms):
            if term.source in norms:
                mean, variance, _ = statistics[term.source]
                affine = norms[term.source].affine(mean, variance)
                factors, shifts = (jnp.repeat(values, block.width // len(mean)) for values in affine)
                terms[place] = Filter(term.source, factors[None])
                bias = shifts if bias is None else bias + shifts
        return Port(tuple(terms), bias)

    return replace(block, ports=tuple(map(standardising, block.ports)))


def _fed(blocks: list[Block], imports: Mapping[str, Inputs], parts: int) -> tuple[list[Block], Inputs]:
    """Blocks that find these signals in their input, and that input, in which their ``parts`` take turns."""
    (name, first), *others = imports.items()
    if not others and (name == INPUT or not any(block.stateful() for block in blocks)):
        return [block.reading({name: INPUT}) for block in blocks], first
    readers = []
    total = sum(signal.shape[2] for signal in imports.values())
    start = 0
    for name, signal in imports.items():
        width = signal.shape[2]
        runs = tuple(((part * total + start) // parts, part * width // parts, width // parts) for part in range(parts))
        readers.append(Block(pass_on, width, (_DATA if name == INPUT else name,), (Port((Route(INPUT, runs),)),)))
        start += width

    def side_by_side(arrays: list[Any]) -> jax.Array:
        in_parts = [as_floats(values).reshape(*values.shape[:-1], parts, -1) for values in arrays]
        return jnp.concatenate(in_parts, axis=-1).reshape(*arrays[0].shape[:-1], total)

    stills = [signal for signal in imports.values() if isinstance(signal, StillInputs)]
    joined: Inputs
    if len(stills) == len(imports):
        joined = replace(stills[0], frame=side_by_side([signal.frame for signal in stills]))
    else:
        joined = side_by_side(list(imports.values()))
    return readers + [block.reading({INPUT: _DATA}) for block in blocks], joined
