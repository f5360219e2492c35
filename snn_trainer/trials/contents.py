"""Everything a set of trials holds, checked. A ``Trials`` is a choice of rows from one of these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, positive
from .checks import checked_events, is_per_trial_list, step_indices
from .columns import Columns, ImageShape, checked_columns, checked_image_shape
from .inputs import Images, Layout, checked_inputs, flattened, time_first
from .origins import checked_origins, derived
from .store import Store
from .targets import check_mask_width, checked_mask, checked_targets, class_names, encoded


@dataclass(frozen=True)
class Contents:
    """The fields mean what the attributes of ``Trials`` do.

    ``layout`` is the way back to the inputs' given shape. ``inherited`` are the origins that the trials came with.
    """

    store: Store
    steps: int
    targets: np.ndarray | None
    per_step: bool
    events: dict[str, np.ndarray]
    mask: np.ndarray | None
    dt: float | None
    classes: tuple[str, ...] | None
    info: Columns
    channel_info: Columns
    target_info: Columns
    image_shape: ImageShape | None
    continuous: bool
    starts: np.ndarray | None
    inherited: np.ndarray | None
    layout: Layout

    def labels(self, rows: np.ndarray, *, with_steps: bool = True) -> dict[str, Any]:
        """All that goes with the inputs of these rows, as keyword arguments for ``around``.

        Without ``with_steps``, what has a value at each step is left as None.
        """
        targets = self.targets if with_steps or not self.per_step else None
        mask = self.mask if with_steps else None
        return {
            "dt": self.dt,
            "targets": None if targets is None else targets.take(rows, int(self.per_step)),
            "per_step": self.per_step,
            "events": {name: at[rows] for name, at in self.events.items()},
            "mask": None if mask is None else mask.take(rows, 1),
            "classes": self.classes,
            "info": {name: column[rows] for name, column in self.info.items()},
            "channel_info": self.channel_info,
            "target_info": self.target_info,
            "image_shape": self.image_shape,
            "continuous": self.continuous,
            "starts": None if self.starts is None else self.starts[rows],
            "origins": self.origins[rows] if self.may_overlap(rows) else None,
        }

    @property
    def is_recording(self) -> bool:
        """Whether these are uncut stretches of a recording: marked so, or made as one trial with per-step targets."""
        return self.continuous or (len(self.store.lengths) == 1 and self.per_step and self.starts is None)

    @cached_property
    def origins(self) -> np.ndarray:
        """(N, 3) each trial's recording, and the steps of it that the trial holds."""
        return derived(self.store, self.starts) if self.inherited is None else self.inherited

    def may_overlap(self, rows: np.ndarray) -> bool:
        """Whether these rows come from a recording, or some of them are one trial taken twice."""
        is_placed = self.inherited is not None or self.starts is not None or self.is_recording
        return is_placed or len(set(self.store.sources(rows))) < len(rows)

    @cached_property
    def wide_columns(self) -> frozenset[str]:
        """The columns of ``info`` whose values JAX cannot hold: text, and integers past 32 bits."""
        return frozenset(
            name
            for name, column in self.info.items()
            if column.dtype.kind == "U" or (column.dtype.kind in "iu" and (column != column.astype(np.int32)).any())
        )


def from_arrays(
    inputs: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    dt: float | None = None,
    batch_first: bool = False,
    image_shape: Sequence[int] | None = None,
    **rest: Any,
) -> Contents:
    dt = checked_dt(dt)
    inputs, found = flattened(inputs)
    if found is not None:
        if image_shape is not None and tuple(image_shape) != found:
            raise InputError(f"image_shape={image_shape} is given, but the inputs are images of {found}.")
        image_shape = found
    store, steps, layout = checked_inputs(inputs, lengths, dt, batch_first)
    if found is not None:
        layout = Images(layout, found)
    listed = is_per_trial_list(inputs)
    return around(
        store, steps, dt=dt, layout=layout, batch_first=batch_first, listed=listed, image_shape=image_shape, **rest
    )


def around(
    store: Store,
    steps: int,
    *,
    dt: float | None,
    targets: ArrayLike | None = None,
    onsets: ArrayLike | None = None,
    events: Mapping[str, ArrayLike] | None = None,
    mask: ArrayLike | None = None,
    classes: Sequence[str] | None = None,
    info: Mapping[str, ArrayLike] | None = None,
    channel_info: Mapping[str, ArrayLike] | None = None,
    target_info: Mapping[str, ArrayLike] | None = None,
    image_shape: Sequence[int] | None = None,
    continuous: bool = False,
    starts: ArrayLike | None = None,
    origins: ArrayLike | None = None,
    layout: Layout = time_first,
    batch_first: bool = False,
    listed: bool = False,
    per_step: bool | None = None,
) -> Contents:
    """Check what goes with inputs that are already stored. ``per_step`` is given where it is already known."""
    lengths = store.lengths
    names = class_names(classes)
    if targets is None:
        per_step = False
    else:
        if per_step is None:
            targets, per_step = checked_targets(targets, lengths, steps, batch_first=batch_first, listed=listed)
        else:
            targets = np.asarray(targets)
            leading = (steps, len(lengths)) if per_step else (len(lengths),)
            if targets.shape[: len(leading)] != leading or targets.ndim > len(leading) + 1:
                raise InputError(f"targets of shape {targets.shape} should start with {leading}.")
        targets, names = encoded(targets, names, per_step)
    if mask is not None:
        mask = checked_mask(mask, lengths, steps, batch_first=batch_first, listed=listed)
        if targets is not None:
            check_mask_width(mask, np.asarray(targets), per_step)
    if starts is not None:
        starts = step_indices("starts", starts, len(lengths), steps, dt).astype(np.int64)
    elif continuous:
        starts = np.cumsum(lengths, dtype=np.int64) - lengths
    return Contents(
        store=store,
        steps=steps,
        targets=targets,
        per_step=per_step,
        events=checked_events(onsets, events, lengths, steps, dt),
        mask=mask,
        dt=dt,
        classes=names,
        info=checked_columns("info", info, len(lengths), "trial"),
        channel_info=checked_columns("channel_info", channel_info, store.channels, "channel"),
        target_info=checked_columns("target_info", target_info, target_count(targets, per_step), "float target"),
        image_shape=checked_image_shape(image_shape, store.channels),
        continuous=bool(continuous),
        starts=starts,
        inherited=None if origins is None else checked_origins(origins, len(lengths)),
        layout=layout,
    )


def target_count(targets: Any, per_step: bool) -> int:
    """K, if the targets are floats, and else 0."""
    return 0 if targets is None or targets.dtype.kind != "f" else int(np.prod(targets.shape[1 + per_step :]))


def checked_dt(dt: float | None) -> float | None:
    if dt is None:
        return None
    if getattr(dt, "size", None) == 1:
        # Through text, so that a float32 0.1 is the network's 0.1.
        value: Any = np.asarray(dt).reshape(())[()]
        dt = float(str(value)) if isinstance(value, np.floating) else value
    return positive("dt, the milliseconds in a step,", dt)
