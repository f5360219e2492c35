"""A product by a list of synapses."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import InputError
from ..draws import Moment
from ..geometry import Shape
from ..maps import Map, Matrix
from .base import Past, Term, static

_LARGEST_MATRIX = 2**27  # Of those that are written out for NIR, which has no other kind.


@partial(jax.jit, static_argnames="width")
def sparse_product(x: jax.Array, weights: jax.Array, senders: jax.Array, receivers: jax.Array, width: int) -> jax.Array:
    """``result[..., receivers[s]] += x[..., senders[s]] * weights[s]`` for each synapse s. The senders are in order.

    The weights may have a first axis of trials.
    """

    @partial(jax.checkpoint, prevent_cse=False)  # Or else a value for each synapse and trial is kept for the gradient.
    def of_step(x: jax.Array) -> jax.Array:
        sent = x.T.at[senders].get(indices_are_sorted=True, mode="promise_in_bounds")
        return jax.ops.segment_sum(
            sent * (weights[:, None] if weights.ndim < x.ndim else weights.T), receivers, width
        ).T

    return of_step(x) if x.ndim <= 2 else jax.lax.map(of_step, x)


def first_places(neurons: jax.Array, count: int) -> jax.Array:
    """int32 (count + 1,): where each of so many neurons first occurs in a sorted list, and then its length."""
    return jnp.searchsorted(neurons, jnp.arange(count + 1, dtype=jnp.int32)).astype(jnp.int32)


class Sparse(Term):
    """``source @ matrix``, for a matrix that is given by its synapses, in the order of their senders."""

    source: str = static()
    weights: jax.Array  # (synapses,), as are the next two.
    senders: jax.Array
    receivers: jax.Array
    delay: int = static(default=0)
    primitive = "sparse_product"
    gains_from_tiles = False

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        return sparse_product(past(self.delay), self.weights, self.senders, self.receivers, width)

    def matrix(self) -> jax.Array:
        return self.weights[None]

    def table(self, sources: int, targets: int) -> jax.Array:
        """Where each sender's synapses start, and then the receivers."""
        return jnp.concatenate([first_places(self.senders, sources), self.receivers])

    def pairs_without_synapse(self, sources: int, targets: int) -> np.ndarray:
        return np.maximum(targets - np.bincount(self.senders, minlength=sources), 0)

    def as_products(self) -> list[Term]:
        return [self]

    def fan_out(self, present: np.ndarray, sources: int, targets: int) -> np.ndarray:
        return np.bincount(np.asarray(self.senders)[present], minlength=sources)

    def maps(self, shape: Shape, width: int) -> list[tuple[Map, ...]]:
        sources = int(np.prod(shape))
        if sources * width > _LARGEST_MATRIX:
            raise InputError(
                f"NIR holds weights as full matrices, and one of {sources} x {width} is past the limit of "
                f"{_LARGEST_MATRIX:,} entries. The C++ export keeps a projection sparse."
            )
        matrix = np.zeros((sources, width))
        np.add.at(matrix, (np.asarray(self.senders), np.asarray(self.receivers)), np.asarray(self.weights))
        return [(Matrix(matrix),)]
