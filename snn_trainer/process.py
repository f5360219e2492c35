"""What JAX and BrainPy need of the thread and the process that they run in."""

import os
from threading import RLock

import brainstate
from brainpy.math.defaults import env, setting

from .errors import InputError

TRACING = RLock()
"""Held while a step is traced, which puts placeholders into BrainPy's one random generator and redirects ``print``."""

_IMPORTED_BY = os.getpid()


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
