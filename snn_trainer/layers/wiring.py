"""Initial weights, and the constraints that they obey from then on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError, positive


def checked(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(getattr(values, "value", values))
    if array.shape != shape or array.dtype.kind not in "biuf":
        meaning = " (from, to)" if len(shape) == 2 else ""
        raise InputError(f"{name} must be numbers of shape {shape}{meaning}, not {array.dtype} {array.shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds values that are not finite.")
    return array


def checked_mask(name: str, mask: Any, shape: tuple[int, int]) -> np.ndarray:
    mask = checked(name, mask, shape)
    if not np.isin(mask, (0, 1)).all():
        raise InputError(f"{name} must be True (or 1) where there is a connection, and False (or 0) elsewhere.")
    return mask.astype(bool)


def dale_signs(excitatory: float, size: int) -> np.ndarray:
    if positive("excitatory", excitatory, or_zero=True) > 1:
        raise InputError(f"excitatory is a share of the neurons, from 0 to 1, not {excitatory}.")
    return np.where(np.arange(size) < round(excitatory * size), 1, -1)


def uniform(rng: np.random.Generator, fan_in: int, shape: tuple[int, ...]) -> np.ndarray:
    return rng.uniform(-1, 1, shape) / np.sqrt(fan_in)


def orthogonal(rng: np.random.Generator, size: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((size, size)))
    return q * np.sign(np.diag(r))


def balanced(weights: np.ndarray, signs: np.ndarray | None) -> np.ndarray:
    """Weights with each row's sign, scaled so that excitation and inhibition cancel on average."""
    if signs is None:
        return weights
    excitatory, inhibitory = (signs > 0).sum(), (signs < 0).sum()
    ratio = np.sqrt(inhibitory / excitatory) if excitatory and inhibitory else 1.0
    return np.abs(weights) * np.where(signs > 0, ratio, -1 / ratio)[:, None]


def check_signs(name: str, weights: np.ndarray, signs: np.ndarray | None) -> None:
    if signs is not None and (wrong := np.argwhere(weights * signs[:, None] < 0)).size:
        source, target = wrong[0]
        kind = "excitatory" if signs[source] > 0 else "inhibitory"
        raise InputError(f"{name}[{source}, {target}] is {weights[source, target]:g}, but neuron {source} is {kind}.")


def masked(weights: jax.Array, mask: Any) -> jax.Array:
    return weights if mask is None else jnp.where(mask.value, weights, 0)


def signed(weights: jax.Array, signs: np.ndarray | None) -> jax.Array:
    """Weights that have crossed zero stop at zero."""
    if signs is None:
        return weights
    return jnp.where(signs[:, None] > 0, jnp.maximum(weights, 0), jnp.minimum(weights, 0))
