"""Choosing layers, trials and conditions from a recording, and averaging over them."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..errors import InputError, one_of, whole_number
from ..recording import Recording
from .style import GREY, PALETTE, SHADE, colours, shades

Condition = tuple[str, np.ndarray, Any]  # Its name, its trials' indices and its colour.


def check(recording: object, align: str | None = None) -> None:
    if not isinstance(recording, Recording):
        raise InputError(
            f"This plot takes a Recording, not a {type(recording).__name__}. "
            "Get one from trainer.record(trials) or st.Recording.load(path)."
        )
    if align is not None:
        one_of("align", align, list(recording.events))


def index(name: str, value: int, count: int) -> int:
    if whole_number(name, value, least=0) >= count:
        raise InputError(f"There is no {name} {value}: the recording has {name}s 0 to {count - 1}.")
    return int(value)


def class_names(recording: Recording) -> list[str]:
    names = list(recording.classes or ())
    return names + [str(k) for k in range(len(names), recording.outputs.shape[2])]


def has_labels(recording: Recording) -> bool:
    return recording.predictions is not None and recording.targets is not None


def column(recording: Recording, name: str) -> np.ndarray:
    if not recording.info:
        raise InputError(f"There is no column {name!r}: these trials have no info. Give it as Trials(info={{...}}).")
    one_of("by", name, list(recording.info))
    return recording.info[name]


def trial_labels(recording: Recording, labels: np.ndarray) -> np.ndarray:
    """(N,) classes. With one at each step, the last one scored stands for the trial."""
    steps, trials = recording.window.shape
    if labels.size == trials:
        return labels.ravel()
    return labels[steps - 1 - recording.window[::-1].argmax(0), np.arange(trials)]


def levels(name: str, values: np.ndarray, most: int) -> dict[str, np.ndarray]:
    """The indices of each value, by its text. Numbers are joined into at most ``most`` ranges, and NaN is left out."""
    if values.dtype.kind not in "iuf":
        return {str(value): np.flatnonzero(values == value) for value in np.unique(values)}
    distinct = np.unique(values[np.isfinite(values)])
    if not len(distinct):
        raise InputError(f"No trial has a value for {name}.")
    ranges = np.array_split(distinct, min(most, len(distinct)))
    ends = np.unique([part[[0, -1]] for part in ranges])
    digits = next(n for n in range(3, 18) if n == 17 or len({f"{end:.{n}g}" for end in ends}) == len(ends))

    def text(value: float) -> str:
        return f"{value:.0f}" if value == round(value) else f"{value:.{digits}g}"

    names = [text(part[0]) if len(part) == 1 else f"{text(part[0])} to {text(part[-1])}" for part in ranges]
    return {name: np.flatnonzero(np.isin(values, part)) for name, part in zip(names, ranges, strict=True)}


def conditions(recording: Recording, by: str | None = None) -> list[Condition]:
    """The trials by a column of their info; else by class, by quarter of a single target value, or all together."""
    targets = recording.targets
    trials = len(recording.lengths)
    if by is not None:
        return _by_value(by, column(recording, by), most=12)
    if targets is not None and has_labels(recording):
        labels = trial_labels(recording, targets)
        names = class_names(recording)
        members = [np.flatnonzero(labels == k) for k in range(len(names))]
        return [found for found in zip(names, members, colours(len(names)), strict=True) if len(found[1])]
    if targets is not None and targets.shape in ((trials,), (trials, 1)):
        return _by_value("target", targets.ravel(), most=4)
    return [("all trials", np.arange(trials), PALETTE[0])]


def _by_value(name: str, values: np.ndarray, most: int) -> list[Condition]:
    groups = levels(name, values, most)
    palette = shades(len(groups)) if values.dtype.kind in "iuf" else colours(len(groups))
    return [(f"{name} {text}", groups[text], colour) for text, colour in zip(groups, palette, strict=True)]


def mean_and_error(aligned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard error over trials. Both are NaN where under a quarter of the trials have data."""
    values = np.ma.masked_invalid(aligned)
    count = values.count(1)
    few = 4 * count < count.max()
    error = values.std(1) / np.sqrt(np.maximum(count - 1, 1))
    return np.where(few, np.nan, values.mean(1).filled(np.nan)), np.where(few, np.nan, error.filled(np.nan))


def trial_times(recording: Recording, trial: int, align: str | None) -> np.ndarray:
    zero = 0 if align is None else int(recording.events[align][trial])
    return (np.arange(recording.lengths[trial]) - zero) * recording.dt


def spans(flags: np.ndarray) -> np.ndarray:
    """(runs, 2): the first step of each run of True, and the step after its last."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def shade_window(ax: Axes, recording: Recording, trial: int, align: str | None) -> None:
    times = trial_times(recording, trial, align)
    for start, stop in times[0] + recording.dt * spans(recording.window[: len(times), trial]):
        ax.axvspan(start, stop, color=SHADE, linewidth=0, zorder=0)
    ax.set_xlim(times[0], times[-1] + recording.dt)


def time_axis(ax: Axes, align: str | None) -> None:
    ax.set_xlabel("Time (ms)" if align is None else f"Time since {align} (ms)")
    if align is not None:
        ax.axvline(0, color=GREY, linewidth=0.8, linestyle=":")
