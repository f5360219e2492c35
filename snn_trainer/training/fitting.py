"""The loop of ``fit``."""

import json
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .. import parallel
from ..batch import Batch
from ..diagnostics.health import Tally
from ..errors import InputError, positive, whole_number
from ..runs import History, TensorBoard, checkpoint
from ..trials import Trials
from . import settings, startup, steps
from .bar import Bar
from .feed import Source, check_source
from .interrupts import Interrupts, exit_for
from .keeper import Keeper
from .progress import GIVE_UP_AFTER

if TYPE_CHECKING:
    from .trainer import Trainer

Callback = Callable[[Any, dict[str, Any]], Any]
_IN_FLIGHT = 2  # Steps that the host runs ahead of the losses that it has read.
_REVIEW_AFTER = 10  # Calls of train(), which has no first epoch.


def dispatch(trainer: "Trainer", batch: Batch, number: int, signal: int = 0) -> tuple[steps.Report, dict[str, float]]:
    """Start update ``number``. The report stays on the device; the watched scalars come with it."""
    if number == 0:
        startup.agree(trainer)
    compiled = trainer._compiled
    report = compiled.call(
        steps.update, batch, np.uint32(trainer.seed), np.uint32(number), trainer._placement.vote(signal)
    )
    return report, compiled.watched.show(f"update {number + 1}")


def one_update(trainer: "Trainer", trials: Trials) -> float:
    now = trainer._progress
    trainer._checker.scoring(trials, trainer.window)
    number = now.updates.rows
    report, watched = dispatch(trainer, trainer._feed.single(trials, seed=(trainer.seed, number)), number)
    report = jax.tree.map(np.asarray, report)
    now.note(report, watched, list(trainer._updater.trained), now.by_hand)
    if now.streak >= GIVE_UP_AFTER:
        raise now.diverged()
    now.warn_of_skipped(now.streak == 1, "in train()")
    if now.updates.rows >= _REVIEW_AFTER:
        now.review(trainer, now.by_hand)
    return float(report.loss)


@dataclass
class Fit:
    trainer: "Trainer"
    epochs: int
    validation: Source | None
    run: Any
    resume: bool
    overwrite: bool
    monitor: str
    patience: int | None
    tolerance: float | None
    callbacks: Sequence[Callback]
    checkpoint_every: int | None
    progress: bool

    def __post_init__(self) -> None:
        whole_number("epochs", self.epochs, least=0)
        if self.trainer.data is None:
            raise InputError("This Trainer has no data to fit. Give it data=, or call train(X, Y, onset) yourself.")
        if self.run is None and (self.resume or self.overwrite or self.checkpoint_every is not None):
            raise InputError("resume, overwrite and checkpoint_every need a run folder: fit(..., run='runs/a').")
        if self.resume and self.overwrite:
            raise InputError("resume continues a run and overwrite replaces it. Choose one.")
        if self.validation is not None:
            check_source("validation", self.validation)
        elif self.patience is not None or self.monitor != "val_loss":
            raise InputError("patience and monitor go by validation scores: fit(..., validation=trials).")
        if not self.monitor.startswith("val_"):
            raise InputError(f"monitor must be 'val_loss' or 'val_' and a metric's name, not {self.monitor!r}.")
        for name in ("patience", "checkpoint_every"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if self.tolerance is not None:
            positive("tolerance", self.tolerance, or_zero=True)
        self.callbacks = [self.callbacks] if callable(self.callbacks) else list(self.callbacks)
        if not all(map(callable, self.callbacks)):
            raise InputError("Each callback must be a function of (trainer, row).")
        self._keeper, self._interrupts = Keeper(self.trainer, self.run), Interrupts()
        self._in_flight: deque[tuple[steps.Report, dict[str, float]]] = deque()
        self._signal = 0

    def __call__(self) -> History:
        trainer = self.trainer
        for source in (trainer.data, self.validation):
            if isinstance(source, Trials):
                trainer._checker.scoring(source, trainer.window)
        validation = settings.identify(self.validation)
        total = self.epochs + (0 if self.resume else trainer._progress.epochs.rows)
        config = {} if self.run is None else settings.describe(trainer, total, validation, self.monitor)
        with self._keeper.opened(config, resume=self.resume, overwrite=self.overwrite):
            now = trainer._progress
            first = now.updates.rows, now.epochs.rows
            self._patience_from = 0 if self.resume else now.epochs.rows
            now.stopped &= self.resume
            if validation is not None and now.best_by != (by := json.dumps([self.monitor, validation], sort_keys=True)):
                now.best_by, now.best_value = by, None  # Scores on other trials cannot be compared.
            self._train_until(total)
            self._keeper.finish()
        return now.history(*first)

    def _train_until(self, total: int) -> None:
        trainer, now = self.trainer, self.trainer._progress
        first_update, shown = now.updates.rows, self.progress and parallel.is_first()
        self._bar = Bar(shown, total, now.epochs.rows, trainer._feed.count())
        try:
            with self._interrupts:
                while now.epochs.rows < total and not (self._signal or self._is_done()):
                    self._epoch()
        except jax.errors.JaxRuntimeError as error:
            if trainer._placement.processes > 1:
                _abandon(error)
            raise
        except Exception:
            self._settle(0, give_up=False)
            self._keeper.save()
            raise
        finally:
            self._bar.close()
            for callback in self.callbacks:
                if isinstance(callback, TensorBoard):
                    callback.close()
        if self._signal:
            self._keeper.save()
            saved = self.run is not None and self._keeper.is_current() and parallel.is_first()
            hint = f" Saved: continue with fit({total}, run={os.fspath(self.run)!r}, resume=True)." if saved else ""
            print(f"Stopped after update {now.updates.rows}.{hint}", file=sys.stderr)
            raise exit_for(self._signal)
        if now.streak >= now.updates.rows - first_update > 1:
            self._keeper.save()
            raise now.diverged()

    def _epoch(self) -> None:
        trainer, now = self.trainer, self.trainer._progress
        for batch in trainer._feed.training(now.epochs.rows, skip=now.position):
            number = now.updates.rows + len(self._in_flight)
            self._in_flight.append(dispatch(trainer, batch, number, self._interrupts.received))
            is_due = self.run is not None and (number + 1) % (self.checkpoint_every or 1000) == 0
            self._settle(0 if is_due else _IN_FLIGHT)
            if is_due:
                self._keeper.save()
            if self._is_interrupted():
                self._settle(0)
                return
        self._settle(0)
        self._end_epoch()
        self._is_interrupted()

    def _is_interrupted(self) -> bool:
        # Joined processes must all stop after the same update, so they go by the vote that the step counts.
        if self.trainer._placement.processes == 1:
            self._signal = self._interrupts.received
        return bool(self._signal)

    def _settle(self, leave: int, give_up: bool = True) -> None:
        """Read the reports of all but the latest ``leave`` steps."""
        now = self.trainer._progress
        while len(self._in_flight) > leave:
            report, watched = self._in_flight.popleft()
            report = jax.tree.map(np.asarray, report)
            now.note(report, watched, list(self.trainer._updater.trained), now.tally)
            now.position += 1
            if now.position == 1:
                now.tally.add({"lr": report.outcome.lr})
            self._signal = self._signal or int(report.stop)
            self._bar.update(now.position, float(report.loss))
            if give_up and now.streak >= GIVE_UP_AFTER:
                self._settle(0, give_up=False)
                if now.streak:
                    raise now.diverged()

    def _end_epoch(self) -> None:
        trainer, now = self.trainer, self.trainer._progress
        tally, epoch = now.tally, now.epochs.rows + 1
        if not tally.count("trials") and not tally.count("skipped"):
            now.position, now.tally = 0, Tally()
            raise InputError(f"The window {trainer.window} was empty in every trial of epoch {epoch}.")
        row: dict[str, Any] = {f"train_{name}": value for name, value in tally.scores(trainer.reduction).items()}
        row |= {"epoch_end": now.updates.rows, "lr": float(tally.sums["lr"])}
        row |= {"skipped_updates": tally.count("skipped"), "empty_windows": tally.count("empty")}
        if firing := tally.firing(list(trainer._driver.spiking)).values():
            row["rate_hz"] = np.array([shares.mean() * 1000 / trainer._driver.dt for shares in firing])
            row["silent_share"] = np.array([(shares == 0).mean() for shares in firing])
        if self.validation is not None:
            row |= {f"val_{name}": value for name, value in trainer.evaluate(self.validation).items()}
            self._keep_if_best(row, epoch)
        now.epochs.append(row)
        now.position, now.tally = 0, Tally()
        trainer._updater.end_epoch()
        row = {"epoch": epoch, **row}
        self._bar.end_epoch(row)
        now.warn_of_skipped(tally.count("skipped"), f"in epoch {epoch}")
        now.review(trainer, tally)
        callbacks = [c for c in self.callbacks if parallel.is_first() or not isinstance(c, TensorBoard)]
        answers = [callback(trainer, dict(row)) for callback in callbacks]
        now.stopped = any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
        self._keeper.save()

    def _keep_if_best(self, row: dict[str, Any], epoch: int) -> None:
        now = self.trainer._progress
        if self.monitor not in row:
            raise InputError(
                f"monitor={self.monitor!r} is none of {[name for name in row if name.startswith('val_')]}."
            )
        value = -row[self.monitor] if self.monitor.endswith("accuracy") else row[self.monitor]
        if np.isfinite(value) and (now.best_value is None or value <= now.best_value):
            if now.best_value is None or value < now.best_value:
                now.improved_epoch = epoch
            self.trainer._driver.pull()
            now.best, now.best_epoch, now.best_value = (
                checkpoint.values_of(self.trainer._driver.variables),
                epoch,
                value,
            )

    def _is_done(self) -> bool:
        now = self.trainer._progress
        if now.epochs.rows == self._patience_from:
            return False
        if (
            self.patience is not None
            and now.epochs.rows - max(now.improved_epoch, self._patience_from) >= self.patience
        ):
            return True
        return now.stopped or (self.tolerance is not None and now.epochs.arrays(-1)["train_loss"][0] <= self.tolerance)


def _abandon(error: Exception) -> None:
    print(
        f"Another process of this training has probably died ({str(error).splitlines()[0][:200]}). "
        "Resume the run from its last checkpoint, on any number of devices.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)  # A normal exit would wait for the dead process at JAX's closing barrier.
