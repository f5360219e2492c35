"""What a network did on some trials, as plain arrays that plots read."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Recording:
    """The result of ``trainer.record(trials)``. Arrays are time first, and zero past each trial's length.

    Attributes:
        outputs: (T, N, K).
        spikes: each spiking layer's (T, N, H) spikes, by the layer's attribute path, in the network's order.
        voltages: the same layers' (T, N, H) voltages.
        window: bool (T, N), the scored steps.
        lengths: (N,) steps.
        events: each event's (N,) steps, "onset" among them.
        dt: the step in ms.
        targets: as in the trials, or None.
        predictions: for a Classifier, the class of each trial (N,) or of each step (T, N); else None.
        classes: the classes' names, where the trials have them.
    """

    outputs: np.ndarray
    spikes: dict[str, np.ndarray]
    voltages: dict[str, np.ndarray]
    window: np.ndarray
    lengths: np.ndarray
    events: dict[str, np.ndarray]
    dt: float
    targets: np.ndarray | None = None
    predictions: np.ndarray | None = None
    classes: tuple[str, ...] | None = None
