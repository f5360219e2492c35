"""Keeping the best epoch's weights, and stopping early."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError, positive
from ..state import TrainingState
from ..weights import Weights
from .base import Callback


@dataclass
class EarlyStopping(Callback):
    weights: Callable[[], Weights]
    monitor: str
    validation: Any  # What tells these validation trials from others; None without any.
    patience: int | None
    tolerance: float | None
    resume: bool

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            positive("tolerance", self.tolerance, or_zero=True)

    def begin(self, state: TrainingState) -> None:
        self._first_epoch = 0 if self.resume else state.epochs.rows
        state.stopped &= self.resume
        by = json.dumps([self.monitor, self.validation], sort_keys=True)
        if self.validation is not None and state.best_by != by:
            # Scores on other trials cannot be compared. A run is resumed only with its own.
            state.best_value = state.best_value if self.resume else None
            state.best_by = by

    def after_epoch(self, state: TrainingState, row: dict[str, Any]) -> None:
        if self.validation is None:
            return
        if self.monitor not in row:
            scores = [name for name in row if name.startswith("val_")]
            raise InputError(f"monitor={self.monitor!r} is none of {scores}.")
        weights = self.weights()
        if state.best and weights.is_edited_since(state.best, state.best_shape):
            state.best_value = None  # That score is another network's.
        value = -row[self.monitor] if self.monitor.endswith(("accuracy", "_r2")) else row[self.monitor]
        if np.isfinite(value) and (state.best_value is None or value <= state.best_value):
            if state.best_value is None or value < state.best_value:
                state.improved_epoch = row["epoch"]
            state.best = weights.values()
            state.best_shape = weights.shape()
            state.best_epoch = row["epoch"]
            state.best_value = value

    def is_done(self, state: TrainingState) -> bool:
        if state.epochs.rows == self._first_epoch:
            return False
        waited = state.epochs.rows - max(state.improved_epoch, self._first_epoch)
        if state.stopped or (self.patience is not None and waited >= self.patience):
            return True
        return self.tolerance is not None and state.epochs.arrays(-1)["train_loss"][0] <= self.tolerance
