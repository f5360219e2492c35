"""Small arrays laid end to end, so that a compiled function takes and gives a few long ones in their place."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import process
from ..circuit.dataflow import is_key

_SMALL = 2**14  # For larger arrays, gathering would cost each update more than it saves in compiling.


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

    def unpack(self, packed: Sequence[Any]) -> list[Any]:
        pieces = {}
        for places, pack in zip(self._packs, packed, strict=False):
            xp = _library_for(pack)
            ends = np.cumsum([math.prod(self._shapes[place]) for place in places])
            for place, piece in zip(places, xp.split(xp.asarray(pack), ends[:-1]), strict=True):
                pieces[place] = piece.reshape(self._shapes[place])
        if pieces and not isinstance(packed[0], jax.core.Tracer):
            pieces = jax.device_put(pieces)
        values = pieces | dict(zip(self._loose, packed[len(self._packs) :], strict=True))
        return [values[place] for place in range(len(values))]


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

    def values(self) -> list[Any]:
        return self.packs.pack([variable.value for variable in self.variables])

    def assign(self, packed: list[Any]) -> None:
        for variable, value in zip(self.variables, self.packs.unpack(packed), strict=True):
            variable.value = value
