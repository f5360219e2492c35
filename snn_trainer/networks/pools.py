"""Pools: layers without weights that make an image, or a row, smaller."""

import math
from functools import cache
from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..batch import as_floats
from ..circuit import geometry
from ..circuit.core import Arrays, Block, Port
from ..circuit.geometry import Geometry, Image, Shape, Sides
from ..circuit.terms import Maximum, Route, Term
from ..errors import InputError, one_of
from . import blocks
from .mode import Mode
from .part import batch_size_of, our_class
from .relays import Relay


class Pooling(Relay):
    """What the pools share. See ``SumPool``."""

    def __init__(self, size: Sides, *, stride: Sides | None = None, inputs: Sides | None = None) -> None:
        super().__init__()
        self.size = geometry.checked_pair("A pool's size", size)
        self.stride = self.size if stride is None else geometry.checked_pair("stride", stride)
        self.inputs = None
        if inputs is not None:
            self.accept(geometry.checked_image("inputs", inputs))
        self._seal()

    def update(self, x: ArrayLike) -> jax.Array:
        """One step of flat images (B, F), for use inside any BrainPy network."""
        x = as_floats(bm.as_jax(x))
        if self.inputs is None or x.shape[-1] != math.prod(self.inputs):
            raise InputError(
                f"This {self._kind} has inputs={self.inputs}, but {x.shape} came. It takes flat images, and outside a "
                "Stack it needs inputs=(channels, height, width)."
            )
        return self._pooled(x)

    def accept(self, shape: Shape) -> Shape:
        if self.inputs is None and len(shape) == 1:
            raise InputError(
                f"A {self._kind} takes images, but {shape[0]} flat values come. Give it inputs=(channels, height, "
                "width), or (channels, length)."
            )
        image = self.inputs or shape
        if shape not in (image, (math.prod(image),)):
            raise InputError(
                f"This {self._kind} takes images of {image}, but {shape} comes. Make a new one for each place."
            )
        result = self._window(image).result(image, image[0])
        if self.inputs is None:
            self._take(image)
        return result

    def shape_before(self, shape: Shape) -> Shape:
        if self.inputs is not None or len(shape) == 1:
            return self.inputs or shape
        sides = zip(shape[1:], self.size, self.stride, strict=False)
        return shape[0], *((places - 1) * stride + size for places, size, stride in sides)

    def settings(self) -> dict[str, Any]:
        return {"kind": self._kind, "size": self.size, "stride": self.stride, "inputs": self.inputs}

    def __repr__(self) -> str:
        size = self.size[0] if len(set(self.size)) == 1 else self.size
        stride = "" if self.stride == self.size else f", stride={self.stride}"
        return f"{self._kind}({size}{stride}{self._more_in_repr()})"

    @property
    def _kind(self) -> str:
        return our_class(type(self)).__name__

    @property
    def _width(self) -> int:
        assert self.inputs is not None
        return math.prod(self.accept(self.inputs))

    def _more_in_repr(self) -> str:
        return ""

    def _take(self, image: Shape) -> None:
        self._set(inputs=image)

    def _window(self, image: Shape) -> Geometry:
        """Along a row, each pair stands for the one number that was given."""
        size, stride = (pair[0] if len(set(pair)) == 1 else pair for pair in (self.size, self.stride))
        return Geometry.of(size, stride, axes=len(image) - 1)

    def _term(self, source: str) -> Term:
        assert self.inputs is not None
        return _summing(source, geometry.as_image(self.inputs), *self._window(self.inputs)[:2])

    def _pooled(self, x: jax.Array) -> jax.Array:
        return self._term("")(lambda _: x, None, self._width)  # type: ignore[arg-type]

    def _signal(self, source: str, kind: str) -> str:
        return f"{source}:{kind} {self.inputs} {self.size} {self.stride}"


class SumPool(Pooling):
    """Adds up each channel's values in windows of ``size``. Rows and columns that fill no window are left out.

    Args:
        size: of a window: one number, or (height, width).
        stride: from one window to the next; ``size`` by default.
        inputs: the (channels, height, width) or (channels, length) that come. In a Stack or Network it is found from
            the neighbours.

    >>> import snn_trainer as st
    >>> st.SumPool(2, inputs=(1, 2, 4)).update(np.ones((1, 8))).tolist()
    [[4.0, 4.0]]
    """

    def blocks(self, source: str, shape: Shape, stream: int, mode: Mode, dtype: np.dtype) -> list[Block]:
        return [blocks.passing(self._signal(source, "pool"), self._width, self._term(source))]


class MeanPool(Pooling):
    """The mean of each channel's values in windows of ``size``. The arguments are those of ``SumPool``.

    >>> import snn_trainer as st
    >>> st.MeanPool(2, inputs=(1, 4)).update(np.array([[0.0, 1.0, 1.0, 1.0]])).tolist()
    [[0.5, 1.0]]
    """

    def blocks(self, source: str, shape: Shape, stream: int, mode: Mode, dtype: np.dtype) -> list[Block]:
        shares = jnp.full(self._width, self._share(), dtype)
        return [blocks.scaling(self._signal(source, "mean pool"), self._term(source), shares)]

    def _share(self) -> float:
        assert self.inputs is not None
        return 1 / math.prod(self._window(self.inputs).size)

    def _pooled(self, x: jax.Array) -> jax.Array:
        return self._share() * super()._pooled(x)


class MaxPool(Pooling):
    """The largest of each channel's values in windows of ``size``: of spikes, one wherever any neuron fires.

    Of equal values the first gets the gradient, as in PyTorch. The other arguments are those of ``SumPool``.

    Args:
        by: "step" compares the values of each step. "count" compares their sums so far, and sends the rise of the
            largest, so that its rate is the highest of the window's rates. A converted ReLU network needs that.

    >>> import snn_trainer as st
    >>> st.MaxPool(2, inputs=(1, 2, 4)).update(np.array([[0, 1, 0, 0, 1, 0, 0, 0]])).tolist()
    [[1.0, 0.0]]
    """

    def __init__(
        self, size: Sides, *, stride: Sides | None = None, inputs: Sides | None = None, by: str = "step"
    ) -> None:
        one_of("by", by, ("step", "count"))
        super().__init__(size, stride=stride)
        self._set(by=by, counts=None)
        if inputs is not None:
            self.accept(geometry.checked_image("inputs", inputs))

    def reset_state(self, batch_size: int | bm.Mode = 1, **_: object) -> None:
        if self.counts is not None:
            self.counts.value = jnp.zeros((batch_size_of(batch_size), self.counts.shape[1]), self.counts.dtype)

    def blocks(self, source: str, shape: Shape, stream: int, mode: Mode, dtype: np.dtype) -> list[Block]:
        if self.by == "step":
            return [blocks.passing(self._signal(source, "max pool"), self._width, self._term(source))]
        counts, width = f"{source}:counts", math.prod(shape)
        return [
            Block(_running_sum, width, (counts,), (Port((Route.whole(source, width),)),), rest=(0.0,)),
            Block(_rise, self._width, (self._signal(counts, "max pool"),), (Port((self._term(counts),)),), rest=(0.0,)),
        ]

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"by": self.by}

    def _more_in_repr(self) -> str:
        return "" if self.by == "step" else f", by={self.by!r}"

    def _take(self, image: Shape) -> None:
        super()._take(image)
        if self.by == "count":
            self._set(counts=bm.Variable(self._array(np.zeros((1, math.prod(image)))), batch_axis=0))

    def _term(self, source: str) -> Term:
        assert self.inputs is not None
        return Maximum(source, geometry.as_image(self.inputs), *self._window(self.inputs)[:2])

    def _pooled(self, x: jax.Array) -> jax.Array:
        if self.counts is None:
            return super()._pooled(x)
        before = self.counts.value
        self.counts.value = before + x
        return super()._pooled(before + x) - super()._pooled(before)


def _running_sum(constants: Arrays, state: Arrays, ports: Arrays) -> blocks.Step:
    total = state[0] + ports[0]
    return (total,), (total,)


def _rise(constants: Arrays, state: Arrays, ports: Arrays) -> blocks.Step:
    return ports, (ports[0] - state[0],)


@cache
def _summing(source: str, image: Image, size: geometry.Pair, stride: geometry.Pair) -> Route:
    places = np.arange(math.prod(image)).reshape(image)
    windows = np.lib.stride_tricks.sliding_window_view(places, size, axis=(1, 2))[:, :: stride[0], :: stride[1]]  # type: ignore[call-overload]
    senders = windows.ravel()
    order = np.argsort(senders, kind="stable")
    return Route.between(source, senders[order], order // math.prod(size))
