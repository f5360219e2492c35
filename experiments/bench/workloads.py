"""The workloads, and the data and weights that every contender gets."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

TAU, READOUT_TAU, LEARNING_RATE = 10.0, 5.0, 1e-5  # At dt = 1 ms. The small rate keeps the firing steady.
DECAY, READOUT_DECAY = float(np.exp(-1 / TAU)), float(np.exp(-1 / READOUT_TAU))

KERNEL, STRIDE = 5, 2  # Of convolutions, which have no padding.


@dataclass(frozen=True)
class Workload:
    steps: int
    batch: int
    sizes: tuple[int, ...]  # Inputs, each spiking layer, outputs.
    recurrent: bool
    density: float
    firing: float = 0.025
    batches: int = 8  # In our epoch.
    images: tuple[tuple[int, int, int], ...] = ()  # Where the spiking layers are convolutions: the shapes of `sizes`.
    synapses: int = 0  # Of each neuron, where the recurrence is sparse.

    def data(self, trials: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Bernoulli spikes (T, N, F), targets (N, K), and onsets in the middle half of the trial."""
        rng = np.random.default_rng(0)
        inputs = np.empty((self.steps, trials, self.sizes[0]), np.uint8)
        for step in inputs:
            step[:] = rng.random(step.shape, np.float32) < self.density
        targets = rng.random((trials, self.sizes[-1]), np.float32) / 10
        return inputs, targets, rng.integers(self.steps // 4, 3 * self.steps // 4, trials)

    def stills(self, trials: int) -> tuple[np.ndarray, np.ndarray]:
        """Grey images (N, C, H, W), of which the share ``density`` is not black, and targets (N, K)."""
        rng = np.random.default_rng(0)
        shape = (trials, *self.images[0])
        images = rng.random(shape, np.float32) * (rng.random(shape) < self.density)
        return images, rng.random((trials, self.sizes[-1]), np.float32) / 10

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the inputs and of each layer, with the channels last."""
        shapes: list[tuple[int, ...]] = [(height, width, channels) for channels, height, width in self.images]
        return shapes + [(size,) for size in self.sizes[len(shapes) :]]

    def with_channels_last(self, inputs: np.ndarray) -> np.ndarray:
        return np.moveaxis(inputs.reshape(*inputs.shape[:2], *self.images[0]), 2, -1) if self.images else inputs


_LONG = Workload(1000, 64, (40, 128, 2), recurrent=True, density=0.03)
_SPEECH = Workload(250, 128, (700, 256, 20), recurrent=True, density=0.04)
_FF = Workload(256, 256, (128, 128, 128, 20), recurrent=False, density=0.1)
_IMAGES = ((2, 34, 34), (16, 15, 15), (32, 6, 6))
AGAINST_PEERS = {
    "speech": _SPEECH,
    "ff": _FF,
    "long": _LONG,
    "nmnist": Workload(15, 32, (2312, 3600, 1152, 10), recurrent=False, density=0.12, firing=0.05, images=_IMAGES),
    "speech-nearby": replace(_SPEECH, steps=210, batch=100, sizes=(600, 300, 35)),
    "ff-nearby": replace(_FF, steps=300, batch=200, sizes=(100, 150, 110, 10)),
    "long-nearby": replace(_LONG, steps=1200, batch=50, sizes=(50, 150, 3)),
}
SPARSE = Workload(200, 16, (20, 10_000, 2), recurrent=True, density=0.1, firing=0.01, batches=2, synapses=100)
CONVNET = Workload(
    4, 64, (784, 128, 10), False, density=0.5, firing=0.15, images=((1, 28, 28), (32, 14, 14), (64, 7, 7))
)
"""Its ``images`` are the input, and what each convolution and its pool send."""
CONVNET_TAU = 2.0
SIMULATIONS = {"coba": 10, "brunel": 1, "vogels": 10}
"""The seconds of each that a turn simulates."""
OWN_NETWORKS = ("lif", "synapses", "ei", "handwritten", "state")
WORKLOADS = AGAINST_PEERS | {
    "convnet": CONVNET,
    "two-areas": Workload(400, 64, (40, 128, 128, 2), recurrent=True, density=0.03),
    "eprop": Workload(500, 32, (40, 100, 2), recurrent=True, density=0.03),
    "tiny": Workload(20, 8, (5, 16, 2), recurrent=True, density=0.1, batches=200),
    "stream": Workload(200, 8, (40, 256, 2), recurrent=True, density=0.03, batches=1),
    "speech-dense": replace(_SPEECH, density=0.5, firing=0.5, batches=4),
    "ff-dense": replace(_FF, density=0.5, firing=0.5, batches=4),
    "long-dense": replace(_LONG, density=0.5, firing=0.5, batches=4),
    "long-10x-steps": replace(_LONG, steps=10_000, batches=4),
    "long-10x-trials": replace(_LONG, batch=640, batches=4),
    "long-20000": replace(_LONG, steps=20_000, batches=1),
    "sparse": SPARSE,
    "sparse-10x-neurons": replace(SPARSE, sizes=(20, 100_000, 2), batches=1),
    "sparse-batch-8": replace(SPARSE, sizes=(20, 100_000, 2), batch=8, batches=1),
}


class Weights(NamedTuple):
    """One layer's (from, to) matrices, for ``v = decay * v + x @ inputs + spikes @ recurrent`` and a threshold of 1.

    A convolution's ``inputs`` are (to, from, height, width), and the readout takes an image as (channel, y, x).
    """

    inputs: np.ndarray
    recurrent: np.ndarray | None


def channels_last(work: Workload, weights: list[Weights]) -> list[Weights]:
    """For libraries whose images are (y, x, channel), and whose kernels (height, width, from, to)."""
    if not work.images:
        return weights
    *hidden, last = (layer.inputs for layer in weights)
    readout = last.reshape(*work.images[-1], -1).transpose(1, 2, 0, 3).reshape(last.shape)
    return [Weights(matrix, None) for matrix in (*(kernel.transpose(2, 3, 1, 0) for kernel in hidden), readout)]


class Contender(NamedTuple):
    train: Callable[[], int]  # Makes some updates, waits for them, and says how many.
    firing: Callable[[], list[float]]  # Each spiking layer's share of steps with a spike.
    version: str
    clock: Callable[[], float] = time.perf_counter  # In seconds.


def load_weights(file: str) -> list[Weights]:
    with np.load(file) as saved:
        return [Weights(saved[f"W{i}"], saved.get(f"V{i}")) for i in range(sum(name[0] == "W" for name in saved))]
