"""The time scales of a set of trials: how fast its target changes, and how late its responses come."""

import numpy as np
from scipy.signal import correlate

from ..trials import Trials
from ..trials.access import frames_of
from .rows import Rows

_BEAT_MS = 50.0  # The bin in which behaviour is usually decoded.
_MOST_TRIALS = 200  # Evenly spaced ones stand for a larger set.
_MOST_OUTPUTS = 32


def beat_of(trials: Trials) -> int:
    """The steps in a bin of about 50 ms, from 1 to 10."""
    return int(np.clip(round(_BEAT_MS / trials.dt), 1, 10)) if trials.dt else 1


def of_course(trials: Trials, rows: Rows) -> int:
    """The lag, in steps, at which the autocorrelation of targets by step has fallen to 1/e, averaged over outputs.

    Classes count as one output each. The lag is at most a quarter of the longest trial.
    """
    taken = rows.trials % -(-len(trials) // _MOST_TRIALS) == 0
    values = rows.take(trials.targets)[taken]
    if values.ndim == 1:
        values = values[:, None] == np.unique(values)
    values = np.where((rows.weights[taken] > 0) & np.isfinite(values), values, np.nan)
    longest = max(int(trials.lengths.max()) // 4, 1)
    # The trials are laid end to end, so far apart that no lag reaches into the next.
    place = np.unique(rows.trials[taken], return_inverse=True)[1] * (trials.steps + longest) + rows.steps[taken]
    curves = []
    for column in values.T[:: -(-values.shape[1] // _MOST_OUTPUTS) or 1]:
        known = ~np.isnan(column)
        if known.any() and np.ptp(column[known]) > 0:
            course, present = np.zeros((2, place[-1] + 1 + longest))
            course[place[known]] = (column[known] - column[known].mean()) / column[known].std()
            present[place[known]] = 1
            products, pairs = (correlate(x, x)[len(x) - 1 :][:longest] for x in (course, present))
            curves.append(products / np.maximum(pairs, 1))
    if not curves:
        return 1
    fallen = np.flatnonzero(np.mean(curves, axis=0) < np.exp(-1))
    return int(fallen[0]) if len(fallen) else longest


def latency_of(trials: Trials) -> int:
    """The steps after the onset that say nothing yet of a trial's class, in tenths of the shortest window.

    What a step says is the variance between its class means beyond what chance gives. The latency is that with which
    the rest of the window has the best ratio of signal to noise, unless it would lose a tenth of the signal.
    """
    steps = int((trials.lengths - trials.onsets).min())
    labels = np.unique(np.asarray(trials.targets).ravel(), return_inverse=True)[1]
    sizes = np.bincount(labels)
    if trials.mask is not None or steps < 10 or not 1 < len(sizes) < len(trials) == len(labels):
        return 0
    edges = np.arange(11) * steps // 10
    windows = (frames_of(trials, n)[onset : onset + steps] for n, onset in enumerate(trials.onsets))
    tenths = np.array([np.add.reduceat(window, edges[:-1], dtype=float) for window in windows])
    tenths -= tenths.mean(0)
    spread = tenths.var(0, ddof=1)
    between = sum(tenths[labels == label].sum(0) ** 2 / size for label, size in enumerate(sizes))
    freedom = len(sizes) - 1
    signal = np.where(spread > 0, between / np.where(spread > 0, spread, 1) - freedom, 0).sum(1)
    if signal.sum() <= 5 * np.sqrt(2 * freedom * np.count_nonzero(spread)):  # Chance might give as much.
        return 0
    left = signal[::-1].cumsum()[::-1][:6]
    return int(edges[np.where(left >= 0.9 * left[0], left / np.sqrt(10 - np.arange(6)), 0).argmax()])
