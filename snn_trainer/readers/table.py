"""Named columns, whatever file they came from."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..trials.checks import as_array
from ..trials.clocks import stated_seconds
from . import numerals

if TYPE_CHECKING:
    import pandas as pd

ColumnSource: TypeAlias = "Mapping[str, ArrayLike] | pd.DataFrame"

_UNITS = {
    "s": "s sec secs seconds",
    "ms": "ms msec millis milliseconds",
    "us": "us µs μs usec microseconds",
    "ns": "ns nanoseconds",
    "samples": "sample samples ticks",
}
_UNIT_OF = {spelling: unit for unit, spellings in _UNITS.items() for spelling in spellings.split()}
_TIMEDELTA = re.compile(r"(-?\d+) days \+?(\d\d):(\d\d):(\d\d(?:\.\d+)?)")


class ShapeError(InputError):
    """A table's rows or columns are not those expected, so that it may be laid out in another way."""


def key(name: str) -> str:
    """A name without its letter case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", fold(name))


def fold(text: str) -> str:
    """Text without the differences that typing it twice brings: letter case, letter width, a final full stop."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def twins(names: Collection[str]) -> list[str]:
    """Those of some distinct names that differ from another only as ``fold`` ignores."""
    folded = Counter(map(fold, names))
    return [str(name) for name in names if folded[fold(name)] > 1]


def split_unit(name: str) -> tuple[str, str | None]:
    """``("time", "ms")`` from "time (ms)", "time [ms]" or "time_ms"."""
    match = re.fullmatch(r"(.*?\w)(?:\s+in)?[\s_/(\[]+([^\W_]+)[)\]]?", name.strip())
    unit = _UNIT_OF.get(match[2].lower()) if match else None
    return (match[1], unit) if match and unit else (name, None)


def matches(wanted: str, names: Collection[str]) -> list[str]:
    """The names that spell ``wanted``: exactly, else up to case and punctuation, else with a unit added."""
    return (
        [name for name in names if name == wanted]
        or [name for name in names if key(name) == key(wanted) != ""]
        or [name for name in names if key(split_unit(name)[0]) == key(wanted) != ""]
    )


@dataclass
class ColumnTable:
    """Columns of numbers, or of text cells that are read as numbers when asked."""

    source: str
    columns: dict[str, np.ndarray]
    rows: int
    lines: np.ndarray | None = None  # Each row's line in a file.
    decimal: str | None = None  # The decimal mark, if the user named it.
    semicolons: bool = False
    headed: bool = True  # If not, the columns are named "1", "2", ...
    unusable: dict[str, str] = field(default_factory=dict)  # Columns that cannot be read, and why.
    row_names: np.ndarray | None = None  # A DataFrame's index, or a first column without a name.
    notes: list[str] = field(default_factory=list)
    in_seconds: set[str] = field(default_factory=set)  # Columns that were timedeltas, whatever unit the others have.

    @staticmethod
    def of(source: str, columns: ColumnSource) -> "ColumnTable":
        """From a DataFrame or a mapping of columns."""
        if not isinstance(columns, Mapping) and not hasattr(columns, "columns"):
            raise InputError(
                f"{source} must be a path, a DataFrame or a dict of columns, not {type(columns).__name__}."
            )
        columns = columns.to_dataframe() if hasattr(columns, "to_dataframe") else columns
        names = list(columns if isinstance(columns, Mapping) else columns.columns)
        arrays = {str(name): _as_column(f"{source}[{name!r}]", columns[name]) for name in names}
        shapes = {array.shape for array in arrays.values()}
        if len(shapes) != 1 or len(next(iter(shapes))) != 1:
            raise InputError(f"{source} needs one-dimensional columns of one length, not of shapes {sorted(shapes)}.")
        table = ColumnTable(source, {}, shapes.pop()[0])
        for name, array in arrays.items():
            if (seconds := stated_seconds(array)) is not None:
                table.columns[name] = seconds
                table.in_seconds.add(name)
            elif not holds_lists(array):
                table.columns[name] = as_cells(array)
            elif (lone := _lone_values(array)) is not None:
                table.columns[name] = as_cells(lone)
            else:
                table.unusable[name] = "holds a list for each row, not one value"
        if not isinstance(columns, Mapping) and hasattr(columns, "iloc"):
            table.row_names = as_cells(np.asarray(columns.index))
        table.read_durations()
        return table

    def read_durations(self) -> None:
        """Turn into seconds each column of timedeltas as pandas prints them, such as ``0 days 00:00:01.5``."""
        for name, cells in self.columns.items():
            if cells.dtype == object and any(map(_TIMEDELTA.fullmatch, cells[:100])):
                found = [_TIMEDELTA.fullmatch(cell) for cell in cells]
                if all(match or cell in ("", "NaT") for match, cell in zip(found, cells, strict=True)):
                    parts = np.array([match.groups() if match else ["nan"] * 4 for match in found], float)
                    self.columns[name] = parts @ [86_400, 3600, 60, 1]
                    self.in_seconds.add(name)

    def with_ids(self, first: int = 0) -> "ColumnTable":
        """With a column ``id``: the table's own, else its rows' names, else their numbers from ``first`` on."""
        own = matches("id", self.columns)
        ids = np.arange(first, first + self.rows) if self.row_names is None else self.row_names
        return replace(self, columns=self.columns | {"id": self.columns[own[0]] if own else ids})

    def info(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Every column at these rows, as whole numbers, other numbers or text."""
        info = {}
        for name, cells in self.columns.items():
            try:
                values = self.values(name)[rows]
            except InputError:  # Its decimal mark is unclear, which is no reason to refuse the table.
                values = cells[rows].astype(str)
            is_whole = values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values % 1 == 0).all()
            typed_whole = cells.dtype == object and not any("." in cell or "," in cell for cell in cells[rows])
            info[name] = values.astype(np.int64) if is_whole and (typed_whole or name == "id") else values
        return {name: values for name, values in info.items() if name not in ("", ".")}

    def has(self, name: str) -> bool:
        return bool(matches(name, [*self.columns, *self.unusable]))

    def find(self, name: str) -> str:
        """The column's name as the table spells it."""
        found = matches(name, [*self.columns, *self.unusable])
        if not found:
            raise InputError(f"{self.source} has no column {name!r}. {self.listing()}")
        if len(found) > 1:
            raise InputError(f"{self.source}: {name!r} could be any of the columns {found}. Spell one exactly.")
        if found[0] in self.unusable:
            raise InputError(f"{self.source}: the column {found[0]!r} {self.unusable[found[0]]}.")
        return found[0]

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((self.find(name) for name in names if self.has(name)), None)

    def listing(self) -> str:
        if not self.columns.keys() - {"id"}:
            return "Give a table of trials with --trials."
        if not self.headed:
            return f"It has no header, so its columns are named {', '.join(filter(str.isdigit, self.columns))}."
        return f"Its columns are: {shortlist(self.columns, 60)}."

    def numbers(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """A column as numbers, NaN where it is empty. Other text is refused, in all rows or the bool ``rows``."""
        name = self.find(name)
        values, unread = self._parsed(name)
        if unread.any() and self.decimal and self.lines is not None:  # --decimal may be meant for the other table.
            values, unread = numerals.parse(self.columns[name], self._decimal_mark(name))
        unread = unread if rows is None else unread & rows
        if unread.any():
            row = int(unread.argmax())
            raise InputError(f"{self.where(row)}: {self.columns[name][row]!r} in column {name!r} is not a number.")
        return values

    def values(self, name: str, words: Collection[str] = ()) -> np.ndarray:
        """A column as numbers if it holds nothing else, otherwise as text with "" where it is empty.

        ``words`` are text even if, like NA, they would otherwise mark a gap.
        """
        name = self.find(name)
        values, unread = self._parsed(name)
        cells = self.columns[name]
        kept = {word for word in words if word and np.isnan(numerals.number(word) or 0)}
        if cells.dtype != object or not (unread.any() or self._has_codes(cells, values, kept)):
            return values
        distinct, inverse = np.unique(cells.astype(str), return_inverse=True)
        tidy = [unicodedata.normalize("NFC", " ".join(text.split())) for text in distinct]
        return np.array(["" if text in numerals.MISSING_WORDS - kept else text for text in tidy])[inverse]

    @staticmethod
    def _has_codes(cells: np.ndarray, values: np.ndarray, kept: set[str]) -> bool:
        if kept and not kept.isdisjoint(cells):
            return True
        return bool((values[np.isfinite(values)] % 1 == 0).all()) and any(map(numerals.is_code, set(cells)))

    def where(self, row: int) -> str:
        return f"{self.source}, " + (f"row {row}" if self.lines is None else f"line {self.lines[row]}")

    def _parsed(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        cells = self.columns[name]
        if cells.dtype != object:
            return cells, np.zeros(len(cells), bool)
        return numerals.parse(cells, self.decimal or self._decimal_mark(name))

    def _decimal_mark(self, name: str) -> str:
        cells = self.columns[name]
        proof, doubtful = numerals.evidence(cells)
        if len(proof) == 2:
            comma, point = proof[","], proof["."]
            raise InputError(
                f"{self.where(comma)}: column {name!r} has {cells[comma]!r} but also {cells[point]!r}. "
                "Use one decimal mark throughout."
            )
        if proof or not doubtful:
            return next(iter(proof), ".")
        # Only numbers like 1,234 or 1.234: the other columns may show how this file writes them.
        others = {mark for x in self.columns.values() if x.dtype == object for mark in numerals.evidence(x)[0]}
        if len(doubtful) == 1:
            (mark,) = doubtful
            if others == {mark} or (not others and (mark == "." or self.semicolons)):
                return mark
        row = min(doubtful.values())
        raise InputError(
            f"{self.where(row)}: in {cells[row]!r} (column {name!r}) the mark could set off decimals or thousands. "
            "Name the decimal mark with --decimal . or --decimal ,"
        )


def holds_lists(column: np.ndarray) -> bool:
    return column.dtype == object and any(_is_list(cell) for cell in column.flat[:1000])


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _as_column(name: str, values: ArrayLike) -> np.ndarray:
    if isinstance(values, list | tuple) and values and _is_list(values[0]):
        return np.fromiter(values, object, len(values))
    return as_array(name, values)


def _lone_values(column: np.ndarray) -> np.ndarray | None:
    """The number or word in each of a column's lists, if none holds more than that."""
    if not all(isinstance(cell, list | tuple | np.ndarray) and len(cell) <= 1 for cell in column):
        return None
    values = [cell[0] if len(cell) else None for cell in column]
    return np.array(values, object) if all(x is None or np.isscalar(x) for x in values) else None


def as_cells(array: np.ndarray) -> np.ndarray:
    """Numbers as they are; anything else as an object array of ``str``."""
    if array.dtype.kind in "iuf":
        return array
    if array.dtype == bool:
        return array.astype(np.uint8)
    cells = [x.decode(errors="replace") if isinstance(x, bytes) else "" if x is None else str(x) for x in array]
    return np.array([cell.strip() for cell in cells], object)


def shortlist(values: Iterable[object], most: int = 12) -> str:
    names = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in values]
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
