"""Initial weights, and what turns variables into the weights in effect: masks, signs and quantisation.

``signs`` broadcast against the weights: +1 keeps a weight at or above zero, -1 at or below, and 0 at zero.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from ..errors import InputError, positive, whole_number
from .wiring import Wiring

_AXES = {2: " (from, to)", 3: " (to, from, length)", 4: " (to, from, height, width)"}
_MOST_BITS = 24  # What a float32 can hold.


def checked(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(getattr(values, "value", values))
    if array.shape != shape or array.dtype.kind not in "biuf":
        meaning = _AXES.get(len(shape), "")
        raise InputError(f"{name} must be numbers of shape {shape}{meaning}, not {array.dtype} {array.shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds values that are not finite.")
    return array


def checked_each(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """The same, where one number may stand for all."""
    array = np.asarray(getattr(values, "value", values))
    return checked(name, array if array.ndim else np.full(shape, array), shape)


def checked_mask(name: str, mask: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    mask = checked(name, mask, shape)
    if not np.isin(mask, (0, 1)).all():
        raise InputError(f"{name} must be True (or 1) where there is a connection, and False (or 0) elsewhere.")
    return mask.astype(bool)


def checked_bits(bits: int | None) -> int | None:
    if bits is not None and whole_number("bits", bits, least=2) > _MOST_BITS:
        raise InputError(f"bits must be from 2 to {_MOST_BITS}, or None for weights that are not rounded, not {bits}.")
    return None if bits is None else int(bits)


def check_room(shape: tuple[int, ...], connect: object = None, weights: object = None) -> None:
    """The kernels count weights in 32 bits. The other arguments may make them sparse."""
    if connect is None and not issparse(weights) and math.prod(shape) >= 2**31:
        gibibytes = math.prod(shape) / 2**28
        raise InputError(
            f"Weights of shape {shape} would take {gibibytes:,.1f} GiB; the limit is 8. Use fewer neurons, or "
            "make the projection sparse, with connect=."
        )


def dale_signs(excitatory: float, size: int) -> np.ndarray:
    if positive("excitatory", excitatory, or_zero=True) > 1:
        raise InputError(f"excitatory is a share of the neurons, from 0 to 1, not {excitatory}.")
    return np.where(np.arange(size) < round(excitatory * size), 1, -1)


def uniform(rng: np.random.Generator, fan_in: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    return rng.uniform(-1, 1, shape) / np.sqrt(np.maximum(fan_in, 1))


def orthogonal(rng: np.random.Generator, size: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((size, size)))
    return q * np.sign(np.diag(r))


def balanced(weights: np.ndarray, signs: np.ndarray | None) -> np.ndarray:
    """Weights with their signs, scaled so that excitation and inhibition cancel on average."""
    if signs is None:
        return weights
    excitatory = (signs > 0).sum()
    inhibitory = (signs < 0).sum()
    ratio = np.sqrt(inhibitory / excitatory) if excitatory and inhibitory else 1.0
    return np.abs(weights) * signs * np.where(signs > 0, ratio, 1 / ratio)


def check_signs(name: str, weights: np.ndarray, signs: np.ndarray | None, wiring: Wiring | None = None) -> None:
    """With ``wiring``, there is one weight for each of its synapses."""
    if signs is None:
        return
    signs = np.broadcast_to(signs, weights.shape) if wiring is None else signs[wiring.senders, 0]
    wrong = np.argwhere((weights != 0) & (np.sign(weights.astype(np.float32, copy=False)) != signs))
    if wrong.size:
        first = tuple(wrong[0])
        place = [int(index) for index in (first if wiring is None else wiring.chosen(wrong[0, 0]))]
        source = f"neuron {place[0]}" if len(place) == 2 else f"channel {place[1]}"
        kind = {1: "is excitatory, or opens a conductance", -1: "is inhibitory", 0: "cannot reach this port"}
        raise InputError(f"{name}{place} is {weights[first]:g}, but {source} {kind[signs[first]]}.")


def between_signs(signs: jax.Array | np.ndarray) -> tuple[ArrayLike, ArrayLike]:
    """The bounds at which a weight that has crossed zero stops."""
    where = jnp.where if isinstance(signs, jax.Array) else np.where
    return where(signs < 0, -np.inf, 0), where(signs > 0, np.inf, 0)


def within_mask(mask: jax.Array | np.ndarray) -> tuple[jax.Array, jax.Array]:
    """The bounds that keep a weight at zero where there is no connection."""
    return jnp.where(mask, -np.inf, 0), jnp.where(mask, np.inf, 0)


def quantised(weights: jax.Array, bits: int | None) -> jax.Array:
    """Whole multiples of ``max |w| / (2 ** (bits - 1) - 1)``. The gradient passes as if nothing were rounded.

    >>> quantised(jnp.array([-3.0, 0.4, 1.6]), bits=3).tolist()
    [-3.0, 0.0, 2.0]
    """
    if bits is None:
        return weights
    fixed = stop_gradient(weights)
    largest = jnp.abs(fixed).max(initial=0)
    unit = jnp.where(largest > 0, largest, 1) / (2 ** (bits - 1) - 1)
    return unit * jnp.round(fixed / unit) + (weights - fixed)


def largest(weights: np.ndarray, allowed: np.ndarray, pruned: float) -> np.ndarray:
    """A mask without the share ``pruned`` of the weights: first those that are not allowed, then the smallest."""
    if positive("The share to prune", pruned, or_zero=True) >= 1:
        raise InputError(f"The share to prune must be below 1, such as 0.9 for 90 %, not {pruned}.")
    order = np.argsort(np.where(allowed, np.abs(weights), -1), axis=None, kind="stable")
    kept = allowed.copy()
    kept.flat[order[: round(pruned * weights.size)]] = False
    return kept
