"""Dropout between layers."""

from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp

from ..batch import as_floats
from ..errors import InputError, positive
from ..kernels import draws
from . import context
from .base import whole_span


class Dropout(bp.DynamicalSystem):
    """In training, drops each value with probability ``rate`` and scales the rest up to match.

    It acts on what goes to the next layer, not on a layer's own recurrence. ``rate`` is the share *dropped*;
    ``bp.dnn.Dropout`` takes the share kept.
    """

    def __init__(self, rate: float) -> None:
        super().__init__(mode=bm.training_mode)
        self.rate = positive("The dropout rate", rate, or_zero=True)
        if self.rate >= 1:
            raise InputError(f"The dropout rate is the share that is dropped, and must be below 1, not {rate}.")
        self._position = -1  # A Stack numbers its layers.

    def run(self, xs: Any, lengths: Any = None) -> jax.Array:
        """Whole sequences (T, B, F). Values are dropped only inside a Trainer's update."""
        xs, keys = as_floats(xs), context.current().keys
        if keys is None:
            return xs
        return draws.dropped(xs, self.rate, self._position % 2**30, whole_span(xs, lengths, xs.shape[-1], keys))

    def update(self, x: Any) -> jax.Array:
        x = as_floats(bm.as_jax(x))
        if not bp.share.load("fit", False):
            return x
        return jnp.where(bm.as_jax(bm.random.rand(*x.shape)) >= self.rate, x / (1 - self.rate), 0)
