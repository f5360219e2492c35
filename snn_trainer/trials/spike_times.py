"""Trials from nested spike times, and the way back from bins to each spike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, inform, require, whole_number
from .binning import Bins, bin_width, through_last_spike
from .checks import as_numbers, as_vector, is_awkward, refuse_trials
from .clocks import check_pace, likely_unit, per_second, spike_intervals, spike_seconds, stated_seconds, widened
from .contents import Contents, around
from .store import Events

if TYPE_CHECKING:
    import awkward

SpikeTrains: TypeAlias = "Sequence[Sequence[ArrayLike]] | np.ndarray | awkward.Array"


@dataclass(frozen=True)
class _FlatSpikes:
    """Each trial's spikes as flat arrays, in the order given."""

    times: list[np.ndarray]
    units: list[np.ndarray]
    channels: int
    per_unit: np.ndarray | None  # (N, F) spike counts, if the spikes came unit by unit.


@dataclass(frozen=True)
class _PerSpike:
    """A layout that gives each spike the value of its bin, and 0 to those outside their trial."""

    positions: list[np.ndarray]
    per_unit: np.ndarray | None
    awkward: bool

    def __call__(self, per_trial: Sequence[np.ndarray], rows: np.ndarray, steps: int) -> Any:
        positions = [self.positions[row] for row in rows]
        values = [np.where(at >= 0, x.ravel()[at], 0) for x, at in zip(per_trial, positions, strict=True)]
        if self.awkward:
            ak = require("awkward", "awkward")
            if self.per_unit is None:
                return ak.unflatten(np.concatenate(values), [len(x) for x in values])
            trains = ak.unflatten(np.concatenate(values), self.per_unit[rows].ravel())
            return ak.unflatten(trains, np.full(len(rows), self.per_unit.shape[1]))
        if self.per_unit is None:
            return values
        return [np.split(x, np.cumsum(sizes)[:-1]) for x, sizes in zip(values, self.per_unit[rows], strict=True)]


def from_spike_times(
    spikes: SpikeTrains,
    *,
    dt: float,
    start: ArrayLike | None,
    stop: ArrayLike | None,
    onset: ArrayLike | None,
    events: Mapping[str, ArrayLike] | None,
    time_unit: str | None,
    channels: int | None,
    **labels: Any,
) -> Contents:
    dt = bin_width(dt)
    rate = per_second(time_unit)
    are_records = is_awkward(spikes) and spikes.fields
    flat = _from_records(spikes, channels) if are_records else _from_nested(spikes, channels, rate)
    times = [spike_seconds(x, rate) for x in flat.times]
    refuse_trials(
        "spikes", np.array([not np.isfinite(x).all() for x in times]), lambda _: "has a time that is not finite",
        "Give each unit just its own spikes, without padding.",
    )  # fmt: skip

    def seconds(name: str, value: ArrayLike) -> np.ndarray:
        array = as_vector(widened(_ticks(name, value, rate)), len(times))
        if array.shape not in ((), (len(times),)):
            raise InputError(f"{name} must be one time, or one for each of {len(times)} trials, not {array.shape}.")
        each = np.broadcast_to(array, len(times))
        refuse_trials(name, ~np.isfinite(each), lambda i: f"has {each[i]}")
        return each / rate

    if start is None:
        first = np.array([x.min(initial=0) for x in times])
        refuse_trials(
            "spikes", first < -1e-10, lambda i: f"has one at {first[i] * rate:g}, before the default start of 0",
            "Give start=: an earlier time to keep such spikes, or 0 to leave them out.",
        )  # fmt: skip
    start = seconds("start", 0 if start is None else start)
    last = np.array([x.max(initial=-np.inf) for x in times])
    stop = through_last_spike(start, np.maximum(last, start), dt) if stop is None else seconds("stop", stop)
    refuse_trials("stop", stop <= start, lambda i: f"stops at {stop[i] * rate:g} but starts at {start[i] * rate:g}")
    trains = (x[units == unit] for x, units in zip(times[:20], flat.units, strict=False) for unit in np.unique(units))
    check_pace(spike_intervals(trains), start, stop, time_unit, "time_unit=")
    bins = Bins(start, stop, dt, flat.channels)

    def steps(name: str, value: ArrayLike, or_stop: bool) -> np.ndarray:
        at = seconds(name, value)
        refuse_trials(
            name, ~bins.holds(at, or_stop=or_stop),
            lambda i: f"has {at[i] * rate:g} but runs from {start[i] * rate:g} to {stop[i] * rate:g}",
            f"Give times in {time_unit or 'seconds'} on the spikes' clock, not steps.",
        )  # fmt: skip
        return bins.steps(at)

    if events is not None and not isinstance(events, Mapping):
        raise InputError(f'events must map names to times, as in {{"go": times}}, not be a {type(events).__name__}.')
    onsets = None if onset is None else steps("onset", onset, False)
    events = {name: steps(f"events[{name!r}]", at, True) for name, at in (events or {}).items()}
    positions = [bins.positions(trial, x, flat.units[trial]) for trial, x in enumerate(times)]
    store = Events.of([np.sort(at[at >= 0]) for at in positions], bins.lengths, flat.channels)
    _report_outside(sum(map(len, times)), len(store.values), last.max() / max(stop.max(), 1e-9), rate)
    layout = _PerSpike(positions, flat.per_unit, is_awkward(spikes))
    longest = int(bins.lengths.max())
    return around(store, longest, dt=dt, onsets=onsets, events=events, layout=layout, listed=True, **labels)


def _report_outside(given: int, kept: int, overshoot: float, rate: float) -> None:
    if kept < given / 10 and overshoot > 100:
        raise InputError(
            f"Only {kept:,} of {given:,} spikes lie inside their trial, and they go on {overshoot:,.0f} times as long. "
            f"They look to be in {likely_unit(rate * overshoot)}: give all times in one unit, named by time_unit=."
        )
    if given and not kept:
        raise InputError(
            f"None of the {given:,} spikes lies between its trial's start and stop. Are they on one clock?"
        )
    if kept < given:
        inform(f"{given - kept:,} of {given:,} spikes lie outside their trial's start and stop, and are left out.")


def _ticks(name: str, times: object, rate: float) -> np.ndarray:
    """Times on a clock that ticks ``rate`` times a second."""
    seconds = None if is_awkward(times) else stated_seconds(times)
    return as_numbers(name, times, "iuf") if seconds is None else seconds * rate


def _flat(train: np.ndarray, boxed: bool) -> np.ndarray:
    """A train that MATLAB saved as a row or a column. SciPy squeezes a lone spike in a ``boxed`` cell to a number."""
    is_vector = train.ndim == 2 and (train.size == 0 or 1 in train.shape)
    return train.ravel() if is_vector or (boxed and train.ndim == 0) else train


def _from_nested(spikes: SpikeTrains, channels: int | None, rate: float) -> _FlatSpikes:
    shape = "spikes must be nested as spikes[trial][unit] = times"
    if is_awkward(spikes) and spikes.ndim == 3 and len(spikes):
        ak = require("awkward", "awkward")
        if any(ak.any(ak.is_none(spikes, axis=axis)) for axis in range(3)):
            raise InputError("spikes has missing values. Give a unit without spikes an empty list.")
        sizes = [np.asarray(trial) for trial in ak.to_list(ak.num(spikes, axis=2))]
        flat = as_numbers("spikes", ak.flatten(spikes, axis=None), "iuf")
        times = np.split(flat, np.cumsum([trial.sum() for trial in sizes], dtype=int)[:-1])
    else:
        try:
            nested = [
                [_flat(_ticks("spikes", train, rate), getattr(trial, "dtype", None) == np.object_) for train in trial]
                for trial in spikes
            ]
        except TypeError:
            raise InputError(f"{shape}.") from None
        if not nested or any(isinstance(trial, Mapping) for trial in spikes):
            raise InputError(f"{shape}, in lists, with at least one trial.")
        refuse_trials(
            "spikes", np.array([any(train.ndim != 1 for train in trial) for trial in nested]),
            lambda _: "is not a list of spike trains", f"{shape}.",
        )  # fmt: skip
        sizes = [np.array([len(train) for train in trial], int) for trial in nested]
        # An empty list is float64, and would widen its float32 neighbours before their rounding is allowed for.
        times = [np.concatenate([train for train in trial if len(train)] or [np.zeros(0)]) for trial in nested]
    units = np.array([len(trial) for trial in sizes])
    expected = int(units[0]) if channels is None else whole_number("channels", channels)
    refuse_trials(
        "spikes", (units != expected) | (units == 0), lambda i: f"has {units[i]} units, not {expected or 'some'}",
        "Give a unit without spikes an empty list.",
    )  # fmt: skip
    return _FlatSpikes(times, [np.repeat(np.arange(expected), trial) for trial in sizes], expected, np.array(sizes))


def _from_records(spikes: "awkward.Array", channels: int | None) -> _FlatSpikes:
    ak = require("awkward", "awkward")
    if spikes.ndim != 2 or not {"unit", "time"} <= set(spikes.fields) or len(spikes) == 0:
        raise InputError(f"Spikes as records need the type trials * var * {{unit, time}}, not {spikes.type}.")
    if any(ak.any(ak.is_none(part, axis=axis)) for part in (spikes["time"], spikes["unit"]) for axis in range(2)):
        raise InputError("spikes has missing values.")
    cuts = np.cumsum(np.asarray(ak.num(spikes)))[:-1]
    times = np.split(as_numbers("time", ak.flatten(spikes["time"]), "iuf"), cuts)
    flat = as_numbers("unit", ak.flatten(spikes["unit"]), "iu").astype(np.int64)
    units = np.split(flat, cuts)
    count = int(flat.max(initial=0)) + 1 if channels is None else whole_number("channels", channels)
    outside = np.array([((x < 0) | (x >= count)).any() for x in units])
    refuse_trials("spikes", outside, lambda _: f"has a unit outside 0 to {count - 1}")
    return _FlatSpikes(times, units, count, None)
