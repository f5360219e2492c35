"""Small arrays laid end to end, so that a compiled function takes and gives a few long ones in their place."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import process
from ..circuit.dataflow import is_key

_SMALL = 2**14  # For larger arrays, gathering would cost each update more than it saves in compiling.
_WORTH_COMPILING = 300  # Times that a pack is taken apart on a CPU, as by ``train`` in a loop.


def is_small(array: Any) -> bool:
    return 0 < array.size < _SMALL and not is_key(array)


class Packs:
    """A list of values as a shorter one, in which the small arrays of each dtype lie end to end."""

    def __init__(self, values: Sequence[Any], is_wanted: bool = True) -> None:
        by_dtype = defaultdict(list)
        for place, value in enumerate(values):
            if is_wanted and isinstance(value, jax.Array) and is_small(value) and not value.weak_type:
                by_dtype[value.dtype].append(place)
        self._packs = [places for places in by_dtype.values() if len(places) > 1]
        self._shapes = {place: values[place].shape for places in self._packs for place in places}
        self._loose = [place for place in range(len(values)) if place not in self._shapes]

    def pack(self, values: Sequence[Any]) -> list[Any]:
        packs = []
        for places in self._packs:
            xp = _library_for(values[places[0]])
            pack = xp.concatenate([xp.asarray(values[place]).ravel() for place in places])
            packs.append(jax.device_put(pack) if xp is np else pack)
        return [*packs, *(values[place] for place in self._loose)]

    def unpack(self, packed: Sequence[Any], is_compiled: bool = False) -> list[Any]:
        values = dict(zip(self._loose, packed[len(self._packs) :], strict=True))
        for places, pack in zip(self._packs, packed, strict=False):
            shapes = tuple(self._shapes[place] for place in places)
            if isinstance(pack, jax.core.Tracer):
                pieces = _pieces(pack, shapes)
            elif is_compiled or process.platform() != "cpu":
                pieces = _compiled_pieces(pack, shapes)
            else:
                pieces = jax.device_put(_pieces(np.asarray(pack), shapes))
            values.update(zip(places, pieces, strict=True))
        return [values[place] for place in range(len(values))]


def _pieces(pack: Any, shapes: tuple[tuple[int, ...], ...]) -> list[Any]:
    ends = accumulate(map(math.prod, shapes))
    return [pack[end - math.prod(shape) : end].reshape(shape) for shape, end in zip(shapes, ends, strict=True)]


_compiled_pieces = jax.jit(_pieces, static_argnums=1)


def _library_for(array: Any) -> Any:
    """NumPy compiles nothing, and reads a CPU's arrays in place."""
    return jnp if isinstance(array, jax.core.Tracer) or process.platform() != "cpu" else np


def as_one(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """The same values, by way of a pack. ``packing.packed`` then treats what follows as done to one array."""
    packs = Packs(values := list(arrays.values()))
    return dict(zip(arrays, packs.unpack(packs.pack(values)), strict=True))


class PackedVariables:
    """Some of BrainPy's variables, whose values go through a compiled function in packs."""

    def __init__(self, variables: list[Any], is_wanted: bool = True) -> None:
        self.variables = variables
        self.packs = Packs([variable.value for variable in variables], is_wanted)
        self._latest: tuple[list[Any], list[Any]] = [], []  # Some values, and their packs.
        self._assignments = 0

    def values(self) -> list[Any]:
        values = [variable.value for variable in self.variables]
        if list(map(id, values)) != list(map(id, self._latest[0])):
            self._latest = values, self.packs.pack(values)
        return self._latest[1]

    def assign(self, packed: list[Any]) -> None:
        self._assignments += 1
        values = self.packs.unpack(packed, is_compiled=self._assignments > _WORTH_COMPILING)
        self._latest = values, packed
        for variable, value in zip(self.variables, values, strict=True):
            variable.value = value
