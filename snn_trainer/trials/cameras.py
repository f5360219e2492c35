"""Trials from an event camera's (x, y, t, p) recordings."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, positive, warn, whole_number
from .binning import Bins, bin_width, through_last_spike
from .checks import as_array, as_numbers
from .clocks import per_second, spike_seconds
from .columns import ImageShape
from .contents import Contents, around
from .store import Events

_FIELDS = ("x", "y", "t", "p")


@dataclass(frozen=True)
class Sensor:
    """A camera's size, and by how much its images are shrunk."""

    width: int
    height: int
    polarities: int
    downsample: int

    @staticmethod
    def of(sensor_size: Sequence[int], downsample: int) -> "Sensor":
        sizes = as_array("sensor_size", sensor_size).ravel().tolist()
        if len(sizes) != 3 or sizes[2] not in (1, 2):
            raise InputError(
                f"sensor_size must be (width, height, polarities) with 1 or 2 polarities, such as (34, 34, 2), "
                f"not {sensor_size!r}."
            )
        width, height, polarities = (whole_number("Each size of sensor_size", size) for size in sizes)
        return Sensor(width, height, polarities, whole_number("downsample, the pixels merged a side,", downsample))

    @property
    def image_shape(self) -> ImageShape:
        return self.polarities, -(-self.height // self.downsample), -(-self.width // self.downsample)

    def channels(self, events: Mapping[str, np.ndarray], trial: int) -> np.ndarray:
        """Each event's place in the flat (polarity, y, x) image."""
        for name, low, size in (("x", 0, self.width), ("y", 0, self.height), ("p", -1, 2)):
            values = events[name]
            bad = ~((values >= low) & (values < size))
            if values.dtype.kind == "f":
                bad |= values != np.floor(values)
            if bad.any():
                rule = "A polarity is 0 or 1, or -1 or 1" if name == "p" else "Pixels are whole numbers from 0"
                raise InputError(
                    f"Recording {trial} has an event with {name}={values[bad][0]}, off a sensor of (width, height, "
                    f"polarities) = {(self.width, self.height, self.polarities)}. {rule}. Check sensor_size, and that "
                    "the columns of a plain array are x, y, t, p."
                )
        _, height, width = self.image_shape
        x, y = (events[name].astype(np.int32) // self.downsample for name in "xy")
        plane = (events["p"] > 0) & (self.polarities == 2)
        return (plane * np.int32(height) + y) * width + x


def from_events(
    recordings: Iterable[object],
    *,
    targets: ArrayLike | None,
    sensor_size: Sequence[int] | None,
    dt: float,
    time_unit: str | None,
    downsample: int,
    duration: float | None,
    from_first_event: bool,
    **labels: Any,
) -> Contents:
    """Bin one recording at a time, so that only four bytes an event are ever kept."""
    if sensor_size is None:
        sensor_size = sensor_size_of(recordings)
    sensor = Sensor.of(sensor_size, downsample)
    dt = bin_width(dt)
    time_unit = time_unit or attribute_of(recordings, "time_unit")
    rate = per_second(time_unit or "us")
    channels = int(np.prod(sensor.image_shape))
    if is_recording(recordings) and not isinstance(recordings, list | tuple):
        raise InputError("from_events takes a list of recordings, one a trial. For one recording pass [events].")

    positions = []
    lengths = []
    found = []  # A data set's labels.
    spans = []
    for trial, item in enumerate(items_of(recordings)):
        if isinstance(item, tuple | list) and len(item) == 2 and is_recording(item[0]):
            item, label = item
            found.append(label)
        events = _columns(item, trial, sensor)
        where = sensor.channels(events, trial)
        times = _seconds(events["t"], rate, from_first_event, trial)
        last = times.max(initial=0)
        spans.append((times.min(initial=last), last, len(times)))
        start = np.zeros(1)
        stop = through_last_spike(start, last, dt) if duration is None else start + positive("duration", duration) / 1e3
        try:
            bins = Bins(start, stop, dt, channels)
        except InputError as error:
            advice = "Name their unit by time_unit=; for times on a running clock, pass from_first_event=True."
            raise InputError(f"Recording {trial}: {error} {advice}") from None
        at = bins.positions(0, times, where)
        positions.append(np.sort(at[at >= 0]))
        lengths.append(bins.lengths[0])
    if not positions:
        raise InputError("There are no recordings; at least one is needed.")
    _check_clock(np.array(spans), dt, time_unit, sensor, duration)
    store = Events.of(positions, np.array(lengths), channels)
    if targets is None and found:
        targets = found
    return around(
        store, max(lengths).item(), dt=dt, targets=targets, image_shape=sensor.image_shape, listed=True, **labels
    )


def items_of(data: object) -> Iterable[Any]:
    """The items of a data set that has only a length and an index, or of anything that can be iterated."""
    if hasattr(data, "__iter__"):
        return data
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        return (data[index] for index in range(len(data)))
    raise InputError(f"recordings must be a list or a data set, not a {type(data).__name__}.")


def attribute_of(data: object, name: str) -> Any:
    """An attribute of a data set, looked for through wrappers such as caches and subsets. None if there is none."""
    while data is not None and getattr(data, name, None) is None:
        data = getattr(data, "dataset", None)
    return getattr(data, name, None)


def sensor_size_of(data: object) -> Sequence[int]:
    size = attribute_of(data, "sensor_size")
    if size is None:
        raise InputError("Events need sensor_size=(width, height, polarities): use Trials.from_events with it.")
    return size


def is_recording(item: Any) -> bool:
    """Whether this is one recording's events, with named columns or as an (n, 4) array."""
    return "t" in _names(item) or (getattr(item, "ndim", None) == 2 and item.shape[1] == len(_FIELDS))


def _names(item: Any) -> tuple[str, ...]:
    if isinstance(item, np.ndarray):
        return item.dtype.names or ()
    return tuple(item) if isinstance(item, Mapping) else tuple(getattr(item, "columns", ()))


def _columns(item: Any, trial: int, sensor: Sensor) -> dict[str, np.ndarray]:
    names = _names(item)
    if not names:
        table = as_numbers(f"Recording {trial}", item)
        if table.ndim == 2 and len(table) == len(_FIELDS) != table.shape[1]:
            table = table.T  # Four arrays: x, y, t and p.
        if table.size and (table.ndim != 2 or table.shape[1] != len(_FIELDS)):
            raise InputError(
                f"Recording {trial} must have the fields x, y, t and p, or be (events, 4) in that order; its shape is "
                f"{table.shape}. Frames go to Trials itself."
            )
        return dict(zip(_FIELDS, table.reshape(-1, len(_FIELDS)).T, strict=True))
    # A cochlea has one row and one polarity, and may leave those fields out.
    needed = itertools.compress(_FIELDS, (True, sensor.height > 1, True, sensor.polarities > 1))
    if missing := [name for name in needed if name not in names]:
        raise InputError(f"Recording {trial} lacks the field {missing[0]!r}; it has {list(names)}.")
    events = {name: as_numbers(f"Recording {trial}: {name}", item[name]) for name in _FIELDS if name in names}
    if len({column.shape for column in events.values()}) > 1 or events["t"].ndim != 1:
        shapes = {name: column.shape for name, column in events.items()}
        raise InputError(f"Recording {trial} needs one value an event in each field, but they are {shapes}.")
    return dict.fromkeys(_FIELDS, np.zeros(len(events["t"]), np.int32)) | events


def _seconds(times: np.ndarray, rate: float, from_first_event: bool, trial: int) -> np.ndarray:
    if from_first_event and len(times):
        times = times - times.min()  # Before any rounding: a camera's clock can be past what a float holds exactly.
    bad = ~(np.isfinite(times) & (times >= 0))
    if bad.any():
        raise InputError(
            f"Recording {trial} has an event at t={times[bad][0]}. Times are finite and count from 0, "
            "or from each recording's first event with from_first_event=True."
        )
    return spike_seconds(times, rate)


def _check_clock(spans: np.ndarray, dt: float, time_unit: str | None, sensor: Sensor, duration: float | None) -> None:
    """Refuse times at which the recordings would be absurdly short or long, unless their unit was named."""
    first, last, counts = spans[spans[:, 2] > 0].T
    if not len(counts):
        return
    longest = 1000 * last.max()
    if time_unit is None:
        hz = counts.sum() / (sensor.width * sensor.height * sensor.polarities * max(last.sum(), 1e-12))
        in_one_step = longest < dt and (longest < 20 or longest < dt / 2)
        crowded = longest < 10 and hz > 1000 and counts.sum() >= 1000
        if in_one_step or crowded or np.median(last - first) > 60:
            guess = "s" if longest < 0.05 else "ms" if longest < 20 else "ns" if longest > 60_000 else "us"
            cause = f'The times look to be in {guess}: say so with time_unit="{guess}"'
            if guess == "us":
                cause = f"dt is in ms too: for {dt:g} µs give dt={dt / 1000:g}"
            raise InputError(
                f"With t in microseconds, the longest recording lasts {longest:.4g} ms, and a step {dt:g} ms. "
                f'{cause}. If all is as meant, pass time_unit="us".'
            )
    if duration is not None and np.count_nonzero(late := 1000 * first >= duration) >= len(first) / 2:
        raise InputError(
            f"{np.count_nonzero(late):,} of {len(spans):,} recordings have no event in the first {duration:g} ms. "
            "For times on a running clock, pass from_first_event=True."
        )
    if counts.sum() >= 100 and np.median(first) > max(np.median(last - first), 10 * dt / 1000):
        warn(
            f"Most recordings are silent for their first {1000 * np.median(first):.4g} ms or more, which slows "
            "training. For times on a running clock, pass from_first_event=True."
        )
