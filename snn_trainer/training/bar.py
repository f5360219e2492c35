"""Progress on stderr: a live bar in a terminal or notebook, and plain lines in a log file."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm.auto import tqdm

_SECONDS_BETWEEN_LINES = 5


class Bar:
    def __init__(self, shown: bool, epochs: int, done: int, per_epoch: int | None) -> None:
        self._shown, self._epochs, self._per_epoch = shown, epochs, per_epoch
        self._first = self._done = done
        self._start, self._last_line = time.monotonic(), -float("inf")
        self._scores, self._unprinted = "", ""
        live = shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        layout = "{desc} {bar} {elapsed}, {remaining} left{postfix}"
        self._bar = tqdm(total=epochs, initial=done, bar_format=layout, dynamic_ncols=True) if live else None

    def update(self, position: int, loss: float) -> None:
        self._position = position
        if self._bar is not None:
            self._bar.set_description_str(f"epoch {self._done + 1}/{self._epochs}", refresh=False)
            self._bar.set_postfix_str(self._scores or f"loss {loss:.4g}", refresh=False)
            within = min(position / self._per_epoch, 1) if self._per_epoch else 0
            self._bar.update(max(0, min(self._done + within, self._epochs - 1e-9) - self._bar.n))

    def end_epoch(self, row: Mapping[str, Any]) -> None:
        self._done, self._per_epoch = row["epoch"], self._per_epoch or getattr(self, "_position", None)
        scores = {name.removeprefix("train_"): x for name, x in row.items() if name.startswith(("train_", "val_"))}
        self._scores = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
        now = time.monotonic()
        left = (now - self._start) / (self._done - self._first) * (self._epochs - self._done)
        self._unprinted = f"epoch {self._done}/{self._epochs}: {self._scores}, {tqdm.format_interval(left)} left"
        if self._bar is not None:
            self._bar.set_postfix_str(self._scores, refresh=False)
            self._bar.update(self._done - self._bar.n)
        elif now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._print()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._unprinted:
            self._print()

    def _print(self) -> None:
        if self._shown:
            print(self._unprinted, file=sys.stderr, flush=True)
        self._unprinted, self._last_line = "", time.monotonic()
