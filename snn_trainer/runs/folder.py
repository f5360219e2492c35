"""The run folder."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import InputError, warn
from ..files import atomic
from . import checkpoint
from .checkpoint import Checkpoint, DamagedError
from .history import History


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.last, self.previous, self.best = (self.path / f"{name}.npz" for name in ("last", "previous", "best"))
        self._lock = FileLock(self.path / ".lock", timeout=0)  # The system frees it when its process dies.

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, so it cannot be a run folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is writing to {self.path}. Wait for it, or choose another folder."
            ) from None
        try:
            for leftover in self.path.glob(".partial-*"):
                leftover.unlink()
            yield
        finally:
            self._lock.release()

    def files(self) -> list[Path]:
        """Those of a run's files that exist."""
        results = [self.path / name for name in ("history.npz", "metrics.json", "loss.png", "config.json")]
        return [file for file in (self.previous, self.last, self.best, *results) if file.exists()]

    def clear(self) -> None:
        for file in self.files():
            file.unlink()

    def config(self) -> dict[str, Any]:
        file = self.path / "config.json"
        if not file.exists():
            raise InputError(f"{self.path} is not a run folder: it has no config.json.")
        try:
            config = json.loads(file.read_text(encoding="utf-8"))
            checkpoint.check_format(file, config)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise DamagedError(f"{file} is damaged or is not a run's configuration ({error}).") from error
        return config

    def write_json(self, name: str, values: Mapping[str, Any]) -> None:
        finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}
        with atomic(self.path / name) as scratch:
            scratch.write_text(json.dumps(finite, indent=2) + "\n", encoding="utf-8")

    def write_history(self, history: History) -> None:
        with atomic(self.path / "history.npz") as scratch:
            checkpoint.write_arrays(scratch, history)

    def save(self, state: Checkpoint) -> None:
        """At every instant, at least one of last.npz and previous.npz is whole."""
        with atomic(self.last) as scratch:
            checkpoint.write(scratch, state)
            if self.last.exists():
                self.last.replace(self.previous)

    def latest(self, *, repair: bool = False) -> Checkpoint | None:
        """The newest checkpoint that is whole. With ``repair``, a damaged last one is set aside."""
        trouble = f"{self.last} is missing."
        if self.last.exists():
            try:
                return checkpoint.read(self.last)
            except DamagedError as error:
                if not self.previous.exists():
                    raise DamagedError(f"{error} There is no earlier one to fall back on.") from error
                trouble = str(error)
        elif not self.previous.exists():
            return None
        state = checkpoint.read(self.previous)
        warn(f"{trouble} Falling back on the one before, {self.previous.name}, from update {state.notes['updates']}.")
        if repair and self.last.exists():
            self.last.replace(self.path / "damaged.npz")
        return state

    def weights(self, *, best: bool) -> dict[str, Any]:
        """The network's variables: the last ones or, if asked for and there was validation, the best."""
        if best and self.best.exists():
            try:
                return checkpoint.read(self.best).groups["net"]
            except DamagedError as error:
                warn(f"{error} Falling back on the copy in the last checkpoint.")
        state = self.latest()
        if state is None:
            raise InputError(f"{self.path} holds no checkpoint.")
        return (best and state.groups["best"]) or state.groups["net"]
