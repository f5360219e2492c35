"""A set of trials as a table, with a row for each answer: a trial, or a scored step where targets are by step."""

from dataclasses import dataclass

import numpy as np

from ..trials import Trials
from ..windows import Window, host_mask


@dataclass(frozen=True)
class Rows:
    """``window`` is bool (T, N). Rows run trial by trial, and a trial whose window is empty has none."""

    window: np.ndarray
    per_step: bool

    @classmethod
    def of(cls, trials: Trials, window: Window) -> "Rows":
        return cls(host_mask(window, trials.steps, trials.events, trials.lengths, trials.mask), trials.per_step)

    @property
    def trials(self) -> np.ndarray:
        return np.nonzero(self.window.T)[0] if self.per_step else np.flatnonzero(self.window.any(0))

    @property
    def steps(self) -> np.ndarray:
        return np.nonzero(self.window.T)[1]

    def take(self, values: np.ndarray | None) -> np.ndarray:
        """Targets or predicted classes, as (rows,) classes or (rows, K) floats."""
        assert values is not None
        rows = values[self.steps, self.trials] if self.per_step else values[self.trials]
        return rows.reshape(len(rows), int(np.prod(rows.shape[1:]))) if rows.dtype.kind == "f" else rows.ravel()

    def answers(self, outputs: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        """A network's answer in each row: its class, its outputs at that step, or their mean over the window."""
        if classes is not None:
            return self.take(classes)
        if self.per_step:
            return self.take(outputs)
        totals = np.where(self.window[..., None], outputs, 0).sum(0, dtype=float)
        return self.take(totals / np.maximum(self.window.sum(0), 1)[:, None])


def score(true: np.ndarray, answers: np.ndarray) -> float:
    """The share of classes that are right or, for floats, R² averaged over the targets that vary."""
    if true.dtype.kind != "f":
        return float(np.mean(answers == true))
    varies = np.ptp(true, axis=0) > 0
    if not varies.any():
        return float("nan")
    errors = np.mean(np.square(answers - true, dtype=float), axis=0)
    return float(np.mean(1 - errors[varies] / true.var(0, dtype=float)[varies]))


def constant_guess(known: np.ndarray, rows: int) -> np.ndarray:
    """The best that can be done without the inputs: the commonest known class, or the known targets' mean."""
    guess = known.mean(0, dtype=float) if known.dtype.kind == "f" else np.bincount(known).argmax()
    return np.full((rows, *known.shape[1:]), guess)
