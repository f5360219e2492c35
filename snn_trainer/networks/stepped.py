"""Driving a network that its user wrote, of which we know only how to reset it and take a step."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from ..backends.circuit import Circuit, Span, UnavailableError
from ..backends.select import BACKENDS
from ..backends.stream import Stream
from ..batch import Batch, as_floats
from ..errors import InputError, one_of, warn, whole_number
from .driver import Driver
from .mode import Activity, Mode
from .own import calibration, chance, loop, statistics
from .own.choice import Choice, choose
from .own.constraints import Constraints
from .own.graph import is_key
from .own.loop import Run
from .own.lowering import lowered
from .own.step import Seen, Step, arrays_of, digest, trace, values_for, with_lesions
from .own.substeps import advice, coarsened, refined

_SHARE = 0.02  # Of the steps, on which a calibrated population fires.


class SteppedDriver(Driver):
    """Args:

    backend: "auto", "native" or "loop".
    substeps: how many steps the network takes for each step of the data. An input is held for all of them.
    signs, masks: by pattern of attribute path, what ``constrain`` holds the weights to.
    """

    def __init__(
        self,
        net: Any,
        backend: str | None = None,
        substeps: int = 1,
        signs: Mapping[str, Any] | None = None,
        masks: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(net)
        self.requested = "auto" if backend is None else backend
        one_of("backend", self.requested, BACKENDS)
        self.substeps = whole_number("substeps", substeps)
        self._channels: int | None = None
        self._first_shape: tuple[int, int] | None = None  # Of one step of the first batch.
        self._explained: set[str] = set()
        self._chosen: tuple[Any, tuple[str, float]] | None = None
        self._find_parts()
        self._first_values = {
            id(variable): np.array(variable.value) for variable in self.variables.values() if not is_key(variable)
        }
        self._constraints = Constraints(self.trained, signs, masks)
        if signs or masks:
            self._constraints.impose()
            self.push()

    # What differs between the styles of network.

    @abstractmethod
    def _find_parts(self) -> None:
        """Set ``nodes``, ``variables``, ``transient`` and ``spiking``."""

    @abstractmethod
    def _network_dt(self) -> float | None:
        """The step that the network was built for, if it says."""

    @abstractmethod
    def _running(self, mode: Mode) -> AbstractContextManager[None]:
        """Set the step and the training flag that the network reads."""

    @abstractmethod
    def _reset(self, trials: int) -> None: ...

    @abstractmethod
    def _step(self, i: jax.Array, x: jax.Array) -> Any: ...

    @abstractmethod
    def _spikes(self, node: Any) -> jax.Array: ...

    @abstractmethod
    def _voltage(self, node: Any) -> jax.Array | None: ...

    def _variables_of(self, holders: list[Any]) -> list[Any]:
        """For each array of these states, the one of ``variables`` that stands for it."""
        return [holder for holder in holders for _ in jax.tree.leaves(holder.value)]

    def _check_dt(self, dt: float) -> None:
        """Refuse to let the network take steps of ``dt``, if a part of it was built for others."""

    def _check_written(self, holders: list[Any]) -> None:
        """These variables change as the network runs, and no reset touches them."""

    # The Driver.

    def _own_dt(self) -> float | None:
        dt = self._network_dt()
        return None if dt is None else dt * self.substeps

    def accept_dt(self, dt: float | None) -> None:
        own = self._network_dt()
        if dt is not None and own is not None and not math.isclose(dt, own * self.substeps, rel_tol=1e-6):
            taking = f" with substeps={self.substeps}" if self.substeps > 1 else ""
            raise InputError(
                f"The trials have dt={dt:g} ms, but the network runs at dt={own:g} ms{taking}. "
                + advice(own, dt, self.substeps)
            )
        if dt is not None:
            self._check_dt(dt / self.substeps)
        super().accept_dt(dt)

    @property
    def dt(self) -> float:
        """The data's step, which is ``substeps`` of the network's."""
        return super().dt * (1 if self._own_dt() or self._data_dt else self.substeps)

    def accept_channels(self, channels: int) -> None:
        is_new = channels != self._channels
        self._channels = channels
        if is_new and self.requested == "native":
            self.backend()  # A refusal should not wait for the first batch.

    @cached_property
    def sizes(self) -> dict[str, int]:  # type: ignore[override]
        with self._running(Mode()):
            return {path: math.prod(self._spikes(node).shape[1:]) for path, node in self.spiking.items()}

    def backend(self) -> tuple[str, float]:
        fingerprint = (self.fingerprint(), self._channels)
        if self._chosen is None or self._chosen[0] != fingerprint:
            mode = Mode(training=True)
            with self._running(mode):
                channels = self._channels or self._guessed_channels(mode)
                # If the step cannot be traced, the run says why, in terms of the real batch.
                choice = channels and self._choice(channels, mode, untraceable_is_refused=False)
            native = choice.backend if choice else None
            self._chosen = (
                fingerprint,
                (native.name, native.most_listed if self.substeps == 1 else 0.0) if native else ("loop", 0.0),
            )
        return self._chosen[1]

    def circuit(self, mode: Mode) -> Circuit:
        with self._running(mode):
            try:
                if not (channels := self._channels or self._guessed_channels(mode)) or self.substeps > 1:
                    raise UnavailableError("it takes substeps, or has seen no input yet")
                fusion = self._checked("loop", self._probe(channels, mode), mode).fusion
                return fusion.standalone([*arrays_of(fusion.holders), *self._lesion_factors(mode)])
            except UnavailableError as error:
                raise InputError(f"A {type(self.net).__name__} has no circuit: {error}.") from None

    def calibrate(self, batch: Batch, share: float | None = None, requested: bool = False) -> None:
        if not requested:
            return
        self.pull()
        inputs, span, mode = refined(batch, Mode(), self.substeps)
        with self._running(mode):
            step = self._traced(batch.size, inputs.shape[2], mode)
            weights = arrays_of(step.holders)
        variables = self._variables_of(step.holders)
        trained = [i for i, variable in enumerate(variables) if isinstance(variable, bm.TrainVar)]
        aim = (_SHARE if share is None else share) / self.substeps
        factors = calibration.calibrate(step, weights, trained, loop.dense(inputs), span, aim)
        for i, factor in factors.items():
            variables[i].value = weights[i] * factor
        self.push()

    def constrain(self) -> None:
        super().constrain()
        self._constraints.hold()

    def run(self, batch: Batch, mode: Mode) -> Activity:
        inputs, span, mode = refined(batch, mode, self.substeps)
        self._channels = inputs.shape[2]
        self._first_shape = self._first_shape or inputs.shape[1:]
        with self._running(mode):
            if jax.config.jax_disable_jit and not mode.lesions:  # type: ignore[attr-defined]
                run = self._run_untraced(inputs, span, mode)
            else:
                run = self._run_traced(inputs, span, mode)
        return coarsened(run, self.spiking, self.substeps)

    def stream(self, mode: Mode | None = None) -> Stream | loop.Stream:
        mode = mode or Mode()
        self.pull()
        kept = {id(variable): variable.value for variable in self.variables.values()}

        def parameters(holders: list[Any]) -> list[Any]:
            present = zip(self._variables_of(holders), arrays_of(holders), strict=True)
            return [*(kept.get(id(variable), array) for variable, array in present), *self._lesion_factors(mode)]

        def prepare(trials: int, channels: int) -> tuple[Step, list[Any], jax.Array]:
            keys = jnp.arange(trials, dtype=jnp.uint32) + (0 if mode.keys is None else mode.keys[0])
            with self._running(mode):
                step = self._traced(trials, channels, mode)
                return step, parameters(step.holders), keys

        channels = self._channels
        with self._running(mode):
            choice = self._choice(channels, mode) if channels and self.substeps == 1 and mode.keys is None else None
            if not (channels and choice and choice.fusion.keeps_order):
                return loop.Stream(prepare, self.substeps)
            circuit = choice.fusion.circuit(parameters(choice.fusion.holders))
        return Stream(circuit, lambda n: choice.fusion.rest(circuit, *prepare(n, channels)), choice.backend.name)

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"substeps": self.substeps} if self.substeps > 1 else {})

    def fingerprint(self, deep: bool = False) -> Any:
        shallow = (super().fingerprint(), self.requested, self.substeps)
        if not deep or self._first_shape is None:
            return shallow
        steps = []
        for mode in (Mode(training=True), Mode()):
            with self._running(mode):
                step = self._traced(*self._first_shape, mode)
            with suppress(Exception):
                step = lowered(step)  # Where this works, it shows the surrogates' slopes too.
            steps.append((digest(step), tuple(map(id, step.holders))))
        return shallow, steps

    # Running.

    def _advance(self, i: jax.Array, x: jax.Array) -> Seen:
        def flat(values: Any) -> Any:
            return None if values is None else as_floats(values).reshape(len(x), -1)

        nodes = self.spiking.values()
        earlier = [flat(self._spikes(node)) for node in nodes]
        output = _checked_output(self._step(i, x), len(x))
        return Seen(output, [flat(self._spikes(n)) for n in nodes], [flat(self._voltage(n)) for n in nodes], earlier)

    def _traced(self, trials: int, channels: int, mode: Mode) -> Step:
        """Call this within ``_running``."""
        self._check_dt(self.dt / self.substeps)
        x = jax.ShapeDtypeStruct((trials, channels), self.dtype)
        with jax.disable_jit(False):
            step = chance.with_own_draws(trace(lambda: self._reset(trials), self._advance, self.transient, x))
            step = replace(step, populations=tuple(self.spiking))
            lesioned = [i for i, path in enumerate(self.spiking) if path in mode.lesions]
            return with_lesions(step, lesioned) if lesioned else step

    def _probe(self, channels: int, mode: Mode) -> Step:
        """The step for a number of trials by which their axis can be told from all others."""
        shapes = [np.shape(array) for array in arrays_of([*self.variables.values(), *self.transient])]
        lengths = {channels, *itertools.chain(*shapes)}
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
            return self._checked(self.requested, probe, mode)
        except UnavailableError as error:
            reason = f"The network cannot be fused: {error}."
        if self.requested == "native":
            raise InputError(f'{reason} backend="loop" runs any network.')
        if reason not in self._explained:
            self._explained.add(reason)
            warn(f'{reason} It runs on bm.for_loop, which is slower. backend="loop" hides this warning.')
        return None

    def _checked(self, requested: str, probe: Step, mode: Mode) -> Choice:
        def numbers(step: Step) -> list[np.ndarray]:
            arrays = [*arrays_of(step.holders), *self._lesion_factors(mode)]
            stand_ins = [self._first_values.get(id(variable)) for variable in self._variables_of(step.holders)]
            return [_plain(*pair) for pair in itertools.zip_longest(arrays, stand_ins)]

        return choose(requested, mode, probe, lambda trials: self._traced(trials, probe.input.shape[1], mode), numbers)

    def _lesion_factors(self, mode: Mode) -> list[jax.Array]:
        return [jnp.asarray(mode.lesions[path], jnp.float32) for path in self.spiking if path in mode.lesions]

    def _run_traced(self, inputs: Any, span: Span, mode: Mode) -> Run:
        _, trials, channels = inputs.shape
        step = self._traced(trials, channels, mode)
        parameters = [*arrays_of(step.holders), *self._lesion_factors(mode)]
        if choice := self._choice(channels, mode):
            return choice.fusion.run(choice.backend, step, parameters, inputs, span, mode)
        step = statistics.over_living_trials(step, lambda trials: self._traced(trials, channels, mode))
        last, run = loop.run_step(step, parameters, loop.dense(inputs), span, mode)
        self._write(step, dict(zip(step.written(), last.written, strict=True)))
        return run

    def _write(self, step: Step, changed: dict[int, jax.Array]) -> None:
        """Keep what the run made of running statistics and the like."""
        before = arrays_of(step.holders)
        after = values_for(step.holders, [changed.get(i, array) for i, array in enumerate(before)])
        owners = [holder for holder in step.holders for _ in jax.tree.leaves(holder.value)]
        written = [owners[i] for i in changed]
        for holder, value in zip(step.holders, after, strict=True):
            if any(holder is owner for owner in written):
                holder.value = value
        self._check_written(written)

    def _run_untraced(self, inputs: Any, span: Span, mode: Mode) -> Run:
        """The user's own code takes every step, so that it sees numbers."""

        def advance(state: list[Any], i: jax.Array, x: jax.Array, _: jax.Array) -> tuple[list[Any], Seen]:
            for holder, value in zip(self.transient, state, strict=True):
                holder.value = value
            seen = self._advance(i, x.astype(self.dtype))
            return [holder.value for holder in self.transient], seen

        trials = len(span.lengths)
        entry = [holder.value for holder in self.transient]
        for holder, value in zip(self.transient, entry, strict=True):
            holder.value = value  # A delay's reset bypasses state tracking, and leaks a tracer unless seen first.
        try:
            self._reset(trials)
            first = [holder.value for holder in self.transient]
            counts = [
                jnp.zeros((trials, np.size(self._spikes(n)) // trials), self.dtype) for n in self.spiking.values()
            ]
            return loop.run(advance, first, loop.dense(inputs), span, counts, mode)[1]
        finally:
            for holder, value in zip(self.transient, entry, strict=True):
                holder.value = value


def _plain(array: Any, stand_in: np.ndarray | None) -> np.ndarray:
    """Numbers for the check, which any would do for, while JAX is tracing."""
    if not isinstance(array, jax.core.Tracer):
        return np.asarray(array)
    return np.ones(array.shape, array.dtype) if stand_in is None else stand_in


def _checked_output(output: Any, size: int) -> jax.Array:
    output = getattr(output, "value", output)
    if not isinstance(output, jax.Array) or output.ndim not in (1, 2) or len(output) != size:
        came = getattr(output, "shape", type(output).__name__)
        raise InputError(f"For {size} trials the network's update must return ({size}, outputs), not {came}.")
    return as_floats(output)
