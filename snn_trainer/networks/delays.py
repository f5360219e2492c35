"""Delays: in whole steps where they are fixed, and as a filter in time where they are learned.

A learned delay of d steps spreads each spike over the steps k by the triangle ``max(0, s - |k - d|)``, scaled to sum
to 1. Its half-width s starts wide, so that the gradient sees far, and ends at 1, which is linear interpolation.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..cells import Parameter
from ..errors import InputError, positive

DelaySetting = ArrayLike | Parameter
"""In ms: a number, one for each source neuron, or one that is learned."""

_FIRST_SPREAD = 1 / 3  # As a share of the delay's range.
_SHARPENING = 5.0  # The spread falls by exp(-this) over the training.
_MOST_STEPS = 100_000


def checked(name: str, delay: Any) -> float | Parameter:
    """A fixed delay in ms, or a Parameter with both bounds."""
    if isinstance(delay, tuple):
        delay = Parameter(delay)
    elif isinstance(delay, list) or np.ndim(delay) > 0:
        delay = Parameter(np.array(delay), trained=False)
    if not isinstance(delay, Parameter):
        return positive(f"{name}, in ms,", delay.item() if hasattr(delay, "item") else delay, or_zero=True)
    longest = float(np.max(delay.initial))
    is_range = isinstance(delay.initial, tuple)
    low, high = delay.bounds or (delay.initial if is_range else (None, None))
    low = positive(f"The lower bound of {name}", low or 0.0, or_zero=True)
    if high is None:
        high = 2 * longest if delay.trained and not is_range else longest
    if not math.isfinite(high) or (delay.trained and high <= low):
        raise InputError(f"A learned {name} needs a range in ms, such as st.Parameter(5.0, bounds=(0.0, 30.0)).")
    return replace(delay, bounds=(low, float(high)))


def whole_steps(name: str, delay: ArrayLike, dt: float) -> np.ndarray:
    steps = np.asarray(delay, float) / dt
    wrong = ~np.isclose(steps, np.round(steps), rtol=1e-6, atol=1e-6)
    if wrong.any():
        first = steps[wrong][0]
        raise InputError(
            f"{name}={first * dt:g} ms is not a whole number of steps of dt={dt:g} ms. "
            f"Use {math.floor(first) * dt:g} or {math.ceil(first) * dt:g}."
        )
    return np.round(steps).astype(int)


def taps(delay: float | Parameter, dt: float) -> range:
    """The steps back that a delay may read."""
    if isinstance(delay, Parameter):
        low, high = bounds(delay)
        # One more than the longest, so that a delay at its upper bound still has a gradient.
        steps = range(math.floor(low / dt + 1e-6), math.ceil(high / dt - 1e-6) + 2)
    else:
        steps = range(round(delay / dt), round(delay / dt) + 1)
    if steps[-1] > _MOST_STEPS:
        raise InputError(f"A delay may be {_MOST_STEPS} steps at most, not {steps[-1]}. Delays are in ms.")
    return steps


def bounds(delay: Parameter) -> tuple[float, float]:
    """Of a Parameter that ``checked`` returned."""
    low, high = delay.bounds or (0.0, 0.0)
    return low or 0.0, high or 0.0


def kernel(steps: jax.Array, taps: range, progress: ArrayLike) -> jax.Array:
    """(taps, neurons) weights for delays of ``steps``, when the share ``progress`` of the training is done.

    >>> kernel(jnp.array([1.25]), range(4), progress=1.0)[:, 0].tolist()
    [0.0, 0.75, 0.25, 0.0]
    """
    left = jnp.maximum(1 - jnp.asarray(progress, steps.dtype), 0)
    half_width = 1 + _FIRST_SPREAD * (len(taps) - 2) * jnp.expm1(_SHARPENING * left) / math.expm1(_SHARPENING)
    # ms / dt can miss a whole number by a rounding error, which would leak into the next step.
    miss = jax.lax.stop_gradient(steps - jnp.round(steps))
    steps = steps - jnp.where(jnp.abs(miss) < 1e-4, miss, 0)
    offsets = jnp.asarray(taps, steps.dtype)[:, None] - steps
    # Half open, so that a delay of whole steps gets the slope towards the next step and not a kink's.
    inside = (offsets > -half_width) & (offsets <= half_width)
    triangle = jnp.where(inside, half_width - jnp.where(offsets > 0, offsets, -offsets), 0)
    return triangle / triangle.sum(0)
