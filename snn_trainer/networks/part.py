"""What networks, populations, projections and layers share: an assignment to one takes effect, or raises."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import brainpy as bp
import brainpy.math as bm
import jax
import numpy as np

from ..errors import InputError, warn

Range = tuple[bm.Variable, tuple[float, float]]
"""A trained variable, and the bounds that it is kept within."""


class Part(bp.DynamicalSystem):
    """A BrainPy object of ours. Once it is built, every assignment goes through ``_edit``, or is refused."""

    _reserved: frozenset[str] | None = None
    _left_to_subclasses: frozenset[str] = frozenset()
    _edits = 0

    def __init__(self) -> None:
        super().__init__(mode=bm.training_mode)
        self._drawn: dict[int, np.ndarray] = {}
        self._dtype = np.dtype(np.float32)

    def __setattr__(self, name: str, value: Any) -> None:
        has_setter = name != "mode" and getattr(getattr(type(self), name, None), "fset", None) is not None
        if self._reserved is None or name.startswith("_") or has_setter:
            object.__setattr__(self, name, value)
        elif self._is_written_in_a_step(name, value):
            vars(self)[name].value = value
        elif self._edit(name, value):
            return
        elif name not in self._reserved:
            self._add(name, value)
        elif not (isinstance(value, int | float | str) and repr(value) == repr(getattr(self, name, None))):
            raise InputError(self._refusal(name))

    def __delattr__(self, name: str) -> None:
        if name in (self._reserved or ()):
            raise InputError(f"The {name} of a {type(self).__name__} cannot be deleted.")
        super().__delattr__(name)

    def constrain(self) -> None:
        """Bring the trained variables back within their constraints, after an update."""

    def ranges(self) -> list[Range]:
        """The trained variables that are bounded on both sides."""
        return []

    def adopt_dt(self, dt: float) -> None:
        """Run at the step, in ms, of the user's network that holds this."""

    def revision(self) -> Any:
        """Changes with every edit that compiled code would not see by itself."""
        return self._edits, bool(self._before_updates or self._after_updates)

    def overrides(self) -> frozenset[str]:
        """The methods and properties of ours that a subclass has rewritten. BrainPy's hooks count as ``update``."""
        hooked = self._before_updates or self._after_updates
        return _overridden(type(self)) | {"update"} if hooked else _overridden(type(self))  # type: ignore[arg-type]

    def _edit(self, name: str, value: Any) -> bool:
        """Carry out an assignment. False where ``name`` is nothing that can change."""
        return False

    def _set(self, **attributes: Any) -> None:
        """Set plain attributes, past the checks. The values of variables never come this way."""
        own = vars(self)
        if any(name not in own or not _same(own[name], value) for name, value in attributes.items()):
            self._edits += 1
        own.update(attributes)  # type: ignore[attr-defined]

    def _seal(self, *reserved: str) -> None:
        """Building is over. The constructor's arguments are reserved too, since they look as if they could be set."""
        ours = _our_class(type(self))
        self._reserved = frozenset([*vars(self), *dir(ours), *inspect.signature(ours).parameters, *reserved])
        if type(self) is not ours:
            self._reserved -= self._left_to_subclasses

    def _is_written_in_a_step(self, name: str, value: Any) -> bool:
        """``self.spike = x`` is how BrainPy sets a variable, in a subclass's update or in compiled code."""
        variable = vars(self).get(name)
        if not isinstance(variable, bm.Variable):
            return False
        is_traced = isinstance(getattr(value, "value", value), jax.core.Tracer)
        return is_traced or (variable.batch_axis is not None and not is_ours(type(self)))

    def _add(self, name: str, value: Any) -> None:
        """Keep an attribute of the user's own. On one of our classes, a plain value may be a mistyped setting."""
        is_tracked = isinstance(value, bm.Variable | bm.BrainPyObject)
        if is_ours(type(self)) and not is_tracked and name not in vars(self):
            warn(f"A {type(self).__name__} has no setting named {name!r}. The value is kept, but changes nothing.")
        super().__setattr__(name, value)

    def _refusal(self, name: str) -> str:
        return f"The {name} of a {type(self).__name__} cannot be changed once it is built. Build a new one."

    def _array(self, values: Any) -> jax.Array:
        return jax.device_put(np.array(values, self._dtype))

    def _variable(self, shape: tuple[int, ...], trained: bool) -> bm.Variable:
        """A variable whose values are yet to be drawn."""
        variable = (bm.TrainVar if trained else bm.Variable)(self._array(np.zeros(shape)))
        self._drawn[id(variable)] = np.zeros(shape)
        return variable

    def _is_as_drawn(self, variable: bm.Variable) -> bool:
        return id(variable) in self._drawn and np.array_equal(variable.value, self._drawn[id(variable)])

    def _redraw(self, variable: bm.Variable, values: Any) -> None:
        """Take newly drawn values, unless the user has set the variable."""
        if self._is_as_drawn(variable):
            self._drawn[id(variable)] = np.array(values, self._dtype)
            variable.value = self._array(values)

    def _give(self, variable: bm.Variable, values: Any) -> None:
        """Take values from the user."""
        self._drawn.pop(id(variable), None)
        variable.value = self._array(values)

    def _widen(self, dtype: np.dtype) -> None:
        if dtype != self._dtype:
            self._dtype = dtype
            for variable in self.vars().values():
                if variable.dtype != bool:
                    variable.restore_value(self._array(variable.value))


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise InputError("A network's layers, populations and projections cannot be replaced. Build a new network.")


class FixedList(bm.NodeList):
    """Nodes that BrainPy finds, and that stay as they are."""

    def __init__(self, nodes: Any = ()) -> None:
        list.__init__(self, nodes)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = reverse = sort = _refuse


class FixedDict(bm.NodeDict):
    """The same, by name."""

    def __init__(self, nodes: Any = ()) -> None:
        dict.__init__(self, nodes)

    __setitem__ = __delitem__ = __ior__ = update = pop = popitem = clear = setdefault = _refuse


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Say in a refusal which part of the network it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def batch_size_of(batch_size: Any) -> int:
    """BrainPy resets with a number, or with a mode that holds one."""
    return getattr(batch_size, "batch_size", batch_size)


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("snn_trainer.")


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, int | float | str) and first == second)


def _our_class(kind: type) -> type:
    return next(filter(is_ours, kind.__mro__))


@cache
def _overridden(kind: type) -> frozenset[str]:
    ours = _our_class(kind)
    names = [name for name in dir(ours) if not name.startswith("_") or name == "__call__"]
    return frozenset(
        name for name in names if inspect.getattr_static(kind, name) is not inspect.getattr_static(ours, name)
    )
