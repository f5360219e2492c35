"""Noticing that compiled code is out of date.

Compiling freezes every plain Python value that a function reads, and JAX would go on using the old ones without a
word. A fingerprint compares equal for as long as compiling again would give the same program.
"""

import sys
import weakref
import zlib
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import brainpy.math as bm
import brainstate
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

LIBRARIES = ("jax", "brainpy", "brainstate", "braintools", "brainevent", "brainunit", "saiunit", "snn_trainer")
_NOT_THE_USERS = {*LIBRARIES, "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "optax", *sys.stdlib_module_names}
_SCALARS = frozenset((bool, int, float, complex, str, bytes, type(None)))
_DEPTH = 3


def of_trace(function: Callable[..., Any], *args: object) -> tuple[Hashable, tuple[int, ...]]:
    """Trace ``function`` afresh, and sum up its operations, its constants and which variables it touches.

    It sees whatever the function reads, from wherever, for about 0.1 ms an operation. ``args`` are trees of arrays.
    """
    jaxpr, states = brainstate.transform.make_jaxpr(lambda *values: function(*values))(*args)
    return of_jaxpr(jaxpr), tuple(map(id, states))


def of_jaxpr(closed: ClosedJaxpr | Jaxpr) -> Hashable:
    """The same, for a function that has been traced already."""
    jaxpr = closed.jaxpr if isinstance(closed, ClosedJaxpr) else closed
    numbers: dict[Any, int] = {}

    def name(atom: Var | Literal) -> Hashable:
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


def of_value(value: object, depth: int = _DEPTH) -> Any:
    """One such attribute."""
    if type(value) in _SCALARS:
        return repr(value)  # NaN equals itself, and 1 is not 1.0.
    if isinstance(value, brainstate.State):
        return _Identity(value)
    if isinstance(value, np.ndarray | np.generic):
        return _contents(value)
    if isinstance(value, bm.Array):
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
    return module.partition(".")[0] in _NOT_THE_USERS or module.startswith("namedtuple_")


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


def of_parameter(value: object) -> Hashable:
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
