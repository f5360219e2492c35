"""Units, interval tables and time series of NWB 2 files, read with h5py alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..trials.hdf5 import open_file, whole
from ..trials.limits import check_size
from ..trials.storage import reading
from .series import Series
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
        if file.attrs.get("kind") == "snn_trainer.trials":
            raise InputError("this is a trials file already: give it to train or inspect as it is.")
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
        if "intervals/invalid_times/start_time" in file:
            edges = [whole(file[f"intervals/invalid_times/{edge}"]) for edge in ("start_time", "stop_time")]
            spikes.invalid = np.column_stack([edges[0], np.where(np.isnan(edges[1]), np.inf, edges[1])])
        if not units.has("area") and (areas := _areas(file, group, units)) is not None:
            units.columns["area"] = areas
        return spikes


def _areas(file: Any, group: Any, units: Table) -> np.ndarray | None:
    """Each unit's brain area: its own column, else the location of its first electrode or of its electrode group."""
    own = matches("location", units.columns) or matches("brain_area", units.columns) or matches("region", units.columns)
    if own:
        return units.columns[own[0]]
    locations = file.get("general/extracellular_ephys/electrodes/location")
    if locations is not None and "electrodes" in group:
        sites, sizes = whole(group["electrodes"]), np.ones(units.rows, int)
        if _is_ragged(group, "electrodes"):
            sites, sizes = _ragged(group, "electrodes", units.rows)
        if sites.dtype.kind in "iu" and sites.shape == (sizes.sum(),) and np.isin(sites, range(len(locations))).all():
            areas = np.full(units.rows, "", object)
            areas[sizes > 0] = as_cells(whole(locations))[sites[(np.cumsum(sizes) - sizes)[sizes > 0]]]
            return areas
    shanks = group.get("electrode_group")
    if shanks is not None and "ref" in (shanks.dtype.metadata or {}) and shanks.shape == (units.rows,):
        return as_cells(np.array([file[x].attrs.get("location", "") if x else "" for x in whole(shanks)], object))
    return None


def read_contents(path: Path) -> tuple[dict[str, Table], dict[str, tuple[int, ...]]]:
    """The interval tables by name, and the shape of each time series by its path."""
    with opened(path) as file:
        groups = _groups_with(file, "start_time")
        tables = {place.removeprefix("intervals/"): _table(group, place) for place, group in groups.items()}
        return tables, {place: group["data"].shape for place, group in _series(file).items()}


def _series(file: Any) -> dict[str, Any]:
    groups = _groups_with(file, "data", "")
    return {place: group for place, group in groups.items() if "timestamps" in group or "starting_time" in group}


def read_series(path: Path, name: str, rate: float) -> Series:
    """The time series of that name or path, or the only one in a container of that name, in its stated unit."""
    with opened(path) as file:
        every = _series(file)
        wanted = f"/{name.strip('/').casefold()}/"
        found = [place for place in every if f"/{place.casefold()}/".endswith(wanted)]
        found = found or [place for place in every if wanted in f"/{place.casefold()}/"]
        if len(found) != 1:
            held = shortlist((f"{place} {every[place]['data'].shape}" for place in found or every), 40)
            choices = f"Give --targets one of: {held}." if held else "It has none."
            raise InputError(
                f"it has {'several' if found else 'no'} time series named {name!r}. {choices} "
                "A column of the trials is given as --label."
            )
        group = every[found[0]]
        data = group["data"]
        if data.dtype.kind not in "biuf" or data.ndim not in (1, 2) or data.size == 0:
            raise InputError(f"{name} holds {data.dtype} of shape {data.shape}, not some numbers for each time.")
        check_size(name, data.shape, np.float64)
        values = whole(data).astype(np.float64).reshape(len(data), -1)
        if "timestamps" in group:
            times = whole(group["timestamps"]).astype(np.float64).ravel() / rate
            values = values.T if len(values) != len(times) else values
        else:
            frequency = float(str(group["starting_time"].attrs.get("rate", 0)))
            if not frequency > 0:
                raise InputError(f"{name} has neither timestamps nor a rate above 0.")
            times = float(group["starting_time"][()]) / rate + np.arange(len(values)) / frequency
        if len(values) != len(times):
            raise InputError(f"{name} has data of shape {data.shape} but {len(times):,} timestamps.")
        return Series(name, times, values * data.attrs.get("conversion", 1) + data.attrs.get("offset", 0))


def read_intervals(path: Path, name: str, *, optional: bool = False) -> Table | None:
    """The interval table of that name, or at that path in the file."""
    with opened(path) as file:
        if "start_time" in file.get(f"intervals/{name}", ()):
            return _table(file[f"intervals/{name}"], f"the table {name} of {path}")
        tables = _groups_with(file, "start_time")
        by_name = matches(name, [place.rpartition("/")[2] for place in tables])
        found = [place for place in tables if place == name.strip("/") or place.rpartition("/")[2] in by_name]
        if optional and not found:
            return None
        if len(found) != 1:
            names = shortlist([place.removeprefix("intervals/") for place in found or tables], 40)
            problem = "several interval tables" if found else "no interval table, and there is no file,"
            choices = f"Give --trials one of: {names}." if names else "It has none: give --trials a file."
            raise InputError(f"it has {problem} named {name!r}. {choices}")
        return _table(tables[found[0]], f"the table {name} of {path}")


def _groups_with(file: Any, column: str, beside: str = "id") -> dict[str, Any]:
    places: list[str] = []
    file.visit(places.append)
    parents = [place.rpartition("/")[0] for place in places if place.endswith(f"/{column}")]
    return {parent: file[parent] for parent in parents if not beside or beside in file[parent]}


def _table(group: Any, source: str, skip: tuple[str, ...] = ()) -> Table:
    table = Table(source, {}, len(group["id"]), decimal=".")
    for name in group:
        dataset = group.get(name)
        is_index = name.endswith("_index") and _is_ragged(group, name.removesuffix("_index"))
        if is_index or name in skip or not hasattr(dataset, "dtype"):
            continue
        single = dataset.shape in ((table.rows,), (table.rows, 1))
        if _is_ragged(group, name):
            table.unusable[name] = "holds a list for each row, not one value"
            if (
                f"{name}_index_index" not in group
                and dataset.ndim == 1
                and len(dataset) <= table.rows
                and _is_plain(dataset)
            ):
                values, sizes = _ragged(group, name, table.rows)
                if sizes.max(initial=0) <= 1:
                    cells = as_cells(values)
                    table.columns[name] = np.full(
                        table.rows, "" if cells.dtype == object else np.nan, np.result_type(cells, np.float32)
                    )
                    table.columns[name][sizes == 1] = cells
                    del table.unusable[name]
        elif not single or not _is_plain(dataset):
            table.unusable[name] = f"holds {dataset.dtype} of shape {dataset.shape}, not one number or word a row"
        else:
            table.columns[name] = as_cells(whole(dataset).ravel())
    if "id" not in table.columns:
        raise InputError(f"{group.name} has no usable ids.")
    return table


def _is_plain(dataset: Any) -> bool:
    return dataset.dtype.kind in "biufOS" and "ref" not in (dataset.dtype.metadata or {})


def _is_ragged(group: Any, name: str) -> bool:
    """Whether a column has an index of rows, and not just a neighbour with such a name, as trial and trial_index."""
    index = group.get(f"{name}_index")
    if index is None or name not in group or not hasattr(index, "dtype"):
        return False
    kind = np.asarray(index.attrs.get("neurodata_type", "")).astype(str).item()
    return (
        kind == "VectorIndex"
        if kind
        else f"{name}_index" not in np.asarray(group.attrs.get("colnames", [])).astype(str)
    )


def _ragged(group: Any, name: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """A ragged column's values, and how many belong to each row."""
    index = whole(group[f"{name}_index"])
    if index.dtype == object:  # Region references, as in files from before NWB 2.0 was final.
        sizes = np.array([len(group[name][region]) if region else 0 for region in index], np.int64)
    else:
        sizes = np.diff(index.astype(np.int64), prepend=0)
    if sizes.shape != (rows,) or (sizes < 0).any() or sizes.sum() != len(group[name]):
        raise InputError(f"{name}_index does not match the {len(group[name]):,} values of {name}; the file is damaged.")
    return whole(group[name]), sizes
