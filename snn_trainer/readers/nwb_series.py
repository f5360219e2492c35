"""The time series of an NWB 2 file, with all that its schema says of what their numbers mean."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..trials.hdf5 import whole
from ..trials.limits import check_size
from .nwb import groups_with, member, opened, stated_rate, text_of
from .series import Series
from .table import shortlist

if TYPE_CHECKING:
    import h5py

_TURNS = {"rad(ian)?s?": 2 * np.pi, "deg(ree)?s?|°": 360.0}
_CONTINUITY_OF = {"AbstractFeatureSeries": "step", "IndexSeries": "step", "SpikeEventSeries": "instantaneous"}


def shapes(path: Path) -> dict[str, tuple[int, ...] | None]:
    """The shape of each time series by its path. None where the data are in another file, which is missing."""
    with opened(path) as file:
        return {place: _shape(group) for place, group in _every(file).items()}


def read_series(path: Path, name: str, rate: float) -> Series:
    """The time series of that name or path, or the only one in a container of that name, in its stated unit."""
    with opened(path) as file:
        group, containers = _find(file, name)
        data = member(group, "data")
        if data.dtype.kind not in "biuf" or data.ndim not in (1, 2) or data.size == 0:
            raise InputError(f"{name} holds {data.dtype} of shape {data.shape}, not some numbers for each time.")
        check_size(name, data.shape, np.float64)
        values = whole(data).astype(np.float64).reshape(len(data), -1)
        times = _times(group, name, len(values), rate)
        values = values.T if len(values) != len(times) else values
        if len(values) != len(times):
            raise InputError(f"{name} has data of shape {data.shape} but {len(times):,} timestamps.")
        kind = text_of(group, "neurodata_type")
        if kind == "IntervalSeries":
            return _intervals(name, times, values[:, 0])
        series = Series(name, times, values if kind == "IndexSeries" else _converted(group, values))
        continuity = text_of(data, "continuity").lower() or _CONTINUITY_OF.get(kind)
        if continuity is None:
            continuity = "instantaneous" if "BehavioralEvents" in containers and not series.is_even else "continuous"
        if continuity == "instantaneous":
            raise InputError(
                f"{name} is instantaneous: it marks moments, and has no value between them. Give --targets a series "
                "that is continuous or holds its values, or --label a column of the trials."
            )
        if continuity not in ("continuous", "step"):
            raise InputError(f"the continuity of {name} is {continuity!r}, not continuous, step or instantaneous.")
        series = replace(series, held=continuity == "step", numbers_things=kind == "IndexSeries")
        unit = text_of(data, "unit")
        turns = _turns(series, unit, "CompassDirection" in containers)
        return replace(series, turns=turns, unit="" if unit.lower() in ("n/a", "unknown", "none") else unit)


def _every(file: "h5py.File") -> dict[str, "h5py.Group"]:
    groups = groups_with(file, "data", "")
    return {place: group for place, group in groups.items() if {"timestamps", "starting_time"} & set(group)}


def _shape(group: "h5py.Group") -> tuple[int, ...] | None:
    return getattr(group.get("data"), "shape", None)


def _find(file: "h5py.File", name: str) -> tuple["h5py.Group", set[str]]:
    """The series, and the types of the containers that hold it or a link to it."""
    every = _every(file)
    wanted = f"/{name.strip('/').casefold()}/"
    found = [place for place in every if f"/{place.casefold()}/".endswith(wanted)]
    found = found or [place for place in every if wanted in f"/{place.casefold()}/"]
    if len({every[place] for place in found}) != 1:
        held = shortlist((f"{place} {_shape(every[place])}" for place in found or every), 40)
        choices = f"Give --targets one of: {held}." if held else "It has none."
        raise InputError(
            f"it has {'several' if found else 'no'} time series named {name!r}. {choices} "
            "A column of the trials is given as --label."
        )
    group = every[found[0]]
    parents = [file[place.rpartition("/")[0] or "/"] for place in every if every[place] == group]
    return group, {text_of(parent, "neurodata_type") for parent in parents}


def _times(group: "h5py.Group", name: str, samples: int, rate: float) -> np.ndarray:
    if "timestamps" in set(group):
        stamps = member(group, "timestamps")
        if stamps.attrs.get("interval", 1) != 1:
            raise InputError(f"the timestamps of {name} have an interval of {stamps.attrs['interval']}, not 1.")
        return whole(stamps).astype(np.float64).ravel() / (stated_rate(stamps) or rate)
    first = member(group, "starting_time")
    frequency = float(str(first.attrs.get("rate", 0)))
    if not frequency > 0:
        raise InputError(f"{name} has neither timestamps nor a rate above 0.")
    return whole(first).item() / (stated_rate(first) or rate) + np.arange(samples) / frequency


def _converted(group: "h5py.Group", values: np.ndarray) -> np.ndarray:
    if "channel_conversion" in group:
        factors = whole(group["channel_conversion"]).ravel()
        if len(factors) != values.shape[1]:
            raise InputError(f"{group.name} has {values.shape[1]} channels but {len(factors)} in channel_conversion.")
        values = values * factors
    attributes = group["data"].attrs
    return values * attributes.get("conversion", 1) + attributes.get("offset", 0)


def _intervals(name: str, times: np.ndarray, marks: np.ndarray) -> Series:
    """The kind of interval that is open, or 0. A mark of k opens one of kind k, and -k closes it."""
    states: np.ndarray = np.zeros(len(marks))
    kinds: set[float] = set()
    for at, mark in enumerate(marks.tolist()):
        kinds = kinds | {mark} if mark > 0 else kinds - {-mark}
        if len(kinds) > 1 and (at + 1 == len(marks) or times[at + 1] > times[at]):
            raise InputError(f"intervals of several kinds overlap in {name} at {times[at]:g} s, so it is no one class.")
        states[at] = max(kinds, default=0)
    if times[0] > 0:
        times, states = np.append(0, times), np.append(0, states)
    return Series(name, times, states[:, None], held=True, endless=not kinds, numbers_things=True)


def _turns(series: Series, unit: str, is_compass: bool) -> dict[int, float]:
    """The size of a full turn in each component that is an angle which wraps round."""
    turn = next((size for spelling, size in _TURNS.items() if re.fullmatch(spelling, unit.lower())), None)
    known = [column[np.isfinite(column)] for column in series.values.T]
    if is_compass and (turn is not None or len(known) == 1):
        shown = next((size for size in _TURNS.values() if any(_wraps(x, size) for x in known)), None)
        if shown is None and turn is None:
            raise InputError(
                f"{series.name} is a CompassDirection, whose unit must be radians or degrees, not {unit!r}."
            )
        if shown is not None and turn is not None and shown > turn:
            raise InputError(f"the unit of {series.name} is {unit}, but its values wrap round at {shown:g}.")
        return dict.fromkeys(range(len(known)), turn or shown or 0.0)
    if turn is None or series.held:
        return {}
    return {component: turn for component, column in enumerate(known) if _wraps(column, turn)}


def _wraps(angles: np.ndarray, turn: float) -> bool:
    """Whether the angles stay within one turn, and somewhere jump from one end of it to the other."""
    return len(angles) > 1 and np.ptp(angles) <= 1.001 * turn and np.abs(np.diff(angles)).max() > 0.8 * turn
