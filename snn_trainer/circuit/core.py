"""The Circuit: all that a back end sees of a network. It is a plain value, and a pytree of its weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from .draws import Moment
from .terms import Plastic, Term, static

INPUT = "input"
"""The name of the signal that carries a circuit's inputs."""

PORT = "port"
"""The name under which a checkpoint can keep the sums in the ports."""

Arrays = tuple[jax.Array, ...]
Signals = dict[str, jax.Array]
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

    def stateful(self) -> list[Term]:
        return [term for term in self.terms() if type(term).rest is not Term.rest]

    def reading(self, sources: Mapping[str, str]) -> "Block":
        """The block with other signals in the place of some that its terms read."""

        def rewired(term: Any) -> Term:
            return replace(term, source=sources[term.source]) if term.source in sources else term

        return replace(self, ports=tuple(replace(port, terms=tuple(map(rewired, port.terms))) for port in self.ports))

    def sums(self, past: Callable[[str, int], jax.Array], moment: Moment, states: Arrays = ()) -> Arrays:
        """Each port's sum, which may need broadcasting to the block's shape. ``states`` are those of its terms."""
        acting = {id(term): term.at(state) for term, state in zip(self.stateful(), states, strict=True)}
        values = []
        for port in self.ports:
            total: Any = 0.0 if port.bias is None else port.bias
            for term in port.terms:
                total = total + acting.get(id(term), term)(partial(past, term.source), moment, self.width)
            values.append(total)
        return tuple(values)

    def step(self, state: Arrays, ports: Arrays, like: jax.Array) -> tuple[Arrays, Arrays]:
        """The next state and the outputs, each with the shape and type of ``like``."""

        def alike(values: Sequence[Any]) -> Arrays:
            return tuple(jnp.broadcast_to(jnp.asarray(value, like.dtype), like.shape) for value in values)

        after, outputs = self.function(self.constants, state, alike(ports))
        return alike(after), alike(outputs)


def pass_on(constants: Arrays, state: Arrays, ports: Arrays) -> tuple[Arrays, Arrays]:
    """The function of a block that sends what its ports hold."""
    return (), ports


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """Says that a signal is standardised over all steps and trials, and multiplied by one ``scale`` a channel.

    Only a whole ``Route`` with no delay may read that signal.
    """

    signal: str = static()
    scale: jax.Array = field()  # type: ignore[misc]

    def affine(self, mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each channel's factor, and what is then added."""
        factors = self.scale * jax.lax.rsqrt(variance + 1e-5)
        return factors, -mean * factors


class State(NamedTuple):
    """All that a circuit carries from one step to the next."""

    blocks: tuple[Arrays, ...]  # For each block, one (B, width) array a state, and then the states of its terms.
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
        norms: they reach across trials and steps, so no back end runs them: ``backends/pieces.py`` cuts the circuit.
    """

    channels: int = static()
    blocks: tuple[Block, ...] = field()  # type: ignore[misc]
    outputs: tuple[str, ...] = static()
    counted: tuple[str, ...] = static(default=())
    recorded: tuple[str, ...] = static(default=())
    dtype: str = static(default="float32")
    norms: tuple[Norm, ...] = ()

    def terms(self) -> Iterator[Term]:
        return (term for block in self.blocks for term in block.terms())

    def stateful(self) -> list[Term]:
        return [term for block in self.blocks for term in block.stateful()]

    def refuse_stateful_terms(self) -> None:
        for term in self.stateful():
            if isinstance(term, Plastic):
                raise UnavailableError("it has plastic weights, which change within a trial")
            raise UnavailableError(f"the term {type(term).__name__} has a state of its own")

    def widths(self) -> dict[str, int]:
        """Each signal's, in the order in which they are sent."""
        return {INPUT: self.channels} | {name: block.width for block in self.blocks for name in block.outputs}

    def depths(self) -> dict[str, int]:
        """For each signal that is read late, the furthest step back."""
        depths: dict[str, int] = {}
        for term in self.terms():
            if term.reach:
                depths[term.source] = max(term.reach, depths.get(term.source, 0))
        return depths

    def no_counts(self, trials: int) -> Signals:
        widths = self.widths()
        return {name: jnp.zeros((trials, widths[name]), self.dtype) for name in self.counted}

    def rest(self, trials: int) -> State:
        """The state before the first step. Nothing has been sent yet."""
        widths = self.widths()
        blocks: Any = tuple(
            tuple(jnp.full((trials, block.width), value, self.dtype) for value in block.rest)
            + tuple(term.rest(trials) for term in block.stateful())
            for block in self.blocks
        )
        lines = {name: jnp.zeros((depth, trials, widths[name]), self.dtype) for name, depth in self.depths().items()}
        return State(blocks, lines)

    def step(self, state: State, x: jax.Array, moment: Moment, alive: jax.Array) -> tuple[State, Signals]:
        """The circuit's meaning: one step from (B, channels) inputs, and every signal that is sent in it."""
        return step_blocks(self.blocks, state, {INPUT: x.astype(self.dtype)}, moment, self.dtype)


def step_blocks(
    blocks: Sequence[Block], state: State, signals: Signals, moment: Moment, dtype: DTypeLike
) -> tuple[State, Signals]:
    """One step of some blocks, given this step's (B, width) signals from elsewhere. Returns every signal."""
    sent = dict(signals)

    def past(source: str, ago: int) -> jax.Array:
        return state.lines[source][ago - 1] if ago else sent[source]

    def advanced(block: Block, of_terms: Arrays, is_first: bool) -> Arrays:
        """Its terms' states, once those have advanced that do so before the block steps, or else the others."""
        return tuple(
            term.advance(before, partial(past, term.source), sent) if term.changes_first == is_first else before
            for term, before in zip(block.stateful(), of_terms, strict=True)
        )

    stepped = []
    for block, own in zip(blocks, state.blocks, strict=True):
        of_terms = advanced(block, own[len(block.rest) :], is_first=True)
        ports = tuple(checkpoint_name(value, PORT) for value in block.sums(past, moment, of_terms))
        after, outputs = block.step(own[: len(block.rest)], ports, jnp.zeros((len(moment.keys), block.width), dtype))
        stepped.append((block, after, of_terms))
        sent.update(zip(block.outputs, outputs, strict=True))
    states = []
    for block, after, of_terms in stepped:
        of_terms = advanced(block, of_terms, is_first=False)
        states.append(after + of_terms)
        for term, own_state in zip(block.stateful(), of_terms, strict=True):
            if term.shown:
                sent[term.shown] = term.at(own_state).weights.reshape(len(own_state), -1)
    lines = {name: jnp.concatenate([sent[name][None], line[:-1]]) for name, line in state.lines.items()}
    return State(tuple(states), lines), sent


class Program(Protocol):
    """What can be stepped: a Circuit, or the step of a network that no Circuit can hold."""

    @property
    def outputs(self) -> tuple[str, ...]: ...

    @property
    def recorded(self) -> tuple[str, ...]: ...

    def no_counts(self, trials: int) -> Signals: ...

    def step(self, state: Any, x: jax.Array, moment: Moment, alive: jax.Array) -> tuple[Any, Signals]: ...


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
    state: Any  # Meaningless for trials that have ended.

    @classmethod
    def of(cls, circuit: Program, signals: Signals, counts: Signals, state: object) -> "Trace":
        outputs: Any = [signals[name] for name in circuit.outputs] or None  # A simulation may keep spikes alone.
        return cls(
            outputs and jnp.concatenate(outputs, axis=-1),
            counts,
            {name: signals[name] for name in circuit.recorded},
            state,
        )


Runner = Callable[[Any, Any, Any, Span], Trace]
"""A back end's run of a program, from a state. The inputs are the span's own, or the batch's ``SpikeList``."""
