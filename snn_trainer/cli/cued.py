"""The built-in task's Trainer. experiments/cued_report.py shows the same subclass as a user would write it."""

import jax
import numpy as np

from .. import losses
from ..batch import Batch
from ..networks import Network
from ..training import Trainer
from ..trials import Trials
from ..windows import before


class BuiltInCuedReport(Trainer):
    def loss(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        return super().loss(outputs, batch) + losses.squared_error(outputs, 0.0, before().mask(batch))

    def metrics(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return {"error": super().loss(outputs, batch)}


def start_readout(net: Network, trials: Trials) -> None:
    """At the targets' mean and spread."""
    targets = np.asarray(trials.targets)
    net.populations[net.graph.outputs[0]].bias = targets.mean(keepdims=True).ravel()
    net.projections[-1].gain = targets.std()
