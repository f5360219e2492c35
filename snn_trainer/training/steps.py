"""The functions that are compiled: one update, and one batch's scores, outputs, traces or input gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from ..backends.simulate import Chunking
from ..batch import Batch, map_trials
from ..diagnostics import eager
from ..errors import InputError
from ..layers import context
from ..optim.updater import Outcome

if TYPE_CHECKING:
    from .trainer import Trainer

Sums = dict[str, jax.Array]


class Report(NamedTuple):
    loss: jax.Array
    sums: Sums  # For a Tally.
    outcome: Outcome
    stop: jax.Array  # The signal that some process has received, or 0.


def update(trainer: "Trainer", batch: Batch, seed: jax.Array, step: jax.Array, votes: jax.Array) -> Report:
    driver, updater = trainer._driver, trainer._updater
    driver.pull()
    entry = {path: variable.value for path, variable in driver.variables.items()}
    key = jax.random.fold_in(jax.random.key(seed), step)
    keys = jax.random.bits(key, (batch.size,), jnp.uint32)
    scored = trainer.window.mask(batch).any(0).sum()
    divisor = jnp.maximum(scored, 1).astype(driver.dtype) if trainer.reduction == "mean" else 1
    parts = -(-batch.size // (trainer.micro_batch or batch.size))

    def gradient(index: Any) -> tuple[dict[str, jax.Array], Sums]:
        def part(values: jax.Array, axis: int) -> jax.Array:
            # Every parts-th trial, so that each device keeps working on its own.
            shape = (*values.shape[:axis], -1, parts, *values.shape[axis + 1 :])
            return values if parts == 1 else jnp.take(values.reshape(shape), index, axis + 1)

        def objective() -> tuple[jax.Array, Sums]:
            with _running(trainer, jax.random.fold_in(key, index), part(keys, 0)):
                sums = _score(trainer, map_trials(part, batch))
            return sums["sum/loss"] / divisor, sums

        if trainer.debug:
            return eager.grad(objective, updater.trained)
        return bm.grad(objective, grad_vars=updater.trained, has_aux=True)()

    grads, sums = gradient(0) if parts == 1 else _accumulated(gradient, parts, updater.trained, trainer.debug)
    loss = sums["sum/loss"] / divisor
    usable = jnp.isfinite(loss) & (scored > 0)
    outcome = updater.apply(grads, usable=usable, entry=entry, clip_norm=trainer.clip_norm, lr_scale=trainer.lr_scale)
    for variable in [*driver.variables.values(), *updater.state.values()] if trainer._placement.mesh else ():
        variable.value = trainer._placement.everywhere(variable.value)
    driver.push()
    return Report(loss, sums, outcome, votes.max())


def _accumulated(gradient: Callable[[Any], tuple], parts: int, trained: dict[str, Any], debug: bool) -> tuple:
    def add(total: dict[str, jax.Array], index: jax.Array) -> tuple[dict[str, jax.Array], Sums]:
        grads, sums = gradient(index)
        return {path: total[path] + grads[path] for path in total}, sums

    zeros = {path: jnp.zeros_like(variable.value) for path, variable in trained.items()}
    with jax.disable_jit(debug):
        grads, sums = bm.scan(add, zeros, jnp.arange(parts))
    return grads, {name: values.sum(0) for name, values in sums.items()}


def scores(trainer: "Trainer", batch: Batch) -> Sums:
    with _evaluating(trainer):
        return _score(trainer, batch)


def outputs(trainer: "Trainer", batch: Batch) -> tuple[jax.Array, jax.Array | None]:
    """The outputs (T, B, K), and what the trainer concludes from them."""
    with _evaluating(trainer):
        values = _forward(trainer, batch)
        return jnp.atleast_3d(values), trainer._conclude(values, batch)


def traces(trainer: "Trainer", batch: Batch) -> list[tuple[jax.Array, jax.Array | None]]:
    with _evaluating(trainer):
        return trainer._driver.traces(batch)


def input_gradients(trainer: "Trainer", batch: Batch) -> jax.Array:
    def total() -> tuple[jax.Array, Sums]:
        return _score(trainer, batch.with_inputs(inputs.value))["sum/loss"], {}

    with _evaluating(trainer):
        inputs = bm.TrainVar(batch.inputs.astype(trainer._driver.dtype))
        if trainer.debug:
            return eager.grad(total, {"inputs": inputs})[0]["inputs"]
        return bm.grad(total, grad_vars=inputs, has_aux=True)()[0]


@contextmanager
def _running(trainer: "Trainer", key: jax.Array, trial_keys: jax.Array | None) -> Iterator[None]:
    # A checkpointed chunk is always traced, which would hide its values. Without one the gradient is the same.
    chunking = Chunking(None if trainer.debug else trainer.remat, trainer.truncate)
    bm.random.DEFAULT.value = key  # Compiled.call puts the global generator back.
    with context.using(context.Pass(trial_keys, chunking, trainer._placement.mesh)):
        yield


@contextmanager
def _evaluating(trainer: "Trainer") -> Iterator[None]:
    trainer._driver.pull()
    with _running(trainer, jax.random.key(0), None):
        yield


def _forward(trainer: "Trainer", batch: Batch) -> jax.Array:
    values = trainer.forward(batch)
    values = getattr(values, "value", values)
    if not isinstance(values, jax.Array) or values.ndim not in (2, 3) or values.shape[:2] != (batch.steps, batch.size):
        came = getattr(values, "shape", type(values).__name__)
        raise InputError(f"{_hook(trainer, 'forward')} must return ({batch.steps}, {batch.size}, outputs), not {came}.")
    trainer._checker.learn_width(values.shape[2] if values.ndim == 3 else 1)
    return values


def _score(trainer: "Trainer", batch: Batch) -> Sums:
    driver, counts = trainer._driver, context.current().counts
    values = _forward(trainer, batch)
    spikes = {path: counts[id(layer)] for path, layer in driver.spiking.items() if id(layer) in counts}
    seconds = jnp.maximum(batch.lengths, 1).astype(driver.dtype)[:, None] * (driver.dt / 1000)
    loss = _per_trial(trainer, "loss", trainer.loss(values, batch), batch)
    penalty = trainer.penalty([count / seconds for count in spikes.values()], batch)
    loss += _per_trial(trainer, "penalty", penalty, batch, or_scalar=True)
    metrics = trainer.metrics(jax.lax.stop_gradient(values), batch)
    if not isinstance(metrics, dict) or "loss" in metrics:
        raise InputError(f'{_hook(trainer, "metrics")} must return a dict of per-trial values, none named "loss".')
    each = {"loss": loss, **{name: _per_trial(trainer, "metrics", x, batch) for name, x in metrics.items()}}
    scored = trainer.window.mask(batch).any(0)
    return {
        "trials": scored.sum(),
        "empty": (~scored & (batch.lengths > 0)).sum(),
        "steps": batch.lengths.sum(),
        **{f"sum/{name}": jnp.where(scored, x, 0).sum() for name, x in each.items()},
        **{f"spikes/{path}": count.sum(0) for path, count in spikes.items()},
    }


def _per_trial(trainer: "Trainer", hook: str, values: Any, batch: Batch, or_scalar: bool = False) -> jax.Array:
    values = getattr(values, "value", values)
    if not isinstance(values, jax.Array | np.ndarray | np.number | float | int):
        raise InputError(
            f"{_hook(trainer, hook)} must return an array with one value a trial, not {type(values).__name__}."
        )
    values = jnp.asarray(values)
    if jnp.iscomplexobj(values):
        raise InputError(
            f"{_hook(trainer, hook)} returned complex values. Return real ones: jnp.abs(z) ** 2, or z.real."
        )
    if values.shape != (batch.size,) and not (or_scalar and values.ndim == 0):
        raise InputError(
            f"{_hook(trainer, hook)} must return one value a trial, shape ({batch.size},), not {values.shape}. Reduce "
            "over time (axis 0) and outputs (axis 2) only, as st.losses does: the Trainer combines the real trials."
        )
    if hook == "loss" and not jnp.issubdtype(values.dtype, jnp.floating):
        raise InputError(f"{_hook(trainer, hook)} returned {values.dtype}, which has no gradient. Return floats.")
    return values.astype(trainer._driver.dtype)


def _hook(trainer: "Trainer", name: str) -> str:
    code = getattr(getattr(trainer, name), "__code__", None)
    place = f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""
    return f"{place}{type(trainer).__name__}.{name}"
