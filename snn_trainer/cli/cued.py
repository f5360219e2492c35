"""The built-in task's Trainer. experiments/cued_report.py shows the same subclass as a user would write it."""

import jax

from .. import losses
from ..batch import Batch
from ..training import Trainer
from ..windows import before


class BuiltInCuedReport(Trainer):
    def loss(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        return super().loss(outputs, batch) + losses.squared_error(outputs, 0.0, before().mask(batch))

    def metrics(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return {"error": super().loss(outputs, batch)}
