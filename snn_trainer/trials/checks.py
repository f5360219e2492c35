"""Turning what a user gave into arrays, or refusing it by trial and value."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError

BATCH_FIRST_HINT = " The inputs look trial first, (N, T, F): if so, pass batch_first=True."


def as_array(name: str, value: object) -> np.ndarray:
    """A NumPy view or copy of a NumPy, JAX, BrainPy or Awkward array, or of a list."""
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries. Fill them, and use lengths= or mask= to leave steps out.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as one array: {str(error).splitlines()[0]}") from None
    # NumPy files bfloat16 and its kin under "void".
    return array.astype(np.float32) if array.dtype.kind == "V" and "float" in array.dtype.name else array


def as_numbers(name: str, value: object, kinds: str = "biuf") -> np.ndarray:
    array = as_array(name, value)
    if array.dtype.kind not in kinds:
        found = {"c": "complex numbers", "U": "text", "S": "text", "b": "booleans"}.get(array.dtype.kind)
        found = found or (type(value).__name__ if array.ndim == 0 else f"values of type {array.dtype}")
        raise InputError(f"{name} must hold real numbers, not {found}.")
    return array


def as_text(array: np.ndarray) -> np.ndarray:
    """An array of bytes, dates or text of any kind as NumPy's fixed-width text."""
    if array.dtype.kind == "S":
        return np.strings.decode(array, "utf-8", "replace")
    return np.array(array.tolist(), str) if array.dtype.kind == "T" else array.astype(str)


def as_vector(array: np.ndarray, size: int) -> np.ndarray:
    """A row or a column of ``size`` values, as MATLAB and R save a vector, with one axis. Anything else unchanged."""
    return array.reshape(size) if array.shape in ((1, size), (size, 1)) else array


def refuse_trials(name: str, bad: np.ndarray, problem: Callable[[int], str], advice: str = "") -> None:
    """Raise if any trial is ``bad``; ``problem(trial)`` says what is wrong with the first."""
    if bad.any():
        trial = int(bad.argmax())
        others = int(bad.sum()) - 1
        more = f" (likewise {others} more {'trials' if others > 1 else 'trial'})" if others else ""
        raise InputError(f"{name}: trial {trial} {problem(trial)}{more}. {advice}".strip())


def step_indices(name: str, value: object, trials: int, steps: int, dt: float | None) -> np.ndarray:
    """One whole, non-negative number a trial, not yet narrowed to int32."""
    array = as_vector(as_numbers(name, value, "iuf"), trials)
    if array.shape != (trials,):
        hint = BATCH_FIRST_HINT if array.shape[:1] == (steps,) and steps > 1 else ""
        if array.size == 1:
            hint = f" To give all trials the same step, pass np.full({trials}, step)."
        raise InputError(f"{name} must have one value a trial, shape ({trials},), not {array.shape}.{hint}")
    if array.dtype.kind == "f":
        broken = ~np.isfinite(array) | (array != np.floor(array))
        refuse_trials(name, broken, lambda i: f"has {array[i]!s}, which is not a whole number", _in_steps(dt))
    refuse_trials(name, array < 0, lambda i: f"has {array[i]!s}, but steps count from 0 at the trial's start")
    return array


def checked_lengths(value: object, trials: int, steps: int, dt: float | None) -> np.ndarray:
    if value is None:
        return np.full(trials, steps, np.int32)
    lengths = step_indices("lengths", value, trials, steps, dt)
    refuse_trials("lengths", lengths == 0, lambda _: "has length 0", "Leave empty trials out.")
    refuse_trials(
        "lengths", lengths > steps, lambda i: f"has length {lengths[i]!s} but the inputs have {steps} steps",
        _in_steps(dt),
    )  # fmt: skip
    return lengths.astype(np.int32)


def checked_events(
    onsets: ArrayLike | None, events: Mapping[str, ArrayLike] | None, lengths: np.ndarray, steps: int, dt: float | None
) -> dict[str, np.ndarray]:
    """All events by name, the onset first."""
    if events is not None and not isinstance(events, Mapping):
        raise InputError(f'events must map names to steps, as in {{"go": steps}}, not be a {type(events).__name__}.')
    others = dict(events or {})
    for name in others:
        if not isinstance(name, str) or not name or "/" in name or name == ".":
            raise InputError(f"An event's name must be text without a slash, not {name!r}.")
    given = others.pop("onset", None)
    if onsets is None:
        onsets = np.zeros(len(lengths), np.int32) if given is None else given
    elif given is not None and not np.array_equal(as_array("onsets", onsets), as_array("onsets", given)):
        raise InputError('onsets and events["onset"] are both given and differ. Give one of them.')

    def checked(label: str, value: object, last: np.ndarray) -> np.ndarray:
        at = step_indices(label, value, len(lengths), steps, dt)
        refuse_trials(label, at > last, lambda i: f"has step {at[i]!s} but is {lengths[i]} steps long", _in_steps(dt))
        return at.astype(np.int32)

    # An onset opens a window, so it must lie inside the trial; another event may close one at the trial's end.
    rest = {name: checked(f"events[{name!r}]", others[name], lengths) for name in sorted(others)}
    return {"onset": checked("onsets", onsets, lengths - 1), **rest}


def _in_steps(dt: float | None) -> str:
    return f"Give step indices, counted from 0: divide times in ms by dt{'' if dt is None else f'={dt}'}."


def is_awkward(value: object) -> TypeGuard[Any]:
    return type(value).__module__.partition(".")[0] == "awkward"


def is_per_trial_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether ``value`` is a container of one array a trial, and not an array with time first."""
    boxed = (
        getattr(value, "dtype", None) == np.object_ and getattr(value, "ndim", 0) == 1
    )  # From MATLAB's cells, or pandas.
    return boxed or isinstance(value, list | tuple) or is_awkward(value)
