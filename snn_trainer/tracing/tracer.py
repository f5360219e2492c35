"""From a user's network to its traced step, with what a mode asks for: interventions, and states to keep."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import brainpy.math as bm
import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np

from ..circuit.dataflow import Node
from ..errors import InputError, StepError
from ..networks import Network, Population
from ..networks.mode import Mode, spike_signal
from ..process import TRACING
from . import calling, chance
from .calling import InputShape
from .exactness import with_exact_products
from .exprel import with_accurate_slopes
from .lesions import with_lesions
from .sparse_layers import with_sparse_products
from .step import Observed, TracedStep, trace
from .style import Reader, Style


class StepTracer:
    """``timing`` gives the network's step in ms, and how many of those make one of the data's."""

    def __init__(self, style: Style, timing: Callable[[], tuple[float, int]]) -> None:
        self._style = style
        self._timing = timing
        net = style.net
        self.populations: Mapping[str, Any] = net.populations if isinstance(net, Network) else style.spiking
        self.spiking = net.graph.spiking if isinstance(net, Network) else style.spiking
        self.image: tuple[int, ...] | None = None
        self._input_shapes: dict[tuple, InputShape] = {}
        self._carried: set[int] | None = None  # The ids of the lasting variables that change in evaluation too.

    @contextmanager
    def running(self, mode: Mode) -> Iterator[None]:
        with TRACING, self._style.running(self._timing()[0], mode):
            yield

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of all that can be lesioned: each population and, in a user's own network, each state."""
        style = self._style
        if isinstance(style.net, Network):
            return {name: population.size for name, population in self.populations.items()}
        return style.sizes | {path: place.size for path, place in style.states.items() if place.trial_axis == 0}

    def senders(self, mode: Mode) -> dict[str, Reader]:
        """By name, what reads each population that is counted or lesioned."""
        style = self._style
        names = [*self.spiking, *(own.target for own in mode.interventions if own.is_lesion)]
        readers: dict[str, Reader] = {
            name: partial(style.spikes, self.populations[name])
            if name in self.populations
            else partial(style.read, name)
            for name in names
        }
        return readers | {spike_signal(name): partial(getattr, x, "value") for name, x in self._own_spikes.items()}

    def input_shape(self, channels: int) -> InputShape:
        """The one that the step has been seen to accept, or else the flat one."""
        return self._input_shapes.get((channels, self.image), InputShape((channels,)))

    def traced(self, trials: int, channels: int, mode: Mode, dtype: Any) -> TracedStep:
        """``channels`` are the network's own. The step's input also has the gates of the mode's interventions."""
        self._style.check_dt(*self._timing())
        senders = self.senders(mode)
        amounts = [Node("weight", np.shape(own.amounts), np.dtype(dtype)) for own in mode.interventions]
        gates = [Node("input", (trials, 1), np.dtype(dtype)) if own.is_timed else None for own in mode.interventions]
        timed = [gate for gate in gates if gate]
        x = jax.ShapeDtypeStruct((trials, channels), dtype)
        with self.running(mode), jax.disable_jit(False):
            step = self._in_its_shape(x, partial(self._observe, list(senders.values()), mode), [*amounts, *timed])
            step = replace(step, populations=tuple(senders), kept=mode.states, amounts=tuple(amounts))
            step = chance.with_own_draws(with_sparse_products(step), isinstance(self._style.net, Network))
        lesions = [
            (step.populations.index(name), (amount, gate))
            for own, amount, gate in zip(mode.interventions, amounts, gates, strict=True)
            for name in (own.target, spike_signal(own.target))
            if own.is_lesion and name in senders
        ]
        step = with_exact_products(with_accurate_slopes(with_lesions(step, lesions).widened(timed)))
        return self._without_tallies(step, x) if step.written() else step

    @cached_property
    def _own_spikes(self) -> dict[str, bm.Variable]:
        found = {name: node.own_spikes() for name, node in self.spiking.items() if isinstance(node, Population)}
        return {name: variable for name, variable in found.items() if variable is not None}

    def _observe(
        self, senders: Sequence[Reader], mode: Mode, shape: InputShape, i: jax.Array, x: jax.Array, *given: jax.Array
    ) -> Observed:
        gates = iter(given[len(mode.interventions) :])
        stimuli = []
        for own, amounts in zip(mode.interventions, given, strict=False):
            values = amounts * (next(gates) if own.is_timed else jnp.ones((len(x), 1), x.dtype))
            if not own.is_lesion:
                stimuli.append((self.populations.get(own.target, own.target), values))
        return self._style.observe(senders, mode.states, shape, i, x, stimuli)

    def _in_its_shape(self, x: jax.ShapeDtypeStruct, advance: Callable[..., Observed], given: list[Node]) -> TracedStep:
        """Trace the step on the first shape of input that it accepts."""
        trials, channels = x.shape
        image = self.image if self.image and math.prod(self.image) == channels else None
        known = self._input_shapes.get((channels, self.image))

        def traced(shape: InputShape) -> TracedStep:
            return trace(partial(self._style.reset, trials), partial(advance, shape), self._style.transient, x, given)

        shape, step = in_its_shape([known] if known else calling.input_shapes(channels, image), x, traced)
        self._input_shapes[channels, self.image] = shape
        return step

    def _without_tallies(self, step: TracedStep, x: jax.ShapeDtypeStruct) -> TracedStep:
        """A variable that changes in evaluation too is refused; or, if no result depends on it, left as it is."""
        style = self._style
        paths = {id(variable): path for path, variable in style.variables.items()}
        if self._carried is None:
            with self.running(Mode()), jax.disable_jit(False):
                plain = self._in_its_shape(x, partial(self._observe, [], Mode()), [])
            self._carried = {id(style.variables_of(plain.holders)[i]) for i in plain.written()}
        variables = style.variables_of(step.holders)
        needed = set(step.needed(step.results.seen))
        weights = list(step.results.weights)
        for i in (i for i in step.written() if id(variables[i]) in self._carried):
            if step.weights[i] in needed:
                style.check_carried(paths.get(id(variables[i]), "a variable outside the network"))
            else:
                weights[i] = step.weights[i]
        return replace(step, results=step.results._replace(weights=weights))


def in_its_shape(shapes: list[InputShape], x: Any, traced: Callable[[InputShape], Any]) -> tuple[InputShape, Any]:
    """The first of these shapes of (trials, channels) inputs that a step can be traced on, and the trace."""
    failures = []
    for shape in shapes:
        try:
            return shape, traced(shape)
        except Exception as error:
            failures.append(_first_cause(error))
    if refusal := next((error for error in failures if isinstance(error, InputError)), None):
        raise refusal
    tried = " or ".join(str(jax.eval_shape(shape, x).shape) for shape in shapes)
    advice = "If it takes images, give trials of shape (T, N, channels, height, width), or with image_shape=."
    advice = advice if len(shapes) == 1 and shapes[0].shape == x.shape[1:] != (1,) else ""
    if isinstance(failures[0], u.UnitMismatchError | u.DimensionMismatchError):
        advice = "If its input needs a unit, give the Trainer one, such as input_unit=u.mA, or st.simulate 20 * u.mA."
    raise StepError(f"The network's step fails on inputs of shape {tried}", advice) from failures[0]


def _first_cause(error: BaseException) -> BaseException:
    """brainstate wraps an error in another that prints the whole module."""
    is_wrapped = type(error).__module__.startswith("brainstate") and error.__cause__ is not None
    return _first_cause(error.__cause__) if is_wrapped else error  # type: ignore[arg-type]
