"""The Circuit: all that a back end sees of a network. It is a plain value, and a pytree of its weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .draws import Moment
from .terms import Term, static

INPUT = "input"
"""The name of the signal that carries a circuit's inputs."""

Arrays = tuple[jax.Array, ...]
Function = Callable[[Arrays, Arrays, Arrays], tuple[Sequence[Any], Sequence[Any]]]
"""From (constants, state, ports) to (next state, outputs). It is pure, closes over no array, and treats each neuron
alone, so that it can be traced with arrays of any one shape."""


class UnavailableError(Exception):
    """The native back end cannot run this network here. The message says why."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Port:
    """One input of a block, such as a current: ``bias``, (width,) if given, plus each term in turn."""

    terms: tuple[Term, ...]
    bias: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Block:
    """An elementwise function of ``width`` neurons, with any number of ports, states and outputs.

    Attributes:
        outputs: the names of the signals that it sends, unique in the circuit.
        constants: each (width,), and the same at every step.
        rest: each state's first value, a number or (width,).
        label: what a message calls the function, such as "LIF.step".
    """

    function: Function = static()
    width: int = static()
    outputs: tuple[str, ...] = static()
    ports: tuple[Port, ...] = field()  # type: ignore[misc]
    constants: Arrays = ()
    rest: tuple[Any, ...] = ()
    label: str = static(default="The network")

    def terms(self) -> Iterator[Term]:
        return (term for port in self.ports for term in port.terms)

    def step(self, state: Arrays, ports: Arrays, like: jax.Array) -> tuple[Arrays, Arrays]:
        """The next state and the outputs, each with the shape and type of ``like``."""

        def alike(values: Sequence[Any]) -> Arrays:
            return tuple(jnp.broadcast_to(jnp.asarray(value, like.dtype), like.shape) for value in values)

        after, outputs = self.function(self.constants, state, alike(ports))
        return alike(after), alike(outputs)


class State(NamedTuple):
    """All that a circuit carries from one step to the next."""

    blocks: tuple[Arrays, ...]  # For each block, one (B, width) array a state.
    lines: dict[str, jax.Array]  # For each delayed signal, (depth, B, width): row k was sent k + 1 steps ago.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Circuit:
    """Blocks that step in order, and exchange signals through their ports' terms.

    Attributes:
        channels: the width of the signal ``INPUT``.
        outputs: the signals that stand side by side in a Trace's outputs.
        counted, recorded: the signals that a Trace sums over time, and those that it keeps whole.
        dtype: of every signal and state.
    """

    channels: int = static()
    blocks: tuple[Block, ...] = field()  # type: ignore[misc]
    outputs: tuple[str, ...] = static()
    counted: tuple[str, ...] = static(default=())
    recorded: tuple[str, ...] = static(default=())
    dtype: str = static(default="float32")

    def widths(self) -> dict[str, int]:
        """Each signal's, in the order in which they are sent."""
        return {INPUT: self.channels} | {name: block.width for block in self.blocks for name in block.outputs}

    def depths(self) -> dict[str, int]:
        """For each signal that is read late, the furthest step back."""
        depths: dict[str, int] = {}
        for block in self.blocks:
            for term in block.terms():
                if term.source is not None and term.reach:
                    depths[term.source] = max(term.reach, depths.get(term.source, 0))
        return depths

    def rest(self, trials: int) -> State:
        """The state before the first step. Nothing has been sent yet."""
        widths = self.widths()
        blocks = tuple(
            tuple(jnp.full((trials, block.width), value, self.dtype) for value in block.rest) for block in self.blocks
        )
        lines = {name: jnp.zeros((depth, trials, widths[name]), self.dtype) for name, depth in self.depths().items()}
        return State(blocks, lines)


class Span(NamedTuple):
    """Steps ``start`` to ``start + steps`` of a batch."""

    start: Any
    steps: int
    lengths: jax.Array  # int32 (B,), counted from step 0.
    keys: jax.Array  # uint32 (B,), which seed each trial's draws.

    def moment(self) -> Moment:
        return Moment(self.start + jnp.arange(self.steps, dtype=jnp.int32), self.keys)

    def alive(self) -> jax.Array:
        """Bool (steps, B, 1)."""
        return (self.moment().times[:, None] < self.lengths)[..., None]


class Trace(NamedTuple):
    """The result of a run. Signals are zero past each trial's length."""

    outputs: jax.Array  # (steps, B, K).
    counts: dict[str, jax.Array]  # Each counted signal's (B, width).
    signals: dict[str, jax.Array]  # Each recorded signal's (steps, B, width).
    state: State  # Meaningless for trials that have ended.

    @classmethod
    def of(
        cls, circuit: Circuit, signals: Mapping[str, jax.Array], counts: dict[str, jax.Array], state: State
    ) -> "Trace":
        outputs = jnp.concatenate([signals[name] for name in circuit.outputs], axis=-1)
        return cls(outputs, counts, {name: signals[name] for name in circuit.recorded}, state)


Runner = Callable[[Circuit, Any, State, Span], Trace]
"""A back end's run over a span. The inputs are the span's own (steps, B, F), or the whole batch's ``SpikeList``."""
