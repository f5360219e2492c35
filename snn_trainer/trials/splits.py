"""Choosing which trials to hold out."""

from typing import Any

import numpy as np

from ..errors import InputError, positive, whole_number
from .checks import as_array, as_vector


def held_out(trials: int, labels: np.ndarray | None, fraction: float, seed: int, groups: Any = None) -> np.ndarray:
    """Bool (N,): about ``fraction`` of each class, or whole groups that add up to about that share."""
    wanted = _wanted(trials, fraction)
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    if groups is not None:
        group = _group_numbers(groups, trials)
        order = rng.permutation(group.max() + 1)
        sizes = np.cumsum(np.bincount(group)[order])[:-1]
        return np.isin(group, order[: np.abs(sizes - fraction * trials).argmin() + 1])
    stratum = _strata(trials, labels)
    sizes = np.bincount(stratum)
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


def fold_numbers(trials: int, labels: np.ndarray | None, k: int, seed: int, groups: Any = None) -> np.ndarray:
    """Each trial's fold. Dealing the trials class by class balances both the folds' sizes and their classes."""
    _check_folds(trials, k, "trials")
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    if groups is not None:
        return _folds_of_groups(_group_numbers(groups, trials), _strata(trials, labels), k, rng)
    fold = np.empty(trials, int)
    fold[_shuffled_within(_strata(trials, labels), rng)] = np.arange(trials) % k
    return fold


def latest(starts: np.ndarray, fraction: float) -> np.ndarray:
    """Bool (N,): the ``fraction`` of the pieces of a recording that start last."""
    return _ranks(starts) >= len(starts) - _wanted(len(starts), fraction)


def block_numbers(starts: np.ndarray, k: int) -> np.ndarray:
    """Each piece's fold, where a fold is a run of neighbours in time."""
    _check_folds(len(starts), k, "pieces")
    return _ranks(starts) * k // len(starts)


def clear_of(held: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Bool (N,): the pieces that share no step with any that is ``held``."""
    stops = starts + lengths
    begun = np.sort(starts[held]).searchsorted(stops, side="left")
    ended = np.sort(stops[held]).searchsorted(starts, side="right")
    clear = begun == ended
    if not clear.any():
        raise InputError("Every piece overlaps one that is held out. Cut shorter pieces, or hold out fewer.")
    return clear


def _wanted(trials: int, fraction: float) -> int:
    if positive("fraction", fraction) >= 1:
        raise InputError(f"fraction is the share of trials to hold out and must be below 1, not {fraction}.")
    if trials < 2:
        raise InputError("One trial cannot be split.")
    return min(max(round(fraction * trials), 1), trials - 1)


def _check_folds(count: int, k: int, things: str) -> None:
    if whole_number("k", k, least=2) > count:
        raise InputError(f"{count} {things} cannot make {k} folds.")


def _folds_of_groups(group: np.ndarray, stratum: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Largest first, each group joins the fold that has least of its classes, or else the smallest."""
    _check_folds(group.max() + 1, k, "groups")
    counts = np.zeros((group.max() + 1, stratum.max() + 1))
    np.add.at(counts, (group, stratum), 1)
    shares = counts / counts.sum(0)
    filled = np.zeros((k, counts.shape[1]))
    fold = np.empty(len(counts), int)
    for number in np.lexsort((rng.random(len(counts)), -counts.sum(1))):
        fold[number] = np.lexsort((filled.sum(1), filled @ shares[number]))[0]
        filled[fold[number]] += counts[number]
    return fold[group]


def _ranks(values: np.ndarray) -> np.ndarray:
    return values.argsort(kind="stable").argsort()


def _strata(trials: int, labels: np.ndarray | None) -> np.ndarray:
    return np.zeros(trials, int) if labels is None else np.unique(labels, return_inverse=True)[1]


def _shuffled_within(stratum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.lexsort((rng.random(len(stratum)), stratum))


def _group_numbers(groups: Any, trials: int) -> np.ndarray:
    array = as_vector(as_array("groups", groups), trials)
    if array.shape != (trials,):
        raise InputError(f"groups must have one value a trial, shape ({trials},), not {array.shape}.")
    names, numbers = np.unique(array.astype(str) if array.dtype == object else array, return_inverse=True)
    if len(names) < 2:
        raise InputError(f"All trials are in the group {names[0]}, so none can be held out.")
    return numbers
