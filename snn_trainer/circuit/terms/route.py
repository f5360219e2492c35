"""The terms that take each neuron's value on its own: to another place, or through a filter in time."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..draws import Moment
from ..geometry import Image, Shape, as_image
from ..maps import Delay, Map, Matrix, Pool, Scale
from .base import Past, Term, static
from .sparse import Sparse


class Route(Term):
    """Values passed on without weights: a copy, a slice, part of a concatenation, a transpose, or a sum pool.

    Each of ``runs`` is (from, to, count): ``target[to : to + count] += source[from : from + count]``.
    """

    source: str = static()
    runs: tuple[tuple[int, int, int], ...] = static()
    delay: int = static(default=0)
    keeps_to_channels = True

    @classmethod
    def whole(cls, source: str, width: int, delay: int = 0) -> "Route":
        return cls(source, ((0, 0, width),), delay)

    @classmethod
    def between(cls, source: str, senders: ArrayLike, receivers: ArrayLike, delay: int = 0) -> "Route":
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
        if len(senders) and (np.bincount(receivers, minlength=width) == len(senders) / width).all():
            # A pool, or a new order. On a GPU a scatter would add by atomics, slowly and in no fixed order.
            windows = senders[np.argsort(receivers, kind="stable")].reshape(width, -1)
            is_unique = len(np.unique(senders)) == len(senders)
            return jnp.asarray(values).at[..., windows].get(unique_indices=is_unique, mode="promise_in_bounds").sum(-1)
        return jnp.zeros((*values.shape[:-1], width), values.dtype).at[..., receivers].add(values[..., senders])

    def numbers(self) -> Sequence[int]:
        return len(self.runs), *(number for run in self.runs for number in run)

    def first_slab(self, count: int, sources: int, targets: int) -> Term | None:
        senders, receivers = self.pairs()
        if len(senders) % count:
            return None
        order = np.lexsort((senders, receivers))
        places = np.arange(count)[:, None]
        ends = [
            x[order].reshape(count, -1) - places * (width // count)
            for x, width in ((senders, sources), (receivers, targets))
        ]
        is_periodic = all((x == x[0]).all() for x in ends)
        return Route.between(self.source, ends[0][0], ends[1][0], self.delay) if is_periodic else None

    def as_products(self) -> list[Term]:
        senders, receivers = self.pairs()
        order = np.argsort(senders, kind="stable")
        ones = jnp.ones(len(senders), jnp.float32)
        return [Sparse(self.source, ones, jnp.int32(senders[order]), jnp.int32(receivers[order]), self.delay)]

    def maps(self, shape: Shape, width: int) -> list[tuple[Map, ...]]:
        """A copy, a pool, or else a matrix of ones and zeros."""
        if self.runs == ((0, 0, width),) and math.prod(shape) == width:
            return [()]
        if len(shape) > 1 and (pool := _as_pool(as_image(shape), *self.pairs(), width)):
            return [(pool,)]
        matrix = np.zeros((math.prod(shape), width))
        np.add.at(matrix, self.pairs(), 1)
        return [(Matrix(matrix),)]


class Filter(Term):
    """Each neuron's own filter in time: ``Σ_k kernel[k] * source(t - delay - k)``, with a kernel (K, width)."""

    source: str = static()
    kernel: jax.Array
    delay: int = static(default=0)
    keeps_to_channels = True

    @property
    def reads_events(self) -> bool:
        return self.reach > self.delay

    def first_slab(self, count: int, sources: int, targets: int) -> Term:
        return Filter(self.source, self.kernel[:, : targets // count], self.delay)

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

    def as_products(self) -> list[Term]:
        own = jnp.arange(self.kernel.shape[1], dtype=jnp.int32)
        return [Sparse(self.source, row, own, own, self.delay + k) for k, row in enumerate(self.kernel)]

    def maps(self, shape: Shape, width: int) -> list[tuple[Map, ...]]:
        """A delay between two whole steps is a mix of both."""
        kernel = np.asarray(self.kernel, float)
        strongest = np.argsort(-np.abs(kernel), axis=0, kind="stable")[: np.count_nonzero(kernel, 0).max()]
        return [(Delay(taps), Scale(kernel[taps, np.arange(width)])) for taps in strongest]


def _as_pool(image: Image, senders: np.ndarray, receivers: np.ndarray, width: int) -> Pool | None:
    """The window is that of the first receiver, and the strides are those between the windows' corners."""
    order = np.lexsort((senders, receivers))
    if len(senders) % width or not np.array_equal(receivers[order], np.arange(width).repeat(len(senders) // width)):
        return None
    windows = senders[order].reshape(width, -1)
    _, rows, columns = np.unravel_index(windows, image)
    window = int(rows[0].max()) + 1, int(columns[0].max()) + 1
    down, across = (
        int(min(corners[corners > 0], default=side))
        for corners, side in zip((rows[:, 0], columns[:, 0]), image[1:], strict=True)
    )
    places = np.lib.stride_tricks.sliding_window_view(np.arange(math.prod(image)).reshape(image), window, axis=(1, 2))  # type: ignore[call-overload]
    is_pool = np.array_equal(places[:, ::down, ::across].ravel(), windows.ravel())
    return Pool(image, window, (down, across)) if is_pool else None
