"""What can be added into a block's port: a linear map of a signal, a random draw, or the time.

Each term says here what it means, in JAX, and how it is laid out for its twin in templates/terms.h.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from . import draws
from .draws import Moment

Past = Callable[[int], jax.Array]
"""From a number of steps ago to the source's values then: (B, width) for one step, or (T, B, width) for many."""

# A GPU would otherwise round products to TF32, which moves spikes.
_EXACT = jax.lax.Precision.HIGHEST


def static(**options: Any) -> Any:
    """A dataclass field that is part of a circuit's structure, not one of its arrays."""
    return field(metadata={"static": True}, **options)


class Term(ABC):
    source: str | None
    """The signal that is read, if any."""

    delay: int
    """In steps. 0 reads this step's value, so the source must come earlier in the circuit."""

    @property
    def reach(self) -> int:
        """The furthest step back that is read."""
        return self.delay

    @abstractmethod
    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        """What is added to a port of ``width`` neurons."""

    def numbers(self) -> Sequence[int]:
        """The settings that the C++ twin reads, in its order."""
        return ()

    def matrix(self) -> jax.Array | None:
        """The weights as the C++ twin reads them: rows that are added to its target."""
        return None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(Term):
    """``source @ weights``, with weights (from, to)."""

    source: str = static()
    weights: jax.Array = field()  # type: ignore[misc]
    delay: int = static(default=0)

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return jnp.matmul(past(self.delay), self.weights, precision=_EXACT)

    def matrix(self) -> jax.Array:
        return self.weights


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Convolution(Term):
    """A cross-correlation, as in PyTorch and NIR. Source and target are flat, in the order (channel, y, x).

    ``weights`` is (to, from, height, width), ``image`` the source's (channels, height, width), and ``padding``
    ((top, bottom), (left, right)).
    """

    source: str = static()
    weights: jax.Array = field()  # type: ignore[misc]
    image: tuple[int, int, int] = static()
    stride: tuple[int, int] = static(default=(1, 1))
    padding: tuple[tuple[int, int], tuple[int, int]] = static(default=((0, 0), (0, 0)))
    dilation: tuple[int, int] = static(default=(1, 1))
    delay: int = static(default=0)

    @property
    def target_image(self) -> tuple[int, int, int]:
        axes = zip(self.image[1:], self.weights.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        height, width = (
            (size + sum(padding) - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in axes
        )
        return self.weights.shape[0], height, width

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        values = past(self.delay)
        images = values.reshape(-1, *self.image)
        if jax.default_backend() == "cpu" and values.ndim == 2:
            return self._by_patches(images)
        result = jax.lax.conv_general_dilated(
            images, self.weights, self.stride, self.padding, rhs_dilation=self.dilation, precision=_EXACT
        )
        return result.reshape(*values.shape[:-1], width)

    def _by_patches(self, images: jax.Array) -> jax.Array:
        """One step as a matrix product. Inside a loop on a CPU, XLA's own convolution has a very slow gradient."""
        trials = len(images)
        padded = jnp.pad(images.transpose(1, 2, 3, 0), ((0, 0), *self.padding, (0, 0)))
        channels, height, width, _ = padded.shape

        def places(grid: Sequence[int], steps: tuple[int, int]) -> np.ndarray:
            rows, columns = grid
            return np.add.outer(np.arange(rows) * steps[0] * width, np.arange(columns) * steps[1]).ravel()

        taps = places(self.weights.shape[2:], self.dilation)
        corners = places(self.target_image[1:], self.stride)
        patches = padded.reshape(channels, height * width, trials)[:, np.add.outer(taps, corners)]
        kernels = self.weights.reshape(len(self.weights), -1)
        sums = jnp.matmul(kernels, patches.reshape(kernels.shape[1], -1), precision=_EXACT)
        return sums.reshape(-1, trials).T

    def numbers(self) -> Sequence[int]:
        (top, _), (left, _) = self.padding
        return *self.image, *self.target_image, *self.weights.shape[2:], *self.stride, top, left, *self.dilation

    def matrix(self) -> jax.Array:
        return self.weights.transpose(2, 3, 1, 0).reshape(-1, len(self.weights))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Route(Term):
    """Values passed on without weights: a copy, a slice, part of a concatenation, a transpose, or a sum pool.

    Each of ``runs`` is (from, to, count): ``target[to : to + count] += source[from : from + count]``.
    """

    source: str = static()
    runs: tuple[tuple[int, int, int], ...] = static()
    delay: int = static(default=0)

    @classmethod
    def whole(cls, source: str, width: int, delay: int = 0) -> "Route":
        return cls(source, ((0, 0, width),), delay)

    @classmethod
    def between(cls, source: str, senders: Any, receivers: Any, delay: int = 0) -> "Route":
        """``target[receivers[i]] += source[senders[i]]`` for each i."""
        senders = np.ravel(senders)
        receivers = np.ravel(receivers)
        starts = np.flatnonzero((np.diff(senders, prepend=-2) != 1) | (np.diff(receivers, prepend=-2) != 1))
        runs = np.column_stack([senders[starts], receivers[starts], np.diff(starts, append=len(senders))])
        return cls(source, tuple(map(tuple, runs.tolist())), delay)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Each sender, and its receiver."""
        senders, receivers, counts = np.array(self.runs, int).reshape(-1, 3).T
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return np.repeat(senders, counts) + within, np.repeat(receivers, counts) + within

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        values = past(self.delay)
        if len(self.runs) == 1:
            ((first, to, count),) = self.runs
            margins = [(0, 0)] * (values.ndim - 1) + [(to, width - to - count)]
            return jnp.pad(values[..., first : first + count], margins)
        senders, receivers = self.pairs()
        return jnp.zeros((*values.shape[:-1], width), values.dtype).at[..., receivers].add(values[..., senders])

    def numbers(self) -> Sequence[int]:
        return len(self.runs), *(number for run in self.runs for number in run)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filter(Term):
    """Each neuron's own filter in time: ``Σ_k kernel[k] * source(t - delay - k)``, with a kernel (K, width)."""

    source: str = static()
    kernel: jax.Array = field()  # type: ignore[misc]
    delay: int = static(default=0)

    @property
    def reach(self) -> int:
        return self.delay + self.kernel.shape[0] - 1

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        first, *others = (row * past(self.delay + k) for k, row in enumerate(self.kernel))
        return sum(others, first)

    def numbers(self) -> Sequence[int]:
        return (self.kernel.shape[0],)

    def matrix(self) -> jax.Array:
        return self.kernel


class _Sourceless(Term):
    source: ClassVar = None  # type: ignore[misc]
    delay: ClassVar = 0  # type: ignore[misc]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Uniform(_Sourceless):
    """A draw from [0, 1) for each trial, step and neuron. Terms with the same ``stream`` draw the same."""

    stream: int = static()

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return draws.uniform(self.stream, moment, width)

    def numbers(self) -> Sequence[int]:
        return (self.stream,)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normal(_Sourceless):
    """Gaussian noise with the standard deviation ``scale``, drawn as ``Uniform`` is."""

    stream: int = static()
    scale: float = static(default=1.0)

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return self.scale * draws.normal(self.stream, moment, width)

    def numbers(self) -> Sequence[int]:
        return self.stream, int(np.float32(self.scale).view(np.int32))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Clock(_Sourceless):
    """The step's number, from 0."""

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return jnp.asarray(moment.times, jnp.float32)[..., None, None]
