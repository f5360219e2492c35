"""Signs and masks, held on a user's own weights."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...errors import InputError


class Constraints:
    """Args:

    trained: the TrainVars, by attribute path.
    signs: by pattern of path, +1, -1 or 0 (free): one number, one for each source neuron (a row), or one a weight.
    masks: by pattern of path, an array of the weights' shape that is false or 0 where there is no connection.
    """

    def __init__(
        self, trained: Mapping[str, Any], signs: Mapping[str, Any] | None, masks: Mapping[str, Any] | None
    ) -> None:
        self._signs = [(match[0], _signs(*match[1:])) for match in _matches("signs", signs, trained)]
        self._masks = [(match[0], _mask(*match[1:])) for match in _matches("masks", masks, trained)]

    def impose(self) -> None:
        """At the start, a weight of the wrong sign is mirrored. Clipping would lose half of the connections."""
        for variable, signs in self._signs:
            variable.value = jnp.where(variable.value * signs < 0, -variable.value, variable.value)
        self.hold()

    def hold(self) -> None:
        """After an update, a weight that has crossed zero stops there."""
        for variable, signs in self._signs:
            variable.value = jnp.where(variable.value * signs < 0, 0, variable.value)
        for variable, mask in self._masks:
            variable.value = jnp.where(mask, variable.value, 0)


def _matches(
    argument: str, given: Mapping[str, Any] | None, trained: Mapping[str, Any]
) -> Iterator[tuple[Any, str, np.ndarray, tuple[int, ...]]]:
    """Each variable that a pattern names, with a label for messages, the values and its shape."""
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f'{argument} must be a dict by attribute path, such as {{"recurrent.W": ...}}, not {given!r}.')
    for pattern, values in (given or {}).items():
        paths = [path for path in trained if path == pattern or fnmatchcase(path, str(pattern))]
        if not paths:
            raise InputError(f"{argument}: {pattern!r} matches no train var. There are {', '.join(trained)}.")
        for path in paths:
            yield trained[path], f"{argument}[{pattern!r}], for net.{path},", np.asarray(values), trained[path].shape


def _signs(label: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.dtype == bool or not np.isin(values, (-1, 0, 1)).all():
        raise InputError(f"{label} must hold only +1, -1, and 0 for a free sign.")
    if values.ndim == 1 and len(shape) == 2:
        values = values[:, None]
    if values.ndim and (
        values.ndim != len(shape) or any(n not in (1, m) for n, m in zip(values.shape, shape, strict=True))
    ):
        raise InputError(
            f"{label} must be one sign, one for each of its {shape[0]} rows, or {shape}, not {values.shape}."
        )
    return values.astype(np.int8)


def _mask(label: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape != shape:
        raise InputError(f"{label} must have the weights' shape {shape}, not {values.shape}.")
    if not np.isin(values, (0, 1)).all():
        raise InputError(f"{label} must hold only 0 and 1, or booleans.")
    return values.astype(bool)
