"""Sizes past which a request is taken for a mistake and refused before anything is allocated."""

import math

import numpy as np
from numpy.typing import DTypeLike

from ..errors import InputError

MAX_BYTES = 2 * 2**30  # Any one array that is read or built whole.
MAX_CELLS = 2**31 - 2  # Steps times channels of one trial: a spike's position is an int32.
MAX_BINS = 100_000  # Steps in a trial binned from spike times.
FINE_DT = 0.1  # Milliseconds. Narrower bins are likely to be seconds given by mistake,
MAX_FINE_BINS = 10_000  # so a trial may have only this many of them.


def check_size(what: str, shape: tuple[int, ...], dtype: DTypeLike, advice: str = "") -> None:
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if size > MAX_BYTES:
        raise InputError(
            f"{what} of shape {shape} would take {size / 2**30:,.1f} GiB; the limit is {MAX_BYTES / 2**30:g} GiB. "
            f"{advice}".strip()
        )


def check_cells(steps: int, channels: int) -> None:
    if int(steps) * int(channels) > MAX_CELLS:
        raise InputError(
            f"A trial of {steps:,} steps and {channels:,} channels is past the limit of {MAX_CELLS:,} values a trial. "
            "Use wider bins, shorter trials or fewer channels."
        )
