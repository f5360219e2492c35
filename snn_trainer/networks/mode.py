"""How a network is to be run, and what a run gives back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from ..backends.simulate import Chunking


@dataclass(frozen=True)
class Mode:
    """The settings of one run. The default is plain evaluation.

    Attributes:
        keys: uint32 (B,), which seed each trial's draws.
        training: turns on dropout, noise and running statistics.
        noise: turns on noise alone, in evaluation.
        chunking: how long trials are cut up for the backward pass.
        mesh: the devices that share the trials.
        record, voltages: whether the spiking populations' spikes, and their voltages, are returned.
        lesions: for a population's name, (H,) factors on what it sends: 1 keeps a neuron and 0 silences it.
        progress: the share of the training that is done, from 0 to 1. Learned delays sharpen as it grows.

    >>> Mode(training=True).noisy
    True
    """

    keys: jax.Array | None = None
    training: bool = False
    noise: bool = False
    chunking: Chunking = field(default_factory=Chunking)
    mesh: jax.sharding.Mesh | None = None
    record: bool = False
    voltages: bool = False
    lesions: dict[str, Any] = field(default_factory=dict)
    progress: Any = 1.0

    @property
    def noisy(self) -> bool:
        return self.training or self.noise


class Activity(NamedTuple):
    """The result of a run, zero past each trial's length. The dicts are by spiking population, in the driver's order.

    >>> import numpy as np
    >>> Activity(np.zeros((10, 4, 2)), {"motor": np.ones((4, 8))}, {}, {}).counts["motor"].shape
    (4, 8)
    """

    outputs: jax.Array  # (T, B, K).
    counts: dict[str, jax.Array]  # Each (B, H).
    spikes: dict[str, jax.Array]  # Each (T, B, H), where ``Mode.record`` asks.
    voltages: dict[str, jax.Array]  # Each (T, B, H), where ``Mode.voltages`` asks.
