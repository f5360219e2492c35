"""The network and settings that ``snn-trainer train`` picks for a file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..cells import ALIF, LIF, AdLIF, CubaLIF
from ..errors import InputError
from ..networks import Dropout, Readout, Spiking, Stack
from ..trials import Augment, Trials
from ..windows import Window, host_mask

_CELLS = {"adlif": AdLIF, "lif": LIF, "cubalif": CubaLIF, "alif": ALIF}
_FEW_TRIALS = 600
_MOST_CLASSES = 10_000


@dataclass(frozen=True)
class Recipe:
    """Fields with a flag of the same name can be changed from the shell."""

    hidden: Sequence[int] = (128, 128)
    cell: str = "adlif"
    recurrent: bool = True
    dropout: float = 0.15
    lr: float = 0.01
    batch_size: int = 64
    epochs: int = 30
    calibrate: float = 0.02
    augment: Augment | None = None

    def network(self, trials: Trials, window: Window, seed: int, backend: str) -> Stack:
        layers: list[Any] = []
        for inputs, size in zip([trials.channels, *self.hidden], self.hidden, strict=False):
            layers.append(Spiking(inputs, size, _CELLS[self.cell](), recurrent=self.recurrent))
            layers += [Dropout(self.dropout)] if self.dropout else []
        readout = _readout(self.hidden[-1], trials, window)
        return Stack(*layers, readout, dt=trials.dt or 1.0, seed=seed, backend=backend, calibrate=self.calibrate)


CUED = Recipe(hidden=(128,), dropout=0.0, batch_size=32, epochs=15)


def has_classes(trials: Trials) -> bool:
    return np.asarray(trials[0].targets).dtype.kind == "i"


def choose(trials: Trials) -> Recipe:
    if len(trials) < _FEW_TRIALS:
        small = Recipe(hidden=(64,), batch_size=16, epochs=60)
        if not (has_classes(trials) and trials[0].inputs.dtype == np.uint8):
            return small
        # A recording session: with recurrence, or without heavy noise, the network learns its few trials by heart.
        return replace(small, recurrent=False, dropout=0.3, calibrate=0.05, augment=Augment(drop=0.2))
    return Recipe(epochs=int(np.clip(100_000 // len(trials), 10, 60)))


def _readout(inputs: int, trials: Trials, window: Window) -> Readout:
    targets = np.asarray(trials.targets)
    scored = host_mask(window, trials.steps, trials.events, trials.lengths, trials.mask)
    values = targets[scored] if trials.per_step else targets[scored.any(0)]
    values = values.reshape(len(values), int(np.prod(values.shape[1:])))
    if has_classes(trials):
        classes = len(trials.classes) if trials.classes else int(values.max(initial=0)) + 1
        if classes > _MOST_CLASSES:
            raise InputError(f"Integer targets are classes, but one is {classes - 1}. Save them as floats to regress.")
        return Readout(inputs, max(classes, 2))
    values = values[np.isfinite(values).all(1)]  # The Trainer names the others.
    if not len(values):
        return Readout(inputs, values.shape[1])
    # Start at the targets' own mean and scale, whatever their unit.
    readout = Readout(inputs, values.shape[1], bias=values.mean(0))
    readout.gain.value = np.float32(np.sqrt(values.var(0).mean()) or 1)
    return readout
