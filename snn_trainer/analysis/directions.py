"""The leading direction of population activity, which can sit inside a loss."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from ..errors import InputError, positive
from ..masks import check_weights, flags

# Each squaring doubles the power, so this many tell apart any two variances that float64 can.
_MOST_SQUARINGS = 60


def leading_direction(activity: ArrayLike, mask: ArrayLike | None = None, tol: float = 1e-6) -> jax.Array:
    """The first principal direction of the masked steps: the unit vector along which they vary most.

    It is the leading eigenvector of the covariance C, found by power iteration with repeated squaring
    (C, C², C⁴, ...), which needs few rounds even when the two largest variances are close. The gradient comes from
    the eigenvector equation, not from the rounds, so it works under ``jit``, ``vmap`` and ``grad``.

    Args:
        activity: (T, B, H), or any (..., H): spikes, voltages or outputs.
        mask: (T, B), the steps to use or their weights in C, such as ``window.mask(batch)``. Steps without weight may
            hold NaN. Default: all.
        tol: the iteration stops when the other directions hold less than this share of the iterate, which also
            bounds the result's error.

    Returns:
        (H,) of length 1, whose entry of largest magnitude is positive. Where there is no single answer the value and
        gradient stay finite: activity that never varies gives the first axis, and a tie gives one of the tied
        directions; both have zero gradient.

    Example:
        >>> points = jnp.array([[[-3.0, -4.0]], [[0.0, 0.0]], [[3.0, 4.0]]])
        >>> [round(float(entry), 3) for entry in leading_direction(points)]
        [0.6, 0.8]
    """
    tol = positive("tol", tol)
    if tol >= 0.5:
        raise InputError(f"tol is the error allowed in a unit vector, so it must be well below 0.5, not {tol}.")
    activity = jnp.asarray(activity)
    if activity.ndim < 2 or activity.size == 0:
        raise InputError(f"activity must be (steps, trials, neurons) and not empty, but has shape {activity.shape}.")
    mask = jnp.ones(activity.shape[:-1], bool) if mask is None else jnp.asarray(mask)
    if mask.shape != activity.shape[:-1]:
        raise InputError(
            f"mask must have shape {activity.shape[:-1]}, a flag or weight for each step of activity {activity.shape}, "
            f"not {mask.shape}. Use window.mask(batch), or window.scored(batch) where that is by output."
        )
    if not isinstance(mask, jax.core.Tracer):
        check_weights(mask)
    samples = activity.reshape(-1, activity.shape[-1]).astype(jnp.promote_types(activity.dtype, jnp.float32))
    return _leading_eigenvector(_scatter(samples, mask.reshape(-1, 1)), tol)[0]


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    # GPUs otherwise multiply with 10-bit mantissas, which no tolerance near 1e-6 survives.
    return jnp.matmul(a, b, precision="highest")


def _scatter(samples: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted covariance of the rows, up to a factor that keeps it from overflow and underflow."""
    chosen = flags(weights)
    weights = weights.astype(samples.dtype)
    # Select before subtracting: a NaN outside the mask would otherwise reach the gradient.
    samples = jnp.where(chosen, samples, 0)
    # Measured from one of its own rows, constant activity is exactly zero; a rounded mean would leave noise.
    samples = jnp.where(chosen, samples - samples[jnp.argmax(chosen)], 0)
    mean = (weights * samples).sum(0) / jnp.where(chosen.any(), weights.sum(), 1)
    centred = jnp.sqrt(weights) * (samples - mean)
    size = jax.lax.stop_gradient(jnp.abs(centred).max())
    centred = centred / jnp.where(size > 0, size, 1)
    return _product(centred.T, centred)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _leading_eigenvector(scatter: jax.Array, tol: float) -> tuple[jax.Array, jax.Array]:
    """The eigenvector, and 1 where it is the only answer, else 0."""
    tol = max(tol, 32 * float(jnp.finfo(scatter.dtype).eps))

    def others_share(power: jax.Array) -> jax.Array:
        # With trace 1, the squared eigenvalues sum to 1 only when one of them is all that is left.
        return 1 - jnp.sum(power * power)

    def square(state: tuple[jax.Array, int]) -> tuple[jax.Array, int]:
        power = _product(state[0], state[0])
        return power / jnp.trace(power), state[1] + 1

    flat = jnp.trace(scatter) == 0
    first_axis = jnp.zeros_like(scatter).at[0, 0].set(1)
    start = jnp.where(flat, first_axis, scatter / jnp.where(flat, 1, jnp.trace(scatter)))
    power, _ = jax.lax.while_loop(
        lambda state: (others_share(state[0]) > tol) & (state[1] < _MOST_SQUARINGS), square, (start, 0)
    )
    # The iterate is now v vᵀ. The column with the largest diagonal is v times v's largest entry, which fixes the sign.
    vector = _product(power, power[:, jnp.argmax(jnp.diagonal(power))])
    unique = ~flat & (others_share(power) <= max(tol, 0.25))
    return vector / jnp.linalg.norm(vector), unique.astype(scatter.dtype)


@_leading_eigenvector.defjvp
def _tangent(tol: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    """Differentiating C v = λ v gives (λ - C) dv = dC v in the space at right angles to v."""
    (scatter,) = primals
    (change,) = tangents
    vector, unique = _leading_eigenvector(scatter, tol)
    value = jnp.where(unique, _product(vector, _product(scatter, vector)), 1)
    identity = jnp.eye(len(vector), dtype=vector.dtype)
    # Adding v vᵀ makes the matrix invertible along v; the small ridge does so when the gap is lost in rounding.
    ridge = 8 * jnp.finfo(vector.dtype).eps
    system = (1 + ridge) * identity - unique * scatter / value + jnp.outer(vector, vector)
    push = _product(change, vector) / value
    turn = jnp.linalg.solve(system, push - vector * _product(vector, push))
    return (vector, unique), (unique * turn, jnp.zeros_like(unique))
