"""Dropout and noise as a hash of (trial's key, layer, step, neuron).

Nothing is stored or carried, so the draws are the same on every back end, in every chunk and on any number of
devices. templates/draws.h is the same hash in C++.
"""

import jax
import jax.numpy as jnp
import numpy as np

from .chain import Span

LEVELS = 2**24
_GOLDEN = np.uint32(0x9E3779B9)


def dropout_level(rate: float) -> int:
    """Draws below this are dropped."""
    return min(round(rate * LEVELS), LEVELS - 1)


def dropped(values: jax.Array, rate: float, position: int, span: Span) -> jax.Array:
    level = dropout_level(rate)
    keep = _bits(2 * position, span, values.shape[-1]) >> 8 >= level
    return jnp.where(keep, values * (LEVELS / (LEVELS - level)), 0)


def normal(position: int, span: Span, size: int) -> jax.Array:
    """Standard normal (steps, B, size), by Box and Muller's method."""
    bits = _bits(2 * position + 1, span, size)
    radius, angle = (((b >> 8) + 1).astype(jnp.float32) / LEVELS for b in (bits, _mix(bits)))
    return jnp.sqrt(-2 * jnp.log(radius)) * jnp.sin(np.pi * (angle - 0.5))


def _bits(stream: int, span: Span, size: int) -> jax.Array:
    row = _mix(span.keys ^ _mix(span.times().astype(jnp.uint32) * _GOLDEN + np.uint32(stream))[:, None])
    return _mix(row[..., None] + jnp.arange(size, dtype=jnp.uint32) * _GOLDEN)


def _mix(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)
