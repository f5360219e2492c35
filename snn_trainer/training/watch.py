"""Seeing real numbers from inside the compiled step."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from ..errors import InputError

T = TypeVar("T")
_RESERVED = (
    r"batch_loss|grad_norm|lr|epoch_end|rate_hz|silent_share|skipped_updates|empty_windows|format|(train|val)_.*"
)
# The device calls back on a thread of its own, with no word of whose step it runs. So one such step runs at a time.
_turn = RLock()
_inboxes: list[list[tuple[str, np.ndarray]]] = []


def watch(name: str, value: T) -> T:
    """Print ``value`` on every step, from any hook or from a network's ``update``, and return it.

    A scalar also goes into the history under ``name``, once an update. The host waits for each step that watches.

    Example:
        >>> import snn_trainer as st
        >>> st.watch("largest", 0.25)
        largest = 0.25
        0.25
    """
    if not isinstance(name, str) or not name or re.fullmatch(_RESERVED, name):
        raise InputError(f"st.watch(name, value) needs a name that the history does not use already, not {name!r}.")
    jax.debug.callback(partial(_receive, name), jax.lax.stop_gradient(jnp.asarray(getattr(value, "value", value))))
    return value


@contextmanager
def showing(label: str, scalars: dict[str, float]) -> Iterator[None]:
    """Wait for the step that is started within, and print its values. Fills in the mean of each scalar."""
    with _turn:
        _inboxes.append([])
        try:
            yield
            jax.effects_barrier()
        finally:
            seen = _inboxes.pop()
    numbers: dict[str, list[float]] = {}
    for name, value in seen:
        _print(f"[{label}] {name}", value)
        if value.size == 1 and not np.iscomplexobj(value):
            numbers.setdefault(name, []).append(float(value.item()))
    scalars.update({name: float(np.mean(values)) for name, values in numbers.items()})


def _receive(name: str, value: Any) -> None:
    if _inboxes:
        _inboxes[-1].append((name, np.asarray(value)))
    else:
        _print(name, value)


def _print(label: str, value: Any) -> None:
    tqdm.write(f"{label} = {np.array2string(np.asarray(value), precision=6, threshold=50)}")
