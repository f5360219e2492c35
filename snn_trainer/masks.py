"""What a mask means, for the trials, the Trainer, studies and plots alike.

A mask is (T, N), or (T, N, K) by output. It holds flags or weights, and 0 leaves an entry out. So does NaN in a
target. The functions that take ``Any`` work on NumPy and JAX arrays alike, and nothing here imports JAX.
"""

from typing import Any

import numpy as np

from .errors import InputError


def is_plain(mask: np.ndarray | None) -> bool:
    """Whether the mask says no more than which steps count."""
    return mask is None or (mask.ndim == 2 and mask.dtype == bool)


def check_weights(mask: Any) -> None:
    weights = np.asarray(mask)
    if weights.dtype != bool and (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise InputError(f"The weights of a mask must be finite and at least 0, but one is {weights[bad][0]}.")


def simplest(mask: np.ndarray) -> np.ndarray:
    """Flags in place of weights that are all 0 or 1."""
    return mask.astype(bool, copy=False) if mask.dtype == bool or ((mask == 0) | (mask == 1)).all() else mask


def by_output(mask: Any) -> Any:
    """(T, N, K), or (T, N, 1) where all outputs share the mask."""
    return mask if mask.ndim == 3 else mask[..., None]


def flags(mask: Any) -> Any:
    """Bool of the same shape: where there is any weight."""
    return mask if mask.dtype == bool else mask != 0


def labelled_steps(mask: Any) -> Any:
    """Bool (T, N): where some output has weight."""
    return flags(mask) if mask.ndim == 2 else flags(mask).any(2)


def within(mask: Any, inside: Any) -> Any:
    """The mask, with no weight where the bool ``inside`` is False. If only one is by output, the result is too."""
    if max(mask.ndim, inside.ndim) == 3:
        mask, inside = by_output(mask), by_output(inside)
    return mask & inside if mask.dtype == bool else mask * inside


def scored_steps(mask: Any, targets: Any, per_step: bool) -> Any:
    """Bool (T, N): where some output has both weight and a target that is not NaN."""
    if targets is None or np.dtype(targets.dtype).kind in "biu":
        return labelled_steps(mask)
    known = targets == targets
    known = known if per_step else known[None]
    return labelled_steps(within(flags(mask), known if mask.ndim == 3 else labelled_steps(known)))


def mean_weight(mask: Any) -> Any:
    """(N, K) or (N, 1): what each output weighs once its window is reduced to one value. Flags stay flags."""
    mask = by_output(mask)
    return mask.any(0) if mask.dtype == bool else mask.sum(0) / flags(mask).sum(0).clip(1)


def window_means(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(N, K): the weighted mean over time of (T, N, K) values, or 0 where nothing has weight."""
    mask = by_output(mask)
    total = mask.sum(0, dtype=float)
    return (np.where(flags(mask), values, 0) * mask).sum(0, dtype=float) / np.where(total > 0, total, 1)


def trial_weights(mask: np.ndarray) -> np.ndarray:
    """(N, K) or (N, 1), for one answer a trial. Trials count alike, so each one's heaviest output weighs 1."""
    weights = mean_weight(mask).astype(float)
    most = weights.max(1, keepdims=True)
    return weights / np.where(most > 0, most, 1)


def column_moments(values: np.ndarray, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and variance of each column of (rows, K) values, without NaN. Both are 0 for an empty one.

    The variance of a constant column is exactly 0. ``weights`` are (rows, K) or (rows, 1).
    """
    if not len(values):
        return np.zeros(values.shape[1]), np.zeros(values.shape[1])
    weights = _known(values, weights)
    values = np.where(weights > 0, values, 0).astype(float)
    origin = values[(weights > 0).argmax(0), np.arange(values.shape[1])]
    mean = window_means((values - origin)[:, None], weights[:, None])[0]
    return origin + mean, window_means((values - origin - mean)[:, None] ** 2, weights[:, None])[0]


def r_squared(answers: np.ndarray, true: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The weighted R² of (rows, K) answers, averaged over the columns whose targets vary. NaN if none does."""
    weights = _known(true, weights)
    variances = column_moments(true, weights)[1]
    varies = variances != 0
    if not varies.any():
        return float("nan")
    answers, true = (np.where(weights > 0, x, 0).astype(float) for x in (answers, true))
    errors = window_means((answers - true)[:, None] ** 2, weights[:, None])[0]
    return float(np.mean(1 - errors[varies] / variances[varies]))


def _known(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    return np.where(np.isnan(values), 0.0, 1.0 if weights is None else weights)
