"""Refusing values that a loss first sees inside a compiled step, where nothing can be raised."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from .errors import InputError

_PREFIX = "unmet/"
_collecting: ContextVar[tuple[object, dict[str, jax.Array]] | None] = ContextVar("collecting", default=None)


def required(values: jax.Array, is_met: jax.Array, message: str) -> jax.Array:
    """(B,) values, with NaN for each trial that fails a requirement. A Trainer then raises ``message``."""
    if not isinstance(is_met, jax.core.Tracer):
        if not is_met.all():
            raise InputError(message)
        return values
    trace, counts = _collecting.get() or (None, {})
    if trace == get_opaque_trace_state():  # Nothing can be carried out of a user's own vmap or scan.
        counts[_PREFIX + message] = counts.get(_PREFIX + message, 0) + (~is_met).sum()
    return jnp.where(is_met, values, jnp.nan)


@contextmanager
def collected() -> Iterator[dict[str, jax.Array]]:
    """Yields, to be reported with the step's other sums, how many trials fail each requirement."""
    counts: dict[str, jax.Array] = {}
    token = _collecting.set((get_opaque_trace_state(), counts))
    try:
        yield counts
    finally:
        _collecting.reset(token)


def unmet(sums: Mapping[str, object]) -> str | None:
    """The message of a requirement that some trial has failed."""
    return next((name.removeprefix(_PREFIX) for name in sums if name.startswith(_PREFIX) and sums[name]), None)
