"""What cross-validation found, as a value and as tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..recording import Recording
from .tables import write_table
from .uncertainty import Estimate

_DECODERS = ("network", "linear", "chance")
_ESTIMATES = ("network", "linear", "difference")


class Comparison(NamedTuple):
    """One score of both decoders and their ``difference``, network less linear. ``p`` is that of the paired test."""

    network: Estimate
    linear: Estimate
    difference: Estimate
    p: float


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of ``st.crossvalidate`` for one set of trials. Scores are of all out-of-fold answers together.

    Attributes:
        file: the set's path or name.
        metric: "accuracy" or "balanced_accuracy", a share from 0 to 1; or "r2", averaged over the targets that vary.
        network, linear: the scores of the network and of the tuned linear decoder.
        chance: the score of always giving the training folds' commonest class, or their mean.
        folds: for each fold, its number, how many ``answers`` it holds, those three scores, and its ``linear_model``.
        shuffled: the network's score on each shuffle of the targets.
        recording: the out-of-fold outputs, for ``st.plots``.
        error: why this file has no scores, where it was one of several.
        linear_model: in words, the linear decoder that most folds chose.
        scores: by the name of each score that suits the targets, ``network``, ``linear`` and their ``difference``,
            each with ``value`` and the ``low`` and ``high`` ends of its 95 % interval; and the paired test's ``p``.
        paired_over: what those take to be independent, such as "12 groups".

    Example:
        >>> CrossValidation("mouse.npz", "accuracy", 0.9, 0.8, 0.5, shuffled=[0.4, 0.5, 0.6]).p_value
        0.25
    """

    file: str
    metric: str | None = None
    network: float = math.nan
    linear: float = math.nan
    chance: float = math.nan
    folds: list[dict[str, Any]] = field(default_factory=list, repr=False)
    shuffled: list[float] = field(default_factory=list, repr=False)
    recording: Recording | None = field(default=None, repr=False)
    error: str | None = None
    linear_model: str | None = None
    scores: dict[str, Comparison] = field(default_factory=dict, repr=False)
    paired_over: str | None = field(default=None, repr=False)

    @property
    def p_value(self) -> float | None:
        """(1 + shuffles that score at least as high as the real targets) / (1 + shuffles); None without shuffles."""
        if not self.shuffled:
            return None
        return (1 + sum(not other < self.network for other in self.shuffled)) / (1 + len(self.shuffled))

    def summary(self) -> dict[str, Any]:
        """The scores as plain JSON values."""
        scores = {name: getattr(self, name) for name in _DECODERS}
        if self.shuffled:
            scores |= {"shuffled": float(np.mean(self.shuffled)), "p_value": self.p_value}
        summary: dict[str, Any] = {"file": self.file, "metric": self.metric}
        summary |= {name: _plain(value) for name, value in scores.items()} | {"linear_model": self.linear_model}
        if self.scores:
            each = {name: _flat(compared) for name, compared in self.scores.items()}
            summary |= each[str(self.metric)] | {"paired_over": self.paired_over, "scores": each}
        return summary if self.error is None else summary | {"error": self.error}


def _plain(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _flat(compared: Comparison) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name in _ESTIMATES:
        value, *interval = map(_plain, getattr(compared, name))
        flat |= {name: value, f"{name}_interval": interval}
    return flat | {"paired_p": _plain(compared.p)}


def write_folds(results: Sequence[CrossValidation], path: Path) -> None:
    rows = [{"file": result.file, "metric": result.metric} | fold for result in results for fold in result.folds]
    names = ("file", "fold", "metric", "answers", *_DECODERS, "linear_model")
    write_table(path, {name: [row[name] for row in rows] for name in names})


def write_scores(results: Sequence[CrossValidation], path: Path) -> None:
    rows = []
    for result in results:
        for metric, compared in result.scores.items():
            row: dict[str, Any] = {"file": result.file, "metric": metric}
            for name in _ESTIMATES:
                row |= dict(zip((name, f"{name}_low", f"{name}_high"), getattr(compared, name), strict=True))
            rows.append(row | {"paired_p": compared.p, "paired_over": result.paired_over})
    write_table(path, {name: [row[name] for row in rows] for name in rows[0]})
