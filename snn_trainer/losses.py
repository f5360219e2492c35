"""Losses and penalties. Each gives one value a trial, shape (B,).

Outputs are (T, B, K), or (T, B) for one output. ``mask`` is what ``window.mask(batch)`` gives: (T, B), or (T, B, K) by
output, of flags or of weights that are at least 0. A mean is weighted over what is scored, and a sum is weighted. NaN
in a target leaves that entry out. What is left out, even NaN, touches neither the loss nor its gradient, and a trial
with nothing left gets 0.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from numpy.typing import ArrayLike

from .batch import Tags
from .errors import InputError, one_of, positive
from .masks import by_output, check_weights, flags, labelled_steps, mean_weight, r_squared, within
from .requirements import required

__all__ = [
    "accuracy", "condition_average_error", "cross_entropy", "first_spike_time", "poisson", "pooled", "r2",
    "rate_penalty", "smooth", "spike_time_error", "squared_error", "trial_matching_error", "van_rossum",
    "variability_error", "weight_penalty",
]  # fmt: skip

POOLS = ("mean", "max", "last", "softmax", "count", "first_spike")
_VARIANCE_FLOOR = 0.01  # Hz². Keeps the slope of a standard deviation finite for a silent neuron.


def squared_error(
    outputs: ArrayLike, targets: ArrayLike, mask: ArrayLike, *, over_time: str = "mean", pool: str | None = None
) -> jax.Array:
    """``(outputs - targets)²``, averaged over the outputs, then averaged or summed over the window.

    Targets are one number, (B,), (B, K), (T, B) or (T, B, K). With ``pool`` (see ``pooled``), the window is first
    reduced to one output a trial. With weights w and errors e, "mean" is ``Σ w e² / Σ w`` over the steps and outputs
    whose target is not NaN, and "sum" is ``Σ w e² / K``.

    Example:
        >>> outputs, mask = np.array([[9.0], [1.0], [3.0]]), np.array([[False], [True], [True]])
        >>> squared_error(outputs, 0.0, mask).tolist(), squared_error(outputs, 0.0, mask, pool="mean").tolist()
        ([5.0], [4.0])
        >>> squared_error(outputs, np.array([[np.nan], [0.0], [0.0]]), np.array([[1.0], [3.0], [1.0]])).tolist()
        [3.0]
    """
    outputs, mask = _lined_up(outputs, mask) if pool is None else _maybe_pooled(outputs, mask, pool, over_time)
    targets = jnp.array(_pair(targets, outputs), ndmin=3)
    squares = scored_error(outputs, targets, mask) ** 2
    total = (squares if mask.dtype == bool else squares * mask).sum(0).mean(-1)
    # A target that lasts all through its trial is read once.
    weights = (mask.sum(0, keepdims=True) if len(targets) == 1 else mask) * ~jnp.isnan(targets)
    return _over_time(total, weights, over_time)


def scored_error(outputs: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
    """(T, B, K), and 0 where there is no weight or no target. A difference passes no NaN on to the gradient."""
    return jnp.where(jnp.isnan(targets), 0, _select(outputs - targets, mask))


def cross_entropy(
    outputs: ArrayLike,
    labels: ArrayLike,
    mask: ArrayLike,
    *,
    over_time: str = "mean",
    pool: str | None = None,
    class_weight: ArrayLike | None = None,
) -> jax.Array:
    """``-log softmax(outputs)[label]`` at each step of the window, or once on outputs pooled by ``pool``.

    Labels are integers, (B,) or (T, B). One outside 0..K-1 gives NaN, never a flattering loss. The mask may weigh
    steps, but is not by output. ``class_weight`` is (K,), and multiplies each loss by the entry of its label.

    Example:
        >>> print(f"{cross_entropy(np.zeros((3, 1, 2)), [1], np.ones((3, 1), bool))[0]:.3f}")  # ln 2
        0.693
    """
    outputs, mask = _maybe_pooled(outputs, for_classes(mask), pool, over_time)
    labels = jnp.where(flags(mask[..., 0]), _labels(labels, outputs), 0)
    hit = labels[..., None] == jnp.arange(outputs.shape[-1])
    surprise = -jnp.where(hit, jax.nn.log_softmax(outputs), 0).sum(-1)
    if class_weight is not None:
        if (weights := _floats(class_weight)).shape != outputs.shape[-1:]:
            raise InputError(
                f"class_weight needs a weight for each of {outputs.shape[-1]} classes, not {weights.shape}."
            )
        surprise *= (hit * weights.astype(outputs.dtype)).sum(-1)
    return _reduced(jnp.where(hit.any(-1), surprise, jnp.nan)[..., None], mask, over_time)


def accuracy(outputs: ArrayLike, labels: ArrayLike, mask: ArrayLike, *, pool: str | None = None) -> jax.Array:
    """The share of the window's steps whose largest output is the label; with ``pool``, 1 or 0 a trial.

    Outputs that are all equal, as when none fires, are no answer, and so wrong.

    Example:
        >>> outputs, mask = np.array([[[1.0, 0.0]], [[0.0, 3.0]], [[9.0, 0.0]]]), np.array([[True], [True], [False]])
        >>> accuracy(outputs, [1], mask).tolist(), accuracy(outputs, [1], mask, pool="mean").tolist()
        ([0.5], [1.0])
    """
    outputs, mask = _maybe_pooled(outputs, for_classes(mask), pool, "mean")
    return _reduced((answers(outputs) == _labels(labels, outputs)).astype(outputs.dtype)[..., None], mask, "mean")


def for_classes(mask: Any) -> Any:
    """The mask, unless it is by output."""
    if getattr(mask, "ndim", 0) == 3 and mask.shape[2] > 1:
        raise InputError(
            f"A mask by output, {mask.shape}, has no meaning for classes: all the outputs give one answer together. "
            "Give one flag or weight a step, (T, N)."
        )
    return mask


def answers(scores: jax.Array) -> jax.Array:
    """The class with the largest score along the last axis, or -1 where all of several are equal."""
    is_tied = (scores == scores[..., :1]).all(-1) & (scores.shape[-1] > 1)
    return jnp.where(is_tied, -1, scores.argmax(-1))


def r2(outputs: ArrayLike, targets: ArrayLike, mask: ArrayLike | None = None) -> float:
    """``1 - Σ (outputs - targets)² / Σ (targets - their mean)²`` for each output, averaged over the outputs.

    This is one number for all the scored steps of all trials, so it is a score for predictions and not a hook. An
    output whose targets never vary has no R² and is left out; if all are, the result is NaN.

    Args:
        outputs, targets: of one shape: (T, N) or (T, N, K) with a mask; else (N,) or (..., K).
        mask: (T, N) or (T, N, K). Its weights enter both sums and the mean. A target that is NaN is left out.

    Example:
        >>> r2([1.0, 2.0, 4.0], [1.0, 2.0, 3.0])
        0.5
    """
    guess = np.asarray(outputs, np.float64)
    truth = np.asarray(targets, np.float64)
    if guess.shape == (*truth.shape, 1):
        truth = truth[..., None]
    if guess.shape != truth.shape or guess.ndim == 0:
        raise InputError(f"r2 needs outputs and targets of one shape, not {guess.shape} and {truth.shape}.")
    weights = np.ones(()) if mask is None else np.asarray(mask)
    if weights.dtype.kind not in "biuf" or weights.shape not in (guess.shape[: weights.ndim], (*guess.shape[:2], 1)):
        raise InputError(f"Outputs {guess.shape} need a mask (T, N) or (T, N, K), not {weights.dtype} {weights.shape}.")
    check_weights(weights)
    if guess.ndim == 1 or (weights.ndim >= 2 and guess.ndim == 2):
        guess, truth = guess[..., None], truth[..., None]
    weights = np.broadcast_to(weights.reshape(weights.shape + (1,) * (guess.ndim - weights.ndim)), guess.shape)
    if truth.size == 0:
        return float("nan")
    return r_squared(*(x.reshape(-1, x.shape[-1]) for x in (guess, truth, weights)))


def poisson(outputs: ArrayLike, counts: ArrayLike, mask: ArrayLike, *, over_time: str = "mean") -> jax.Array:
    """``exp(outputs) - counts * outputs + log(counts!)``, averaged over the outputs and the window.

    That is the negative log-likelihood of ``counts`` a step, where outputs are the logs of the expected counts.

    Example:
        >>> print(f"{poisson(np.zeros((3, 1)), np.ones((3, 1)), np.ones((3, 1), bool))[0]:.3f}")
        1.000
    """
    outputs, mask = _windowed(outputs, mask)
    outputs, counts, mask = _compared(outputs, counts, mask)
    return _reduced(jnp.exp(outputs) - counts * outputs + jax.lax.lgamma(counts + 1), mask, over_time)


def van_rossum(spikes: ArrayLike, targets: ArrayLike, mask: ArrayLike, *, tau: float, dt: float) -> jax.Array:
    """The squared van Rossum (2001) distance between the trains inside the window, averaged over neurons.

    That is ``∫ (f - g)² dt / tau`` over all time, where f and g are the trains convolved with ``exp(-t / tau)``.
    A missing spike costs 1/2, wherever in the window it lies, times the weight of its step. Neurons that are left out
    altogether do not enter the average. Times are in ms.

    Example:
        >>> van_rossum(np.zeros((3, 1)), np.array([[0], [1], [0]]), np.ones((3, 1), bool), tau=5.0, dt=1.0).tolist()
        [0.5]
    """
    spikes, mask = _windowed(spikes, mask)
    spikes, targets, mask = _compared(spikes, targets, mask)
    difference = spikes - targets if mask.dtype == bool else (spikes - targets) * jnp.sqrt(mask)
    # The integral is half the sum, over all pairs of spikes, of exp(-|their distance| / tau).
    trace = _leaky_sum(difference, positive("dt", dt) / positive("tau", tau))
    return _reduced((difference * (trace - difference / 2)).sum(0)[None], flags(mask).any(0)[None], "mean")


def spike_time_error(spikes: ArrayLike, times: ArrayLike, mask: ArrayLike, *, tau: float, dt: float) -> jax.Array:
    """The ``van_rossum`` distance from trains that fire at ``times``, and at no other.

    A spike that is off by Δ costs ``1 - exp(-|Δ| / tau)``, and one that is missing or extra costs 1/2.

    Args:
        spikes: (T, B, K).
        times: (B, K), or (B, K, n) for n spikes a neuron, in ms from the first step of each trial's window. Each
            counts in the step that holds it. A negative time or NaN asks for no spike. One past the window is refused.
            In a Trainer's targets prefer negative times, since a trial whose targets are all NaN has no weight.

    Example:
        >>> spikes, mask = np.array([[0], [0], [1]]), np.array([[False], [True], [True]])
        >>> spike_time_error(spikes, [[2.0]], mask, tau=5.0, dt=2.0).tolist()
        [0.0]
    """
    spikes, mask = _windowed(spikes, mask)
    times = _floats(times)
    steps, size, width = spikes.shape
    if times.ndim > 3 or (times.shape[:2] != (size, width) and (times.shape, width) != ((size,), 1)):
        raise InputError(f"times must be (B, K) or (B, K, n) for spikes of shape {spikes.shape}, not {times.shape}.")
    # The small addition keeps a time on an edge, such as 0.3 ms at dt=0.1, from being rounded into the step before.
    wanted = jnp.floor(times.reshape(size, width, -1) / positive("dt", dt) + 1e-3)
    elapsed = jnp.arange(steps)[:, None] - labelled_steps(mask).argmax(0)
    due = (elapsed[..., None, None] == wanted) & (wanted >= 0) & flags(mask)[..., None]
    is_reachable = (due.any(0) | ~(wanted >= 0) | ~flags(mask).any(0)[..., None]).all((1, 2))
    message = (
        "spike_time_error: a target time lies outside its trial's window, where no spike could meet it. Times are in "
        "ms from the window's first step. For no spike, give a negative time."
    )
    return required(van_rossum(spikes, due.sum(-1), mask, tau=tau, dt=dt), is_reachable, message)


def first_spike_time(spikes: ArrayLike, mask: ArrayLike) -> jax.Array:
    """(B, K): the steps of the window before each neuron's first spike in it, ``Σ_s Π_{r ≤ s} (1 - z_r)``.

    It has a gradient. A neuron that never fires gets the window's length. Each step counts by its weight.

    Example:
        >>> first_spike_time(np.array([[[0, 0]], [[1, 0]], [[1, 0]]]), np.ones((3, 1), bool)).tolist()
        [[1.0, 3.0]]
    """
    spikes, mask = _windowed(spikes, mask)
    quiet = jnp.where(spikes > 1, 0, 1 - spikes)
    _, waiting = jax.lax.scan(lambda so_far, now: (so_far * now,) * 2, jnp.ones_like(quiet[0]), quiet)
    return _weighed(waiting, mask).sum(0)


def condition_average_error(
    spikes: ArrayLike,
    recorded: ArrayLike,
    mask: ArrayLike,
    conditions: ArrayLike | Tags | None,
    *,
    tau: float | None,
    dt: float,
    neurons: ArrayLike | None = None,
    align: ArrayLike | None = None,
) -> jax.Array:
    """The squared difference in Hz² between the model's and the recorded rates, each averaged over a condition.

    With d the difference of the two smoothed rates in one trial, this is ``d_b · mean(d_c)`` over the batch's other
    trials c of b's condition, averaged over neurons and the window. Leaving b out of the mean makes the estimate
    unbiased, where the plain square would also punish the model for varying from trial to trial. So it can dip below
    0, and a step that no other trial of the condition shares is not scored: batches should hold several of each.

    Args:
        spikes: the model's, (T, B, H).
        recorded: counts, (T, B, K); NaN where a neuron was not recorded.
        mask: (T, B), or (T, B, K) by recorded neuron. Weights enter the mean over the window, not that over trials.
        conditions: (B,), such as a column of ``batch.info``; (B, n) for combinations; None for one condition.
        tau: the time constant in ms of ``smooth``. None compares each window's mean rate.
        neurons: the K of the H neurons that stand for the recorded ones. All by default.
        align: (B,) the step of each trial that is lined up with the others'. By default its window's first.

    Example:
        >>> silent, mask = np.zeros((10, 2, 1)), np.ones((10, 2), bool)
        >>> condition_average_error(silent + 1, silent, mask, [0, 0], tau=None, dt=100.0).tolist()  # 10 Hz too fast.
        [100.0, 100.0]
    """
    model, data, mask = _aligned_rates(spikes, recorded, mask, tau, dt, neurons, align)
    others = _same_condition(conditions, mask.shape[1]) & ~jnp.eye(mask.shape[1], dtype=bool)
    difference = model - data
    mean, trials = _mean_over(others, difference, mask)
    return _reduced(difference * mean, within(mask, trials > 0), "mean")


def variability_error(
    spikes: ArrayLike,
    recorded: ArrayLike,
    mask: ArrayLike,
    conditions: ArrayLike | Tags | None,
    *,
    tau: float | None,
    dt: float,
    neurons: ArrayLike | None = None,
    align: ArrayLike | None = None,
) -> jax.Array:
    """``(σ_model - σ_recorded)²`` in Hz², averaged over neurons. The arguments are ``condition_average_error``'s.

    σ² is the variance of a neuron's smoothed rate over the batch's trials of one condition, averaged over the window,
    plus 0.01 Hz². ``tau`` picks the time scale; with None it is the variance of the window's mean rate, which sets
    the Fano factor of the counts. A trial that is alone in its condition gets 0.

    Example:
        >>> recorded, mask = np.array([[[0], [2]]]), np.ones((1, 2), bool)
        >>> variability_error(recorded[:, ::-1], recorded, mask, None, tau=None, dt=100.0).tolist()
        [0.0, 0.0]
    """
    model, data, mask = _aligned_rates(spikes, recorded, mask, tau, dt, neurons, align)
    same = _same_condition(conditions, mask.shape[1])
    members = same.astype(model.dtype)

    def deviation(rates: jax.Array) -> jax.Array:
        mean, trials = _mean_over(same, rates, mask)
        squares = members @ _weighed((rates - mean) ** 2, mask).sum(0)
        freedom = members @ _weighed(1 - 1 / jnp.maximum(trials, 1), mask).sum(0)
        return jnp.sqrt(squares / _or_one(freedom) + _VARIANCE_FLOOR)

    return _reduced(((deviation(model) - deviation(data)) ** 2)[None], mean_weight(mask)[None], "mean")


def trial_matching_error(
    spikes: ArrayLike,
    recorded: ArrayLike,
    mask: ArrayLike,
    conditions: ArrayLike | Tags | None,
    *,
    tau: float | None,
    dt: float,
    neurons: ArrayLike | None = None,
    align: ArrayLike | None = None,
) -> jax.Array:
    """The squared distance in Hz² of each simulated trial from the recorded one that it is paired with.

    A trial is described by its population rate: the mean over the recorded neurons of the smoothed rates, at each step
    of the window. Within each condition the batch's trials are paired one to one so that the distances' sum is least,
    after Sourmpis et al. (2023). The arguments are ``condition_average_error``'s; with several sessions, make the
    session a part of the condition.

    Example:
        >>> recorded, mask = np.array([[[0], [2]]]), np.ones((1, 2), bool)
        >>> trial_matching_error(recorded[:, ::-1], recorded, mask, None, tau=None, dt=100.0).tolist()
        [0.0, 0.0]
    """
    from optax.assignment import hungarian_algorithm

    model, data, mask = _aligned_rates(spikes, recorded, mask, tau, dt, neurons, align)
    weights = jnp.broadcast_to(mask, model.shape).astype(model.dtype)
    model, data = ((rates * weights).sum(2) / _or_one(weights.sum(2)) for rates in (model, data))
    steps = weights.max(2)
    shared = jnp.minimum(steps[:, :, None], steps[:, None])  # (T, simulated, recorded)
    distances = (shared * (model[:, :, None] - data[:, None]) ** 2).sum(0) / _or_one(shared.sum(0))
    allowed = (_same_condition(conditions, len(distances)) & shared.any(0)) | jnp.eye(len(distances), dtype=bool)
    costs = jnp.nan_to_num(stop_gradient(distances), posinf=0)
    rows, partners = hungarian_algorithm(jnp.where(allowed, costs, jnp.trace(costs) + 1))
    return jnp.zeros(len(distances), model.dtype).at[rows].set(distances[rows, partners])


def smooth(values: ArrayLike, *, tau: float, dt: float) -> jax.Array:
    """Filter along the first axis with a causal exponential of unit area: ``y ← α y + (1 - α) x``.

    ``α = exp(-dt / tau)``, with times in ms. Differentiable.

    Example:
        >>> np.asarray(smooth([1.0, 0.0, 0.0], tau=1 / np.log(2), dt=1.0)).round(3).tolist()
        [0.5, 0.25, 0.125]
    """
    rate = positive("dt", dt) / positive("tau", tau)
    return _leaky_sum(_floats(values), rate) * -jnp.expm1(-rate)


def pooled(outputs: ArrayLike, mask: ArrayLike, pool: str = "mean") -> jax.Array:
    """(B, K): one value an output for the whole window. The largest is the answer.

    Args:
        pool: the window's "mean", "max" or "last" output, or "softmax", the sum of each step's softmax. For outputs
            that spike, "count" is their sum, and "first_spike" is ``n / (n + 1) - first_spike_time``: the earliest
            wins, and of those that tie, the one with the larger count n. Its gradient is the count's.
            Means and sums are weighted. "max" and "last" pick one step, so they refuse weights.

    Example:
        >>> spikes, mask = np.array([[[1, 0]], [[0, 1]], [[0, 1]]]), np.ones((3, 1), bool)
        >>> int(pooled(spikes, mask, "count").argmax()), int(pooled(spikes, mask, "first_spike").argmax())
        (1, 0)
    """
    one_of("pool", pool, POOLS)
    outputs, mask = _windowed(outputs, mask)
    if pool in ("max", "last") and mask.dtype != bool:
        raise InputError(
            f'pool={pool!r} picks one step, so the weights of the mask would do nothing. Use pool="mean", or mask > 0.'
        )
    if pool == "mean":
        return _weighed(outputs, mask).sum(0) / _or_one(mask.sum(0)).astype(outputs.dtype)
    if pool == "max":
        return jnp.where(mask.any(0), jnp.where(mask, outputs, -jnp.inf).max(0), 0)
    if pool == "softmax":
        return _weighed(jax.nn.softmax(outputs), for_classes(mask)).sum(0)
    if pool == "count":
        return _weighed(outputs, mask).sum(0)
    if pool == "first_spike":
        # The time's own gradient reaches no spike after the first, so a wrong neuron that bursts is hardly quietened.
        count = _weighed(outputs, for_classes(mask)).sum(0)
        earliness = count / (count + 1) - first_spike_time(outputs, mask)
        return stop_gradient(earliness) + (count - stop_gradient(count))
    t = jnp.arange(len(mask))[:, None, None]
    return _select(outputs, t == jnp.where(mask, t, 0).max(0)).sum(0)


def rate_penalty(rates: Sequence[jax.Array], *, low: float = 0.0, high: float) -> jax.Array:
    """The squared distance in Hz of each neuron's rate from ``low``..``high``, averaged over all neurons.

    ``rates`` is what ``Trainer.penalty`` receives: a (B, neurons) array a layer, in spikes per second of each trial's
    own length.

    Example:
        >>> rate_penalty([np.array([[10.0, 26.0]])], high=20.0).tolist()
        [18.0]
    """
    if positive("low", low, or_zero=True) > positive("high", high, or_zero=True):
        raise InputError(f"rate_penalty needs low <= high, not low={low} and high={high}.")
    if len(rates) == 0:
        raise InputError("rate_penalty got no rates: the network has no spiking layer.")
    hz = jnp.concatenate(list(rates), axis=-1)
    return ((hz - jnp.clip(hz, low, high)) ** 2).mean(-1)


def weight_penalty(weights: Iterable[ArrayLike], *, power: int = 2) -> jax.Array:
    """The sum of ``|w| ** power`` over arrays such as ``layer.weights``. One number, the same for every trial.

    Example:
        >>> float(weight_penalty([np.array([1.0, -2.0])]))
        5.0
    """
    one_of("power", power, (1, 2))
    return jnp.asarray(sum((jnp.abs(_floats(w)) ** power).sum() for w in weights))


def _aligned_rates(
    spikes: ArrayLike,
    recorded: ArrayLike,
    mask: ArrayLike,
    tau: float | None,
    dt: float,
    neurons: ArrayLike | None,
    align: ArrayLike | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The model's and the recorded rates in Hz, zero outside the window, and the window, all on one clock."""
    spikes, mask = _windowed(_chosen(_floats(spikes), neurons), mask)
    steps, size, width = spikes.shape
    recorded = _floats(recorded)
    recorded = recorded[..., None] if recorded.ndim == 2 else recorded
    if recorded.shape != spikes.shape:
        raise InputError(
            f"recorded must be (T, B, K) = {spikes.shape}, not {recorded.shape}. "
            "neurons= says which of the model's neurons stand for the recorded ones."
        )
    first = labelled_steps(mask).argmax(0)
    spikes, recorded, mask = _compared(spikes, recorded, mask)
    to_hz = 1000 / positive("dt", dt)
    if tau is None:
        if align is not None:
            raise InputError("align has no meaning with tau=None, which leaves one rate a trial.")
        return pooled(spikes * to_hz, mask)[None], pooled(recorded * to_hz, mask)[None], mean_weight(mask)[None]
    if align is None:
        source = jnp.arange(steps)[:, None] + first
    elif np.shape(align) == (size,):
        source = jnp.arange(-steps, steps)[:, None] + jnp.asarray(align)
    else:
        raise InputError(f"align must be one step a trial, shape ({size},), not {np.shape(align)}.")
    at = (source.clip(0, steps - 1), jnp.arange(size))
    mask = within(mask[at], (source >= 0) & (source < steps))
    rates = smooth(jnp.concatenate([spikes, recorded], axis=-1) * to_hz, tau=tau, dt=dt)[at]
    return _select(rates[..., :width], mask), _select(rates[..., width:], mask), mask


def _chosen(spikes: jax.Array, neurons: ArrayLike | None) -> jax.Array:
    if neurons is None:
        return spikes
    try:
        # In NumPy, since JAX would clip an index that is out of range.
        chosen = np.arange(spikes.shape[-1])[neurons if isinstance(neurons, slice) else np.asarray(neurons)]
    except IndexError as error:
        raise InputError(f"neurons must choose among the model's {spikes.shape[-1]}: {error}.") from None
    return spikes[..., np.atleast_1d(chosen)]


def _same_condition(conditions: ArrayLike | Tags | None, size: int) -> jax.Array:
    """Bool (B, B)."""
    if conditions is None:
        return jnp.ones((size, size), bool)
    codes = jnp.asarray(conditions.codes if isinstance(conditions, Tags) else conditions)
    if codes.shape[:1] != (size,):
        raise InputError(f"conditions must have one value a trial, shape ({size},), not {codes.shape}.")
    codes = codes.reshape(size, -1)
    return (codes[:, None] == codes[None]).all(-1)


def _mean_over(members: jax.Array, values: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each trial b and step, the mean of the trials ``members[b]`` that are in their window, and their number."""
    members = members.astype(values.dtype)
    trials = jnp.einsum("bc,tck->tbk", members, flags(mask).astype(values.dtype))
    return jnp.einsum("bc,tck->tbk", members, values) / jnp.maximum(trials, 1), trials


def _floats(values: ArrayLike) -> jax.Array:
    values = jnp.asarray(getattr(values, "value", values))
    return values if jnp.issubdtype(values.dtype, jnp.inexact) else values.astype(jnp.float32)


def _select(values: jax.Array, mask: jax.Array) -> jax.Array:
    # Select before any arithmetic: a NaN outside the window would otherwise reach the gradient.
    return jnp.where(flags(mask), values, 0)


def _weighed(values: jax.Array, mask: jax.Array) -> jax.Array:
    return _select(values, mask) if mask.dtype == bool else _select(values, mask) * mask


def _or_one(total: jax.Array) -> jax.Array:
    return jnp.where(total == 0, 1, total)


def _windowed(outputs: ArrayLike, mask: Any) -> tuple[jax.Array, jax.Array]:
    """(T, B, K) outputs that are 0 where they have no weight, and the mask as (T, B, K) or (T, B, 1)."""
    outputs, mask = _lined_up(outputs, mask)
    return _select(outputs, mask), mask


def _lined_up(outputs: ArrayLike, mask: Any) -> tuple[jax.Array, jax.Array]:
    if not hasattr(mask, "shape"):
        raise InputError(f"mask must be a (T, B) or (T, B, K) array, such as window.mask(batch), not {mask!r}.")
    outputs = _floats(outputs)
    steps = outputs.shape[:2]
    if outputs.ndim not in (2, 3) or mask.shape not in (steps, (*steps, 1), outputs.shape):
        raise InputError(
            f"Outputs (T, B, K) need a mask (T, B) or (T, B, K), but {outputs.shape} came with {mask.shape}."
        )
    mask = getattr(mask, "value", mask)
    if mask.dtype != bool and not isinstance(mask, jax.core.Tracer):  # A batch's weights were checked by its Trials.
        check_weights(mask)
    mask = by_output(jnp.asarray(mask) if mask.dtype == bool else _floats(mask).astype(outputs.dtype))
    return by_output(outputs), mask


def weighed_targets(outputs: jax.Array, targets: ArrayLike | None, mask: Any) -> tuple[jax.Array, jax.Array]:
    """Targets that broadcast against (T, B, K) outputs, and their weights. Both are 0 where nothing is scored."""
    outputs, mask = _windowed(outputs, mask)
    return _compared(outputs, targets, mask)[1:]


def _compared(outputs: jax.Array, targets: ArrayLike | None, mask: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Outputs, targets and the mask, all 0 where there is no weight or the target is NaN."""
    targets = _pair(targets, outputs)
    mask = within(mask, jnp.array(~jnp.isnan(targets), ndmin=3))
    return _select(outputs, mask), _select(targets, mask), mask


def _maybe_pooled(outputs: ArrayLike, mask: ArrayLike, pool: str | None, over_time: str) -> tuple[jax.Array, jax.Array]:
    """Outputs and mask; pooled ones look like trials of a single step."""
    if pool is None:
        return _windowed(outputs, mask)
    if over_time != "mean":
        raise InputError(f"over_time={over_time!r} has no meaning with pool={pool!r}, which leaves one value a trial.")
    outputs, mask = _windowed(outputs, mask)
    return pooled(outputs, mask, pool)[None], mean_weight(mask)[None]


def _pair(targets: ArrayLike | None, outputs: jax.Array) -> jax.Array:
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


def _labels(labels: ArrayLike | None, outputs: jax.Array) -> jax.Array:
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


def _reduced(values: jax.Array, mask: jax.Array, how: str) -> jax.Array:
    """(B,) from (T, B, K) values: their weighted mean, or their weighted sum over the K outputs."""
    return _over_time(_weighed(values, mask).mean(-1).sum(0), mask, how)


def _over_time(total: jax.Array, mask: jax.Array, how: str) -> jax.Array:
    one_of("over_time", how, ("mean", "sum"))
    if how == "sum":
        return total
    # Whole steps are counted apart, so that the divisor is exact where no single output is left out.
    steps, rest = jnp.divmod(mask.sum((0, 2)), mask.shape[2])
    return total / _or_one(steps.astype(total.dtype) + rest.astype(total.dtype) / mask.shape[2])


def _leaky_sum(values: jax.Array, rate: float) -> jax.Array:
    decay = jnp.exp(-rate).astype(values.dtype)
    return jax.lax.scan(lambda trace, x: (decay * trace + x,) * 2, jnp.zeros_like(values[0]), values)[1]
