"""A set of trials as a table, with a row for each answer: a trial, or a scored step where targets are by step."""

from dataclasses import dataclass

import numpy as np

from ..masks import by_output, column_moments, is_plain, r_squared, scored_steps, trial_weights, window_means, within
from ..trials import Trials
from ..windows import Window, host_mask


@dataclass(frozen=True)
class Rows:
    """``window`` is bool (T, N). Rows run trial by trial, and a trial whose window is empty has none.

    ``mask`` is the trials' own inside the window, where it has weights or is by output.
    """

    window: np.ndarray
    per_step: bool
    mask: np.ndarray | None = None

    @classmethod
    def of(cls, trials: Trials, window: Window) -> "Rows":
        """A step or a trial whose targets are all NaN has no row."""
        mask = trials.mask
        inside = host_mask(window, trials.steps, trials.events, trials.lengths, mask)
        inside = scored_steps(inside if mask is None else within(mask, inside), trials.targets, trials.per_step)
        return cls(inside, trials.per_step, None if is_plain(mask) else within(mask, inside))

    @property
    def weights(self) -> np.ndarray:
        """(rows, K), or (rows, 1) where all outputs weigh the same."""
        if self.mask is None:
            return np.ones((len(self.trials), 1))
        return self.take(by_output(self.mask).astype(float) if self.per_step else trial_weights(self.mask))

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
        return self.take(window_means(outputs, self.window if self.mask is None else self.mask))


def score(true: np.ndarray, answers: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The weighted share of classes that are right or, for floats, R² averaged over the targets that vary."""
    if true.dtype.kind == "f":
        return r_squared(answers, true, weights)
    return float(np.average(answers == true, weights=None if weights is None or not len(true) else weights[:, 0]))


def constant_guess(known: np.ndarray, rows: int, weights: np.ndarray | None = None) -> np.ndarray:
    """The best that can be done without the inputs: the commonest known class, or the known targets' mean."""
    if known.dtype.kind == "f":
        return np.full((rows, *known.shape[1:]), column_moments(known, weights)[0])
    return np.full(rows, np.bincount(known, None if weights is None else weights[:, 0]).argmax())


def balanced(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The (rows, 1) weights, scaled so that those of each class sum to 1."""
    return weights / np.bincount(labels, weights[:, 0])[labels, None]
