"""Products by wide, sparse inputs in plain JAX, worked out a spike at a time before the time loop begins."""

from dataclasses import replace
from typing import TypeGuard

import jax
import jax.numpy as jnp

from ..batch import SpikeList
from ..circuit.core import INPUT, Circuit
from ..circuit.terms import Dense, Route, Term
from .cpu.runner import threads

_SPIKES_AT_ONCE = 4096
_SPIKE_COST = 4  # XLA adds a spike's row on one core, in the time that a dense product takes for this many channels.
_STEP_COST = 14  # Storing a step's sums and their gradient takes as long as this many spikes.


def break_even(circuit: Circuit) -> float:
    """The spikes a step below which ``premultiplied`` is the quicker. 0 unless only products read the inputs."""
    readers = [term for term in circuit.terms() if term.source == INPUT]
    is_returned = INPUT in (*circuit.outputs, *circuit.counted, *circuit.recorded)
    if is_returned or not readers or not all(map(_is_input_product, readers)):
        return 0.0
    return max(circuit.channels / (_SPIKE_COST * threads()) - _STEP_COST, 0.0)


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
