"""Turning values into spikes. Each encoder returns uint8 (T, N, F), ready for ``Trials``.

Images may stand in place of F, as (H, W) or (C, H, W). They come out flat in that order, as ``Conv`` takes them.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .errors import InputError, positive, whole_number
from .trials.checks import as_numbers, is_per_trial_list
from .trials.limits import check_size

__all__ = ["delta", "latency", "rate"]


def rate(values: ArrayLike, steps: int | None = None, *, max_rate: float, dt: float, seed: int = 0) -> np.ndarray:
    """Spike at each step with probability ``value * max_rate * dt / 1000``.

    Args:
        values: from 0 to 1. (N, F) to hold for ``steps`` steps, or (T, N, F) to follow over time.
        max_rate: the rate in Hz that a value of 1 gives.
        dt: milliseconds in a step.

    Example:
        >>> rate([[0.0, 1.0]], 3, max_rate=1000, dt=1).sum(0)
        array([[0, 3]], dtype=uint64)
    """
    array = _unit_range(values)
    peak = positive("max_rate", max_rate) * positive("dt", dt) / 1000
    if peak > 1 + 1e-9:
        raise InputError(
            f"max_rate={max_rate} Hz is more than a spike a step; at dt={dt} ms the most is {1000 / dt:g}."
        )
    array = _flat(array, 2 if steps is None else 1, "rate takes (N, F) values with steps=, or (T, N, F) without")
    shape = array.shape if steps is None else (whole_number("steps", steps), *array.shape)
    spikes = _zeros(shape)
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    for step, chance in enumerate(np.broadcast_to(array * peak, shape)):
        spikes[step] = rng.random(chance.shape) < chance
    return spikes


def latency(values: ArrayLike, steps: int, *, threshold: float | None = None) -> np.ndarray:
    """One spike a channel, earlier for larger values: at step ``round((1 - value) * (steps - 1))``.

    Args:
        values: (N, F), from 0 to 1.
        threshold: values at or below it give no spike. By default all do.

    Example:
        >>> latency([[1.0, 0.5, 0.0]], 5).argmax(0)
        array([[0, 2, 4]])
    """
    array = _flat(_unit_range(values), 1, "latency takes (N, F) values")
    spikes = _zeros((whole_number("steps", steps), *array.shape))
    if threshold is not None and positive("threshold", threshold, or_zero=True) >= 1:
        raise InputError(f"threshold must be below 1, or nothing spikes; it is {threshold}.")
    trial, channel = np.nonzero(array > (-1 if threshold is None else threshold))
    spikes[np.rint((1 - array[trial, channel]) * (steps - 1)).astype(int), trial, channel] = 1
    return spikes


def delta(signal: Any, threshold: float) -> Any:
    """Spike each time the signal has moved ``threshold`` from the level of its last spike.

    The level starts at the first value. A step counts every threshold crossed, so that
    ``signal[0] + threshold * cumsum(up - down)`` stays within ``threshold`` of the signal.

    Args:
        signal: (T, N, F), or a list of one (T_i, F) array a trial, which gives a list.

    Returns:
        Counts on 2 F channels: F that rise, then F that fall.

    Example:
        >>> delta([np.array([[0.0], [0.25], [0.1]])], 0.1)[0].tolist()
        [[0, 0], [2, 0], [0, 1]]
    """
    threshold = positive("threshold", threshold)
    if is_per_trial_list(signal):
        rule = "A list of signals holds one (steps, channels) array a trial"
        if len(signal) == 0:
            raise InputError(f"{rule}; this one is empty.")
        return [_crossings(_flat(_finite("signal", trial), 1, rule), threshold) for trial in signal]
    array = _flat(_finite("signal", signal), 2, "delta takes a (T, N, F) signal or a list of (T_i, F)")
    return _crossings(array, threshold)


def _flat(array: np.ndarray, leading: int, rule: str) -> np.ndarray:
    """``array`` with the channels or the image that follow its ``leading`` axes as one axis."""
    if not 1 <= array.ndim - leading <= 3:
        raise InputError(f"{rule}, where F may be an image, (H, W) or (C, H, W). These are {array.shape}.")
    return array.reshape(*array.shape[:leading], -1)


def _crossings(signal: np.ndarray, threshold: float) -> np.ndarray:
    spikes = _zeros((*signal.shape[:-1], 2 * signal.shape[-1]))
    level = np.zeros(signal.shape[1:])
    for step, height in enumerate((signal - signal[0]) / threshold):
        # Rounding lets 0.3 be three thresholds of 0.1.
        crossed = np.trunc(np.round(height - level, 9))
        if np.abs(crossed).max() > 255:
            raise InputError(
                f"At step {step} the signal moves by {np.abs(crossed).max():.0f} thresholds; a step holds at most 255 "
                "spikes. Raise the threshold."
            )
        level += crossed
        spikes[step] = np.concatenate([np.maximum(crossed, 0), np.maximum(-crossed, 0)], axis=-1)
    return spikes


def _finite(name: str, values: ArrayLike) -> np.ndarray:
    array = as_numbers(name, values).astype(np.float64)
    if array.size == 0:
        raise InputError(f"{name} of shape {array.shape} is empty.")
    _refuse(name, array, ~np.isfinite(array), "It must be finite.")
    return array


def _unit_range(values: ArrayLike) -> np.ndarray:
    array = _finite("values", values)
    _refuse("values", array, (array < 0) | (array > 1), "Scale the values to lie from 0 to 1.")
    return array


def _refuse(name: str, array: np.ndarray, bad: np.ndarray, advice: str) -> None:
    if bad.any():
        index = np.argwhere(bad)[0].tolist()
        raise InputError(f"{name}{index} is {array[tuple(index)]}. {advice}")


def _zeros(shape: tuple[int, ...]) -> np.ndarray:
    check_size("Spikes", shape, np.uint8, "Encode the trials in parts, and join them with Trials.save_parts.")
    return np.zeros(shape, np.uint8)
