"""Finding the table in a CSV, TSV, text or xlsx file."""

import codecs
import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, require
from ..trials.storage import reading
from .numerals import is_missing, is_number
from .table import Table, key, split_unit

MAX_TEXT_BYTES = 512 * 2**20
_SAMPLE_LINES = 200
_ALIGNED, _SPACES, _NONE = r"[ \t]{2,}|\t", r"[ \t]+", "\x1f"
_DELIMITERS = ("\t", ";", "|", ",", _ALIGNED, _SPACES, _NONE)
_STARTS_AS_NUMBER = re.compile(r"\s*[+-]?\.?\d")
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_table(path: Path, wanted: Collection[str], decimal: str | None, *, one_column: bool = False) -> Table:
    """The table in a file. Its header is the row that has most of the ``wanted`` names, wherever that is."""
    keys = {key(name) for name in wanted} - {""}
    with reading(path):
        if path.is_dir():
            raise InputError("this is a folder, not a table.")
        _check_bytes(path.stat().st_size)
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            cells, delimiter = _sheet(path, keys), None
        else:
            cells, delimiter = _delimited(_text(path), keys, one_column)
        table = _table(cells, keys, str(path), gaps_shift=delimiter in (_ALIGNED, _SPACES))
    table.decimal, table.semicolons = decimal, delimiter in (";", _NONE)
    return table


def _check_bytes(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(
            f"a table of {size / 2**20:,.0f} MiB is past the limit of {MAX_TEXT_BYTES // 2**20} MiB. "
            "Use NWB, a Kilosort folder or one .npy file a unit."
        )


def _text(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)
    for name, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if encoding is None and high_bytes.count(0) > 0.9 * len(high_bytes) and head.count(0) < 0.6 * len(head):
            encoding = name
    if encoding is None and (re.search(rb"[\x00-\x08]", head) or head.startswith(b"\x80")):
        raise InputError(
            "this is a binary file, not a table. Spikes come as NWB, CSV, TSV, text, xlsx, .npy or a Kilosort folder."
        )
    content = path.read_bytes()
    try:
        text = content.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding is not None:
            raise InputError(f"this {encoding} text is truncated or damaged.") from None
        text = content.decode("cp1252", "replace")
    if "\0" in text:
        raise InputError("the text holds NUL bytes; the file is damaged.")
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a"))


def _delimited(text: str, keys: set[str], one_column: bool) -> tuple[np.ndarray, str]:
    pandas = require("pandas", "tables")
    if not text.strip():
        return np.empty((0, 1), object), _NONE
    sample = list(islice((line for line in io.StringIO(text) if line.strip()), _SAMPLE_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0])
    try:
        split = {d: _split(sample, d) for d in ([declared[1]] if declared else _DELIMITERS)}
        delimiter = max(split, key=lambda d: _merit(split[d], keys))
        figures = [line for line in sample if _STARTS_AS_NUMBER.match(line)]
        if one_column and delimiter == "," and figures and all(map(is_number, figures)):
            delimiter = _NONE  # Decimal commas.
        cells = pandas.read_csv(
            io.StringIO(_tabbed(text, delimiter)), sep="\t" if len(delimiter) > 1 else delimiter, header=None,
            names=range(max(map(len, _split(sample, delimiter))) + 1), dtype=object, na_filter=False,
            skip_blank_lines=False, skipinitialspace=delimiter != " ", index_col=False,
        )  # fmt: skip
    except (pandas.errors.ParserError, csv.Error) as error:
        raise InputError(f"the rows do not form a table: {str(error).rpartition('error: ')[2].strip()}.") from None
    return cells.to_numpy(), delimiter


def _tabbed(text: str, delimiter: str) -> str:
    """Text whose columns are set off by runs of spaces, with tabs instead."""
    if len(delimiter) == 1:
        return text
    text = re.sub(r"(?m)^[ \t]+|[ \t]+$", "", text)
    text = re.sub(r"(?m)^([#%])[ \t]+", r"\1", text)
    return re.sub(rf'("[^"\n]*")|{delimiter}', lambda match: match[1] or "\t", text)


def _split(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    text = io.StringIO(_tabbed("".join(lines), delimiter))
    rows = csv.reader(text, delimiter="\t" if len(delimiter) > 1 else delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _merit(rows: list[list[str]], keys: set[str]) -> tuple[bool, int, bool, bool]:
    """How well a delimiter splits the sample: by a header as wide as its rows, by wanted names, then by even rows."""
    named = max(rows, key=lambda row: _hits(row, keys))
    body = [row for row in rows if row and not row[0].startswith(("#", "%"))] or rows
    width, agreeing = Counter(map(len, body)).most_common(1)[0]
    hits, even = _hits(named, keys), width > 1 and agreeing > len(body) / 2
    headed = even and any(len(row) == width and _hits(row, keys) > 1 for row in rows)
    return headed, hits, hits == 0 or len(named) >= width, even


def _hits(row: Sequence[str], keys: set[str]) -> int:
    names = [cell for cell in row if not is_number(cell)]
    return len({key(name) for cell in names for name in (cell, split_unit(cell)[0])} & keys)


def _sheet(path: Path, keys: set[str]) -> np.ndarray:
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


def _cell_text(value: Any) -> str:
    # An exponent shows that the point is a decimal point, however the sheet's text cells write numbers.
    text = str(value)
    return f"{text}e0" if isinstance(value, float) and re.fullmatch(r"-?\d+\.\d{3}", text) else text


def _table(cells: np.ndarray, keys: set[str], source: str, gaps_shift: bool) -> Table:
    cells = np.frompyfunc(str.strip, 1, 1)(cells)
    lines = np.flatnonzero((cells != "").any(1))
    cells = cells[lines]
    # A label such as #3 in the first column is data, as the numbers beside it show.
    comment = np.array([first.startswith(("#", "%")) for first in cells[:, 0]], bool)
    for row in np.flatnonzero(comment):
        comment[row] = gaps_shift or cells[row, 0][1:2] in " #" or not any(map(is_number, cells[row, 1:]))
    header = _header_row(cells[:_SAMPLE_LINES], comment[:_SAMPLE_LINES], keys, gaps_shift)
    body = ~comment
    if header is None:
        names = [str(number + 1) if used else "" for number, used in enumerate((cells[body] != "").any(0))]
    else:
        names = [" ".join(name.lstrip("#% ").split()) for name in cells[header]]
        body &= (np.arange(len(cells)) > header) & (cells != cells[header]).any(1)
    body[body] = [not re.fullmatch(r"[-=:+ ]{3,}", first) for first in cells[body, 0]]  # Rules under a header.
    cells, lines = cells[body], lines[body] + 1
    width = max((number + 1 for number, name in enumerate(names) if name), default=0)
    overflow = (cells[:, width:] != "").any(1)
    if overflow.any():
        raise InputError(
            f"line {lines[overflow.argmax()]} has more cells than the header's {width}. A decimal comma or "
            "a delimiter inside a cell needs quotes; a column of row names needs a header cell too."
        )
    if gaps_shift and (short := (cells[:, :width] == "").any(1)).any():
        raise InputError(
            f"line {lines[short.argmax()]} has fewer than {width} cells, and spaces do not show which is missing. "
            "Write NaN there, or use tabs."
        )
    repeated = {name: "is in the header twice" for name, count in Counter(names).items() if name and count > 1}
    columns = {name: cells[:, number] for number, name in enumerate(names) if name and name not in repeated}
    return Table(source, columns, len(cells), lines, headed=header is not None, unusable=repeated)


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
