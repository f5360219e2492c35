"""JAX's complaints about a user's hook, turned into the user's line and what to write instead."""

import inspect
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from types import FrameType
from typing import Any, TextIO

import jax

from .. import fingerprints
from ..errors import InputError, StepError
from .reads import Reads, has_tracer

_WHY = "The step is compiled once, with placeholders where the numbers will be."
_WATCH = 'Use st.watch("name", value) to see its numbers on every step, or Trainer(..., debug=True) to run uncompiled.'
_MASK = (
    "An array cannot be cut at a step that differs from batch to batch. Use a mask instead: "
    "st.losses.squared_error(outputs, batch.targets, st.after().mask(batch)), or jnp.where(mask, values, 0)."
)
KEPT = f"A value from inside the step cannot be kept for later. {_WHY} {_WATCH} Return it from metrics() to log it."


def users_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The first of ``frames`` (the current stack, innermost first, by default) that belongs to no library."""
    for frame, line in traceback.walk_stack(sys._getframe()) if frames is None else frames:
        if not fingerprints.is_library(frame.f_globals.get("__name__", "")):
            place = traceback.StackSummary.extract(iter([(frame, line)]))[0]
            return f"{place.filename}, line {line}, in {place.name}:\n    {place.line}\n"
    return ""


def _advice(error: Exception) -> str | None:
    text = str(error)
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return (
            f"if, and, or, not, min and max need a number now. {_WHY} Write jnp.where(condition, a, b), the operators "
            "&, | and ~, or jnp.minimum and jnp.maximum. To stop at a low loss, use fit(tolerance=...)."
        )
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError | jax.errors.TracerIntegerConversionError):
        return _MASK
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return f"NumPy, and Python lists, need numbers now. {_WHY} Use jax.numpy (jnp) and its arrays. {_WATCH}"
    if isinstance(error, jax.errors.ConcretizationTypeError):
        return f".item(), float(), int() and array sizes need a number now. {_WHY} Leave it as an array. {_WATCH}"
    if isinstance(error, jax.errors.UnexpectedTracerError):
        return KEPT
    if isinstance(error, IndexError) and re.search("slice", text, re.IGNORECASE) and re.search("static|[Tt]race", text):
        return _MASK
    if isinstance(error, TypeError) and "Tracer.__format__" in text:
        return f"There is no number to format yet. {_WHY} {_WATCH}"
    if isinstance(error, TypeError) and "concrete values" in text:
        return _MASK
    if isinstance(error, TypeError) and "immutable" in text:
        return "JAX arrays cannot be changed in place. Write x = jnp.where(mask, new, x), or x = x.at[index].set(new)."
    return None


class _PrintGuard:
    """Standard output, with an explanation for text that shows a placeholder."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not re.search(r"Tracer[(<]|Traced<", text):
            return self._stream.write(text)
        self._stream.write(f"{users_line()}print has no numbers to show here. {_WHY} {_WATCH}")
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def explaining() -> Iterator[None]:
    """Wrap the tracing of the user's code."""
    try:
        with redirect_stdout(_PrintGuard(sys.stdout)):  # type: ignore[type-var]
            yield
    except Exception as error:
        cause: Any = error.__cause__ if isinstance(error, StepError) else error
        advice = _advice(cause)
        if advice is None:
            raise
        frames = reversed(list(traceback.walk_tb(cause.__traceback__)))
        raise InputError(users_line(frames) + advice) from None


def refuse_kept_placeholders(reads: Reads) -> None:
    """Take back any placeholder that the user's code has left in a list, a dict or an attribute, and say where."""
    places = reads.places()
    left = [
        (holder, key)
        for holder, key, value in places
        if isinstance(holder, dict | list)
        and holder
        and (isinstance(value, jax.core.Tracer) or (type(value) is tuple and has_tracer(value)))
    ]
    for holder, key in {(id(holder), key): (holder, key) for holder, key in reversed(left)}.values():
        holder[key] = None
        if isinstance(holder, list):
            del holder[key]
    if left:
        holder, key = left[0]
        name = next((str(name) for _, name, value in places if value is holder), str(key))
        raise InputError(f"{_line_naming(reads, name)}{name}: {KEPT}")


def _line_naming(reads: Reads, name: str) -> str:
    for code in reads.functions:
        with suppress(OSError):
            lines, first = inspect.getsourcelines(code)
            for offset, line in enumerate(lines):
                if re.search(rf"\b{re.escape(name)}\b(\W*=|\.\w+\(|\(|\[)", line):
                    return f"{code.co_filename}, line {first + offset}, in {code.co_name}:\n    {line.strip()}\n"
    return ""
