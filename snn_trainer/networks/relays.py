"""Layers without weights, which a signal passes through on its way. The pools are in pools.py."""

import math
from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..batch import as_floats
from ..circuit import draws
from ..circuit.core import Block, Port
from ..circuit.geometry import Shape
from ..circuit.terms import Route, Uniform
from ..errors import InputError, positive
from . import blocks
from .mode import Mode
from .part import Part


class Relay(Part):
    """Stands between two layers of a Stack, or in a projection's ``via``."""

    projections = ()

    def place(self, stream: int) -> None:
        """Draw from this stream. A relay that stands in several places has no stream of its own."""
        self._stream = stream if vars(self).get("_stream", stream) == stream else None

    def accept(self, shape: Shape) -> Shape:
        """The shape that is sent on, given the one that comes."""
        return shape

    def shape_before(self, shape: Shape) -> Shape:
        """The reverse, for the first layers of a Stack."""
        return shape

    def blocks(self, source: str, shape: Shape, stream: int, mode: Mode, dtype: np.dtype) -> list[Block]:
        """What it does to the signal ``source``; the last block sends the result. ``stream`` is for its draws."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, with the stored name of the class as "kind"."""
        raise NotImplementedError


class Dropout(Relay):
    """In training, drops each value with probability ``rate`` and scales the rest by ``1 / (1 - rate)``.

    It acts on what goes to the next layer, not on a layer's own recurrence. ``rate`` is the share *dropped*;
    ``bp.dnn.Dropout`` takes the share kept.

    >>> import snn_trainer as st
    >>> st.Stack(st.Spiking(4, 8), st.Dropout(0.2), st.Readout(8, 2))
    Stack(Spiking(4, 8, AdLIF), Dropout(0.2), Readout(8, 2), dt=1)
    """

    rate: float

    def __init__(self, rate: float) -> None:
        super().__init__()
        self._edit("rate", rate)
        self._seal()

    def update(self, x: ArrayLike) -> jax.Array:
        """One step, for use inside any BrainPy network."""
        x = as_floats(bm.as_jax(x))
        if not bp.share.load("fit", False):
            return x
        return blocks.dropped(self._constants(), (), (x, self._sample(jax.random.uniform, x.shape)))[1][0]

    def blocks(self, source: str, shape: Shape, stream: int, mode: Mode, dtype: np.dtype) -> list[Block]:
        if not (mode.training and self.rate):
            return []
        width = math.prod(shape)
        ports = Port((Route.whole(source, width),)), Port((Uniform(stream),))
        constants = tuple(jnp.full(width, value, dtype) for value in self._constants())
        return [Block(blocks.dropped, width, (f"{source}:dropout {self.rate}",), ports, constants)]

    def settings(self) -> dict[str, Any]:
        return {"kind": "Dropout", "rate": self.rate}

    def __repr__(self) -> str:
        return f"Dropout({self.rate:g})"

    def _constants(self) -> tuple[Any, Any]:
        level = draws.dropout_level(self.rate)
        return level / draws.LEVELS, draws.LEVELS / (draws.LEVELS - level)

    def _edit(self, name: str, value: Any) -> bool:
        if name != "rate":
            return False
        if positive("The dropout rate", value, or_zero=True) >= 1:
            raise InputError(f"The dropout rate is the share that is dropped, and must be below 1, not {value}.")
        self._set(rate=float(value))
        return True
