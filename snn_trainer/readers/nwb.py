"""Units and interval tables of NWB 2 files, read with h5py alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..trials.hdf5 import open_file, whole
from ..trials.storage import reading
from .spikes import Spikes
from .table import Table, as_cells, matches, shortlist


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """An HDF5 file in which whatever cannot be read is refused by the file's name."""
    with reading(path), open_file(path) as file:
        try:
            yield file
        except (OSError, KeyError, RuntimeError) as error:
            raise InputError(f"the file is damaged or incomplete ({error}).") from None


def read_units(path: Path) -> Spikes:
    with opened(path) as file:
        groups = {"units": file["units"]} if "units/spike_times" in file else _groups_with(file, "spike_times_index")
        if len(groups) != 1:
            found = f"several, {', '.join(groups)}" if groups else f"only {shortlist(file) or 'nothing'}"
            raise InputError(f"expected an NWB 2 file with one table of units and their spike_times; found {found}.")
        (group,) = groups.values()
        units = _table(group, f"the units of {path}", skip=("spike_times", "obs_intervals"))
        times, sizes = _ragged(group, "spike_times", units.rows)
        if times.ndim != 1 or times.dtype.kind not in "iuf":
            raise InputError(f"spike_times should be a list of numbers, not {times.dtype} of shape {times.shape}.")
        spikes = Spikes(times, np.repeat(np.arange(units.rows), sizes), units)
        if "obs_intervals_index" in group:
            intervals, sizes = _ragged(group, "obs_intervals", units.rows)
            spikes.observed = np.split(intervals.reshape(-1, 2), np.cumsum(sizes)[:-1])
        return spikes


def read_intervals(path: Path, name: str) -> Table:
    """The interval table of that name, or at that path in the file."""
    with opened(path) as file:
        if "start_time" in file.get(f"intervals/{name}", ()):
            return _table(file[f"intervals/{name}"], f"the table {name} of {path}")
        tables = _groups_with(file, "start_time")
        by_name = matches(name, [place.rpartition("/")[2] for place in tables])
        found = [place for place in tables if place == name.strip("/") or place.rpartition("/")[2] in by_name]
        if len(found) != 1:
            names = shortlist([place.removeprefix("intervals/") for place in found or tables], 40)
            problem = "several interval tables" if found else "no interval table, and there is no file,"
            choices = f"Give --trials one of: {names}." if names else "It has none: give --trials a file."
            raise InputError(f"it has {problem} named {name!r}. {choices}")
        return _table(tables[found[0]], f"the table {name} of {path}")


def _groups_with(file: Any, column: str) -> dict[str, Any]:
    places: list[str] = []
    file.visit(places.append)
    parents = [place.rpartition("/")[0] for place in places if place.endswith(f"/{column}")]
    return {parent: file[parent] for parent in parents if "id" in file[parent]}


def _table(group: Any, source: str, skip: tuple[str, ...] = ()) -> Table:
    table = Table(source, {}, len(group["id"]), decimal=".")
    for name in group:
        dataset = group.get(name)
        is_index = name.endswith("_index") and name.removesuffix("_index") in group
        if is_index or name in skip or not hasattr(dataset, "dtype"):
            continue
        single = dataset.shape in ((table.rows,), (table.rows, 1))
        if f"{name}_index" in group:
            table.unusable[name] = "holds a list for each row, not one value"
            if dataset.ndim == 1 and len(dataset) <= table.rows and dataset.dtype.kind in "iufOS":
                values, sizes = _ragged(group, name, table.rows)
                if sizes.max(initial=0) <= 1:
                    cells = as_cells(values)
                    table.columns[name] = np.full(
                        table.rows, "" if cells.dtype == object else np.nan, np.result_type(cells, np.float32)
                    )
                    table.columns[name][sizes == 1] = cells
                    del table.unusable[name]
        elif not single or dataset.dtype.kind not in "biufOS" or "ref" in (dataset.dtype.metadata or {}):
            table.unusable[name] = f"holds {dataset.dtype} of shape {dataset.shape}, not one number or word a row"
        else:
            table.columns[name] = as_cells(whole(dataset).ravel())
    if "id" not in table.columns:
        raise InputError(f"{group.name} has no usable ids.")
    return table


def _ragged(group: Any, name: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """A ragged column's values, and how many belong to each row."""
    sizes = np.diff(whole(group[f"{name}_index"]).astype(np.int64), prepend=0)
    if sizes.shape != (rows,) or (sizes < 0).any() or sizes.sum() != len(group[name]):
        raise InputError(f"{name}_index does not match the {len(group[name]):,} values of {name}; the file is damaged.")
    return whole(group[name]), sizes
