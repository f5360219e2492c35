"""A product by a matrix."""

import jax
import jax.numpy as jnp
import numpy as np

from ..draws import Moment
from ..geometry import Shape
from ..maps import Map, Matrix
from .base import EXACT, Past, Term, static


class Dense(Term):
    """``source @ weights``, with weights (from, to).

    With ``senders``, the target is in equal parts, each fed by those source neurons alone. The other weights are zero.
    """

    source: str = static()
    weights: jax.Array
    delay: int = static(default=0)
    senders: tuple[tuple[int, ...], ...] = static(default=())
    primitive = "dot_general"

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return jnp.matmul(past(self.delay), self.weights, precision=EXACT)

    def synapses(self) -> np.ndarray:
        if not self.senders:
            return super().synapses()
        is_read = np.column_stack([np.isin(np.arange(len(self.weights)), own) for own in self.senders])
        return is_read.repeat(self.weights.shape[1] // len(self.senders), axis=1)

    def as_products(self) -> list[Term]:
        return [self]

    def fan_out(self, present: np.ndarray, sources: int, targets: int) -> np.ndarray:
        return present.sum(1)

    def maps(self, shape: Shape, width: int) -> list[tuple[Map, ...]]:
        return [(Matrix(np.asarray(self.weights, float)),)]
