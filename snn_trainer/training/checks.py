"""Checking what the user gives: trials, before anything is trained; the arguments of ``fit``; what hooks return."""

import inspect
import json
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..batch import Batch
from ..errors import InputError, warn, whole_number
from ..masks import by_output, flags, scored_steps, within
from ..model.driver import Driver
from ..networks.mode import Intervention
from ..trials import Trials
from ..windows import Window, host_mask

_SAMPLE = 64  # Trials.
_BLOCK = 2**22  # Steps times trials that are looked at together.


class Checker:
    """Checks trials against the network and the window, on the host, and remembers what their labels were like."""

    def __init__(self, driver: Driver, *, classes: bool, width: int | None) -> None:
        self._driver = driver
        self.has_classes = classes
        self.width = width
        self.class_count = 0  # One more than the largest label so far.
        self._passed: weakref.WeakKeyDictionary[Trials, Window] = weakref.WeakKeyDictionary()
        self._awaiting_width: list[tuple[Trials, Window]] = []
        self.class_names: tuple[str, ...] | None = None
        self.labels_by_step: bool | None = None  # In the first labelled trials; unlabelled ones are answered alike.

    def labels(self) -> dict[str, Any]:
        """For a run's config.json."""
        return {"classes": self.class_names, "labels_by_step": self.labels_by_step}

    def adopt_labels(self, config: Mapping[str, Any]) -> None:
        if self.labels_by_step is None:
            self.class_names = config["classes"] and tuple(config["classes"])
            self.labels_by_step = config["labels_by_step"]

    def inputs(self, trials: Trials) -> None:
        self._driver.accept_dt(trials.dt)
        self._driver.accept_channels(trials.channels, trials.image_shape)
        if not self._driver.takes_input and trials[:_SAMPLE].inputs.any():
            raise InputError("The network's update takes no input, so it would ignore these trials'. Make them zeros.")
        for own in self._driver.interventions:
            _check_gate(own, trials)
        channels = self._driver.channels
        if channels is not None and trials.channels != channels:
            raise InputError(
                f"The trials have {trials.channels} input channels, but the network takes {channels}. "
                f"Inputs are (T, N, F), and these are {(trials.steps, len(trials), trials.channels)}."
            )

    def scoring(self, trials: Trials, window: Window, *, whole_set: bool = True) -> None:
        """``whole_set`` is False for one batch of many, whose windows may all be empty."""
        self.inputs(trials)
        if self._passed.get(trials) == window:
            return
        empty = np.concatenate([~mask.any(0) for _, mask in _blocks(trials, window)])
        if whole_set and empty.all():
            raise InputError(f"The window {window} is empty in all {len(trials)} trials, so nothing would be scored.")
        self._names(trials.classes)
        self._targets(trials, window)
        if whole_set and not any(_has_target(trials[at : at + x.shape[1]], x) for at, x in _blocks(trials, window)):
            raise InputError(f"Every target inside the window {window} is NaN, so nothing would be scored.")
        if whole_set and empty.any():
            warn(
                f"The window {window} is empty in {empty.sum()} of {len(trials)} trials, first in trial "
                f"{empty.argmax()}. They get no weight."
            )
        if self.width is None and self.has_classes:
            self._awaiting_width.append((trials, window))
        else:
            self._passed[trials] = window

    def learn_width(self, width: int) -> None:
        """A user's network shows its number of outputs only while its first step is traced, still before any update."""
        self.width = width
        waiting = self._awaiting_width
        self._awaiting_width = []
        for trials, window in waiting:
            self._targets(trials, window)
            self._passed[trials] = window

    def _names(self, names: tuple[str, ...] | None) -> None:
        known = self.class_names
        if known and names and names != known[: len(names)]:
            raise InputError(
                f"These trials number their classes as {list(names)}, but the network learned them as {list(known)}. "
                f"Make the trials with classes={list(known)}."
            )
        self.class_names = known or names

    def _targets(self, trials: Trials, window: Window) -> None:
        first = trials[0].targets
        if first is not None and self.labels_by_step is None:
            self.labels_by_step = trials.per_step
        if first is None or not (self.has_classes or first.dtype.kind == "f"):
            return
        if self.has_classes and first[(0, 0) if trials.per_step else 0].size > 1:
            raise InputError("A Classifier takes class numbers, (N,) or (T, N). For one-hot targets use argmax(-1).")
        for start, mask in _blocks(trials, window):
            block = trials[start : start + mask.shape[1]]
            targets = block.targets
            assert targets is not None
            counted = by_output(mask if block.mask is None else within(flags(block.mask), mask))
            if not trials.per_step:
                targets = targets[None]
                mask = np.atleast_2d(mask.any(0))
                counted = counted.any(0, keepdims=True)
            targets = targets.reshape(*mask.shape, -1)
            bad = np.isinf(targets)
            if self.has_classes:
                bad |= (targets < 0) | (targets >= (self.width or np.inf)) | (targets != np.round(targets))
            bad &= counted
            if bad.any():
                trial, step, column = np.argwhere(bad.swapaxes(0, 1))[0]
                when = f" at step {step}" if trials.per_step else ""
                raise InputError(
                    f"targets: trial {start + trial} has {targets[step, trial, column]}{when}. {self._rule()}"
                )
            if self.has_classes and mask.any():
                self.class_count = max(self.class_count, int(targets[mask].max()) + 1)

    def _rule(self) -> str:
        if not self.has_classes:
            return "Targets must be finite inside the window; mark those that are missing with NaN or Trials(mask=...)."
        top = "" if self.width is None else f" to {self.width - 1}, as the network has {self.width} outputs"
        return f"Labels are whole numbers from 0{top}; mark steps that have none with Trials(mask=...)."


def _has_target(trials: Trials, window: np.ndarray) -> bool:
    mask = window if trials.mask is None else within(trials.mask, window)
    return bool(scored_steps(mask, trials.targets, trials.per_step).any())


def _check_gate(intervention: Intervention, trials: Trials) -> None:
    name = intervention.column
    if name is not None and name not in trials.info:
        raise InputError(
            f"The stimulus's strength {name!r} is no column of the trials' info, which has {list(trials.info)}."
        )
    if name is not None and (trials.info[name].dtype.kind not in "biuf" or not np.isfinite(trials.info[name]).all()):
        raise InputError(f"info[{name!r}] gives a stimulus's strength, so it must hold a finite number for each trial.")


def _blocks(trials: Trials, window: Window) -> Iterator[tuple[int, np.ndarray]]:
    size = max(1, _BLOCK // trials.steps)
    for start in range(0, len(trials), size):
        block = trials[start : start + size]
        yield start, host_mask(window, block.steps, block.events, block.lengths, block.mask)


def check_fit(
    epochs: int,
    data: object,
    validation: object,
    run: object,
    resume: bool,
    overwrite: bool,
    monitor: str,
    patience: int | None,
    checkpoint_every: int | None,
    notes: Mapping[str, Any] | None,
) -> None:
    whole_number("epochs", epochs, least=0)
    if data is None:
        raise InputError("This Trainer has no data to fit. Give it data=, or call train(X, Y, onset) yourself.")
    if run is None and (resume or overwrite or checkpoint_every is not None or notes is not None):
        raise InputError("resume, overwrite, checkpoint_every and notes need a run folder: fit(..., run='runs/a').")
    if resume and overwrite:
        raise InputError("resume continues a run and overwrite replaces it. Choose one.")
    if validation is None and (patience is not None or monitor != "val_loss"):
        raise InputError("patience and monitor go by validation scores: fit(..., validation=trials).")
    if not monitor.startswith("val_"):
        raise InputError(f"monitor must be 'val_loss' or 'val_' and a metric's name, not {monitor!r}.")
    for name, value in (("patience", patience), ("checkpoint_every", checkpoint_every)):
        if value is not None:
            whole_number(name, value)
    try:
        json.dumps(dict(notes or {}))
    except (TypeError, ValueError) as error:
        raise InputError(f"notes must be a dict that JSON can hold ({error}). For an array, use .tolist().") from None


def check_outputs(trainer: object, values: object, batch: Batch) -> jax.Array:
    values = getattr(values, "value", values)
    if not isinstance(values, jax.Array) or values.ndim not in (2, 3) or values.shape[:2] != (batch.steps, batch.size):
        came = getattr(values, "shape", type(values).__name__)
        raise InputError(f"{_hook(trainer, 'forward')} must return ({batch.steps}, {batch.size}, outputs), not {came}.")
    return values


def check_per_trial(trainer: Any, hook: str, values: object, batch: Batch) -> jax.Array:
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
    if values.shape != (batch.size,) and not (hook == "penalty" and values.ndim == 0):
        raise InputError(
            f"{_hook(trainer, hook)} must return one value a trial, shape ({batch.size},), not {values.shape}. Reduce "
            "over time (axis 0) and outputs (axis 2) only, as st.losses does: the Trainer combines the real trials."
        )
    if hook == "loss" and not jnp.issubdtype(values.dtype, jnp.floating):
        raise InputError(f"{_hook(trainer, hook)} returned {values.dtype}, which has no gradient. Return floats.")
    return values.astype(trainer.driver.dtype)


def _hook(trainer: object, name: str) -> str:
    code = getattr(inspect.unwrap(getattr(trainer, name)), "__code__", None)
    place = f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""
    return f"{place}{type(trainer).__name__}.{name}"
