"""The reference back end: each layer's input product for all steps at once, then a scan over its cell."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..batch import as_floats
from . import draws
from .chain import Link, Result, Span, State

TimeLoop = Callable[[Link, jax.Array, State, Span], tuple[State, jax.Array]]
"""From a layer's (steps, B, H) currents to its last state and its outputs, which may hold anything past a length."""


def scan_cell(link: Link, currents: jax.Array, state: State, span: Span) -> tuple[State, jax.Array]:
    # On a GPU every iteration costs a launch; on a CPU, unrolling only slows the compile.
    return jax.lax.scan(link.step, state, currents, unroll=1 if jax.default_backend() == "cpu" else 8)


def run(
    links: Sequence[Link], inputs: Any, states: Sequence[State], span: Span, time_loop: TimeLoop = scan_cell
) -> Result:
    alive = span.alive()
    signal = jnp.where(alive, as_floats(inputs), 0).astype(links[0].weights.dtype)
    counts, last_states = [], []
    for link, state in zip(links, states, strict=True):
        kind = link.kind
        currents = signal @ link.weights + link.bias
        if kind.noise:
            currents += kind.noise * draws.normal(kind.position, span, link.size)
        state, signal = time_loop(link, currents, state, span)
        signal = jnp.where(alive, signal, 0)
        counts.append(signal.sum(0))
        last_states.append(state)
        if kind.dropout:
            signal = draws.dropped(signal, kind.dropout, kind.position, span)
    return Result(signal, counts, last_states)


def trace(link: Link, inputs: jax.Array, span: Span) -> tuple[jax.Array, dict[str, jax.Array]]:
    """A layer's outputs and each state variable at every step, from rest and without noise."""

    def step(state: State, current: jax.Array) -> tuple[State, tuple[jax.Array, dict[str, jax.Array]]]:
        state, output = link.step(state, current)
        return state, (output, dict(zip(link.kind.cell.state, state, strict=False)))

    currents = inputs.astype(link.weights.dtype) @ link.weights + link.bias
    traces = jax.lax.scan(step, link.rest(inputs.shape[1]), currents)[1]
    return jax.tree.map(lambda values: jnp.where(span.alive(), values, 0), traces)
