"""Running a network for a time, without training it."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import brainpy as bp
import brainpy.math as bm
import brainstate
import brainunit as u
import numpy as np
from scipy import sparse
from tqdm.auto import tqdm

from ..backends import stepping
from ..backends.simulate import check_length
from ..backends.stream import Streamed
from ..circuit import named_state
from ..errors import InputError, one_of, positive, whole_number
from ..networks import Network
from ..networks.mode import Intervention, Mode, spike_signal, state_signal
from ..simulation import Simulation, SpikeTrains
from ..tracing.calling import Calling
from ..tracing.standing import made_states
from ..tracing.systems import built_dt
from ..windows import whole
from . import perturbing
from .driver import Driver
from .drivers import driver_for, has_own_forward, is_trainer
from .feeding import Feed
from .perturbing import Lesion, Stimulus

_MOST_STEPS = 2**31 - 1
_MOST_KEPT = 2**31  # Values of states and outputs, which is 8 GiB.
_WORK_A_CALL = 2**24  # Of neurons x trials x steps. Between calls the progress is shown, and Ctrl-C is heard.
_STORED_A_CALL = 2**22

Gate = tuple[int, int]
"""The first step of a timed lesion or stimulus, and the one after its last."""


def simulate(
    net: Any,
    duration: Any,
    inputs: Any = None,
    seed: int = 0,
    states: bool | str | Sequence[str] = (),
    *,
    trials: int | None = None,
    every: float | None = None,
    initial: dict[str, Any] | None = None,
    lesions: str | Lesion | Sequence[str | Lesion] = (),
    stimuli: Stimulus | Sequence[Stimulus] = (),
    dt: float | None = None,
    output: int | str | None = None,
    backend: str | None = None,
    progress: bool = True,
) -> Simulation:
    """Run a network for ``duration`` ms, with its noise on. The network is left as it was, and is not calibrated.

    Args:
        net: a ``Network``, a ``Stack``, or a BrainPy network in either style. One without a batch axis starts from the
            state that it is in, and any other from rest. A ``Trainer`` gives its network, with its lesions.
        inputs: (T, F) or (T, N, F), with a row for each step; or a number or (F,) values that are held. They may carry
            a unit. For your own network, a dict sets variables by path before each step: ``{"E.input": 20.0}``.
        seed: of the random draws, which are each trial's own.
        states: the paths of the states to keep, such as "E.v" or "I->E.weights"; True keeps all of the neurons'.
        trials: how many run side by side; by default as many as the inputs or the network's batch have.
        every: the ms between the values that are kept of states and outputs; by default each step's.
        initial: first values of states by path: a number, (H,) or (N, H).
        lesions, stimuli: a ``Lesion`` or a population's name, a ``Stimulus``, or lists of them.
        dt: the step in ms, for a network that does not say; by default BrainPy's.
        output: for your own network, as for a ``Trainer``.
        backend: "native", "loop" or "auto"; by default the network's own, else "auto".
        progress: show it on stderr, once the run takes more than a second.

    Example:
        >>> import snn_trainer as st
        >>> net = st.Network(0, {"cells": st.Population(2, st.LIF(tau=10.0), bias=[0.0, 2.0])}, [])
        >>> st.simulate(net, 20.0).spike_times("cells")
        (array([ 6., 13.]), array([1, 1], dtype=int32))
    """
    duration = positive("duration, in ms,", _in_ms(duration))
    seed = whole_number("seed", seed, least=0)
    with _driven(net, duration, inputs, trials, seed, dt and _in_ms(dt), output, backend) as (driver, feed):
        dt = driver.dt / driver.substeps
        steps = _in_steps("duration", duration, dt)
        trials = feed.trials or getattr(getattr(driver.net, "mode", None), "batch_size", None) or 1
        paths = list(driver.states) if states is True else [states] if isinstance(states, str) else states or ()
        paths = tuple(dict.fromkeys(map(driver.state_path, paths)))
        interventions, gates = _interventions(driver, lesions, stimuli, steps, dt)
        shape = feed.shape if driver.network is not None or math.prod(feed.shape) else (1,)
        mode = Mode(
            noise=True, states=tuple(path for path in paths if path not in driver.plastic), interventions=interventions
        )
        streamed, has_outputs = driver.simulated(mode, (trials, *shape))
        check_length(steps, streamed.exact_steps)
        stride = 1 if every is None else _in_steps("every", positive("every, in ms,", _in_ms(every)), dt)
        run = _Run(driver, streamed, paths, has_outputs or output is not None, trials, steps, stride)
        keys = np.random.default_rng(seed).integers(2**32, size=trials, dtype=np.uint32)
        first = {driver.state_path(path): np.asarray(u.get_mantissa(x), float) for path, x in (initial or {}).items()}
        run.stepper.begin(named_state.written(streamed.names, streamed.rest(keys), first), keys)

        with _progress_bar(steps, dt, progress) as bar:
            while len(now := run.next_steps()):
                parts = feed.at(now // driver.substeps, trials) or [np.zeros((len(now), trials, math.prod(shape)))]
                parts += [np.tile(((a <= now) & (now < b))[:, None, None], (1, trials, 1)) for a, b in gates]
                run.advance(np.concatenate(parts, axis=2, dtype=driver.dtype))
                bar.update(len(now))
        return run.result(dt)


class _Run:
    """Advances a network, and gathers what is kept of it."""

    def __init__(
        self,
        driver: Driver,
        streamed: Streamed,
        paths: tuple[str, ...],
        has_outputs: bool,
        trials: int,
        steps: int,
        stride: int,
    ) -> None:
        program: Any = streamed.program
        widths = {name: count.shape[1] for name, count in program.no_counts(1).items()}
        self._streamed, self._trials, self._steps, self._stride = streamed, trials, steps, stride
        self._outputs = program.outputs if has_outputs else ()
        self._sizes = {name: driver.sizes[name] for name in driver.spiking if name not in driver.graded}
        known = {*widths, *streamed.signals}
        self._senders = {name: spike_signal(name) if spike_signal(name) in known else name for name in self._sizes}
        self._spikes: dict[str, list[list[tuple]]] = {name: [[] for _ in range(trials)] for name in self._sizes}
        self._paths = paths
        self._plastic = driver.plastic
        self._kept: dict[str | None, np.ndarray] = {}
        self._check_room(sum(map(driver.state_size, paths)))
        stored = sum(driver.state_size(path) for path in paths if path not in self._plastic)

        is_native = stepping.is_native(streamed.backend, program)
        if hasattr(program, "blocks"):
            program = replace(program, outputs=self._outputs)
            stored += program.channels + sum(program.widths()[name] for name in self._outputs)
        stored += 0 if is_native else sum(widths.values())
        most = min(_WORK_A_CALL // max(sum(driver.sizes.values()), 1), _STORED_A_CALL // max(stored, 1)) // trials
        self.steps_a_call = math.ceil(steps / math.ceil(steps / max(most, 1)))
        self.stepper = stepping.stepper(streamed.backend, program, trials, self.steps_a_call, lists_spikes=True)

    def next_steps(self) -> np.ndarray:
        """Those of the next call. Plastic weights are read between calls."""
        start = self.stepper.time
        pause = start - start % self._stride + self._stride if self._plastic.keys() & self._paths else self._steps
        return np.arange(start, min(start + self.steps_a_call, pause, self._steps))

    def advance(self, inputs: np.ndarray) -> None:
        start = self.stepper.time
        signals = self.stepper.advance(inputs)
        chosen = slice(-(start + 1) % self._stride, None, self._stride)  # The last step of each stride.
        for path in self._paths:
            if path in self._plastic:
                self._keep(path, start, self._weights(path)[None][: self.stepper.time % self._stride == 0])
                continue
            signal, order = self._streamed.signals.get(state_signal(path), (state_signal(path), slice(None)))
            self._keep(path, start, signals[signal][chosen][..., order])
        if self._outputs:
            self._keep(None, start, np.concatenate([signals[name][chosen] for name in self._outputs], axis=2))
        for name, sender in self._senders.items():
            signal, neurons = self._streamed.signals.get(sender, (sender, None))
            for trial, found in enumerate(self._spikes[name]):
                found.append(_single_spikes(*self.stepper.spikes(signal, trial), neurons))

    def result(self, dt: float) -> Simulation:
        spikes = {}
        for name, size in self._sizes.items():
            by_trial = [tuple(map(np.concatenate, zip(*found, strict=True))) for found in self._spikes.pop(name)]
            spikes[name] = SpikeTrains(size, tuple(by_trial))
        outputs = self._kept.pop(None, None)
        states: Any = self._kept
        weights = {own.name: own.by_trial(self._weights(path)) for path, own in self._plastic.items()}
        return Simulation(
            dt, 0, self._steps, self._trials, spikes, states, outputs, self._stride, self._streamed.backend, weights
        )

    def _weights(self, path: str) -> np.ndarray:
        return named_state.read({path: self._streamed.names[path]}, self.stepper.state)[path]

    def _keep(self, path: str | None, start: int, values: np.ndarray) -> None:
        if path not in self._kept:
            self._check_room(values.shape[2])
            self._kept[path] = np.empty((self._steps // self._stride, *values.shape[1:]), values.dtype)
        self._kept[path][start // self._stride :][: len(values)] = values

    def _check_room(self, width: int) -> None:
        if (size := self._steps // self._stride * self._trials * width) > _MOST_KEPT:
            raise InputError(
                f"The states and outputs to keep would take {size / 2**28:,.0f} GiB, and the limit is 8. Keep fewer, "
                "or keep them less often, as with every=10.0."
            )


def _single_spikes(
    steps: np.ndarray, places: np.ndarray, values: np.ndarray, order: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The step and the neuron of each spike. ``order`` gives each neuron's place, and a value may count several."""
    if order is not None and not np.array_equal(order, np.arange(len(order))):
        neurons_at = sparse.csr_array((np.ones(len(order)), (order, np.arange(len(order)))))
        which, places = neurons_at[places].nonzero()
        steps, values = steps[which], values[which]
    if (values != 1).any():
        counts = np.maximum(np.rint(np.abs(np.nan_to_num(values, posinf=1, neginf=1))), 1).astype(int)
        steps, places = steps.repeat(counts), places.repeat(counts)
    return steps.astype(np.int32), places.astype(np.int32)


@contextmanager
def _driven(
    net: Any,
    duration: float,
    inputs: Any,
    trials: int | None,
    seed: int,
    dt: float | None,
    output: int | str | None,
    backend: str | None,
) -> Iterator[tuple[Driver, Feed]]:
    """The network's driver and its inputs. Afterwards the network has its own back end and states again."""
    with ExitStack() as stack:
        if is_trainer(net):
            driver = _of_trainer(net, output)
            stack.callback(setattr, driver, "requested", driver.requested)
            driver.requested = backend or driver.requested
            driver.accept_dt(dt and dt * driver.substeps)
            feed = Feed(inputs, _in_steps("duration", duration, driver.dt), trials, driver.channels)
            if feed.assigned or (inputs is not None) != (driver.takes_input and driver.channels != 0):
                raise InputError("A Trainer's network is simulated on inputs such as it is trained on: (T, N, F).")
        else:
            step = positive("dt", dt or _own_dt(net))
            channels = math.prod(net.inputs) if isinstance(net, Network) else None
            feed = Feed(inputs, _in_steps("duration", duration, step), trials, channels)
            if isinstance(net, Network):
                stack.callback(setattr, net, "backend", net.requested_backend)
            elif isinstance(net, brainstate.nn.Module):
                stack.enter_context(made_states(net, step, seed))
            how = Calling(output, feed.unit, step, simulated=math.prod(feed.shape), assigned=feed.assigned)
            driver = driver_for(net, backend, calling=how)
            driver.accept_dt(step)
            _check_assigned(driver, feed)
        yield driver, feed


def _of_trainer(trainer: Any, output: int | str | None) -> Driver:
    if has_own_forward(trainer):
        raise InputError(
            f"A simulation runs the network alone, so it would leave out what {type(trainer).__name__}.forward does. "
            "Simulate trainer.net, and give it the inputs as forward passes them on."
        )
    if output is not None:
        raise InputError("A Trainer has chosen its output already. To keep anything else, name it in states.")
    trainer.driver.refuse_timed("A simulation")
    return trainer.driver


def _check_assigned(driver: Driver, feed: Feed) -> None:
    if math.prod(feed.shape) and not feed.assigned and not driver.takes_input:
        raise InputError(
            'The network\'s update takes no input. To drive a variable, name it: inputs={"E.input": 20.0}.'
        )
    for path, channels in feed.assigned:
        one_of("A key of inputs", path, list(driver.states))
        if channels not in (1, size := driver.state_size(path)):
            raise InputError(f"inputs[{path!r}] must have 1 or {size} values a step, not {channels}.")


def _own_dt(net: Any) -> float:
    if isinstance(net, brainstate.nn.Module):
        return _in_ms(brainstate.environ.all().get("dt", bm.get_dt()))
    return (built_dt(net) if isinstance(net, bp.DynamicalSystem) else None) or float(bm.get_dt())


def _interventions(
    driver: Driver, lesions: Any, stimuli: Any, steps: int, dt: float
) -> tuple[tuple[Intervention, ...], list[Gate]]:
    lesions, stimuli = (list(x) if isinstance(x, list | tuple) else [x] for x in (lesions, stimuli))
    lesions = [Lesion(own) if isinstance(own, str) else own for own in lesions]
    if not all(isinstance(own, Lesion) for own in lesions) or not all(isinstance(own, Stimulus) for own in stimuli):
        raise InputError('lesions takes names or st.Lesion("I", start=200.0), and stimuli takes st.Stimulus("E", 0.5).')
    found = list(driver.interventions)
    gates = []
    for own in (*lesions, *stimuli):
        first = _in_steps("start", positive("start", _in_ms(own.start), or_zero=True), dt, least=0)
        end = steps if own.stop is None else _in_steps("stop", positive("stop", _in_ms(own.stop)), dt)
        if first >= min(end, steps):
            raise InputError(
                f"{own.target!r} would never be perturbed: from {first * dt:g} to {min(end, steps) * dt:g} ms."
            )
        window = whole() if first > 0 or end < steps else None
        gates += [] if window is None else [(first, end)]
        if isinstance(own, Lesion):
            found.append(perturbing.lesion(driver, own.target, own.neurons, window))
        elif isinstance(own.strength, str):
            raise InputError(f"A simulation has no trials' info, so a strength is a number, not {own.strength!r}.")
        else:
            found.append(perturbing.stimulus(driver, own.target, own.strength, own.neurons, window))
    return tuple(found), gates


def _in_ms(time: Any) -> Any:
    return float(time.to_decimal(u.ms)) if isinstance(time, u.Quantity) else time


def _in_steps(name: str, time: float, dt: float, least: int = 1) -> int:
    steps = round(time / dt)
    if not math.isclose(steps, time / dt, rel_tol=1e-6, abs_tol=1e-6) or not least <= steps <= _MOST_STEPS:
        raise InputError(
            f"{name}={time:g} ms must be a whole number of steps of {dt:g} ms, and {_MOST_STEPS:,} at most."
        )
    return steps


def _progress_bar(steps: int, dt: float, is_shown: bool) -> tqdm:
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    layout = "simulated {n:.0f} of {total:.0f} ms {bar} {elapsed}, {remaining} left"
    pace = {"delay": 1.0, "mininterval": 0.1 if is_live else 5.0}
    return tqdm(total=steps, unit_scale=dt if dt != 1 else False, bar_format=layout, disable=not is_shown, **pace)
