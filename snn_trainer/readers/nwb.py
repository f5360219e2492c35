"""Units and tables of NWB 2 files, read with h5py alone."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from ..trials.clocks import per_second, widened
from ..trials.hdf5 import open_file, whole
from ..trials.storage import reading
from .spikes import Spikes
from .table import ColumnTable, as_cells, matches, shortlist, split_unit

if TYPE_CHECKING:
    import h5py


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
        is_usual = "units/spike_times" in file
        groups = {"units": file["units"]} if is_usual else _distinct(groups_with(file, "spike_times_index"))
        if len(groups) != 1:
            found = f"several, {', '.join(groups)}" if groups else f"only {shortlist(file) or 'nothing'}"
            raise InputError(f"expected an NWB 2 file with one table of units and their spike_times; found {found}.")
        (group,) = groups.values()
        units = _table(group, f"the units of {path}", skip=("spike_times", "obs_intervals"))
        times, sizes = _ragged(group, "spike_times", units.rows)
        if times.ndim != 1 or times.dtype.kind not in "iuf":
            raise InputError(f"spike_times should be a list of numbers, not {times.dtype} of shape {times.shape}.")
        spikes = Spikes(times, np.repeat(np.arange(units.rows), sizes), units, stated_rate(group["spike_times"]))
        if "obs_intervals_index" in group:
            intervals, sizes = _ragged(group, "obs_intervals", units.rows)
            ticks = widened(intervals) * (spikes.rate or 1) / (stated_rate(group["obs_intervals"]) or 1)
            spikes.observed = np.split(ticks.reshape(-1, 2), np.cumsum(sizes)[:-1])
        if "intervals/invalid_times/start_time" in file:
            edges = [widened(whole(file[f"intervals/invalid_times/{edge}"])) for edge in ("start_time", "stop_time")]
            spikes.invalid = np.where(np.isnan(edges).T, [-np.inf, np.inf], np.transpose(edges))
        if not units.has("area") and (areas := _areas(file, group, units)) is not None:
            units.columns["area"] = areas
        return spikes


def _areas(file: "h5py.File", group: "h5py.Group", units: ColumnTable) -> np.ndarray | None:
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


def read_tables(path: Path) -> dict[str, ColumnTable]:
    """The tables of intervals and of events, by name."""
    with opened(path) as file:
        return {place.removeprefix("intervals/"): _table(group, place) for place, group in _timed(file).items()}


def _timed(file: "h5py.File") -> dict[str, "h5py.Group"]:
    return _distinct(groups_with(file, "start_time") | groups_with(file, "timestamp"))


def check_same_clock(first: Path, second: Path) -> None:
    """Refuse two files whose times count from different moments."""
    moments = []
    for path in (first, second):
        with opened(path) as file, suppress(ValueError):
            stated = file.get("timestamps_reference_time", file.get("session_start_time"))
            if stated is not None:
                moments.append(datetime.fromisoformat(as_cells(whole(stated).ravel())[0]))
    if len(moments) == 2 and moments[0] != moments[1]:
        raise InputError(
            f"The times in {first} count from {moments[0]}, but those in {second} from {moments[1]}. Put the trials on "
            "the spikes' clock, and give them as a table."
        )


def read_intervals(path: Path, name: str, *, optional: bool = False) -> ColumnTable | None:
    """The interval table of that name, or at that path in the file."""
    with opened(path) as file:
        if "start_time" in file.get(f"intervals/{name}", ()):
            return _table(file[f"intervals/{name}"], f"the table {name} of {path}")
        tables = _timed(file)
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


def groups_with(file: "h5py.File", column: str, beside: str = "id") -> dict[str, "h5py.Group"]:
    """The groups that have these members, by their paths. A group that is linked to comes under each of its names."""
    found = {}
    entered = set()
    waiting = [("", file["/"])]
    while waiting:
        place, group = waiting.pop()
        names = list(group)
        if place and column in names and (not beside or beside in names):
            found[place[1:]] = group
        if group not in entered:
            entered.add(group)
            waiting += [(f"{place}/{name}", inner) for name in names if hasattr(inner := group.get(name), "keys")]
    return dict(sorted(found.items()))


def _distinct(groups: dict[str, "h5py.Group"]) -> dict[str, "h5py.Group"]:
    return {place: group for group, place in {group: place for place, group in groups.items()}.items()}


def member(group: "h5py.Group", name: str) -> "h5py.Dataset":
    """A data set, which may be a link into another file."""
    dataset = group.get(name)
    if dataset is None:
        link = group.get(name, getlink=True)
        target = getattr(link, "filename", None) or getattr(link, "path", "nothing")
        raise InputError(f"{group.name}/{name} is a link to {target}, which is missing.")
    return dataset


def text_of(node: "h5py.HLObject", attribute: str) -> str:
    """An attribute as text, which is empty if there is none."""
    return next(iter(as_cells(np.array(node.attrs.get(attribute, ""), object).ravel())), "")


def stated_rate(times: "h5py.Dataset") -> float | None:
    """Ticks a second, if the times state another unit than the seconds that the schema prescribes."""
    unit = split_unit(f"time {text_of(times, 'unit')}")[1]
    if unit == "samples":
        raise InputError(f"{times.name} is in samples, but NWB's times are in seconds.")
    return None if unit in (None, "s") else per_second(unit)


def _table(group: "h5py.Group", source: str, skip: tuple[str, ...] = ()) -> ColumnTable:
    table = ColumnTable(source, {}, len(group["id"]), decimal=".")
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
                    cells = _cells(dataset, values)
                    table.columns[name] = np.full(
                        table.rows, "" if cells.dtype == object else np.nan, np.result_type(cells, np.float32)
                    )
                    table.columns[name][sizes == 1] = cells
                    del table.unusable[name]
        elif not single or not _is_plain(dataset):
            table.unusable[name] = f"holds {dataset.dtype} of shape {dataset.shape}, not one number or word a row"
        else:
            table.columns[name] = _cells(dataset, whole(dataset).ravel())
            if dataset.dtype.kind in "iuf" and name.endswith(("time", "timestamp")) and (rate := stated_rate(dataset)):
                table.columns[name] = widened(table.columns[name]) / rate
                table.in_seconds.add(name)
    if "id" not in table.columns:
        raise InputError(f"{group.name} has no usable ids.")
    return table


def _cells(column: "h5py.Dataset", values: np.ndarray) -> np.ndarray:
    """A column's values. Those of an ``EnumData`` are only the numbers of its elements."""
    if text_of(column, "neurodata_type") != "EnumData":
        return as_cells(values)
    elements = as_cells(whole(column.file[column.attrs["elements"]]))
    if not np.isin(values, range(len(elements))).all():
        raise InputError(f"{column.name} has values beyond its {len(elements)} elements; the file is damaged.")
    return elements[values]


def _is_plain(dataset: "h5py.Dataset") -> bool:
    return dataset.dtype.kind in "biufOS" and "ref" not in (dataset.dtype.metadata or {})


def _is_ragged(group: "h5py.Group", name: str) -> bool:
    """Whether a column has an index of rows, and not just a neighbour with such a name, as trial and trial_index."""
    index = group.get(f"{name}_index")
    if index is None or name not in group or not hasattr(index, "dtype"):
        return False
    kind = text_of(index, "neurodata_type")
    return (
        kind == "VectorIndex"
        if kind
        else f"{name}_index" not in np.asarray(group.attrs.get("colnames", [])).astype(str)
    )


def _ragged(group: "h5py.Group", name: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """A ragged column's values, and how many belong to each row."""
    member(group, name)
    index = whole(member(group, f"{name}_index"))
    if index.dtype == object:  # Region references, as in files from before NWB 2.0 was final.
        sizes = np.array([len(group[name][region]) if region else 0 for region in index], np.int64)
    else:
        sizes = np.diff(index.astype(np.int64), prepend=0)
    if sizes.shape != (rows,) or (sizes < 0).any() or sizes.sum() != len(group[name]):
        raise InputError(f"{name}_index does not match the {len(group[name]):,} values of {name}; the file is damaged.")
    return whole(group[name]), sizes
