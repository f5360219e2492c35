"""Still images and rows of features: from IDX files such as MNIST's, from NumPy arrays, or from a table."""

import gzip
import math
import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..trials import Trials
from ..trials.limits import check_size
from ..trials.storage import PathLike, reading
from .choice import DropTally
from .labels import label_notes, labelled, targets_of
from .request import Request
from .sheets import read_table
from .signals import columns_like, has_numbers, read_array
from .sources import SpikeSource, as_path
from .table import ColumnTable, matches, shortlist

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_LABEL = "label"
_WITH_UNIT = r"[-+$€£]?\d[\d.,]* ?\D{0,6}"


def read_idx(path: PathLike) -> np.ndarray:
    """The array in an IDX file, the format of MNIST and Fashion-MNIST. A name that ends in .gz is unpacked.

    Example:
        >>> _ = Path("labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 3, 7, 2, 1]))
        >>> read_idx("labels-idx1-ubyte").tolist()
        [7, 2, 1]
    """
    with reading(path) as file:
        try:
            with (gzip.open if file.suffix.lower() == ".gz" else open)(file, "rb") as stream:
                head = stream.read(4)
                if len(head) < 4 or any(head[:2]) or head[2] not in _IDX_TYPES:
                    raise InputError("this is not an IDX file. If it is packed by gzip, its name must end in .gz.")
                dtype = np.dtype(_IDX_TYPES[head[2]])
                shape = tuple(int.from_bytes(stream.read(4)) for _ in range(head[3]))
                check_size("Its array", shape, dtype)
                size = math.prod(shape) * dtype.itemsize
                contents = stream.read(size + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"this file cannot be read; it may be truncated ({error}).") from None
        if len(contents) != size:
            raise InputError(f"it is truncated or damaged: its values do not fill the shape {shape} exactly.")
    return np.frombuffer(contents, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def convert_stills(source: SpikeSource, request: Request) -> tuple[Trials, list[str]]:
    """A trial for each image or row, held for ``request.static`` steps."""
    options = ("static", "image_shape", "trials", "label", "classes", "regression", "keep", "inputs", "decimal")
    request.allow("--static", *options)
    if request.pool > 1 or isinstance(source, list | tuple):
        raise InputError("--static reads one file, and pools nothing. Join several with Trials.concat.")
    path = as_path(source)
    is_array = path is not None and _holds_array(path)
    if is_array:
        assert path is not None
        request.refuse("an array, all of which is the input", "inputs")
        inputs = _array(path)
        table = _labels_of(path, len(inputs), request)
    else:
        request.refuse("a table, which holds its own labels", "trials")
        table = _table(source, request)
    label = request.label or (_LABEL if is_array and list(table.columns) == [_LABEL] else None)

    tally = DropTally("rows", table.rows)
    tally.keep_where(table, request.keep)
    if label is None:
        request.refuse("trials without --label", "classes", "regression")
    else:
        tally.keep(*labelled(table, label, request.classes, tally.kept))
    tally.require_some()
    rows, report = tally.kept, [*table.notes, *tally.lines()]
    features: list[str] = []
    if is_array:
        inputs = inputs[rows]
    else:
        features = _feature_columns(table, request)
        inputs = np.column_stack([_finite(table, name, rows) for name in features])
        report.append(f"the inputs are the {len(features)} columns {shortlist(features)}")
    targets, classes = None, None
    if label is not None:
        targets, classes = targets_of(table, label, rows, request.classes, request.regression)
        report += label_notes(label, classes)
    others = {name: cells for name, cells in table.columns.items() if name not in features}
    trials = Trials.from_static(
        inputs, targets, steps=request.static or 0, dt=request.dt, classes=classes, image_shape=request.image_shape,
        info=replace(table, columns=others).info(rows) if list(others) != [label] else None,
        channel_info={"name": features} if features else None,
    )  # fmt: skip
    return trials, report


def _holds_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy" or re.search(r"[-.]idx\d?(-ubyte)?(\.gz)?$", path.name.lower()) is not None


def _array(path: Path) -> np.ndarray:
    return np.atleast_1d(read_array(path) if path.suffix.lower() == ".npy" else read_idx(path))


def _table(source: object, request: Request) -> ColumnTable:
    if (path := as_path(source)) is None:
        return ColumnTable.of("the table", source)  # type: ignore[arg-type]
    return read_table(path, request.named, request.decimal)


def _labels_of(images: Path, count: int, request: Request) -> ColumnTable:
    """The table of trials; or else the labels that lie beside images which are named as MNIST's are."""
    beside = images.with_name(re.sub(r"images([-.])idx3", r"labels\1idx1", images.name))
    source = beside if request.trials is None and beside != images and beside.exists() else request.trials
    if source is None:
        return ColumnTable(str(images), {}, count)
    if (path := as_path(source)) is not None and _holds_array(path):
        table = ColumnTable.of(str(path), {_LABEL: _array(path)})
    else:
        table = _table(source, request)
    if table.rows != count:
        raise InputError(f"{images} holds {count} inputs, but {table.source} has {table.rows} rows.")
    return table


def _feature_columns(table: ColumnTable, request: Request) -> list[str]:
    """Those that were named; or else all that hold numbers, but for an id and those that an option names."""
    if request.inputs is not None:
        names = columns_like(table, request.inputs)
        if request.label is not None and table.find(request.label) in names:
            raise InputError(f"--inputs includes {request.label}, so the network would be given its own target.")
        return names
    others = {"", *(found for name in (*request.named, "id") for found in matches(name, table.columns))}
    names = [name for name in table.columns if name not in others and has_numbers(table, name)]
    for name in (name for name in table.columns if name not in others and name not in names):
        if all(re.fullmatch(_WITH_UNIT, str(cell).strip()) for cell in table.columns[name]):
            raise InputError(
                f"{table.source}: {name} holds numbers with units, such as {str(table.columns[name][0])!r}. Move the "
                "unit to the header, or choose columns with --inputs."
            )
    if not names:
        raise InputError(f"{table.source} has no column of numbers to be the input. {table.listing()}")
    return names


def _finite(table: ColumnTable, name: str, rows: np.ndarray) -> np.ndarray:
    values = table.numbers(name, rows)
    if (gaps := rows & ~np.isfinite(values)).any():
        raise InputError(
            f"{table.where(int(gaps.argmax()))}: {name} is missing. Fill it in, or choose columns with --inputs."
        )
    return values[rows]
