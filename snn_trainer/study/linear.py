"""Linear models, each fitted for several penalties at once.

A model takes standardised (rows, features), their (rows,) classes from 0 on or (rows, K) values, (rows,) weights that
sum to 1, and new rows. For each penalty it gives the new rows' values, or a score for each class.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import cho_factor, cho_solve

_SOFTNESS = 0.5  # The least spread by which a feature is divided, as a share of the median one.

LinearModel = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Sequence[float]], np.ndarray]


def ridge(x: np.ndarray, y: np.ndarray, weights: np.ndarray, new: np.ndarray, penalties: Sequence[float]) -> np.ndarray:
    """Classes are regressed on as one column of 0 and 1 each."""
    y = np.eye(y.max() + 1)[y] if y.ndim == 1 else y
    mean = weights @ y
    return new @ _shrunken_solve(x, weights, x.T @ (weights[:, None] * (y - mean)), penalties) + mean


def discriminant(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, new: np.ndarray, penalties: Sequence[float]
) -> np.ndarray:
    """Fisher's linear discriminant, with the covariance within classes shrunk towards the identity."""
    members = np.eye(y.max() + 1)[y] * weights[:, None]
    priors = members.sum(0)
    means = x.T @ members / priors
    directions = _shrunken_solve(x - means.T[y], weights, means, penalties)
    return new @ directions - (means * directions).sum(1, keepdims=True) / 2 + np.log(priors)


def logistic(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, new: np.ndarray, penalties: Sequence[float]
) -> np.ndarray:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(max_iter=200, warm_start=True)
    found = []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # It is judged as it stands.
        for penalty in penalties:
            strength = {"alpha": penalty} if "alpha" in model.get_params() else {"C": 1 / penalty}  # From 1.10, alpha.
            scores = model.set_params(**strength).fit(x, y, weights).decision_function(new)
            found.append(scores if scores.ndim == 2 else np.c_[-scores, scores] / 2)
    return np.stack(found)


NAMES: dict[LinearModel, str] = {
    discriminant: "a shrunken discriminant",
    ridge: "ridge regression",
    logistic: "logistic regression",
}


def answers(
    model: LinearModel, x: np.ndarray, y: np.ndarray, weights: np.ndarray, new: np.ndarray, penalties: Sequence[float]
) -> np.ndarray:
    """(penalties, new rows, K) from features in one unit, and (rows, K or 1) weights. Unseen classes score -inf."""
    if y.ndim == 2:
        weights = np.where(np.isnan(y), 0, weights)
        if (weights != weights[:, :1]).any():  # Each output is fitted to its own rows.
            columns = [[k] for k in range(y.shape[1])]
            return np.concatenate([answers(model, x, y[:, k], weights[:, k], new, penalties) for k in columns], 2)
    if not (counted := weights[:, 0] > 0).all():
        x, y, weights = x[counted], y[counted], weights[counted]
    if not len(x):
        return np.zeros((len(penalties), len(new), *(y.shape[1:] or (1,))))
    shares = weights[:, 0] / weights[:, 0].sum()
    centre = shares @ x
    # Soft normalisation: a unit that hardly fired here would otherwise swamp the rest once it wakes up.
    spread = np.where(np.ptp(x, axis=0) > 0, x.std(0, dtype=float), 0)
    spread = np.hypot(spread, _SOFTNESS * np.median(spread[spread > 0])) if spread.any() else spread + 1
    x, new = (x - centre) / spread, (new - centre) / spread
    if y.ndim == 2:
        return model(x, y.astype(float), shares, new, penalties)
    seen, numbers = np.unique(y, return_inverse=True)
    scores = np.full((len(penalties), len(new), seen[-1] + 1), -np.inf)
    scores[..., seen] = model(x, numbers, shares, new, penalties) if len(seen) > 1 else 0
    return scores


def _shrunken_solve(x: np.ndarray, weights: np.ndarray, right: np.ndarray, penalties: Sequence[float]) -> np.ndarray:
    """``(xᵀ diag(weights) x + penalty I)⁻¹ right`` for each penalty, through the smaller of the two Gram matrices."""
    x = x * np.sqrt(weights)[:, None]
    is_wide = x.shape[1] > len(x)
    gram = x @ x.T if is_wide else x.T @ x
    given = x @ right if is_wide else right
    found = []
    for penalty in penalties:
        factor = cho_factor(gram + penalty * np.eye(len(gram)), overwrite_a=True, check_finite=False)
        solved = cho_solve(factor, given, check_finite=False)
        found.append((right - x.T @ solved) / penalty if is_wide else solved)
    return np.stack(found)
