"""Named columns, whatever file they came from."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import InputError
from ..trials.checks import as_array
from . import numerals

_UNITS = {
    "s": "s sec secs seconds",
    "ms": "ms msec millis milliseconds",
    "us": "us µs μs usec microseconds",
    "ns": "ns nanoseconds",
    "samples": "sample samples ticks",
}
_UNIT_OF = {spelling: unit for unit, spellings in _UNITS.items() for spelling in spellings.split()}


def key(name: str) -> str:
    """A name without its letter case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", fold(name))


def fold(text: str) -> str:
    """Text without the differences that typing it twice brings: letter case, letter width, a final full stop."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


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
class Table:
    """Columns of numbers, or of text cells that are read as numbers when asked."""

    source: str
    columns: dict[str, np.ndarray]
    rows: int
    lines: np.ndarray | None = None  # Each row's line in a file.
    decimal: str | None = None  # The decimal mark, if the user named it.
    semicolons: bool = False
    headed: bool = True  # If not, the columns are named "1", "2", ...
    unusable: dict[str, str] = field(default_factory=dict)  # Columns that cannot be read, and why.

    @staticmethod
    def of(source: str, columns: Any) -> "Table":
        """From a DataFrame or a mapping of columns."""
        if not isinstance(columns, Mapping) and not hasattr(columns, "columns"):
            raise InputError(
                f"{source} must be a path, a DataFrame or a dict of columns, not {type(columns).__name__}."
            )
        arrays = {str(name): as_array(f"{source}[{name!r}]", columns[name]) for name in columns}
        shapes = {array.shape for array in arrays.values()}
        if len(shapes) != 1 or len(next(iter(shapes))) != 1:
            raise InputError(f"{source} needs one-dimensional columns of one length, not of shapes {sorted(shapes)}.")
        return Table(source, {name: as_cells(array) for name, array in arrays.items()}, shapes.pop()[0])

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
        if not self.columns:
            return "Give a table of trials with --trials."
        if not self.headed:
            return f"It has no header, so its columns are named {', '.join(self.columns)}."
        return f"Its columns are: {shortlist(self.columns, 60)}."

    def numbers(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """A column as numbers, NaN where it is empty. Other text is refused, in all rows or the bool ``rows``."""
        name = self.find(name)
        values, unread = self._parsed(name)
        unread = unread if rows is None else unread & rows
        if unread.any():
            row = int(unread.argmax())
            raise InputError(f"{self.where(row)}: {self.columns[name][row]!r} in column {name!r} is not a number.")
        return values

    def values(self, name: str) -> np.ndarray:
        """A column as numbers if it holds nothing else, otherwise as text with "" where it is empty."""
        name = self.find(name)
        values, unread = self._parsed(name)
        if not unread.any():
            return values
        distinct, inverse = np.unique(self.columns[name].astype(str), return_inverse=True)
        tidy = [" ".join(text.split()) for text in distinct]
        return np.array(["" if numerals.is_missing(text) else text for text in tidy])[inverse]

    def where(self, row: int) -> str:
        return f"{self.source}, " + (f"row {row}" if self.lines is None else f"line {self.lines[row]}")

    def _parsed(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        cells = self.columns[name]
        if cells.dtype != object:
            return cells, np.zeros(len(cells), bool)
        return numerals.parse(cells, self._decimal_mark(name))

    def _decimal_mark(self, name: str) -> str:
        if self.decimal is not None:
            return self.decimal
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


def as_cells(array: np.ndarray) -> np.ndarray:
    """Numbers as they are; anything else as an object array of ``str``."""
    if array.dtype.kind in "iuf":
        return array
    if array.dtype == bool:
        return array.astype(np.uint8)
    cells = [x.decode(errors="replace") if isinstance(x, bytes) else "" if x is None else str(x) for x in array]
    return np.array([cell.strip() for cell in cells], object)


def shortlist(values: Iterable[Any], most: int = 12) -> str:
    names = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in values]
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
