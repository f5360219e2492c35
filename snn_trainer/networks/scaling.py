"""A fixed scale and shift on a network's inputs or outputs, such as a standardisation that was fitted to data."""

from typing import Any

import brainpy.math as bm
import jax
import numpy as np
from numpy.typing import ArrayLike

from ..circuit.core import Block
from ..errors import InputError
from . import blocks, weights
from .part import Part

ScaleAndShift = tuple[ArrayLike, ArrayLike]


class Scaling(Part):
    """``x * scale + shift``, with one of each a channel. They are saved with the network, and never trained."""

    def __init__(self, name: str, width: int, dtype: np.dtype, values: ScaleAndShift) -> None:
        super().__init__()
        self._name_in_network = name
        self._dtype = dtype
        self.scale = bm.Variable(self._array(np.ones(width)))
        self.shift = bm.Variable(self._array(np.zeros(width)))
        self.assign(values)
        self._seal()

    def assign(self, values: ScaleAndShift) -> None:
        if not isinstance(values, tuple | list) or len(values) != 2:
            raise InputError(f"{self._name_in_network} must be (scale, shift), or None, not {values!r}.")
        scale, shift = (self._checked(name, own) for name, own in zip(("scale", "shift"), values, strict=True))
        self.scale.value = scale
        self.shift.value = shift

    def update(self, x: jax.Array) -> jax.Array:
        return bm.as_jax(x).reshape(len(x), -1) * self.scale.value + self.shift.value

    def block(self, source: str, channels: slice = slice(None)) -> Block:
        return blocks.shifting(f"{source}:scaled", source, self.scale.value[channels], self.shift.value[channels])

    def _checked(self, name: str, values: ArrayLike) -> jax.Array:
        return self._array(weights.checked_each(f"The {name} of {self._name_in_network}", values, self.scale.shape))

    def _edit(self, name: str, value: Any) -> bool:
        if name in ("scale", "shift"):
            getattr(self, name).value = self._checked(name, value)
        return name in ("scale", "shift")
