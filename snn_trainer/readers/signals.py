"""Reading a sampled signal, such as EMG, from a table, a NumPy array, or a MATLAB or NWB file."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..trials.clocks import per_second, widened
from ..trials.npz import check_header
from ..trials.storage import reading
from . import matlab, nwb_series
from .matfile import MatFile
from .numerals import is_number
from .request import Request
from .series import Series
from .sheets import read_table
from .sources import SpikeSource, as_path, is_hdf5_file, is_mat_file, read_trials
from .spikes import TIME_COLUMNS
from .table import ColumnTable


@dataclass
class Sampled:
    """A signal, the names of its channels, and what goes with it: a table of trials, or targets in time."""

    signal: Series
    channels: list[str]
    trials: ColumnTable | None
    targets: Series | None


def read_signal(source: SpikeSource, request: Request) -> Sampled:
    if isinstance(source, list | tuple):
        raise InputError("--signal reads one file. Convert each on its own, and join them with Trials.concat.")
    path = as_path(source)
    if path is not None and is_hdf5_file(path):
        return _from_nwb(path, request)
    if path is not None and is_mat_file(path):
        return _from_matlab(MatFile(path), request)
    request.refuse("a table, whose targets share the signal's times", "target_times")
    if path is None:
        return _from_table(ColumnTable.of("signal", source), request)
    if path.suffix.lower() == ".npy":
        return _from_table(_array_table(path), request)
    wanted = [*_listed(request.signal), *request.named, request.time_column or "", *TIME_COLUMNS]
    return _from_table(read_table(path, wanted, request.decimal), request)


def _from_nwb(path: Path, request: Request) -> Sampled:
    request.refuse("an NWB file, which states its series' times", "rate", "time_column", "target_times")
    signal, targets = (
        name and nwb_series.read_series(path, name, per_second(request.time_unit))
        for name in (request.signal, request.targets)
    )
    assert signal
    return Sampled(signal, _numbered(signal), read_trials(path, request), targets or None)


def _from_matlab(file: MatFile, request: Request) -> Sampled:
    clock = request.rate or request.time_column
    try:
        signal = matlab.read_series(
            file, replace(request, label=None, targets=request.signal, target_times=clock), None
        )
    except InputError as error:
        message = str(error).replace("Sampled targets are", "A signal is").replace("target samples", "samples")
        raise InputError(
            message.replace("--target-times the", "--time-column the").replace("their rate", "--rate")
        ) from None
    targets = None
    if request.targets is not None:
        targets = matlab.read_series(file, replace(request, target_times=request.target_times or clock), None)
    trials = read_trials(None, request)
    if trials is None and request.label is not None and file.get(request.label).size == len(signal.times):
        samples = file.table("samples", len(signal.times), request.named)
        trials = _runs(samples, signal, request.label)
    elif trials is None and not request.continuous:
        trials = matlab.read_trials(file, request)
    return Sampled(signal, _numbered(signal), trials, targets)


def _from_table(table: ColumnTable, request: Request) -> Sampled:
    clock = table.find(request.time_column) if request.time_column else table.first_of(TIME_COLUMNS)
    if request.rate is not None:
        times = np.arange(table.rows) / per_second(request.rate)
    elif clock is not None:
        ticks = 1.0 if clock in table.in_seconds else matlab.ticks_a_second(clock, request.time_unit)
        times = widened(table.numbers(clock)) / ticks
        if np.isnan(times).any():
            raise InputError(f"{table.where(int(np.isnan(times).argmax()))}: the sample has no {clock}.")
    else:
        raise InputError(
            f"{table.source} does not show when its samples were taken. Give --rate, such as 200Hz, or --time-column. "
            + table.listing()
        )

    def series(names: list[str]) -> Series:
        return Series(",".join(names), times, np.column_stack([table.numbers(name) for name in names]).astype(float))

    trials = read_trials(None, request)
    label = table.find(request.label) if trials is None and request.label is not None else None
    targets = [table.find(name) for name in _listed(request.targets)]
    if label is not None:
        trials = _runs(table, Series(table.source, times, np.empty((len(times), 0))), label)
    if request.signal == "all":
        # A column that changes only from trial to trial, such as the repetition, describes the trials.
        described = [] if label is None or trials is None else [x for x in trials.columns if _varies(trials, x)]
        others = {clock, label, *targets, *described}
        channels = [name for name in table.columns if name not in others and has_numbers(table, name)]
    else:
        channels = columns_like(table, request.signal)
    if not channels:
        raise InputError(f"{table.source} has no column of numbers that could be the signal. {table.listing()}")
    if leaked := {label, *targets} & set(channels):
        raise InputError(f"{leaked.pop()} is a target, so it cannot be a channel of --signal too.")
    return Sampled(series(channels), channels, trials, series(targets) if targets else None)


def _runs(samples: ColumnTable, signal: Series, label: str) -> ColumnTable:
    """A trial for each unbroken run of one label, with the columns that are constant within every run."""
    labels = samples.values(label).astype(str)
    firsts = np.flatnonzero(
        np.append(True, (labels[1:] != labels[:-1]) | (np.diff(signal.times) > 10 * signal.interval))
    )
    sizes = np.diff(firsts, append=len(labels))
    columns = {
        name: cells[firsts]
        for name, cells in samples.columns.items()
        if name == samples.find(label) or (cells == cells[firsts].repeat(sizes)).all()
    }
    edges = {"start_time": signal.times[firsts], "stop_time": signal.times[firsts + sizes - 1] + signal.interval}
    lines = None if samples.lines is None else samples.lines[firsts]
    return replace(
        samples, columns=columns | edges, rows=len(firsts), lines=lines, row_names=None, in_seconds=set(edges),
        notes=[*samples.notes, f"each of the {len(firsts):,} runs of one {label} is a trial"],
    )  # fmt: skip


def read_array(path: Path) -> np.ndarray:
    """That of a ``.npy`` file."""
    with reading(path), path.open("rb") as file:
        try:
            check_header(path.name, file, path.stat().st_size)
        except ValueError as error:
            raise InputError(f"this is not a whole .npy file of numbers ({error})") from None
        return np.load(path, allow_pickle=False)


def _array_table(path: Path) -> ColumnTable:
    array = read_array(path)
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise InputError(f"{path}: a signal is a matrix of samples and channels, not {array.dtype} of {array.shape}.")
    array = np.atleast_2d(array)
    channels = array if array.shape[0] < array.shape[1] else array.T
    columns = {str(number): channel.astype(float) for number, channel in enumerate(channels, 1)}
    return ColumnTable(str(path), columns, channels.shape[1], headed=False)


def _listed(names: str | None) -> list[str]:
    return [name.strip() for name in names.split(",")] if names else []


def columns_like(table: ColumnTable, patterns: str | None) -> list[str]:
    """Those that text such as "a,b" or "emg*" names."""
    return [found for pattern in _listed(patterns) for found in _matching(table, pattern)]


def _matching(table: ColumnTable, pattern: str) -> list[str]:
    found = [name for name in table.columns if "*" in pattern and fnmatchcase(name.casefold(), pattern.casefold())]
    return found or [table.find(pattern)]


def has_numbers(table: ColumnTable, name: str) -> bool:
    """Whether most of its cells are numbers. A stray word among them is then refused, with its line."""
    values = table.values(name)
    if values.dtype.kind != "U":
        return bool(np.isfinite(values).any())
    return bool(np.mean([is_number(text) for text in values[:1000]]) > 0.5)


def _varies(table: ColumnTable, name: str) -> bool:
    return bool((table.columns[name] != table.columns[name][0]).any())


def _numbered(signal: Series) -> list[str]:
    return [str(number + 1) for number in range(signal.values.shape[1])]
