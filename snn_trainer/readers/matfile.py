"""The variables of a MATLAB file, of any version, under the names that MATLAB gives them."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, TypeGuard

import numpy as np
import scipy.io
import scipy.sparse

from ..errors import InputError
from ..trials.hdf5 import whole
from ..trials.limits import check_size
from ..trials.storage import reading
from .nwb import opened
from .table import ColumnTable, as_cells, matches, shortlist

if TYPE_CHECKING:
    import h5py


_STEP = re.compile(r"[./]?\s*(\w+)\s*|[({]([^(){}]*)[)}]\s*")
_BOUND = re.compile(r"\d+|end(?:-\d+)?")
ABSENT = np.zeros((0, 0))  # The field of a cell's item that is no struct, or has no such field.
_EAGER_VALUES = 2**20
_NUMBERS = re.compile("double|single|logical|u?int(8|16|32|64)")


@dataclass(frozen=True)
class _Deferred:
    """A large or sparse array, which is read only if it is asked for; or one of a class that cannot be read."""

    kind: str
    shape: tuple[int, ...] = ()
    read: Callable[[], np.ndarray] | None = None


# A struct is a dict, text an array of str, and a cell or struct array an array of objects.
Value = dict[str, Any] | np.ndarray | _Deferred


class MatFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = _load(path)
        self.leaves = dict(_leaves(self.root, ""))

    def refuse(self, problem: str) -> NoReturn:
        held = shortlist((f"{name} ({describe(value)})" for name, value in self.leaves.items()), 60)
        raise InputError(f"{self.path}: {problem} It holds: {held or 'nothing'}.")

    def full_names(self, name: str) -> list[str]:
        """The variables that ``name`` may mean: the one that it spells, else those that end in it."""
        name = name.strip().replace("/", ".")
        ends = [full for full in self.leaves if full.casefold().endswith(f".{name.casefold()}")]
        return matches(name, self.leaves) or ends

    def has(self, name: str) -> bool:
        head = re.split("[({]", name)[0]
        outer = self.leaves.get(head.rpartition(".")[0])  # The columns of a MATLAB table cannot be listed.
        if isinstance(outer, _Deferred) and outer.read is None:
            return True
        return bool(self.full_names(head)) or (head != name and any(x.startswith(f"{head}.") for x in self.leaves))

    def get(self, name: str) -> np.ndarray:
        """The array that MATLAB would call ``name``, such as ``data.spikes``, ``trial(3).pos`` or ``pos(1:2,:)``."""
        head = re.split("[({]", name)[0]
        found = self.full_names(head)
        if len(found) > 1:
            self.refuse(f"{head!r} could be any of {shortlist(found)}. Spell one in full.")
        text = found[0] + name[len(head) :] if found else name
        value: Value | None = None if _STEP.sub("", text) else self.root
        each = False  # Whether the value is a field of every struct in an array, to each of which an index applies.
        for field, index in _STEP.findall(text):
            if value is None:
                break
            if isinstance(value, _Deferred) and value.read is None:
                self.refuse(
                    f"{name} is in a {value.kind}, which only MATLAB reads. Save numbers, char arrays or cells."
                )
            if field:
                each = not isinstance(value, dict)
                value = _field(value, field)
            elif each and isinstance(value, np.ndarray):
                value = _mapped(value, lambda x, index=index: self._indexed(x, index, name))
            else:
                value = self._indexed(value, index, name)
        if value is None:
            self.refuse(f"it has no variable {name!r}.")
        return self._array(value, name)

    def _array(self, value: Value, name: str) -> np.ndarray:
        if isinstance(value, dict):
            self.refuse(f"{name} is a struct. Name one of its fields.")
        if isinstance(value, _Deferred):
            if value.read is None:
                self.refuse(f"{name} is a {value.kind}, which only MATLAB reads. Save numbers, char arrays or cells.")
            return value.read()
        return _mapped(value, lambda x: self._array(x, name)) if value.dtype == object else value

    def _indexed(self, value: Value, index: str, name: str) -> Value:
        if isinstance(value, dict) and index.strip() == "1":
            return value
        array = value if isinstance(value, np.ndarray) else self._array(value, name)
        parts = re.split(r",(?![^\[]*\])", index)
        array = array.ravel("F") if len(parts) == 1 else array
        chosen = [_positions(part, size) for part, size in zip(parts, array.shape, strict=False)]
        if len(parts) != array.ndim or not all(chosen):
            self.refuse(f"{name} does not index a {describe(value)}. As in MATLAB, count from 1: (1:2,:), (:,[1 3]).")
        picked = array[np.ix_(*chosen)]
        return picked.item() if picked.dtype == object and picked.size == 1 else picked

    def columns(self, rows: int) -> dict[str, np.ndarray]:
        """By their full names, the variables that hold ``rows`` single numbers or words."""
        arrays = {name: x for name, x in self.leaves.items() if isinstance(x, np.ndarray) and x.size == rows}
        return {name: column for name, x in arrays.items() if (column := as_column(x)) is not None}

    def table(self, things: str, rows: int, wanted: Sequence[str] = (), *, only_wanted: bool = False) -> ColumnTable:
        """The variables with one value for each of ``rows`` things, by the ``wanted`` name or else their last one."""
        found = {} if only_wanted else self.columns(rows)
        columns = {}
        for name in filter(self.has, wanted):
            column = as_column(self.get(name))
            if column is None or len(column) not in (1, rows):
                self.refuse(f"{name} is a {describe(self.get(name))}, not one value for each of {rows:,} {things}.")
            columns[name] = np.resize(column, rows)
            found.pop(next(iter(self.full_names(name)), ""), None)
        last = Counter([*columns, *(name.rpartition(".")[2] for name in found)])
        for name, column in found.items():
            short = name.rpartition(".")[2]
            columns[short if last[short] == 1 else name] = column
        return ColumnTable(f"the {things} of {self.path}", columns, rows, decimal=".")


def describe(value: Value) -> str:
    if isinstance(value, dict):
        return "struct"
    size = "x".join(map(str, value.shape))
    if isinstance(value, _Deferred):
        return f"{size} {value.kind}".strip()
    if value.dtype != object:
        return "text" if value.dtype.kind == "U" else f"{size} array"
    kinds = dict.fromkeys(describe(x) for x in value.ravel("F")[:50])
    return f"{size} cell of {' or '.join(list(kinds)[:2])}{' etc.' if len(kinds) > 2 else ''}"


def is_vector(array: np.ndarray) -> bool:
    return array.size in (0, *array.shape) or array.ndim == 0


def as_column(array: np.ndarray) -> np.ndarray | None:
    """A vector, or a cell of single numbers or words, as a table's column. None for anything else."""
    if array.dtype != object:
        return as_cells(array.ravel()) if is_vector(array) else None
    items = array.ravel("F")
    if not all(isinstance(x, np.ndarray) and x.size <= 1 and x.dtype != object for x in items):
        return None
    return np.array([str(x.ravel()[0]).strip() if x.size else "" for x in items], object)


def _positions(text: str, size: int) -> list[int]:
    """From 0, the positions that ":", "2", "1:end-1", "1:2:9" or "[1 3]" choose. Empty if they make no sense."""
    positions: list[int] = []
    text = re.sub(r"\s*([:-])\s*", r"\1", text.strip(" []"))
    for piece in re.split(r"[\s,]+", "1:end" if text == ":" else text):
        if not all(map(_BOUND.fullmatch, piece.split(":"))):
            return []
        bounds = [size + int(x[3:] or 0) if x.startswith("end") else int(x) for x in piece.split(":")]
        if len(bounds) > 3 or not all(1 <= bound <= size for bound in bounds):
            return []
        positions += range(bounds[0] - 1, bounds[-1], bounds[1] if len(bounds) == 3 else 1)
    return positions


def _mapped(array: np.ndarray, function: Callable[..., object]) -> np.ndarray:
    return np.fromiter(map(function, array.flat), object, array.size).reshape(array.shape)


def _fields(value: Value) -> list[str]:
    if isinstance(value, dict):
        return list(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(dict.fromkeys(name for item in value.flat for name in _fields(item)))
    return []


def _field(value: Value, name: str) -> Value | None:
    """A struct's field; of an array of structs, the cell of that field of each."""
    if isinstance(value, dict):
        return value.get(name)
    if not isinstance(value, np.ndarray) or name not in _fields(value):
        return None
    return _mapped(value, lambda item: ABSENT if (found := _field(item, name)) is None else found)


def _leaves(value: Value, name: str) -> Iterator[tuple[str, Value]]:
    fields = _fields(value)
    if name and not fields:
        yield name, value
    for field in fields:
        if (inner := _field(value, field)) is not None:
            yield from _leaves(inner, f"{name}.{field}" if name else field)


def _load(path: Path) -> dict[str, Any]:
    with reading(path), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            if file.read(4) != b"\x89HDF" and scipy.io.matlab.matfile_version(file)[0] < 2:
                variables = scipy.io.loadmat(file)
                variables |= _objects(file) if _is_object(variables.get("None")) else {}
                variables = {name: x for name, x in variables.items() if name != "None" or not _is_object(x)}
                return {name: _from_v5(value) for name, value in variables.items() if not name.startswith("__")}
        except Exception as error:  # SciPy lets through whatever its parsers meet: zlib's errors, IndexError and more.
            raise InputError(
                f"this is not a whole MATLAB file; it may be truncated or of another format ({error}). "
                "From Octave, save with -v7."
            ) from None
    with opened(path) as file:
        return {name: _from_v73(file[name], path) for name in file if not name.startswith("#")}


def _is_object(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, scipy.io.matlab.MatlabOpaque)


def _objects(file: BinaryIO) -> dict[str, object]:
    """The tables, strings and other objects by their names. SciPy calls each of them None, and keeps the last."""
    found = [scipy.io.loadmat(part)[name] for name, part in scipy.io.matlab.varmats_from_mat(file) if name == "None"]
    return {as_cells(value["s0"])[0]: value for value in found if _is_object(value)}


def _sparse(matrix: "scipy.sparse.csc_array") -> _Deferred:
    def read() -> np.ndarray:
        small = (matrix.data % 1 == 0).all() and ((matrix.data >= 0) & (matrix.data < 256)).all()
        dtype = np.uint8 if small else matrix.dtype
        check_size("A sparse array, written out,", matrix.shape, dtype, "Save wider bins, or cells of spike times.")
        return matrix.astype(dtype).toarray()

    if matrix.dtype.kind not in "biuf":
        return _Deferred("complex sparse array", matrix.shape)
    return _Deferred("sparse array", matrix.shape, read)


def _unwrapped(cell: np.ndarray) -> Value:
    return cell.item() if cell.size == 1 else cell


def _from_v5(value: object) -> Value:
    if scipy.sparse.issparse(value):
        return _sparse(value)
    if _is_object(value):
        field = next((name for name in ("s2", "_Class") if name in (value.dtype.names or ())), None)
        return _Deferred(f"MATLAB {'object' if field is None else as_cells(value[field].ravel())[0]}")
    if type(value) is not np.ndarray or value.dtype.kind == "c":
        return _Deferred("MATLAB object or complex array")
    if value.dtype.names:
        return _unwrapped(_mapped(value, lambda item: {name: _from_v5(item[name]) for name in value.dtype.names}))
    return _unwrapped(_mapped(value, _from_v5)) if value.dtype == object else value


def _from_v73(node: "h5py.Group | h5py.Dataset", path: Path) -> Value:
    """HDF5 holds MATLAB's arrays with their axes reversed, and cells as references to other arrays."""
    kind = np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()
    if "MATLAB_sparse" in node.attrs:
        parts = [whole(node[name]) if name in node else np.zeros(0, int) for name in ("data", "ir", "jc")]
        if parts[0].dtype.names:
            return _Deferred("complex sparse array")
        return _sparse(scipy.sparse.csc_array(tuple(parts), (int(node.attrs["MATLAB_sparse"]), len(parts[2]) - 1)))
    if node.attrs.get("MATLAB_empty"):
        return np.zeros((0, 0))
    if kind not in ("", "struct", "cell", "char") and not _NUMBERS.fullmatch(kind):
        return _Deferred(f"MATLAB {kind}")
    if not hasattr(node, "dtype"):
        fields: dict[str, Any] = {name: _from_v73(node[name], path) for name in node}
        # Each field of an array of structs is an array of references that has no class of its own.
        arrayed = [
            getattr(x, "dtype", None) == np.dtype(object) and not x.attrs.get("MATLAB_class") for x in node.values()
        ]
        first = next(iter(node.values()), None)
        if first is None or not all(arrayed) or first.size == 1:
            return fields
        places = np.arange(first.size).reshape(first.shape[::-1])
        return _mapped(places, lambda at: {name: values.flat[at] for name, values in fields.items()})
    if "ref" in (node.dtype.metadata or {}):
        return _unwrapped(_mapped(whole(node).T, lambda reference: _from_v73(node.file[reference], path)))
    if node.dtype.kind not in "biuf":
        return _Deferred("MATLAB object or complex array")
    if kind == "char":
        rows = np.atleast_2d(whole(node).T).astype("<u2")
        return np.array([row.tobytes().decode("utf-16-le", "replace") for row in rows])
    if node.size <= _EAGER_VALUES:
        return np.atleast_2d(whole(node).T)
    place = node.name

    def read() -> np.ndarray:
        with opened(path) as file:
            return whole(file[place]).T

    return _Deferred("array", node.shape[::-1], read)
