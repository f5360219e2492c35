"""The linear maps in which a term describes itself to NIR. Values are flat, in the order (channel, y, x)."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from .geometry import Geometry, Image, Pair


@dataclass(frozen=True, eq=False)
class Scale:
    factors: np.ndarray  # One a value.


@dataclass(frozen=True, eq=False)
class Shift:
    """A bias that cannot wait for the end of its path."""

    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class Delay:
    steps: np.ndarray  # One whole number a value.


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights that are ``quantised`` have few levels, which nothing that is folded into them may add to."""

    weights: np.ndarray  # (from, to); NIR's are (to, from).
    quantised: bool = False


@dataclass(frozen=True, eq=False)
class Kernel:
    """A convolution, with the fields of ``terms.Convolution``. It is ``quantised`` as a Matrix is."""

    weights: np.ndarray
    image: Image
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)
    groups: int = 1
    quantised: bool = False

    @property
    def result(self) -> Image:
        geometry = Geometry(self.weights.shape[2:], self.stride, self.padding, self.dilation)
        return len(self.weights), *geometry.places(self.image)


@dataclass(frozen=True, eq=False)
class Pool:
    """The sum over each window of an image, or the mean. ``padding`` is on both sides, and counts as zeros."""

    image: Image
    window: Pair
    stride: Pair
    padding: Pair = (0, 0)
    mean: bool = False

    @property
    def result(self) -> Image:
        return self.kernel().result

    def kernel(self) -> Kernel:
        """The same as a convolution."""
        share = 1 / np.prod(self.window) if self.mean else 1.0
        weights = np.multiply.outer(np.eye(self.image[0]), np.full(self.window, share))
        down, across = self.padding
        return Kernel(weights, self.image, self.stride, ((down, down), (across, across)), groups=self.image[0])

    def matrix(self) -> Matrix:
        """The same between flat values."""
        factors: list[np.ndarray] = [np.eye(self.image[0])]
        for sides in zip(self.image[1:], self.result[1:], self.window, self.stride, self.padding, strict=True):
            before, after, window, stride, padding = sides
            taps = np.arange(before)[:, None] + padding - stride * np.arange(after)
            factors.append(((taps >= 0) & (taps < window)) / (window if self.mean else 1))
        return Matrix(reduce(np.kron, factors))


Map = Scale | Shift | Delay | Matrix | Kernel | Pool
