"""Running a Trainer's network over a whole set of trials, without training it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import brainpy.math as bm
import jax
import numpy as np
from numpy.typing import ArrayLike

from .. import requirements
from ..batch import Batch
from ..errors import InputError, one_of, whole_number
from ..model.driver import Driver
from ..networks.mode import state_signal
from ..recording import Recording
from ..trials import Trials
from ..trials.access import like_inputs
from ..trials.limits import check_size
from ..trials.sources import Source
from ..windows import host_mask
from . import eager
from .batches import Batches
from .checks import Checker
from .compiled import Compiled
from .options import Options
from .passes import EvaluationConditions, Passes
from .tally import Sums, Tally


@dataclass
class Evaluator:
    """With ``noise``, the network's noise is on. A trial's draws follow from the ``seed`` and its place.

    Attributes:
        scores, answers: the Trainer's passes over a batch, which give its sums, and its outputs and predictions.
    """

    options: Options
    driver: Driver
    checker: Checker
    batches: Batches
    passes: Passes
    compiled: Compiled
    scores: Callable[[Batch], Sums]
    answers: Callable[[Batch], dict[str, Any]]

    def tally(self, source: Source, noise: bool = False, seed: int = 0, refresh: bool = True) -> Tally:
        """Without ``refresh``, the caller knows that none of the user's code has run since changes were looked for."""
        window = self.options.window
        if isinstance(source, Trials):
            self.checker.scoring(source, window)
            results = (sums for _, sums in self._results("scores", source, noise, seed, refresh=refresh))
        else:
            random = _generator(noise, seed)
            batches = (self.batches.single(trials) for trials in self.batches.called(source, epoch=0))
            results = (
                self._call("scores", batch, _keys(random, batch.size), noise, not i) for i, batch in enumerate(batches)
            )
        tally = _added(results)
        if not tally.count("trials"):
            raise InputError(f"The window {window} is empty in every trial, so nothing was scored.")
        return tally

    def tallies(self, source: Source, by: str | ArrayLike, noise: bool, seed: int) -> dict[Any, Tally]:
        """One for each value of ``by``, in rising order."""
        trials = self.batches.gathered(source)
        if isinstance(by, str):
            if by not in trials.info:
                raise InputError(f"by={by!r} is no column of the trials' info, which has {list(trials.info)}.")
            by = trials.info[by]
        if np.shape(by) != (len(trials),):
            raise InputError(f"by must be a column's name, or one value a trial ({len(trials)},), not {np.shape(by)}.")
        self.checker.scoring(trials, self.options.window)
        values, groups = np.unique(np.asarray(by), return_inverse=True)
        return {
            value: _added(
                sums for _, sums in self._results("scores", trials, noise, seed, np.flatnonzero(groups == group))
            )
            for group, value in enumerate(values.tolist())
        }

    def collect(self, function: str, source: Source, noise: bool, seed: int, states: tuple[str, ...] = ()) -> Any:
        """The results for all trials: arrays of (B,) become (N,), and those of (T, B, ...) become (T, N, ...)."""
        trials = self.batches.gathered(source)
        self.checker.inputs(trials)

        def room_for(part: np.ndarray) -> np.ndarray:
            shape = (len(trials),) if part.ndim == 1 else (trials.steps, len(trials), *part.shape[2:])
            check_size("The result", shape, part.dtype, "Take fewer trials at a time: trials[:100].")
            return np.zeros(shape, part.dtype)

        whole = None
        for chosen, result in self._results(function, trials, noise, seed, states=states):
            result = jax.tree.map(np.asarray, result)
            whole = jax.tree.map(room_for, result) if whole is None else whole
            for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(result), strict=True):
                if part.ndim == 1:
                    target[chosen] = part[: len(chosen)]
                else:
                    target[: len(part), chosen] = part[: trials.steps, : len(chosen)]
        return whole

    def input_gradients(self, source: Source) -> Any:
        trials = self.batches.gathered(source)
        self.checker.scoring(trials, self.options.window)
        lengths = trials.lengths
        each = []
        for chosen, result in self._results("input_slopes", trials):
            values = np.asarray(result)
            each += [values[: lengths[trial], slot].copy() for slot, trial in enumerate(chosen)]
        return like_inputs(trials, each)

    def record(
        self, source: Source, layers: bool, states: bool | str | Sequence[str], noise: bool, seed: int
    ) -> Recording:
        trials = self.batches.gathered(source)
        driver = self.driver
        self.checker.inputs(trials)
        asked = {path: driver.state_path(path) for path in _listed(states, driver.states)}
        voltages = driver.voltages if layers else {}
        kept = tuple(sorted({*asked.values(), *voltages.values()}))
        results = self.collect("signals" if layers else "states" if kept else "answers", trials, noise, seed, kept)
        signals = results.get("signals", {})
        return Recording(
            outputs=results["outputs"],
            spikes={name: signals[name] for name in self.driver.spiking if name in signals},
            voltages={name: signals[state_signal(path)] for name, path in voltages.items()},
            states={name: signals[state_signal(path)] for name, path in asked.items()},
            window=host_mask(self.options.window, trials.steps, trials.events, trials.lengths, trials.mask),
            lengths=trials.lengths,
            events=trials.events,
            dt=self.driver.dt,
            targets=trials.targets,
            predictions=results["predictions"],
            classes=self.checker.class_names or trials.classes,
            info=dict(trials.info),
            mask=trials.mask,
        )

    def keyed(
        self, trials: Trials, noise: bool = False, seed: int = 0, indices: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Batch, np.ndarray]]:
        """For each batch: which trials it holds, the batch, and their random keys."""
        keys = _keys(_generator(noise, seed), len(trials))
        for chosen, batch in self.batches.evaluation(trials, indices):
            yield chosen, batch, np.pad(keys[chosen], (0, batch.size - len(chosen)))

    # What is compiled.

    def signals(self, batch: Batch) -> dict[str, Any]:
        return self.answers(batch) | {"signals": self.passes.latest(batch).signals}

    def states(self, batch: Batch) -> dict[str, Any]:
        """The same, in a mode that keeps no spikes."""
        return self.signals(batch)

    def input_slopes(self, batch: Batch) -> jax.Array:
        def total() -> tuple[jax.Array, Sums]:
            return self.scores(batch.with_inputs(inputs.value))["sum/loss"], {}

        inputs = bm.TrainVar(batch.inputs.astype(self.driver.dtype))
        grad = eager.grad if self.options.debug else bm.grad
        return grad(total, grad_vars={"inputs": inputs}, has_aux=True)()[0]["inputs"]

    def _one_evaluation(self, batch: Batch, conditions: EvaluationConditions) -> Any:
        self.driver.pull()
        keys, record = conditions.keys, conditions.function == "signals"
        mode = self.passes.mode(
            keys=keys,
            interventions=conditions.interventions,
            noise=conditions.noise,
            record=record,
            states=conditions.states,
        )
        return self.passes.through(getattr(self, conditions.function), batch, mode, jax.random.key(keys[0]))

    def _call(
        self, function: str, batch: Batch, keys: np.ndarray, noise: bool, refresh: bool, states: tuple[str, ...] = ()
    ) -> Any:
        if refresh:  # Not before the first batch is there: checking the trials may set the network's step.
            self.compiled.refresh(getattr(self, function).__name__)
        conditions = EvaluationConditions(
            keys, self.driver.interventions, states, function, noise, self.checker.labels_by_step
        )
        return self.compiled.start(self._one_evaluation, batch, conditions, label="evaluation").result()

    def _results(
        self,
        function: str,
        trials: Trials,
        noise: bool = False,
        seed: int = 0,
        indices: np.ndarray | None = None,
        refresh: bool = True,
        states: tuple[str, ...] = (),
    ) -> Iterator[tuple[np.ndarray, Any]]:
        for i, (chosen, batch, keys) in enumerate(self.keyed(trials, noise, seed, indices)):
            yield chosen, self._call(function, batch, keys, noise, refresh and not i, states)


def _listed(states: bool | str | Sequence[str], everything: Iterable[str]) -> list[str]:
    if isinstance(states, bool):
        return list(everything) if states else []
    if not isinstance(states, Iterable):
        raise InputError(f'states must be True or a list of paths, such as ["motor.w"], not {states!r}.')
    return [states] if isinstance(states, str) else list(states)


def _generator(noise: bool, seed: int) -> np.random.Generator:
    one_of("noise", noise, (False, True))
    return np.random.default_rng(whole_number("seed", seed, least=0))


def _keys(random: np.random.Generator, count: int) -> np.ndarray:
    return random.integers(2**32, size=count, dtype=np.uint32)


def _added(results: Iterator[dict[str, jax.Array]]) -> Tally:
    tally = Tally()
    for sums in results:
        if unmet := requirements.unmet(sums):
            raise InputError(unmet)
        tally.add({name: np.asarray(value).astype(np.float64) for name, value in sums.items()})
    return tally
