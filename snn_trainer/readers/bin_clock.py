"""What a MATLAB file says of the time of its bins, and making wider bins of them."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..trials.clocks import per_second, widened
from .matfile import MatFile
from .matlab import clocks, trial_clocks
from .request import Request
from .table import key, split_unit

_WIDTH_NAMES = {"dt", "bin", "binsize", "binwidth", "binms", "binsizems", "binwidthms", "timebase"}


@dataclass(frozen=True)
class BinClock:
    """The file's bins, of which ``factor`` make a step.

    Attributes:
        name: the variable that tells of them, if any does.
        firsts: the bin that opens each unbroken stretch.
        times: when those bins start, in seconds.
    """

    name: str | None = None
    factor: int = 1
    firsts: tuple[int, ...] = (0,)
    times: tuple[float, ...] = (0.0,)


def read_clock(file: MatFile, bins: int, request: Request) -> BinClock:
    """By the file's times of that many bins or of their edges, or else by a variable named like their width."""
    found = clocks(file, bins) or clocks(file, bins + 1) or trial_clocks(file, bins)
    readings, refusals = [], []
    for name, times in found.items():
        try:
            readings += _of_times(name, times[:bins], request)
        except InputError as error:
            refusals.append(error)
    for name, width in _widths(file).items() if not readings else ():
        try:
            readings.append(BinClock(name, _unit_and_factor(name, width, request)[1]))
        except InputError as error:
            refusals.append(error)
    if refusals and not readings:
        file.refuse(str(refusals[0]))
    return min(readings, key=lambda clock: clock.factor, default=BinClock())


def _of_times(name: str, times: np.ndarray, request: Request) -> list[BinClock]:
    gaps = np.diff(times)
    jumps = gaps > 1.5 * np.median(gaps)
    spacing = float(gaps[~jumps].mean())
    firsts = np.append(0, np.flatnonzero(jumps) + 1)
    is_a_count = spacing == 1 and times[0] in (0, 1) and not (split_unit(name)[1] or request.time_unit)
    if is_a_count and request.dt not in (1, 1000):
        if key(name.rpartition(".")[2]) == "bins":
            return []
        raise InputError(
            f"{name} advances by 1 a bin, which may be a millisecond or the bin's number. Give --time-unit ms for the "
            f"one, or --time-unit {1000 / request.dt:.10g}Hz for the other."
        )
    rate, factor = _unit_and_factor(name, spacing, request)
    return [BinClock(name, factor, tuple(firsts.tolist()), tuple((times[firsts] / rate).tolist()))]


def _widths(file: MatFile) -> dict[str, float]:
    named = [name for name in file.leaves if key(split_unit(name.rpartition(".")[2])[0]) in _WIDTH_NAMES]
    widths = {}
    for name in named:
        value = file.get(name) if isinstance(file.leaves[name], np.ndarray) else np.zeros(0)
        items = list(value.flat) if value.dtype == object else [value]  # Each trial's struct may repeat it.
        if items and all(x.size == 1 and x.dtype.kind in "iuf" and x.item() == items[0].item() > 0 for x in items):
            widths[name] = widened(np.ravel(items[0])).item()
    return widths


def _unit_and_factor(name: str, width: float, request: Request) -> tuple[float, int]:
    """The ticks a second in which a bin's ``width`` is given, and the number of bins in a step."""
    stated = split_unit(name)[1] or ("ms" if name.endswith("Ms") else None)
    given = [] if request.time_unit is None else [per_second(request.time_unit)]
    rates = [per_second(stated)] if stated not in (None, "samples") else [*given, 1.0, 1000.0]
    for rate in rates:
        factor = request.dt / 1000 / (width / rate)
        if np.isclose(factor, 1, rtol=0.02):
            return rate, 1
    # Without a unit, a width below 1 is in seconds and any other in milliseconds.
    rate = rates[0] if given or len(rates) == 1 else 1.0 if width < 1 else 1000.0
    factor = request.dt / 1000 / (width / rate)
    if factor < 1 or not np.isclose(factor, round(factor), rtol=0.005):
        raise InputError(
            f"by {name}, a bin lasts {1000 * width / rate:.6g} ms, and no whole number of those makes "
            f"dt={request.dt:g} ms. Give --dt that width or a multiple of it; if the unit is misread, give --time-unit."
        )
    return rate, round(factor)


def widened_inputs(inputs: np.ndarray, factor: int, counts: bool) -> np.ndarray:
    """(T, F) in bins ``factor`` times as wide: the sum of ``counts``, or the mean of other values."""
    if factor == 1:
        return inputs
    return _grouped(inputs, factor).sum(1, np.float64) / (1 if counts else factor)


def widened_targets(targets: np.ndarray, factor: int, classes: bool) -> np.ndarray:
    """Likewise (T, K) targets: their mean, or the class in the middle."""
    if factor == 1:
        return targets
    return _grouped(targets, factor)[:, factor // 2] if classes else _grouped(targets, factor).mean(1)


def _grouped(values: np.ndarray, factor: int) -> np.ndarray:
    steps = len(values) // factor
    return values[: steps * factor].reshape(steps, factor, values.shape[1])
