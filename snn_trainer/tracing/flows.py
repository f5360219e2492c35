"""What a step computes for one trial, as flat vectors: halfway between a graph of arrays and a Circuit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..circuit.dataflow import Node
from ..circuit.terms import Clock, Term
from .operations import number

Values = Mapping[Node, jax.Array]
"""The arrays that depend on parameters alone."""


class ConstantSlice(NamedTuple):
    """``vector[receivers] += node.ravel()[senders]``, for a node that is the same at every step."""

    node: Node
    senders: np.ndarray
    receivers: np.ndarray


@dataclass(eq=False)
class PendingTerm:
    """A term that has yet to learn the name of its source, its delay, the value of its ``weights``, and the names of
    the flows that it has ``watched``. A plastic one's weights are that ``state`` of the step.
    """

    source: "Flow | None"
    make: Callable[..., Term]
    weights: Node | tuple[Node, ...] | None = None
    watched: list["Flow"] = field(default_factory=list)
    state: int | None = None


@dataclass(eq=False)
class Flow:
    """``width`` numbers for each trial and step. Booleans and integers travel as floats."""

    width: int

    @property
    def is_known(self) -> bool:
        """Whether it follows from parameters and the time alone, so that any block can work it out for itself."""
        return False

    def reads(self) -> list["Flow"]:
        """What it is made from within the step."""
        return []


@dataclass(eq=False)
class Input(Flow):
    """The network's input."""


@dataclass(eq=False)
class StateRead(Flow):
    """A state, or one row of a delay's buffer, as the step finds it.

    Attributes:
        state, trial_axis, places: where it lies among the step's states.
        starts_at_zero: whether that is certain.
        new: what the step leaves in it.
    """

    state: int
    trial_axis: int | None
    places: np.ndarray
    starts_at_zero: bool
    new: Flow = field(init=False)

    def take(self, states: Sequence[jax.Array], trials: int, dtype: Any) -> jax.Array:
        """Its (trials, width) values."""
        values = jnp.asarray(states[self.state], dtype)
        rows = values[None] if self.trial_axis is None else jnp.moveaxis(values, self.trial_axis, 0)
        return jnp.broadcast_to(taken(rows.reshape(len(rows), -1), self.places), (trials, self.width))


@dataclass(eq=False)
class Fixed(Flow):
    """The same at every step and in every trial."""

    slices: list[ConstantSlice]

    @property
    def is_known(self) -> bool:
        return True

    def number(self) -> float | None:
        return number(self.slices[0].node) if len(self.slices) == 1 else None


@dataclass(eq=False)
class Sum(Flow):
    """A port: terms, and a bias."""

    terms: list[PendingTerm]
    slices: list[ConstantSlice] = field(default_factory=list)

    def reads(self) -> list[Flow]:
        return [flow for pending in self.terms for flow in (pending.source, *pending.watched) if flow is not None]


@dataclass(eq=False)
class Time(Sum):
    terms: list[PendingTerm] = field(default_factory=lambda: [PendingTerm(None, lambda *_: Clock())])

    @property
    def is_known(self) -> bool:
        return True


@dataclass(eq=False)
class Operation(Flow):
    """An elementwise operation; a plain copy where ``node`` is None."""

    node: Node | None
    operands: list[Flow]

    def __post_init__(self) -> None:
        self._is_known = self.node is not None and all(operand.is_known for operand in self.operands)

    @property
    def is_known(self) -> bool:
        return self._is_known

    def reads(self) -> list[Flow]:
        return self.operands

    def compute(self, operands: Sequence[Any]) -> jax.Array:
        if self.node is None:
            return operands[0]
        shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
        typed = (jnp.asarray(x).astype(source.dtype) for x, source in zip(operands, self.node.inputs, strict=True))
        return self.node.compute(*(jnp.broadcast_to(x, shape) for x in typed))[self.node.index]


def copy_of(flow: Flow) -> Operation:
    return Operation(flow.width, None, [flow])


def vector(slices: Sequence[ConstantSlice], width: int, values: Values, dtype: Any) -> jax.Array:
    parts = [taken(jnp.ravel(values[piece.node]).astype(dtype), piece.senders) for piece in slices]
    total = jnp.zeros(width, dtype)
    for piece, part in zip(slices, parts, strict=True):
        total = total + part if is_range(piece.receivers, width) else total.at[piece.receivers].add(part)
    return total


def taken(values: jax.Array, places: np.ndarray) -> jax.Array:
    """``values[..., places]``, as a slice or a broadcast where it is one."""
    first = int(places[0])
    if is_range(places - first, len(places)):
        return values[..., first : first + len(places)]
    if (places == first).all():
        return jnp.broadcast_to(values[..., first : first + 1], (*values.shape[:-1], len(places)))
    return values[..., places]


def is_range(places: np.ndarray, width: int) -> bool:
    return np.array_equal(places, np.arange(width))
