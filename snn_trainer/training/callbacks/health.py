"""Saying when a training goes wrong, and giving up when its updates stay non-finite."""

from typing import Any

import numpy as np

from ...errors import DivergedError, warn
from ...model.driver import Driver
from ..state import TrainingState
from ..tally import Tally
from .base import Callback

_GIVE_UP_AFTER = 10  # Non-finite updates in a row.
_SILENT = 1e-5  # Shares of steps with a spike.
_SATURATED = 0.9
_SINGLE_UPDATES = 100  # Calls of train() that are looked at together; the first look comes after a tenth of them.


class Health(Callback):
    """Looks after the first epoch, and again at the end. A Trainer gives each warning once."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._has_generalised = False

    def begin(self, state: TrainingState) -> None:
        self._first_epoch = state.epochs.rows
        state.validation = None

    def after_update(self, state: TrainingState) -> None:
        if state.consecutive_skips >= _GIVE_UP_AFTER:
            state.drain_reports()
            if state.consecutive_skips:
                raise _diverged(state)

    def after_epoch(self, state: TrainingState, row: dict[str, Any]) -> None:
        self.after_update(state)
        _warn_of_skipped(state, row["skipped_updates"], f"in epoch {row['epoch']}")
        if state.validation is not None and not self._has_generalised:
            self._has_generalised = state.validation.shortfall() is None
        if not state.diagnosed:
            self._review(state, state.last_epoch)

    def end(self, state: TrainingState) -> None:
        epochs = state.epochs.rows - self._first_epoch
        updates = state.updates.rows - state.fit_began_at
        if state.signal or not epochs:
            return
        if state.consecutive_skips >= updates > 1:
            raise _diverged(state)
        self._review(state, state.last_epoch)
        if epochs >= 3 or state.epochs.rows >= 10 or state.updates.rows >= 100:  # Less is too little to judge by.
            self._compare_with_guess(state, state.last_epoch, None if self._has_generalised else state.validation)

    def after_single_update(self, state: TrainingState) -> None:
        """For ``train``, which has no epochs."""
        if state.consecutive_skips >= _GIVE_UP_AFTER:
            raise _diverged(state)
        _warn_of_skipped(state, int(state.consecutive_skips == 1), "in train()")
        is_due = state.updates.rows % _SINGLE_UPDATES == 0
        if is_due or (state.updates.rows >= _SINGLE_UPDATES // 10 and not state.diagnosed):
            self._review(state, state.by_hand)
            if state.updates.rows >= 3 * _SINGLE_UPDATES:
                self._compare_with_guess(state, state.by_hand, None)
            state.by_hand = Tally()

    def _review(self, state: TrainingState, tally: Tally) -> None:
        for layer, shares in tally.firing(self._driver.spiking.keys() - self._driver.graded).items():
            share = np.abs(shares).mean()
            if share < _SILENT:
                hertz = 1000 * share / self._driver.dt
                advice = "a lower learning rate, or less penalty" if state.diagnosed else "a lower threshold"
                message = (
                    f"Layer {layer!r} is silent ({hertz:.2g} Hz), so only biases can lower the loss. Try "
                    f"trainer.calibrate(), larger input weights, or {advice}. Check the inputs are not 0."
                )
                _warn_once(state, f"silent {layer}", message)
            elif share > _SATURATED:
                message = (
                    f"Layer {layer!r} is saturated: it fires on {share:.0%} of steps, so its spikes say little. Try "
                    "trainer.calibrate(), smaller or standardised inputs, a higher threshold, or a penalty on the rate."
                )
                _warn_once(state, f"saturated {layer}", message)
        idle = [name for name, moved in zip(state.trained, tally.sums.get("moved", ()), strict=False) if not moved]
        if idle and not state.diagnosed:
            warn(
                f"No gradient has reached {', '.join(idle)}. Check that the loss depends on each, that the layer "
                "before it fires, and that the surrogate is wide enough; or leave it out of training."
            )
        state.diagnosed = True

    def _compare_with_guess(self, state: TrainingState, training: Tally, validation: Tally | None) -> None:
        if shortfall := training.shortfall():
            message = (
                f"The network is no better than a constant guess: in training {shortfall}. Try more epochs or another "
                "learning rate, standardise the targets, and check that the window follows what tells the answer."
            )
            _warn_once(state, "guess", message)
        elif validation is not None and (shortfall := validation.shortfall()):
            message = (
                f"On the validation trials the network is no better than a constant guess: {shortfall}. It has only "
                "learned the training trials. Try more trials, dropout or augmentation, and check the labels."
            )
            _warn_once(state, "guess", message)


def _warn_once(state: TrainingState, subject: str, message: str) -> None:
    if subject not in state.warned:
        state.warned.add(subject)
        warn(message)


def _warn_of_skipped(state: TrainingState, count: int, where: str) -> None:
    if count:
        subject = f"{count} updates were" if count > 1 else "An update was"
        warn(f"{subject} skipped {where}: {state.first_nonfinite} was not finite.")


def _diverged(state: TrainingState) -> DivergedError:
    count = state.consecutive_skips
    state.consecutive_skips = 0
    return DivergedError(
        f"{count} updates in a row were not finite, starting with {state.first_nonfinite}. They were skipped, so the "
        "weights are the last finite ones. Try a lower learning rate or clip_norm=1.0, and look for a division by "
        "zero or a NaN target in the loss."
    )
