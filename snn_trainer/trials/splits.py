"""Choosing which trials to hold out."""

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, positive, whole_number
from .checks import as_array, as_vector
from .origins import on_one_clock, overlaps

_CANDIDATES = 200  # The groups on each side among which an exchange is looked for.


def held_out(
    trials: int, labels: np.ndarray | None, fraction: float, seed: int, groups: ArrayLike | None = None
) -> np.ndarray:
    """Bool (N,): about ``fraction`` of each class, or whole groups that add up to about that share."""
    wanted = _wanted(trials, fraction)
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    if groups is not None:
        group = _group_numbers(groups, trials)
        order = rng.permutation(group.max() + 1)
        sizes = np.cumsum(np.bincount(group)[order])[:-1]
        held = np.arange(len(order)) <= np.abs(sizes - fraction * trials).argmin()
        counts = _class_counts(group, _strata(trials, labels))[order]
        return np.isin(group, order[_balanced(held, counts, fraction) if _differ_in_classes(counts) else held])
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


def fold_numbers(
    trials: int, labels: np.ndarray | None, k: int, seed: int, groups: ArrayLike | None = None
) -> np.ndarray:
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


def times_if_crowded(origins: np.ndarray) -> np.ndarray | None:
    """Each trial's first step, if most overlap more than their two neighbours: a random split would leave too few."""
    distinct = np.unique(origins, axis=0)
    return on_one_clock(origins)[:, 0] if np.median(overlaps(distinct, distinct)) > 3 else None


def copies(origins: np.ndarray) -> np.ndarray | None:
    """Groups that keep the copies of a trial together. None if there are no copies, or nothing else."""
    distinct, numbers = np.unique(origins, axis=0, return_inverse=True)
    return numbers.ravel() if 1 < len(distinct) < len(origins) else None


def clear_of(held: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Bool (N,): the trials that share no step with any that is ``held``."""
    clear = overlaps(origins, origins[held]) == 0
    if not clear.any():
        raise InputError("Every trial or piece overlaps one that is held out. Cut shorter ones, or hold out fewer.")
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
    counts = _class_counts(group, stratum)
    shares = counts / counts.sum(0)
    filled = np.zeros((k, counts.shape[1]))
    fold = np.empty(len(counts), int)
    for number in np.lexsort((rng.random(len(counts)), -counts.sum(1))):
        fold[number] = np.lexsort((filled.sum(1), filled @ shares[number]))[0]
        filled[fold[number]] += counts[number]
    return fold[group]


def _class_counts(group: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    counts = np.zeros((group.max() + 1, stratum.max() + 1))
    np.add.at(counts, (group, stratum), 1)
    return counts


def _differ_in_classes(counts: np.ndarray) -> bool:
    """Whether the groups' mixes of classes differ by more than chance. If not, any of them may be held out."""
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    chi_square = np.sum((counts - expected) ** 2 / expected)
    return freedom > 0 and (np.count_nonzero(counts) == len(counts) or chi_square > freedom + np.sqrt(2 * freedom))


def _balanced(held: np.ndarray, counts: np.ndarray, fraction: float) -> np.ndarray:
    """Move or exchange groups for as long as that brings each class, and the whole, nearer to ``fraction``.

    The first move that helps is taken, and groups that lean to the same class are never exchanged, so that the
    groups' random order still decides among choices that are about as good.
    """
    classes = counts.shape[1]
    weight = 2 * np.sqrt(classes)  # The size of the whole counts for more than any class.
    shares = np.column_stack([counts / counts.sum(0), weight * counts.sum(1) / counts.sum()])
    wanted = fraction * shares.sum(0)
    # One more group, which is empty and on both sides, makes a move a kind of exchange.
    leaning = np.append(shares[:, :classes].argmax(1), -1)
    shares = np.vstack([shares, np.zeros(classes + 1)])
    held = np.append(held, False)
    while True:
        inside, outside = np.flatnonzero(held[:-1]), np.flatnonzero(~held[:-1])
        leaving, joining = (
            np.append(side[:_CANDIDATES], [-1] * (len(other) > 1)).astype(int)
            for side, other in ((inside, outside), (outside, inside))
        )
        error = shares[inside].sum(0) - wanted
        without, added = error - shares[leaving], shares[joining]
        after = np.square(without).sum(1)[:, None] + 2 * without @ added.T + np.square(added).sum(1)
        helps = (after < error @ error - 1e-12) & (leaning[leaving, None] != leaning[joining])
        if not helps.any():
            return held[:-1]
        out, into = np.unravel_index(helps.argmax(), helps.shape)
        held[leaving[out]], held[joining[into]] = False, True


def _ranks(values: np.ndarray) -> np.ndarray:
    return values.argsort(kind="stable").argsort()


def _strata(trials: int, labels: np.ndarray | None) -> np.ndarray:
    return np.zeros(trials, int) if labels is None else np.unique(labels, return_inverse=True)[1]


def _shuffled_within(stratum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.lexsort((rng.random(len(stratum)), stratum))


def _group_numbers(groups: ArrayLike, trials: int) -> np.ndarray:
    array = as_vector(as_array("groups", groups), trials)
    if array.shape != (trials,):
        raise InputError(f"groups must have one value a trial, shape ({trials},), not {array.shape}.")
    names, numbers = np.unique(array.astype(str) if array.dtype == object else array, return_inverse=True)
    if len(names) < 2:
        raise InputError(f"All trials are in the group {names[0]}, so none can be held out.")
    return numbers
