"""The linear decoder that a network has to beat. It is tuned within the trials that it is fitted to."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..errors import require
from ..trials import Trials
from ..windows import Window
from .rows import Rows, constant_guess, score
from .scaling import of_inputs

_BINS = (1, 2, 4)  # The parts into which a trial's window is divided.
_LAGS = (1, 3, 7, 15)  # The bins of history that a Wiener filter sees.
_LAG_MS = 50.0
_PENALTIES = (1e-4, 1e-2, 1e-1, 1.0, 10.0)  # On standardised features, for each row.
_PLENTY = 2000  # Trials, of which one fifth is enough to judge by.
_MOST_FEATURES = 4096  # Designs with more are not tried, unless they are the smallest.
_MOST_VALUES = 2**26  # In a Wiener filter's design. Evenly spaced rows stand for more.

Design = Callable[[Trials, np.ndarray | slice], np.ndarray]  # The (rows, features) of some rows of the trials.


def check_installed() -> None:
    require("sklearn.linear_model", "study")


def linear_answers(known: Trials, new: Trials, window: Window, seed: int) -> np.ndarray:
    """The answer for each of ``Rows.of(new, window)``.

    With a target a trial, it is logistic or ridge regression on the inputs' means over parts of the window, with or
    without their mean before it. With a target a step, it is a Wiener filter: ridge regression on the recent past.
    """
    from threadpoolctl import threadpool_limits

    rows = Rows.of(known, window)
    true = rows.take(known.targets)
    if known.per_step:
        designs = list(_histories(known, window))
        every = -(-len(true) * min(_LAGS[-1] * known.channels, _MOST_FEATURES) // _MOST_VALUES)
        used = slice(None, None, every)
    else:
        designs = list(_window_means(known, window))
        used = slice(None)
    true = true[used]
    weights = rows.weights[used]
    if len(true) < 4 or np.all(true == true[0]):
        return constant_guess(true, len(Rows.of(new, window).trials), weights)

    # On small matrices, threads only wait for each other: many times slower where the cores are shared.
    with threadpool_limits(1 if len(true) < _PLENTY else None):
        design, penalty = _tuned(known, designs, used, true, weights, seed)
        return _answers(design(known, used), true, weights, design(new, slice(None)), (penalty,), known.per_step)[0]


def _tuned(
    known: Trials, designs: list[Design], used: slice, true: np.ndarray, weights: np.ndarray, seed: int
) -> tuple[Design, float]:
    best = (-np.inf, designs[0], _PENALTIES[-1])
    splits = _splits(true, in_time=known.per_step, seed=seed)
    judged = np.concatenate([held for _, held in splits])
    for design in designs:
        features = design(known, used)
        tried = [
            _answers(features[rest], true[rest], weights[rest], features[held], _PENALTIES, known.per_step)
            for rest, held in splits
        ]
        # From the strongest penalty down, so that the simplest of equally good decoders wins.
        for penalty, answers in reversed(list(zip(_PENALTIES, np.concatenate(tried, axis=1), strict=True))):
            if (found := score(true[judged], answers, weights[judged])) > best[0]:
                best = (found, design, penalty)
    return best[1:]


def _splits(true: np.ndarray, *, in_time: bool, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Rows to fit and rows to judge by. Neighbouring steps resemble each other, so those are split in time."""
    rows = np.arange(len(true))
    if in_time:
        rest, held = np.split(rows, [len(rows) * 4 // 5])
        return [(rest, held)]
    order = np.random.default_rng(seed).permutation(rows)
    if true.ndim == 1:
        order = order[np.argsort(true[order], kind="stable")]  # Dealt out class by class.
    folds = min(5, len(rows))
    judged = range(folds if len(rows) < _PLENTY else 1)
    return [(np.setdiff1d(rows, order[fold::folds]), order[fold::folds]) for fold in judged]


def _answers(
    x: np.ndarray, true: np.ndarray, weights: np.ndarray, new: np.ndarray, penalties: tuple[float, ...], many: bool
) -> np.ndarray:
    """(penalties, new rows, ...). Where there are ``many`` rows, classes are fitted by least squares too."""
    from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
    from sklearn.preprocessing import StandardScaler

    if true.ndim == 2:
        weights = np.where(np.isnan(true), 0, weights)
        if (weights != weights[:, :1]).any():  # Each output is fitted to its own rows.
            columns = [[k] for k in range(true.shape[1])]
            return np.concatenate([_answers(x, true[:, k], weights[:, k], new, penalties, many) for k in columns], 2)
    if not (counted := weights[:, 0] > 0).all():
        x, true, weights = x[counted], true[counted], weights[counted]
    if np.all(true == true[:1]):
        return np.stack([constant_guess(true, len(new))] * len(penalties))
    shares = weights[:, 0] / weights[:, 0].mean() if np.ptp(weights) else None
    scaler = StandardScaler().fit(x)
    x = scaler.transform(x)
    new = scaler.transform(new)

    def model(alpha: float) -> Any:
        if true.ndim == 2:
            return Ridge(alpha)
        return RidgeClassifier(alpha) if many else LogisticRegression(C=1 / alpha, max_iter=1000)

    shape = (len(new), *true.shape[1:])
    return np.stack([model(penalty * len(x)).fit(x, true, shares).predict(new).reshape(shape) for penalty in penalties])


def _window_means(known: Trials, window: Window) -> Iterator[Design]:
    def design(bins: int, before: bool) -> Design:
        def features(trials: Trials, _: object) -> np.ndarray:
            rows = Rows.of(trials, window)
            return np.array([_means(trials[n].inputs[:, 0], rows.window[:, n], bins, before) for n in rows.trials])

        return features

    has_past = not Rows.of(known, window).window[0].all()
    for bins in _BINS:
        for before in (False, True) if has_past else (False,):
            if bins == 1 or (bins + 1) * known.channels <= _MOST_FEATURES:
                yield design(bins, before)


def _means(inputs: np.ndarray, scored: np.ndarray, bins: int, before: bool) -> np.ndarray:
    parts = np.array_split(inputs[scored], bins)
    if before:
        parts.append(inputs[: scored.argmax()])
    return np.concatenate([part.sum(0, dtype=float) / max(len(part), 1) for part in parts])


def _histories(known: Trials, window: Window) -> Iterator[Design]:
    width = int(np.clip(round(_LAG_MS / known.dt), 1, 10)) if known.dt else 1  # The steps in a bin.
    centre = of_inputs(known).centre

    def design(lags: int) -> Design:
        def features(trials: Trials, used: np.ndarray | slice) -> np.ndarray:
            rows = Rows.of(trials, window)
            trial = rows.trials[used]
            step = rows.steps[used]
            found = np.empty((len(step), lags, trials.channels), np.float32)
            for n, first, count in zip(*np.unique(trial, return_index=True, return_counts=True), strict=True):
                # Centred, so that the time before a trial began counts as ordinary activity, not as silence.
                so_far = np.pad(np.cumsum(trials[n].inputs[:, 0] - centre, axis=0), ((1, 0), (0, 0)))
                ends = step[first : first + count] + 1
                for lag in range(lags):
                    stop, start = (np.maximum(ends - back * width, 0) for back in (lag, lag + 1))
                    found[first : first + count, lag] = so_far[stop] - so_far[start]
            return found.reshape(len(step), -1)

        return features

    return (design(lags) for lags in _LAGS if lags == 1 or lags * known.channels <= _MOST_FEATURES)
