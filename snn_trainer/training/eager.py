"""Making the uncompiled step of ``debug=True`` show plain numbers.

Even without jit, values under ``grad`` are tracers. They carry their numbers, but hide them from ``float``, NumPy and
``print``. So the step runs under a trace of our own, which hands every operation on to ``grad``'s, and whose tracers
give their numbers up.
"""

from collections.abc import Callable
from typing import Any

import brainstate
import jax
import numpy as np
from jax.extend.core import set_current_trace, take_current_trace


def grad(objective: Callable[..., tuple[jax.Array, Any]], grad_vars: dict[str, Any], has_aux: bool) -> Callable:
    """Like ``bm.grad``, which itself would first trace without numbers."""

    def gradient(*args: Any) -> tuple[dict[str, Any], Any]:
        touched = brainstate.StateTraceStack()

        def of_values(values: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
            with take_current_trace() as parent, set_current_trace(showing := _Showing(parent)), touched:
                for name, variable in grad_vars.items():
                    variable.value = showing.wrap(values[name])
                loss, extra = objective(*args)
                written = [state.value for state in touched.states]
            return jax.tree.map(_unwrap, (loss, (extra, written)))

        entry = {name: variable.value for name, variable in grad_vars.items()}
        try:
            grads, (extra, values) = jax.grad(of_values, has_aux=has_aux)(entry)
        finally:
            touched.recovery_original_values()
        for state, value in zip(touched.states, values, strict=True):
            state.restore_value(value)
        return grads, extra

    return gradient


def _of_numbers(name: str) -> Callable[..., Any]:
    def method(tracer: "_Numbers", *args: Any, **options: Any) -> Any:
        return getattr(np.asarray(tracer.to_concrete_value()), name)(*args, **options)

    return method


class _Numbers(jax.core.Tracer):
    __slots__ = ("inner",)

    def __init__(self, trace: "_Showing", inner: jax.core.Tracer) -> None:
        super().__init__(trace, jax.typeof(inner))
        self.inner = inner

    def to_concrete_value(self) -> Any:
        return self.inner.to_concrete_value()

    __repr__ = _of_numbers("__repr__")
    __str__ = _of_numbers("__str__")
    __format__ = _of_numbers("__format__")
    __float__ = _of_numbers("__float__")
    __int__ = _of_numbers("__int__")
    __array__ = _of_numbers("__array__")
    item = _of_numbers("item")
    tolist = _of_numbers("tolist")


def _unwrap(value: Any) -> Any:
    return value.inner if isinstance(value, _Numbers) else value


def _handed_on(name: str) -> Callable[..., Any]:
    def method(trace: "_Showing", *args: Any, **options: Any) -> Any:
        plain = [type(arg)(map(_unwrap, arg)) if type(arg) in (list, tuple) else _unwrap(arg) for arg in args]
        with set_current_trace(trace.parent):
            return jax.tree.map(trace.wrap, getattr(trace.parent, name)(*plain, **options))

    return method


class _Showing(jax.core.Trace):
    def __init__(self, parent: Any) -> None:
        super().__init__()
        self.parent = parent
        self.requires_low = False

    def wrap(self, value: Any) -> Any:
        return _Numbers(self, value) if isinstance(value, jax.core.Tracer) else value

    stage_value = _handed_on("stage_value")
    process_primitive = _handed_on("process_primitive")
    process_call = _handed_on("process_call")
    process_custom_jvp_call = _handed_on("process_custom_jvp_call")
    process_custom_vjp_call = _handed_on("process_custom_vjp_call")
    process_shard_map = _handed_on("process_shard_map")
