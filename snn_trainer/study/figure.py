"""The figure of a study's scores."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .metrics import TITLES
from .results import CrossValidation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FILES_A_ROW = 3


def draw(results: Sequence[CrossValidation], names: Sequence[str], path: Path) -> None:
    """Two panels a file: both decoders' scores, with each fold's pair joined, and beside them the difference."""
    from matplotlib.lines import Line2D

    from ..plots.style import GREY, finish, panels

    across = 2 if len(results) == 4 else min(len(results), _FILES_A_ROW)
    axes = panels(-(-len(results) // across), 2 * across, size=(2.4, 3.5), width_ratios=(2, 1) * across)
    for name, result, left, right in zip(names, results, axes[::2], axes[1::2], strict=False):
        _scores(left, result, name)
        _difference(right, result)
    for unused in axes[2 * len(results) :]:
        unused.set_axis_off()
    keys = {
        "a fold": Line2D([], [], color=GREY, marker="o", markersize=3, linewidth=0.6),
        "all folds, with 95 % interval": Line2D([], [], color="black", marker="D", markersize=5),
    }
    axes[0].figure.legend(keys.values(), keys, loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    for suffix in (".png", ".pdf"):
        finish(axes[0], path.with_suffix(suffix))


def _scores(ax: "Axes", result: CrossValidation, name: str) -> None:
    from ..plots.style import GREY, PALETTE

    unit = _unit(result)
    compared = result.scores[str(result.metric)]
    pairs = unit * np.array([[fold["network"], fold["linear"]] for fold in result.folds])
    ax.plot([0.22, 0.78], pairs.T, "o-", color=GREY, linewidth=0.6, markersize=3, alpha=0.7)
    _interval(ax, 0, unit * np.array(compared.network), PALETTE[1])
    _interval(ax, 1, unit * np.array(compared.linear), PALETTE[0])

    # Chance far below would squeeze the scores into a corner, and is then given in words alone.
    low, high = ax.get_ylim()
    if unit * result.chance > low - (high - low):
        ax.axhline(unit * result.chance, color=GREY, linestyle="--", linewidth=1)
        ax.plot(np.zeros(len(result.shuffled)), unit * np.array(result.shuffled), "x", color=GREY, markersize=4)
    note = f"Chance {unit * result.chance:.{1 if unit > 1 else 2}f}"
    if result.shuffled:
        note += f"; shuffled {unit * np.mean(result.shuffled):.{1 if unit > 1 else 2}f}, p = {result.p_value:.2g}"
    ax.set_xticks([0, 1], ["Network", "Linear"])
    ax.set_xlabel(note, fontsize="small", color=GREY)
    ax.set(xlim=(-0.3, 1.3), ylabel=f"Held-out {TITLES[str(result.metric)]}{' (%)' * (unit > 1)}")
    ax.set_title(textwrap.fill(name, 28), size="medium")


def _difference(ax: "Axes", result: CrossValidation) -> None:
    from ..plots.style import GREY

    unit = _unit(result)
    compared = result.scores[str(result.metric)]
    each = [unit * (fold["network"] - fold["linear"]) for fold in result.folds]
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.plot(np.linspace(-0.6, -0.25, len(each)), each, "o", color=GREY, markersize=3, alpha=0.7)
    _interval(ax, 0.3, unit * np.array(compared.difference), "black")
    ax.set(xlim=(-1, 1), xticks=[], ylabel=f"Network − linear{' (points)' * (unit > 1)}")
    ax.set_xlabel(f"Paired over\n{result.paired_over}", fontsize="small", color=GREY)
    ax.set_title(f"p = {compared.p:.2g}", size="medium")


def _interval(ax: "Axes", x: float, estimate: np.ndarray, colour: str) -> None:
    ax.plot([x, x], estimate[1:], color=colour, linewidth=1.8, marker="_", markersize=7)
    ax.plot(x, estimate[0], "D", color=colour, markersize=6)


def _unit(result: CrossValidation) -> int:
    return 1 if result.metric == "r2" else 100
