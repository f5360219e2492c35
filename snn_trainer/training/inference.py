"""Running a Trainer's network over a whole set of trials, without training it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ..batch import Batch
from ..errors import InputError, one_of, whole_number
from ..networks import Driver
from ..recording import Recording
from ..trials import Trials
from ..trials.access import like_inputs
from ..trials.limits import check_size
from ..windows import Window, host_mask
from .batches import Batches, Source
from .checks import Checker
from .tally import Tally


class Runner:
    """Makes ``call(batch, its trials' keys)`` for each batch. A trial's key follows from the seed and its place."""

    def __init__(
        self, call: Callable[[Batch, np.ndarray], Any], batches: Batches, checker: Checker, noise: bool, seed: int
    ) -> None:
        one_of("noise", noise, (False, True))
        self._call = call
        self._batches = batches
        self._checker = checker
        self._seed = whole_number("seed", seed, least=0)

    def tally(self, source: Source, window: Window) -> Tally:
        if isinstance(source, Trials):
            self._checker.scoring(source, window)
            results: Iterator[Any] = (sums for _, sums in self._results(source))
        else:
            random = np.random.default_rng(self._seed)
            batches = (self._batches.single(trials) for trials in self._batches.called(source, epoch=0))
            results = (self._call(batch, _keys(random, batch.size)) for batch in batches)
        tally = _added(results)
        if not tally.count("trials"):
            raise InputError(f"The window {window} is empty in every trial, so nothing was scored.")
        return tally

    def tallies(self, trials: Source, window: Window, by: Any) -> dict[Any, Tally]:
        """One for each value of ``by``, in rising order."""
        if not isinstance(trials, Trials):
            raise InputError("by= needs st.Trials, not a callable. Join its batches with st.Trials.concat.")
        if isinstance(by, str):
            if by not in trials.info:
                raise InputError(f"by={by!r} is no column of the trials' info, which has {list(trials.info)}.")
            by = trials.info[by]
        if np.shape(by) != (len(trials),):
            raise InputError(f"by must be a column's name, or one value a trial ({len(trials)},), not {np.shape(by)}.")
        self._checker.scoring(trials, window)
        values, groups = np.unique(np.asarray(by), return_inverse=True)
        return {
            value: _added(sums for _, sums in self._results(trials, np.flatnonzero(groups == group)))
            for group, value in enumerate(values.tolist())
        }

    def collect(self, trials: Trials) -> Any:
        """The results for all trials: arrays of (B,) become (N,), and those of (T, B, ...) become (T, N, ...)."""
        self._checker.inputs(trials)

        def room_for(part: np.ndarray) -> np.ndarray:
            shape = (len(trials),) if part.ndim == 1 else (trials.steps, len(trials), *part.shape[2:])
            check_size("The result", shape, part.dtype, "Take fewer trials at a time: trials[:100].")
            return np.zeros(shape, part.dtype)

        whole = None
        for chosen, result in self._results(trials):
            result = jax.tree.map(np.asarray, result)
            whole = jax.tree.map(room_for, result) if whole is None else whole
            for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(result), strict=True):
                if part.ndim == 1:
                    target[chosen] = part[: len(chosen)]
                else:
                    target[: len(part), chosen] = part[: trials.steps, : len(chosen)]
        return whole

    def like_inputs(self, trials: Trials) -> Any:
        """(T, B, F) results, in the shape that the inputs came in."""
        lengths = trials.lengths
        each = []
        for chosen, result in self._results(trials):
            values = np.asarray(result)
            each += [values[: lengths[trial], slot].copy() for slot, trial in enumerate(chosen)]
        return like_inputs(trials, each)

    def _results(self, trials: Trials, indices: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, Any]]:
        keys = _keys(np.random.default_rng(self._seed), len(trials))
        for chosen, batch in self._batches.evaluation(trials, indices):
            yield chosen, self._call(batch, np.pad(keys[chosen], (0, batch.size - len(chosen))))


def _keys(random: np.random.Generator, count: int) -> np.ndarray:
    return random.integers(2**32, size=count, dtype=np.uint32)


def _added(results: Iterator[dict[str, jax.Array]]) -> Tally:
    tally = Tally()
    for sums in results:
        tally.add({name: np.asarray(value).astype(np.float64) for name, value in sums.items()})
    return tally


def recording(
    results: dict[str, Any], trials: Trials, window: Window, driver: Driver, classes: tuple[str, ...] | None
) -> Recording:
    def in_order(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: arrays[name] for name in driver.spiking if arrays.get(name) is not None}

    return Recording(
        outputs=results["outputs"],
        spikes=in_order(results.get("spikes", {})),
        voltages=in_order(results.get("voltages", {})),
        window=host_mask(window, trials.steps, trials.events, trials.lengths, trials.mask),
        lengths=trials.lengths,
        events=trials.events,
        dt=driver.dt,
        targets=trials.targets,
        predictions=results["predictions"],
        classes=classes or trials.classes,
        info=dict(trials.info),
    )


def lesion_factors(driver: Driver, population: str, neurons: Any) -> np.ndarray:
    """(H,): 0 for each silenced neuron, and 1 for the others."""
    sizes = driver.sizes
    if population not in sizes:
        raise InputError(f"There is no population {population!r} to lesion. The network has {list(sizes)}.")
    size = sizes[population]
    chosen = np.arange(size) if neurons is None else np.atleast_1d(neurons)
    is_mask = chosen.dtype == bool and chosen.shape == (size,)
    is_list = chosen.ndim == 1 and chosen.dtype.kind in "iu" and ((chosen >= 0) & (chosen < size)).all()
    if chosen.size and not is_mask and not is_list:
        raise InputError(
            f"neurons must be numbers from 0 to {size - 1}, or {size} bools, as {population!r} has {size} neurons; "
            f"not {np.array2string(chosen, threshold=8)}."
        )
    factors = np.ones(size, driver.dtype)
    factors[chosen if is_mask else chosen.astype(int)] = 0
    return factors
