"""Holding Ctrl-C and SIGTERM back until the step is done and saved. A compile is not waited for."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import jax

from ... import parallel
from ..compiled import Compiled, explained
from ..state import TrainingState
from .base import Callback


@dataclass
class Interrupts(Callback):
    compiled: Compiled
    processes: int
    epochs: int
    run: Any

    @contextmanager
    def around(self, state: TrainingState) -> Iterator[None]:
        def receive(number: int, _: FrameType | None) -> None:
            if state.received and number == signal.SIGINT:
                raise KeyboardInterrupt
            state.received = number

        state.received = state.signal = 0
        before = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # None: a handler set from C, which we could not put back.
                    before[number] = signal.signal(number, receive)
        if self.processes == 1:  # Joined processes stop together, after an update.
            self.compiled.received = lambda: state.received
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if self.processes > 1:
                _abandon(error)
            state.pending.clear()
            raise explained(error) from None
        finally:
            self.compiled.received = lambda: 0
            for number, handler in before.items():
                signal.signal(number, handler)

    def after_update(self, state: TrainingState) -> None:
        # Joined processes must all stop after the same update, so they go by the vote that the step counts.
        if self.processes == 1:
            state.signal = state.received

    def after_epoch(self, state: TrainingState, row: dict[str, Any]) -> None:
        self.after_update(state)

    def is_done(self, state: TrainingState) -> bool:
        return bool(state.signal)

    def end(self, state: TrainingState) -> None:
        if not state.signal:
            return
        hint = ""
        if self.run is not None and state.saved_at == state.place and parallel.is_first():
            hint = f" Saved: continue with fit({self.epochs}, run={os.fspath(self.run)!r}, resume=True)."
        print(f"Stopped after update {state.updates.rows}.{hint}", file=sys.stderr)
        raise KeyboardInterrupt() if state.signal == signal.SIGINT else SystemExit(128 + state.signal)


def _abandon(error: Exception) -> None:
    print(
        f"Another process of this training has probably died ({str(error).splitlines()[0][:200]}). "
        "Resume the run from its last checkpoint, on any number of devices.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)  # A normal exit would wait for the dead process at JAX's closing barrier.
