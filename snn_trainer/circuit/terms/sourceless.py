"""The terms that read no signal: random draws, and the time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import pdtr

from .. import draws
from ..draws import Moment
from .base import Past, Term, static


class Uniform(Term):
    """A draw from [0, 1) for each trial, step and neuron. Terms with the same ``stream`` draw the same."""

    stream: int = static()

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return draws.uniform(self.stream, moment, width)

    def of_draws(self, uniform: jax.Array) -> jax.Array:
        return uniform

    def numbers(self) -> Sequence[int]:
        return (self.stream,)


class Normal(Term):
    """Gaussian noise with the standard deviation ``scale``, drawn as ``Uniform`` is."""

    stream: int = static()
    scale: float = static(default=1.0)

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return self.of_draws(draws.normal(self.stream, moment, width))

    def of_draws(self, normal: jax.Array) -> jax.Array:
        return self.scale * normal

    def numbers(self) -> Sequence[int]:
        return self.stream, int(np.float32(self.scale).view(np.int32))


class PoissonCounts(Term):
    """``weight`` times a Poisson count with this ``mean``, which is read off a draw of ``Uniform``."""

    stream: int = static()
    mean: float = static()
    weight: float = static(default=1.0)

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return self.of_draws(draws.uniform(self.stream, moment, width))

    def of_draws(self, uniform: jax.Array) -> jax.Array:
        fewest, levels = self._levels()
        counts = (uniform[..., None] >= (levels / draws.LEVELS).astype(np.float32)).astype(uniform.dtype).sum(-1)
        return np.float32(self.weight) * (fewest + counts)

    def numbers(self) -> Sequence[int]:
        fewest, levels = self._levels()
        return self.stream, int(np.float32(self.weight).view(np.int32)), fewest, len(levels), *levels.tolist()

    def _levels(self) -> tuple[int, np.ndarray]:
        """The smallest count that can be drawn, and the levels of a draw at which it grows by one."""
        counts = np.arange(int(self.mean + 7 * np.sqrt(self.mean)) + 12)
        levels = np.rint(pdtr(counts, self.mean) * draws.LEVELS).astype(int)
        return int(np.sum(levels == 0)), levels[(levels > 0) & (levels < draws.LEVELS)]


class Clock(Term):
    """The step's number, from 0."""

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return jnp.asarray(moment.times, jnp.float32)[..., None, None]
