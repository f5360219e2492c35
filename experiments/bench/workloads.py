"""The workloads, and the data and weights that every contender gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

TAU, READOUT_TAU, LEARNING_RATE = 10.0, 5.0, 1e-5  # At dt = 1 ms. The small rate keeps the firing steady.
DECAY, READOUT_DECAY = float(np.exp(-1 / TAU)), float(np.exp(-1 / READOUT_TAU))


@dataclass(frozen=True)
class Workload:
    steps: int
    batch: int
    sizes: tuple[int, ...]  # Inputs, each spiking layer, outputs.
    recurrent: bool
    density: float
    firing: float = 0.025
    batches: int = 8  # In our epoch.

    def data(self, trials: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Bernoulli spikes (T, N, F), targets (N, K), and onsets in the middle half of the trial."""
        rng = np.random.default_rng(0)
        inputs = np.empty((self.steps, trials, self.sizes[0]), np.uint8)
        for step in inputs:
            step[:] = rng.random(step.shape, np.float32) < self.density
        targets = rng.random((trials, self.sizes[-1]), np.float32) / 10
        return inputs, targets, rng.integers(self.steps // 4, 3 * self.steps // 4, trials)


_LONG = Workload(1000, 64, (40, 128, 2), recurrent=True, density=0.03)
_SPEECH = Workload(250, 128, (700, 256, 20), recurrent=True, density=0.04)
_FF = Workload(256, 256, (128, 128, 128, 20), recurrent=False, density=0.1)
AGAINST_PEERS = {"speech": _SPEECH, "ff": _FF, "long": _LONG}
WORKLOADS = AGAINST_PEERS | {
    "speech-dense": replace(_SPEECH, density=0.5, firing=0.5, batches=4),
    "ff-dense": replace(_FF, density=0.5, firing=0.5, batches=4),
    "long-dense": replace(_LONG, density=0.5, firing=0.5, batches=4),
    "long-10x-steps": replace(_LONG, steps=10_000, batches=4),
    "long-10x-trials": replace(_LONG, batch=640, batches=4),
    "long-20000": replace(_LONG, steps=20_000, batches=1),
}


class Weights(NamedTuple):
    """One layer's (from, to) matrices, for ``v = decay * v + x @ inputs + spikes @ recurrent`` and a threshold of 1."""

    inputs: np.ndarray
    recurrent: np.ndarray | None


class Contender(NamedTuple):
    train: Callable[[], int]  # Makes some updates, waits for them, and says how many.
    firing: Callable[[], list[float]]  # Each spiking layer's share of steps with a spike.
    version: str


def load_weights(file: str) -> list[Weights]:
    with np.load(file) as saved:
        return [Weights(saved[f"W{i}"], saved.get(f"V{i}")) for i in range(sum(name[0] == "W" for name in saved))]
