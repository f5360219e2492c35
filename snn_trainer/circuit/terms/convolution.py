"""A convolution of images."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import process
from ..draws import Moment
from ..geometry import Geometry, Image, Pair, Shape, within_groups
from ..maps import Kernel, Map
from .base import EXACT, Past, Term, static

_MANY_CHANNELS = 8


class Convolution(Term):
    """A cross-correlation, as in PyTorch and NIR. Source and target are flat, in the order (channel, y, x).

    ``weights`` is (to, from, height, width), ``image`` the source's (channels, height, width), and ``padding``
    ((top, bottom), (left, right)). With several ``groups``, the weights between them are zero.
    """

    source: str = static()
    weights: jax.Array
    image: Image = static()
    stride: Pair = static(default=(1, 1))
    padding: tuple[Pair, Pair] = static(default=((0, 0), (0, 0)))
    dilation: Pair = static(default=(1, 1))
    delay: int = static(default=0)
    groups: int = static(default=1)
    primitive = "conv_general_dilated"

    @property
    def target_image(self) -> Image:
        geometry = Geometry(self.weights.shape[2:], self.stride, self.padding, self.dilation)  # type: ignore[arg-type]
        return self.weights.shape[0], *geometry.places(self.image)

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        values = past(self.delay)
        images = values.reshape(-1, *self.image)
        if process.platform() == "cpu" and values.ndim == 2:
            return self._by_patches(images)
        result = jax.lax.conv_general_dilated(
            images, self.weights, self.stride, self.padding, rhs_dilation=self.dilation, precision=EXACT
        )
        return result.reshape(*values.shape[:-1], width)

    def _by_patches(self, images: jax.Array) -> jax.Array:
        """One step as a matrix product. Inside a loop on a CPU, XLA's own convolution has a very slow gradient."""
        trials = len(images)
        padded = jnp.pad(images.transpose(1, 2, 3, 0), ((0, 0), *self.padding, (0, 0)))
        channels, height, width, _ = padded.shape

        def places(grid: Sequence[int], steps: Pair) -> np.ndarray:
            rows, columns = grid
            return np.add.outer(np.arange(rows) * steps[0] * width, np.arange(columns) * steps[1]).ravel()

        taps = places(self.weights.shape[2:], self.dilation)
        corners = places(self.target_image[1:], self.stride)
        patches = padded.reshape(channels, height * width, trials)[:, np.add.outer(taps, corners)]
        kernels = self.weights.reshape(len(self.weights), -1)
        sums = jnp.matmul(kernels, patches.reshape(kernels.shape[1], -1), precision=EXACT)
        return sums.reshape(-1, trials).T

    @property
    def reads_events(self) -> bool:
        """Otherwise its twin finds the active channels of each pixel itself, which pays where there are many."""
        sides = zip(self.padding, self.weights.shape[2:], strict=True)
        is_plain = self.stride == self.dilation == (1, 1) and all(max(padding) < size for padding, size in sides)
        return not (is_plain and self.image[0] >= _MANY_CHANNELS)

    def numbers(self) -> Sequence[int]:
        (top, _), (left, _) = self.padding
        window = *self.weights.shape[2:], *self.stride, top, left, *self.dilation
        return *self.image, *self.target_image, *window, self.reads_events

    def matrix(self) -> jax.Array:
        return self.weights.transpose(2, 3, 1, 0).reshape(-1, len(self.weights))

    def synapses(self) -> np.ndarray:
        return within_groups(self.weights.shape, self.groups)

    def maps(self, shape: Shape, width: int) -> list[tuple[Map, ...]]:
        weights = np.asarray(self.weights, float)
        return [(Kernel(weights, self.image, self.stride, self.padding, self.dilation, self.groups),)]

    @classmethod
    def read(cls, params: Mapping[str, Any], shape: Shape, source: str, delay: int, weights: jax.Array) -> Term:
        """One in a single dimension has images of one row, and a grouped one has zeros between its groups."""
        missing = 3 - len(shape)
        kernel = jnp.transpose(weights, params["dimension_numbers"].rhs_spec)
        kernel = kernel[:, :, None] if missing else kernel
        if (groups := params["feature_group_count"]) > 1:
            is_own = np.arange(len(kernel))[:, None] // (len(kernel) // groups) == np.arange(groups)
            kernel = jnp.where(is_own[..., None, None, None], kernel[:, None], 0)
            kernel = kernel.reshape(len(kernel), -1, *kernel.shape[3:])
        ones = (1,) * missing
        padding = [(0, 0)] * missing + np.asarray(params["padding"]).tolist()
        geometry = Geometry.of(1, ones + tuple(params["window_strides"]), padding, ones + tuple(params["rhs_dilation"]))
        image: Any = (shape[0], *ones, *shape[1:])
        return cls(source, kernel, image, *geometry[1:], delay, groups)
