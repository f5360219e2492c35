"""Tables that give each unit a column of spike times, or a row."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from ..errors import InputError
from ..trials.checks import as_numbers
from ..trials.clocks import stated_seconds
from . import numerals
from .request import Request
from .sheets import Sheet
from .spikes import TIME_COLUMNS, UNIT_COLUMNS, Spikes, ascends, from_table, from_trains, repeats, unpadded
from .table import ColumnSource, ColumnTable, ShapeError, as_cells, holds_lists, key, matches, shortlist, split_unit

_UNIT_WORDS = {*map(key, UNIT_COLUMNS), "n", "u", "ch", "channel", "sig", "su"}
_FEWEST = 4  # Spikes in the longest train. A row of (unit, time, amplitude) may ascend too.


def from_sheet(sheet: Sheet, request: Request) -> Spikes:
    """The spikes in a table, whether it has a row for each spike or a line for each unit."""
    problem = f"{sheet.source} holds no spikes."
    if request.units_in is None:
        try:
            return from_table(sheet.table(), request.unit_column, request.time_column)
        except InputError as error:
            # One bad cell in a table of unit and time is no reason to read it in another way.
            misshapen = isinstance(error, ShapeError) or _has_lists(sheet.cells)
            if request.unit_column or request.time_column or not misshapen:
                raise
            problem = f"{error} If each unit has a column or a row of times, give --units-in columns or rows."
    spikes = _read(sheet, request.units_in)
    if spikes is None:
        raise InputError(problem)
    return spikes


def _has_lists(cells: np.ndarray) -> bool:
    """Whether most rows end with a whole list of times in one cell."""
    last = [next(filter(None, row[::-1]), "") for row in cells[:200]]
    return sum(bool(re.match(r"\[|[\d.]+[\s,;]+\d+\.\d+[\s,;]+\d", cell)) for cell in last) >= max(len(last) / 2, 1)


def from_lists(source: ColumnSource, request: Request) -> Spikes | None:
    """The spikes in a DataFrame or dict with a row for each unit and its times in a list, as pynwb gives its units."""
    if not (isinstance(source, Mapping) or hasattr(source, "columns")):
        return None
    columns: Any = source.to_dataframe() if hasattr(source, "to_dataframe") else source
    names = [name for name in (columns if isinstance(columns, Mapping) else columns.columns) if isinstance(name, str)]
    wanted = [request.time_column] if request.time_column else TIME_COLUMNS
    named = [found for name in wanted for found in matches(name, names)]
    listed = [name for name in named if _is_list_column(columns[name])]
    if len(listed) != 1 or request.units_in == "columns":
        return None
    table = ColumnTable.of("the units", columns)
    unit = table.find(request.unit_column) if request.unit_column else table.first_of(UNIT_COLUMNS)
    ids = table.with_ids().values("id") if unit is None else table.values(unit)
    if len(np.unique(ids)) < len(ids):
        raise InputError(f"Each row of spike times needs a unit of its own, but they are {shortlist(ids.tolist())}.")
    cells = list(columns[listed[0]])
    seconds = [stated_seconds(cell) for cell in cells]
    trains = [as_numbers(listed[0], x if y is None else y, "iuf").ravel() for x, y in zip(cells, seconds, strict=True)]
    spikes = from_trains("spikes", ids, trains)
    spikes.units.columns |= {name: x for name, x in table.columns.items() if name not in ("id", unit, listed[0])}
    spikes.stated_unit = split_unit(listed[0])[1]
    spikes.rate = 1.0 if any(train is not None for train in seconds) else None
    if "obs_intervals" in names:
        spikes.observed = [as_numbers("obs_intervals", spans).reshape(-1, 2) for spans in columns["obs_intervals"]]
    return spikes


def _is_list_column(column: object) -> bool:
    return isinstance(column, Iterable) and holds_lists(np.fromiter(islice(column, 1000), object))


def from_columns(columns: ColumnSource, request: Request) -> Spikes | None:
    """The spikes in a DataFrame or dict with a line for each unit. None if it is anything else."""
    if request.unit_column or request.time_column or not (isinstance(columns, Mapping) or hasattr(columns, "columns")):
        return None
    names = [str(name) for name in columns]
    named = [any(matches(name, names) for name in known) for known in (UNIT_COLUMNS, TIME_COLUMNS)]
    arrays = [np.asarray(columns[name], None if hasattr(columns[name], "dtype") else object) for name in columns]
    is_long = named[1] and not (named[0] and all(np.ndim(x) for array in arrays[-1:] for x in array.flat[:1]))
    if len(names) < 2 or any(x.ndim != 1 for x in arrays) or (is_long and request.units_in is None):
        return None
    seconds = [stated_seconds(array) for array in arrays]
    arrays = [array if timed is None else timed for array, timed in zip(arrays, seconds, strict=True)]
    texts = [[" ".join(map(str, x)) if np.ndim(x) else x for x in array] for array in arrays]
    rows = [names, *zip_longest(*(as_cells(np.array(x, object)) for x in texts), fillvalue="")]
    cells = np.array(rows, object)
    sheet = Sheet("spikes", cells, np.arange(len(cells)), np.zeros(len(cells), bool), set(), decimal=".")
    spikes = _read(sheet, request.units_in, headed=True)
    if spikes is not None and any(timed is not None for timed in seconds):
        spikes.rate = 1.0
    return spikes


def _read(sheet: Sheet, units_in: str | None, *, headed: bool = False) -> Spikes | None:
    cells, lines = sheet.cells[~sheet.comment], sheet.lines[~sheet.comment]
    numeric = [any(map(_starts_times, row)) for row in cells[:200]]
    if not any(numeric):
        return None
    first = numeric.index(True)
    title = max(first - 1, 0) if (cells[max(first - 1, 0)] != "").sum() > 1 else first
    notes = [f"line {shortlist(lines[:title])} holds no times and is taken as a title"] if title else []
    cells, lines = cells[title:], lines[title:]
    used = np.flatnonzero((cells != "").any(0))
    cells = cells[:, used[0] : used[-1] + 1]
    if cells.shape[1] == 2 and _has_lists(cells):
        rows = [[name, *re.split(r"[\s,;]+", times.strip("[]() "))] for name, times in cells]
        cells = np.array(list(zip_longest(*rows, fillvalue="")), object).T
        units_in = units_in or "rows"

    top = int(headed or _are_names(cells[0], cells[1:]))
    left = int(_are_names(cells[top:, 0], cells[top:, 1:]) or (top and cells[0, 0] == ""))
    if top and _name_units(cells[0]):  # The first column is headed like the other units, whatever it holds.
        left = 0
    body = cells[top:, left:]
    grid = ColumnTable(
        sheet.source, {"times": body.ravel()}, body.size, lines[top:].repeat(body.shape[1]), sheet.decimal
    )
    grid.semicolons = sheet.semicolons
    evident = (top and _name_units(cells[0, left:])) or (left and _name_units(cells[top:, 0]))
    if units_in is None and not evident and grid.values("times").dtype.kind == "U":
        return None
    times = grid.numbers("times").reshape(body.shape)

    ways = {"columns": (cells[0, left:] if top else None, times.T), "rows": (cells[top:, 0] if left else None, times)}
    if units_in is None:
        fits = [way for way, (names, trains) in ways.items() if _are_trains(names, trains)]
        if len(fits) == 2:
            fits = [way for way in fits if _name_units(ways[way][0], cells[0, 0] if way == "rows" else "")] or fits
        if len(fits) != 1:
            return None
        units_in = fits[0]
    names, trains = ways[units_in]
    if names is not None:  # A line without times is a silent unit only if it is named like the others.
        stems = np.array([_stem(name) for name in names])
        are_units = np.isin(stems, stems[~np.isnan(trains).all(1)]) | (len(set(stems)) > max(len(stems) / 2, 2))
        notes += [f"{name!r} has no times and is not taken as a unit" for name in names[~are_units] if name]
        names, trains = names[are_units], trains[are_units]
    if names is None:
        ids = np.arange(1, len(trains) + 1)
    elif len(set(names) - {""}) < len(names):
        raise InputError(
            f"{sheet.source}: each unit needs a name of its own, but the {units_in} are {shortlist(names)}."
        )
    else:
        ids = names.astype(np.int64) if all(re.fullmatch(r"0|[1-9]\d{0,14}", name) for name in names) else names
    spikes = from_trains(sheet.source, ids, unpadded(trains))
    stated = {split_unit(name)[1] for name in cells[0]} - {None} if top else set()
    spikes.stated_unit = stated.pop() if len(stated) == 1 else None
    spikes.notes += [*notes, f"each of the {len(ids)} {units_in} is read as one unit's spike times"]
    return spikes


def _starts_times(cell: str) -> bool:
    return numerals.is_number(cell) or bool(re.match(r"\[?\s*-?\d+\.\d", cell))


def _are_names(edge: np.ndarray, rest: np.ndarray) -> bool:
    """Whether a table's first row or column names the others: it is text, or whole numbers that cannot be times."""
    words = [cell for cell in edge if cell]
    texts = sum(numerals.number(cell, ".") is None and numerals.number(cell, ",") is None for cell in words)
    if texts and (texts >= len(words) / 2 or all(map(str.isdigit, words[1:]))):
        return True
    if len(words) < 2 or "" in edge[1:] or not all(map(str.isdigit, words)) or len(set(words)) < len(words):
        return False
    counts = [int(word) for word in words] in (list(range(len(words))), list(range(1, len(words) + 1)))
    return counts or any(re.search(r"\d[.,]\d", cell) for cell in rest.flat)


def _stem(name: str) -> str:
    return re.sub(r"\d+\w?$", "", key(split_unit(name)[0]))


def _name_units(names: np.ndarray | None, header: str = "") -> bool:
    stems = set() if names is None else set(map(_stem, names))
    return key(header) in _UNIT_WORDS or (len(stems) == 1 and stems <= _UNIT_WORDS)


def _are_trains(names: np.ndarray | None, lines: np.ndarray) -> bool:
    """Whether each row of ``lines`` looks like one unit's spike times, with any padding at its end."""
    if lines.size == 0 or (names is not None and len(set(names) - {""}) < len(names)):
        return False
    trains = unpadded(lines[:2000])
    sizes = [len(train) for train in trains]
    holes = sum(np.isnan(line[:size]).sum() for size, line in zip(sizes, lines, strict=False))
    if any(map(repeats, trains)) or holes > sum(sizes) / 100:
        return False
    if _name_units(names):
        return True
    counts = any(len(train) > 2 and (np.diff(train) == 1).all() for train in trains)
    uneven = min(sizes) < max(sizes) or max(sizes) > len(lines) != 2
    return all(map(ascends, trains)) and max(sizes) >= _FEWEST and uneven and not counts
