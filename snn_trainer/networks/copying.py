"""Stand-ins for the attributes of a network that ``pickle`` and ``copy.deepcopy`` cannot take as they are."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any
from weakref import WeakValueDictionary

import brainpy.math as bm
import jax
import numpy as np


@dataclass
class _PortableVariable:
    """Is read back as a variable. The variable itself holds a traceback and weak references."""

    variable: bm.Variable

    def __reduce__(self) -> tuple:
        own = self.variable
        return _new_variable, (type(own), np.asarray(own.value), own.batch_axis)


@dataclass
class _PortableContainer:
    kind: Any
    items: Any


# A layer and its projection hold the same variable, and so must their copies.
_stand_ins: WeakValueDictionary[int, _PortableVariable] = WeakValueDictionary()


def portable(value: object) -> object:
    if isinstance(value, bm.Variable):
        return _stand_ins.setdefault(id(value), _PortableVariable(value))
    if isinstance(value, bm.VarDict):
        return _PortableContainer(bm.VarDict, {name: portable(item) for name, item in value.items()})
    if isinstance(value, bm.VarList):
        return _PortableContainer(bm.VarList, list(map(portable, value)))
    return _PortableContainer(_read_only, dict(value)) if isinstance(value, MappingProxyType) else value


def restored(value: object) -> object:
    """The inverse of ``portable``, for a value that has been read back."""
    return value.kind(value.items) if isinstance(value, _PortableContainer) else value


def _new_variable(kind: type[bm.Variable], values: np.ndarray, batch_axis: int | None) -> bm.Variable:
    return kind(jax.device_put(values), batch_axis=batch_axis)


def _read_only(items: dict) -> MappingProxyType:
    return MappingProxyType(items)
