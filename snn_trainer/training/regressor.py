"""The Regressor."""

import jax

from ..batch import Batch
from . import tally
from .tally import Sums
from .trainer import Trainer


class Regressor(Trainer):
    """A ``Trainer`` that also scores "r2": ``1 - Σ (output - target)² / Σ (target - its mean)²``.

    The sums run over the scored steps of all trials, and the result is averaged over the outputs whose target varies.
    They take the mask's weights, and leave out targets that are NaN.
    A subclass keeps it, whatever its ``loss`` and ``metrics``.

    Example:
        >>> import numpy as np
        >>> import snn_trainer as st
        >>> net = st.Stack(st.Readout(1, 1, weights=[[0.0]]), backend="loop")  # Answers 0, the targets' mean.
        >>> st.Regressor(net).evaluate(st.Trials(np.ones((5, 2, 1)), [-2.0, 2.0]))
        {'loss': 4.0, 'r2': 0.0}
    """

    def _pooled_sums(self, outputs: jax.Array, batch: Batch, mask: jax.Array) -> Sums:
        return {"moments/r2": tally.moments(outputs, batch.targets, mask)}
