"""The same trials with some of their parts changed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from .checks import as_array, is_per_trial_list
from .contents import Contents, around, checked_dt, from_arrays
from .inputs import Chosen
from .origins import narrowed, overlaps
from .store import Gathered


def replaced(data: Contents, rows: np.ndarray, changes: dict[str, Any], inputs: Callable[[], np.ndarray]) -> Contents:
    """``changes`` are arguments of ``Trials``. ``inputs`` gives the dense inputs, should they need cutting anew."""
    if "batch_first" in changes and "inputs" not in changes:
        raise InputError("batch_first describes new inputs, so replace takes it only with inputs=.")
    labels = data.labels(rows)
    kept_onsets = labels["events"].pop("onset")
    events = changes.get("events")
    if not (isinstance(events, Mapping) and "onset" in events):
        labels["onsets"] = kept_onsets
    if not changes.get("continuous", True):
        labels["starts"] = None
    if "targets" in changes:
        changes = _new_targets(changes["targets"], labels) | {k: v for k, v in changes.items() if k != "targets"}
    labels |= changes

    if "inputs" not in changes and "lengths" not in changes:
        labels["dt"] = checked_dt(labels["dt"])
        listed = any(isinstance(labels[name], list) for name in ("targets", "mask"))
        store = Gathered([(data.store, rows)])
        return around(store, data.steps, layout=Chosen(data.layout, rows), listed=listed, **labels)
    if "inputs" not in changes:
        labels["inputs"] = inputs()
    time_axis = 1 if changes.get("batch_first") else 0
    if not is_per_trial_list(labels["inputs"]) and np.shape(labels["inputs"])[time_axis:][:1] == (data.steps,):
        labels.setdefault("lengths", data.store.lengths[rows])
    origins = labels.pop("origins")
    new = from_arrays(**labels)
    old, lengths = data.store.lengths[rows], new.store.lengths
    if origins is None or len(old) != len(lengths):
        return new
    if "inputs" not in changes:
        origins = narrowed(origins, old, np.zeros_like(lengths), lengths)
    elif (old != lengths).any() and overlaps(origins, origins).max() == 1:
        return new  # These inputs count other steps, and so are a recording of their own.
    return replace(new, inherited=origins)


def _new_targets(targets: ArrayLike | None, old: Mapping[str, Any]) -> dict[str, Any]:
    """An array of the old shape is per step if the old one was. Class names stay only with integers."""
    same_shape = old["targets"] is not None and getattr(targets, "shape", None) == old["targets"].shape
    parts = targets if is_per_trial_list(targets) else [targets]
    integers = all(as_array("targets", part).dtype.kind in "biu" for part in parts)
    return {
        "targets": as_array("targets", targets) if same_shape else targets,
        "per_step": old["per_step"] if same_shape else None,
        "classes": old["classes"] if integers else None,
        "target_info": None,
    }
