"""The driver of a network whose step its user wrote. That step is traced, and fused where it can be."""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from .. import fingerprints
from ..backends.select import BACKENDS, Backend, fall_back
from ..backends.simulate import simulate
from ..backends.stream import Streamed
from ..batch import Batch, Inputs
from ..circuit.core import Circuit, Span, Trace, UnavailableError
from ..circuit.dataflow import ancestors, is_key
from ..errors import InputError, one_of
from ..networks import Population
from ..networks.mode import Mode, spike_signal
from ..tracing import feeds, statistics, unfused
from ..tracing.backward import check_backward_rules
from ..tracing.check import Choice, choose
from ..tracing.lowering import lowered
from ..tracing.naming import follow
from ..tracing.step import TracedStep, arrays_of, digest, touch, values_for
from ..tracing.streaming import streamed
from ..tracing.style import Style
from ..tracing.tracer import StepTracer
from . import identity
from .calibration import Feeds
from .driver import Driver, Meter, PlasticWeights
from .substeps import refined

_SET_FOR_EACH_RUN = ("i", "t", "dt", "fit", "noise", "progress")


class TracedDriver(Driver):
    def __init__(self, style: Style, backend: str, substeps: int) -> None:
        super().__init__(style.net, substeps)
        one_of("backend", backend, BACKENDS)
        self.requested = backend
        self.nodes = style.nodes
        self.transient = style.transient
        self._tracer = StepTracer(style, partial(_timing, weakref.ref(self)))
        self.populations = self._tracer.populations
        self.spiking = self._tracer.spiking
        self.voltages = {name: path for name, node in self.spiking.items() if (path := style.voltage(node))}
        self.output = style.output
        self.takes_input = "input" in style.roles
        self._variables = style.variables
        self._style = style
        self._first_shape: tuple[int, ...] | None = None  # Of one step of the first batch.
        self._meter: tuple[Any, Any] = None, None  # What was compiled for calibration, after what it was compiled for.
        self._explained: set[str] = set()
        self._first_values = {id(x): np.array(x.value) for x in self.variables.values() if not is_key(x)}

    def pull(self) -> None:
        self._style.pull()

    def push(self) -> None:
        self._style.push()

    def accept_dt(self, dt: float | None) -> None:
        if dt is not None:
            self._style.offer_dt(dt / self.substeps)
        if dt is not None and math.isclose(
            dt, (self._network_dt() or dt / self.substeps) * self.substeps, rel_tol=1e-6
        ):
            self._style.check_dt(dt / self.substeps, self.substeps)
        super().accept_dt(dt)

    def accept_channels(self, channels: int, image: Sequence[int] | None = None) -> None:
        image = tuple(image) if image else self.image if channels == self.channels_seen else None
        if (channels, image) != (self.channels_seen, self.image) and self.channels is None:
            self.channels_seen = channels
            self.image = self._tracer.image = image
            self.forget()
            if self.requested == "native":
                self.backend()  # A refusal should not wait for the first batch.

    @property
    def sizes(self) -> dict[str, int]:
        return self._tracer.sizes

    @property
    def states(self) -> dict[str, int]:
        places = self._style.states.items()
        return {path: place.size for path, place in places if place.trial_axis == 0 and path not in self._style.plastic}

    @property
    def plastic(self) -> dict[str, PlasticWeights]:
        return {
            path: PlasticWeights(path, math.prod(shape), methodcaller("reshape", -1, *shape))
            for path, shape in self._style.plastic.items()
        }

    def state_path(self, path: object) -> str:
        """A state may also be reached by another path, as through a projection, and it may be a delay's buffer."""
        holder = follow(self.net, path) if isinstance(path, str) else None
        known = (name for name, place in self._style.states.items() if name == path or place.holder is holder)
        return next(known, None) or super().state_path(path)

    def state_size(self, path: str) -> int:
        return self._style.states[path].size

    def circuit(self, mode: Mode) -> Circuit:
        try:
            if not (channels := self.channels_seen or self._guessed_channels(mode)):
                raise UnavailableError("it has seen no input yet")
            fusion = self._checked("loop", self._probe(channels, mode), mode, channels).fusion
            self._fusion_of_circuit = fusion
            with self._tracer.running(mode):
                return fusion.standalone(self._parameters(fusion.holders, mode))
        except UnavailableError as error:
            raise InputError(f"A {type(self.net).__name__} has no circuit: {error}.") from None

    def supplied(self, inputs: Inputs, span: Span, mode: Mode) -> Inputs:
        fusion = self._fusion_of_circuit
        return fusion.supplied(self._parameters(fusion.holders, mode), inputs, span)

    def _streamed(self, mode: Mode, known: dict) -> Callable[[tuple[int, ...]], Streamed]:
        self.pull()
        kept = {id(variable): variable.value for variable in self.variables.values()}

        def prepare(shape: tuple[int, ...]) -> Streamed:
            channels = math.prod(shape[1:])
            self.accept_channels(channels, shape[1:] if len(shape) == 4 else None)
            if shape not in known or known[shape][0] != self.fingerprint():
                traced = self._traced(shape[0], channels, mode), self._choice(channels, mode)
                known[shape] = self.fingerprint(), *traced
            _, step, choice = known[shape]
            return streamed(step, choice, self._parameters(step.holders, mode, kept), self._style.states)

        return prepare

    def simulated(self, mode: Mode, shape: tuple[int, ...]) -> tuple[Streamed, bool]:
        known: dict = {}
        streamed = self._streamed(mode, known)(shape)
        step = known[shape][1]
        if self.takes_input and step.input not in ancestors(step.results):
            raise InputError(
                "The network's update does nothing with its input. To drive one of its variables, name it: "
                'inputs={"E.input": 20.0}.'
            )
        return streamed, not feeds.returns_spikes(step)

    def fingerprint(self) -> Any:
        shared = {name: x for name, x in self._style.shared().items() if name not in _SET_FOR_EACH_RUN}
        settings = [fingerprints.of_attributes(node) for node in self.nodes.values()], fingerprints.of_value(shared)
        return (
            self.dt,
            self.image,
            self.requested,
            settings,
            self._replacements,
            [part.revision() for part in self._parts()],
        )

    def rehearse(self) -> Hashable:
        steps = []
        for mode in (Mode(training=True), Mode()) if self._first_shape else ():
            step = self._traced(*self._first_shape, mode)  # type: ignore[misc,call-arg,arg-type]
            with suppress(Exception):
                step = lowered(step)  # Where this works, it shows the surrogates' slopes too.
            steps.append((digest(step), tuple(map(id, step.holders))))
        return tuple(steps)

    def check_rule(self, mode: Mode) -> None:
        if mode.rule == "eprop":
            raise InputError(
                f'rule="eprop" needs a Stack or a Network, where each neuron\'s own parameters are known, not a '
                f'{type(self.net).__name__} with its own step. Write its neurons as an st.Cell, or use rule="bptt".'
            )

    def _step_checksum(self, mode: Mode) -> str | None:
        if not self.channels_seen:
            return None
        # Under debug=True a step need not be traceable. Otherwise the run says what is wrong with it.
        with suppress(Exception), redirect_stdout(None):
            step = self._traced(2, self.channels_seen, mode)
            computed = step.results._replace(seen=step.results.seen.output, effects=[])
            return identity.checksum(digest(replace(step, results=computed)))
        return None

    def _network_dt(self) -> float | None:
        return self._style.dt()

    def _backend(self) -> Backend:
        mode = Mode(training=True)
        channels = self.channels_seen or self._guessed_channels(mode)
        # If the step cannot be traced, the run says why, in terms of the real batch.
        choice = channels and self._choice(channels, mode, untraceable_is_refused=False)
        return choice.backend if choice else unfused.UNFUSED

    def _run(self, inputs: Inputs, span: Span, mode: Mode) -> Trace:
        trials, channels = inputs.shape[1], inputs.shape[2] - mode.gates
        self.channels_seen = channels
        self._first_shape = self._first_shape or (trials, channels)
        with self._tracer.running(mode):
            if jax.config.jax_disable_jit and not mode.interventions:  # type: ignore[attr-defined]
                return self._run_untraced(inputs, span, mode)
            step = self._traced(trials, channels, mode)
            self._check_signs(step)
            if mode.training:
                check_backward_rules(step, self.transient)
            parameters = self._parameters(step.holders, mode)
            if choice := self._choice(channels, mode):
                run = choice.fusion.run(choice.backend, step, parameters, inputs, span, mode)
            else:
                step = statistics.over_living_trials(step, lambda trials: self._traced(trials, channels, mode))
                run = unfused.run(step, parameters, inputs, span, mode)
                self._write(step, dict(zip(step.written(), run.state.written, strict=True)))
        return run._replace(outputs=run.outputs.reshape(span.steps, *step.results.seen.output.shape))

    def _metered(self, batch: Batch) -> tuple[Feeds, Meter]:
        inputs, span, mode = refined(batch, Mode(), self.substeps)
        step = feeds.with_all_spikes(self._traced(batch.size, inputs.shape[2], mode))
        if not step.populations:
            raise InputError(
                "There is nothing to calibrate: no layer has a variable named spike, and no surrogate is used."
            )
        if self._meter[0] != (key := (digest(step), step.populations)):
            self._meter = key, jax.jit(partial(_counts, step))
        counts = self._meter[1]
        variables = self._style.variables_of(step.holders)
        places = feeds.feeds(step, [i for i, variable in enumerate(variables) if isinstance(variable, bm.TrainVar)])

        def meter() -> Mapping[str, jax.Array]:
            parameters = self._parameters(step.holders, mode, {id(x): x.value for x in self.variables.values()})
            found = counts(parameters, inputs, span.lengths, span.keys)
            return {name: found.get(spike_signal(name), values) for name, values in found.items()}

        names = [name for name in places if name not in self.graded and not name.endswith(spike_signal(""))]
        return {name: [variables[i] for i in places[name]] for name in names}, meter

    # Tracing and fusing.

    def _traced(self, trials: int, channels: int, mode: Mode) -> TracedStep:
        return self._tracer.traced(trials, channels, mode, self.dtype)

    def _parameters(self, holders: list[Any], mode: Mode, kept: Mapping[int, jax.Array] | None = None) -> list[Any]:
        """The values of a step's ``parameters``. ``kept`` has others for some variables, by their ids."""
        given = {id(self._style.progress): jnp.asarray(mode.progress, self._style.progress.dtype), **(kept or {})}
        present = zip(self._style.variables_of(holders), arrays_of(holders), strict=True)
        amounts = [jnp.asarray(own.amounts, self.dtype) for own in mode.interventions]
        return [*(given.get(id(variable), array) for variable, array in present), *amounts]

    def _probe(self, channels: int, mode: Mode) -> TracedStep:
        """The step for a number of trials by which their axis can be told from all others."""
        shapes = [np.shape(array) for array in arrays_of([*self.variables.values(), *self.transient])]
        lengths = {channels, channels + mode.gates, *(self.image or ()), *itertools.chain(*shapes)}
        return self._traced(next(n for n in itertools.count(7, 2) if n not in lengths), channels, mode)

    def _guessed_channels(self, mode: Mode) -> int | None:
        """Before any data has come: a length of the weights' that the step accepts."""
        for channels in dict.fromkeys(n for variable in self.trained.values() for n in variable.shape[:1]):
            with suppress(Exception):
                self._probe(channels, mode)
                return channels
        return None

    def _choice(self, channels: int, mode: Mode, untraceable_is_refused: bool = True) -> Choice | None:
        """How the network runs fused. If it does not, that is said once, or raised where "native" was asked for."""
        if self.requested == "loop":
            return None
        try:
            try:
                probe = self._probe(channels, mode)
            except Exception as error:
                if not untraceable_is_refused:
                    return None
                raise UnavailableError(f"its step fails for another number of trials ({error})") from error
            return self._checked(self.requested, probe, mode, channels)
        except UnavailableError as error:
            fall_back(self.requested, f"The network cannot be fused: {error}.", self._explained)
        return None

    def _checked(self, requested: str, probe: TracedStep, mode: Mode, channels: int) -> Choice:
        def numbers(step: TracedStep) -> list[np.ndarray]:
            arrays = self._parameters(step.holders, mode)
            stand_ins = [self._first_values.get(id(variable)) for variable in self._style.variables_of(step.holders)]
            return [_plain(*pair) for pair in itertools.zip_longest(arrays, stand_ins)]

        return choose(requested, mode, probe, lambda trials: self._traced(trials, channels, mode), numbers)

    def _check_signs(self, step: TracedStep) -> None:
        """Refuse a layer of ours under Dale's law, if nothing holds the weights that read it."""
        paths = {id(variable): path for path, variable in self.variables.items()}
        variables = self._style.variables_of(step.holders)
        held = {id(bounds.variable) for bounds in self._bounds() if bounds.is_sign}
        trained = [i for i, variable in enumerate(variables) if isinstance(variable, bm.TrainVar)]
        for name, population in self.spiking.items():
            if isinstance(population, Population) and population.signs is not None and not population.joined:
                readers = (variables[k] for k in feeds.fed_by(step, step.populations.index(name), trained))
                for path in (paths[id(variable)] for variable in readers if id(variable) not in held):
                    raise InputError(
                        f"net.{name} has excitatory=, but nothing holds net.{path}, which reads its spikes, to Dale's "
                        f'law. Give the Trainer signs={{"{path}": net.{name}.signs}}, or 0 to leave them free.'
                    )

    def _write(self, step: TracedStep, changed: dict[int, jax.Array]) -> None:
        """Keep what the run made of running statistics and the like."""
        before = arrays_of(step.holders)
        after = values_for(step.holders, [changed.get(i, array) for i, array in enumerate(before)])
        owners = [holder for holder in step.holders for _ in jax.tree.leaves(holder.value)]
        written = [owners[i] for i in changed]
        for holder, value in zip(step.holders, after, strict=True):
            if any(holder is owner for owner in written):
                holder.value = value

    def _run_untraced(self, inputs: Inputs, span: Span, mode: Mode) -> Trace:
        _, trials, channels = inputs.shape
        if self.image or channels == 1:  # A trace shows the shape of input that it takes, if it can be had.
            with suppress(InputError), redirect_stdout(None):
                self._traced(trials, channels, mode)
        senders = self._tracer.senders(mode)
        sizes = {name: self.sizes[name.removesuffix(spike_signal(""))] for name in senders}
        observe = partial(self._style.observe, list(senders.values()), mode.states, self._tracer.input_shape(channels))
        entry = [holder.value for holder in self.transient]
        touch(self.transient)
        try:
            self._style.reset(trials)
            kept = unfused.recorded(mode, list(senders), mode.states)
            program = unfused.Untraced(self.transient, observe, sizes, mode.states, kept, self.dtype)
            first = [holder.value for holder in self.transient]
            run = simulate(unfused.UNFUSED, program, inputs, span, state=first, chunking=mode.chunking)
            return run._replace(outputs=run.outputs.reshape(span.steps, *program.output_shape))
        finally:
            for holder, value in zip(self.transient, entry, strict=True):
                holder.value = value


def _counts(step: TracedStep, parameters: list[jax.Array], inputs: Inputs, lengths: jax.Array, keys: jax.Array) -> Any:
    return unfused.run(step, parameters, inputs, Span(0, inputs.shape[0], lengths, keys), Mode()).counts


def _timing(driver: weakref.ref) -> tuple[float, int]:
    own: Any = driver()
    return own.dt / own.substeps, own.substeps


def _plain(array: jax.Array, stand_in: np.ndarray | None) -> np.ndarray:
    """Numbers for the check, which any would do for, while JAX is tracing."""
    if not isinstance(array, jax.core.Tracer):
        return np.asarray(array)
    return np.ones(array.shape, array.dtype) if stand_in is None else stand_in
