"""Learning curves, from the histories of runs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator
from matplotlib.typing import ColorType

from ..errors import InputError
from ..recording import read_arrays
from .style import GREY, PathLike, colours, finish, panels

Curves = Mapping[str, np.ndarray]
Curve = tuple[np.ndarray, np.ndarray]

_KEYS = ("batch_loss", "epoch_end", "train_loss", "val_loss", "train_accuracy", "val_accuracy", "rate_hz")
_LAYER_STYLES = ("-", "--", ":", "-.")


def loss(*runs: object, labels: Sequence[str] | None = None, path: PathLike | None = None) -> Figure:
    """Loss against epoch, with accuracy and firing rates beside it where the runs have them.

    Args:
        runs: run folders, histories, or mappings of a history's arrays. They are overlaid. A folder of runs named
            ``seed-0``, ``seed-1``, ... is drawn as their mean, in a band from the lowest to the highest.
        labels: a name for each run. Default: the folders' names.
        path: where to save the figure.

    Example:
        >>> figure = loss({"train_loss": [0.9, 0.4, 0.2], "val_loss": [1.0, 0.6, 0.5]})
        >>> [line.get_ydata().tolist() for line in figure.axes[0].get_lines()[-2:]]
        [[0.9, 0.4, 0.2], [1.0, 0.6, 0.5]]
    """
    if not runs:
        raise InputError("Give at least one run folder or history to plot.")
    if labels is not None and (isinstance(labels, str) or len(labels) != len(runs)):
        raise InputError(f"labels must be a list of one name for each of the {len(runs)} runs, not {labels!r}.")
    groups = [_histories(run) for run in runs]
    drawn = {key for group in groups for history in group for key in history if np.isfinite(history[key]).any()}
    titles = ["Loss"]
    titles += ["Accuracy (%)"] if drawn & {"train_accuracy", "val_accuracy"} else []
    titles += ["Mean firing rate (Hz)"] if "rate_hz" in drawn else []
    axes = dict(zip(titles, panels(1, len(titles), size=(6.4 if len(titles) == 1 else 4.4, 3.8)), strict=True))

    palette = colours(len(groups))
    for group, colour in zip(groups, palette, strict=True):
        if len(groups) == len(group) == 1 or not any("train_loss" in history for history in group):
            faint = any("train_loss" in history for history in group)
            _draw(axes["Loss"], [_by_update(h) for h in group], colour, alpha=0.25 if faint else 1, linewidth=0.7)
        for title, name, scale in (("Loss", "loss", 1), ("Accuracy (%)", "accuracy", 100)):
            for split, style in (("train", "-"), ("val", "--")):
                if (key := f"{split}_{name}") in drawn:
                    _draw(axes[title], [_by_epoch(scale * h[key]) for h in group if key in h], colour, linestyle=style)
        if "rate_hz" in drawn:
            _draw_rates(axes["Mean firing rate (Hz)"], [h["rate_hz"] for h in group if "rate_hz" in h], colour)

    in_epochs = [bool({"epoch_end", "train_loss"} & set(history)) for group in groups for history in group]
    if any(in_epochs) and not all(in_epochs):
        raise InputError("Some of these histories count epochs and some only updates, so they cannot share an axis.")
    for title, ax in axes.items():
        ax.set(xlabel="Epoch" if all(in_epochs) else "Update", ylabel=title)
        ax.set_xlim(left=0)
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    _choose_scale(axes["Loss"])
    if "rate_hz" in drawn:
        axes["Mean firing rate (Hz)"].set_ylim(bottom=0)
    _legends(axes["Loss"], groups, _names(runs) if labels is None else labels, palette, drawn)
    return finish(axes["Loss"], path)


def _histories(run: object) -> list[Curves]:
    """The run's history, or one for each seed."""
    if isinstance(run, str | os.PathLike):
        folder = Path(run)
        files = [folder / "history.npz"] if (folder / "history.npz").is_file() else folder.glob("seed-*/history.npz")
        sources: list[Any] = [read_arrays(file) for file in ([folder] if folder.is_file() else sorted(files))]
        if not sources:
            raise InputError(f"{folder} is not a run folder: it has no history.npz, which the first epoch writes.")
    else:
        sources = [run]
    histories: list[Curves] = []
    for source in sources:
        found = {key: source.get(key) if isinstance(source, Mapping) else getattr(source, key, None) for key in _KEYS}
        history = {key: np.asarray(value, float) for key, value in found.items() if value is not None and len(value)}
        if not history.keys() & {"batch_loss", "train_loss"}:
            name = run if isinstance(run, str | os.PathLike) else f"This {type(run).__name__}"
            raise InputError(f"{name} holds no batch_loss or train_loss to plot. Give a run folder or a history.")
        histories.append(history)
    return histories


def _names(runs: Sequence[object]) -> list[str]:
    paths = [Path(run) if isinstance(run, str | os.PathLike) else Path(f"run {i + 1}") for i, run in enumerate(runs)]
    names = [path.resolve().name for path in paths]
    return names if len(set(names)) == len(names) else [str(path) for path in paths]


def _by_epoch(values: np.ndarray) -> Curve:
    return np.arange(1, len(values) + 1), values


def _by_update(history: Curves) -> Curve:
    losses = history.get("batch_loss", np.empty(0))
    updates = np.arange(1, len(losses) + 1)
    if "epoch_end" in history:
        ends = np.r_[0, history["epoch_end"]]
    elif "train_loss" in history:
        ends = np.linspace(0, len(losses), len(history["train_loss"]) + 1)
    else:
        return updates, losses
    # Updates of an unfinished epoch go on at the pace of the last whole one.
    beyond = np.maximum(updates - ends[-1], 0) / max(ends[-1] - ends[-2], 1)
    return np.interp(updates, ends, np.arange(len(ends))) + beyond, losses


def _draw(ax: Axes, curves: list[Curve], colour: ColorType, **line: Any) -> None:
    """The curves' mean and range, over as many of them as reach each point."""
    if not curves:
        return
    x = max((x for x, _ in curves), key=len)
    table = np.ma.masked_invalid([np.r_[y, np.full(len(x) - len(y), np.nan)] for _, y in curves])
    mean = table.mean(0).filled(np.nan)
    known = np.r_[False, np.isfinite(mean), False]
    alone = known[1:-1] & ~known[:-2] & ~known[2:]  # A line needs two points.
    ax.plot(x, mean, color=colour, marker="o", markersize=3, markevery=alone.tolist(), **line)
    if len(curves) > 1:
        ax.fill_between(x, table.min(0), table.max(0), color=colour, alpha=0.18, linewidth=0)


def _draw_rates(ax: Axes, rates: list[np.ndarray], colour: ColorType) -> None:
    rates = [rate.reshape(len(rate), -1) for rate in rates]
    for layer in range(max((rate.shape[1] for rate in rates), default=0)):
        curves = [_by_epoch(rate[:, layer]) for rate in rates if layer < rate.shape[1]]
        _draw(ax, curves, colour, linestyle=_LAYER_STYLES[layer % 4], label=f"layer {layer + 1}")
    styles = {str(line.get_label()): line.get_linestyle() for line in ax.get_lines()}
    if len(styles) > 1:
        ax.legend([Line2D([], [], color=GREY, linestyle=style) for style in styles.values()], styles, frameon=False)


def _choose_scale(ax: Axes) -> None:
    lowest, highest = ax.dataLim.intervaly
    if 0 < 10 * lowest < highest:
        ax.set_yscale("log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if highest < 500 * lowest else (1,)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter("")


def _legends(
    ax: Axes, groups: list[list[Curves]], names: Sequence[str], palette: list[ColorType], drawn: set[str]
) -> None:
    """Line styles are explained in the first panel, and colours above the figure."""
    colour = palette[0] if len(groups) == 1 else GREY
    styles: dict[str, dict[str, Any]] = {}
    if len(groups) == len(groups[0]) == 1 and {"batch_loss", "train_loss"} <= drawn:
        styles["each batch"] = {"alpha": 0.25, "linewidth": 0.7}
    styles["training"] = {}
    if drawn & {"val_loss", "val_accuracy"}:
        styles["validation"] = {"linestyle": "--"}
    ax.legend([Line2D([], [], color=colour, **style) for style in styles.values()], styles, frameon=False)
    names = [
        name if len(group) == 1 else f"{name} (mean and range of {len(group)} seeds)"
        for name, group in zip(names, groups, strict=True)
    ]
    if len(groups) > 1:
        lines = [Line2D([], [], color=colour) for colour in palette]
        ax.figure.legend(lines, names, loc="outside upper center", ncols=min(len(ax.figure.axes), 3), frameon=False)
    elif names != ["run 1"]:
        ax.figure.suptitle(names[0])
