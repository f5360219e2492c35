"""The inputs of a simulation, from the forms in which they are given."""

import math
from collections.abc import Mapping
from typing import Any

import brainunit as u
import numpy as np

from ..errors import InputError, whole_number


class Feed:
    """The inputs of each step. One that is the same at every step, or in every trial, is stored once.

    Args:
        steps: of the inputs.
        channels: those that the network takes, where it says.

    Attributes:
        assigned: where the inputs are given by path, each path and its number of channels.
        shape: of one trial's input at one step, which may be an image.
        unit: the one that the inputs carry.
    """

    def __init__(self, inputs: Any, steps: int, trials: int | None, channels: int | None) -> None:
        by_path = isinstance(inputs, Mapping)
        given = dict(inputs) if by_path else {} if inputs is None else {"": inputs}
        self._parts = [
            _by_step(f"inputs[{path!r}]" if by_path else "inputs", x, steps, channels) for path, x in given.items()
        ]
        widths = [math.prod(part.shape[2:]) for part in self._parts]
        self.assigned = tuple(zip(given, widths, strict=True)) if by_path else ()
        self.shape = self._parts[0].shape[2:] if given and not by_path else (sum(widths),)
        self.unit = inputs.unit if isinstance(inputs, u.Quantity) else None
        if channels is not None and (by_path or sum(widths) != channels):
            came = "a dict" if by_path else "none" if inputs is None else f"{sum(widths)}"
            raise InputError(
                f"The network takes {channels} input channels, but {came} came. "
                + (f"Give inputs of shape ({steps}, {channels}), or one number." if channels else "Leave inputs out.")
            )
        counts = {part.shape[1] for part in self._parts} - {1}
        counts |= set() if trials is None else {whole_number("trials", trials)}
        if len(counts) > 1:
            raise InputError(f"The inputs and trials disagree on the number of trials: {sorted(counts)}.")
        self.trials = max(counts, default=None)

    def at(self, steps: np.ndarray, trials: int) -> list[np.ndarray]:
        """(steps, trials, channels) arrays, which stand side by side."""
        chosen = (part[steps] if len(part) > 1 else part for part in self._parts)
        return [
            np.broadcast_to(x.reshape(*x.shape[:2], -1), (len(steps), trials, math.prod(x.shape[2:]))) for x in chosen
        ]


def _by_step(name: str, given: Any, steps: int, channels: int | None) -> np.ndarray:
    """(steps or 1, trials, channels, ...)."""
    values = np.asarray(u.get_mantissa(getattr(given, "value", given)))
    if values.dtype.kind not in "biuf" or not values.size or not np.isfinite(values).all():
        raise InputError(f"{name} must be finite numbers, not {np.array2string(values, threshold=6)[:80]}.")
    if values.ndim == 0:
        return np.full((1, 1, channels or 1), values)
    if values.ndim == 1:
        return values.reshape(-1, 1, 1) if steps == values.size != channels else values.reshape(1, 1, -1)
    if len(values) != steps or values.ndim not in (2, 3, 5):
        raise InputError(
            f"{name} must be ({steps}, channels) or ({steps}, trials, channels), with a row for each step of the "
            f"duration, not {values.shape}."
        )
    return values[:, None] if values.ndim == 2 else values
