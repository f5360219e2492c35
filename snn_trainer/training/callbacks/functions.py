"""The user's own callbacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ... import parallel
from ...errors import InputError
from ...runs import TensorBoard
from ..state import TrainingState
from .base import Callback


class Functions(Callback):
    """Calls each function with ``(trainer, row)`` after an epoch. One that returns True stops the training."""

    def __init__(self, trainer: object, functions: Any) -> None:
        functions = [functions] if callable(functions) else list(functions)
        if not all(map(callable, functions)):
            raise InputError("Each callback must be a function of (trainer, row).")
        self._trainer = trainer
        self._functions = [f for f in functions if not isinstance(f, TensorBoard) or parallel.is_first()]

    @contextmanager
    def around(self, state: TrainingState) -> Iterator[None]:
        try:
            yield
        finally:
            for function in self._functions:
                if isinstance(function, TensorBoard):
                    function.close()

    def after_epoch(self, state: TrainingState, row: dict[str, Any]) -> None:
        answers = [function(self._trainer, dict(row)) for function in self._functions]
        state.stopped = any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
