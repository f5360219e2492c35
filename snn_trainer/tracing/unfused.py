"""A user's step as a ``Program``, for what no Circuit can hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..backends.loop import run_steps
from ..backends.select import Backend
from ..backends.simulate import simulate
from ..batch import Inputs
from ..circuit import dataflow
from ..circuit.core import Signals, Span, Trace
from ..circuit.draws import Moment
from ..circuit.terms import static
from ..networks.mode import Mode, state_signal
from . import chance
from .step import Observed, TracedStep

OUTPUT = ":output"
UNFUSED = Backend("loop", run_steps)


class Carry(NamedTuple):
    state: list[jax.Array]
    written: list[jax.Array]  # The weights that the step changes.


def rest(step: TracedStep, parameters: Sequence[Any], keys: jax.Array) -> Carry:
    given = dict(zip(step.parameters, parameters, strict=True))
    given |= chance.drawn(dataflow.ancestors(step.results.rest), step.keys, Moment(jnp.int32(-1), keys))
    state = dataflow.evaluate(step.results.rest, given)
    return jax.tree.map(_strong, Carry(state, [parameters[i] for i in step.written()]))


def run(step: TracedStep, parameters: Sequence[Any], inputs: Inputs, span: Span, mode: Mode) -> Trace:
    """Run a traced step from rest."""
    program = Unfused(step, parameters, recorded(mode, step.populations, step.kept))
    return simulate(UNFUSED, program, inputs, span, state=rest(step, parameters, span.keys), chunking=mode.chunking)


def recorded(mode: Mode, populations: Sequence[str], states: Sequence[str]) -> tuple[str, ...]:
    """The signals to keep."""
    return (*(populations if mode.record else ()), *map(state_signal, states))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unfused:
    """The traced operations, one after another."""

    traced: TracedStep = static()
    parameters: Sequence[Any] = ()
    recorded: tuple[str, ...] = static(default=())
    outputs = (OUTPUT,)

    def no_counts(self, trials: int) -> Signals:
        spikes = zip(self.traced.populations, self.traced.results.seen.spikes, strict=True)
        return {name: jnp.zeros(node.shape, node.dtype) for name, node in spikes}

    def step(self, carry: Carry, x: jax.Array, moment: Moment, alive: jax.Array) -> tuple[Carry, Signals]:
        step = self.traced
        written = step.written()
        wanted = (
            step.results.state,
            [step.results.weights[i] for i in written],
            step.results.seen,
            step.results.effects,
        )
        given = dict(zip(step.parameters, self.parameters, strict=True))
        given |= zip([*step.state, *(step.weights[i] for i in written)], [*carry.state, *carry.written], strict=True)
        given |= {step.time: moment.times, step.input: x.astype(step.input.dtype), step.alive: alive}
        given |= chance.drawn(dataflow.ancestors(wanted), step.keys, moment)
        state, changed, seen, _ = dataflow.evaluate(wanted, given)
        changed = [jnp.where(alive.any(), new, old) for new, old in zip(changed, carry.written, strict=True)]
        return jax.tree.map(_strong, Carry(state, changed)), _signals(seen, step.populations, step.kept)


@dataclass
class Untraced:
    """The user's own code, which then sees numbers. Its state is the values of the network's transient variables."""

    transient: list[Any]
    observe: Callable[[jax.Array, jax.Array], Observed]
    sizes: dict[str, int]  # Of the populations that it reads.
    kept: tuple[str, ...]
    recorded: tuple[str, ...]
    dtype: Any
    outputs = (OUTPUT,)

    def no_counts(self, trials: int) -> Signals:
        return {name: jnp.zeros((trials, size), self.dtype) for name, size in self.sizes.items()}

    def step(self, state: list[Any], x: jax.Array, moment: Moment, alive: jax.Array) -> tuple[list[Any], Signals]:
        for holder, value in zip(self.transient, state, strict=True):
            holder.value = value
        seen = self.observe(moment.times, x.astype(self.dtype))
        self.output_shape = seen.output.shape
        return [holder.value for holder in self.transient], _signals(seen, tuple(self.sizes), self.kept)


def _signals(seen: Observed, populations: Sequence[str], states: Sequence[str]) -> Signals:
    return {
        OUTPUT: seen.output.reshape(len(seen.output), -1),
        **dict(zip(populations, seen.spikes, strict=True)),
        **dict(zip(map(state_signal, states), seen.states, strict=True)),
    }


def _strong(value: jax.Array) -> jax.Array:
    """A weakly typed array would not match the loop's carry."""
    return value if dataflow.is_key(value) else jax.lax.convert_element_type(value, value.dtype)
