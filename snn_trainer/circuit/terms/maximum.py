"""The largest value in each window of an image."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp

from ..draws import Moment
from ..geometry import Geometry, Image, Pair
from .base import Past, Term, static


class Maximum(Term):
    """A max pool, on flat images. Of equal values the first gets the gradient, as in PyTorch."""

    source: str = static()
    image: Image = static()
    window: Pair = static()
    stride: Pair = static()
    delay: int = static(default=0)
    keeps_to_channels = True

    @property
    def target_image(self) -> Image:
        return self.image[0], *Geometry.of(self.window, self.stride).places(self.image)

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        values = past(self.delay)
        images = values.reshape(-1, *self.image)
        _, rows, columns = self.target_image
        down, across = self.stride
        largest, *others = (
            images[..., y : y + (rows - 1) * down + 1 : down, x : x + (columns - 1) * across + 1 : across]
            for y, x in product(*map(range, self.window))
        )
        for later in others:
            largest = jnp.where((later > largest) | jnp.isnan(later), later, largest)
        return largest.reshape(*values.shape[:-1], width)

    def first_slab(self, count: int, sources: int, targets: int) -> Term | None:
        channels, height, width = self.image
        return None if channels % count else replace(self, image=(channels // count, height, width))  # type: ignore[type-var]

    def numbers(self) -> Sequence[int]:
        return *self.image, *self.target_image[1:], *self.window, *self.stride
