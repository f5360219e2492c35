"""Checking dense inputs, and remembering the shape they came in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, require
from .checks import as_numbers, checked_lengths, is_awkward, is_per_trial_list, refuse_trials
from .limits import check_cells
from .store import Frames, as_counts, offsets_of

if TYPE_CHECKING:
    import awkward


# Takes one (length, F) array a trial, those trials' rows in the store, and T.
Layout = Callable[[Sequence[np.ndarray], np.ndarray, int], Any]


def time_first(per_trial: Sequence[np.ndarray], rows: np.ndarray, steps: int) -> np.ndarray:
    return pad(per_trial, steps)


def trial_first(per_trial: Sequence[np.ndarray], rows: np.ndarray, steps: int) -> np.ndarray:
    return pad(per_trial, steps).swapaxes(0, 1)


def as_list(per_trial: Sequence[np.ndarray], rows: np.ndarray, steps: int) -> list[np.ndarray]:
    return list(per_trial)


def as_awkward(per_trial: Sequence[np.ndarray], rows: np.ndarray, steps: int) -> Any:
    return require("awkward", "awkward").unflatten(np.concatenate(per_trial), [len(x) for x in per_trial])


@dataclass(frozen=True)
class Chosen:
    """The layout of some rows of another set."""

    layout: Layout
    rows: np.ndarray

    def __call__(self, per_trial: Sequence[np.ndarray], rows: np.ndarray, steps: int) -> Any:
        return self.layout(per_trial, self.rows[rows], steps)


@dataclass(frozen=True)
class Images:
    """A layout whose steps came as images."""

    layout: Layout
    shape: tuple[int, ...]

    def __call__(self, per_trial: Sequence[np.ndarray], rows: np.ndarray, steps: int) -> Any:
        return self.layout([x.reshape(len(x), *self.shape) for x in per_trial], rows, steps)


def flattened(inputs: ArrayLike) -> tuple[Any, tuple[int, ...] | None]:
    """Inputs whose steps are (C, H, W) images with each made flat, and that shape. Other inputs as they are."""
    if not isinstance(inputs, list | tuple):
        if getattr(inputs, "ndim", None) != 5:
            return inputs, None
        array = as_numbers("inputs", inputs)
        return array.reshape(*array.shape[:2], math.prod(array.shape[2:])), array.shape[2:]
    if not inputs or not all(getattr(x, "ndim", None) == 4 for x in inputs):
        return inputs, None
    arrays = [as_numbers(f"inputs: trial {trial}", x) for trial, x in enumerate(inputs)]
    shape = arrays[0].shape[1:]
    refuse_trials(
        "inputs", np.array([x.shape[1:] != shape for x in arrays]),
        lambda i: f"has images of {arrays[i].shape[1:]} but trial 0 has {shape}",
    )  # fmt: skip
    return [x.reshape(len(x), math.prod(shape)) for x in arrays], shape


def pad(per_trial: Sequence[np.ndarray], steps: int) -> np.ndarray:
    """Arrays of (T_i, ...) as one of (steps, N, ...)."""
    dtype = np.result_type(*{x.dtype for x in per_trial})
    padded = np.zeros((steps, len(per_trial), *per_trial[0].shape[1:]), dtype)
    for trial, x in enumerate(per_trial):
        padded[: len(x), trial] = x
    return padded


def checked_inputs(
    inputs: ArrayLike, lengths: ArrayLike | None, dt: float | None, batch_first: bool
) -> tuple[Frames, int, Layout]:
    """A private copy of the inputs inside each trial's length, T, and the way back to the given shape."""
    if is_per_trial_list(inputs):
        values, lengths, steps = _from_list(inputs, lengths, dt)
        dtype = values.dtype
        layout = as_awkward if is_awkward(inputs) else as_list
    else:
        array = _three_axes(inputs)
        dtype = array.dtype
        layout = trial_first if batch_first else time_first
        counts = as_counts(array)
        array = array if counts is None else counts
        array = array if batch_first else array.swapaxes(0, 1)
        trials, steps, channels = array.shape
        lengths = checked_lengths(lengths, trials, steps, dt)
        if lengths.min() == steps:
            values = np.array(array, order="C").reshape(-1, channels)
        else:
            values = array[np.arange(steps) < lengths[:, None]]
    check_cells(steps, values.shape[1])
    counts = as_counts(values)
    if counts is None:
        check_finite(values, offsets_of(lengths))
    return Frames(values if counts is None else counts, lengths, dtype), steps, layout


def check_finite(values: np.ndarray, offsets: np.ndarray, first_trial: int = 0) -> None:
    # Networks run in float32, where anything larger is infinite. NaN fails both comparisons.
    largest = np.finfo(np.float32).max
    if values.dtype.kind != "f" or (values.min() >= -largest and values.max() <= largest):
        return
    frame, channel = np.argwhere(~(np.abs(values) <= largest))[0]
    trial = int(np.searchsorted(offsets, frame, side="right")) - 1
    raise InputError(
        f"inputs: trial {first_trial + trial} has {values[frame, channel]} at step {frame - offsets[trial]}, channel "
        f"{channel}. Inputs must be finite (in float32) inside a trial's length; if this is padding, give lengths=."
    )


def _three_axes(inputs: ArrayLike) -> np.ndarray:
    array = as_numbers("inputs", inputs)
    if array.ndim != 3:
        hint = ""
        if array.ndim == 2:
            hint = " For (T, N) with one channel pass inputs[:, :, None]; for (T, F) use Trials.from_continuous."
            hint += " For (N, F) features with no time in them, use Trials.from_static."
        elif array.ndim > 3:
            hint = " Images are (T, N, C, H, W); flatten anything else: inputs.reshape(T, N, -1)."
            hint += " For still images of (N, C, H, W), use Trials.from_static."
        raise InputError(f"inputs must be (T, N, F): steps, trials, channels. Their shape is {array.shape}.{hint}")
    if array.size == 0:
        raise InputError(f"inputs of shape {array.shape} are empty; at least one step, trial and channel is needed.")
    return array


def _from_list(
    inputs: "Sequence[ArrayLike] | awkward.Array", lengths: ArrayLike | None, dt: float | None
) -> tuple[np.ndarray, np.ndarray, int]:
    if is_awkward(inputs) and inputs.fields:
        raise InputError(f"inputs are records with the fields {inputs.fields}. Use Trials.from_awkward for those.")
    if len(inputs) == 0:
        raise InputError("inputs are empty; at least one trial is needed.")
    advice = "A list holds one (steps, channels) array a trial; for spike times use Trials.from_spike_times."
    try:
        arrays = [as_numbers(f"inputs: trial {trial}", x) for trial, x in enumerate(inputs)]
    except InputError as error:
        raise InputError(f"{error}\n{advice}") from None
    misshapen = np.array([x.ndim != 2 or x.size == 0 for x in arrays])
    refuse_trials("inputs", misshapen, lambda i: f"has shape {arrays[i].shape}", advice)
    given, channels = np.array([x.shape for x in arrays]).T
    refuse_trials(
        "inputs", channels != channels[0], lambda i: f"has {channels[i]} channels but trial 0 has {channels[0]}",
        "Each trial is (steps, channels).",
    )  # fmt: skip
    steps = int(given.max())
    kept = checked_lengths(given if lengths is None else lengths, len(arrays), steps, dt)
    refuse_trials("lengths", kept > given, lambda i: f"has length {kept[i]} but its inputs have {given[i]} steps")
    return np.concatenate([x[:length] for x, length in zip(arrays, kept, strict=True)]), kept, steps
