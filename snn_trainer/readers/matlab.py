"""Spike times, sampled targets and tables of trials among the variables of a MATLAB file."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..errors import InputError
from ..trials import Trials
from ..trials.binning import through_last_spike
from ..trials.clocks import per_second, spike_seconds, widened
from .choice import ChosenTrials, channel_info, chosen_units
from .expressions import check_stated_unit, names_in
from .matfile import ABSENT, MatFile, as_column, describe, is_vector
from .request import Request
from .series import Series
from .spikes import Spikes, ascends, from_table, from_trains, repeats, unpadded
from .table import ColumnTable, key, shortlist, split_unit

_CLOCKS = {"t", "ts", "time", "times", "timestamp", "timestamps", "timebase", "timevec", "bintimes", "bins"}


def target_names(request: Request) -> list[str]:
    """The variables in "vx,vy" or "pos(1:2,:)"."""
    return [name.strip() for name in re.split(r",(?![^({]*[)}])", request.targets)] if request.targets else []


def axes_of(request: Request) -> tuple[str, ...] | None:
    names = {"unit": "channel", "neuron": "channel", "bin": "time", "step": "time"}
    words = [word.removesuffix("s") for word in re.findall(r"\w+", (request.axes or "").lower())]
    return None if request.axes is None else tuple(names.get(word, word) for word in words)


def clocks(file: MatFile, samples: int) -> dict[str, np.ndarray]:
    """The variables that are named like a clock and ascend through so many samples."""
    words = {name: re.sub("(?<=[a-z])(?=T)", "_", split_unit(name)[0].rpartition(".")[2]) for name in file.leaves}
    named = [name for name, word in words.items() if {key(word), key(word.rpartition("_")[2])} & _CLOCKS]
    arrays = {name: file.get(name) for name in named if np.prod(getattr(file.leaves[name], "shape", 0)) == samples > 2}
    vectors = {name: x.ravel() for name, x in arrays.items() if x.dtype.kind in "iuf" and is_vector(x)}
    return {name: widened(x) for name, x in vectors.items() if ascends(x)}


def trial_clocks(file: MatFile, samples: int) -> dict[str, np.ndarray]:
    """Of each cell with a clock a trial, the first trial's. It counts from 0 unless all trials start alike."""
    found = {}
    for name, cell in file.leaves.items():
        if key(split_unit(name)[0].rpartition(".")[2]) in _CLOCKS and getattr(cell, "dtype", None) == np.object_:
            times = [x.ravel() for x in file.get(name).ravel("F") if x.dtype.kind in "iuf" and is_vector(x) and x.size]
            if times and len(times[0]) == samples > 2 and ascends(times[0]):
                found[name] = widened(times[0] if len({x[0] for x in times}) == 1 else times[0] - times[0][0])
    return found


def spike_trains(inputs: np.ndarray, request: Request) -> np.ndarray | None:
    """A cell of vectors of spike times, if that is what ``inputs`` are; None if they are in bins."""
    if "time" in (axes_of(request) or ()) or inputs.size == 0:
        return None
    if inputs.dtype != object:
        if inputs.dtype.kind not in "iuf" or inputs.ndim > 2:
            return None
        if is_vector(inputs):
            lines = [inputs.ravel()] if request.unit_column or (ascends(inputs.ravel()) and inputs.size > 2) else []
        else:
            lines = next((trains for trains in map(unpadded, (inputs, inputs.T)) if _were_padded(trains)), [])
        return np.fromiter(lines, object, len(lines))[:, None] if lines else None
    items = inputs.ravel("F")
    if nested := _nested(inputs):
        inputs = np.fromiter(nested.values(), object, len(nested))[:, None]
    elif all(x.dtype == object for x in items):
        inputs = np.stack([x.ravel("F") for x in items])
    if not all(x.dtype.kind in "iuf" and is_vector(x) for x in inputs.flat):
        return None
    trains = unpadded(x.ravel() for x in inputs.flat)
    even = len({x.size for x in inputs.flat}) == 1 and inputs.flat[0].size > 20
    if sum(map(repeats, trains)) > len(trains) / 2 or (even and not all(map(ascends, trains))):
        return None
    return np.fromiter(trains, object, len(trains)).reshape(inputs.shape)


def _nested(inputs: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """The units of ``spikes{tetrode}{unit}`` by those two indices. Empty for cells of cells that make a full grid."""
    if inputs.dtype != object or not is_vector(inputs) or not any(x.dtype == object for x in inputs.flat):
        return {}
    # A cell of one has been unwrapped, and a tetrode without units is an empty array.
    cells = [list(x.ravel("F")) if x.dtype == object else [x] if x.size else [] for x in inputs.flat]
    if all(x.dtype == object and x.size == len(cells[0]) for x in inputs.flat):
        return {}
    return {(i, j): x for i, cell in enumerate(cells, 1) for j, x in enumerate(cell, 1) if x is not ABSENT}


def _were_padded(trains: list[np.ndarray]) -> bool:
    """Whether the rows of a matrix ascend, and differ in length once their NaN or zeros are gone, as trains do."""
    sizes = [len(train) for train in trains]
    return min(sizes) < max(sizes) > 3 and all(map(ascends, trains))


def read_spikes(file: MatFile, inputs: np.ndarray, trains: np.ndarray, request: Request) -> Spikes:
    """A session's spikes: each train is a unit, or ``--unit-column`` names the unit of each spike in the only one."""
    if request.unit_column is not None:
        units = as_column(file.get(request.unit_column))
        if trains.size != 1 or units is None or len(units) != len(trains.flat[0]):
            file.refuse(f"{request.unit_column} must name a unit for each spike time in the vector {request.inputs}.")
        return from_table(
            ColumnTable(str(file.path), {"unit": units, "time": trains.flat[0]}, len(units)), "unit", "time"
        )
    spikes = from_trains(str(file.path), np.arange(1, trains.size + 1), list(trains.ravel("F")))
    if trains.size > 1:
        columns = file.table("units", trains.size).columns
        spikes.units.columns |= {"file_id" if name == "id" else name: values for name, values in columns.items()}
    if nested := _nested(inputs):
        spikes.units.columns |= dict(zip(("tetrode", "cluster"), np.transpose(list(nested)), strict=True))
    spikes.stated_unit = split_unit(str(request.inputs))[1]
    return spikes


def read_trials(file: MatFile, request: Request) -> ColumnTable | None:
    """The table that the variables named in the request belong to, if there are any."""
    wanted = list(filter(file.has, request.wanted))
    rows = max((file.get(name).size for name in wanted), default=0)
    if request.targets is not None and not request.named and (rows < 2 or len(wanted) < 2):
        return None  # A lone start_time is the recording's.
    return file.table("trials", rows, wanted, only_wanted=rows == 1).with_ids(first=1) if rows else None


def read_series(file: MatFile, request: Request, last_spike: float | None) -> Series:
    """The targets with their times: those named, else the file's own clock, else one sample a bin from 0 on."""
    names = target_names(request)
    parts = []
    for name in names:
        array = file.get(name)
        if array.dtype.kind not in "biuf" or array.ndim != 2 or array.shape[0] == array.shape[1]:
            file.refuse(f"{name} is a {describe(array)}. Sampled targets are a matrix whose longer axis is time.")
        parts.append((array if array.shape[0] > array.shape[1] else array.T).astype(np.float64))
    samples = len(parts[0])
    if any(len(part) != samples for part in parts):
        file.refuse(f"the lengths of {shortlist(names)} differ.")
    found = {name: x for name, x in clocks(file, samples).items() if name not in file.full_names(str(request.inputs))}
    named = request.target_times
    if named is not None and re.fullmatch(r"[\d.]+\s*k?hz", named.lower()):
        times = np.arange(samples) / per_second(named)
    elif named is not None:
        clock = file.get(named)
        if clock.dtype.kind not in "iuf" or not is_vector(clock) or clock.size != samples:
            file.refuse(f"{named} is a {describe(clock)}, not one time for each of the {samples:,} target samples.")
        times = widened(clock.ravel()) / ticks_a_second(named, request.time_unit)
    elif found and all(np.array_equal(x, next(iter(found.values()))) for x in found.values()):
        name, clock = next(iter(found.items()))
        times = clock / ticks_a_second(name, request.time_unit)
    elif not found and last_spike is not None and 0.9 < last_spike / (samples * request.dt / 1000) <= 1.001:
        times = np.arange(samples) * request.dt / 1000
    else:
        file.refuse(
            f"it does not show when the {samples:,} samples of {request.targets} were taken. Give --target-times the "
            "variable of their times, or their rate from time 0 on, such as 100Hz."
        )
    return Series(str(request.targets), times, np.hstack(parts))


def ticks_a_second(name: str, time_unit: str | None) -> float:
    """By the unit in a variable's name, as in ``time_ms``, or else by the one given."""
    stated = split_unit(name)[1]
    if stated == "samples":
        check_stated_unit(name, stated, time_unit, "Give --time-unit {}.")
    return per_second(time_unit if stated in (None, "samples") else stated)


def trial_axis(file: MatFile, trains: np.ndarray, request: Request) -> int | None:
    """The axis of a cell of spike times along which trials lie. None if all of it is one session's units."""
    axes = axes_of(request)
    name = request.label or next(iter(target_names(request)), None)
    if axes is not None:
        if sorted(axes) != ["channel", "trial"]:
            file.refuse(f"--axes for a cell of spike times is trial,channel or channel,trial, not {request.axes!r}.")
        return axes.index("trial")
    is_list = is_vector(trains)
    starts = [file.get(name).size for name in names_in(request.start or "") if file.has(name)]
    is_cut = any(is_list or size not in (1, *trains.shape) for size in starts)
    if request.trials is not None or request.continuous or is_cut:
        return None
    fits = [axis for axis in (0, 1) if name is None or trains.shape[axis] == file.get(name).size > 1]
    if trains.ndim != 2 or (len(fits) == 2 and not is_list) or (request.label and not fits and not is_list):
        file.refuse(
            f"the shapes do not show which axis of {request.inputs} ({describe(trains)}) counts trials. It needs one "
            "label a trial, and then --axes trial,channel or --axes channel,trial if it is square. If each cell is a "
            "unit, give --trials or --continuous."
        )
    return fits[0] if len(fits) == 1 else None


def convert_trials(file: MatFile, trains: np.ndarray, request: Request) -> tuple[Trials, list[str]]:
    """Trials from an (N, F) cell of spike times. By default all span the same time, from 0 to the last spike."""
    request.allow(
        "a cell of spike times for each trial and unit", "inputs", "targets", "axes", "label", "classes", "regression",
        "keep", "keep_units", "start", "onset", "stop", "events", "time_unit", "spike_time_unit",
    )  # fmt: skip
    request = replace(request, label=request.label or request.targets, targets=None)
    count, width = trains.shape
    rate = per_second(request.spike_time_unit or request.time_unit)
    if request.spike_time_unit is None:
        stated = split_unit(str(request.inputs))[1]
        check_stated_unit(str(request.inputs), stated, request.time_unit, "Give --time-unit {}.")
    seconds = [[spike_seconds(train, rate) for train in trial] for trial in trains]
    times = np.concatenate([train for trial in seconds for train in trial])
    if len(times) == 0:
        raise InputError(f"{file.path}: {request.inputs} holds no spikes.")
    start = min(np.floor(times.min() * 1000 / request.dt), 0) * request.dt / 1000
    stop = through_last_spike(np.array(start), times.max(), request.dt)
    # Trials whose spikes follow each other are on the session's clock, and so need a start and a stop of their own.
    spans = [(at.min(), at.max()) for at in map(np.concatenate, seconds) if len(at)]
    in_turn = len(spans) > 4 and np.mean([early[1] < late[0] for early, late in pairwise(spans)]) > 0.9
    names = request.wanted if in_turn else request.named
    table = file.table("trials", count, names, only_wanted=count == width).with_ids(first=1)
    chosen = ChosenTrials(table, request, {} if in_turn else {"start": f"{start:.9f}s", "stop": f"{stop:.9f}s"})
    units = file.table("units", width, only_wanted=width in (1, count)).with_ids(first=1)
    kept = chosen_units("units", units, request.keep_units)
    rows = np.flatnonzero(kept.kept)
    pools = np.split(rows, range(request.pool, len(rows), request.pool))
    events = dict(chosen.events)
    try:
        trials = Trials.from_spike_times(
            [[np.concatenate([seconds[trial][unit] for unit in pool]) for pool in pools] for trial in chosen.rows],
            chosen.targets, dt=request.dt, start=chosen.start, stop=chosen.stop, onset=events.pop("onset", None),
            events=events, time_unit="s" if request.time_unit or request.spike_time_unit else None,
            classes=chosen.classes, info=chosen.info, channel_info=channel_info(units, rows, request.pool),
        )  # fmt: skip
    except InputError as error:
        raise InputError(f"{file.path}: {str(error).replace('time_unit=', '--time-unit')}") from None
    return trials, [*chosen.tally.lines(), *kept.lines(), *(f"note: {note}" for note in chosen.notes)]
