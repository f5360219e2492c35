"""One ``fit``'s dealings with its run folder. Among joined processes, only the first touches it."""

import gc
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from .. import parallel
from ..errors import InputError, warn
from ..runs import RunFolder, checkpoint
from ..runs.checkpoint import Checkpoint
from . import progress, settings

if TYPE_CHECKING:
    from .trainer import Trainer

_REFUSAL = b"refused: "


class Keeper:
    def __init__(self, trainer: "Trainer", run: Any) -> None:
        self._trainer = trainer
        self.folder = None if run is None else RunFolder(run)
        self._writes = self.folder is not None and parallel.is_first()
        self._best_on_disk: Any = None
        self._saved_at: tuple[int, int] | None = None
        self._resumed_at: tuple[int, int] | None = None
        self._config: dict[str, Any] | None = None  # Until it is written.
        self._replaces = False

    @contextmanager
    def opened(self, config: dict[str, Any], *, resume: bool, overwrite: bool) -> Iterator[None]:
        """Lock the folder, and either resume from it or make sure that no other run in it would be lost."""
        with ExitStack() as stack:
            state, refusal = None, None
            try:
                if self._writes:
                    stack.enter_context(self._own.locked())
                    state = self._prepare(config, resume, overwrite)
            except InputError as error:
                refusal = error
            state = self._shared(state, refusal)
            if state is not None:
                progress.adopt(self._trainer, state)
                self._resumed_at = state.notes["updates"], state.notes["epochs"]
            self._config = config
            yield

    def save(self) -> None:
        """Write the checkpoints, then the history. A failure is reported and training goes on."""
        now = self._trainer._progress
        moment = now.updates.rows, now.epochs.rows
        if not self._writes or moment == self._saved_at or not now.updates.rows:
            return
        try:
            # Not before now: a fit that fails at its first step leaves the folder as it was.
            if self._replaces:
                self._own.clear()
                self._replaces = False
            if self._config is not None:
                checker = self._trainer._checker  # A callable shows its labels only once it has been called.
                labels = {"classes": checker.class_names, "labels_by_step": checker.labels_by_step}
                self._own.write_json("config.json", self._config | labels)
                self._config = None
            if moment != self._resumed_at:  # Scores of earlier weights would pass for these.
                (self._own.path / "metrics.json").unlink(missing_ok=True)
            self._own.save(progress.capture(self._trainer))
            if now.best and now.best is not self._best_on_disk:
                checkpoint.save(self._own.best, Checkpoint({"epochs": now.best_epoch}, {"net": now.best}))
                self._best_on_disk = now.best
            self._own.write_history(now.history())
            self._saved_at = moment
        except OSError as error:
            warn(
                f"Could not save to {self._own.path} ({error.strerror or error}). Training goes on; a resume would "
                "fall back on the checkpoint before."
            )

    def is_current(self) -> bool:
        now = self._trainer._progress
        return not self._writes or self._saved_at == (now.updates.rows, now.epochs.rows)

    def finish(self) -> None:
        self.save()
        now = self._trainer._progress
        if not self._writes or not self.is_current() or not now.epochs.rows:
            return
        from .. import plots

        try:
            if not (self._own.path / "metrics.json").exists():
                self._own.write_json("metrics.json", now.scores())
            plots.loss(self._own.path, path=self._own.path / "loss.png")
            gc.collect()  # A figure is a cycle of some 5 MB, and a loop of fits would pile them up.
        except (OSError, InputError) as error:
            warn(f"The checkpoint is saved, but not metrics.json or loss.png: {error}")

    @property
    def _own(self) -> RunFolder:
        assert self.folder is not None
        return self.folder

    def _prepare(self, config: dict[str, Any], resume: bool, overwrite: bool) -> Checkpoint | None:
        folder = self._own
        self._replaces = overwrite
        if overwrite or not folder.files():
            return None
        if resume:
            state = folder.latest(repair=True)
            if state is None and folder.files() != [folder.path / "config.json"]:
                raise InputError(f"{folder.path} has results but no checkpoint to resume from. Choose another folder.")
            if state is not None:
                settings.check_same(folder.config(), config, folder.path)
            return state
        own = self._trainer._progress
        state = folder.latest(repair=True) if own.updates.rows else None
        if state is None or state.notes["identity"] != own.identity or state.notes["updates"] > own.updates.rows:
            raise InputError(
                f"{folder.path} already holds a run. Continue it with resume=True (--resume), replace it with "
                "overwrite=True (--overwrite), or choose another folder."
            )
        return None

    def _shared(self, state: Checkpoint | None, refusal: InputError | None) -> Checkpoint | None:
        """The first process's checkpoint or refusal, in every process."""
        placement = self._trainer._placement
        if placement.processes > 1:
            message = io.BytesIO()
            if refusal is not None:
                message.write(_REFUSAL + str(refusal).encode())
            elif state is not None:
                checkpoint.write(message, state)
            received = placement.from_first(message.getvalue())
            if received.startswith(_REFUSAL):
                raise InputError(received.removeprefix(_REFUSAL).decode())
            return checkpoint.read(io.BytesIO(received)) if received else None
        if refusal is not None:
            raise refusal
        return state
