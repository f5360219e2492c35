"""What a lab's file holds, in the names that ``convert`` takes."""

from pathlib import Path

import numpy as np

from ..errors import InputError
from . import nwb, nwb_series
from .alf import is_alf, read_alf, read_alf_trials
from .matfile import MatFile, describe
from .sorters import is_kilosort, read_kilosort
from .sources import is_mat_file
from .spikes import Spikes
from .table import ColumnTable, shortlist


def is_session(path: Path) -> bool:
    return is_mat_file(path) or path.is_dir() or path.suffix.lower() == ".nwb"


def listing(path: Path) -> list[str]:
    """A MATLAB file's variables; an NWB file's units, tables and time series; a sorter's units and an ALF's trials."""
    if is_mat_file(path):
        return [f"{name}: {describe(value)}" for name, value in MatFile(path).leaves.items()]
    if not path.is_dir():
        series = [f"time series {place}: {shape or 'missing'}" for place, shape in nwb_series.shapes(path).items()]
        return [*_units(nwb.read_units(path)), *_tables(nwb.read_tables(path)), *series]
    lines = _units(read_kilosort(path)) if is_kilosort(path) else _units(read_alf(path)) if is_alf(path) else []
    lines += _tables({"trials": read_alf_trials(path)}) if is_alf(path, "trials") else []
    if not lines:
        raise InputError(f"{path} is a folder, but has neither Kilosort's spike_times.npy nor the files of ALF.")
    return lines


def _units(spikes: Spikes) -> list[str]:
    rate = f" at {spikes.rate:g} Hz" if spikes.rate else ""
    head = f"units: {spikes.units.rows:,}, with {len(spikes.times):,} spikes{rate}"
    return [head, *_columns(spikes.units), *(f"note: {note}" for note in spikes.notes)]


def _tables(tables: dict[str, ColumnTable]) -> list[str]:
    return [line for name, table in tables.items() for line in (f"{name}: {table.rows:,} rows", *_columns(table))]


def _columns(table: ColumnTable) -> list[str]:
    lines = []
    for name, values in table.info(np.arange(table.rows)).items():
        is_text = values.dtype.kind == "U"
        found = np.unique(values[values != "" if is_text else ~np.isnan(values)]).tolist()
        text = shortlist(found, 8) if is_text or len(found) <= 8 else f"{found[0]:.7g} to {found[-1]:.7g}"
        lines.append(f"  {name}: {text or 'empty'}")
    return lines + [f"  {name} {reason}" for name, reason in table.unusable.items()]
