"""The features that a linear decoder is tried on. Simpler ones come first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from ..trials import Trials
from ..trials.access import frames_of, holds_counts
from ..windows import Window
from . import timescales
from .rows import Rows
from .scaling import of_inputs

MOST_FEATURES = 4096  # Designs with more are not tried, unless they are the smallest.
_PARTS = (1, 2, 4, 8)  # Into which a trial's window is divided.
_LAGS = (1, 3, 7, 15)  # The bins of history that a Wiener filter sees.
_RATIO = 3  # Between the time constants of neighbouring filters.


class Measure(NamedTuple):
    """What is taken of each channel: ``before`` at each step, then a mean over time, then ``after``."""

    name: str
    before: Callable[[np.ndarray], np.ndarray]
    after: Callable[[np.ndarray], np.ndarray]
    usual: np.ndarray  # (F,) about the mean of ``before``, which stands for the time before a trial began.


@dataclass(frozen=True)
class Design:
    """``averages`` takes a trial's (T, F) values and its bool (T,) scored steps to (rows, ``size``, F) means."""

    words: str
    measure: Measure
    averages: Callable[[np.ndarray, np.ndarray], np.ndarray]
    size: int

    def of(self, trials: Trials, rows: Rows, every: int = 1) -> np.ndarray:
        """The (rows, features) of every so many rows."""
        found = []
        passed = 0
        for n in np.flatnonzero(rows.window.any(0)).tolist():
            inputs = frames_of(trials, n)
            scored = rows.window[: len(inputs), n]
            if rows.per_step:
                steps = np.flatnonzero(scored)
                scored = np.isin(np.arange(len(inputs)), steps[-passed % every :: every])
                passed += len(steps)
            values = self.measure.before(inputs) - self.measure.usual
            found.append(self.measure.after(self.averages(values, scored) + self.measure.usual).astype(np.float32))
        return np.concatenate(found).reshape(-1, self.size * trials.channels)


def designs(known: Trials, window: Window) -> list[Design]:
    found = list((_by_step if known.per_step else _by_trial)(known, window, _measures(known)))
    return [design for design in found if design.size == 1 or design.size * known.channels <= MOST_FEATURES]


def _measures(known: Trials) -> list[Measure]:
    centre, spread = of_inputs(known)
    if holds_counts(known):
        return [Measure("counts", _same, _same, centre), Measure("the roots of counts", _same, _root, centre)]

    def standardised(values: np.ndarray) -> np.ndarray:
        return (values - centre) / np.where(spread > 0, spread, np.inf)

    def amplitude(values: np.ndarray) -> np.ndarray:
        return np.abs(standardised(values))

    usual = np.sqrt(2 / np.pi) * (spread > 0)  # That of a Gaussian.
    return [
        Measure("means", standardised, _same, np.zeros_like(centre)),
        Measure("amplitudes", amplitude, _same, usual),
        Measure("log amplitudes", amplitude, lambda means: np.log(np.maximum(means, 0) + 0.01), usual),
    ]


def _same(values: np.ndarray) -> np.ndarray:
    return values


def _root(means: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(means, 0))


def _by_trial(known: Trials, window: Window, measures: list[Measure]) -> Iterator[Design]:
    rows = Rows.of(known, window)
    scored = rows.window[:, rows.trials]
    steps = int(np.median(scored.sum(0)))
    for parts in (parts for parts in _PARTS if parts == 1 or parts < steps):
        for past in (False, True) if not scored[0].all() else (False,):
            where = ("the window" if parts == 1 else f"{parts} parts of the window") + " and before it" * past
            for measure in measures:
                averages = partial(_in_parts, parts=parts, past=past)
                yield Design(f"{measure.name} in {where}", measure, averages, parts + past)
    parts = min(steps, MOST_FEATURES // known.channels)
    if parts > _PARTS[-1] or 1 < parts == steps:
        words = "the samples themselves" if parts == steps else f"{measures[0].name} in {parts} parts of the window"
        yield Design(words, measures[0], partial(_in_parts, parts=parts, past=False), parts)


def _in_parts(values: np.ndarray, scored: np.ndarray, parts: int, past: bool) -> np.ndarray:
    so_far = _running_sum(values[scored])
    edges = np.arange(parts + 1) * (len(so_far) - 1) // parts
    means = np.diff(so_far[edges], axis=0) / np.maximum(np.diff(edges), 1)[:, None]
    if past:
        first = scored.argmax()
        means = np.vstack([means, values[:first].sum(0) / max(first, 1)])
    return means[None]


def _by_step(known: Trials, window: Window, measures: list[Measure]) -> Iterator[Design]:
    beat = timescales.beat_of(known)

    def spoken(steps: list[int]) -> str:
        *first, last = (f"{count * (known.dt or 1):g}" for count in steps)
        return f"{', '.join(first)}{' and ' * bool(first)}{last} {'ms' if known.dt else 'steps'}"

    for lags in _LAGS:
        for measure in measures if lags <= 3 else measures[:1]:
            words = f"{measure.name} in the last {f'{lags} bins of ' * (lags > 1)}{spoken([beat])}"
            yield Design(words, measure, partial(_lagged, lags=lags, width=beat), lags)
    if beat > 1:
        lags = _LAGS[-1]
        yield Design(f"the last {lags} samples", measures[0], partial(_lagged, lags=lags, width=1), lags)

    # The longest bank reaches past the target's own time scale, and two others stop short of it.
    longest = max(
        int(np.ceil(np.log(timescales.of_course(known, Rows.of(known, window)) / beat) / np.log(_RATIO))) + 2, 3
    )
    for size in range(max(longest - 2, 2), longest + 1):
        taus = [beat * _RATIO**power for power in range(size)]
        for measure in measures:
            yield Design(f"{measure.name} filtered over {spoken(taus)}", measure, partial(_filtered, taus=taus), size)


def _lagged(values: np.ndarray, scored: np.ndarray, lags: int, width: int) -> np.ndarray:
    so_far = _running_sum(values)
    ends = np.flatnonzero(scored) + 1
    means = np.empty((len(ends), lags, values.shape[1]), np.float32)
    for lag in range(lags):
        stop, start = (np.maximum(ends - back * width, 0) for back in (lag, lag + 1))
        means[:, lag] = (so_far[stop] - so_far[start]) / width
    return means


def _filtered(values: np.ndarray, scored: np.ndarray, taus: list[int]) -> np.ndarray:
    decays = np.exp(-1 / np.array(taus))
    return np.stack([lfilter([1 - decay], [1, -decay], values, axis=0)[scored] for decay in decays], axis=1)


def _running_sum(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros((1, values.shape[1])), values.cumsum(0)])
