"""Products by wide, sparse inputs in plain JAX, worked out a spike at a time before the time loop begins."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from ..batch import SpikeList
from ..circuit.core import INPUT, Circuit
from ..circuit.terms import Dense, Route, Term
from . import timings
from .cpu.runner import threads

_SPIKES_AT_ONCE = 4096
_WORTH_TIMING = 2**14  # Weights. A dense product by fewer is a small part of a step.
_TIMED_STEPS = _TIMED_TRIALS = 64
_TIMED_DENSITY = 1 / 16
_MARGIN = 0.75  # The dense product is the safe choice, and a timing may be off.


def break_even(circuit: Circuit) -> float:
    """The spikes a step below which ``premultiplied`` is the quicker. 0 unless only products read the inputs.

    That depends on the processor and its cores, so it is timed, once for each power of two of the sizes.
    """
    readers = [term for term in circuit.terms() if term.source == INPUT]
    is_returned = INPUT in (*circuit.outputs, *circuit.counted, *circuit.recorded)
    if is_returned or not readers or not all(map(_is_input_product, readers)):
        return 0.0
    sizes = circuit.channels, sum(term.weights.shape[1] for term in readers)
    if math.prod(sizes) < _WORTH_TIMING:
        return 0.0
    channels, width = (min(2 ** round(math.log2(size)), 1024) for size in sizes)
    identity = f"sparse inputs {channels} {width} {threads()}"
    return circuit.channels * timings.measured(identity, lambda: _even_density(channels, width))


def _even_density(channels: int, width: int) -> float:
    """From the time that a loop and its gradient take: with a dense product, with next to no spikes, and with some."""

    def dense(weights: jax.Array, inputs: jax.Array) -> jax.Array:
        return _integrated(lambda x: x.astype(weights.dtype) @ weights, inputs, width)

    def listed(weights: jax.Array, spikes: SpikeList) -> jax.Array:
        return _integrated(lambda sums: sums, _product(spikes, weights), width)

    def spikes(count: int) -> SpikeList:
        positions = np.random.default_rng(0).integers(_TIMED_STEPS * channels, size=(_TIMED_TRIALS, count))
        return SpikeList(np.sort(positions).astype(np.int32), _TIMED_STEPS, channels)

    weights = np.full((channels, width), 0.01, np.float32)
    as_dense = timings.seconds(
        jax.value_and_grad(dense), weights, np.ones((_TIMED_STEPS, _TIMED_TRIALS, channels), np.uint8)
    )
    counts = 1, math.ceil(_TIMED_DENSITY * _TIMED_STEPS * channels)
    fixed, some = (timings.seconds(jax.value_and_grad(listed), weights, spikes(count)) for count in counts)
    return _TIMED_DENSITY * max(_MARGIN * as_dense - fixed, 0) / max(some - fixed, 0.1 * some)


def _integrated(current: Callable[[jax.Array], jax.Array], inputs: jax.Array, width: int) -> jax.Array:
    first = jnp.zeros((inputs.shape[1], width), jnp.float32)
    return jax.lax.scan(lambda v, x: (0.9 * v + current(x), None), first, inputs)[0].sum()


def premultiplied(circuit: Circuit, spikes: SpikeList) -> tuple[Circuit, jax.Array]:
    """A circuit that does the same when it is fed the products, side by side, and those (T, B, width) products."""
    matrices: list[jax.Array] = []

    def fed(term: Term) -> Term:
        if not _is_input_product(term):
            return term
        first = sum(matrix.shape[1] for matrix in matrices)
        matrices.append(term.weights)
        return Route(INPUT, ((first, 0, term.weights.shape[1]),))

    blocks = tuple(
        replace(block, ports=tuple(replace(port, terms=tuple(map(fed, port.terms))) for port in block.ports))
        for block in circuit.blocks
    )
    weights = jnp.concatenate(matrices, axis=1)
    return replace(circuit, channels=weights.shape[1], blocks=blocks), _product(spikes, weights)


def _is_input_product(term: Term) -> TypeGuard[Dense]:
    return type(term) is Dense and term.source == INPUT and term.delay == 0


def _product(spikes: SpikeList, weights: jax.Array) -> jax.Array:
    steps, trials, channels = spikes.shape
    step, channel = jnp.divmod(spikes.positions, channels)
    row = jnp.minimum(step, steps) * trials + jnp.arange(trials)[:, None]  # Past the end for what only fills up.

    def in_pieces(indices: jax.Array, filler: int) -> jax.Array:
        padding = (0, -indices.size % _SPIKES_AT_ONCE)
        return jnp.pad(indices.ravel(), padding, constant_values=filler).reshape(-1, _SPIKES_AT_ONCE)

    def add(sums: jax.Array, piece: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        rows, channels = piece
        return sums.at[rows].add(weights[channels], mode="drop"), None

    empty = jnp.zeros((steps * trials, weights.shape[1]), weights.dtype)
    sums, _ = jax.lax.scan(add, empty, (in_pieces(row, len(empty)), in_pieces(channel, 0)))
    return sums.reshape(steps, trials, -1)
