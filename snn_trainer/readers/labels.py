"""From a table's column to targets."""

from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..trials.clocks import widened
from ..trials.targets import class_names
from . import numerals
from .table import Table, fold, shortlist


def has_label(table: Table, column: str) -> np.ndarray:
    values = table.values(column)
    return values != "" if values.dtype.kind == "U" else np.isfinite(values)


def targets_of(
    table: Table, column: str, rows: np.ndarray, classes: Sequence[str] | None, regression: bool
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """The targets of the bool ``rows``, and their classes' names. Text and whole numbers are classes."""
    values, names = table.values(column)[rows], class_names(classes)
    if regression or (values.dtype.kind == "U" and all(map(numerals.is_number, values))):
        values = table.numbers(column, rows)[rows]
    if values.dtype.kind != "U":
        values = widened(values)
        if regression or (names is None and (values % 1 != 0).any()):
            return values.astype(np.float32), None
    distinct, inverse = np.unique(values, return_inverse=True)
    found = [x if isinstance(x, str) else f"{x + 0.0:.15g}" for x in distinct.tolist()]
    if names is None:
        folded = [fold(name) for name in found]
        twins = [name for name in found if folded.count(fold(name)) > 1]
        if twins:
            raise InputError(
                f"{table.source}: the labels {twins} are spelled almost alike. List the classes with --classes: "
                "spellings that you leave out join the one that you give."
            )
        return inverse, tuple(found)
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
