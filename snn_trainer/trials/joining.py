"""Joining the labels of several sets of trials that belong in one file."""

from typing import Any

import numpy as np

from ..errors import InputError
from .contents import Contents
from .limits import check_size


class Labels:
    """Collects everything but the inputs, part by part."""

    def __init__(self) -> None:
        self.steps = 0
        self._form: dict[str, Any] = {}
        self._per_trial: dict[str, list[np.ndarray]] = {}
        self._per_step: dict[str, list[np.ndarray]] = {}

    def add(self, data: Contents, rows: np.ndarray) -> None:
        form = _form(data)
        self._form = self._form or form
        for name, first in self._form.items():
            if form[name] != first:
                raise InputError(f"The parts differ in their {name}: the first has {first}, a later one {form[name]}.")
        self.steps = max(self.steps, data.steps)
        arrays = {"lengths": data.store.lengths, "targets": data.targets, "mask": data.mask}
        for name, array in (arrays | {f"events/{name}": at for name, at in data.events.items()}).items():
            if array is None:
                continue
            if name == "mask" or (name == "targets" and data.per_step):
                self._per_step.setdefault(name, []).append(array[:, rows])
            else:
                self._per_trial.setdefault(name, []).append(array[rows])

    def joined(self) -> dict[str, np.ndarray]:
        if not self._form:
            raise InputError("There are no parts to save.")
        joined = {name: np.concatenate(parts) for name, parts in self._per_trial.items()}
        for name, parts in self._per_step.items():
            check_size(name, (self.steps, len(joined["lengths"]), *parts[0].shape[2:]), parts[0].dtype)
            padded = [np.pad(x, [(0, self.steps - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in parts]
            joined[name] = np.concatenate(padded, axis=1)
        return joined


def _form(data: Contents) -> dict[str, Any]:
    targets = "none"
    if data.targets is not None:
        kind = "floats" if data.targets.dtype.kind == "f" else "integers"
        each = data.targets.shape[1 + data.per_step :]
        targets = f"{kind} of shape {each} a {'step' if data.per_step else 'trial'}"
    return {
        "channels": data.store.channels,
        "dt": data.dt,
        "classes": data.classes,
        "events": list(data.events),
        "targets": targets,
        "mask": "none" if data.mask is None else "one",
    }
