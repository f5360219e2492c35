"""Where a Trainer has got to, and how that goes into and comes out of a checkpoint."""

import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import brainpy.math as bm
import numpy as np

from ..diagnostics.health import Tally, diagnose
from ..errors import DivergedError, warn
from ..runs import History, checkpoint
from ..runs.checkpoint import Checkpoint
from ..runs.history import Table
from ..runs.loading import load_weights
from .feed import Shapes
from .steps import Report

if TYPE_CHECKING:
    from .trainer import Trainer

GIVE_UP_AFTER = 10  # Non-finite updates in a row.
_NOTED = (
    "identity",
    "position",
    "streak",
    "culprit",
    "best_epoch",
    "improved_epoch",
    "best_value",
    "best_by",
    "diagnosed",
    "stopped",
)


@dataclass
class Progress:
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)  # Tells a Trainer's own run folder from others.
    updates: Table = field(default_factory=lambda: Table({"batch_loss": [], "grad_norm": []}))
    epochs: Table = field(default_factory=lambda: Table({"train_loss": [], "epoch_end": []}))
    position: int = 0  # Batches done in this epoch,
    tally: Tally = field(default_factory=Tally)  # and their sums.
    by_hand: Tally = field(default_factory=Tally)  # The sums of train()'s batches, which belong to no epoch.
    shapes: Shapes = field(default_factory=Shapes)
    streak: int = 0  # Updates skipped in a row,
    culprit: str = ""  # and what was not finite in the first of them.
    best: dict[str, np.ndarray] = field(default_factory=dict)
    best_epoch: int = 0  # The latest of equally good ones;
    improved_epoch: int = 0  # patience counts from the earliest.
    best_value: float | None = None  # Lower is better.
    best_by: str = ""  # The score and the validation trials that chose it.
    diagnosed: bool = False
    stopped: bool = False  # By a callback.

    def history(self, first_update: int = 0, first_epoch: int = 0) -> History:
        epochs = self.epochs.arrays(first_epoch)
        epochs["epoch_end"] -= first_update
        for name in {"epoch_end", "skipped_updates", "empty_windows"} & epochs.keys():
            epochs[name] = epochs[name].astype(np.int64)
        return History({**self.updates.arrays(first_update), **epochs})

    def scores(self) -> dict[str, Any]:
        """For metrics.json: the last epoch's training scores, and the best epoch's validation scores."""
        epochs = self.epochs.arrays()
        scores: dict[str, Any] = {"epochs": self.epochs.rows, "skipped_updates": int(epochs["skipped_updates"].sum())}
        scores |= {name: float(values[-1]) for name, values in epochs.items() if name.startswith("train_")}
        if self.best:
            scores["best_epoch"] = self.best_epoch
            scores |= {name: float(x[self.best_epoch - 1]) for name, x in epochs.items() if name.startswith("val_")}
        return scores

    def note(self, report: Report, watched: dict[str, float], trained: list[str], tally: Tally) -> None:
        """Take in one update's report, which is on the host."""
        outcome, sums = report.outcome, report.sums
        self.updates.append({"batch_loss": report.loss, "grad_norm": outcome.grad_norm, **watched})
        if outcome.applied or not sums["trials"]:
            tally.add({**sums, "moved": outcome.moved})
            self.streak *= not outcome.applied
            return
        tally.add({"skipped": 1, "moved": outcome.moved})
        if not self.streak:
            bad = [path for path, finite in zip(trained, outcome.finite, strict=True) if not finite]
            self.culprit = (
                f"the gradient or value of {bad[0]}" if bad else "the optimiser's state or a running statistic"
            )
            if not np.isfinite(report.loss):
                self.culprit = "the loss" + f", and {self.culprit}" * bool(bad)
        self.streak += 1

    def diverged(self) -> DivergedError:
        count, self.streak = self.streak, 0
        return DivergedError(
            f"{count} updates in a row were not finite, starting with {self.culprit}. They were skipped, so the "
            "weights are the last finite ones. Try a lower learning rate or clip_norm=1.0, and look for a division by "
            "zero or a NaN target in the loss."
        )

    def review(self, trainer: "Trainer", tally: Tally) -> None:
        """Say, once, what looks unhealthy."""
        if not self.diagnosed:
            self.diagnosed = True
            diagnose(tally, list(trainer._driver.spiking), list(trainer._updater.trained), trainer._driver.dt)

    def warn_of_skipped(self, count: int, where: str) -> None:
        if count:
            subject = f"{count} updates were" if count > 1 else "An update was"
            warn(f"{subject} skipped {where}: {self.culprit} was not finite.")


def _variables(trainer: "Trainer") -> dict[str, dict[str, Any]]:
    own = {name: value for name, value in vars(trainer).items() if isinstance(value, bm.Variable)}
    return {"net": trainer._driver.variables, "opt": trainer._updater.state, "trainer": own}


def capture(trainer: "Trainer") -> Checkpoint:
    progress = trainer._progress
    trainer._driver.pull()
    notes = {name: getattr(progress, name) for name in _NOTED}
    notes |= {"updates": progress.updates.rows, "epochs": progress.epochs.rows, "shapes": vars(progress.shapes)}
    groups = {group: checkpoint.values_of(variables) for group, variables in _variables(trainer).items()}
    groups |= {"updates": progress.updates.arrays(), "epochs": progress.epochs.arrays()}
    return Checkpoint(notes, {**groups, "tally": progress.tally.sums, "best": progress.best})


def adopt(trainer: "Trainer", state: Checkpoint) -> None:
    """Put the trainer where the checkpoint was, or raise and change nothing."""
    variables, groups = _variables(trainer), state.groups
    for group, what in (("net", "network"), ("opt", "optimiser"), ("trainer", "Trainer")):
        checkpoint.check_fit(what, variables[group], groups[group])
    load_weights(trainer._driver, groups["net"])
    for group in ("opt", "trainer"):
        checkpoint.assign(variables[group], groups[group])
    trainer._progress = Progress(
        updates=Table(groups["updates"]),
        epochs=Table(groups["epochs"]),
        tally=Tally(groups["tally"]),
        shapes=Shapes(**state.notes["shapes"]),
        best=groups["best"],
        **{name: state.notes[name] for name in _NOTED},
    )
