"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

_MISSING = {"", "na", "n/a", "#n/a", "nan", "-nan", "null", "<na>", "nat", "<missing>", "<undefined>"}
_MISSING_NUMBER = {"none", "-", "--", "–", "—", ".", "?"}
# Among words, only what R, pandas, MATLAB and spreadsheets write for a gap is one: "null" and "na" may be labels.
MISSING_WORDS = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "<NA>", "NaT", "<missing>", "<undefined>"}
_CODE = re.compile(r"0\d+|\d{16,}")
_TRUTH = {"true": 1.0, "false": 0.0}
_GROUPING = "[ '’]"
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:(?:{re.escape(other)}|{_GROUPING})\d{{3}})+"
    point = re.escape(mark)
    plain = rf"(?:\d+(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?"
    return re.compile(rf"[+-]?(?:{plain}|{grouped}(?:{point}\d*)?)")


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def is_code(text: str) -> bool:
    """Whether digits would lose something as a number: leading zeros, or more of them than a float holds."""
    return bool(_CODE.fullmatch(_plain(text)))


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(_plain(text)) for pattern in _NUMBER.values())


def number(text: str, mark: str = ".") -> float | None:
    """The value of ``text``: NaN if it marks a gap, None if it is no number."""
    text = _plain(text)
    if _NUMBER[mark].fullmatch(text):
        return float(re.sub(rf"{_GROUPING}|[{'.' if mark == ',' else ','}]", "", text).replace(",", "."))
    if is_missing(text) or text.lower() in _MISSING_NUMBER:
        return np.nan
    return float(text) if text.lower().lstrip("+-") in ("inf", "infinity") else _TRUTH.get(text.lower())


def parse(cells: np.ndarray, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Cells of text as float64, and which of them are not numbers."""
    joined = "\n".join(cells)
    if ("," if mark == "." else ".") not in joined and "_" not in joined:
        try:
            plain = cells if mark == "." else np.array([cell.replace(",", ".") for cell in cells], object)
            return plain.astype(np.float64), np.zeros(len(cells), bool)
        except ValueError:
            pass
    known = {text: number(text, mark) for text in set(cells)}
    values = [known[text] for text in cells]
    unread = np.array([value is None for value in values], bool)
    return np.array([np.nan if value is None else value for value in values], np.float64), unread


def evidence(cells: Iterable[str]) -> tuple[dict[str, int], dict[str, int]]:
    """For each mark, a row that shows it to be the decimal mark; and a row like 1,234, which shows nothing."""
    proof: dict[str, int] = {}
    doubtful: dict[str, int] = {}
    for row, cell in enumerate(cells):
        marks = [mark for mark in ".," if mark in cell]
        if not marks or (len(marks) == 1 and marks[0] in proof):
            continue
        text = _plain(cell)
        if _DOUBTFUL.fullmatch(text):
            doubtful.setdefault(marks[0], row)
        else:
            for mark, pattern in _NUMBER.items():
                if pattern.fullmatch(text):
                    proof.setdefault(mark, row)
    return proof, doubtful


def _plain(text: str) -> str:
    """Without typographic minus signs, and the apostrophe or ="..." with which spreadsheets keep text."""
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-").removeprefix("'")
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text
