"""Still inputs: one image or row of features a trial, which is held at every step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, whole_number
from .checks import as_numbers, checked_lengths
from .contents import Contents, around, checked_dt
from .inputs import check_finite
from .limits import check_cells
from .store import Stills, as_counts

USUAL_STEPS = 8
"""For how long a still input is held, where nothing says."""


@dataclass(frozen=True)
class OnceATrial:
    """The layout of still inputs. What belongs to one, such as its gradient, is the sum over its steps."""

    shape: tuple[int, ...]

    def __call__(self, per_trial: Sequence[np.ndarray], rows: np.ndarray, steps: int) -> np.ndarray:
        return np.stack([values.sum(0) for values in per_trial]).reshape(-1, *self.shape)


def from_static(
    inputs: ArrayLike,
    *,
    steps: int,
    dt: float | None = None,
    lengths: ArrayLike | None = None,
    image_shape: Sequence[int] | None = None,
    **labels: Any,
) -> Contents:
    dt = checked_dt(dt)
    steps = whole_number("steps", steps)
    array = as_numbers("inputs", inputs)
    if not 2 <= array.ndim <= 4 or array.size == 0:
        raise InputError(
            f"Still inputs are (N, F), or images of (N, height, width) or (N, channels, height, width), with at least "
            f"one of each. Their shape is {array.shape}."
        )
    check_cells(steps, math.prod(array.shape[1:]))
    rows = array.reshape(len(array), -1)
    counts = as_counts(rows)
    values = np.array(rows if counts is None else counts)
    check_finite(values, np.arange(len(values) + 1))
    store = Stills(values, checked_lengths(lengths, len(values), steps, dt), array.dtype)
    image_shape = _image_shape(array.shape, image_shape)
    return around(store, steps, dt=dt, layout=OnceATrial(array.shape[1:]), image_shape=image_shape, **labels)


def _image_shape(shape: tuple[int, ...], given: Sequence[int] | None) -> Sequence[int] | None:
    if len(shape) == 2:
        return given
    found = (1, *shape[1:])[-3:]
    if given is not None and tuple(given) != found:
        raise InputError(f"image_shape={given} is given, but the inputs are images of {found}.")
    if given is None and found[2] in (1, 3) and min(found[:2]) > 4:
        raise InputError(
            f"Images are (N, channels, height, width), but those of shape {shape} seem to have their channels last. "
            f"Pass np.moveaxis(images, -1, 1) or, if they really have {found[0]} channels, image_shape={found}."
        )
    return found
