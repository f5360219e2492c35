"""Holding trained variables within their bounds, and the bounds of the signs and masks that a Trainer is given."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..networks.part import Bounds
from ..networks.weights import within_mask

ByPath = Mapping[str, ArrayLike]
"""Arrays by pattern of attribute path."""


def imposed(
    trained: Mapping[str, Any], signs: ByPath | None, masks: ByPath | None, plastic: Collection[int]
) -> list[Bounds]:
    """The bounds that hold these signs and masks. A weight of the wrong sign is mirrored now: clipping would lose it.

    Args:
        trained: the TrainVars, by attribute path.
        signs: +1, -1 or 0 (free): one number, one for each source neuron (a row), or one a weight.
        masks: arrays of the weights' shape that are false or 0 where there is no connection.
        plastic: the ids of the variables from which plastic weights start.
    """
    signed = [(match[0], _signs(*match[1:])) for match in _matches("signs", signs, trained)]
    masked = [(match[0], _mask(*match[1:])) for match in _matches("masks", masks, trained)]
    if any(id(variable) in plastic for variable, _ in (*signed, *masked)):
        raise InputError(
            "signs and masks act after each update, and so would not hold plastic weights within a trial. Give the "
            "projection a mask, or its source excitatory=."
        )
    for variable, own in signed:
        variable.value = jnp.where(variable.value * own < 0, -variable.value, variable.value)
    bounds = [
        Bounds(variable, np.where(own > 0, 0, -np.inf), np.where(own < 0, 0, np.inf), True) for variable, own in signed
    ]
    bounds += [Bounds(variable, *within_mask(mask)) for variable, mask in masked]
    hold(bounds)
    return bounds


def hold(bounds: Iterable[Bounds]) -> None:
    for variable, low, high, *_ in bounds:
        variable.value = jnp.clip(variable.value, low, high).astype(variable.dtype)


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
