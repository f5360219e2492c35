"""What a lab's file holds, in the names that ``convert`` takes."""

from pathlib import Path

import numpy as np

from . import nwb
from .matfile import MatFile, describe
from .sources import is_mat_file
from .table import Table, shortlist


def is_session(path: Path) -> bool:
    return is_mat_file(path) or (path.suffix.lower() == ".nwb" and not path.is_dir())


def listing(path: Path) -> list[str]:
    """A MATLAB file's variables; an NWB file's units, interval tables and time series."""
    if is_mat_file(path):
        return [f"{name}: {describe(value)}" for name, value in MatFile(path).leaves.items()]
    spikes = nwb.read_units(path)
    lines = [f"units: {spikes.units.rows:,}, with {len(spikes.times):,} spikes", *_columns(spikes.units)]
    tables, series = nwb.read_contents(path)
    for name, table in tables.items():
        lines += [f"{name}: {table.rows:,} rows", *_columns(table)]
    return lines + [f"time series {place}: {shape}" for place, shape in series.items()]


def _columns(table: Table) -> list[str]:
    lines = []
    for name, values in table.info(np.arange(table.rows)).items():
        is_text = values.dtype.kind == "U"
        found = np.unique(values[values != "" if is_text else ~np.isnan(values)]).tolist()
        text = shortlist(found, 8) if is_text or len(found) <= 8 else f"{found[0]:.7g} to {found[-1]:.7g}"
        lines.append(f"  {name}: {text or 'empty'}")
    return lines + [f"  {name} {reason}" for name, reason in table.unusable.items()]
