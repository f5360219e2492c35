"""Choices that are made by timing on the machine at hand, once."""

import hashlib
import timeit
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
from jax._src.distributed import global_state

from .. import process
from ..files import atomic
from . import build

_WAIT_MS = 60_000
_measured: dict[str, float] = {}


def measured(identity: str, measure: Callable[[], float]) -> float:
    """What ``measure`` gives on this kind of machine. The caller may be inside a trace.

    The answer is kept in the kernel cache, which also keeps a resumed run on the arithmetic with which it began.
    """
    machine = f"{process.device().device_kind} {build.processor()} {jax.__version__}"
    record = build.cache_folder() / f"snn_trainer_{_digest(identity + machine)}.timing"
    if record.name not in _measured:
        try:
            value = float(record.read_text())
        except (OSError, ValueError):
            with jax.core.eval_context(), jax.disable_jit(False):
                value = measure()
            with suppress(OSError), atomic(record) as scratch:
                scratch.write_text(repr(value))
        _measured[record.name] = float(agreed(identity, repr(value)))
    return _measured[record.name]


def agreed(question: str, answer: str) -> str:
    """Among joined processes, the answer that was given first. Programs that differ would hang.

    No process waits for another, so it does no harm if only some ask.
    """
    if global_state.client is None:
        return answer
    key = f"snn_trainer/{_digest(question)}"
    with suppress(jax.errors.JaxRuntimeError):  # It has been answered.
        global_state.client.key_value_set(key, answer)
    return global_state.client.blocking_key_value_get(key, _WAIT_MS)


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The shortest of some compiled calls."""
    compiled, arrays = jax.jit(function), jax.device_put(arguments)
    return min(timeit.repeat(lambda: jax.block_until_ready(compiled(*arrays)), number=1, repeat=5))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
