"""The Classifier."""

from collections.abc import Sequence
from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from .. import losses
from ..batch import Batch, targets_per_step
from ..errors import InputError, positive
from ..networks import Network
from ..trials import Trials
from ..trials.sources import Source
from ..windows import host_mask
from .options import FixedError, own_hooks
from .tally import Sums
from .trainer import Trainer
from .update import Optimiser


class Classifier(Trainer):
    """A ``Trainer`` for class labels, by cross-entropy on what ``decide`` returns.

    The loss, the accuracy and ``classify`` all go by ``decide``, so a subclass that reads its answer another way
    overrides that one hook.

    Args:
        pool: how the window's outputs become one answer: "mean", "max", "last", "softmax" (the sum of each step's
            softmax) or, for spiking outputs, "count" or "first_spike". None scores every step. "auto" is "mean" for a
            label a trial, and None for a label a step.
        population: how many outputs stand for each class, side by side; one by default. Their scores are averaged.
        class_weight: a factor on the loss for each class, in their order; or "balanced", with which each class of the
            training trials counts as much as any other, however rare it is.
        options: as for ``Trainer``.

    Example:
        >>> import numpy as np
        >>> import snn_trainer as st
        >>> net = st.Stack(st.Readout(2, 2, weights=np.eye(2)), backend="loop")
        >>> inputs = np.tile([[0.0, 1.0], [1.0, 0.0]], (10, 1, 1))  # (T, N, F)
        >>> st.Classifier(net, pool="max").classify(st.Trials(inputs)).tolist()
        [1, 0]
    """

    pool: str | None
    population: int | None
    _has_classes = True

    def __init__(
        self,
        net: object,
        opt: Optimiser | None = None,
        data: Source | None = None,
        *,
        pool: str | None = "auto",
        population: int | None = None,
        class_weight: str | Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        self.pool = pool
        self.population = population
        super().__init__(net, opt, data, **options)
        self._class_weight = class_weight
        if class_weight is not None:  # In a Variable, so that other data need no other compile.
            self._class_factors = bm.Variable(self._factors())

    def __setattr__(self, name: str, value: object) -> None:
        if name == "class_weight":
            raise FixedError("A Classifier's class_weight cannot be changed. Make another with class_weight=.")
        super().__setattr__(name, value)
        if name in ("data", "window") and isinstance(vars(self).get("_class_weight"), str):
            self._compiled.release()
            self._class_factors.value = jnp.asarray(self._factors(len(self._class_factors)))

    @property
    def class_weight(self) -> np.ndarray | None:
        """(C,) the factor on each class's loss, if there are any. It is fixed, or follows ``data`` if "balanced"."""
        return None if self._class_weight is None else np.asarray(self._class_factors.value)

    @property
    def final_pool(self) -> str | None:
        """The pool that gives the answer of ``classify`` at a window's end. None where only ``decide`` can tell."""
        if "decide" in own_hooks(self):
            return None
        return final_pool(self.pool, self.population, bool(self._checker.labels_by_step))

    def decide(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        """The logits of the C classes: (B, C), or (T, B, C) to score each step of the window. The largest wins."""
        scores = jnp.atleast_3d(outputs)
        if pool := self._pool_for(batch):
            scores = losses.pooled(scores, losses.for_classes(self.window.mask(batch)), pool)
        if self.population is None:
            return scores
        if scores.shape[-1] % self.population:
            raise InputError(f"population={self.population} does not divide the {scores.shape[-1]} outputs.")
        return scores.reshape(*scores.shape[:-1], -1, self.population).mean(-1)

    def loss(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        """``-log softmax(decide(outputs))[label]``, shape (B,)."""
        logits, mask = self._decision(outputs, batch)
        if logits.shape[2] == 1:
            raise InputError("A Classifier needs one output a class, so at least 2. With 1, its loss is always 0.")
        factors = None if self._class_weight is None else self._class_factors.value
        if factors is not None and isinstance(self._class_weight, str):  # Outputs may outnumber the data's classes.
            factors = jnp.pad(factors, (0, max(logits.shape[2] - len(factors), 0)), constant_values=1)
        return losses.cross_entropy(logits, batch.targets, mask, over_time=self.reduction, class_weight=factors)

    def metrics(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        """The "accuracy": 1 or 0 a trial or, with a label a step, the share of its window that is right."""
        logits, mask = self._decision(outputs, batch)
        return {"accuracy": losses.accuracy(logits, batch.targets, mask, pool=self._vote(logits, batch))}

    def classify(self, trials: Source, *, noise: bool = False, seed: int = 0) -> np.ndarray:
        """The class of each trial (N,) or, with labels by step, of each step (T, N).

        It is -1 where there is no answer: the window is empty, or all classes score the same, as when no output fires.
        """
        classes = self._evaluator.collect("answers", trials, noise, seed)["predictions"]
        hooks = own_hooks(self)
        known = self._checker.class_count
        if "decide" not in hooks and "loss" in hooks and 0 < known < (self._checker.width or 0):
            raise InputError(
                f"{type(self).__name__} has its own loss, and {self._checker.width} outputs for {known} "
                "classes, so the largest output's number need not be a class. Move the pooling into "
                "decide(outputs, batch), which the loss, the accuracy and classify share; or pass population=."
            )
        return classes

    def probabilities(self, trials: Source, *, noise: bool = False, seed: int = 0) -> np.ndarray:
        """The softmax of ``decide``: (N, C) or, with labels by step, (T, N, C)."""
        found = self._evaluator.collect("answers", trials, noise, seed)
        logits = found["logits"].astype(float)
        return softmax(logits[0] if found["predictions"].ndim == 1 else logits, axis=-1)

    def _factors(self, classes: int = 0) -> np.ndarray:
        given, trials = self._class_weight, self.data
        if isinstance(given, list | tuple | np.ndarray):
            if len(given) != (self._known_width() or len(given)):
                raise InputError(f"class_weight has {len(given)} weights, but there are {self._known_width()} classes.")
            return np.array([positive("Each class_weight", x, or_zero=True) for x in given], np.float32)
        if given != "balanced":
            raise InputError(f'class_weight must be "balanced" or a list with a weight for each class, not {given!r}.')
        if not isinstance(trials, Trials):
            raise InputError('class_weight="balanced" counts the classes in data, so give Trials, or list the weights.')
        self._checker.scoring(trials, self.window)
        inside = host_mask(self.window, trials.steps, trials.events, trials.lengths, trials.mask)
        scored = np.asarray(inside if trials.per_step else inside.any(0))
        labels = np.asarray(trials.targets).reshape(scored.shape)[scored]
        sizes = np.bincount(labels, minlength=classes or self._known_width() or len(trials.classes or ()))
        return np.where(sizes > 0, len(labels) / np.count_nonzero(sizes) / sizes.clip(1), 1).astype(np.float32)

    def _config(self, epochs: int, validation: object, monitor: str) -> dict[str, Any]:
        config = super()._config(epochs, validation, monitor)
        if self.class_weight is not None:
            config["trainer"]["class_weight"] = self.class_weight.tolist()
        return config

    def _decision(self, outputs: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Logits and their mask. One answer a trial looks like a trial of a single step."""
        logits = jnp.asarray(self.decide(outputs, batch))
        mask = losses.for_classes(self.window.mask(batch))
        if logits.shape[:-1] == mask.shape:
            return logits, mask
        if logits.shape[:-1] == (batch.size,) and not targets_per_step(batch):
            return logits[None], mask.any(0)[None]
        raise InputError(
            f"{type(self).__name__}.decide must return ({batch.steps}, {batch.size}, classes) or, with one label a "
            f"trial, ({batch.size}, classes), not {logits.shape}."
        )

    def _labels_by_step(self, batch: Batch) -> bool:
        return bool(self._checker.labels_by_step) if batch.targets is None else targets_per_step(batch)

    def _pool_for(self, batch: Batch) -> str | None:
        if self.pool == "auto":
            return None if self._labels_by_step(batch) else "mean"
        if self.pool is not None and targets_per_step(batch):
            raise InputError(f"pool={self.pool!r} gives one answer a trial, but these trials have a label a step.")
        if self.pool in ("count", "first_spike") and self._has_smooth_outputs():
            raise InputError(
                f"pool={self.pool!r} reads spikes, but the network's outputs are voltages. End it in a spiking layer "
                'with one neuron a class, or use pool="mean".'
            )
        return self.pool

    def _has_smooth_outputs(self) -> bool:
        net = self.net
        is_known = isinstance(net, Network) and "forward" not in own_hooks(self)
        return is_known and not any(net.populations[name].spiking for name in net.graph.outputs)

    def _vote(self, logits: jax.Array, batch: Batch) -> str | None:
        """A trial with one label gets one answer, even where every step is scored."""
        if self._labels_by_step(batch):
            return None
        return "mean" if len(logits) == 1 else "softmax"

    def _final_logits(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        """(T, B, C) with labels by step, and else (B, C)."""
        logits, mask = self._decision(outputs, batch)
        pool = self._vote(logits, batch)
        if pool is None and len(logits) == batch.steps:
            return logits
        pooled = losses.pooled(logits, mask, pool or "mean")
        return jnp.log(pooled.clip(1e-30)) if pool == "softmax" else pooled

    def _conclude(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        return losses.answers(self._final_logits(outputs, batch))

    def _answers(self, batch: Batch) -> dict[str, Any]:
        answers = super()._answers(batch)
        return answers | {"logits": jnp.array(self._final_logits(answers["outputs"], batch), ndmin=3)}

    def _known_width(self) -> int | None:
        return None if self.population or "decide" in own_hooks(self) else super()._known_width()

    def _width_of(self, outputs: jax.Array, batch: Batch) -> int:
        if self.population or "decide" in own_hooks(self):
            return self._decision(outputs, batch)[0].shape[2]
        return super()._width_of(outputs, batch)

    def _pooled_sums(self, outputs: jax.Array, batch: Batch, mask: jax.Array) -> Sums:
        """How many trials each constant answer would get right. With class weights, that is not the score to beat."""
        if batch.targets is None or self._class_weight is not None:
            return {}
        hits = batch.targets[..., None] == jnp.arange(self._width_of(outputs, batch))
        shares = losses.pooled(hits, mask) if hits.ndim == 3 else hits
        return {"labels": jnp.where(mask.any(0)[:, None], shares, 0).sum(0)}


def final_pool(pool: str | None, population: int | None, labels_by_step: bool) -> str | None:
    """Where every step is scored, the steps of a trial with one label vote, and do so after averaging populations."""
    if labels_by_step:
        return "last"
    if pool is None:
        return "softmax" if (population or 1) == 1 else None
    return "mean" if pool == "auto" else pool
