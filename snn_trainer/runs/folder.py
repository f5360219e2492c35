"""The run folder."""

import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import InputError, inform, warn
from ..files import atomic
from . import checkpoint, schema
from .checkpoint import Checkpoint, DamagedError
from .history import History


class RunFolder:
    """The files of one run: its settings, checkpoints, history and scores.

    Example:
        >>> from snn_trainer.runs import RunFolder
        >>> folder = RunFolder("runs/a")
        >>> folder.write_json("metrics.json", {"val_loss": 0.25})
        >>> folder.metrics(), folder.latest()
        ({'val_loss': 0.25}, None)
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.last = self.path / "last.npz"
        self.previous = self.path / "previous.npz"
        self.best = self.path / "best.npz"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other processes out of it. The system frees the lock of one that dies."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, so it cannot be a run folder.")
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if _has_locks(self.path):
                    stack.enter_context(FileLock(self.path / ".lock", timeout=0))
                else:
                    inform(f"{self.path} is on a file system without locks. Let no other process write to it.")
                for leftover in self.path.glob(".partial-*"):
                    leftover.unlink()
            except Timeout:
                raise InputError(
                    f"Another process is writing to {self.path}. Wait for it, or choose another folder."
                ) from None
            except OSError as error:
                raise InputError(
                    f"Cannot write to {self.path} ({error.strerror or error}). Choose another run folder."
                ) from error
            yield

    def files(self) -> list[Path]:
        """Those of a run's files that exist."""
        results = [self.path / name for name in ("history.npz", "metrics.json", "loss.png", "config.json")]
        return [file for file in (self.previous, self.last, self.best, *results) if file.exists()]

    def clear(self) -> None:
        """Delete those files, and no others."""
        for file in self.files():
            file.unlink()

    def config(self) -> dict[str, Any]:
        """The run's settings, in the present format."""
        file = self.path / "config.json"
        if not file.exists():
            raise InputError(f"{self.path} is not a run folder: it has no config.json.")
        try:
            return schema.current_config(file, json.loads(file.read_text(encoding="utf-8")))
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise DamagedError(f"{file} is damaged or is not a run's configuration ({error}).") from error

    def metrics(self) -> dict[str, Any]:
        """The scores in ``metrics.json``; none if it is missing or damaged."""
        file = self.path / "metrics.json"
        try:
            return dict(json.loads(file.read_text(encoding="utf-8")))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            inform(f"{file} is empty or damaged, so the scores in it are lost. Resuming the run writes it again.")
            return {}

    def write_json(self, name: str, values: Mapping[str, Any]) -> None:
        """Write or replace a file in the folder. JSON has no NaN, so that becomes null."""
        finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}
        with atomic(self.path / name) as scratch:
            scratch.write_text(json.dumps(finite, indent=2) + "\n", encoding="utf-8")

    def write_history(self, history: History) -> None:
        """Write or replace ``history.npz``."""
        with atomic(self.path / "history.npz") as scratch:
            checkpoint.write_arrays(scratch, history)

    def save(self, state: Checkpoint) -> None:
        """At every instant, at least one of last.npz and previous.npz is whole."""
        with atomic(self.last) as scratch:
            checkpoint.write(scratch, state)
            if self.last.exists():
                self.last.replace(self.previous)

    def latest(self, *, repair: bool = False) -> Checkpoint | None:
        """The newest checkpoint. With ``repair``, for a training that goes on, a damaged one is set aside."""
        trouble = f"{self.last} is missing."
        if self.last.exists():
            try:
                return checkpoint.read(self.last)
            except DamagedError as error:
                if not self.previous.exists():
                    raise DamagedError(f"{error} There is no earlier one to fall back on.") from error
                if not repair:
                    raise DamagedError(
                        f"{error} Resume the run to make it again, or delete it to use the earlier weights in "
                        f"{self.previous.name}."
                    ) from error
                trouble = str(error)
        elif not self.previous.exists():
            return None
        state = checkpoint.read(self.previous)
        tell = warn if repair else inform  # Training has to repeat the updates since then.
        tell(f"{trouble} Falling back on the one before, {self.previous.name}, from update {state.notes['updates']}.")
        if repair and self.last.exists():
            self.last.replace(self.path / "damaged.npz")
        return state

    def weights(self, *, best: bool) -> dict[str, Any]:
        """The network's variables: the last ones or, if asked for and there was validation, the best."""
        if best and self.best.exists():
            try:
                return checkpoint.read(self.best).groups["net"]
            except DamagedError as error:
                inform(f"{error} The last checkpoint holds a copy, which is used.")
        state = self.latest()
        if state is None:
            raise InputError(f"{self.path} holds no checkpoint.")
        return (best and state.groups["best"]) or state.groups["net"]


def _has_locks(folder: Path) -> bool:
    # Without them filelock would fall back on a marker file, which a killed process leaves in its successor's way.
    if os.name != "posix":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
