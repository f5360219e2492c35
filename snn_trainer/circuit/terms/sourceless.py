"""The terms that read no signal: random draws, and the time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .. import draws
from ..draws import Moment
from .base import Past, Term, static


class Uniform(Term):
    """A draw from [0, 1) for each trial, step and neuron. Terms with the same ``stream`` draw the same."""

    stream: int = static()

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return draws.uniform(self.stream, moment, width)

    def numbers(self) -> Sequence[int]:
        return (self.stream,)


class Normal(Term):
    """Gaussian noise with the standard deviation ``scale``, drawn as ``Uniform`` is."""

    stream: int = static()
    scale: float = static(default=1.0)

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return self.scale * draws.normal(self.stream, moment, width)

    def numbers(self) -> Sequence[int]:
        return self.stream, int(np.float32(self.scale).view(np.int32))


class Clock(Term):
    """The step's number, from 0."""

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return jnp.asarray(moment.times, jnp.float32)[..., None, None]
