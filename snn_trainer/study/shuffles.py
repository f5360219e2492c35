"""Targets that no longer belong to their inputs, for a permutation test."""

import numpy as np

from ..errors import InputError
from ..trials import Trials
from ..windows import Window
from .rows import Rows


def shuffled(trials: Trials, window: Window, groups: np.ndarray | None, rng: np.random.Generator) -> Trials:
    """The same inputs, with the targets in another order that keeps all else about them.

    Trials swap targets within their group or, where each group has a single target, groups do. Targets at each step
    keep their course: whole trials swap if their windows are equally long. Otherwise, and in a continuous recording,
    all are shifted round in time. An output that is left out stays so wherever its target goes.
    """
    rows = Rows.of(trials, window)
    targets = np.array(trials.targets)
    place = (rows.steps, rows.trials) if trials.per_step else (rows.trials,)
    mask = trials.mask
    if mask is not None and mask.ndim == 3 and targets.dtype.kind == "f":
        # As NaN, the gaps travel with the targets. The places that they leave get the weight of their step.
        is_gap = mask == 0 if trials.per_step else ~rows.mask.any(0)  # type: ignore[union-attr]
        targets[is_gap] = np.nan
        mask = np.where(is_gap, mask.max(2, keepdims=True), mask)
    values = targets[place]
    members, sizes = np.unique(rows.trials, return_counts=True)
    is_in_time = trials.continuous or trials.starts is not None
    if len(members) > 1 and np.all(sizes == sizes[0]) and not is_in_time:
        by_trial = values.reshape(len(members), -1)
        group = np.zeros(len(members)) if groups is None else groups[members]
        targets[place] = by_trial[_order(by_trial, group, rng)].reshape(values.shape)
    elif len(values) < 10:
        raise InputError(f"{len(values)} targets are too few to shuffle.")
    else:
        # A short shift would leave slow targets almost as they were.
        targets[place] = np.roll(values, rng.integers(len(values) // 10, len(values) * 9 // 10), axis=0)
    return trials.replace(targets=targets, mask=mask)


def _order(values: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    if np.array_equal(values, values[first][group], equal_nan=True):
        return rng.permutation(first)[group]
    order = np.empty(len(values), int)
    order[np.argsort(group, kind="stable")] = np.lexsort((rng.random(len(group)), group))
    return order
