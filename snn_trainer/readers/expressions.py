"""The two small languages of ``convert``: sums of times, and conditions on a column. Nothing is executed."""

import operator
import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from ..errors import InputError
from ..trials.clocks import per_second, widened
from . import numerals
from .table import ColumnTable, fold, shortlist, split_unit

_DURATION = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(s|ms|us|µs|ns)?", re.IGNORECASE)
_CONDITION = re.compile(r"\s*(.+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_YES_NO = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}


def names_in(expression: str) -> list[str]:
    """What may be column names in a sum or a condition."""
    condition = _CONDITION.fullmatch(expression)
    terms = [term.strip() if "(:" in term else term.partition(":")[0].strip() for term in re.split("[+-]", expression)]
    return [condition[1]] if condition else [expression, *terms]


class Times:
    """Sums such as ``start_time+cue_start_time`` or ``onset-200ms``, worked out in seconds for a table's rows."""

    def __init__(self, table: ColumnTable, named: Mapping[str, str], time_unit: str | None, rows: np.ndarray) -> None:
        self.table = table
        self.named = named
        self.time_unit = time_unit
        self.rows = rows

    def of(self, name: str, within: tuple[str, ...] = ()) -> np.ndarray:
        """The value of the sum called ``name``; ``within`` are the sums that are waiting for it."""
        text = self.named[name].strip()
        pieces = re.split("([+-])", text if text.startswith(("+", "-")) else f"+{text}")[1:]
        total = np.zeros(self.table.rows)
        while pieces:
            # A name or an exponent may itself hold a sign, so the longest run of pieces that means something wins.
            runs = {end: "".join(pieces[1:end]).strip() for end in range(len(pieces), 1, -2)}
            end = next((end for end, run in runs.items() if self._is_one_term(run)), 2)
            if not runs[end]:
                raise InputError(f"{name} is {text!r}, which is not a sum of columns and durations like onset+500ms.")
            with np.errstate(invalid="ignore"):
                total = total + (-1 if pieces[0] == "-" else 1) * self._term(runs[end], (*within, name))
            pieces = pieces[end:]
        return total

    def _is_one_term(self, text: str) -> bool:
        return bool(_DURATION.fullmatch(text)) or text.casefold() in map(str.casefold, self.table.columns)

    def _term(self, text: str, within: tuple[str, ...]) -> np.ndarray | float:
        duration = _DURATION.fullmatch(text)
        if duration and (duration[2] or text not in self.table.columns):
            if duration[2] is None and float(duration[1]) != 0:
                raise InputError(f"The duration {text} in {within[-1]} needs a unit, as in {text}ms or {text}s.")
            return float(duration[1]) / per_second(duration[2])
        # "onset" always means the option; other options' names give way to a column.
        if text in self.named and text not in within and (text == "onset" or not self.table.has(text)):
            return self.of(text, within)
        if text in within and not self.table.has(text) and len(within) > 1:
            raise InputError(f"{' and '.join(within)} are defined by each other. Base one of them on a column.")
        name, colon, unit = (text, "", "") if text in self.table.columns else text.partition(":")
        name = self.table.find(name.strip())
        if name in self.table.in_seconds:
            if colon and per_second(unit) != 1:
                raise InputError(f"The column {name!r} holds timedeltas, which have their own unit. Leave out :{unit}.")
            return self.table.numbers(name)
        if not colon:
            advice = f"Give --time-unit {{}}, or write {text}:{{}} if only this column is."
            check_stated_unit(f"The column {name!r}", split_unit(name)[1], self.time_unit, advice)
        return widened(self.table.numbers(name, self.rows)) / per_second(unit if colon else self.time_unit)


def check_stated_unit(what: str, stated: str | None, unit: str | None, advice: str) -> None:
    """Refuse to read times in another unit than their header states."""
    if stated is None:
        return
    if not ("hz" in str(unit).lower() if stated == "samples" else per_second(stated) == per_second(unit)):
        example = "30kHz (your sampling rate)" if stated == "samples" else stated
        raise InputError(
            f"{what} looks to be in {stated} but would be read in {unit or 'seconds'}. {advice.replace('{}', example)}"
        )


def satisfies(table: ColumnTable, condition: str) -> np.ndarray:
    """Which rows meet ``column=value``, ``column!=a|b``, ``column<number`` and the like. Empty cells meet none."""
    match = _CONDITION.fullmatch(condition)
    if match is None or not match[3]:
        raise InputError(f"{condition!r} is not a condition. Examples: response=correct, 'rt<0.8', 'side!=none|both'.")
    name, sign, text = table.find(match[1]), match[2], match[3]
    if sign in _ORDERINGS:
        limit = numerals.number(text)
        if limit is None or np.isnan(limit):
            raise InputError(f"{condition!r} must compare with a plain number, in the column's own unit.")
        return _ORDERINGS[sign](widened(table.numbers(name)), limit)
    options = _options(text)
    values = table.values(name, () if sign == "!=" else options)
    equal = np.zeros(table.rows, bool)
    is_text = values.dtype.kind == "U"
    present = values != "" if is_text else ~np.isnan(values)
    for option in options:
        found = _equal_text(values, option) if is_text else _equal_number(widened(values), option)
        if found is None or (is_text and sign != "!=" and "|" not in text and not found.any()):
            held = shortlist(np.unique(values[present]).tolist())
            raise InputError(f"{condition!r}: {name} is never {option!r}. It holds: {held}.")
        equal |= found
    return present & (~equal if sign == "!=" else equal)


def named_values(table: ColumnTable, condition: str) -> tuple[str, list[str]]:
    """The column of a valid condition and, if that is ``column=a|b``, the values that it asks for."""
    match = _CONDITION.fullmatch(condition)
    assert match is not None
    return table.find(match[1]), _options(match[3]) if match[2] in ("=", "==") else []


def _options(text: str) -> list[str]:
    return [option.strip().strip("\"'") for option in text.split("|")]


def failing(table: ColumnTable, condition: str, rows: np.ndarray) -> str:
    """The reason for dropping the bool ``rows``. It shows their words, among which a slip of typing stands out."""
    values = table.values(names_in(condition)[0])[rows]
    if values.dtype.kind != "U":
        empty = np.count_nonzero(np.isnan(values))
        return f"that fail {condition}" + (f" (empty in {empty})" if empty else "")
    words = (f"{word or 'empty'}: {count}" for word, count in Counter(values.tolist()).most_common())
    return f"that fail {condition} ({shortlist(words, 6)})"


def _as_number(text: str) -> float | None:
    return _YES_NO.get(text.casefold(), numerals.number(text))


def _equal_number(values: np.ndarray, option: str) -> np.ndarray | None:
    number = _as_number(option)
    return None if number is None else values == number


def _equal_text(values: np.ndarray, option: str) -> np.ndarray:
    # Where the column spells it so, 01 is not 1.
    number = None if option.isdigit() and option in values else _as_number(option)
    same = [x for x in set(values.tolist()) if fold(x) == fold(option) or _as_number(x) == number is not None]
    return np.isin(values, same)
