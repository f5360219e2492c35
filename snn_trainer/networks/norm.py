"""Batch normalisation of what a projection delivers."""

from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from ..backends.pieces import Statistics
from ..circuit.core import Norm
from ..errors import InputError
from . import weights
from .part import Part

_MOMENTUM = 0.1


class BatchNorm(Part):
    """``scale * (x - mean) / sqrt(variance + 1e-5)``, with one of each a channel. The target's bias is the shift.

    In training, the mean and the variance are the batch's, over all of its trials' steps and a channel's neurons.

    Attributes:
        scale: trained with the weights.
        mean, variance: the running statistics, which all else uses. They follow the batches' as in PyTorch, with a
            momentum of 0.1, but start from the first batch's.
        batches: how many have gone into them.
    """

    def __init__(self, channels: int, trained: bool) -> None:
        super().__init__()
        self.scale = (bm.TrainVar if trained else bm.Variable)(self._array(np.ones(channels)))
        self.mean = bm.Variable(self._array(np.zeros(channels)))
        self.variance = bm.Variable(self._array(np.ones(channels)))
        self.batches = bm.Variable(self._array(0.0))
        self._seal()

    @property
    def is_fresh(self) -> bool:
        """Whether it has been neither trained nor assigned."""
        return not float(self.batches.value) and bool(np.all(np.asarray(self.scale.value) == 1))

    def of(self, signal: str) -> Norm:
        return Norm(signal, self.scale.value)

    def affine(self) -> tuple[jax.Array, jax.Array]:
        """Each channel's factor and shift, by the running statistics."""
        return self.of("").affine(self.mean.value, self.variance.value)

    def follow(self, batch: Statistics) -> None:
        """Move the running statistics towards those of a training batch, unless it holds no trial."""
        mean, variance, count = jax.lax.stop_gradient(batch)
        share = jnp.where(count > 0, jnp.maximum(_MOMENTUM, 1 / (self.batches.value + 1)), 0)
        unbiased = variance * count / jnp.maximum(count - 1, 1)
        self.mean.value += share * (mean - self.mean.value)
        self.variance.value += share * (unbiased - self.variance.value)
        self.batches.value += count > 0

    def start_from(self, batch: Statistics) -> None:
        """Take the statistics that calibration has found, until training brings others."""
        self.mean.value, self.variance.value = batch.mean, batch.variance

    def __repr__(self) -> str:
        return f"BatchNorm({self.scale.size})"

    def _edit(self, name: str, value: Any) -> bool:
        if name not in ("scale", "mean", "variance"):
            return False
        values = weights.checked_each(f"The norm's {name}", value, self.scale.shape)
        if name == "variance" and (values < 0).any():
            raise InputError("The norm's variance cannot be negative.")
        getattr(self, name).value = self._array(values)
        if name != "scale":  # So that the next batch does not replace what was given.
            self.batches.value = self._array(1 / _MOMENTUM)
        return True
