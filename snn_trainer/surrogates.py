"""Spike functions: a step going forward, a smooth slope going backward.

Each takes the distance from threshold, and gives 1 where it is above 0. ``height`` is the slope at the threshold,
and ``width`` the distance over which the slope falls away.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from .errors import positive

__all__ = ["Arctan", "Exponential", "FastSigmoid", "Gaussian", "Sigmoid", "Surrogate", "Triangle"]


@dataclass(frozen=True)
class Surrogate(ABC):
    """Subclass this and write ``shape`` for a surrogate of your own.

    >>> class Box(Surrogate):
    ...     def shape(self, x):
    ...         return jnp.where(x < 1, 1.0, 0.0)
    >>> spike, slope = jax.value_and_grad(Box(width=0.5, height=2.0))(-0.25)
    >>> float(spike), float(slope)
    (0.0, 2.0)
    """

    width: float = 0.2
    height: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", positive("width", self.width))
        object.__setattr__(self, "height", positive("height", self.height))

    @abstractmethod
    def shape(self, x: jax.Array) -> jax.Array:
        """The slope at ``x`` >= 0 widths from the threshold; 1 at 0."""

    def __call__(self, distance: jax.Array) -> jax.Array:
        return _spike(self, jnp.asarray(distance))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _spike(surrogate: Surrogate, distance: jax.Array) -> jax.Array:
    return (distance > 0).astype(distance.dtype)


@_spike.defjvp
def _spike_jvp(surrogate: Surrogate, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (distance,) = primals
    (tangent,) = tangents
    slope = surrogate.height * surrogate.shape(jnp.abs(distance) * (1 / surrogate.width))
    return _spike(surrogate, distance), slope * tangent


@dataclass(frozen=True)
class Exponential(Surrogate):
    """``exp(-x)`` (Shrestha and Orchard, 2018).

    >>> round(float(Exponential().shape(1.0)), 3)
    0.368
    """

    def shape(self, x: jax.Array) -> jax.Array:
        return jnp.exp(-x)


@dataclass(frozen=True)
class FastSigmoid(Surrogate):
    """``1 / (1 + x)²`` (Zenke and Ganguli, 2018).

    >>> round(float(FastSigmoid().shape(1.0)), 3)
    0.25
    """

    def shape(self, x: jax.Array) -> jax.Array:
        return 1 / (1 + x) ** 2


@dataclass(frozen=True)
class Arctan(Surrogate):
    """``1 / (1 + x²)``.

    >>> round(float(Arctan().shape(1.0)), 3)
    0.5
    """

    def shape(self, x: jax.Array) -> jax.Array:
        return 1 / (1 + x * x)


@dataclass(frozen=True)
class Sigmoid(Surrogate):
    """``4 σ(x) σ(-x)``.

    >>> round(float(Sigmoid().shape(1.0)), 3)
    0.786
    """

    def shape(self, x: jax.Array) -> jax.Array:
        decay = jnp.exp(-x)
        return 4 * decay / (1 + decay) ** 2


@dataclass(frozen=True)
class Gaussian(Surrogate):
    """``exp(-x² / 2)``.

    >>> round(float(Gaussian().shape(1.0)), 3)
    0.607
    """

    def shape(self, x: jax.Array) -> jax.Array:
        return jnp.exp(-0.5 * x * x)


@dataclass(frozen=True)
class Triangle(Surrogate):
    """``max(0, 1 - x)``. Neurons further than ``width`` from threshold get no gradient, which can stall learning.

    >>> float(Triangle().shape(0.25))
    0.75
    """

    width: float = 1.0

    def shape(self, x: jax.Array) -> jax.Array:
        return jnp.maximum(0.0, 1 - x)
