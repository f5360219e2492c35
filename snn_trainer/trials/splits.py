"""Choosing which trials to hold out."""

from typing import Any

import numpy as np

from ..errors import InputError, positive, whole_number
from .checks import as_array


def held_out(trials: int, labels: np.ndarray | None, fraction: float, seed: int, groups: Any) -> np.ndarray:
    """Bool (N,): about ``fraction`` of each class, or whole groups that add up to about that share."""
    if positive("fraction", fraction) >= 1:
        raise InputError(f"fraction is the share of trials to hold out and must be below 1, not {fraction}.")
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    if trials < 2:
        raise InputError("One trial cannot be split.")
    if groups is not None:
        group = _group_numbers(groups, trials)
        order = rng.permutation(group.max() + 1)
        sizes = np.cumsum(np.bincount(group)[order])[:-1]
        return np.isin(group, order[: np.abs(sizes - fraction * trials).argmin() + 1])
    stratum = _strata(trials, labels)
    sizes = np.bincount(stratum)
    wanted = min(max(round(fraction * trials), 1), trials - 1)
    # Each class gets its share rounded down, and the largest remainders get one more. A class gives up its
    # last trial only when no other class can.
    quota = np.floor(sizes * wanted / trials).astype(int)
    remainder = sizes * wanted / trials - quota
    order = np.lexsort((rng.random(len(sizes)), -remainder, quota + 1 >= sizes))
    quota[order[: wanted - quota.sum()]] += 1
    by_class = _shuffled_within(stratum, rng)
    rank = np.arange(trials) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    chosen = np.zeros(trials, bool)
    chosen[by_class] = rank < np.repeat(quota, sizes)
    return chosen


def fold_numbers(trials: int, labels: np.ndarray | None, k: int, seed: int) -> np.ndarray:
    """Each trial's fold. Dealing the trials class by class balances both the folds' sizes and their classes."""
    if whole_number("k", k, least=2) > trials:
        raise InputError(f"{trials} trials cannot make {k} folds.")
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    fold = np.empty(trials, int)
    fold[_shuffled_within(_strata(trials, labels), rng)] = np.arange(trials) % k
    return fold


def _strata(trials: int, labels: np.ndarray | None) -> np.ndarray:
    return np.zeros(trials, int) if labels is None else np.unique(labels, return_inverse=True)[1]


def _shuffled_within(stratum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.lexsort((rng.random(len(stratum)), stratum))


def _group_numbers(groups: Any, trials: int) -> np.ndarray:
    array = as_array("groups", groups)
    if array.shape != (trials,):
        raise InputError(f"groups must have one value a trial, shape ({trials},), not {array.shape}.")
    names, numbers = np.unique(array.astype(str) if array.dtype == object else array, return_inverse=True)
    if len(names) < 2:
        raise InputError(f"All trials are in the group {names[0]}, so none can be held out.")
    return numbers
