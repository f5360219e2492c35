"""Choosing the reader for what the user named."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..trials.storage import reading
from . import nwb
from .kilosort import is_kilosort, read_kilosort
from .sheets import read_table
from .spikes import UNIT_FILE_SUFFIXES, Spikes, from_table, read_spike_table, read_unit_files
from .table import Table, shortlist


def as_path(source: Any) -> Path | None:
    return Path(source) if isinstance(source, str | os.PathLike) else None


def is_hdf5_file(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".nwb", ".h5", ".hdf5")


def refuse_unused(source: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')} does not apply to {source}.")


def read_spikes(
    source: Any, trials: Any, unit_column: str | None, time_column: str | None, decimal: str | None
) -> Spikes:
    path = as_path(source)
    if path is None and not isinstance(source, list | tuple):
        return from_table(Table.of("spikes", source), unit_column, time_column)
    if path is None:
        files = [as_path(file) for file in source]
        if not files or None in files:
            raise InputError("A list of spikes names one file a unit. For arrays, use Trials.from_spike_times.")
        refuse_unused("one file a unit", unit_column=unit_column)
        return read_unit_files([file for file in files if file], time_column, decimal)
    with reading(path):
        pass
    if is_hdf5_file(path) or is_kilosort(path):
        refuse_unused(str(path), unit_column=unit_column, time_column=time_column)
        return read_kilosort(path) if path.is_dir() else nwb.read_units(path)
    if path.name == "spike_times.npy" and (path.parent / "spike_clusters.npy").exists():
        raise InputError(f"{path} holds the spikes of all clusters. Give its folder instead.")
    if path.suffix.lower() == ".npy":
        refuse_unused(str(path), unit_column=unit_column, time_column=time_column)
        return read_unit_files([path], None, None)
    if not path.is_dir():
        return read_spike_table(path, unit_column, time_column, decimal)
    refuse_unused("one file a unit", unit_column=unit_column)
    table = as_path(trials)
    visible = [file for file in sorted(path.iterdir()) if not file.name.startswith((".", "~$"))]
    others = [file for file in visible if table is None or file.resolve() != table.resolve()]
    units = [file for file in others if file.suffix.lower() in UNIT_FILE_SUFFIXES and file.is_file()]
    units = [file for file in units if file.stem.lower() not in ("readme", "license", "licence")]
    if not units:
        raise InputError(
            f"{path} has neither Kilosort's spike_times.npy nor files of times ({', '.join(UNIT_FILE_SUFFIXES)})."
        )
    spikes = read_unit_files(units, time_column, decimal)
    if len(units) < len(others):
        spikes.notes.append(f"not read: {shortlist(file.name for file in others if file not in units)}")
    return spikes


def read_trials(source: Any, spikes: Any, wanted: Collection[str], decimal: str | None) -> Table:
    """The table of trials; one row without columns if there is none."""
    path, session = as_path(source), as_path(spikes)
    if source is not None and path is None:
        return Table.of("trials", source)
    if session is not None and is_hdf5_file(session) and (path is None or not path.is_file()):
        return nwb.read_intervals(session, "trials" if source is None else str(source))
    if path is None:
        return Table("A session without --trials", {}, 1)
    return nwb.read_intervals(path, "trials") if is_hdf5_file(path) else read_table(path, wanted, decimal)
