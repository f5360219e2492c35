"""The plain Python values that compiling freezes into a step.

JAX would go on using the old ones without a word. Comparing them before each step lets a change take effect.
"""

import dis
import inspect
import zlib
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import brainpy.math as bm
import brainstate
import jax
import numpy as np

from ..errors import InputError
from .tracing import KEPT, has_tracer

_SCALARS = (bool, int, float, str, type(None), complex, bytes, np.generic)
_DEPTH, _ITEMS, _BYTES = 3, 256, 2**16  # Past these, a value is known by its identity and size.


class _Same:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def summary(value: Any, depth: int = _DEPTH) -> Any:
    """Something that compares equal for as long as ``value`` would compile to the same step."""
    if isinstance(value, _SCALARS):
        return value if value == value else "nan"
    if isinstance(value, np.ndarray) and value.nbytes <= _BYTES and value.dtype != object:
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, bm.Array) and not isinstance(value, bm.Variable):
        return _Same(value.value)
    opaque = (brainstate.State, bm.BrainPyObject, brainstate.nn.Module, jax.Array, ModuleType, type, FunctionType)
    if depth == 0 or isinstance(value, opaque):
        return _Same(value)
    if isinstance(value, dict | list | tuple) and len(value) > _ITEMS:
        return _Same(value), len(value)
    if isinstance(value, dict):
        return {key: summary(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [summary(item, depth - 1) for item in value]
    if inspect.ismethod(value):
        return _Same(value.__func__)
    return _Same(value), summary(getattr(value, "__dict__", None), depth)


class Holder(NamedTuple):
    """A dict of attributes or globals; with ``names``, only those count."""

    label: str
    values: Mapping[str, Any]
    names: Iterable[str] | None = None
    is_users: bool = True  # BrainPy's own layers do keep placeholders, harmlessly.


def outside_values(kind: type, instance: Any = None) -> Iterator[Holder]:
    """What a user's class brings besides its instances' attributes: its own, and what its methods refer to."""
    functions = [value for value in getattr(instance, "__dict__", {}).values() if isinstance(value, FunctionType)]
    for owner in kind.__mro__:
        if _is_users(owner.__module__):
            yield Holder(owner.__name__, vars(owner), [name for name in vars(owner) if not name.startswith("__")])
            functions += [f for name, f in vars(owner).items() if isinstance(f, FunctionType) and name != "__init__"]
    seen = set()
    while functions:
        function = functions.pop()
        if function in seen or not _is_users(function.__module__ or ""):
            continue
        seen.add(function)
        names = [name for name in _globals_in(function.__code__) if name in function.__globals__]
        yield Holder("global", function.__globals__, names)
        yield Holder(function.__qualname__, _Closure(function))
        functions += [f for name in names if isinstance(f := function.__globals__[name], FunctionType)]


def _is_users(module: str) -> bool:
    return not module.startswith(("snn_trainer", "brain", "jax", "numpy", "builtins", "abc", "typing", "optax"))


def _globals_in(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class _Closure(Mapping[str, Any]):
    def __init__(self, function: FunctionType) -> None:
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:  # Not assigned yet.
            return None

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)


class Frozen:
    """Follows the values in some holders from one step to the next."""

    def __init__(self, holders: list[Holder], skip: Iterable[Any], skip_names: Iterable[str]) -> None:
        self._holders, self._skip, self._skip_names = holders, set(map(id, skip)), set(skip_names)
        self._written: set[tuple[int, str]] = set()  # By the step's own code, as a counter of calls is.
        self._seen = self._take()

    def changes(self) -> list[str]:
        """What has changed since the last call."""
        return [
            f"{self._holders[index].label}.{name}"
            for index, name in self._compare()
            if (index, name) not in self._written
        ]

    def after_tracing(self) -> None:
        """Note what the step's code wrote, and take back any placeholder that it left behind."""
        kept = []
        for index, name in self._compare():
            self._written.add((index, name))
            holder = self._holders[index]
            if holder.is_users and _holds_tracer(value := holder.values.get(name)):
                kept.append(f"{holder.label}.{name}")
                if isinstance(value, list):
                    value[:] = [item for item in value if not has_tracer(item)]
                elif isinstance(value, dict):
                    for key in [key for key, item in value.items() if has_tracer(item)]:
                        del value[key]
                elif isinstance(holder.values, dict):
                    holder.values[name] = None
        if kept:
            self._seen = self._take()
            raise InputError(f"{self._line_naming(kept[0].rpartition('.')[2])}{kept[0]}: {KEPT}")

    def _take(self) -> dict[tuple[int, str], Any]:
        return {
            (index, name): summary(value)
            for index, (_, values, names, _) in enumerate(self._holders)
            for name in (values if names is None else names)
            if name not in self._skip_names and id(value := values.get(name)) not in self._skip
        }

    def _compare(self) -> list[tuple[int, str]]:
        before, self._seen = self._seen, self._take()
        if before == self._seen:
            return []
        return sorted(
            key for key in before.keys() | self._seen.keys() if before.get(key, ...) != self._seen.get(key, ...)
        )

    def _line_naming(self, name: str) -> str:
        for _, values, names, _ in self._holders:
            for key in names or ():
                function = values.get(key)
                if isinstance(function, FunctionType) and name in {
                    *function.__code__.co_names,
                    *function.__code__.co_freevars,
                }:
                    try:
                        lines, first = inspect.getsourcelines(function)
                    except OSError:
                        continue
                    offset = next((i for i, line in enumerate(lines) if i and name in line), 0)
                    place = f"{function.__code__.co_filename}, line {first + offset}, in {function.__name__}"
                    return f"{place}:\n    {lines[offset].strip()}\n"
        return ""


def _holds_tracer(value: Any) -> bool:
    return not isinstance(value, brainstate.State | bm.VarList | bm.VarDict) and has_tracer(value)
