"""Waiting for XLA's compiler so that Ctrl-C and SIGTERM are heard. Python sees no signal while XLA has its thread."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Thread

from jax.stages import Lowered

from ..errors import CompileInterrupted

_abandoned: dict[Thread, int] = {}  # Each with the signal that ended the wait.


def compile_unless_stopped(program: Lowered, received: Callable[[], int]) -> None:
    """JAX keeps the result for the first call. ``received`` gives the signal that has been held back, or 0."""

    def compile_quietly() -> None:
        with suppress(Exception):  # The call will raise it, with the caller's traceback.
            program.compile()

    thread = Thread(target=compile_quietly, daemon=True)
    thread.start()
    try:
        while thread.is_alive():
            if received():
                raise CompileInterrupted
            thread.join(0.05)
    except KeyboardInterrupt:
        _abandoned[thread] = received() or signal.SIGINT
        raise


@atexit.register
def _leave_at_once() -> None:
    """XLA cannot be told to stop, and aborts the process if Python shuts down under it."""
    for thread, number in _abandoned.items():
        if thread.ident in sys._current_frames():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(128 + number)
