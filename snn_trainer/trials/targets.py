"""Checking targets, class names and the mask of labelled steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..masks import simplest
from .checks import BATCH_FIRST_HINT, as_array, as_numbers, as_text, as_vector, is_per_trial_list, refuse_trials
from .inputs import pad


def checked_targets(
    targets: ArrayLike, lengths: np.ndarray, steps: int, *, batch_first: bool, listed: bool
) -> tuple[np.ndarray, bool]:
    """The targets, time first if they are per step, and whether they are. ``listed`` is true if the inputs were."""
    padded = _padded("targets", targets, lengths, steps) if listed else None
    if padded is not None:
        return padded, True
    array = as_array("targets", targets)
    trials = len(lengths)
    if array.dtype.kind == "U" and isinstance(targets, list | tuple):
        array = np.array(targets, object)  # NumPy has made text of any NaN or number among the labels.
    if steps > 1 and trials > 1 and array.shape in ((1, trials), (1, steps)):
        array = array[0]  # A vector, as MATLAB saves one.
    if array.ndim in (2, 3) and batch_first and array.shape[:2] == (trials, steps):
        return array.swapaxes(0, 1), True
    per_step = array.ndim in (2, 3) and array.shape[:2] == (steps, trials)
    per_trial = array.ndim in (1, 2) and len(array) == trials
    if per_step and per_trial and steps > 1:
        raise InputError(
            f"targets of shape {array.shape} could be (T, N) or (N, K), as there are {steps} steps and {trials} trials."
            " For one a step pass targets[:, :, None]; for K a trial, pad the inputs by a step and give lengths=."
        )
    if not (per_step or per_trial) or array.size == 0:
        hint = BATCH_FIRST_HINT if array.shape[:1] == (steps,) and not batch_first else ""
        if hint and listed:
            hint = " A list of inputs holds one array a trial; if yours is time first, pass np.asarray(inputs)."
        if array.shape[:2] == (trials, steps):
            hint = " They look trial first: swap their first two axes."
        raise InputError(
            f"targets must be (N,), (N, K), (T, N) or (T, N, K) with T={steps} steps and N={trials} trials, "
            f"not {array.shape}.{hint}"
        )
    return array, not per_trial


def encoded(
    targets: np.ndarray, classes: Sequence[str] | None, per_step: bool
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """A copy of the targets as int32 or floats, and the names of their classes."""
    names = class_names(classes)
    if targets.dtype == object:
        is_text = np.array([isinstance(value, str | bytes) for value in targets.flat]).reshape(targets.shape)
        if is_text.any():
            _refuse(targets, ~is_text, per_step, "among labels that are text", "Leave out trials without a label.")
        targets = as_array("targets", targets.tolist())
    if targets.dtype.kind in "UST":
        text = as_text(targets)
        # Per-step labels of unequal length are padded with empty text.
        labelled = text != ""
        if not per_step:
            _refuse(text, ~labelled, per_step, "for a label", "Leave out trials without a label.")
        found, inverse = np.unique(text, return_inverse=True)
        if names is None:
            names = tuple(str(name) for name in found if name)
            _refuse_slips(names)
        codes = np.array([names.index(name) if name in names else -1 for name in found], np.int32)
        codes = codes[inverse].reshape(text.shape)
        _refuse(text, (codes < 0) & labelled, per_step, f"which is not among classes={list(names)}")
        return codes, names
    targets = as_numbers("targets", targets)
    if targets.dtype.kind == "f":
        if names is not None:
            raise InputError("classes names integer targets, but these are floats. Convert them with .astype(int).")
        return np.array(targets, order="C"), None
    narrow = targets.astype(np.int32, order="C")
    _refuse(targets, narrow != targets, per_step, "which does not fit int32", "Number classes from 0, or use floats.")
    return narrow, names


def _refuse_slips(names: tuple[str, ...]) -> None:
    """Some labels are more likely accidents than classes."""
    advice = "To keep the labels as they are, list them in classes=."
    spellings: dict[str, str] = {}
    for name in names:
        if name in ("nan", "<NA>"):
            raise InputError(f"The label {name!r} looks like a missing value: leave its trials out. {advice}")
        first = spellings.setdefault(name.strip().casefold(), name)
        if first != name and len(name.strip()) > 1:
            raise InputError(f"The labels {first!r} and {name!r} would be two classes: spell them alike. {advice}")


def class_names(classes: Sequence[str] | None) -> tuple[str, ...] | None:
    if classes is None:
        return None
    array = as_array("classes", classes)
    array = as_vector(array, array.size)
    names = tuple(n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in array.ravel().tolist())
    if array.ndim != 1 or not names or len(set(names)) < len(names):
        raise InputError(f"classes must be a list of distinct names, one for each class from 0 on, not {classes!r}.")
    return names


def checked_mask(mask: ArrayLike, lengths: np.ndarray, steps: int, *, batch_first: bool, listed: bool) -> np.ndarray:
    padded = _padded("mask", mask, lengths, steps) if listed else None
    array = as_numbers("mask", mask if padded is None else padded)
    trials = len(lengths)
    if padded is None and batch_first and array.shape[:2] == (trials, steps):
        array = array.swapaxes(0, 1)
    if array.shape[:2] != (steps, trials) or array.ndim > 3 or array.size == 0:
        hint = " It looks trial first: pass mask.T." if array.shape == (trials, steps) else ""
        if array.ndim == 3 and array.shape[:2] == (trials, steps):
            hint = " It looks trial first: swap its first two axes."
        raise InputError(f"mask must be (T, N) = {(steps, trials)}, or (T, N, K) by output, not {array.shape}.{hint}")
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.dtype != bool:
        array = array.astype(array.dtype if array.dtype == np.float64 else np.float32, copy=False)
        bad = ~((array >= 0) & (array <= np.finfo(np.float32).max))
        refuse_trials(
            "mask", np.atleast_3d(bad).max((0, 2)), lambda i: f"has {array[:, i][bad[:, i]][0]}",
            "A mask holds True and False, or finite weights of at least 0.",
        )  # fmt: skip
    return np.array(simplest(array), order="C")


def check_mask_width(mask: np.ndarray, targets: np.ndarray, per_step: bool) -> None:
    width = int(np.prod(targets.shape[1 + per_step :]))
    if mask.ndim == 3 and mask.shape[2] != width:
        classes = width == 1 and targets.dtype.kind == "i"
        cause = "the targets are classes, which all outputs answer together" if classes else f"the targets have {width}"
        raise InputError(f"mask of shape {mask.shape} is by output, for {mask.shape[2]} outputs, but {cause}.")


def _padded(name: str, value: ArrayLike, lengths: np.ndarray, steps: int) -> np.ndarray | None:
    """A list with one value for each step of each trial as (T, N, ...); None for anything else."""
    if not is_per_trial_list(value) or len(value) != len(lengths):
        return None
    arrays = [as_array(f"{name}: trial {trial}", x) for trial, x in enumerate(value)]
    if any(x.ndim not in (1, 2) for x in arrays):
        return None
    sizes = np.array([len(x) for x in arrays])
    misfit = (sizes < lengths) | (sizes > steps)
    if arrays[0].ndim == 1 and (sizes == sizes[0]).all() and misfit.any():
        return None
    refuse_trials(name, misfit, lambda i: f"has {sizes[i]} steps but its inputs have {lengths[i]}")
    refuse_trials(
        name, np.array([x.shape[1:] != arrays[0].shape[1:] for x in arrays]),
        lambda i: f"has shape {arrays[i].shape} but trial 0 has {arrays[0].shape}",
    )  # fmt: skip
    return pad(arrays, steps)


def _refuse(targets: np.ndarray, bad: np.ndarray, per_step: bool, problem: str, advice: str = "") -> None:
    if bad.any():
        targets, bad = (np.moveaxis(x, int(per_step), 0).reshape(x.shape[per_step], -1) for x in (targets, bad))
        refuse_trials("targets", bad.max(1), lambda i: f"has {targets[i][bad[i]].tolist()[0]!r} {problem}", advice)
