"""A user's network run a step at a time, under ``bm.for_loop``."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...backends.circuit import Span
from ...backends.draws import Moment
from ...backends.loop import for_loop
from ...backends.simulate import Chunking
from ...batch import as_floats
from ...errors import InputError
from ..mode import Mode
from . import chance, graph
from .step import Seen, Step

Advance = Callable[[Any, jax.Array, jax.Array, jax.Array], tuple[Any, Seen]]
"""From (what is carried, the step's number, the (B, F) input, which trials are alive) to the next and what is seen."""


class Run(NamedTuple):
    """The result of a run, zero past each trial's length. The lists are by population."""

    outputs: jax.Array  # (T, B, K).
    counts: list[jax.Array]  # Each (B, H).
    spikes: list[jax.Array]  # Each (T, B, H); empty unless asked for.
    voltages: list[jax.Array | None]  # Likewise.


class Carry(NamedTuple):
    state: list[jax.Array]
    written: list[jax.Array]  # The weights that the step changes.


def dense(inputs: Any) -> jax.Array:
    """Inputs in any stored form as (T, B, F). Bytes stay bytes, and become floats a step at a time."""
    return inputs if isinstance(inputs, jax.Array) else as_floats(inputs)


def rest(step: Step, parameters: Sequence[Any], keys: jax.Array) -> Carry:
    given = dict(zip(step.parameters, parameters, strict=True))
    given |= chance.drawn(graph.ancestors(step.results.rest), step.keys, Moment(jnp.int32(-1), keys))
    state = graph.evaluate(step.results.rest, given)
    written = [parameters[i] for i in step.written()]
    return jax.tree.map(_strong, Carry(state, written))


def stepper(step: Step, parameters: Sequence[Any], keys: jax.Array) -> Advance:
    """The traced step as a pure function of a ``Carry``."""
    results = step.results
    written = step.written()
    wanted = (results.state, [results.weights[i] for i in written], results.seen, results.effects)
    nodes = graph.ancestors(wanted)

    def advance(carry: Carry, time: jax.Array, x: jax.Array, alive: jax.Array) -> tuple[Carry, Seen]:
        given = dict(zip(step.parameters, parameters, strict=True))
        given |= zip([*step.state, *(step.weights[i] for i in written)], [*carry.state, *carry.written], strict=True)
        given |= {step.time: time, step.input: x.astype(step.input.dtype), step.alive: alive}
        state, changed, seen, _ = graph.evaluate(wanted, given | chance.drawn(nodes, step.keys, Moment(time, keys)))
        changed = [jnp.where(alive.any(), new, old) for new, old in zip(changed, carry.written, strict=True)]
        return jax.tree.map(_strong, Carry(state, changed)), seen

    return advance


def run(
    advance: Advance,
    carry: Any,
    inputs: jax.Array,
    span: Span,
    counts: list[jax.Array],
    mode: Mode,
) -> tuple[Any, Run]:
    """Take every step of (T, B, F) inputs, and add each population's spikes to ``counts``."""
    chunking = mode.chunking

    def body(carried: tuple, time: jax.Array, x: jax.Array) -> tuple[tuple, tuple]:
        alive = time < span.lengths

        def while_alive(values: jax.Array) -> jax.Array:
            return jnp.where(alive.reshape(-1, *[1] * (values.ndim - 1)), as_floats(values), 0)

        carry, seen = advance(carried[0], time, while_alive(x), alive)
        seen = jax.tree.map(while_alive, seen)
        counts = [count + spikes for count, spikes in zip(carried[1], seen.spikes, strict=True)]
        spikes = seen.spikes if mode.record or mode.voltages else []
        return (carry, counts), (seen.output, spikes, seen.voltages if mode.voltages else [])

    def chunk(carried: tuple, times: jax.Array, xs: jax.Array) -> tuple[tuple, tuple]:
        carry = jax.tree.map(lambda value: _carried(chunking, value, times[0]), carried[0])
        return for_loop(body, (carry, carried[1]), (times, xs))

    size = chunking.size(span.steps)
    if size == span.steps:
        (carry, counts), kept = for_loop(body, (carry, counts), (span.moment().times, inputs))
    else:
        parts = chunking.split(inputs)
        times = jnp.arange(len(parts) * size, dtype=jnp.int32).reshape(-1, size)
        (carry, counts), kept = for_loop(
            jax.checkpoint(chunk, prevent_cse=False) if chunking.remat else chunk, (carry, counts), (times, parts)
        )
        kept = jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:])[: span.steps], kept)
    return carry, Run(kept[0], counts, *kept[1:])


def run_step(step: Step, parameters: Sequence[Any], inputs: jax.Array, span: Span, mode: Mode) -> tuple[Carry, Run]:
    """Run a traced step from rest."""
    counts = [jnp.zeros(node.shape, node.dtype) for node in step.results.seen.spikes]
    return run(stepper(step, parameters, span.keys), rest(step, parameters, span.keys), inputs, span, counts, mode)


class Stream:
    """``y = stream(x)`` takes one step's (B, F) inputs and gives its (B, K) outputs, as NumPy arrays.

    Args:
        prepare: from (B, F) to the step, its parameters and the trials' keys.
        substeps: how many of the network's steps each input lasts.
    """

    def __init__(self, prepare: Callable[[int, int], tuple[Step, list[Any], jax.Array]], substeps: int) -> None:
        self._prepare = prepare
        self._substeps = substeps
        self._compiled: dict[tuple[int, ...], tuple[Any, Callable[..., Any]]] = {}
        self.reset()

    def reset(self) -> None:
        """Go back to rest. The next input may hold another number of trials."""
        self._shape: tuple[int, ...] | None = None

    def __call__(self, x: Any) -> np.ndarray:
        x = np.asarray(x, float)
        if x.ndim != 2:
            raise InputError(f"A stream takes one step of shape (trials, channels), not {x.shape}.")
        if not np.isfinite(x).all():
            raise InputError("This step's inputs are not all finite. The stream is as it was.")
        if self._shape is None:
            if x.shape not in self._compiled:
                self._compiled[x.shape] = self._compile(*x.shape)
            self._carried, self._advance = self._compiled[x.shape]
            self._shape = x.shape
        if x.shape != self._shape:
            raise InputError(
                f"This stream takes steps of shape {self._shape}, not {x.shape}. For others, call reset()."
            )
        self._carried, y = self._advance(self._carried, x)
        return np.array(y)

    def _compile(self, trials: int, channels: int) -> tuple[Any, Callable[..., Any]]:
        step, parameters, keys = self._prepare(trials, channels)
        advance = stepper(step, parameters, keys)

        def hold(carried: tuple[Carry, jax.Array], x: jax.Array) -> tuple[tuple[Carry, jax.Array], jax.Array]:
            def substep(carried: tuple[Carry, jax.Array], _: None) -> tuple[tuple[Carry, jax.Array], jax.Array]:
                carry, seen = advance(*carried, x, jnp.ones(trials, bool))
                return (carry, carried[1] + 1), seen.output

            carried, outputs = jax.lax.scan(substep, carried, length=self._substeps)
            return carried, outputs[-1].reshape(trials, -1)

        return jax.jit(lambda: (rest(step, parameters, keys), jnp.int32(0)))(), jax.jit(hold)


def _carried(chunking: Chunking, value: jax.Array, start: jax.Array) -> jax.Array:
    return value if graph.is_key(value) else chunking.carried(value, start)


def _strong(value: Any) -> jax.Array:
    """A weakly typed array would not match the loop's carry."""
    return value if graph.is_key(value) else jax.lax.convert_element_type(value, value.dtype)
