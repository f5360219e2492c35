"""What the package raises and warns, and the checks that many arguments share."""

import logging
import math
import re
import traceback
import warnings
from collections.abc import Collection
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """Data, a setting or a subclass's hook was refused. The message names the cause.

    Example:
        >>> import snn_trainer as st
        >>> st.last(0)
        Traceback (most recent call last):
        snn_trainer.errors.InputError: last(steps) must be a whole number of at least 1, not 0.
    """


class DivergedError(RuntimeError):
    """Updates stayed non-finite, so the run cannot go on. The weights are the last finite ones.

    Example:
        >>> import snn_trainer as st
        >>> def final_loss(trainer):  # For a sweep, in which some learning rates are too high.
        ...     try:
        ...         return trainer.fit(10).train_loss[-1]
        ...     except st.DivergedError:
        ...         return float("inf")
    """


class CompileInterrupted(KeyboardInterrupt):
    """A signal came while a step was being compiled. Nothing of that step has been run."""


class TrainingWarning(UserWarning):
    """The work goes on, but perhaps not as was meant.

    Example:
        >>> import warnings
        >>> import snn_trainer as st
        >>> with warnings.catch_warnings(action="error", category=st.TrainingWarning):
        ...     pass  # In here, a silent layer stops the training.
    """


class StepError(InputError):
    """A network's own code failed as its step was traced. That failure is the ``__cause__``."""

    def __str__(self) -> str:
        problem, advice = self.args
        cause = self.__cause__
        frames = traceback.extract_tb(cause.__traceback__) if cause else []
        own = [x for x in frames if not re.search(r"-packages|snn_trainer|/lib/python", x.filename)]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        return f"{problem}{place}: {type(cause).__name__}: {str(cause).strip()[:500]} {advice}".strip()


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


def warn(message: str) -> None:
    warnings.warn(message, TrainingWarning, stacklevel=3)


def inform(message: str) -> None:
    """Log something that was done as asked. The command prints it as a note."""
    logging.getLogger("snn_trainer").info(message)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'This needs {module}, which could not be imported. In your clone of snn_trainer: pip install ".[{extra}]"'
        ) from error


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or (least is not None and int(value) < least):
        bound = "" if least is None else f" of at least {least}"
        raise InputError(f"{name} must be a whole number{bound}, not {value!r}.")
    return int(value)


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        raise InputError(f"{name} must be a finite number {'of at least' if or_zero else 'above'} 0, not {value!r}.")
    return number


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
