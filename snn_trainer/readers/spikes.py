"""A session's spikes, from a table of (unit, time) or from one file of times for each unit."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ..errors import InputError
from ..trials.npz import check_header
from ..trials.storage import reading
from .sheets import read_table
from .table import Table, as_cells, fold, matches, shortlist, split_unit

UNIT_COLUMNS = (
    "unit", "unit_id", "units", "unit_ids", "unit_index", "unit_name", "cluster", "cluster_id", "clusters",
    "spike_clusters", "neuron", "neuron_id", "neurons", "cell", "cell_id", "sender", "senders",
)  # fmt: skip
TIME_COLUMNS = ("time", "spike_time", "spike_times", "times", "timestamp", "timestamps", "t", "ts")
_WEAK_UNIT_COLUMNS = ("channel", "channel_id", "electrode", "id")  # These often sit beside a real unit column.
_SITE_COLUMNS = ("channel", "channel_id", "electrode", "tetrode", "shank", "probe")
UNIT_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".dat", ".npy", ".xlsx")


@dataclass
class Spikes:
    times: np.ndarray
    rows: np.ndarray  # Each spike's row in ``units``.
    units: Table  # One row a unit, with the column "id".
    rate: float | None = None  # Ticks a second, if the files state it.
    stated_unit: str | None = None  # What the time column's header says.
    has_trial_column: bool = False
    observed: list[np.ndarray] | None = None  # Each unit's (start, stop) intervals of recording.
    notes: list[str] = field(default_factory=list)

    def ascending(self) -> np.ndarray:
        """The rows of ``units`` by ascending id; "unit2" comes before "unit10"."""
        ids = self.units.columns["id"]
        if ids.dtype != object:
            return np.argsort(ids, kind="stable")
        keys = [[int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name.casefold()))] for name in ids]
        return np.array(sorted(range(len(ids)), key=keys.__getitem__), int)


def units_table(source: str, ids: np.ndarray) -> Table:
    return Table(f"the units of {source}", {"id": as_cells(ids)}, len(ids))


def read_spike_table(path: Path, unit_column: str | None, time_column: str | None, decimal: str | None) -> Spikes:
    wanted = [unit_column, *unit_column.split("+")] if unit_column else [*UNIT_COLUMNS, *_WEAK_UNIT_COLUMNS]
    wanted += [time_column] if time_column else TIME_COLUMNS
    return from_table(read_table(path, wanted, decimal), unit_column, time_column)


def from_table(table: Table, unit_column: str | None, time_column: str | None) -> Spikes:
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
    return Spikes(times, rows, units, stated_unit=split_unit(time)[1], has_trial_column=per_trial)


def _unit_columns(table: Table, given: str | None) -> list[str]:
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


def _units(table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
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
        folded = Counter(map(fold, names))
        twins = [str(name) for name in names if folded[fold(name)] > 1]
        if twins:
            raise InputError(f"{table.source}: the units {twins} are spelled almost alike. Spell each one way.")
    return names, rows


def _named(table: Table, names: Sequence[str]) -> list[str]:
    return sorted({found for name in names for found in matches(name, [*table.columns, *table.unusable])})


def _column(table: Table, given: str | None, known: Sequence[str], role: str) -> str:
    found = [given] if given is not None else _named(table, known)
    if len(found) != 1:
        problem = f"the {role} could be any of {found}" if found else f"no column is named like {role!r}"
        raise InputError(f"{table.source}: {problem}. Name it with --{role}-column. {table.listing()}")
    return table.find(found[0])


def _by_content(table: Table) -> tuple[str, str]:
    """Of two nameless columns, the times are the one with fractions."""
    columns = {name: table.values(name) for name in table.columns}
    fractional = [name for name, x in columns.items() if x.dtype.kind == "f" and (x[np.isfinite(x)] % 1 != 0).any()]
    if len(columns) != 2 or len(fractional) != 1:
        raise InputError(
            f"{table.source} has {len(columns)} columns and no header, and their values do not show which is which. "
            "Add the header unit,time or give their numbers, as in --unit-column 1 --time-column 2."
        )
    return next(name for name in columns if name not in fractional), fractional[0]


def read_unit_files(paths: Sequence[Path], time_column: str | None, decimal: str | None) -> Spikes:
    """One unit a file, named by the file."""
    trains, stated = [], set()
    for path in paths:
        if path.suffix.lower() == ".npy":
            trains.append(read_npy(path))
            continue
        table = read_table(path, [time_column] if time_column else TIME_COLUMNS, decimal, one_column=True)
        if table.rows == 0 and table.columns and not _named(table, [time_column] if time_column else TIME_COLUMNS):
            raise InputError(f"{path} has text but no spike times. The file of a silent unit is empty.")
        if table.rows == 0 or (table.rows == 1 and not table.headed):
            trains.append(np.array([table.numbers(name) for name in table.columns if table.rows]).ravel())
            continue
        if any(len(np.unique(table.values(name))) > 1 for name in _named(table, UNIT_COLUMNS)):
            raise InputError(f"{path} holds several units. Give that file alone, not with others or by its folder.")
        lone = next(iter(table.columns)) if len(table.columns) == 1 else None
        name = _column(table, time_column or lone, TIME_COLUMNS, "time")
        trains.append(table.numbers(name))
        stated.add(split_unit(name)[1])
    stated.discard(None)
    if len(stated) > 1:
        raise InputError(f"The files' headers name different units of time: {sorted(map(str, stated))}.")
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        twins = [str(path) for path in paths if names.count(path.stem) > 1]
        raise InputError(f"A file's name is its unit's id, but these share one: {', '.join(twins)}.")
    rows = np.repeat(np.arange(len(paths)), [len(train) for train in trains])
    times = np.concatenate([train for train in trains if len(train)] or [np.zeros(0)])
    return Spikes(times, rows, units_table("the files", np.array(names)), stated_unit=next(iter(stated), None))


def read_npy(path: Path) -> np.ndarray:
    """A vector of numbers."""
    with reading(path), path.open("rb") as file:
        try:
            check_header("this", file, path.stat().st_size)
            file.seek(0)
            array = np.lib.format.read_array(file, allow_pickle=False)
        except InputError:
            raise
        except (ValueError, EOFError, TokenError) as error:
            raise InputError(f"this is not a whole .npy file ({error}).") from None
        if array.dtype.kind not in "iuf" or array.squeeze().ndim > 1:
            raise InputError(f"expected one number a spike, but found {array.dtype} of shape {array.shape}.")
        return array.ravel()
