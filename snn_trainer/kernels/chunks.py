"""Long trials, run a chunk at a time on any back end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from ..batch import SpikeList
from ..errors import InputError, whole_number
from . import draws
from .chain import Link, Result, Runner, Span


@dataclass(frozen=True)
class Chunking:
    """Keep only every ``remat``-th state for the backward pass; cut the gradient every ``truncate`` steps."""

    remat: int | None = None
    truncate: int | None = None

    def __post_init__(self) -> None:
        for name, steps in vars(self).items():
            if steps is not None:
                whole_number(f"{name}, which counts steps,", steps)
        if self.remat and self.truncate and self.truncate % self.remat:
            raise InputError(f"truncate={self.truncate} must be a multiple of remat={self.remat}.")

    def size(self, steps: int) -> int:
        return min(self.remat or self.truncate or steps, steps)

    def split(self, inputs: jax.Array) -> jax.Array:
        """(T, ...) as (chunks, size, ...), with zeros after the end."""
        size = self.size(len(inputs))
        padded = jnp.pad(inputs, [(0, -len(inputs) % size)] + [(0, 0)] * (inputs.ndim - 1))
        return padded.reshape(-1, size, *inputs.shape[1:])

    def carried(self, value: jax.Array, start: jax.Array) -> jax.Array:
        """A state as it enters the chunk that begins at ``start``."""
        if self.truncate is None:
            return value
        return jnp.where(start % self.truncate == 0, jax.lax.stop_gradient(value), value)


def run(runner: Runner, links: Sequence[Link], inputs: Any, span: Span, chunking: Chunking) -> Result:
    """Run whole trials from rest."""
    rest = [link.rest(len(span.lengths)) for link in links]
    size = chunking.size(span.steps)
    if size == span.steps:
        return runner(links, inputs, rest, span)
    listed = isinstance(inputs, SpikeList)

    def advance(carry: tuple, chunk: tuple) -> tuple[tuple, jax.Array]:
        (counts, states), (start, part) = carry, chunk
        states = jax.tree.map(lambda value: chunking.carried(value, start), states)
        result = runner(links, inputs if listed else part, states, span._replace(start=start, steps=size))
        return (jax.tree.map(jnp.add, counts, result.counts), result.states), result.outputs

    (counts, states), outputs = jax.lax.scan(
        jax.checkpoint(advance, prevent_cse=False) if chunking.remat else advance,
        ([jnp.zeros_like(state[0]) for state in rest], rest),
        (jnp.arange(0, span.steps, size, dtype=jnp.int32), None if listed else chunking.split(inputs)),
    )
    return Result(outputs.reshape(-1, *outputs.shape[2:])[: span.steps], counts, states)


def run_each(runner: Runner, links: Sequence[Link], inputs: Any, span: Span, chunking: Chunking) -> list[jax.Array]:
    """Like ``run``, but a layer at a time, for each one's outputs before its dropout."""
    outputs = []
    for link in links:
        kind = link.kind
        inputs = run(runner, [replace(link, kind=replace(kind, dropout=0.0))], inputs, span, chunking).outputs
        outputs.append(inputs)
        if kind.dropout:
            inputs = draws.dropped(inputs, kind.dropout, kind.position, span)
    return outputs
