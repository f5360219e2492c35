"""The scores of a decoder's answers, each a function of the rows' weights, so that rows can be left out of it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..errors import InputError, one_of
from .rows import score

Statistic = Callable[[np.ndarray], float]  # Of (rows, 1) or (rows, K) weights.

TITLES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "f1": "F1", "auc": "AUC", "r2": "R²"}
_UNEVEN = 1.5  # The size of the largest class over that of the smallest, beyond which accuracy misleads.


def are_uneven(labels: np.ndarray) -> bool:
    sizes = np.unique(labels, return_counts=True)[1]
    return bool(len(sizes) and sizes.max() > _UNEVEN * sizes.min())


def chosen(metric: str | None, true: np.ndarray) -> str:
    """The name of the score that counts: the one asked for, or else the one that suits the targets."""
    if true.dtype.kind == "f":
        if metric not in (None, "r2"):
            raise InputError(f"--metric {metric} is for class labels, but the targets are floats, which R² scores.")
        return "r2"
    one_of("--metric", metric, (None, "accuracy", "balanced_accuracy"))
    return metric or ("balanced_accuracy" if are_uneven(true) else "accuracy")


def statistics(
    true: np.ndarray, answers: np.ndarray, scores: np.ndarray | None = None, folds: np.ndarray | None = None
) -> dict[str, Statistic]:
    """By name, all that suit the targets. "auc" needs the (rows, C) ``scores`` of the classes, and each row's fold."""
    if true.dtype.kind == "f":
        return {"r2": partial(score, true, answers)}
    found: dict[str, Statistic] = {
        "accuracy": partial(score, true, answers),
        "balanced_accuracy": partial(_balanced_accuracy, true, answers),
        "f1": partial(_f1, true, answers),
    }
    return found if scores is None else found | {"auc": _auc(true, scores, 0 * true if folds is None else folds)}


def _balanced_accuracy(true: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> float:
    """The mean, over the classes that occur, of the share that is recognised."""
    hits, sizes, _ = _counts(true, answers, weights)
    return float(np.mean(hits[sizes > 0] / sizes[sizes > 0]))


def _f1(true: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> float:
    """The mean, over the classes that occur or are answered, of the harmonic mean of precision and recall."""
    hits, sizes, answered = _counts(true, answers, weights)
    total = sizes + answered
    return float(np.mean(2 * hits[total > 0] / total[total > 0]))


def _counts(true: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """For each class: the weight of its hits, of its rows, and of the rows that it is the answer to."""
    classes = max(true.max(), answers.max()) + 1
    counted = ((true, true == answers), (true, True), (answers.clip(0), answers >= 0))
    return [np.bincount(labels, weights[:, 0] * where, classes) for labels, where in counted]


def _auc(true: np.ndarray, scores: np.ndarray, folds: np.ndarray) -> Statistic:
    """The area under each class's ROC curve against the rest, averaged over the classes and then over the folds.

    Rows are ranked within their fold, since the scores of two folds' decoders are on different scales.
    """
    ranked = []
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        ranks = {label: np.unique(scores[rows, label], return_inverse=True)[1] for label in np.unique(true[rows])}
        ranked.append((rows, ranks))

    def area(weights: np.ndarray) -> float:
        areas = []
        for rows, ranks in ranked:
            each = []
            for label, rank in ranks.items():
                own, rest = (
                    np.bincount(rank, weights[rows, 0] * side) for side in (true[rows] == label, true[rows] != label)
                )
                if own.any() and rest.any():
                    each.append(own @ (rest.cumsum() - rest / 2) / (own.sum() * rest.sum()))
            areas += [np.mean(each)] if each else []
        return float(np.mean(areas)) if areas else float("nan")

    return area
