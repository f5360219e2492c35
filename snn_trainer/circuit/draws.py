"""Random draws as a hash of (trial's key, stream, step, neuron).

Nothing is stored or carried, so the draws are the same on every back end, in every chunk and on any number of
devices. terms/sourceless.h is the same hash in C++.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

LEVELS = 2**24
_GOLDEN = np.uint32(0x9E3779B9)


class Moment(NamedTuple):
    """One step, or several, of a batch of trials."""

    times: jax.Array  # int32, () or (T,): steps since the trials began.
    keys: jax.Array  # uint32 (B,), which seed each trial's draws.


def dropout_level(rate: float) -> int:
    """Uniform draws below ``dropout_level(rate) / LEVELS`` are dropped."""
    return min(round(rate * LEVELS), LEVELS - 1)


def uniform(stream: int, moment: Moment, width: int) -> jax.Array:
    """Multiples of ``1 / LEVELS`` in [0, 1), of shape (..., B, width)."""
    return (bits(stream, moment, width) >> 8).astype(jnp.float32) / LEVELS


def normal(stream: int, moment: Moment, width: int) -> jax.Array:
    """Standard normal (..., B, width), by Box and Muller's method."""
    first = bits(stream, moment, width)
    radius, angle = (((word >> 8) + 1).astype(jnp.float32) / LEVELS for word in (first, _mix(first)))
    return jnp.sqrt(-2 * jnp.log(radius)) * jnp.sin(np.pi * (angle - 0.5))


def bits(stream: int, moment: Moment, width: int) -> jax.Array:
    """uint32 (..., B, width)."""
    step = _mix(jnp.asarray(moment.times).astype(jnp.uint32) * _GOLDEN + np.uint32(stream))
    row = _mix(moment.keys ^ step[..., None])
    return _mix(row[..., None] + jnp.arange(width, dtype=jnp.uint32) * _GOLDEN)


def _mix(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)
