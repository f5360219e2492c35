"""Adding up what the steps report, and saying what looks wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import warn

SILENT, SATURATED = 1e-5, 0.9  # Shares of steps with a spike.


class Tally:
    """Sums over batches, in float64. Keys: "trials", "empty", "steps", "sum/<score>", "spikes/<layer>", and so on."""

    def __init__(self, sums: Mapping[str, np.ndarray] | None = None) -> None:
        self.sums = dict(sums or {})

    def add(self, sums: Mapping[str, Any]) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + np.asarray(value, np.float64)

    def count(self, name: str) -> int:
        return int(self.sums.get(name, 0))

    def scores(self, reduction: str) -> dict[str, float]:
        """The loss, reduced as asked, then each metric's mean over the trials."""
        trials = self.count("trials") or np.nan
        loss = float(self.sums.get("sum/loss", np.nan)) / (trials if reduction == "mean" else 1)
        metrics = sorted(name for name in self.sums if name.startswith("sum/") and name != "sum/loss")
        return {"loss": loss, **{name[4:]: float(self.sums[name]) / trials for name in metrics}}

    def firing(self, layers: Sequence[str]) -> dict[str, np.ndarray]:
        """For each layer, the share of steps on which each neuron fired."""
        steps = max(self.count("steps"), 1)
        return {layer: self.sums[f"spikes/{layer}"] / steps for layer in layers if f"spikes/{layer}" in self.sums}


def diagnose(tally: Tally, layers: Sequence[str], trained: Sequence[str], dt: float) -> None:
    for layer, shares in tally.firing(layers).items():
        share = np.abs(shares).mean()
        if share < SILENT:
            warn(
                f"Layer {layer!r} is silent ({1000 * share / dt:.2g} Hz), so only biases can lower the loss. Try "
                "larger input weights, a lower threshold, or a Stack with calibration on. Check the inputs are not 0."
            )
        elif share > SATURATED:
            warn(
                f"Layer {layer!r} is saturated: it fires on {share:.0%} of steps, so its spikes say little. Try "
                "smaller or standardised inputs, a higher threshold, or a penalty on the rate."
            )
    idle = [name for name, moved in zip(trained, tally.sums.get("moved", ()), strict=False) if not moved]
    if idle:
        warn(
            f"No gradient has reached {', '.join(idle)}. Check that the loss depends on each, that the layer before it "
            "fires, and that the surrogate is wide enough; or leave it out of training."
        )
