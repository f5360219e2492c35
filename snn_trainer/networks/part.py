"""What networks, populations, projections and layers share: an assignment to one takes effect, or raises."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, NoReturn

import brainpy as bp
import brainpy.math as bm
import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from numpy.typing import ArrayLike

from ..errors import InputError
from ..process import prepare_thread
from .copying import portable, restored


class Bounds(NamedTuple):
    """What a trained variable is clipped to after each update: numbers, or arrays that broadcast against it."""

    variable: bm.Variable
    low: Any
    high: Any
    is_sign: bool = False
    is_range: bool = False  # Whether it is a Parameter's, whose width sets the size of its steps.


class Part(bp.DynamicalSystem):
    """A BrainPy object of ours. Once it is built, every assignment goes through ``_edit``, or is refused."""

    _reserved: frozenset[str] | None = None
    _edits = 0
    _stream: int | None = None  # Of its random draws, once it has a place in a network.

    def __init__(self) -> None:
        prepare_thread()
        super().__init__(mode=bm.training_mode)
        self._drawn: dict[int, np.ndarray] = {}
        self._dtype = np.dtype(np.float32)

    def __setattr__(self, name: str, value: object) -> None:
        has_setter = name != "mode" and getattr(getattr(type(self), name, None), "fset", None) is not None
        if self._reserved is None or name.startswith("_") or has_setter:
            object.__setattr__(self, name, value)
        elif self._is_written_in_a_step(name, value):
            vars(self)[name].value = value
        elif self._edit(name, value):
            return
        elif name not in self._reserved and is_ours(type(self)):
            raise InputError(f"A {type(self).__name__} has no setting named {name!r}. To add one, write a subclass.")
        elif name not in self._reserved:
            super().__setattr__(name, value)
        elif not (isinstance(value, int | float | str) and repr(value) == repr(getattr(self, name, None))):
            raise InputError(self._refusal(name))

    def __delattr__(self, name: str) -> None:
        if name in (self._reserved or ()):
            raise InputError(f"The {name} of a {type(self).__name__} cannot be deleted.")
        super().__delattr__(name)

    def __reduce_ex__(self, protocol: object) -> tuple:
        """For ``pickle`` and ``copy.deepcopy``."""
        variables = {id(variable): variable for variable in self._own_variables()}
        drawn = [(portable(variables[key]), values) for key, values in self._drawn.items() if key in variables]
        attributes = {name: portable(value) for name, value in vars(self).items()}
        return object.__new__, (type(self),), attributes | {"_drawn": drawn}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        prepare_thread()
        self.__dict__.update({name: restored(value) for name, value in attributes.items()})
        self._drawn = {id(variable): values for variable, values in attributes["_drawn"]}
        self._name = self.unique_name()  # BrainPy refuses a network with two parts of one name.

    def __copy__(self) -> NoReturn:
        raise InputError(f"A shallow copy of a {type(self).__name__} would share its weights. Use copy.deepcopy.")

    def bounds(self) -> list[Bounds]:
        """Those of its own trained variables."""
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

    def _own_variables(self) -> list[bm.Variable]:
        groups = (value.values() if isinstance(value, bm.VarDict) else [value] for value in vars(self).values())
        return [value for group in groups for value in group if isinstance(value, bm.Variable)]

    def _edit(self, name: str, value: Any) -> bool:
        """Carry out an assignment. False where ``name`` is nothing that can change."""
        return False

    def _set(self, **attributes: object) -> None:
        """Set plain attributes, past the checks. The values of variables never come this way."""
        own = vars(self)
        if any(name not in own or not _same(own[name], value) for name, value in attributes.items()):
            self._edits += 1
        own.update(attributes)  # type: ignore[attr-defined]

    def _seal(self, *reserved: str) -> None:
        """Building is over. The constructor's arguments are reserved too, since they look as if they could be set."""
        ours = our_class(type(self))
        self._reserved = frozenset([*vars(self), *dir(ours), *inspect.signature(ours).parameters, *reserved])

    def _is_written_in_a_step(self, name: str, value: object) -> bool:
        """``self.spike = x`` is how BrainPy sets a variable, in a subclass's update or in compiled code."""
        variable = vars(self).get(name)
        if not isinstance(variable, bm.Variable):
            return False
        is_traced = isinstance(getattr(value, "value", value), jax.core.Tracer)
        return is_traced or (variable.batch_axis is not None and not is_ours(type(self)))

    def _sample(self, sampler: Callable[..., jax.Array], shape: tuple[int, ...], offset: int = 0) -> jax.Array:
        """Draws for ``update``. They bear the name of their stream, so that a Trainer can give them the circuit's."""
        values = sampler(bm.random.split_key(), shape, self._dtype)
        return values if self._stream is None else checkpoint_name(values, f"stream {self._stream + offset}")

    def _refusal(self, name: str) -> str:
        return f"The {name} of a {type(self).__name__} cannot be changed once it is built. Build a new one."

    def _array(self, values: ArrayLike) -> jax.Array:
        return jax.device_put(np.array(values, self._dtype))

    def _variable(self, shape: tuple[int, ...], trained: bool) -> bm.Variable:
        """A variable whose values are yet to be drawn."""
        variable = (bm.TrainVar if trained else bm.Variable)(self._array(np.zeros(shape)))
        self._drawn[id(variable)] = np.zeros(shape)
        return variable

    def _is_as_drawn(self, variable: bm.Variable) -> bool:
        return id(variable) in self._drawn and np.array_equal(variable.value, self._drawn[id(variable)])

    def _redraw(self, variable: bm.Variable, values: ArrayLike) -> None:
        """Take newly drawn values, unless the user has set the variable."""
        if self._is_as_drawn(variable):
            self._drawn[id(variable)] = np.array(values, self._dtype)
            variable.value = self._array(values)

    def _give(self, variable: bm.Variable, values: ArrayLike) -> None:
        """Take values from the user."""
        self._drawn.pop(id(variable), None)
        variable.value = self._array(values)

    def _widen(self, dtype: np.dtype) -> None:
        if dtype != self._dtype:
            self._dtype = dtype
            for variable in self.vars().values():
                if variable.dtype != bool:
                    variable.restore_value(self._array(variable.value))


def _refuse(*_: object, **__: object) -> NoReturn:
    raise InputError("A network's layers, populations and projections cannot be replaced. Build a new network.")


class FixedList(bm.NodeList):
    """Nodes that BrainPy finds, and that stay as they are."""

    def __init__(self, nodes: Iterable = ()) -> None:
        list.__init__(self, nodes)

    def __reduce__(self) -> tuple:
        return FixedList, (list(self),)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = reverse = sort = _refuse


class FixedDict(bm.NodeDict):
    """The same, by name."""

    def __init__(self, nodes: Iterable = ()) -> None:
        dict.__init__(self, nodes)

    def __reduce__(self) -> tuple:
        return FixedDict, (dict(self),)

    __setitem__ = __delitem__ = __ior__ = update = pop = popitem = clear = setdefault = _refuse


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Say in a refusal which part of the network it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def batch_size_of(batch_size: int | bm.Mode) -> int:
    """BrainPy resets with a number, or with a mode that holds one."""
    return getattr(batch_size, "batch_size", batch_size)


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("snn_trainer.")


def _same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, int | float | str) and first == second)


def our_class(kind: type) -> type:
    return next(filter(is_ours, kind.__mro__))


@cache
def _overridden(kind: type) -> frozenset[str]:
    ours = our_class(kind)
    names = [name for name in dir(ours) if not name.startswith("_") or name == "__call__"]
    return frozenset(
        name for name in names if inspect.getattr_static(kind, name) is not inspect.getattr_static(ours, name)
    )
