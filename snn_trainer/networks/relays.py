"""Layers without weights or state, which a signal passes through on its way: dropout and pooling."""

import math
from functools import cache
from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..batch import as_floats
from ..circuit import draws, geometry
from ..circuit.core import Block, Port
from ..circuit.geometry import Geometry, Shape, Sides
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
        self._stream = stream if "_stream" not in vars(self) else None

    def accept(self, shape: Shape) -> Shape:
        """The shape that is sent on, given the one that comes."""
        return shape

    def shape_before(self, shape: Shape) -> Shape:
        """The reverse, for the first layers of a Stack."""
        return shape

    def block(self, source: str, shape: Shape, stream: int, mode: Mode, dtype: np.dtype) -> Block | None:
        """What the relay does to the signal ``source``, if anything. ``stream`` is for its random draws."""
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

    def block(self, source: str, shape: Shape, stream: int, mode: Mode, dtype: np.dtype) -> Block | None:
        if not (mode.training and self.rate):
            return None
        width = math.prod(shape)
        ports = Port((Route.whole(source, width),)), Port((Uniform(stream),))
        constants = tuple(jnp.full(width, value, dtype) for value in self._constants())
        return Block(blocks.dropped, width, (f"{source}:dropout {self.rate}",), ports, constants)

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


class SumPool(Relay):
    """Adds up each channel's values in windows of ``size``. Rows and columns that fill no window are left out.

    Args:
        size: of a window: one number, or (height, width).
        stride: from one window to the next; ``size`` by default.
        inputs: the (channels, height, width) that come. In a Stack or Network it is found from the neighbours.

    >>> import snn_trainer as st
    >>> st.SumPool(2, inputs=(1, 2, 4)).update(np.ones((1, 8))).tolist()
    [[4.0, 4.0]]
    """

    def __init__(self, size: Sides, *, stride: Sides | None = None, inputs: Sides | None = None) -> None:
        super().__init__()
        self.size = geometry.checked_pair("A pool's size", size)
        self.stride = self.size if stride is None else geometry.checked_pair("stride", stride)
        self.inputs = None if inputs is None else geometry.checked_image("inputs", inputs)
        self._seal()

    def update(self, x: ArrayLike) -> jax.Array:
        """One step of flat images (B, F), for use inside any BrainPy network."""
        x = as_floats(bm.as_jax(x))
        if self.inputs is None or x.shape[-1] != math.prod(self.inputs):
            raise InputError(
                f"This SumPool has inputs={self.inputs}, but {x.shape} came. It takes flat images, and outside a "
                "Stack it needs inputs=(channels, height, width)."
            )
        route = _pooling("", self.inputs, self.size, self.stride)
        return route(lambda _: x, None, math.prod(self.accept(self.inputs)))  # type: ignore[arg-type]

    def accept(self, shape: Shape) -> Shape:
        if self.inputs is None and len(shape) == 1:
            raise InputError(
                f"A SumPool takes images, but {shape[0]} flat values come. Give it inputs=(channels, height, width)."
            )
        image = self.inputs or shape
        if shape not in (image, (math.prod(image),)):
            raise InputError(f"This SumPool takes images of {image}, but {shape} comes. Make a new one for each place.")
        if self.inputs is None:
            self._set(inputs=image)
        return Geometry.of(self.size, self.stride).result(image, image[0])

    def shape_before(self, shape: Shape) -> Shape:
        if self.inputs is not None or len(shape) == 1:
            return self.inputs or shape
        sides = zip(shape[1:], self.size, self.stride, strict=True)
        return shape[0], *((places - 1) * stride + size for places, size, stride in sides)

    def block(self, source: str, shape: Shape, stream: int, mode: Mode, dtype: np.dtype) -> Block:
        route = _pooling(source, self.inputs, self.size, self.stride)
        name = f"{source}:pool {self.inputs} {self.size} {self.stride}"
        return blocks.passing(name, math.prod(self.accept(shape)), route)

    def settings(self) -> dict[str, Any]:
        return {"kind": "SumPool", "size": self.size, "stride": self.stride, "inputs": self.inputs}

    def __repr__(self) -> str:
        size = self.size[0] if len(set(self.size)) == 1 else self.size
        return f"SumPool({size})" if self.stride == self.size else f"SumPool({size}, stride={self.stride})"


@cache
def _pooling(source: str, image: Shape, size: geometry.Pair, stride: geometry.Pair) -> Route:
    places = np.arange(math.prod(image)).reshape(image)
    windows = np.lib.stride_tricks.sliding_window_view(places, size, axis=(1, 2))[:, :: stride[0], :: stride[1]]  # type: ignore[call-overload]
    senders = windows.ravel()
    order = np.argsort(senders, kind="stable")
    return Route.between(source, senders[order], order // math.prod(size))
