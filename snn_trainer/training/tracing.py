"""JAX's complaints about a user's hook, turned into the user's line and what to write instead."""

import inspect
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from types import FrameType
from typing import Any

import jax

from .. import fingerprints
from ..errors import InputError, warn

_WHY = "The step is compiled once, with placeholders where the numbers will be."
_WATCH = 'Use st.watch("name", value) to see its numbers on every step, or Trainer(..., debug=True) to run uncompiled.'
_MASK = (
    "An array cannot be cut at a step that differs from batch to batch. Use a mask instead: "
    "st.losses.squared_error(outputs, batch.targets, st.after().mask(batch)), or jnp.where(mask, values, 0)."
)
KEPT = f"A value from inside the step cannot be kept for later. {_WHY} {_WATCH} Return it from metrics() to log it."


def has_tracer(value: Any) -> bool:
    leaves = jax.tree.leaves(list(value.values()) if isinstance(value, dict) else value)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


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
    """Standard output, less the text that shows a placeholder."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not re.search(r"Tracer[(<]|Traced<", text):
            return self._stream.write(text)
        warn(f"{users_line()}print has no numbers to show here. {_WHY} {_WATCH}")
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def explaining(code: list[Any]) -> Iterator[None]:
    """Wrap the tracing of the user's ``code``, and take back any placeholder that it leaves behind."""
    earlier = {id(holder[key]): holder[key] for holder, key in _placeholders(code)}
    try:
        with redirect_stdout(_PrintGuard(sys.stdout)):  # type: ignore[type-var]
            yield
    except Exception as error:
        _take_back(code, earlier)
        advice = _advice(error)
        if advice is None:
            raise
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        raise InputError(users_line(frames) + advice) from None
    if names := _take_back(code, earlier):
        raise InputError(f"{_line_naming(code, names[0])}{names[0]}: {KEPT}")


def _placeholders(code: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Each list or dict in the code's reach that holds a placeholder, with its index or key."""
    for holder in fingerprints.reachable(code):
        if isinstance(holder, dict | list) and len(holder) <= fingerprints.MOST_ITEMS:
            for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if any(isinstance(part, jax.core.Tracer) for part in (item if type(item) is tuple else [item])):
                    yield holder, key


def _take_back(code: list[Any], earlier: dict[int, Any]) -> list[str]:
    """Remove the placeholders that were not there earlier, and return the names that they were kept under."""
    left = [(holder, key) for holder, key in _placeholders(code) if id(holder[key]) not in earlier]
    spaces = [space for space in fingerprints.reachable(code) if isinstance(space, dict)] if left else []
    names = []
    for holder, key in reversed(left):
        if isinstance(holder, dict):
            holder[key] = None
            names.append(str(key))
        else:
            del holder[key]
            names.append(next((str(name) for space in spaces for name in space if space[name] is holder), "append"))
    return names


def _line_naming(code: list[Any], name: str) -> str:
    for function in fingerprints.reachable(code):
        if not inspect.isfunction(function) or function.__name__ == "__init__":
            continue
        try:
            lines, first = inspect.getsourcelines(function)
        except OSError:
            continue
        for offset, line in enumerate(lines):
            if fingerprints.is_users(function) and re.search(rf"\b{re.escape(name)}\b(\W*=|\.\w+\(|\()", line):
                place = f"{inspect.getsourcefile(function)}, line {first + offset}, in {function.__name__}"
                return f"{place}:\n    {line.strip()}\n"
    return ""
