"""Choosing layers, trials and conditions from a recording, and averaging over them."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from ..errors import InputError, one_of, whole_number
from ..recording import Recording
from .style import GREY, PALETTE, SHADE, colours

Condition = tuple[str, np.ndarray, Any]  # Its name, its trials' indices and its colour.


def check(recording: Any, align: str | None = None) -> None:
    if not isinstance(recording, Recording):
        raise InputError(
            f"This plot takes a Recording, not a {type(recording).__name__}. "
            "Get one from trainer.record(trials) or st.Recording.load(path)."
        )
    if align is not None:
        one_of("align", align, list(recording.events))


def index(name: str, value: Any, count: int) -> int:
    if whole_number(name, value, least=0) >= count:
        raise InputError(f"There is no {name} {value}: the recording has {name}s 0 to {count - 1}.")
    return int(value)


def layer_spikes(recording: Recording, layer: str | None) -> tuple[str, np.ndarray]:
    """The name and the spikes of a layer; by default of the last."""
    if not recording.spikes:
        raise InputError("This recording holds no spikes. Use trainer.record, or add --record to snn-trainer predict.")
    layer = list(recording.spikes)[-1] if layer is None else layer
    one_of("layer", layer, list(recording.spikes))
    return layer, recording.spikes[layer]


def class_names(recording: Recording) -> list[str]:
    names = list(recording.classes or ())
    return names + [str(k) for k in range(len(names), recording.outputs.shape[2])]


def has_labels(recording: Recording) -> bool:
    return recording.predictions is not None and recording.targets is not None


def conditions(recording: Recording) -> list[Condition]:
    """The trials by class, or by quarter of a single target value, or else all together."""
    targets = recording.targets
    steps, trials = recording.window.shape
    if targets is not None and has_labels(recording):
        if targets.ndim == 2:  # With a label at each step, the last one scored stands for the trial.
            targets = targets[steps - 1 - recording.window[::-1].argmax(0), np.arange(trials)]
        names = class_names(recording)
        members = [np.flatnonzero(targets == k) for k in range(len(names))]
        return [found for found in zip(names, members, colours(len(names)), strict=True) if len(found[1])]
    if targets is not None and targets.shape in ((trials,), (trials, 1)):
        values = targets.ravel()
        levels = np.array_split(np.unique(values), min(4, len(np.unique(values))))
        names = [f"target {v[0]:.2g}" + (f" to {v[-1]:.2g}" if len(v) > 1 else "") for v in levels]
        members = [np.flatnonzero(np.isin(values, level)) for level in levels]
        return list(zip(names, members, colormaps["viridis"](np.linspace(0, 0.85, len(levels))), strict=True))
    return [("all trials", np.arange(trials), PALETTE[0])]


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


def shade_window(ax: Axes, recording: Recording, trial: int, align: str | None) -> None:
    times = trial_times(recording, trial, align)
    inside = recording.window[: len(times), trial]
    edges = times[0] + recording.dt * np.flatnonzero(np.diff(np.r_[False, inside, False]))
    for start, stop in edges.reshape(-1, 2):
        ax.axvspan(start, stop, color=SHADE, linewidth=0, zorder=0)
    ax.set_xlim(times[0], times[-1] + recording.dt)


def time_axis(ax: Axes, align: str | None) -> None:
    ax.set_xlabel("Time (ms)" if align is None else f"Time since {align} (ms)")
    if align is not None:
        ax.axvline(0, color=GREY, linewidth=0.8, linestyle=":")
