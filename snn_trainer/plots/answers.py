"""What the network answered, against what it should have."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.typing import ColorType

from ..errors import InputError, one_of
from ..masks import by_output, flags
from ..recording import Recording
from .selection import (
    check,
    class_names,
    column,
    has_labels,
    index,
    levels,
    mean_and_error,
    shade_window,
    spans,
    time_axis,
    trial_labels,
    trial_times,
)
from .style import GREY, PALETTE, SHADE, PathLike, colours, finish, panels

_MOST_NAMED = 20
_MOST_POINTS = 15  # On a psychometric curve.


def outputs(
    recording: Recording, *, trials: Sequence[int] | None = None, align: str | None = None, path: PathLike | None = None
) -> Figure:
    """Outputs against targets, one panel a trial, with the scored window shaded.

    A target value is a dashed line. A target class is a bar along the top, in the colour of that class's output.

    Args:
        recording: from ``trainer.record``.
        trials: the trials' indices. Default: the first six.
        align: the event at time 0. Default: the start of the trial.
        path: where to save the figure.

    Example:
        >>> from snn_trainer.recording import example
        >>> outputs(example(), trials=[3], align="onset").axes[0].get_title()
        'Trial 3: true right, predicted right'
    """
    check(recording, align)
    _, count, width = recording.outputs.shape
    if trials is not None and (np.ndim(trials) != 1 or len(trials) == 0):
        raise InputError(f"trials must be a list of at least one trial's index, not {trials!r}.")
    chosen = [index("trial", trial, count) for trial in (range(min(count, 6)) if trials is None else trials)]
    columns = 2 if len(chosen) == 4 else min(len(chosen), 3)
    size = (4, 2.6) if len(chosen) > 1 else (8, 3.6)
    axes = panels(math.ceil(len(chosen) / columns), columns, size=size, sharey=True)
    palette = colours(width)
    for ax, trial in zip(axes, chosen, strict=False):
        times = trial_times(recording, trial, align)
        shade_window(ax, recording, trial, align)
        for k, colour in enumerate(palette):
            ax.plot(times, recording.outputs[: len(times), trial, k], color=colour, linewidth=1.2)
        ax.set_title(f"Trial {trial}{_verdict(recording, trial)}", fontsize="medium")
        if recording.targets is not None:
            _draw_target(ax, recording, recording.targets, trial, times, palette)
        time_axis(ax, align)
    for ax in axes[::columns]:
        ax.set_ylabel("Output")
    for ax in axes[len(chosen) :]:
        ax.remove()

    names = class_names(recording) if recording.predictions is not None else [f"output {k}" for k in range(width)]
    lines = [Line2D([], [], color=colour) for colour in palette]
    keys: list[tuple[Any, str]] = list(zip(lines, ["output"] if width == 1 else names, strict=True))
    keys = keys if width <= _MOST_NAMED else []
    if has_labels(recording):
        keys.append((Line2D([], [], color=GREY, linewidth=5), "true class (bar)"))
    elif recording.targets is not None:
        keys.append((Line2D([], [], color="black", linestyle="--"), "target"))
    keys.append((Patch(color=SHADE), "scored window"))
    axes[0].figure.legend(
        *zip(*keys, strict=True), loc="outside upper center", ncols=max(2 * columns, 4), frameon=False
    )
    return finish(axes[0], path)


def accuracy(recording: Recording, *, align: str = "onset", path: PathLike | None = None) -> Figure:
    """How often the largest output is the true class's, against time since an event, with its standard error.

    One label a trial is compared at every step, so the curve shows when the answer appears. Labels for each step are
    compared inside the window only. The dashed line is the score of always naming the commonest class.

    Example:
        >>> from snn_trainer.recording import example
        >>> accuracy(example()).axes[0].get_xlabel()
        'Time since onset (ms)'
    """
    targets, _ = _labels(recording, "accuracy", align)
    right = (recording.outputs.argmax(2) == targets).astype(np.float32)
    if targets.ndim == 2:
        right[~recording.window] = np.nan
    times, aligned = recording.aligned(100 * right, align)
    mean, error = mean_and_error(aligned)
    counts = np.bincount(targets[recording.window] if targets.ndim == 2 else targets)
    (ax,) = panels()
    ax.plot(times, mean, color=PALETTE[0], label="network")
    ax.fill_between(times, mean - error, mean + error, color=PALETTE[0], alpha=0.2, linewidth=0)
    ax.axhline(100 * counts.max() / counts.sum(), color=GREY, linestyle="--", linewidth=1, label="commonest class")
    ax.set(ylabel="Accuracy (%)", ylim=(0, 102))
    time_axis(ax, align)
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return finish(ax, path)


def confusion(recording: Recording, *, path: PathLike | None = None) -> Figure:
    """How many trials, or scored steps, of each true class were given each class. Each counts once.

    Example:
        >>> from snn_trainer.recording import example
        >>> confusion(example()).axes[0].get_title()
        '... % of 12 trials correct'
    """
    true, predicted = _labels(recording, "confusion")
    unit = "steps" if 2 in (true.ndim, predicted.ndim) else "trials"
    if unit == "steps":
        true, predicted = (np.broadcast_to(k, recording.window.shape)[recording.window] for k in (true, predicted))
    names = class_names(recording)
    counts: np.ndarray = np.zeros((len(names), len(names) + 1), int)
    scored = recording.window.any(0) if unit == "trials" else slice(None)
    np.add.at(counts, (true[scored], predicted[scored]), 1)  # No answer is -1, and so the last column.
    columns = [*names, "none"] if counts[:, -1].any() else names
    counts = counts[:, : len(columns)]
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)

    side = min(3.4 + 0.25 * len(names), 9)
    (ax,) = panels(size=(side + 1, side))
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    ax.figure.colorbar(image, label=f"Share of the true class's {unit} (%)", shrink=0.8)
    ax.set(xlabel="Predicted class", ylabel="True class")
    ax.set_title(f"{100 * counts.trace() / counts.sum():.1f} % of {counts.sum():,} {unit} correct")
    if len(names) <= 2 * _MOST_NAMED:
        crowded = len(names) * max(map(len, names)) > 36
        ax.set_xticks(range(len(columns)), columns, rotation=90 if crowded else 0)
        ax.set_yticks(range(len(names)), names)
    if len(names) <= _MOST_NAMED:
        for y, x in np.argwhere(counts):
            ink = "white" if shares[y, x] > 55 else "black"
            ax.text(x, y, str(counts[y, x]), ha="center", va="center", color=ink, fontsize="small")
    return finish(ax, path)


def psychometric(
    recording: Recording, *, by: str, choice: str | int | None = None, path: PathLike | None = None
) -> Figure:
    """How often the network makes one choice, against a property of the trials, with 95 % Wilson intervals.

    The dashed line shows how often that choice is the trial's label: the right answer, or the animal's.

    Args:
        recording: a Classifier's. With a class at each step, the last one scored is the trial's choice.
        by: a column of ``recording.info``. Over 15 distinct numbers are put into 15 groups.
        choice: a class's name or number. Default: the last class.
        path: where to save the figure.

    Example:
        >>> from snn_trainer.recording import example
        >>> curve = psychometric(example(), by="coherence", choice="right").axes[0].get_lines()[0]
        >>> curve.get_xdata().round(3).tolist()
        [-0.5, -0.1, 0.1, 0.5]
    """
    from scipy.stats import binomtest  # Slow to import, and no other plot needs it.

    check(recording)
    if recording.predictions is None:
        raise InputError("The psychometric plot needs a Classifier's recording, which holds choices. Try outputs.")
    names = class_names(recording)
    choice = names[-1] if choice is None else choice
    if isinstance(choice, str):
        one_of("choice", choice, names)
    chosen = names.index(choice) if isinstance(choice, str) else index("choice", choice, len(names))
    answered = recording.window.any(0)
    values = column(recording, by)[answered]
    groups = levels(by, values, _MOST_POINTS)
    is_numeric = values.dtype.kind in "iuf"
    x = np.array([values[members].mean() for members in groups.values()]) if is_numeric else np.arange(len(groups))

    made = trial_labels(recording, recording.predictions)[answered] == chosen
    tests = [binomtest(int(made[members].sum()), len(members)) for members in groups.values()]
    low, high = 100 * np.transpose([test.proportion_ci(method="wilson") for test in tests])
    (ax,) = panels(size=(5, 4))
    solid, dashed = ("-", "--") if is_numeric else ("", "")
    ax.plot(x, [100 * test.statistic for test in tests], "o", linestyle=solid, color=PALETTE[0], label="network")
    ax.vlines(x, low, high, color=PALETTE[0], linewidth=1)
    if recording.targets is not None:
        labelled = trial_labels(recording, recording.targets)[answered] == chosen
        shares = [100 * labelled[members].mean() for members in groups.values()]
        ax.plot(x, shares, "x", linestyle=dashed, color=GREY, linewidth=1, label="labels")
    if not is_numeric:
        ax.set_xticks(x, list(groups))
    ax.set(xlabel=by, ylabel=f"Chose {names[chosen]} (%)", ylim=(-2, 102))
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return finish(ax, path)


def _labels(recording: Recording, plot: str, align: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    check(recording, align)
    if recording.targets is None or recording.predictions is None:
        raise InputError(f"The {plot} plot needs a Classifier's recording of trials that have labels. Try outputs.")
    return recording.targets, recording.predictions


def _verdict(recording: Recording, trial: int) -> str:
    names = class_names(recording)
    true = recording.targets
    predicted = recording.predictions
    if predicted is None or predicted.ndim != 1 or predicted[trial] < 0:
        return ""
    truth = "" if true is None or true.ndim != 1 else f" true {names[true[trial]]},"
    return f":{truth} predicted {names[predicted[trial]]}"


def _draw_target(
    ax: Axes, recording: Recording, targets: np.ndarray, trial: int, times: np.ndarray, palette: list[ColorType]
) -> None:
    count, width = recording.outputs.shape[1:]
    scored = recording.window[: len(times), trial]
    if has_labels(recording):
        label = targets[trial] if targets.ndim == 1 else targets[: len(times), trial]
        for k, colour in enumerate(palette):
            for start, stop in times[0] + recording.dt * spans(scored & (label == k)):
                ax.axvspan(start, stop, ymin=0.95, color=colour, linewidth=0)
        ax.margins(y=0.12)
        return
    per_trial = targets.shape in ((count,), (count, width))
    values = targets[trial].reshape(1, -1) if per_trial else targets[: len(times), trial].reshape(len(times), -1)
    counted = flags(by_output(recording.weights)[: len(times), trial])
    for target, colour in zip(np.where(counted, values, np.nan).T, palette, strict=False):
        ax.plot(times, target, color="black" if width == 1 else colour, linestyle="--", linewidth=1.2)
