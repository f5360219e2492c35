"""What JAX and BrainPy need of the thread and the process that they run in."""

import os
from threading import RLock
from typing import Any

import brainstate
import jax
from brainpy.math.defaults import env, setting

from .errors import InputError

TRACING = RLock()
"""Held while a step is traced, which puts placeholders into BrainPy's one random generator and redirects ``print``."""

_IMPORTED_BY = os.getpid()


def platform() -> str:
    """Where JAX computes just now: "cpu", "gpu" or "tpu". ``jax.default_device`` is followed."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen)


def device() -> Any:
    """The device itself."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def prepare_thread() -> None:
    """Give a new thread BrainPy's default settings, which it lacks, and refuse a forked process, which would hang."""
    if os.getpid() != _IMPORTED_BY:
        raise InputError(
            "This process was forked after JAX had been loaded, and would hang, since JAX's threads stay behind. Start "
            'workers afresh instead: multiprocessing.get_context("spawn"), or joblib\'s default.'
        )
    if "bp_object_as_pytree" not in (own := brainstate.environ.all(env=env)):
        setting()
        brainstate.environ.set(env=env, **own)
