"""Decoded values against the true ones."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from ..errors import InputError, positive
from ..masks import by_output, r_squared, trial_weights, window_means
from ..recording import Recording
from .selection import check, index
from .style import GREY, PALETTE, PathLike, finish, panels

_SHOWN_STEPS = 600
_MOST_OUTPUTS = 8
_MOST_DOTS = 5000


def decoded(
    recording: Recording,
    *,
    trial: int | None = None,
    span_ms: float | None = None,
    names: Sequence[str] | None = None,
    baseline: ArrayLike | None = None,
    path: PathLike | None = None,
) -> Figure:
    """Each output's decoded trace over the true one, beside a scatter of the two and their R².

    R² = 1 - Σ (decoded - true)² / Σ (true - its mean)², over every scored step, drawn or not. Where each trial has one
    target, its outputs are averaged over the window and the trace runs over the trials. Up to 8 outputs are drawn.
    The sums take the mask's weights, and what it or a NaN leaves out is not drawn.

    Args:
        recording: of trials with float targets.
        trial: the one trial to show and score. Default: all of them, end to end.
        span_ms: how much of the traces to draw, from their start. Default: 600 steps.
        names: of the targets, with their units, such as ``["x (cm)", "y (cm)"]``.
        baseline: a linear decoder's answers, in the targets' shape. They get a trace and a scatter too.
        path: where to save the figure.

    Example:
        >>> from dataclasses import replace
        >>> from snn_trainer.recording import example
        >>> perfect = replace(example(), targets=example().outputs, predictions=None)
        >>> decoded(perfect).axes[1].get_title()
        'R² = 1.000'
    """
    check(recording)
    if recording.targets is None or recording.predictions is not None:
        raise InputError("The decoded plot needs trials whose targets are floats. For classes, try outputs.")
    _, count, width = recording.outputs.shape
    chosen = np.arange(count) if trial is None else np.array([index("trial", trial, count)])
    if names is not None and (isinstance(names, str) or len(names) != width):
        raise InputError(f"names must be a list with a name for each of the {width} targets, not {names!r}.")
    if baseline is not None and np.size(baseline) != recording.targets.size:
        raise InputError(f"baseline must have the targets' shape, {recording.targets.shape}, not {np.shape(baseline)}.")
    others = {} if baseline is None else {"linear": np.asarray(baseline)}
    ours = "network" if others else "decoded"
    mask = by_output(recording.weights)[:, chosen]
    if recording.targets.shape in ((count,), (count, width)):
        if span_ms is not None:
            raise InputError("span_ms is for targets at each step, but these trials have one each.")
        true = recording.targets.reshape(count, width)[chosen]
        made = {ours: window_means(recording.outputs[:, chosen], mask)}
        made |= {name: values.reshape(count, width)[chosen] for name, values in others.items()}
        weights = trial_weights(mask)
        x = chosen
        label = "Trial"
    else:
        inside = np.arange(len(mask)) < recording.lengths[chosen, None]
        made = {
            name: values.reshape(recording.outputs.shape)[:, chosen].swapaxes(0, 1)[inside]
            for name, values in {"true": recording.targets, ours: recording.outputs, **others}.items()
        }
        true = made.pop("true")
        weights = mask.swapaxes(0, 1)[inside]
        steps = _SHOWN_STEPS if span_ms is None else round(positive("span_ms", span_ms) / recording.dt)
        x = np.arange(min(steps, len(true))) * recording.dt / 1000
        label = "Time (s)" if len(chosen) == 1 else "Time, with the trials end to end (s)"
    weights = np.where(np.isnan(true), 0.0, weights)
    if not weights.any():
        raise InputError("No step of these trials is scored, so there is nothing to compare.")

    rows = min(width, _MOST_OUTPUTS)
    columns = 1 + len(made)
    axes = panels(rows, columns, size=((8 + 2.2 * len(made)) / columns, 2.4), width_ratios=(3.5, *[1] * len(made)))
    colours = {"true": GREY, ours: PALETTE[1], "linear": PALETTE[0]}
    for k in range(rows):
        trace, *scatters = axes[k * columns : (k + 1) * columns]
        scored = weights[:, k] > 0
        for name, values in ({"true": true} | made).items():
            shown = np.where(scored, values[:, k], np.nan)[: len(x)]
            behind = name == "linear"
            trace.plot(x, shown, color=colours[name], linewidth=0.7 if behind else 1, zorder=2 - behind, label=name)
        trace.set_ylabel(f"Target {k}" if names is None else textwrap.fill(str(names[k]), 24))
        for scatter, (name, values) in zip(scatters, made.items(), strict=True):
            _scatter(scatter, true[scored, k], values[scored, k], weights[scored, k], colours[name])
            scatter.set(ylabel=name.capitalize(), xlabel="True" if k == rows - 1 else "")
        for scatter in scatters[1:]:
            scatter.sharey(scatters[0])
            scatter.autoscale()
    axes[-columns].set_xlabel(label)
    axes[0].legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns)
    return finish(axes[0], path)


def _scatter(ax: Axes, true: np.ndarray, made: np.ndarray, weights: np.ndarray, colour: str) -> None:
    if not len(true):
        ax.set_title("Never scored", size="medium")
        return
    every = -(-len(true) // _MOST_DOTS)
    opacity = float(np.clip(300 / len(true), 0.1, 1))
    ax.plot(true[::every], made[::every], ".", color=colour, markersize=3, alpha=opacity, rasterized=True)
    ax.plot(*[[true.min(), true.max()]] * 2, color=GREY, linewidth=0.8, linestyle="--")
    if np.ptp(true) > 0:
        ax.set_title(f"R² = {r_squared(made[:, None], true[:, None], weights[:, None]):.3f}", size="medium")
    else:
        ax.set_title("The target is constant", size="medium")
