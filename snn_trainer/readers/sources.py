"""Choosing the reader for what the user named."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from ..errors import InputError
from ..trials.storage import PathLike, reading
from . import matlab, nwb
from .alf import is_alf, read_alf, read_alf_trials
from .matfile import MatFile
from .request import Request
from .sheets import is_parquet, read_parquet, read_sheet, read_table
from .sorters import is_kilosort, read_kilosort
from .spikes import Spikes, from_table, read_unit_files, spike_columns
from .table import ColumnSource, ColumnTable, shortlist
from .wide import from_columns, from_lists, from_sheet

SpikeSource: TypeAlias = "PathLike | Sequence[PathLike] | ColumnSource"

_UNIT_FILES = (".txt", ".csv", ".tsv", ".dat", ".npy", ".xlsx", ".gz", ".bz2", ".xz")
_COLUMN_OPTIONS = ("unit_column", "time_column", "units_in")


def as_path(source: object) -> Path | None:
    return Path(source) if isinstance(source, str | os.PathLike) else None


def is_hdf5_file(path: Path) -> bool:
    return path.suffix.lower() in (".nwb", ".h5", ".hdf5") and not path.is_dir()


def is_mat_file(path: Path) -> bool:
    return path.suffix.lower() == ".mat" and not path.is_dir()


def read_spikes(source: SpikeSource, request: Request) -> Spikes:
    if isinstance(source, list | tuple):
        files = [file for file in map(as_path, source) if file]
        if not files or len(files) < len(source):
            raise InputError("A list of spikes names one file a unit. For arrays, use Trials.from_spike_times.")
        _refuse_sessions(files)
        return _unit_files(files, request)
    path = as_path(source)
    if path is None or is_parquet(path):
        columns = source if path is None else read_parquet(path)
        wide = from_lists(columns, request) or from_columns(columns, request)
        return wide or from_table(ColumnTable.of("spikes", columns), request.unit_column, request.time_column)
    with reading(path):
        _refuse_zarr(path)
        if path.suffix.lower() == ".npz":
            raise InputError("a .npz of inputs and targets needs no converting: give it to train or inspect as it is.")
    for is_kind, read in ((is_hdf5_file, nwb.read_units), (is_kilosort, read_kilosort), (is_alf, read_alf)):
        if is_kind(path):
            request.refuse(str(path), *_COLUMN_OPTIONS)
            return read(path)
    if path.is_dir():
        return _folder(path, request)
    if path.suffix.lower() == ".npy":
        request.refuse(str(path), *_COLUMN_OPTIONS)
        return _unit_files([path], request)
    sheet = read_sheet(path, spike_columns(request.unit_column, request.time_column), request.decimal)
    return from_sheet(sheet, request)


def _refuse_zarr(path: Path) -> None:
    if any((path / name).is_file() for name in (".zgroup", "zarr.json")):
        raise InputError(
            "this is a Zarr store, and NWB is read from HDF5 only. Export it to a .nwb file with hdmf-zarr and pynwb."
        )


def _refuse_sessions(files: list[Path]) -> None:
    """Several files are several units, so none may be a whole session."""
    sessions = [file for file in files if is_hdf5_file(file) or is_mat_file(file) or file.is_dir()]
    if len(sessions) > 1 or (sessions and len(files) == 1):
        raise InputError(
            f"{shortlist(sessions)}: each is a session with its own units and clock, and convert takes one at a time. "
            "Convert each to a file of its own, with the same --classes; crossvalidate takes several such files. "
            "For neurons that were recorded apart, give --join."
        )
    if sessions:
        raise InputError(f"{sessions[0]} is a whole session, so give it alone. A table of trials goes after --trials.")


def _unit_files(files: list[Path], request: Request) -> Spikes:
    request.refuse("one file a unit", "unit_column", "units_in")
    for file in files:
        if file.name in ("spike_times.npy", "spikes.times.npy") and any(file.parent.glob("spike*clusters.npy")):
            raise InputError(f"{file} holds the spikes of all clusters. Give its folder instead.")
    return read_unit_files(files, request.time_column, request.decimal)


def _folder(folder: Path, request: Request) -> Spikes:
    table = as_path(request.trials)
    visible = [file for file in sorted(folder.iterdir()) if not file.name.startswith((".", "~$"))]
    others = [file for file in visible if table is None or file.resolve() != table.resolve()]
    units = [file for file in others if file.suffix.lower() in _UNIT_FILES and file.is_file()]
    units = [file for file in units if file.stem.lower() not in ("readme", "license", "licence")]
    if not units:
        inner = [x for x in others if is_hdf5_file(x) or is_mat_file(x) or is_kilosort(x) or is_alf(x)]
        raise InputError(
            f"{folder} has neither Kilosort's spike_times.npy nor files of times ({', '.join(_UNIT_FILES)})."
            + (f" Give one of the sessions in it: {shortlist(inner)}." if inner else "")
        )
    spikes = _unit_files(units, request)
    if len(units) < len(others):
        spikes.notes.append(f"not read: {shortlist(file.name for file in others if file not in units)}")
    return spikes


def read_trials(session: Path | None, request: Request) -> ColumnTable | None:
    """The table of trials that was named, or that of the NWB file ``session``. None if there is none."""
    source = request.trials
    path = as_path(source)
    if request.continuous:
        return None
    if source is not None and path is None:
        return ColumnTable.of("trials", source)
    if session is not None and (path is None or not (path.is_file() or is_alf(path, "trials"))):
        optional = source is None and (request.targets is not None or None not in (request.start, request.stop))
        return nwb.read_intervals(session, "trials" if source is None else str(source), optional=optional)
    if path is None:
        return None
    with reading(path):
        _refuse_zarr(path)
    if is_hdf5_file(path):
        if session is not None:
            nwb.check_same_clock(session, path)
        return nwb.read_intervals(path, "trials")
    if is_mat_file(path):
        file = MatFile(path)
        return matlab.read_trials(file, request) or file.refuse("name its variables with --start and --stop.")
    return read_alf_trials(path) if is_alf(path, "trials") else read_table(path, request.wanted, request.decimal)
