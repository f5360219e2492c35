"""The host's side of training: the loop of ``fit``, which starts updates and reads their reports."""

import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..batch import Batch
from ..errors import CompileInterrupted
from ..fingerprints import is_library
from ..model.driver import Driver
from ..parallel import Placement
from ..runs import History
from ..trials import Trials
from ..trials.sources import Source
from .batches import Batches
from .callbacks import Callback
from .compiled import Compiled, Started
from .evaluation import Evaluator
from .options import Options
from .passes import UpdateConditions
from .state import TrainingState
from .tally import Report
from .update import Updater
from .weights import Weights

_IN_FLIGHT = 2  # Calls that the host runs ahead of the losses that it has read.


@dataclass
class Fitter:
    options: Options
    driver: Driver
    updater: Updater
    weights: Weights
    placement: Placement
    batches: Batches
    compiled: Compiled
    evaluator: Evaluator
    update: Callable[[Batch, UpdateConditions], Report]

    def fit(
        self,
        state: TrainingState,
        epochs: int,
        validation: Source | None,
        callbacks: Sequence[Callback],
        calls_user: bool,
    ) -> History:
        """Train until ``state`` has ``epochs`` epochs, or a callback has had enough.

        With ``calls_user``, a callback runs the user's code, which may read or change anything.
        """
        with self.compiled.holding(), ExitStack() as stack:
            for callback in callbacks:
                stack.enter_context(callback.around(state))
            stack.callback(state.drain_reports)
            first = state.place
            state.fit_began_at = state.started
            for callback in callbacks:
                callback.begin(state)
            while state.epochs.rows < epochs and not any(callback.is_done(state) for callback in callbacks):
                try:
                    if not self._runs_an_epoch(state, epochs, callbacks, calls_user):
                        break
                    row = self._scores(state, validation, calls_user)
                except CompileInterrupted:
                    if self.placement.processes > 1:
                        raise
                    state.signal = state.received or signal.SIGINT
                    break
                state.end_epoch(row)
                for callback in callbacks:
                    callback.after_epoch(state, {"epoch": state.epochs.rows, **row})
            state.drain_reports()
            for callback in callbacks:
                callback.end(state)
        return state.history(*first)

    def start_update(self, state: TrainingState, batch: Batch, progress: float, refresh: bool = False) -> Started:
        if refresh:
            self.compiled.refresh(self.evaluator.scores.__name__)
        if state.started == 0:
            self.weights.leave_first()
            self.weights.agree(self.options.seed)
        numbers = np.array([self.options.seed, state.started], np.uint32)
        conditions = UpdateConditions(
            numbers, np.float32(progress), self.placement.vote(state.received), self.driver.interventions
        )
        return self.compiled.start(self.update, batch, conditions, label=f"update {state.started + 1}", keep=True)

    def _runs_an_epoch(
        self, state: TrainingState, epochs: int, callbacks: Sequence[Callback], calls_user: bool
    ) -> bool:
        """Make each of the updates that this epoch still lacks. False if a signal ends it early."""
        count = self.batches.count()
        is_called = not isinstance(self.options.data, Trials)  # The user's code then runs between updates.
        first = state.position
        refresh = calls_user or is_called or state.started == state.fit_began_at
        with closing(self.batches.training(state.epochs.rows, first, state.shapes)) as batches:
            for position, batch in enumerate(batches, first):
                if is_called and position > first:
                    self.compiled.refresh()
                progress = (state.epochs.rows + (position / count if count else 0.0)) / epochs
                state.pending.append(self.start_update(state, batch, progress, refresh and position == first))
                if is_called:
                    self.compiled.release()
                state.drain_reports(leave=_IN_FLIGHT * state.pending[-1].sharing)
                for callback in callbacks:
                    callback.after_update(state)
                if state.signal:
                    return False
        state.drain_reports()
        return True

    def _scores(self, state: TrainingState, validation: Source | None, calls_user: bool) -> dict[str, Any]:
        """End an epoch, and return its row of the history."""
        options, schedule = self.options, self.updater.opt.lr
        is_watched = calls_user or validation is not None or not is_library(type(schedule).__module__)
        self.compiled.release(None if is_watched else [schedule.last_epoch])
        row = state.epoch_row(options.reduction, self.driver, options.window)
        if validation is not None:
            is_called = not (isinstance(options.data, Trials) and isinstance(validation, Trials))
            state.validation = self.evaluator.tally(validation, refresh=is_called)
            row |= {f"val_{name}": value for name, value in state.validation.scores(options.reduction).items()}
        schedule.step_epoch()
        return row
