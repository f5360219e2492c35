"""Checking trials against the network and the window, on the host, before anything is trained."""

import weakref
from collections.abc import Iterator

import numpy as np

from ..errors import InputError, warn
from ..networks import Driver
from ..trials import Trials
from ..windows import Window, host_mask

_BLOCK = 2**22  # Steps times trials that are looked at together.


class Checker:
    def __init__(self, driver: Driver, *, classes: bool, width: int | None) -> None:
        self._driver, self._classes, self._width = driver, classes, width
        self._passed: weakref.WeakKeyDictionary[Trials, Window] = weakref.WeakKeyDictionary()
        self._awaiting_width: list[tuple[Trials, Window]] = []
        self.class_names: tuple[str, ...] | None = None
        self.labels_by_step: bool | None = None  # In the first labelled trials; unlabelled ones are answered alike.

    def inputs(self, trials: Trials) -> None:
        self._driver.accept_dt(trials.dt)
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
        if whole_set and empty.any():
            warn(
                f"The window {window} is empty in {empty.sum()} of {len(trials)} trials, first in trial "
                f"{empty.argmax()}. They get no weight."
            )
        if self._width is None and self._classes:
            self._awaiting_width.append((trials, window))
        else:
            self._passed[trials] = window

    def learn_width(self, width: int) -> None:
        """A user's network shows its number of outputs only while its first step is traced, still before any update."""
        self._width = width
        waiting, self._awaiting_width = self._awaiting_width, []
        for trials, window in waiting:
            self._targets(trials, window)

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
        if first is None or not (self._classes or first.dtype.kind == "f"):
            return
        if self._classes and first[(0, 0) if trials.per_step else 0].size > 1:
            raise InputError("A Classifier takes class numbers, (N,) or (T, N). For one-hot targets use argmax(-1).")
        for start, mask in _blocks(trials, window):
            targets = trials[start : start + mask.shape[1]].targets
            assert targets is not None
            if not trials.per_step:
                targets, mask = targets[None], np.atleast_2d(mask.any(0))
            targets = targets.reshape(*mask.shape, -1)
            bad = ~np.isfinite(targets)
            if self._classes:
                bad |= (targets < 0) | (targets >= (self._width or np.inf)) | (targets != np.round(targets))
            bad &= mask[..., None]
            if bad.any():
                trial, step, column = np.argwhere(bad.swapaxes(0, 1))[0]
                place = (
                    f"trial {start + trial} has {targets[step, trial, column]}" + f" at step {step}" * trials.per_step
                )
                raise InputError(f"targets: {place}. {self._rule()}")

    def _rule(self) -> str:
        if not self._classes:
            return "Targets must be finite inside the window; mark steps that have none with Trials(mask=...)."
        top = "" if self._width is None else f" to {self._width - 1}, as the network has {self._width} outputs"
        return f"Labels are whole numbers from 0{top}; mark steps that have none with Trials(mask=...)."


def _blocks(trials: Trials, window: Window) -> Iterator[tuple[int, np.ndarray]]:
    size = max(1, _BLOCK // trials.steps)
    for start in range(0, len(trials), size):
        block = trials[start : start + size]
        yield start, host_mask(window, block.steps, block.events, block.lengths, block.mask)
