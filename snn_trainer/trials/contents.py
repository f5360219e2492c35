"""Everything a set of trials holds, checked. A ``Trials`` is a choice of rows from one of these."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError, positive
from .checks import checked_events, is_per_trial_list
from .inputs import Layout, checked_inputs, time_first
from .store import Store
from .targets import checked_mask, checked_targets, class_names, encoded


@dataclass(frozen=True)
class Contents:
    store: Store
    steps: int
    targets: np.ndarray | None
    per_step: bool
    events: dict[str, np.ndarray]
    mask: np.ndarray | None
    dt: float | None
    classes: tuple[str, ...] | None
    layout: Layout


def from_arrays(
    inputs: Any, *, lengths: Any = None, dt: Any = None, batch_first: bool = False, **rest: Any
) -> Contents:
    dt = checked_dt(dt)
    store, steps, layout = checked_inputs(inputs, lengths, dt, batch_first)
    listed = is_per_trial_list(inputs)
    return around(store, steps, dt=dt, layout=layout, batch_first=batch_first, listed=listed, **rest)


def around(
    store: Store,
    steps: int,
    *,
    dt: float | None,
    targets: Any = None,
    onsets: Any = None,
    events: Any = None,
    mask: Any = None,
    classes: Any = None,
    layout: Layout = time_first,
    batch_first: bool = False,
    listed: bool = False,
    per_step: bool | None = None,
) -> Contents:
    """Check what goes with inputs that are already stored. ``per_step`` is given where a file records it."""
    lengths, names = store.lengths, class_names(classes)
    if targets is None:
        per_step = False
    else:
        if per_step is None:
            targets, per_step = checked_targets(targets, lengths, steps, batch_first=batch_first, listed=listed)
        else:
            leading = (steps, len(lengths)) if per_step else (len(lengths),)
            if targets.shape[: len(leading)] != leading or targets.ndim > len(leading) + 1:
                raise InputError(f"targets of shape {targets.shape} should start with {leading}.")
        targets, names = encoded(targets, names, per_step)
    if mask is not None:
        mask = checked_mask(mask, lengths, steps, batch_first=batch_first, listed=listed)
    events = checked_events(onsets, events, lengths, steps, dt)
    return Contents(store, steps, targets, per_step, events, mask, dt, names, layout)


def checked_dt(dt: Any) -> float | None:
    if dt is None:
        return None
    if getattr(dt, "size", None) == 1:
        # Through text, so that a float32 0.1 is the network's 0.1.
        value = np.asarray(dt).reshape(())[()]
        dt = float(str(value)) if isinstance(value, np.floating) else value
    return positive("dt, the milliseconds in a step,", dt)
