"""From times to steps. Bins are half-open and start at the trial's start; a time on an edge opens its bin."""

import numpy as np

from ..errors import InputError
from .contents import checked_dt
from .limits import FINE_DT, MAX_BINS, MAX_FINE_BINS, check_cells


def bin_width(dt: float) -> float:
    width = checked_dt(dt)
    if width is None:
        raise InputError("Binning spike times needs dt, the width of a step in milliseconds.")
    return width


def slack_of(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """How far below an edge a time may lie and still be on it, in seconds.

    Decimal times are rounded in binary. This is more than that rounding, and far less than any clock's tick.
    """
    return np.maximum(1e-10, 4 * np.spacing(np.maximum(np.abs(start), np.abs(stop))))


class Bins:
    """The bins of trials that run from ``start`` to ``stop``, both (N,) in seconds."""

    def __init__(self, start: np.ndarray, stop: np.ndarray, dt: float, channels: int, limit: int = MAX_BINS) -> None:
        self.start = start
        self.stop = stop
        self.width = dt / 1000
        self.channels = channels
        self.slack = slack_of(start, stop)
        lengths = np.maximum(np.ceil((stop - start - self.slack) / self.width), 1)
        if dt < FINE_DT and lengths.max() > MAX_FINE_BINS:
            raise InputError(
                f"At dt={dt:g} a trial has {lengths.max():,.0f} steps; below {FINE_DT} ms the limit is "
                f"{MAX_FINE_BINS:,}. dt is in milliseconds: for {dt:g} s give {dt * 1000:g}."
            )
        if lengths.max() > limit:
            which = f" It is trial {lengths.argmax()}, counted from 0." if np.median(lengths) <= limit else ""
            raise InputError(
                f"A trial of {(stop - start).max():.6g} s at dt={dt:g} ms has {lengths.max():,.0f} steps; the limit "
                f"is {limit:,}.{which} Check that dt is in milliseconds, the unit of the times, and where trials stop."
            )
        self.lengths = lengths.astype(np.int32)
        check_cells(self.lengths.max(), channels)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """A time lies in a trial if it is at least the first of these and below the second."""
        return self.start - self.slack, self.stop - self.slack

    def steps(self, times: np.ndarray) -> np.ndarray:
        """The step of one time in each trial. A time at the trial's stop gives its length."""
        low, high = self.bounds()
        inside = np.minimum(np.floor((times - low) / self.width), self.lengths - 1)
        return np.where(times >= high, self.lengths, inside).astype(np.int32)

    def holds(self, times: np.ndarray, *, or_stop: bool = False) -> np.ndarray:
        """Whether one time in each trial lies inside it."""
        low, high = self.bounds()
        return (times >= low) & (times <= self.stop + self.slack if or_stop else times < high)

    def positions(self, trial: int, times: np.ndarray, channels: np.ndarray) -> np.ndarray:
        """``step * F + channel`` of each spike, in the order given; -1 for those outside the trial."""
        low = self.start[trial] - self.slack[trial]
        high = self.stop[trial] - self.slack[trial]
        inside = (times >= low) & (times < high)
        step = np.minimum(np.floor((np.where(inside, times, low) - low) / self.width), self.lengths[trial] - 1)
        return np.where(inside, step.astype(np.int32) * self.channels + channels, -1).astype(np.int32)


def through_last_spike(start: np.ndarray, last: np.ndarray, dt: float) -> np.ndarray:
    """Stops that end each trial with the bin of its last spike."""
    width = dt / 1000
    return start + (np.floor((np.maximum(last, start) - start + slack_of(start, last)) / width) + 1) * width
