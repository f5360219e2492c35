"""Where a training has got to: plain values, which the callbacks read and a checkpoint stores."""

import uuid
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import requirements
from ..errors import InputError
from ..model.driver import Driver
from ..runs import History
from ..runs.checkpoint import Checkpoint
from ..runs.history import Table
from ..windows import Window
from .compiled import Started
from .tally import Tally

_NOTED = (
    "identity", "position", "consecutive_skips", "first_nonfinite", "best_epoch", "improved_epoch", "best_value",
    "best_by", "diagnosed", "stopped",
)  # fmt: skip


@dataclass
class Shapes:
    """The padded shapes for batches that arrive one by one: the first one's, or else a coarse bucket's."""

    steps: int = 0
    size: int = 0

    def fit(self, steps: int, size: int) -> tuple[int, int]:
        self.steps = self.steps or steps
        self.size = max(self.size, size)
        bucket = max(16, 1 << (steps - 1).bit_length())
        if steps > 256 and steps <= bucket * 3 // 4:
            bucket = bucket * 3 // 4
        return (min(bucket, self.steps) if steps <= self.steps else bucket), self.size


@dataclass
class TrainingState:
    trained: list[str]  # The train vars' paths.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)  # Tells a Trainer's own run folder from others.
    updates: Table = field(default_factory=lambda: Table({"batch_loss": [], "grad_norm": []}))
    epochs: Table = field(default_factory=lambda: Table({"train_loss": [], "epoch_end": []}))
    position: int = 0  # Batches done in this epoch.
    tally: Tally = field(default_factory=Tally)  # The sums of those batches.
    shapes: Shapes = field(default_factory=Shapes)
    consecutive_skips: int = 0
    first_nonfinite: str = ""  # What was not finite in the first of those updates.
    best: dict[str, np.ndarray] = field(default_factory=dict)
    best_epoch: int = 0  # The latest of equally good epochs.
    improved_epoch: int = 0  # The earliest of them, from which patience counts.
    best_value: float | None = None  # Lower is better.
    best_by: str = ""  # The score and the validation trials that chose it.
    diagnosed: bool = False
    stopped: bool = False  # By one of the user's callbacks.

    # A checkpoint holds none of the rest.
    pending: deque[Started] = field(default_factory=deque)  # Updates whose reports have not been read.
    best_shape: str | None = None  # Of the network in the best epoch.
    loss: float = np.nan  # Of the latest update that has been read.
    last_epoch: Tally = field(default_factory=Tally)
    validation: Tally | None = None  # The last epoch's.
    by_hand: Tally = field(default_factory=Tally)  # The sums of train()'s batches, which belong to no epoch.
    warned: set[str] = field(default_factory=set)
    fit_began_at: int = 0  # An update's number.
    received: int = 0  # The signal that this process has had.
    signal: int = 0  # The signal on which all processes have agreed to stop.
    saved_at: tuple[int, int] | None = None  # The place of the newest checkpoint.

    @property
    def started(self) -> int:
        """How many updates have been started."""
        return self.updates.rows + len(self.pending)

    @property
    def place(self) -> tuple[int, int]:
        return self.updates.rows, self.epochs.rows

    def drain_reports(self, leave: int = 0) -> None:
        """Read the reports of all but the latest ``leave`` updates."""
        while len(self.pending) > leave:
            rate = self.note(self.pending[0], self.tally)
            self.pending.popleft()
            if rate is None:
                continue
            self.position += 1
            if self.position == 1:
                self.tally.add({"lr": rate})

    def note(self, update: Started, tally: Tally) -> float | None:
        """Take in one update's report, and return its learning rate; or None, if it was never run."""
        if (report := update.result()) is None:
            return None
        sums = report.read()
        if unmet := requirements.unmet(sums):
            self.pending.clear()  # The fit ends here, and the same refusal in later reports would hide this one.
            raise InputError(unmet)
        self.loss = float(sums.pop("loss"))
        self.signal = int(sums.pop("signal")) or self.signal
        self.updates.append({"batch_loss": self.loss, "grad_norm": sums.pop("grad_norm"), **update.watched})
        rate = sums.pop("lr")
        finite = sums.pop("finite")
        if sums.pop("applied"):
            tally.add(sums)
            self.consecutive_skips = 0
        elif not sums["trials"]:
            tally.add(sums)
        else:
            tally.add({"skipped": 1.0, "moved": sums["moved"]})
            self.first_nonfinite = self.first_nonfinite if self.consecutive_skips else self._not_finite(finite)
            self.consecutive_skips += 1
        return rate

    def epoch_row(self, reduction: str, driver: Driver, window: Window) -> dict[str, Any]:
        """The training's part of this epoch's row of the history."""
        tally = self.tally
        if not tally.count("trials") and not tally.count("skipped"):
            self.position = 0
            self.tally = Tally()
            raise InputError(f"The window {window} was empty in every trial of epoch {self.epochs.rows + 1}.")
        row: dict[str, Any] = {f"train_{name}": value for name, value in tally.scores(reduction).items()}
        row |= {"epoch_end": self.updates.rows, "lr": float(tally.sums["lr"])}
        row |= {"skipped_updates": tally.count("skipped"), "empty_windows": tally.count("empty")}
        if firing := tally.firing(driver.spiking).values():
            row["rate_hz"] = np.array([shares.mean() * 1000 / driver.dt for shares in firing])
            row["silent_share"] = np.array([(shares == 0).mean() for shares in firing])
        return row

    def end_epoch(self, row: dict[str, Any]) -> None:
        self.epochs.append(row)
        self.last_epoch = self.tally
        self.tally = Tally()
        self.position = 0

    def history(self, first_update: int = 0, first_epoch: int = 0) -> History:
        epochs = self.epochs.arrays(first_epoch)
        epochs["epoch_end"] -= first_update
        for name in {"epoch_end", "skipped_updates", "empty_windows"} & epochs.keys():
            epochs[name] = epochs[name].astype(np.int64)
        return History({**self.updates.arrays(first_update), **epochs})

    def scores(self) -> dict[str, Any]:
        """For metrics.json: the last epoch's training scores, and the best epoch's validation scores."""
        if not self.epochs.rows:
            raise InputError("There are no scores yet. Call fit first.")
        epochs = self.epochs.arrays()
        scores: dict[str, Any] = {"epochs": self.epochs.rows, "skipped_updates": int(epochs["skipped_updates"].sum())}
        scores |= {name: float(values[-1]) for name, values in epochs.items() if name.startswith("train_")}
        if self.best:
            scores["best_epoch"] = self.best_epoch
            scores |= {name: float(x[self.best_epoch - 1]) for name, x in epochs.items() if name.startswith("val_")}
        return scores

    def stored(self) -> Checkpoint:
        """This state's part of a checkpoint."""
        notes = {name: getattr(self, name) for name in _NOTED}
        notes |= {"updates": self.updates.rows, "epochs": self.epochs.rows, "shapes": vars(self.shapes)}
        groups = {"updates": self.updates.arrays(), "epochs": self.epochs.arrays()}
        return Checkpoint(notes, groups | {"tally": self.tally.sums, "best": self.best})

    def adopt(self, stored: Checkpoint) -> None:
        for name in _NOTED:
            setattr(self, name, stored.notes[name])
        self.updates = Table(stored.groups["updates"])
        self.epochs = Table(stored.groups["epochs"])
        self.tally = Tally(stored.groups["tally"])
        self.shapes = Shapes(**stored.notes["shapes"])
        self.best = stored.groups["best"]

    def _not_finite(self, finite: np.ndarray) -> str:
        bad = [f"the gradient or value of {path}" for path, ok in zip(self.trained, finite, strict=True) if not ok]
        causes = bad[:1] if np.isfinite(self.loss) else ["the loss", *bad[:1]]
        return ", and ".join(causes) or "the optimiser's state or a running statistic"
