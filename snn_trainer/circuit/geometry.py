"""The shapes of signals, and the geometry of convolutions and pools. Images are (channels, height, width)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, one_of, whole_number

Shape = tuple[int, ...]
"""(size,), a row's (channels, length), or an image's (channels, height, width)."""

Pair = tuple[int, int]
Image = tuple[int, int, int]
Sides = int | Sequence[int]
Padding = str | int | Sequence[Sides]


def checked_shape(name: str, shape: Sides) -> Shape:
    if not isinstance(shape, tuple | list):
        return (whole_number(name, shape),)
    if len(shape) not in (1, 2, 3):
        raise InputError(
            f"{name} must be a number, (channels, length), or an image's (channels, height, width), not {shape!r}."
        )
    return tuple(whole_number(f"Each side of {name}", side) for side in shape)


def checked_image(name: str, shape: Sides) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) not in (2, 3):
        raise InputError(f"{name} must be an image's (channels, height, width), or (channels, length), not {shape!r}.")
    return checked_shape(name, shape)


def as_image(shape: Shape) -> Image:
    """A row is an image that is one high."""
    return shape[0], math.prod(shape[1:-1]), shape[-1]


def checked_pair(name: str, value: Sides, least: int = 1) -> Pair:
    value = _unwrapped(value)
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise InputError(f"{name} must be one number, or two for (height, width), not {value!r}.")
    return whole_number(name, pair[0], least), whole_number(name, pair[1], least)


def _unwrapped(value: Any) -> Any:
    """PyTorch gives the sizes of a convolution in one dimension as tuples of one."""
    return value[0] if isinstance(value, tuple | list) and len(value) == 1 else value


class Geometry(NamedTuple):
    """How a window slides over an image. Pairs are (height, width), and ``padding`` ((top, bottom), (left, right))."""

    size: Pair
    stride: Pair
    padding: tuple[Pair, Pair]
    dilation: Pair

    @classmethod
    def of(cls, size: Sides, stride: Sides = 1, padding: Padding = 0, dilation: Sides = 1, axes: int = 2) -> "Geometry":
        """With one axis, each is one number, and ``padding`` may be (before, after)."""
        size, stride, padding, dilation = map(_unwrapped, (size, stride, padding, dilation))
        if axes == 1:
            if pairs := [value for value in (size, stride, dilation) if isinstance(value, tuple | list)]:
                raise InputError(f"Along (channels, length), a window's sizes are one number each, not {pairs[0]}.")
            sizes: Any = [(1, value) for value in (size, stride, dilation)]
            return cls.of(sizes[0], sizes[1], padding if isinstance(padding, str) else (0, padding), sizes[2])  # type: ignore[arg-type]
        size = checked_pair("kernel", size)
        dilation = checked_pair("dilation", dilation)
        if isinstance(padding, str):
            one_of("padding", padding, ("same", "valid"))
            totals = [step * (side - 1) if padding == "same" else 0 for side, step in zip(size, dilation, strict=True)]
            padding = [(total // 2, total - total // 2) for total in totals]
        sides = padding if isinstance(padding, tuple | list) else (padding, padding)
        if len(sides) != 2:
            raise InputError(f'padding must be one number, two for (height, width), or "same", not {padding!r}.')
        rows, columns = (checked_pair("padding", side, least=0) for side in sides)
        return cls(size, checked_pair("stride", stride), (rows, columns), dilation)

    def places(self, image: Shape) -> Pair:
        """The height and width of the result, which are below 1 where the window does not fit."""
        height, width = (
            (side + sum(padding) - dilation * (size - 1) - 1) // stride + 1
            for side, size, stride, padding, dilation in zip(as_image(image)[1:], *self, strict=True)
        )
        return height, width

    def result(self, image: Shape, channels: int) -> Shape:
        """With as many axes as ``image``."""
        first = 1 - len(image)
        if min(self.places(image)) < 1:
            raise InputError(f"A window of {self.size[first:]} does not fit into an image of {image[1:]}.")
        return channels, *self.places(image)[first:]


def within_groups(shape: Shape, groups: int) -> np.ndarray:
    """For weights (to, from, ...) of this shape: True where both channels are in the same one of ``groups``."""
    if shape[0] % groups or shape[1] % groups:
        raise InputError(f"groups={groups} must divide the channels, which go from {shape[1]} to {shape[0]}.")
    within = np.zeros(shape, bool)
    for group, rows in enumerate(np.split(within, groups)):
        np.split(rows, groups, axis=1)[group][...] = True
    return within
