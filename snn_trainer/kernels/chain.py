"""The terms that every back end shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ..cells import Cell

State = tuple[jax.Array, ...]
"""One (B, H) array for each of the cell's state variables; then, in a recurrent layer, the last output."""


@dataclass(frozen=True, eq=False)
class Kind:
    """What is fixed about a layer when the step is compiled."""

    cell: Cell
    position: int  # In the network; tells the layers' random draws apart.
    noise: float = 0.0  # Standard deviation, added to the current.
    dropout: float = 0.0  # On the output that goes to the next layer.

    def _identity(self) -> tuple:
        return id(self.cell), self.position, self.noise, self.dropout  # A user's cell need not be hashable.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kind) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Link:
    """One layer of a chain: ``current = x @ weights + bias + last_output @ recurrent``, then the cell."""

    weights: jax.Array
    bias: jax.Array
    recurrent: jax.Array | None
    constants: dict[str, jax.Array]  # Each (H,).
    kind: Kind = field(metadata={"static": True})

    @property
    def size(self) -> int:
        return self.weights.shape[1]

    def rest(self, trials: int) -> State:
        values = [*self.kind.cell.state.values(), *([] if self.recurrent is None else [0.0])]
        return tuple(jnp.full((trials, self.size), value, self.weights.dtype) for value in values)

    def step(self, state: State, current: jax.Array) -> tuple[State, jax.Array]:
        """One step, given the current from the layer before."""
        names = self.kind.cell.state
        if self.recurrent is not None:
            current = current + state[-1] @ self.recurrent
        after, output = self.kind.cell.step(self.constants, dict(zip(names, state, strict=False)), current)
        *values, output = (
            jnp.broadcast_to(jnp.asarray(value, current.dtype), current.shape)
            for value in (*(after[name] for name in names), output)
        )
        return (*values, *([] if self.recurrent is None else [output])), output


class Span(NamedTuple):
    """Steps ``start`` to ``start + steps`` of a batch."""

    start: Any
    steps: int
    lengths: jax.Array  # (B,), counted from step 0.
    keys: jax.Array  # uint32 (B,), which seed each trial's dropout and noise.

    def times(self) -> jax.Array:
        return self.start + jnp.arange(self.steps, dtype=jnp.int32)

    def alive(self) -> jax.Array:
        """Bool (steps, B, 1)."""
        return (self.times()[:, None] < self.lengths)[..., None]


class Result(NamedTuple):
    outputs: jax.Array  # The last layer's (steps, B, H), after dropout; zero past each length.
    counts: list[jax.Array]  # Each layer's outputs before dropout, summed over time: (B, H).
    states: list[State]  # Meaningless for trials that have ended.


class Runner(Protocol):
    def __call__(self, links: Sequence[Link], inputs: Any, states: Sequence[State], span: Span) -> Result:
        """Run over a span. ``inputs`` is the span's own (steps, B, F), or the whole batch's ``SpikeList``."""
