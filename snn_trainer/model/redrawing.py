"""New first weights for a user's network, whose own code drew them in a way that cannot be called again.

Values that were drawn independently from one distribution are, in another order, just as good a draw.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ..errors import InputError
from ..networks.part import Bounds

_SHUFFLES = 32  # With which a matrix is compared.
_DEVIATIONS = 7.0
_SIDE = 256  # The most rows and columns that are looked at.


def reshuffle(trained: Mapping[str, Any], seed: int, imposed: Iterable[Bounds]) -> None:
    """Deal each trained matrix's values anew. Zeros, and the signs that are imposed, stay where they are."""
    rng = np.random.default_rng(seed)
    signed = {id(bounds.variable) for bounds in imposed if bounds.is_sign}
    dealt = {}
    for path, variable in trained.items():
        values = np.asarray(variable.value)
        if values.ndim > 1:
            signs = np.sign(values) if id(variable) in signed else 1
            matrix = (values * signs).reshape(-1, values.shape[-1])
            if _has_structure(matrix[:_SIDE, :_SIDE].astype(float)):
                raise InputError(
                    f"The first values of net.{path} were not drawn one by one, as those of an orthogonal matrix are "
                    "not, so only the network's own code can draw them again. Build it anew, with a new Trainer."
                )
            dealt[path] = (_shuffled(matrix, rng).reshape(values.shape) * signs).astype(values.dtype)
    if all(np.array_equal(values, trained[path].value) for path, values in dealt.items()):
        raise InputError("This network has no trained matrix whose values differ, so no seed gives it other weights.")
    for path, values in dealt.items():
        trained[path].value = jax.device_put(values)


def _shuffled(matrix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    dealt = matrix.copy()
    dealt[matrix != 0] = rng.permutation(matrix[matrix != 0])
    return dealt


def _has_structure(matrix: np.ndarray) -> bool:
    rng = np.random.default_rng(0)
    others = np.array([_features(_shuffled(matrix, rng)) for _ in range(_SHUFFLES)])
    spread = others.std(0) + 1e-9 * np.abs(others).max(0)
    return bool((np.abs(_features(matrix) - others.mean(0)) > _DEVIATIONS * spread).any())


def _features(matrix: np.ndarray) -> list[float]:
    """How rows and columns differ, the diagonal, how alike neighbours are, and how far it is from orthogonal."""
    gram = matrix.T @ matrix if len(matrix) >= matrix.shape[1] else matrix @ matrix.T
    lines = [np.std(values.mean(axis)) for values in (matrix, np.abs(matrix)) for axis in (0, 1)]
    neighbours = np.sum(matrix[1:] * matrix[:-1]) + np.sum(matrix[:, 1:] * matrix[:, :-1])
    overlap = np.linalg.norm(gram - np.diag(np.diag(gram))) / (np.trace(gram) or 1)
    return [*lines, np.trace(matrix), neighbours, np.log(overlap + 1e-6)]
