"""What cross-validation found, as a value, a table and a figure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..recording import Recording
from .tables import write_table

_DECODERS = ("network", "linear", "chance")


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of ``st.crossvalidate`` for one set of trials. Scores are of all out-of-fold answers together.

    Attributes:
        file: the set's path or name.
        metric: "accuracy", a share from 0 to 1, or "r2", averaged over the targets that vary.
        network, linear: the scores of the network and of the tuned linear decoder.
        chance: the score of always giving the training folds' commonest class, or their mean.
        folds: for each fold, its number, how many ``answers`` it holds, and those three scores.
        shuffled: the network's score on each shuffle of the targets.
        recording: the out-of-fold outputs, for ``st.plots``.
        error: why this file has no scores, where it was one of several.

    Example:
        >>> CrossValidation("mouse.npz", "accuracy", 0.9, 0.8, 0.5, shuffled=[0.4, 0.5, 0.6]).p_value
        0.25
    """

    file: str
    metric: str | None = None
    network: float = math.nan
    linear: float = math.nan
    chance: float = math.nan
    folds: list[dict[str, float]] = field(default_factory=list, repr=False)
    shuffled: list[float] = field(default_factory=list, repr=False)
    recording: Recording | None = field(default=None, repr=False)
    error: str | None = None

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
        summary = {"file": self.file, "metric": self.metric}
        summary |= {name: value if math.isfinite(value) else None for name, value in scores.items()}
        return summary if self.error is None else summary | {"error": self.error}


def write_folds(results: Sequence[CrossValidation], path: Path) -> None:
    rows = [{"file": result.file, "metric": result.metric} | fold for result in results for fold in result.folds]
    write_table(path, {name: [row[name] for row in rows] for name in ("file", "fold", "metric", "answers", *_DECODERS)})


def draw(results: Sequence[CrossValidation], names: Sequence[str], path: Path) -> None:
    """A panel for each metric, in which each file has its folds as dots and its overall scores as bars."""
    from matplotlib.lines import Line2D

    from ..plots.style import GREY, PALETTE, finish, panels

    metrics = sorted({str(result.metric) for result in results})
    axes = panels(len(metrics), size=(max(5.0, 1.5 + 0.9 * len(results)), 3.8))
    for ax, metric in zip(axes, metrics, strict=True):
        shown = [(name, result) for name, result in zip(names, results, strict=True) if result.metric == metric]
        unit = 100 if metric == "accuracy" else 1
        for x, (_, result) in enumerate(shown):
            pairs = unit * np.array([[fold["network"], fold["linear"]] for fold in result.folds])
            ax.plot([x - 0.18, x + 0.18], pairs.T, color=GREY, linewidth=0.5, alpha=0.5)
            for side, at, overall in ((0, x - 0.18, result.network), (1, x + 0.18, result.linear)):
                ax.plot(np.full(len(pairs), at), pairs[:, side], "o", color=PALETTE[side], markersize=4, alpha=0.5)
                ax.hlines(unit * overall, at - 0.12, at + 0.12, color=PALETTE[side], linewidth=2.5)
            ax.hlines(unit * result.chance, x - 0.4, x + 0.4, color=GREY, linestyle="--", linewidth=1)
            ax.plot(np.full(len(result.shuffled), x - 0.18), unit * np.array(result.shuffled), "x", color=GREY)
        labels = [name if r.p_value is None else f"{name}\np = {r.p_value:.2g}" for name, r in shown]
        slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if len(shown) > 2 else {}
        ax.set_xticks(range(len(shown)), labels, fontsize="small", **slanted)
        ax.set(xlim=(-0.6, len(shown) - 0.4), ylabel="Held-out accuracy (%)" if unit == 100 else "Held-out R²")
    keys = {
        "network": Line2D([], [], color=PALETTE[0], linewidth=2.5),
        "linear": Line2D([], [], color=PALETTE[1], linewidth=2.5),
        "chance": Line2D([], [], color=GREY, linestyle="--", linewidth=1),
    }
    if any(result.shuffled for result in results):
        keys["shuffled"] = Line2D([], [], color=GREY, marker="x", linestyle="")
    axes[0].figure.legend(keys.values(), keys, loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    for suffix in (".png", ".pdf"):
        finish(axes[0], path.with_suffix(suffix))
