"""From a table's column to targets."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..trials.clocks import widened
from ..trials.targets import class_names
from . import numerals
from .table import ColumnTable, fold, shortlist, twins


def labelled(
    table: ColumnTable, column: str, classes: Sequence[str] | None, rows: np.ndarray
) -> tuple[np.ndarray, str]:
    """Which rows have a label, and the reason for dropping the others among the bool ``rows``."""
    values = table.values(column, class_names(classes) or ())
    present = values != "" if values.dtype.kind == "U" else np.isfinite(values)
    cells = table.columns[table.find(column)][rows & ~present]
    words = Counter(cell for cell in cells if isinstance(cell, str) and cell.lower() not in ("", "nan"))
    spelled = shortlist(f"{word}: {count}" for word, count in words.items())
    return present, f"that have no {column}" + (f" ({spelled}; if that is a label, list --classes)" if words else "")


def label_notes(column: str, classes: Sequence[str] | None) -> list[str]:
    """A word on each class whose name might have been meant as a gap."""
    doubtful = filter(numerals.is_missing, classes or ())
    return [f"{name!r} is taken as a class; if it marks a gap, give --keep '{column}!={name}'" for name in doubtful]


def targets_of(
    table: ColumnTable, column: str, rows: np.ndarray, classes: Sequence[str] | None, regression: bool
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """The targets of the bool ``rows``, and their classes' names. Text and whole numbers are classes."""
    names = class_names(classes)
    values = table.values(column, names or ())[rows]
    figures = values.dtype.kind == "U" and all(map(numerals.is_number, set(values)))
    if regression or (figures and not any(map(numerals.is_code, set(values)))):
        values = table.numbers(column, rows)[rows]
    if values.dtype.kind != "U":
        values = widened(values)
        if regression or (names is None and (values % 1 != 0).any()):
            return values.astype(np.float32), None
    distinct, inverse = np.unique(values, return_inverse=True)
    found = [x if isinstance(x, str) else f"{x + 0.0:.15g}" for x in distinct.tolist()]
    if names is None:
        if alike := twins(found):
            raise InputError(
                f"{table.source}: the labels {alike} are spelled almost alike. List the classes with --classes: "
                "spellings that you leave out join the one that you give."
            )
        names = tuple(
            sorted(found, key=lambda name: numerals.number(name) or 0)
            if figures and values.dtype.kind == "U"
            else found
        )
    numbers = [_class_number(label, names) for label in found]
    if None in numbers:
        raise InputError(
            f"{table.source}: the label {found[numbers.index(None)]!r} is not among the classes {shortlist(names)}. "
            "Add it, or leave its trials out with --keep."
        )
    return np.array(numbers)[inverse], names


def _class_number(label: str, names: tuple[str, ...]) -> int | None:
    if label in names:
        return names.index(label)
    value = numerals.number(label)
    same = [i for i, x in enumerate(names) if fold(x) == fold(label) or numerals.number(x) == value is not None]
    return same[0] if len(same) == 1 else None
