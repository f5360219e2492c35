"""What a step reports, and the sums of that over batches."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..batch import Batch, targets_per_step
from ..errors import InputError
from ..losses import scored_error
from ..masks import by_output, labelled_steps, scored_steps

Sums = dict[str, jax.Array]

_LONG_ROW = 8192


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Report:
    """Named numbers in one array, so that the host fetches them at once."""

    values: jax.Array
    layout: tuple[tuple[str, int, int, tuple[int, ...]], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, named: Mapping[str, Any]) -> "Report":
        dtype = jnp.result_type(jnp.float32, *named.values())
        layout = []
        start = 0
        for name, value in named.items():
            stop = start + math.prod(jnp.shape(value))
            layout.append((name, start, stop, jnp.shape(value)))
            start = stop
        return cls(jnp.concatenate([jnp.asarray(value, dtype).ravel() for value in named.values()]), tuple(layout))

    def read(self) -> dict[str, Any]:
        """Wait for the step."""
        values = np.asarray(self.values).astype(np.float64)
        return {
            name: values[start:stop].reshape(shape) if shape else values[start]
            for name, start, stop, shape in self.layout
        }


def summed(scores: Sums, counts: Sums, batch: Batch, mask: jax.Array) -> Sums:
    """One batch's sums, from its (B,) scores and (B, H) spike counts."""
    scored = scored_steps(mask, batch.targets, targets_per_step(batch)).any(0)
    return {
        "trials": scored.sum(),
        "empty": (~labelled_steps(mask).any(0) & (batch.lengths > 0)).sum(),
        "steps": batch.lengths.sum(),
        **{f"sum/{name}": jnp.where(scored, values, 0).sum() for name, values in scores.items()},
        **{f"spikes/{name}": _over_trials(count) for name, count in counts.items()},
    }


def _over_trials(counts: jax.Array) -> jax.Array:
    """On several cores, XLA takes fifty times as long to add up very long rows as to multiply them."""
    if counts.shape[1] < _LONG_ROW:
        return counts.sum(0)
    return jnp.matmul(jnp.ones(len(counts), counts.dtype), counts, precision="highest")


def moments(outputs: jax.Array, targets: Any, mask: jax.Array) -> jax.Array:
    """(4, K) over the scored steps: their weight, the targets' mean and summed squares about it, the squared error.

    Raw sums of squares would lose a small variance beside a large mean in float32.
    """
    outputs = jnp.atleast_3d(outputs)
    targets = jnp.asarray(targets, outputs.dtype)
    if outputs.shape[2] == 1 and targets.shape in (mask.shape[:2], mask.shape[1:2]):
        targets = targets[..., None]
    mask = by_output(mask)
    if mask.shape[2] not in (1, outputs.shape[2]):
        raise InputError(f"The mask is for {mask.shape[2]} outputs, but there are {outputs.shape[2]}.")
    known = jnp.array(~jnp.isnan(targets), ndmin=3)
    weights = mask.astype(outputs.dtype)
    # A target that lasts all through its trial is read once.
    steps = (weights.sum(0, keepdims=True) if targets.ndim < 3 else weights) * known
    count = jnp.broadcast_to(steps.sum((0, 1)), outputs.shape[2:])
    mean = (steps * jnp.where(steps > 0, targets, 0)).sum((0, 1)) / jnp.where(count > 0, count, 1)
    spread = (steps * jnp.where(steps > 0, targets - mean, 0) ** 2).sum((0, 1))
    error = scored_error(outputs, jnp.array(targets, ndmin=3), mask)  # As in the loss, so it is worked out once.
    return jnp.stack([count, mean, spread, (error**2 if mask.dtype == bool else weights * error**2).sum((0, 1))])


def joined(stacked: Sums) -> Sums:
    """The sums of a batch from those of its parts. Moments are left for the host, which has float64."""
    return {name: values if name.startswith("moments/") else values.sum(0) for name, values in stacked.items()}


class Tally:
    """Sums over batches, in float64. Keys: "trials", "empty", "steps", "sum/<score>", "spikes/<layer>", and so on."""

    def __init__(self, sums: Mapping[str, np.ndarray] | None = None) -> None:
        self.sums: dict[str, Any] = dict(sums or {})

    def add(self, sums: Mapping[str, Any]) -> None:
        """``sums`` are float64 already."""
        for name, value in sums.items():
            if name.startswith("moments/"):
                parts = value.reshape(-1, *value.shape[-2:])
                self.sums[name] = np.concatenate([self.sums.get(name, parts[:0]), parts])
                if len(self.sums[name]) > 256:
                    self.sums[name] = _merged(self.sums[name])[None]
            else:
                self.sums[name] = self.sums.get(name, 0.0) + value

    def count(self, name: str) -> int:
        return int(self.sums.get(name, 0))

    def scores(self, reduction: str) -> dict[str, float]:
        """The loss, reduced as asked, then each metric's mean over the trials."""
        trials = self.count("trials") or np.nan
        loss = float(self.sums.get("sum/loss", np.nan)) / (trials if reduction == "mean" else 1)
        metrics = sorted(name for name in self.sums if name.startswith("sum/") and name != "sum/loss")
        pooled = {"r2": _r_squared(self.sums["moments/r2"])} if "moments/r2" in self.sums else {}
        return {"loss": loss, **pooled, **{name[4:]: float(self.sums[name]) / trials for name in metrics}}

    def firing(self, layers: Iterable[str]) -> dict[str, np.ndarray]:
        """For each layer, the share of steps on which each neuron fired."""
        steps = max(self.count("steps"), 1)
        return {layer: self.sums[f"spikes/{layer}"] / steps for layer in layers if f"spikes/{layer}" in self.sums}

    def shortfall(self) -> str | None:
        """How the scores fail to beat a constant guess; None if they beat it, or if that cannot be told."""
        trials = self.count("trials")
        if trials and "labels" in self.sums and "sum/accuracy" in self.sums:
            accuracy = self.sums["sum/accuracy"] / trials
            constant = self.sums["labels"].max() / trials
            luck = math.sqrt(max(constant * (1 - constant), 0) / max(trials, 100))
            if constant < 1 and accuracy <= constant + luck:
                return f"the accuracy is {accuracy:.0%}, and always answering the commonest class gets {constant:.0%}"
        parts = self.sums.get("moments/r2", self.sums.get("moments/guess"))
        if parts is not None and (r2 := _r_squared(parts)) < 0.01:
            return f"the squared error is {1 - r2:.3g} times the targets' variance"
        return None


def _merged(parts: np.ndarray) -> np.ndarray:
    counts, means, spreads, errors = parts.swapaxes(0, 1)
    mean = (counts * means).sum(0) / np.where(counts.any(0), counts.sum(0), 1)
    return np.stack([counts.sum(0), mean, (spreads + counts * (means - mean) ** 2).sum(0), errors.sum(0)])


def _r_squared(parts: np.ndarray) -> float:
    count, mean, spread, error = _merged(parts)
    varies = spread > count * (1e-5 * mean) ** 2  # By more than the rounding of a constant's mean.
    return float(np.mean(1 - error[varies] / spread[varies])) if varies.any() else math.nan
