"""Seeing real numbers from inside the compiled step."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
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


class Watched:
    """What the steps of one Trainer have shown."""

    def __init__(self) -> None:
        self.in_use = False
        self._seen: list[tuple[str, np.ndarray]] = []

    def receive(self, name: str, value: Any) -> None:
        self._seen.append((name, np.asarray(value)))

    def show(self, where: str) -> dict[str, float]:
        """Wait for the step and print its values. Returns the scalars, averaged where one came several times."""
        if not self.in_use:
            return {}
        jax.effects_barrier()
        seen, self._seen = self._seen, []
        scalars: dict[str, list[float]] = {}
        for name, value in seen:
            _print(f"[{where}] {name}", value)
            if value.size == 1 and not np.iscomplexobj(value):
                scalars.setdefault(name, []).append(float(value.item()))
        return {name: float(np.mean(values)) for name, values in scalars.items()}


_current: ContextVar[Watched | None] = ContextVar("watched", default=None)


@contextmanager
def collecting(watched: Watched) -> Iterator[None]:
    token = _current.set(watched)
    try:
        yield
    finally:
        _current.reset(token)


def watch(name: str, value: T) -> T:
    """Print ``value`` on every step, from any hook or from a network's ``update``, and return it.

    A scalar also goes into the history under ``name``, once an update. The host waits for each step that watches.
    """
    if not isinstance(name, str) or not name or re.fullmatch(_RESERVED, name):
        raise InputError(f"st.watch(name, value) needs a name that the history does not use already, not {name!r}.")
    array, watched = jnp.asarray(getattr(value, "value", value)), _current.get()
    if watched is not None:
        watched.in_use = True
    jax.debug.callback(partial(_print if watched is None else watched.receive, name), jax.lax.stop_gradient(array))
    return value


def _print(label: str, value: Any) -> None:
    tqdm.write(f"{label} = {np.array2string(np.asarray(value), precision=6, threshold=50)}")
