"""What lies between populations, which is linear, in a form that both NIR and a Network can be made from.

Values are always flat, in the order (channel, y, x). Dense maps in a row are multiplied, and those side by side added,
unless that would give quantised weights more levels.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ...circuit.geometry import Shape
from ...circuit.maps import Delay, Kernel, Map, Matrix, Scale, Shift


def by_channel(values: np.ndarray, channels: int) -> np.ndarray | None:
    """One value a channel, if all of a channel's are alike."""
    rows = values.reshape(channels, -1)
    return rows[:, 0] if np.allclose(rows, rows[:, :1], rtol=1e-6, atol=0) else None


def _is_quantised(step: Map) -> bool:
    return isinstance(step, Matrix | Kernel) and step.quantised


def _keeps_levels(step: Map) -> bool:
    """One factor for all does, and so does a lesion's, which is 0 for some."""
    return isinstance(step, Scale) and len(np.unique(step.factors[step.factors != 0])) <= 1


def _product(first: Map, second: Map) -> Map | None:
    """One map that does what the two do in turn, if there is one."""
    if any(_is_quantised(one) and not _keeps_levels(other) for one, other in ((first, second), (second, first))):
        return None
    match first, second:
        case Scale(a), Scale(b):
            return Scale(a * b)
        case Scale(a), Matrix(b, quantised):
            return Matrix(a[:, None] * b, quantised)
        case Matrix(a, quantised), Scale(b):
            return Matrix(a * b, quantised)
        case Matrix(a), Matrix(b):
            return Matrix(a @ b)
        case Scale(a), Kernel() as kernel if (factors := by_channel(a, kernel.image[0])) is not None:
            return replace(kernel, weights=kernel.weights * factors[:, None, None])
        case Kernel() as kernel, Scale(b) if (factors := by_channel(b, len(kernel.weights))) is not None:
            return replace(kernel, weights=kernel.weights * factors[:, None, None, None])
    return None


@dataclass(frozen=True)
class Path:
    """What a population sent ``delay`` steps ago, through each of ``maps`` in turn."""

    source: str
    maps: tuple[Map, ...] = ()
    delay: int = 0

    @property
    def is_dense(self) -> bool:
        """Whether it is one matrix, to which another may be added."""
        return all(isinstance(step, Scale | Matrix) and not _is_quantised(step) for step in self.maps)

    @property
    def has_weights(self) -> bool:
        return any(isinstance(step, Matrix | Kernel) for step in self.maps)

    def matrix(self, size: int) -> np.ndarray:
        """Of a dense path that ends in ``size`` values."""
        match self.maps:
            case (Matrix(weights),):
                return weights
            case (Scale(factors),):
                return np.diag(factors)
        return np.eye(size)

    def then(self, step: Map) -> "Path":
        if isinstance(step, Delay) and not any(isinstance(earlier, Shift) for earlier in self.maps):
            shared = int(step.steps.min())
            own = (Delay(step.steps - shared),) if step.steps.max() > shared else ()
            return Path(self.source, self.maps + own, self.delay + shared)
        if self.maps and (product := _product(self.maps[-1], step)):
            return replace(self, maps=self.maps[:-1]).then(product)
        return replace(self, maps=(*self.maps, step))


@dataclass(frozen=True)
class Signal:
    """The sum of some paths and a bias."""

    shape: Shape
    paths: tuple[Path, ...]
    bias: np.ndarray | None = None

    @classmethod
    def of(cls, source: str, shape: Shape) -> "Signal":
        return cls(shape, (Path(source),))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def then(self, step: Map) -> "Signal":
        shape = self.shape
        paths = self.paths
        bias = None
        match step:
            case Shift():
                return self + Signal(shape, (), step.bias)
            case Delay(steps) if not steps.any():
                return self
            case Scale(factors):
                bias = None if self.bias is None else self.bias * factors
            case Matrix(weights):
                shape = weights.shape[1:]
                bias = None if self.bias is None else self.bias @ weights
            case _:
                shape = shape if isinstance(step, Delay) else step.result
                if self.bias is not None and self.bias.any():
                    paths = (paths[0].then(Shift(self.bias)), *paths[1:])
        return Signal(shape, tuple(path.then(step) for path in paths), bias)

    def delayed(self, steps: int) -> "Signal":
        return self.then(Delay(np.full(self.size, steps)))

    def __add__(self, other: "Signal") -> "Signal":
        paths = list(self.paths)
        for new in other.paths:
            for index, old in enumerate(paths):
                if (old.source, old.delay) == (new.source, new.delay) and old.is_dense and new.is_dense:
                    total = old.matrix(self.size) + new.matrix(self.size)
                    step = Matrix(total) if old.has_weights or new.has_weights else Scale(np.diag(total))
                    paths[index] = replace(old, maps=(step,))
                    break
            else:
                paths.append(new)
        biases = [bias for bias in (self.bias, other.bias) if bias is not None]
        return Signal(max(self.shape, other.shape, key=len), tuple(paths), np.sum(biases, 0) if biases else None)
