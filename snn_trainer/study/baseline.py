"""The linear decoder that a network has to beat. It is chosen within the trials that it is fitted to."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..errors import InputError, require
from ..trials import Trials
from ..windows import Window
from . import features, linear
from .rows import Rows, balanced, constant_guess, score

_PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 1e-2, 1e-3, 1e-5)  # On standardised features, for each row.
_PLENTY = 2000  # Trials, of which one fifth is enough to judge by.
_QUICK = 1e10  # The multiplications in a fit that takes a moment.
_MOST_VALUES = 2**26  # In a design with a row a step. Evenly spaced rows stand for more.

Split = tuple[np.ndarray, np.ndarray]  # The rows to fit, and those to judge by.


class Baseline(NamedTuple):
    """``answers`` has a class or (K,) values for each row. For classes, ``scores`` is (rows, C) and sums to 1."""

    answers: np.ndarray
    scores: np.ndarray | None
    words: str


class _Candidate(NamedTuple):
    score: float
    design: features.Design
    model: linear.LinearModel
    penalty: float


def check_installed() -> None:
    require("sklearn.linear_model", "study")


def fitted(
    known: Trials, new: Trials, window: Window, seed: int, groups: np.ndarray | None = None, balance: bool = False
) -> Baseline:
    """The answers for ``Rows.of(new, window)`` of the features, model and penalty that do best within ``known``.

    Args:
        groups: of the known trials. The choice is then made on groups that are held out.
        balance: let all classes count alike, both in fitting and in choosing.
    """
    from threadpoolctl import threadpool_limits

    rows, new_rows = Rows.of(known, window), Rows.of(new, window)
    designs = features.designs(known, window) if len(rows.trials) else []
    widest = max((design.size for design in designs), default=1) * known.channels
    every = -(-len(rows.trials) * widest // _MOST_VALUES) if known.per_step else 1
    true, weights = rows.take(known.targets)[::every], rows.weights[::every]
    weights = balanced(true, weights) if balance else weights
    if len(true) < 4 or np.all(true == true[0]) or not len(new_rows.trials):
        return Baseline(constant_guess(true, len(new_rows.trials), weights), None, "a constant guess")
    splits = _splits(known, rows.trials[::every], seed, groups, _split_count(known, len(true), widest))

    def tried(design: features.Design, *models: linear.LinearModel) -> Iterator[_Candidate]:
        x = design.of(known, rows, every)
        judged = np.concatenate([held for _, held in splits])
        for model in models:
            parts = [linear.answers(model, x[a], true[a], weights[a], x[b], _PENALTIES) for a, b in splits]
            given = np.concatenate([part if true.ndim == 2 else part.argmax(2) for part in parts], axis=1)
            for penalty, answers in zip(_PENALTIES, given, strict=True):
                yield _Candidate(np.nan_to_num(score(true[judged], answers, weights[judged])), design, model, penalty)

    def best_of(candidates: list[_Candidate]) -> _Candidate:
        """Of equally good ones, the first, which is the simplest."""
        return max(candidates, key=lambda candidate: candidate.score)

    # On small matrices, threads only wait for each other: many times slower where the cores are shared.
    with threadpool_limits(1 if len(true) < _PLENTY else None):
        models = (linear.ridge,) if true.ndim == 2 else (linear.discriminant, linear.ridge)
        best = best_of([candidate for design in designs for candidate in tried(design, *models)])
        if true.ndim == 1 and not known.per_step and best.score < 1:  # It is slow, so it gets the best features alone.
            best = best_of([best, *tried(best.design, linear.logistic)])
        x, new_x = best.design.of(known, rows, every), best.design.of(new, new_rows)
        found = linear.answers(best.model, x, true, weights, new_x, [best.penalty])[0]
    words = f"{linear.NAMES[best.model]} on {best.design.words}"
    return Baseline(found, None, words) if true.ndim == 2 else Baseline(found.argmax(1), softmax(found, axis=1), words)


def _split_count(known: Trials, rows: int, width: int) -> int:
    """Few blocks leave less to fit to, and so favour too strong a penalty. They are for where more would be slow."""
    if not known.per_step:
        return 5
    return 10 if rows * width**2 < _QUICK else 3


def _splits(known: Trials, trial_of: np.ndarray, seed: int, groups: np.ndarray | None, count: int) -> list[Split]:
    """As the study's own folds are made: by groups, by trials, or else in blocks of time."""
    rows = np.arange(len(trial_of))
    if groups is not None and len(np.unique(groups)) < 2:
        groups = None
    try:
        most = len(known) if groups is None else len(np.unique(groups))
        pairs = known.fold_indices(min(count, most), seed=seed, groups=groups)
        splits = [(rows[np.isin(trial_of, rest)], rows[np.isin(trial_of, held)]) for rest, held in pairs]
        splits = [(rest, held) for rest, held in splits if len(rest) and len(held)]
    except InputError:  # A continuous recording, or too few trials that do not overlap.
        splits = []
    splits = splits or [(np.setdiff1d(rows, held), held) for held in np.array_split(rows, min(count, len(rows)))]
    return splits[:1] if len(rows) >= _PLENTY and not known.per_step else splits
