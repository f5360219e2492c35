"""Units of time, and telling when times are in another one than was said."""

import re
from collections.abc import Iterable
from datetime import timedelta

import numpy as np

from ..errors import InputError

_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_TYPICAL_INTERVAL = 0.05  # Seconds between one neuron's spikes.


def per_second(unit: str | None) -> float:
    """How many of ``unit`` make a second: "s", "ms", "us", or a clock rate such as "30kHz". None is seconds."""
    text = "s" if unit is None else re.sub("[µμ]", "u", str(unit)).strip().lower()
    if text in _PER_SECOND:
        return _PER_SECOND[text]
    rate = re.fullmatch(r"(\d+\.?\d*)\s*(k?)hz", text)
    if rate is None or float(rate[1]) == 0:
        raise InputError(f"A time unit is s, ms, us, ns or a sampling rate such as 30kHz, not {unit!r}.")
    return float(f"{rate[1]}e3" if rate[2] else rate[1])


def stated_seconds(times: object) -> np.ndarray | None:
    """Times that carry their unit, as float64 seconds: timedeltas, and the quantities of Neo. None for any others."""
    if hasattr(times, "rescale"):
        return np.asarray(times.rescale("s"), np.float64)
    if isinstance(times, list | tuple) and not (times and isinstance(times[0], timedelta | np.timedelta64)):
        return None
    array = np.asarray(times)
    if array.dtype == object and any(isinstance(value, timedelta) for value in array.flat[:100]):
        seconds = [value.total_seconds() if isinstance(value, timedelta) else np.nan for value in array.flat]
        return np.reshape(seconds, array.shape)
    return array / np.timedelta64(1, "s") if array.dtype.kind == "m" else None


def spike_seconds(times: np.ndarray, rate: float) -> np.ndarray:
    """Spike times as float64 seconds."""
    wide = times.astype(np.float64)
    if times.dtype == np.float32:
        # float32(0.7) lies below 0.7. The top of its rounding interval reaches the edge that it stands for.
        with np.errstate(invalid="ignore"):
            wide += np.abs(np.spacing(times)) / 2
    return wide / rate


def widened(times: np.ndarray) -> np.ndarray:
    """A few times as float64, a float32 becoming the decimal that it prints as."""
    return (times.astype(str) if times.dtype == np.float32 else times).astype(np.float64)


def spike_intervals(trains: Iterable[np.ndarray]) -> np.ndarray:
    """A sample of the positive intervals within spike trains."""
    sample: list[np.ndarray] = [np.zeros(0)]
    size = 0
    for train in trains:
        gaps = np.diff(np.sort(train[np.isfinite(train)])[:5000])
        sample.append(gaps[gaps > 0])
        size += len(gaps)
        if size > 200_000:
            break
    return np.concatenate(sample)


def likely_unit(rate: float) -> str:
    """Words for the unit of a clock that seems to tick about ``rate`` times a second."""
    guesses = {1.0: "s", 1e3: "ms", 2.5e4: "samples (a rate such as 30kHz)", 1e6: "us", 1e9: "ns"}
    return guesses[min(guesses, key=lambda guess: abs(np.log(guess / rate)))]


def pace(start: np.ndarray, stop: np.ndarray) -> tuple[float, float]:
    """How long a typical trial lasts, and how long it is from one's start to the next one's."""
    duration = float(np.median(stop - start))
    gaps = np.diff(np.unique(start))
    return duration, float(np.median(gaps)) if len(gaps) else duration


def check_pace(intervals: np.ndarray, start: np.ndarray, stop: np.ndarray, unit: str | None, option: str) -> None:
    """Refuse times, here in seconds, at which both neurons and trials would be absurdly slow or fast."""
    rate = per_second(unit)
    duration, spacing = pace(start, stop)
    interval = float(np.median(intervals)) if len(intervals) else np.inf
    # Truly slow data are in seconds, so saying "s" outright overrides the check.
    slow = interval > 2 and (duration > 60 or spacing > 300) and (unit is None or rate != 1)
    fast = interval < 1e-3 and len(intervals) >= 50 and min(duration, spacing) < 0.02 and rate != 1
    if not (slow or fast):
        return
    # Two rough clues, each good to a factor of ten or so: how fast neurons fire, and that trials take seconds.
    clues = [max(duration, spacing) / 3 if slow else min(duration, spacing) / 3]
    if len(intervals) >= 20:
        clues.append(interval / _TYPICAL_INTERVAL)
    guess = likely_unit(rate * float(np.exp(np.mean(np.log(clues)))))
    firing = f" and a unit fires every {interval:.3g} s" if len(intervals) else ""
    override = " If they really are seconds, give the unit s." if slow else ""
    raise InputError(
        f"Read in {unit or 'seconds'}, a trial lasts {duration:.4g} s, one starts every {spacing:.4g} s{firing}. "
        f"The times look to be in {guess}: say so with {option}.{override}"
    )
