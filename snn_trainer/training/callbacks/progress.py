"""Progress on stderr: a live bar in a terminal or notebook, and plain lines in a log file."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from ... import parallel
from ..state import TrainingState
from .base import Callback

_SECONDS_BETWEEN_LINES = 5
_LAYOUT = "{desc} {bar} {elapsed}, {remaining} left{postfix}"


class ProgressBar(Callback):
    def __init__(self, epochs: int, per_epoch: int | None, shown: bool) -> None:
        self._epochs = epochs
        self._per_epoch = per_epoch
        self._shown = shown and parallel.is_first()
        self._bar: Any = None
        self._scores = ""
        self._unprinted = ""
        self._last_line = -float("inf")

    @contextmanager
    def around(self, state: TrainingState) -> Iterator[None]:
        try:
            yield
        finally:
            self.end(state)

    def begin(self, state: TrainingState) -> None:
        self._first = state.epochs.rows
        self._start = time.monotonic()
        if self._shown and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._bar = tqdm(total=self._epochs, initial=self._first, bar_format=_LAYOUT, dynamic_ncols=True)

    def after_update(self, state: TrainingState) -> None:
        if self._bar is not None and state.position:
            within = min(state.position / self._per_epoch, 1) if self._per_epoch else 0
            done = min(state.epochs.rows + within, self._epochs - 1e-9)
            self._draw(state.epochs.rows + 1, self._scores or f"loss {state.loss:.4g}", done)

    def after_epoch(self, state: TrainingState, row: dict[str, Any]) -> None:
        if not self._shown:
            return
        done = row["epoch"]
        self._per_epoch = self._per_epoch or row["epoch_end"] // done
        scores = {name.removeprefix("train_"): x for name, x in row.items() if name.startswith(("train_", "val_"))}
        self._scores = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
        if self._bar is not None:
            self._draw(done, self._scores, done)
            return
        now = time.monotonic()
        left = (now - self._start) / (done - self._first) * (self._epochs - done)
        self._unprinted = f"epoch {done}/{self._epochs}: {self._scores}, {tqdm.format_interval(left)} left"
        if now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._print()

    def end(self, state: TrainingState) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._unprinted:
            self._print()

    def _draw(self, epoch: int, scores: str, done: float) -> None:
        self._bar.set_description_str(f"epoch {epoch}/{self._epochs}", refresh=False)
        self._bar.set_postfix_str(scores, refresh=False)
        self._bar.update(max(0, done - self._bar.n))

    def _print(self) -> None:
        print(self._unprinted, file=sys.stderr, flush=True)
        self._unprinted = ""
        self._last_line = time.monotonic()
