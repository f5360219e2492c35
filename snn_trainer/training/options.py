"""Checks on a Trainer's attributes, which run whenever one is set."""

from collections.abc import Mapping
from typing import Any

import brainpy.math as bm

from ..backends.simulate import Chunking
from ..diagnostics.tracing import KEPT, has_tracer, users_line
from ..errors import InputError, one_of, positive, whole_number
from ..losses import POOLS
from ..trials import Augment, Trials
from ..windows import Window
from .feed import check_source

_TYPES: dict[str, tuple[Any, str]] = {
    "window": (Window, "a window such as st.after()"),
    "augment": (Augment | None, "st.Augment(...)"),
    "lr_scale": (Mapping | None, "a dict from patterns to factors"),
    "debug": (bool, "True or False"),
    "by_length": (bool | None, "True, False or None"),
}


def check(name: str, value: Any, others: Mapping[str, Any]) -> None:
    """``others`` are the attributes set so far."""
    now = {**others, name: value}
    if name in _TYPES and not isinstance(value, _TYPES[name][0]):
        raise InputError(f"{name} must be {_TYPES[name][1]}, not {value!r}.")
    if name == "reduction":
        one_of(name, value, ("mean", "sum"))
    elif name == "pool":
        one_of(name, value, ("auto", None, *POOLS))
    elif name == "seed" and whole_number(name, value, least=0) >= 2**32:
        raise InputError(f"seed must be below 2**32, not {value}.")
    elif name in ("remat", "truncate"):
        Chunking(now.get("remat"), now.get("truncate"))
    elif name in ("batch_size", "micro_batch") and value is not None:
        whole_number(name, value)
    elif name == "clip_norm" and value is not None:
        positive(name, value)
    elif name == "data" and value is not None:
        check_source(name, value)
    elif isinstance(value, bm.TrainVar):
        raise InputError(f"self.{name} is a TrainVar, but only the network's are trained. Move it into the network.")
    elif not now.get("debug") and not isinstance(value, bm.Variable) and has_tracer(value):
        raise InputError(users_line() + KEPT)
    if name in ("data", "batch_size", "by_length") and not isinstance(now.get("data"), Trials | None):
        for option in ("batch_size", "by_length"):
            if now.get(option) is not None:
                raise InputError(f"{option} has no effect on a callable, which makes its own batches. Leave it out.")
