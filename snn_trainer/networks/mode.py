"""How a network is to be run, and what a run gives back."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import brainpy.math as bm
import jax
import jax.numpy as jnp

from ..backends.circuit import Span
from ..backends.select import Backend
from ..backends.simulate import Chunking
from ..errors import InputError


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
        backend: runs the circuit in place of the network's own, as a learning rule with another gradient does.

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
    backend: Backend | None = None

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


_ambient: ContextVar[Mode | None] = ContextVar("mode", default=None)


def ambient_mode() -> Mode:
    """How the Trainer is running its hooks, which may call any layer's or network's ``run(xs, lengths)``."""
    return _ambient.get() or Mode()


@contextmanager
def ambient(mode: Mode) -> Iterator[None]:
    token = _ambient.set(mode)
    try:
        yield
    finally:
        _ambient.reset(token)


def whole_span(inputs: Any, lengths: Any, channels: int, keys: jax.Array | None = None) -> Span:
    """All the steps of (T, B, channels) inputs."""
    if len(inputs.shape) != 3 or inputs.shape[2] != channels:
        raise InputError(f"The network takes inputs of shape (T, B, {channels}), not {inputs.shape}.")
    steps, size, _ = inputs.shape
    lengths = jnp.full(size, steps) if lengths is None else jnp.asarray(bm.as_jax(lengths))
    if lengths.shape != (size,):
        raise InputError(f"Inputs of shape {inputs.shape} need lengths of shape ({size},), not {lengths.shape}.")
    if keys is None or len(keys) != size:  # A hook may run other trials than the batch's.
        keys = jnp.arange(size, dtype=jnp.uint32) + (0 if keys is None else keys[0])
    return Span(0, steps, lengths.astype(jnp.int32), keys)
