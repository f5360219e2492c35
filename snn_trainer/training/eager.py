"""Making the uncompiled step of ``debug=True`` show plain numbers.

Even without jit, values under ``grad`` are tracers. They carry their numbers, but hide them from ``float``, NumPy and
``print``. For the length of one debug step, their class is taught to give them up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import brainstate
import jax
import numpy as np

_METHODS = ("__repr__", "__str__", "__format__", "__float__", "__int__", "__array__", "item", "tolist")


def grad(objective: Callable[..., tuple[jax.Array, Any]], grad_vars: dict[str, Any], has_aux: bool) -> Callable:
    """Like ``bm.grad``, which itself would first trace without numbers."""

    def gradient(*args: Any) -> tuple[dict[str, Any], Any]:
        touched = brainstate.StateTraceStack()

        def of_values(values: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
            with touched:
                for name, variable in grad_vars.items():
                    variable.value = values[name]
                loss, extra = objective(*args)
            return loss, (extra, [state.value for state in touched.states])

        entry = {name: variable.value for name, variable in grad_vars.items()}
        try:
            grads, (extra, values) = jax.grad(of_values, has_aux=has_aux)(entry)
        finally:
            touched.recovery_original_values()
        for state, value in zip(touched.states, values, strict=True):
            state.restore_value(value)
        return grads, extra

    return gradient


@contextmanager
def showing_numbers() -> Iterator[None]:
    kinds: list[type] = []

    def probe(x: jax.Array) -> jax.Array:
        kinds.append(type(x))
        return x

    jax.grad(probe)(1.0)
    kind = kinds[0]
    own = {name: vars(kind)[name] for name in _METHODS if name in vars(kind)}
    for name in _METHODS:
        setattr(kind, name, _revealing(name, getattr(kind, name)))
    try:
        yield
    finally:
        for name in _METHODS:
            delattr(kind, name)
        for name, method in own.items():
            setattr(kind, name, method)


def _revealing(name: str, usual: Callable[..., Any]) -> Callable[..., Any]:
    def method(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        value = tracer.to_concrete_value()
        return usual(tracer, *args, **kwargs) if value is None else getattr(np.asarray(value), name)(*args, **kwargs)

    return method
