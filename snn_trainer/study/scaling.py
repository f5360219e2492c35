"""The centre and the spread of inputs and targets, which a network's first and last layers keep."""

from typing import NamedTuple

import numpy as np

from ..masks import column_moments
from ..trials import Trials

_FARTHEST = 10.0  # The most spreads that a training input lies from its centre.
_MOST_TRIALS = 2000  # Evenly spaced ones stand for a larger set.


class ChannelStatistics(NamedTuple):
    """One value a channel. The spread of a constant channel is exactly 0."""

    centre: np.ndarray
    spread: np.ndarray

    @property
    def inverse(self) -> np.ndarray:
        """1 / spread. It is 0 for a constant channel: nothing was learned of it, should it wake up later."""
        return np.divide(1, self.spread, out=np.zeros_like(self.spread), where=self.spread > 0)

    def shared_by(self, planes: int) -> "ChannelStatistics":
        """With one centre and one spread for all the pixels of each of an image's planes."""
        centres, spreads = (values.reshape(planes, -1) for values in self)
        spread = np.sqrt((spreads**2).mean(1) + centres.var(1))
        return ChannelStatistics(*(values.repeat(centres.shape[1]) for values in (centres.mean(1), spread)))


def of_inputs(trials: Trials) -> ChannelStatistics:
    """The mean and standard deviation over all steps, but no unit that hardly fires is blown up to a giant."""
    chosen = np.unique(np.linspace(0, len(trials) - 1, _MOST_TRIALS).astype(int))
    origin = trials[0].inputs[0, 0].astype(float)  # Measured from here, a constant channel is exactly 0.
    total, squares, lowest, highest = np.zeros((4, trials.channels))
    for trial in trials[chosen]:
        values = trial.inputs[: trial.lengths[0], 0] - origin
        total += values.sum(0)
        squares += np.square(values).sum(0)
        lowest = np.minimum(lowest, values.min(0))
        highest = np.maximum(highest, values.max(0))
    steps = trials.lengths[chosen].sum()
    mean = total / steps
    deviation = np.sqrt(np.maximum(squares / steps - mean**2, 0))
    return ChannelStatistics(
        origin + mean, np.maximum(deviation, np.maximum(highest - mean, mean - lowest) / _FARTHEST)
    )


def of_targets(values: np.ndarray, weights: np.ndarray) -> ChannelStatistics:
    """Of (rows, K) scored targets, each output by its own entries and their weights."""
    if not len(values):
        return ChannelStatistics(np.zeros(values.shape[1]), np.ones(values.shape[1]))
    mean, variance = column_moments(np.where(np.isinf(values), np.nan, values), weights)  # The Trainer names these.
    return ChannelStatistics(mean, np.sqrt(variance))
