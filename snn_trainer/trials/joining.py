"""Joining several sets of trials into one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..masks import by_output
from .contents import Contents, around
from .limits import check_size
from .origins import on_one_clock
from .store import Gathered

_OTHER_UNITS = ' For sessions with different units, use Trials.concat(parts, channels="union").'


def joined(parts: Sequence[tuple[Contents, np.ndarray]]) -> Contents:
    """The chosen rows of each part, one after another. The inputs stay where they are."""
    labels = Labels()
    with_origins = any(data.may_overlap(rows) for data, rows in parts)
    for data, rows in parts:
        labels.add(data, rows, with_origins=with_origins)
    arguments = labels.joined()
    return around(Gathered([(data.store, rows) for data, rows in parts]), labels.steps, **arguments)


class Labels:
    """Collects everything but the inputs, part by part."""

    def __init__(self) -> None:
        self.steps = 0
        self.lengths: list[np.ndarray] = []
        self._form: dict[str, Any] = {}
        self._parts: list[dict[str, Any]] = []
        self._origins: list[np.ndarray] = []
        self._are_recordings = True

    def add(self, data: Contents, rows: np.ndarray, *, with_origins: bool = True) -> None:
        """Origins take a pass over the inputs. They may be left out if none of all the parts has any."""
        part = data.labels(rows)
        form = _form(data)
        self._form = self._form or form
        for name, first in self._form.items():
            if form[name] != first:
                advice = _OTHER_UNITS if name == "channels" else " Make them agree with trials.replace(...)."
                raise InputError(
                    f"The parts differ in their {name}: the first has {first}, "
                    f"part {len(self._parts)} has {form[name]}.{advice}"
                )
        for name, column in self._parts[0]["channel_info"].items() if self._parts else ():
            if not np.array_equal(column.astype(str), data.channel_info[name].astype(str)):
                raise InputError(
                    f"The parts differ in channel_info[{name!r}], so their channels are not the same ones. "
                    "To join them all the same, use trials.replace(channel_info=None) on each." + _OTHER_UNITS
                )
        for name, column in data.target_info.items():
            first = next((own["target_info"][name] for own in self._parts if name in own["target_info"]), column)
            if not np.array_equal(column.astype(str), first.astype(str)):
                raise InputError(
                    f"The parts differ in target_info[{name!r}], so their targets are not the same ones. Keep them "
                    'apart with targets="union", or use trials.replace(target_info=None) on each.'
                )
        self.steps = max(self.steps, data.steps)
        self.lengths.append(data.store.lengths[rows])
        self._parts.append(part)
        self._origins += [data.origins[rows]] if with_origins else []
        self._are_recordings &= data.is_recording

    def joined(self) -> dict[str, Any]:
        """Keyword arguments for ``around``."""
        if not self._parts:
            raise InputError("There are no parts to join.")
        parts = self._parts
        first = parts[0]
        classes = united_classes([part["classes"] for part in parts]) if first["classes"] else None
        targets = None
        if first["targets"] is not None:
            each = [_renumbered(part["targets"], part["classes"], classes) for part in parts]
            targets = self._side_by_side("targets", each) if first["per_step"] else np.concatenate(each)
        origins = starts = None
        if any(part["origins"] is not None for part in parts):
            origins = np.concatenate(self._origins)
            starts = on_one_clock(origins)[:, 0] if any(part["starts"] is not None for part in parts) else None
        return first | {
            "targets": targets,
            "classes": classes,
            "target_info": next((part["target_info"] for part in parts if part["target_info"]), {}),
            "mask": self._mask(),
            "events": {name: np.concatenate([part["events"][name] for part in parts]) for name in first["events"]},
            "info": {name: np.concatenate([part["info"][name] for part in parts]) for name in first["info"]},
            "continuous": self._are_recordings and starts is not None,
            "starts": starts,
            "origins": origins,
        }

    def _side_by_side(self, name: str, arrays: list[np.ndarray]) -> np.ndarray:
        trials = sum(map(len, self.lengths))
        check_size(name, (self.steps, trials, *arrays[0].shape[2:]), arrays[0].dtype)
        padded = [np.pad(x, [(0, self.steps - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays]
        return np.concatenate(padded, axis=1)

    def _mask(self) -> np.ndarray | None:
        masks = [part["mask"] for part in self._parts]
        if all(mask is None for mask in masks):
            return None
        whole = [np.ones((self.steps, len(lengths)), bool) for lengths in self.lengths]
        masks = [by_output(b if a is None else a) for a, b in zip(masks, whole, strict=True)]
        widths = sorted({mask.shape[2] for mask in masks} - {1}) or [1]
        if len(widths) > 1:
            raise InputError(f"The parts' masks are for different numbers of outputs: {widths}.")
        joined = self._side_by_side("mask", [np.broadcast_to(mask, (*mask.shape[:2], *widths)) for mask in masks])
        return joined[..., 0] if widths == [1] else joined


def united_classes(classes: list[tuple[str, ...]]) -> tuple[str, ...]:
    """All the names: sorted if each part's are, as text targets are numbered, and else in order of appearance."""
    names = tuple(dict.fromkeys(name for part in classes for name in part))
    return tuple(sorted(names)) if all(list(part) == sorted(part) for part in classes) else names


def _renumbered(targets: np.ndarray, old: tuple[str, ...] | None, new: tuple[str, ...] | None) -> np.ndarray:
    if old is None or new is None or old == new:
        return targets
    numbers = np.array([new.index(name) for name in old], np.int32)
    # A number that names no class, such as the -1 of a step without a label, goes on naming none.
    return np.where((targets >= 0) & (targets < len(old)), numbers.take(targets, mode="clip"), -1)


def _form(data: Contents) -> dict[str, Any]:
    targets = "none"
    if data.targets is not None:
        kind = "floats" if data.targets.dtype.kind == "f" else "integers"
        each = data.targets.shape[1 + data.per_step :]
        targets = f"{kind} of shape {each} a {'step' if data.per_step else 'trial'}"
    return {
        "channels": data.store.channels,
        "dt": data.dt,
        "targets": targets,
        "classes": "no names" if data.classes is None else "names",
        "events": list(data.events),
        "info": {name: _holds(column) for name, column in data.info.items()},
        "channel_info": sorted(data.channel_info),
        "image_shape": data.image_shape,
    }


def _holds(column: np.ndarray) -> str:
    kind = "text" if column.dtype.kind == "U" else "numbers"
    return kind if column.ndim == 1 else f"{kind} of shape {column.shape[1:]}"
