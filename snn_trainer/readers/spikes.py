"""A session's spikes, from a table of (unit, time) or from one file of times for each unit."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ..errors import InputError
from ..trials.npz import check_header
from ..trials.storage import reading
from .sheets import read_sheet
from .table import ColumnTable, ShapeError, as_cells, matches, shortlist, split_unit, twins

UNIT_COLUMNS = (
    "unit", "unit_id", "units", "unit_ids", "unit_index", "unit_name", "cluster", "cluster_id", "clusters",
    "spike_clusters", "neuron", "neuron_id", "neurons", "cell", "cell_id", "sender", "senders",
)  # fmt: skip
TIME_COLUMNS = ("time", "spike_time", "spike_times", "times", "timestamp", "timestamps", "t", "ts")
_WEAK_UNIT_COLUMNS = ("channel", "channel_id", "electrode", "id")  # These often sit beside a real unit column.
_SITE_COLUMNS = ("channel", "channel_id", "electrode", "tetrode", "shank", "probe")


@dataclass
class Spikes:
    times: np.ndarray
    rows: np.ndarray  # Each spike's row in ``units``.
    units: ColumnTable  # One row a unit, with the column "id".
    rate: float | None = None  # Ticks a second, if the files state it.
    stated_unit: str | None = None  # What the time column's header says.
    has_trial_column: bool = False
    observed: list[np.ndarray] | None = None  # Each unit's (start, stop) intervals of recording.
    invalid: np.ndarray | None = None  # (start, stop) intervals that are not to be used.
    notes: list[str] = field(default_factory=list)

    def ascending(self) -> np.ndarray:
        """The rows of ``units`` by ascending id; "unit2" comes before "unit10"."""
        ids = self.units.columns["id"]
        if ids.dtype != object:
            return np.argsort(ids, kind="stable")
        keys = [[int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name.casefold()))] for name in ids]
        return np.array(sorted(range(len(ids)), key=keys.__getitem__), int)


def units_table(source: str, ids: np.ndarray) -> ColumnTable:
    return ColumnTable(f"the units of {source}", {"id": as_cells(ids)}, len(ids))


def spike_columns(unit_column: str | None, time_column: str | None) -> list[str]:
    """The names that the header of a table of spikes is likely to have."""
    units = [unit_column, *unit_column.split("+")] if unit_column else [*UNIT_COLUMNS, *_WEAK_UNIT_COLUMNS]
    return [*units, *([time_column] if time_column else TIME_COLUMNS)]


def from_trains(source: str, ids: np.ndarray, trains: Sequence[np.ndarray]) -> Spikes:
    rows = np.repeat(np.arange(len(trains)), [len(train) for train in trains])
    times = np.concatenate([train for train in trains if len(train)] or [np.zeros(0)])
    return Spikes(times, rows, units_table(source, ids))


def unpadded(trains: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Times without the NaN or zeros that fill them up to a common length.

    One last 0 is a spike, unless its train is full and some full train ends in zeros that cannot be spikes.
    """
    given = list(trains)
    known = [train[~np.isnan(train)] for train in given]
    sizes = [len(np.trim_zeros(train, "b")) for train in known]
    is_even = len({len(train) for train in given}) == 1
    full = [is_even and len(train) > 0 and train[-1] == 0 for train in given]
    pads_with_zeros = any(
        is_full and (len(train) - size > 1 or (size > 0 and train[size - 1] > 0))
        for is_full, train, size in zip(full, known, sizes, strict=True)
    )
    return [
        train[:size] if len(train) - size > 1 or (is_full and pads_with_zeros) else train
        for is_full, train, size in zip(full, known, sizes, strict=True)
    ]


def ascends(times: np.ndarray) -> bool:
    return bool((times[1:] >= times[:-1]).all()) and not repeats(times)


def repeats(times: np.ndarray) -> bool:
    """Whether most values come more than once, as counts and ids do and one unit's spike times do not."""
    known = times[:10_000][~np.isnan(times[:10_000])]
    return len(known) > 3 and len(np.unique(known)) <= len(known) / 2


def from_table(table: ColumnTable, unit_column: str | None, time_column: str | None) -> Spikes:
    if table.rows == 0:
        raise InputError(f"{table.source} holds no spikes.")
    lone = len(table.columns) == 1 and not table.unusable and not _named(table, UNIT_COLUMNS + _WEAK_UNIT_COLUMNS)
    parts: list[str]
    if unit_column is None and lone:
        parts, time = [], table.find(time_column or next(iter(table.columns)))
    elif not table.headed and unit_column is None and time_column is None:
        *parts, time = _by_content(table)
    else:
        parts, time = _unit_columns(table, unit_column), _column(table, time_column, TIME_COLUMNS, "time")
        if time in parts:
            raise InputError(f"{table.source}: the column {time!r} cannot be both the unit and the time.")
    times = table.numbers(time)
    ids, rows = _units(table, parts[0]) if parts else (np.zeros(1), np.zeros(table.rows, int))
    for part in parts[1:]:
        more, within = _units(table, part)
        pairs, rows = np.unique(rows * len(more) + within, return_inverse=True)
        ids = np.array(
            [f"{shortlist([ids[i]])}+{shortlist([more[j]])}" for i, j in zip(*divmod(pairs, len(more)), strict=True)]
        )
    per_trial = bool(_named(table, ("trial", "trial_id", "trial_index", "trial_number")))
    units = units_table(table.source, ids)
    # A column that has one value for each unit, such as its area, describes the units.
    first = np.unique(rows, return_index=True)[1] if len(table.columns) > 2 and table.headed else None
    for name, cells in table.columns.items():
        if first is not None and name not in (time, "id", *parts) and (cells[first][rows] == cells).all():
            units.columns[name] = cells[first]
    rate = 1.0 if time in table.in_seconds else None
    return Spikes(times, rows, units, rate, split_unit(time)[1], has_trial_column=per_trial, notes=table.notes)


def _unit_columns(table: ColumnTable, given: str | None) -> list[str]:
    """The columns that together name a unit."""
    if given is not None:
        return [table.find(name.strip()) for name in ([given] if given in table.columns else given.split("+"))]
    unit = _column(table, None, UNIT_COLUMNS if _named(table, UNIT_COLUMNS) else _WEAK_UNIT_COLUMNS, "unit")
    for site in _named(table, _SITE_COLUMNS):
        units = table.columns[unit].tolist()
        if len(set(zip(units, table.columns[table.find(site)].tolist(), strict=True))) > len(set(units)):
            raise InputError(
                f"{table.source}: the same {unit} comes with more than one {site}. If units are numbered afresh on "
                f"each, give --unit-column '{site}+{unit}'; if not, --unit-column '{unit}'."
            )
    return [unit]


def _units(table: ColumnTable, column: str) -> tuple[np.ndarray, np.ndarray]:
    """A column's distinct ids, and which of them each row has."""
    ids = table.values(column)
    nameless = ids == "" if ids.dtype.kind == "U" else ~np.isfinite(ids)
    if nameless.any():
        raise InputError(f"{table.where(int(nameless.argmax()))}: this spike has no {column}. Fill in every row.")
    if ids.dtype.kind == "f" and ((ids % 1 != 0) | (ids > 2**53)).any():
        ids = table.columns[column].astype(str)  # Units 3.1 and 3.10 are two.
    names, rows = np.unique(ids, return_inverse=True)
    if ids.dtype.kind == "U":
        # A footer or a slip of typing would otherwise become a channel.
        is_digits = np.strings.isdigit(names)
        if is_digits[rows].mean() > 0.5 and (np.bincount(rows)[~is_digits] == 1).any():
            table.numbers(column)
        if alike := twins(names):
            raise InputError(f"{table.source}: the units {alike} are spelled almost alike. Spell each one way.")
    return names, rows


def _named(table: ColumnTable, names: Sequence[str]) -> list[str]:
    return sorted({found for name in names for found in matches(name, [*table.columns, *table.unusable])})


def _column(table: ColumnTable, given: str | None, known: Sequence[str], role: str) -> str:
    found = [given] if given is not None else _named(table, known)
    if len(found) != 1:
        problem = f"the {role} could be any of {found}" if found else f"no column is named like {role!r}"
        raise ShapeError(f"{table.source}: {problem}. Name it with --{role}-column. {table.listing()}")
    return table.find(found[0])


def _by_content(table: ColumnTable) -> tuple[str, str]:
    """Of two nameless columns, the times are the one with fractions."""
    columns = {name: table.values(name) for name in table.columns}
    fractional = [name for name, x in columns.items() if x.dtype.kind == "f" and (x[np.isfinite(x)] % 1 != 0).any()]
    if len(columns) != 2 or len(fractional) != 1:
        raise ShapeError(
            f"{table.source} has {len(columns)} columns and no header, and their values do not show which is which. "
            "Add the header unit,time or give their numbers, as in --unit-column 1 --time-column 2."
        )
    return next(name for name in columns if name not in fractional), fractional[0]


def read_unit_files(paths: Sequence[Path], time_column: str | None, decimal: str | None) -> Spikes:
    """One unit a file, named by the file."""
    wanted = [time_column] if time_column else TIME_COLUMNS
    trains = []
    stated = set()
    for path in paths:
        if path.suffix.lower() == ".npy":
            trains.append(read_vector(path))
            continue
        table = read_sheet(path, wanted, decimal, one_column=True).table()
        if table.rows == 0 and table.columns and not _named(table, wanted):
            raise InputError(f"{path} has text but no spike times. The file of a silent unit is empty.")
        if table.rows == 0 or (table.rows == 1 and not table.headed):
            trains.append(np.array([table.numbers(name) for name in table.columns if table.rows]).ravel())
            continue
        if any(len(np.unique(table.values(name))) > 1 for name in _named(table, UNIT_COLUMNS)):
            raise InputError(f"{path} holds several units. Give that file alone, not with others or by its folder.")
        lone = next(iter(table.columns)) if len(table.columns) == 1 else None
        name = _column(table, time_column or lone, TIME_COLUMNS, "time")
        trains.append(table.numbers(name))
        stated.add("s" if name in table.in_seconds else split_unit(name)[1])
    stated.discard(None)
    if len(stated) > 1:
        raise InputError(f"The files' headers name different units of time: {sorted(map(str, stated))}.")
    names = [re.sub(r"(?i)\.\w+(\.(gz|bz2|xz|zip))?$", "", path.name) for path in paths]
    if shared := [str(path) for path, name in zip(paths, names, strict=True) if names.count(name) > 1]:
        raise InputError(f"A file's name is its unit's id, but these share one: {', '.join(shared)}.")
    _refuse_other_data(paths, trains)
    spikes = from_trains("the files", np.array(names), trains)
    spikes.stated_unit = next(iter(stated), None)
    return spikes


def _refuse_other_data(paths: Sequence[Path], trains: Sequence[np.ndarray]) -> None:
    """Amplitudes, depths, cluster numbers and binned counts often lie beside spike times, and look unlike them."""
    long = {path: train for path, train in zip(paths, trains, strict=True) if len(train) >= 20}
    shuffled = [path for path, train in long.items() if np.mean(train[1:] < train[:-1]) > 0.25]
    families = {re.sub(r"\d+[a-z]?", "", path.stem.lower()) for path in long}
    # Units whose times are not sorted are named alike, or all unsorted and of different lengths.
    suspect = len(families) > 1 and (len(shuffled) < len(long) or len(set(map(len, long.values()))) == 1)
    others = [path for path, train in long.items() if repeats(train) or (suspect and path in shuffled)]
    if others:
        raise InputError(
            f"The values in {shortlist(others)} do not look like one unit's spike times: they repeat, or are in no "
            "order. Give only files of spike times, one a unit, or a table with the columns unit and time."
        )


def read_npy(path: Path) -> np.ndarray:
    with reading(path), path.open("rb") as file:
        try:
            check_header("this", file, path.stat().st_size)
            return np.load(path, allow_pickle=False)
        except InputError:
            raise
        except (ValueError, EOFError, TokenError) as error:
            raise InputError(f"this is not a whole .npy file ({error}).") from None


def read_vector(path: Path) -> np.ndarray:
    array = read_npy(path)
    if array.dtype.kind not in "iuf" or array.squeeze().ndim > 1:
        raise InputError(f"{path}: expected one number a spike, but found {array.dtype} of shape {array.shape}.")
    return array.ravel()
