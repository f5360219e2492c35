"""Noticing that compiled code is out of date.

Compiling freezes every plain Python value that a function reads, and JAX would go on using the old ones without a
word. A fingerprint compares equal for as long as compiling again would give the same program.
"""

import argparse
import gc
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import brainpy.math as bm
import brainstate
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

MOST_ITEMS = 2000  # A longer container counts by its identity and length,
_MOST_BYTES = 2**18  # and in a function's surroundings a larger array by its identity.
_DEPTH = 3
_REACH = 12
_BRAINPY = {"brainpy", "brainstate", "brainevent", "brainunit", "saiunit", "braintools"}
_LIBRARIES = {"snn_trainer", "jax", "jaxlib", "numpy", "optax", *_BRAINPY, *sys.stdlib_module_names}
_SCALARS = frozenset((bool, int, float, complex, str, bytes, type(None)))
_WIDE = (np.float64, np.int64)
_WRAPPERS = (CellType, MethodType, partial, property, staticmethod, classmethod)


def of_trace(function: Callable[..., Any], *args: Any) -> Hashable:
    """Trace ``function`` afresh, and sum up its operations, its constants and which variables it touches.

    It sees whatever the function reads, from wherever, for about 0.1 ms an operation. ``args`` are trees of arrays.
    """
    jaxpr, states = brainstate.transform.make_jaxpr(lambda *values: function(*values))(*args)
    return of_jaxpr(jaxpr), tuple(map(id, states))


def of_jaxpr(closed: ClosedJaxpr | Jaxpr) -> Hashable:
    """The same, for a function that has been traced already."""
    jaxpr = closed.jaxpr if isinstance(closed, ClosedJaxpr) else closed
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return _contents(atom.val)
        return numbers.setdefault(atom, len(numbers)), atom.aval

    return (
        tuple(map(_contents, getattr(closed, "consts", ()))),
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(
            (step.primitive, of_parameter(tuple(step.params.values())), *map(name, [*step.invars, *step.outvars]))
            for step in jaxpr.eqns
        ),
        tuple(map(name, jaxpr.outvars)),
    )


def of_attributes(holder: object, depth: int = _DEPTH) -> Any:
    """The public attributes of an object that only a library's code reads, which is quicker than tracing that code.

    Numbers, arrays and containers count by their contents; variables, layers and functions by their identity.
    """
    return {name: of_value(value, depth) for name, value in vars(holder).items() if not name.startswith("_")}


def of_value(value: Any, depth: int = _DEPTH) -> Any:
    """One such attribute."""
    if type(value) in _SCALARS:
        return repr(value)  # NaN equals itself, and 1 is not 1.0.
    if isinstance(value, brainstate.State):
        return _Identity(value)
    if isinstance(value, np.ndarray | np.generic):
        return _contents(value)
    if _is_boxed_array(value):
        return _Identity(value.value)
    if isinstance(value, MethodType):
        return _Identity(value.__func__)  # The method itself is a new object each time.
    if depth and isinstance(value, dict):
        return {key: of_value(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [of_value(item, depth - 1) for item in value]
    is_opaque = isinstance(value, jax.Array | type) or hasattr(value, "nodes")
    if depth and not is_opaque and hasattr(value, "__dict__"):
        return _Identity(value), of_attributes(value, depth - 1)
    return _Identity(value)


def is_library(module: str) -> bool:
    """Whether a module's name is one of ours, of Python's, or of the libraries that we run on."""
    return module.partition(".")[0] in _LIBRARIES


def is_users(value: Any) -> bool:
    """Whether a function, a class or an object's class comes from anywhere else."""
    owner = value if isinstance(value, FunctionType | type) else type(value)
    return not is_library(owner.__module__ or "")


def users_code(roots: Iterable[Any]) -> list[Any]:
    """The user's functions, and the objects of the user's classes, that these objects are or hold."""

    def held(value: Any) -> Iterable[Any]:
        if isinstance(value, FunctionType):
            return value.__closure__ or ()
        is_opaque = isinstance(value, ModuleType | type | brainstate.State)
        return () if is_opaque else [*_items(value), *getattr(value, "__dict__", {}).values()]

    return list({id(value): value for value in _walk(roots, held) if is_users(value)}.values())


def reachable(code: list[Any]) -> Iterator[Any]:
    """All that this code could read by name: attributes, classes, closures, globals, and the user's other modules."""
    packages = {getattr(value, "__module__", "").partition(".")[0] for value in code}

    def is_open(module: str) -> bool:
        return not is_library(module) and (module.partition(".")[0] in packages or not _is_installed(module))

    def named(value: Any) -> Iterable[Any]:
        if isinstance(value, FunctionType):
            own = [value.__defaults__, value.__globals__] if is_open(value.__module__ or "") else []
            return [*(value.__closure__ or ()), *own]
        if isinstance(value, ModuleType):
            return [vars(value)] if is_open(value.__name__) else ()
        if isinstance(value, type):
            return [*vars(value).values(), *value.__bases__] if is_open(value.__module__) else ()
        if isinstance(value, SimpleNamespace | argparse.Namespace) or is_open(type(value).__module__):
            return [type(value), vars(value), *_items(value)] if hasattr(value, "__dict__") else gc.get_referents(value)
        return _items(value)

    return _walk(code, named)


def of_surroundings(code: list[Any]) -> list[Any]:
    """Equal while nothing ``reachable`` changes. It says when tracing again is worth the time, and is far quicker."""
    return [_mark(value) for value in reachable(code)]


def has_stale_copy(code: list[Any]) -> bool:
    """Whether a 64-bit array in reach has changed in place since a living trace made its 32-bit copy.

    JAX hands that copy to every later trace, so tracing again would not show the change.
    """
    wide = [x for x in reachable(code) if type(x) is np.ndarray and x.nbytes <= _MOST_BYTES and x.dtype in _WIDE]

    def constants(arrays: list[np.ndarray]) -> Hashable:
        return of_jaxpr(jax.make_jaxpr(lambda: [jnp.asarray(x) for x in arrays])())

    wide = list({id(x): x for x in wide}.values())
    return bool(wide) and constants(wide) != constants([x.copy() for x in wide])


def _walk(roots: Iterable[Any], children: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    level = list(roots)
    seen: dict[int, Any] = {}
    for _ in range(_REACH):
        yield from level
        fresh = {id(value): value for value in level if type(value) not in _SCALARS and id(value) not in seen}
        seen |= fresh
        level = [child for value in fresh.values() for child in children(value)]


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple | set | deque):
        if len(value) > MOST_ITEMS or value is vars(sys.modules["builtins"]):
            return ()
        return value.values() if isinstance(value, dict) else value
    return gc.get_referents(value) if isinstance(value, _WRAPPERS) else ()


@cache
def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module != "__main__" and (file is None or "-packages" in file)


def _mark(value: Any) -> Any:
    if type(value) in _SCALARS:
        return type(value), value if value == value else None
    if isinstance(value, dict | list | tuple | set | deque):
        return len(value)
    if isinstance(value, np.ndarray | np.generic) and value.nbytes <= _MOST_BYTES and value.dtype != object:
        return _contents(value)
    if isinstance(value, MethodType):
        return None
    return _Identity(value.value if _is_boxed_array(value) else value)


def _is_boxed_array(value: Any) -> bool:
    return isinstance(value, bm.Array) and not isinstance(value, brainstate.State)


class _Identity:
    """Equal only for the very same object. An id would not do, since a later object may get a dead one's."""

    __slots__ = ("token",)

    def __init__(self, value: object) -> None:
        try:
            self.token: object = weakref.ref(value)  # Python hands out the same reference for as long as we hold it.
        except TypeError:
            self.token = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.token is other.token


def of_parameter(value: Any) -> Hashable:
    """A setting of an operation."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        return of_jaxpr(value)
    if isinstance(value, tuple | list):
        return tuple(map(of_parameter, value))
    if isinstance(value, np.ndarray | jax.Array):
        return _contents(value)
    if value is None or isinstance(value, int | float | str | np.dtype):
        return repr(value)
    # Callbacks and derivative rules are new objects in every trace.
    return type(value)  # type: ignore[return-value]


def _contents(array: Any) -> Hashable:
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    data = array.tobytes()
    return array.dtype, array.shape, data if len(data) <= 16 else zlib.crc32(data)
