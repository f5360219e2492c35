"""Intervals and the paired test, from a jackknife that leaves out whatever belongs together at once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from ..trials import Trials
from ..trials.core import copies_of, times_of
from . import timescales
from .metrics import Statistic
from .rows import Rows

LEVEL = 0.95
_MOST_CLUSTERS = 200  # More are joined at random, which changes the standard error's precision only.
_BLOCKS_A_FOLD = 6
_SCALES_A_BLOCK = 10  # A block lasts at least so many of the target's time scales, unless its fold is shorter.


class Estimate(NamedTuple):
    """A score, and the ends of its 95 % interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Jackknife:
    """For each row, its ``fold``, and its ``cluster``: rows of different clusters are taken to be independent."""

    cluster: np.ndarray
    fold: np.ndarray
    words: str

    @classmethod
    def of(cls, trials: Trials, rows: Rows, fold: np.ndarray, groups: np.ndarray | None) -> "Jackknife":
        """Groups if there are any; else blocks of time, for what is split in time; else trials."""
        times = times_of(trials)
        if groups is not None:
            cluster, kind = groups[rows.trials], "groups"
        elif times is not None:
            cluster, kind = _blocks(trials, rows, times, fold), "blocks of time"
        else:
            copies = copies_of(trials)
            cluster, kind = rows.trials if copies is None else copies[rows.trials], "trials"
        distinct, cluster = np.unique(cluster, return_inverse=True)
        joined = np.random.default_rng(0).permutation(len(distinct)) % _MOST_CLUSTERS
        return cls(joined[cluster], fold, f"{len(distinct)} {kind}")

    def estimate(self, statistic: Statistic, weights: np.ndarray, *, is_share: bool) -> Estimate:
        """For a share, Wilson's interval at the effective number of rows. For R², one that is even in log(1 - R²)."""
        value = statistic(weights)
        error, freedom = self._standard_error(statistic, weights)
        t = stats.t.ppf((1 + LEVEL) / 2, freedom)
        if not is_share:
            factor = np.exp(min(t * error / (1 - value), 50)) if value < 1 else 1.0
            return Estimate(value, float(1 - (1 - value) * factor), float(1 - (1 - value) / factor))
        # Answers that are all right show no spread, and yet prove no more than so many rows can.
        spread = value * (1 - value)
        rows = min(spread / error**2, len(weights)) if spread > 0 and error > 0 else len(weights)
        pull = t**2 / rows
        middle, half = (value + pull / 2) / (1 + pull), np.sqrt(pull * spread + pull**2 / 4) / (1 + pull)
        return Estimate(value, float(np.clip(middle - half, 0, value)), float(np.clip(middle + half, value, 1)))

    def compare(self, first: Statistic, second: Statistic, weights: np.ndarray) -> tuple[Estimate, float]:
        """The first score less the second, and the two-sided p-value of the paired t-test that they are equal."""

        def difference(weights: np.ndarray) -> float:
            return first(weights) - second(weights)

        value = difference(weights)
        error, freedom = self._standard_error(difference, weights)
        half = float(stats.t.ppf((1 + LEVEL) / 2, freedom) * error)
        if error < 1e-12:  # All clusters agree, which by chance they do as often as so many coins.
            p = 1.0 if abs(value) < 1e-12 else 0.5**freedom
        else:
            p = float(2 * stats.t.sf(abs(value) / error, freedom))
        return Estimate(value, value - half, value + half), p

    def _standard_error(self, statistic: Statistic, weights: np.ndarray) -> tuple[float, int]:
        """With its degrees of freedom.

        Each fold's decoder is trained on the other folds' rows, which ties the clusters together; their variance is
        raised by the ratio of held-out rows to training rows for that. And each fold has a decoder of its own, so
        folds may differ by more still; then their spread counts.
        """
        by_cluster, clusters = _jackknife(statistic, weights, self.cluster)
        by_fold, folds = _jackknife(statistic, weights, self.fold)
        return float(np.fmax(by_cluster * np.sqrt(folds / max(folds - 1, 1)), by_fold)), clusters - 1


def _jackknife(statistic: Statistic, weights: np.ndarray, part_of: np.ndarray) -> tuple[float, int]:
    parts = np.unique(part_of[weights.any(1)])
    if len(parts) < 2:
        return float("nan"), len(parts)
    without = [statistic(weights * (part_of != part)[:, None]) for part in parts]
    return float(np.sqrt((len(parts) - 1) * np.var(without))), len(parts)


def _blocks(trials: Trials, rows: Rows, times: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """Each fold's rows in a few equal runs of time."""
    at = times[rows.trials] + (rows.steps if rows.per_step else 0)
    scale = timescales.of_course(trials, rows) if rows.per_step else 1
    block = np.empty(len(at), int)
    for number in np.unique(fold):
        members = np.flatnonzero(fold == number)
        members = members[at[members].argsort(kind="stable")]
        count = np.clip(len(np.unique(at[members])) // (_SCALES_A_BLOCK * scale), 1, _BLOCKS_A_FOLD)
        block[members] = number * _BLOCKS_A_FOLD + np.arange(len(members)) * count // len(members)
    return block
