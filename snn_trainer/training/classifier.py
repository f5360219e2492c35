"""The Classifier."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import losses
from ..batch import Batch
from ..errors import InputError
from ..trials import Trials
from . import inference
from .feed import Source
from .trainer import Trainer


class Classifier(Trainer):
    """A ``Trainer`` for class labels, by cross-entropy. The network has one output a class.

    Args:
        pool: how the window's outputs become one answer: "mean", "max", "last", or "softmax" (the sum of each step's
            softmax). None scores every step. "auto" is "mean" for a label a trial, and None for a label a step.
        options: as for ``Trainer``.
    """

    _has_classes = True

    def __init__(
        self, net: Any, opt: Any = None, data: Source | None = None, *, pool: str | None = "auto", **options: Any
    ) -> None:
        self.pool = pool
        super().__init__(net, opt, data, **options)

    def loss(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        if outputs.ndim == 2 or outputs.shape[2] == 1:
            raise InputError("A Classifier needs one output a class, so at least 2. With 1, its loss is always 0.")
        pool = self._pool_for(batch)
        over_time = "mean" if pool else self.reduction
        return losses.cross_entropy(outputs, batch.targets, self.window.mask(batch), over_time=over_time, pool=pool)

    def metrics(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return {"accuracy": losses.accuracy(outputs, batch.targets, self.window.mask(batch), pool=self._vote(batch))}

    def classify(self, trials: Trials) -> np.ndarray:
        """The class of each trial (N,), -1 where its window is empty; or, with labels by step, of each step (T, N)."""
        classes = inference.predict(self, trials)[1]
        assert classes is not None
        return classes

    def _labels_by_step(self, batch: Batch) -> bool:
        return bool(self._checker.labels_by_step) if batch.targets is None else batch._per_step

    def _pool_for(self, batch: Batch) -> str | None:
        if self.pool == "auto":
            return None if self._labels_by_step(batch) else "mean"
        if self.pool is not None and batch._per_step:
            raise InputError(f"pool={self.pool!r} gives one answer a trial, but these trials have a label a step.")
        return self.pool

    def _vote(self, batch: Batch) -> str | None:
        """A trial with one label gets one answer, even where every step is scored."""
        return self._pool_for(batch) or (None if self._labels_by_step(batch) else "softmax")

    def _conclude(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        mask, pool = self.window.mask(batch), self._vote(batch)
        if pool is None:
            return outputs.argmax(-1)
        return jnp.where(mask.any(0), losses.pooled(outputs, mask, pool).argmax(-1), -1)
