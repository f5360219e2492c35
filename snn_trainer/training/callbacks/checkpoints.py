"""One ``fit``'s dealings with its run folder. Among joined processes, only the first touches it."""

import gc
import io
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from ... import parallel
from ...errors import InputError, warn
from ...runs import RunFolder, checkpoint
from ...runs.checkpoint import Checkpoint
from ..config import Saved
from ..state import TrainingState
from .base import Callback

_REFUSAL = b"refused: "
_figures = itertools.count()  # Drawn by this process.


@dataclass
class Checkpoints(Callback):
    _folder: RunFolder
    _config: dict[str, Any]
    _saved: Saved
    _placement: parallel.Placement
    _resume: bool
    _replaces: bool
    _every: int

    def __post_init__(self) -> None:
        self._writes = parallel.is_first()
        self._config_on_disk: dict[str, Any] | None = None
        self._best_on_disk: Any = None
        self._resumed_at: tuple[int, int] | None = None

    @contextmanager
    def around(self, state: TrainingState) -> Iterator[None]:
        """Lock the folder, and either resume from it or make sure that no other run in it would be lost."""
        with ExitStack() as stack:
            found: Checkpoint | InputError | None = None
            try:
                if self._writes:
                    stack.enter_context(self._folder.locked())
                    found = self._prepare(state)
            except InputError as refusal:
                found = refusal
            if (stored := self._shared(found)) is not None:
                self._saved.adopt(stored, state)
                self._resumed_at = state.place
            state.saved_at = None
            try:
                yield
            except Exception as error:
                if not isinstance(error, jax.errors.JaxRuntimeError):
                    self._save(state)
                raise

    def after_update(self, state: TrainingState) -> None:
        if state.started % self._every == 0:
            state.drain_reports()
            self._save(state)

    def after_epoch(self, state: TrainingState, row: dict[str, Any]) -> None:
        self._save(state)

    def end(self, state: TrainingState) -> None:
        self._save(state, is_last=True)
        folder = self._folder
        if state.signal or state.saved_at != state.place or not state.epochs.rows:
            return
        from ... import plots  # Slow to import, and of no use without a run folder.

        try:
            if not folder.metrics():
                folder.write_json("metrics.json", state.scores())
            plots.loss(folder.path, path=folder.path / "loss.png")
            if next(_figures):
                gc.collect()  # A figure is a cycle of some 5 MB, and a loop of fits would pile them up.
        except (OSError, InputError) as error:
            raise InputError(f"The checkpoint is saved, but not metrics.json or loss.png: {error}") from error

    def _save(self, state: TrainingState, is_last: bool = False) -> None:
        """Write the checkpoints, then the history. After a failure training goes on, if a later save can make up."""
        folder = self._folder
        if not self._writes or state.place == state.saved_at or not state.updates.rows:
            return
        try:
            # Not before now: a fit that fails at its first step leaves the folder as it was.
            if self._replaces:
                folder.clear()
                self._replaces = False
            if (config := self._config | self._saved.present_config()) != self._config_on_disk:
                folder.write_json("config.json", config)
                self._config_on_disk = config
            if state.place != self._resumed_at:  # Scores of earlier weights would pass for these.
                (folder.path / "metrics.json").unlink(missing_ok=True)
            folder.save(self._saved.capture(state))
            if state.best and state.best is not self._best_on_disk:
                checkpoint.save(folder.best, Checkpoint({"epochs": state.best_epoch}, {"net": state.best}))
                self._best_on_disk = state.best
            folder.write_history(state.history())
            state.saved_at = state.place
        except OSError as error:
            problem = f"Could not save to {folder.path} ({error.strerror or error})."
            if is_last:
                raise InputError(
                    f"{problem} The latest updates are in memory only. Make room, and then resume the run, or call "
                    "this Trainer's fit again as before, but with 0 epochs, to save them."
                ) from error
            warn(f"{problem} Training goes on; a resume would have to repeat all since the checkpoint before.")

    def _prepare(self, state: TrainingState) -> Checkpoint | None:
        folder = self._folder
        if self._replaces or not folder.files():
            return None
        if self._resume:
            stored = folder.latest(repair=True)
            if stored is None and folder.files() != [folder.path / "config.json"]:
                raise InputError(f"{folder.path} has results but no checkpoint to resume from. Choose another folder.")
            if stored is not None:
                self._saved.check_resumable(stored, folder, self._config)
                self._config["notes"] = folder.config()["notes"] | self._config["notes"]
            return stored
        if state.updates.rows and folder.files() == [folder.path / "config.json"]:
            return None  # This Trainer's first save has failed.
        stored = folder.latest(repair=True) if state.updates.rows else None
        if stored is None or stored.notes["identity"] != state.identity or stored.notes["updates"] > state.updates.rows:
            raise InputError(
                f"{folder.path} already holds a run. Continue it with resume=True (--resume), replace it with "
                "overwrite=True (--overwrite), or choose another folder."
            )
        return None

    def _shared(self, found: Checkpoint | InputError | None) -> Checkpoint | None:
        """The first process's checkpoint or refusal, in every process."""
        if self._placement.processes == 1:
            if isinstance(found, InputError):
                raise found
            return found
        message = io.BytesIO()
        if isinstance(found, InputError):
            message.write(_REFUSAL + str(found).encode())
        elif found is not None:
            checkpoint.write(message, found)
        received = self._placement.from_first(message.getvalue())
        if received.startswith(_REFUSAL):
            raise InputError(received.removeprefix(_REFUSAL).decode())
        return checkpoint.read(io.BytesIO(received)) if received else None
