"""Which of the user's functions a trace runs, and the values that they name."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax
from brainstate import State

from ..fingerprints import is_library

# Code that names one of these may read something that it does not name.
_INDIRECT = {"getattr", "vars", "globals", "eval", "open", "loadtxt", "__dict__"}
_OUTSIDE = sys.stdlib_module_names - {"builtins", "math", "types", "argparse", "collections", "itertools"}

Place = tuple[Any, Any, Any]
"""A dict or a list, a key or an index, and the value there."""


class Reads:
    def __init__(self) -> None:
        self.functions: dict[CodeType, dict[str, Any]] = {}  # Each with its globals.
        self._given: dict[int, tuple[str, Any]] = {}  # Their arguments and what they close over, each with its name.
        self._is_whole = True

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Note each of the user's functions that is called within this."""
        if sys.getprofile() is not None:  # A profiler has the hook, and cannot be given it back.
            self._is_whole = False
            yield
            return
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(None)

    def places(self) -> list[Place]:
        """The globals that the functions name, what they were given, and the items and named attributes of those."""
        names = {name for code in self.functions for name in (code.co_name, *code.co_names)}
        found: list[Place] = [({}, name, value) for name, value in self._given.values()]
        found += [
            (own, name, own[name]) for code, own in self.functions.items() for name in code.co_names if name in own
        ]
        seen = set()
        for _, _, value in found:
            if id(value) not in seen:
                seen.add(id(value))
                found += _inside(value, names)
        return found

    def is_whole(self, places: list[Place]) -> bool:
        """Whether these places are all that the functions can read, apart from the libraries' own settings."""
        is_direct = all(_INDIRECT.isdisjoint(code.co_names) for code in self.functions)
        return self._is_whole and is_direct and not any(_is_closed(value) for _, _, value in places)

    def _note(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call" or is_library(frame.f_globals.get("__name__", "")):
            return
        if frame.f_back is not None and frame.f_back.f_globals.get("__name__") == "jax._src.monitoring":
            return  # A listener to JAX's events is no part of what is traced.
        code = frame.f_code
        if not any(code in outer.co_consts for outer in self.functions):  # An inner function is made anew each time.
            given = frame.f_locals
            arguments = [name for name in code.co_varnames[: code.co_argcount] if not has_tracer(given.get(name))]
            self._given |= {
                id(given[name]): (name, given[name]) for name in (*arguments, *code.co_freevars) if name in given
            }
            self._is_whole &= set(code.co_freevars) <= {"__class__"}  # A closure's variables may be bound again unseen.
        self.functions[code] = frame.f_globals


def has_tracer(value: object) -> bool:
    leaves = jax.tree.leaves(list(value.values()) if isinstance(value, dict) else value)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def _module_of(value: object) -> str:
    return (
        value.__name__
        if isinstance(value, ModuleType)
        else getattr(value, "__module__", None) or type(value).__module__
    )


def _is_closed(value: object) -> bool:
    """Whether it may hold what we cannot look at, as ``os`` and an object with slots do."""
    module = _module_of(value)
    return module.partition(".")[0] in _OUTSIDE or not (is_library(module) or hasattr(value, "__dict__"))


def _inside(value: object, names: set[str]) -> Iterable[Place]:
    if isinstance(value, dict):
        return [place for key, item in value.items() for place in ((value, key, item), ((), key, key))]
    if isinstance(value, list | tuple | set | deque):
        return [(value, index, item) for index, item in enumerate(value)]
    is_code = isinstance(value, ModuleType | type | FunctionType)
    if not hasattr(value, "__dict__") or isinstance(value, State) or (is_code and is_library(_module_of(value))):
        return []
    classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
    spaces = [vars(value), *(vars(kind) for kind in classes if not is_library(kind.__module__))]
    return [(space, name, space[name]) for space in spaces for name in sorted(names & space.keys())]
