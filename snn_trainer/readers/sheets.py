"""Finding the table in a CSV, TSV, text, xlsx or Parquet file."""

import csv
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError, require
from ..trials.limits import check_size
from ..trials.storage import reading
from .numerals import is_missing, is_number
from .table import ColumnTable, ShapeError, key, split_unit

if TYPE_CHECKING:
    import pandas as pd

MAX_TEXT_BYTES = 512 * 2**20
_SAMPLE_LINES = 200
_ALIGNED, _SPACES, _NONE = r"[ \t]{2,}|\t", r"[ \t]+", "\x1f"
_DELIMITERS = ("\t", ";", "|", ",", _ALIGNED, _SPACES, _NONE)
_STARTS_AS_NUMBER = re.compile(r"\s*[+-]?\.?\d")
_RULE = re.compile(r"[-=:+ ]{3,}|```\w*")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


@dataclass
class Sheet:
    """The rows of a file that are not blank, as cells of text."""

    source: str
    cells: np.ndarray
    lines: np.ndarray  # Each row's line in the file.
    comment: np.ndarray  # Whether each row is one.
    keys: set[str]  # Names that the header is likely to have.
    decimal: str | None = None
    delimiter: str | None = None
    quoted: bool = False  # Whether rows start with a quote.

    @property
    def semicolons(self) -> bool:
        return self.delimiter in (";", _NONE)

    def table(self) -> ColumnTable:
        """The rows below the header, which is the row with most of the wanted names, wherever that is."""
        cells = self.cells
        body = ~self.comment
        gaps_shift = self.delimiter in (_ALIGNED, _SPACES)
        header = _header_row(cells[:_SAMPLE_LINES], self.comment[:_SAMPLE_LINES], self.keys, gaps_shift)
        if header is None:
            names = [str(number + 1) if used else "" for number, used in enumerate((cells[body] != "").any(0))]
        else:
            names = [" ".join(name.lstrip("#% ").split()) for name in cells[header]]
            body &= (np.arange(len(cells)) > header) & (cells != cells[header]).any(1)
            # The next row may give the columns' units.
            below = cells[header + 1] if header + 1 < len(cells) else ()
            units = [split_unit(f"time {cell.strip('()[]')}")[1] for cell in below]
            if len(below) and (any(units) or {*below} <= {"", "-"}) and not re.search(r"\d", "".join(below)):
                names = [x if unit in (None, "s") else f"{x} ({unit})" for x, unit in zip(names, units, strict=True)]
                body[header + 1] = False
        cells, lines = cells[body], self.lines[body]
        width = max((number + 1 for number, name in enumerate(names) if name), default=0)
        table = ColumnTable(
            self.source, {}, len(cells), lines, self.decimal, self.semicolons, headed=header is not None
        )
        if table.headed and self._has_row_names(cells, width):
            table.notes.append(f"the header of {self.source} is one name short, so each row starts with its own name")
            names = ["", *names]
            width += 1
        if (overflow := (cells[:, width:] != "").any(1)).any():
            raise ShapeError(
                f"{table.where(overflow.argmax())} has more cells than the header's {width}. A decimal comma or "
                "a delimiter inside a cell needs quotes; a column of row names needs a header cell too."
            )
        if gaps_shift and (short := (cells[:, :width] == "").any(1)).any():
            raise ShapeError(
                f"{table.where(short.argmax())} has fewer than {width} cells, and spaces do not show which is missing. "
                "Write NaN there, or use tabs."
            )
        table.unusable = {name: "is in the header twice" for name, n in Counter(names).items() if name and n > 1}
        table.columns = {name: cells[:, at] for at, name in enumerate(names) if name and name not in table.unusable}
        if width and not names[0] and (cells[:, 0] != "").all():
            table.row_names = cells[:, 0]
        table.read_durations()
        return table

    def _has_row_names(self, cells: np.ndarray, width: int) -> bool:
        """Whether each row starts with a name that the header has no cell for, as R's ``write.table`` writes them."""
        extra = cells[:, width:] != ""
        if not extra.any() or extra[:, 1:].any() or len(set(cells[:, 0])) < len(cells):
            return False
        if self.quoted:
            return extra[:, 0].mean() > 0.5
        counted = all(name.isdecimal() and int(name) <= 10 * len(cells) for name in cells[:, 0])
        split_number = self.delimiter == "," and not any("." in cell for cell in cells[:_SAMPLE_LINES].flat)
        return bool(extra[:, 0].all()) and counted and not split_number


def read_table(path: Path, wanted: Collection[str], decimal: str | None) -> ColumnTable:
    if is_parquet(path):
        return ColumnTable.of(str(path), read_parquet(path))
    return read_sheet(path, wanted, decimal).table()


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".pqt", ".parquet")


def read_parquet(path: Path) -> "pd.DataFrame":
    pandas, arrow = require("pandas", "parquet"), require("pyarrow", "parquet")
    with reading(path):
        try:
            return pandas.read_parquet(path, engine="pyarrow")
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"this is not a whole Parquet file ({error}).") from None


def read_sheet(path: Path, wanted: Collection[str], decimal: str | None, *, one_column: bool = False) -> Sheet:
    """A file's cells. The ``wanted`` names of columns help to tell its delimiter, or which sheet is meant."""
    keys = {key(name) for name in wanted} - {""}
    delimiter = None
    quoted = False
    with reading(path):
        if path.is_dir():
            raise InputError("this is a folder, not a table.")
        _check_bytes(path.stat().st_size)
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            cells = _worksheet(path, keys)
        else:
            text = _text(path)
            sample = [line[:20_000] for line in islice(filter(str.strip, io.StringIO(text)), _SAMPLE_LINES)] or [""]
            quoted = bool(re.match(r'"[^"]*"[^"]', sample[-1]))
            try:
                delimiter = _delimiter(sample, keys, one_column, quoted)
                cells = _cells(_rows(text, delimiter))
            except csv.Error as error:
                raise InputError(f"the rows do not form a table: {error}.") from None
    cells = np.frompyfunc(str.strip, 1, 1)(cells)
    rows = np.flatnonzero((cells != "").any(1))
    cells = cells[rows]
    # A label such as #3 in the first column is data, as the numbers beside it show.
    comment = np.array([first.startswith(("#", "%")) for first in cells[:, 0]], bool)
    if delimiter not in (_ALIGNED, _SPACES):
        for row in np.flatnonzero(comment):
            comment[row] = cells[row, 0][1:2] in " #" or not any(map(is_number, cells[row, 1:]))
    comment |= np.array([bool(_RULE.fullmatch(first)) for first in cells[:, 0]], bool)
    return Sheet(str(path), cells, rows + 1, comment, keys, decimal, delimiter, quoted)


def _check_bytes(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(
            f"the table is past the limit of {MAX_TEXT_BYTES // 2**20} MiB. "
            "Use NWB, a Kilosort folder or one .npy file a unit."
        )


def _text(path: Path) -> str:
    try:
        with require("fsspec", "tables").filesystem("file").open(path.absolute(), compression="infer") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, IndexError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"this cannot be read or unpacked ({error}).") from None
    _check_bytes(len(content))
    found = require("chardet", "tables").detect(content, include_encodings=_ENCODINGS, max_bytes=MAX_TEXT_BYTES)
    if found["encoding"] is None or "\0" in (text := content.decode(found["encoding"], "replace")):
        raise InputError(
            "this is a binary or damaged file, not a table. Spikes come as NWB, .mat, CSV, TSV, text, xlsx, .npy, "
            "or a Kilosort or ALF folder."
        )
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a"))


def _delimiter(sample: list[str], keys: set[str], one_column: bool, quoted: bool) -> str:
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0]):
        return declared[1]
    text = "\n".join(line.rstrip("\n") for line in sample)[:120_000]

    def merit(delimiter: str) -> tuple[int, ...]:
        return _merit([[cell.strip() for cell in row] for row in _rows(text, delimiter)] or [[]], keys, quoted)

    best = max(_DELIMITERS, key=merit)
    figures = [line for line in sample if _STARTS_AS_NUMBER.match(line)]
    decimal_commas = one_column and best == "," and figures and all(map(is_number, figures))
    return _NONE if decimal_commas else best


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    if len(delimiter) > 1:  # Runs of spaces become tabs.
        text = re.sub(r"(?m)^[ \t]+|[ \t]+$", "", text)
        text = re.sub(r"(?m)^([#%])[ \t]+", r"\1", text)
        text = re.sub(rf'("[^"\n]*")|{delimiter}', lambda match: match[1] or "\t", text)
        delimiter = "\t"
    return csv.reader(io.StringIO(_strays_escaped(text, delimiter)), delimiter=delimiter, skipinitialspace=True)


def _strays_escaped(text: str, delimiter: str) -> str:
    """The text with a blank control character before each quote that starts a cell but does not quote it.

    A ditto mark, or a quote that was never closed, would otherwise swallow all rows up to the next one.
    """
    opening = re.compile(rf'(?m)(?:^|(?<={re.escape(delimiter)})) *("(?:[^"]|"")*+("?))')
    cuts = [0]
    at = 0 if '"' in text else len(text)
    while match := opening.search(text, at):
        start, at = match.span(1)
        if not match[2] or (("\n" in match[1] or at == start + 3) and _swallows(text, start, at, delimiter)):
            cuts.append(start)
            at = start + 1
    return "\x1e".join(text[start:stop] for start, stop in pairwise([*cuts, len(text)]))


def _swallows(text: str, start: int, stop: int, delimiter: str) -> bool:
    """Whether the quotes around ``text[start:stop]`` would hide rows of the table, or a cell of it."""
    first = text.rfind("\n", 0, start) + 1
    last = text.find("\n", stop)
    own, *below = (line.split(delimiter) for line in text[first : last if last > 0 else None].split("\n"))
    if not below:  # Two ditto marks side by side, if only then the row is as wide as the one above.
        above = text[text.rfind("\n", 0, max(first - 1, 0)) + 1 : first]
        return text[start + 1] == delimiter and above.count(delimiter) == len(own) - 1
    # A row reaches the quote's column, and has numbers where the quote's own row has them.
    column = text.count(delimiter, first, start)
    rows = [row for row in below[:20] if len(row) >= max(column + 1 if row is below[-1] else column, 2)]
    pairs = (pair for row in rows for pair in zip(own, row, strict=False))
    return any(is_number(cell.strip('"')) and is_number(under.strip('"')) for cell, under in pairs)


def _cells(rows: Iterator[list[str]]) -> np.ndarray:
    flat: list[str] = []
    widths = []
    for row in rows:
        flat += row
        widths.append(len(row))
    shape = (len(widths), max(widths, default=0) + 1)
    check_size("The table's cells", shape, object)
    cells = np.full(shape, "", object)
    cells[np.arange(shape[1]) < np.array(widths, int)[:, None]] = np.array(flat, object)
    return cells


def _merit(rows: list[list[str]], keys: set[str], quoted: bool) -> tuple[int, ...]:
    """How well a delimiter splits the sample.

    In this order: by a header as wide as its rows, by numbers below it, by wanted names, by even rows, and by
    long rows of numbers. Sniffers that know no names and no numbers are misled by titles and decimal commas.
    """
    named = max(rows, key=lambda row: _hits(row, keys))
    hits = _hits(named, keys)
    body = [row for row in rows if row and not row[0].startswith(("#", "%"))] or rows
    width, agreeing = Counter(map(len, body)).most_common(1)[0]
    even = width > 1 and agreeing > len(body) / 2
    headed = even and any(len(row) == width and _hits(row, keys) > 1 for row in rows)
    below = rows[rows.index(named) + 1 :] if hits else body[len(body) // 2 :]
    figures = np.array([sum(map(is_number, row[:10])) for row in below] or [0])
    wide_enough = hits == 0 or len(named) >= (width - 1 if quoted else width)
    return headed, bool(figures.any()), hits, wide_enough, even, bool(figures.max() > 3)


def _hits(row: Collection[str], keys: set[str]) -> int:
    names = [cell for cell in row if not is_number(cell)]
    return len({key(name) for cell in names for name in (cell, split_unit(cell)[0])} & keys)


def _worksheet(path: Path, keys: set[str]) -> np.ndarray:
    pandas = require("pandas", "tables")
    require("openpyxl", "tables")
    try:
        with zipfile.ZipFile(path) as archive:
            _check_bytes(sum(member.file_size for member in archive.infolist()))
        book = pandas.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except InputError:
        raise
    except Exception as error:  # openpyxl lets its XML parser's and zipfile's own errors through.
        raise InputError(
            f"this is not a whole .xlsx file; it may be truncated or of another format ({error})."
        ) from None
    sheets = {name: frame.map(_cell_text).to_numpy(object) for name, frame in book.items() if frame.size}
    hits = {name: max(_hits(row, keys) for row in cells[:_SAMPLE_LINES]) for name, cells in sheets.items()}
    best = [name for name in sheets if hits[name] == max(hits.values())]
    if len(best) > 1:
        raise InputError(f"any of the sheets {best} could be the table. Save the right one in a file of its own.")
    return sheets[best[0]] if best else np.empty((0, 1), object)


def _cell_text(value: object) -> str:
    # An exponent shows that the point is a decimal point, however the sheet's text cells write numbers.
    text = str(value)
    return f"{text}e0" if isinstance(value, float) and re.fullmatch(r"-?\d+\.\d{3}", text) else text


def _header_row(cells: np.ndarray, comment: np.ndarray, keys: set[str], gaps_shift: bool) -> int | None:
    filled = (cells != "").sum(1)
    numeric = np.array([any(map(is_number, row)) for row in cells], bool)
    data = numeric & ~comment
    usual = Counter(filled[data]).most_common(1)[0][0] if data.any() else 0
    # A commented row may be the header, as np.savetxt writes it, unless its width shows it to be prose.
    possible = ~comment | (filled == usual if gaps_shift else filled >= usual)
    # Among rows with equally many wanted names, the widest is the header and the others are titles.
    merit = [(_hits(row, keys) * possible[i], filled[i]) for i, row in enumerate(cells)]
    if merit and max(merit)[0]:
        return merit.index(max(merit))
    first = int((data & (filled >= usual)).argmax()) if data.any() else min(len(cells), 1)
    above = [row for row in range(first) if not comment[row] and not all(map(is_missing, cells[row]))]
    if not above or filled[above[-1]] < usual - 1 or any(map(_STARTS_AS_NUMBER.match, cells[above[-1]])):
        return None
    return above[-1]
