"""Losses and penalties. Each gives one value a trial, shape (B,).

Outputs are (T, B, K), or (T, B) for one output, and ``mask`` is a window's bool (T, B). Values outside the mask,
even NaN, touch neither the loss nor its gradient, and a trial with an empty mask gets 0.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .errors import InputError, one_of, positive

__all__ = [
    "accuracy", "cross_entropy", "poisson", "pooled", "rate_penalty", "smooth", "squared_error", "van_rossum",
    "weight_penalty",
]  # fmt: skip

POOLS = ("mean", "max", "last", "softmax")


def squared_error(
    outputs: Any, targets: Any, mask: Any, *, over_time: str = "mean", pool: str | None = None
) -> jax.Array:
    """``(outputs - targets)²``, averaged over the outputs, then averaged or summed over the window.

    Targets are one number, (B,), (B, K), (T, B) or (T, B, K). With ``pool`` (see ``pooled``), the window is first
    reduced to one output a trial.
    """
    outputs, mask = _maybe_pooled(outputs, mask, pool, over_time)
    error = outputs - _select(_pair(targets, outputs), mask)
    return _over_time((error**2).mean(-1), mask, over_time)


def cross_entropy(
    outputs: Any, labels: Any, mask: Any, *, over_time: str = "mean", pool: str | None = None
) -> jax.Array:
    """``-log softmax(outputs)[label]`` at each step of the window, or once on outputs pooled by ``pool``.

    Labels are integers, (B,) or (T, B). One outside 0..K-1 gives NaN, never a flattering loss.
    """
    outputs, mask = _maybe_pooled(outputs, mask, pool, over_time)
    labels = jnp.where(mask, _labels(labels, outputs), 0)
    hit = labels[..., None] == jnp.arange(outputs.shape[-1])
    surprise = -jnp.where(hit, jax.nn.log_softmax(outputs), 0).sum(-1)
    return _over_time(jnp.where(hit.any(-1), surprise, jnp.nan), mask, over_time)


def accuracy(outputs: Any, labels: Any, mask: Any, *, pool: str | None = None) -> jax.Array:
    """The share of the window's steps whose largest output is the label; with ``pool``, 1 or 0 a trial."""
    outputs, mask = _maybe_pooled(outputs, mask, pool, "mean")
    return _over_time((outputs.argmax(-1) == _labels(labels, outputs)).astype(outputs.dtype), mask, "mean")


def poisson(outputs: Any, counts: Any, mask: Any, *, over_time: str = "mean") -> jax.Array:
    """The negative log-likelihood of ``counts`` a step, where outputs are the logs of the expected counts."""
    outputs, mask = _windowed(outputs, mask)
    counts = _select(_pair(counts, outputs), mask)
    return _over_time((jnp.exp(outputs) - counts * outputs + jax.lax.lgamma(counts + 1)).mean(-1), mask, over_time)


def van_rossum(spikes: Any, targets: Any, mask: Any, *, tau: float, dt: float) -> jax.Array:
    """The squared van Rossum (2001) distance between the trains inside the window, averaged over neurons.

    That is ``∫ (f - g)² dt / tau`` over all time, where f and g are the trains convolved with ``exp(-t / tau)``.
    A missing spike costs 1/2, wherever in the window it lies. Times are in ms.
    """
    spikes, mask = _windowed(spikes, mask)
    difference = spikes - _select(_pair(targets, spikes), mask)
    # The integral is half the sum, over all pairs of spikes, of exp(-|their distance| / tau).
    trace = _leaky_sum(difference, positive("dt", dt) / positive("tau", tau))
    return (difference * (trace - difference / 2)).sum(0).mean(-1)


def smooth(values: Any, *, tau: float, dt: float) -> jax.Array:
    """Filter along the first axis with a causal exponential of unit area. Differentiable; times are in ms."""
    rate = positive("dt", dt) / positive("tau", tau)
    return _leaky_sum(_floats(values), rate) * -jnp.expm1(-rate)


def pooled(outputs: Any, mask: Any, pool: str = "mean") -> jax.Array:
    """(B, K): the window's "mean", "max" or "last" output, or with "softmax" the sum of each step's softmax."""
    one_of("pool", pool, POOLS)
    outputs, mask = _windowed(outputs, mask)
    if pool == "mean":
        return outputs.sum(0) / jnp.maximum(mask.sum(0), 1).astype(outputs.dtype)[:, None]
    if pool == "max":
        return jnp.where(mask.any(0)[:, None], jnp.where(mask[..., None], outputs, -jnp.inf).max(0), 0)
    if pool == "softmax":
        return _select(jax.nn.softmax(outputs), mask).sum(0)
    t = jnp.arange(len(mask))[:, None]
    return _select(outputs, t == jnp.where(mask, t, 0).max(0)).sum(0)


def rate_penalty(rates: Sequence[jax.Array], *, low: float = 0.0, high: float) -> jax.Array:
    """The squared distance in Hz of each neuron's rate from ``low``..``high``, averaged over all neurons.

    ``rates`` is what ``Trainer.penalty`` receives: spikes per second of each trial's own length.
    """
    if positive("low", low, or_zero=True) > positive("high", high, or_zero=True):
        raise InputError(f"rate_penalty needs low <= high, not low={low} and high={high}.")
    if len(rates) == 0:
        raise InputError("rate_penalty got no rates: the network has no spiking layer.")
    hz = jnp.concatenate(list(rates), axis=-1)
    return ((hz - jnp.clip(hz, low, high)) ** 2).mean(-1)


def weight_penalty(weights: Iterable[Any], *, power: int = 2) -> jax.Array:
    """The sum of ``|w| ** power`` over arrays such as ``layer.weights``. One number, the same for every trial."""
    one_of("power", power, (1, 2))
    return jnp.asarray(sum((jnp.abs(_floats(w)) ** power).sum() for w in weights))


def _floats(values: Any) -> jax.Array:
    values = jnp.asarray(getattr(values, "value", values))
    return values if jnp.issubdtype(values.dtype, jnp.inexact) else values.astype(jnp.float32)


def _select(values: jax.Array, mask: jax.Array) -> jax.Array:
    # Select before any arithmetic: a NaN outside the window would otherwise reach the gradient.
    return jnp.where(mask[..., None], values, 0)


def _windowed(outputs: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
    if not hasattr(mask, "shape"):
        raise InputError(f"mask must be a bool (T, B) array, such as window.mask(batch), not {mask!r}.")
    outputs, mask = _floats(outputs), jnp.asarray(mask)
    if outputs.ndim not in (2, 3) or mask.shape != outputs.shape[:2] or mask.dtype != bool:
        raise InputError(
            f"Outputs (T, B, K) need a bool mask (T, B), but {outputs.shape} came with {mask.dtype} {mask.shape}."
        )
    return _select(outputs if outputs.ndim == 3 else outputs[..., None], mask), mask


def _maybe_pooled(outputs: Any, mask: Any, pool: str | None, over_time: str) -> tuple[jax.Array, jax.Array]:
    """Outputs and mask; pooled ones look like trials of a single step."""
    if pool is None:
        return _windowed(outputs, mask)
    if over_time != "mean":
        raise InputError(f"over_time={over_time!r} has no meaning with pool={pool!r}, which leaves one value a trial.")
    return pooled(outputs, mask, pool)[None], jnp.asarray(mask).any(0)[None]


def _pair(targets: Any, outputs: jax.Array) -> jax.Array:
    """Targets in a shape that lines up with outputs, trial by trial."""
    if targets is None:
        raise InputError("This loss needs targets, but the trials have none.")
    targets = _floats(targets)
    steps, size, width = outputs.shape
    if targets.shape in ((), (size, width), outputs.shape):
        return targets
    if width == 1 and targets.shape in ((size,), (steps, size)):
        return targets[..., None]
    raise InputError(
        f"Targets of shape {targets.shape} do not pair with outputs of shape {outputs.shape}. They must be (B, K) "
        "or, unless pooled, (T, B, K); K may be left out where there is one output."
    )


def _labels(labels: Any, outputs: jax.Array) -> jax.Array:
    if labels is None:
        raise InputError("This loss needs labels, but the trials have none.")
    labels = jnp.asarray(labels)
    steps, size, _ = outputs.shape
    labels = labels[:, 0] if labels.shape == (size, 1) else labels
    if labels.shape not in ((size,), (steps, size)) or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise InputError(
            f"Labels of {labels.dtype} {labels.shape} do not pair with outputs of shape {outputs.shape}. "
            "They must be integers, (B,) or, unless pooled, (T, B)."
        )
    return labels


def _over_time(values: jax.Array, mask: jax.Array, how: str) -> jax.Array:
    one_of("over_time", how, ("mean", "sum"))
    total = jnp.where(mask, values, 0).sum(0)
    return total if how == "sum" else total / jnp.maximum(mask.sum(0), 1).astype(total.dtype)


def _leaky_sum(values: jax.Array, rate: float) -> jax.Array:
    decay = jnp.exp(-rate).astype(values.dtype)
    return jax.lax.scan(lambda trace, x: (decay * trace + x,) * 2, jnp.zeros_like(values[0]), values)[1]
