"""A Trainer's settings, which are checked whenever one is set."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import brainpy.math as bm

from ..backends.simulate import Chunking
from ..errors import InputError, one_of, positive, whole_number
from ..losses import POOLS
from ..networks.part import is_ours
from ..trials import Augment, Trials
from ..trials.sources import checked_source
from ..windows import Window
from .mistakes import KEPT, users_line
from .reads import has_tracer

RULES = ("bptt", "eprop", "force")
HOOKS = ("forward", "loss", "metrics", "penalty", "decide")

_FIXED = ("net", "opt", "devices", "substeps", "signs", "masks")
_FIXED_IN_OURS = ("output", "input_unit")  # A subclass may use these names for something of its own.
_TYPES: dict[str, tuple[Any, str]] = {
    "window": (Window, "a window such as st.after()"),
    "augment": (Augment | None, "st.Augment(...)"),
    "lr_scale": (Mapping | None, "a dict from patterns to factors"),
    "debug": (bool, "True or False"),
    "by_length": (bool | None, "True, False or None"),
}


class FixedError(InputError, AttributeError):
    """An attribute that cannot be set was assigned to."""


class Options:
    """The settings that ``Trainer`` documents."""

    data: Trials | Callable[..., Iterable[Any]] | None
    window: Window
    batch_size: int | None
    reduction: str
    clip_norm: float | None
    lr_scale: Mapping[str, float] | None
    augment: Augment | None
    seed: int
    remat: int | None
    truncate: int | None
    micro_batch: int | None
    by_length: bool | None
    debug: bool
    rule: str
    substeps: int

    def __init__(self, substeps: int) -> None:
        vars(self)["substeps"] = whole_number("substeps", substeps)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED or (name in _FIXED_IN_OURS and is_ours(type(self))):
            raise FixedError(f"A Trainer's {name} cannot be changed. Make another Trainer with {name}=.")
        if is_ours(type(self)) and name[0] != "_" and not (self._is_setting(name) or isinstance(value, bm.Variable)):
            raise FixedError(f"A {type(self).__name__} has no setting named {name!r}. To add one, write a subclass.")
        if name == "data":
            value = checked_source(name, value)
        _check(name, value, vars(self) | {name: value})
        held = vars(self).get(name)
        if isinstance(held, bm.Variable) and not isinstance(value, bm.Variable):
            held.value = value
        else:
            super().__setattr__(name, value)

    def _is_setting(self, name: str) -> bool:
        return name in dir(self) or any(name in inspect.get_annotations(kind) for kind in type(self).__mro__)


def own_hooks(trainer: Options) -> list[str]:
    """The names of the hooks that the user has written."""
    hooks = {name: getattr(trainer, name) for name in HOOKS if hasattr(trainer, name)}
    return [name for name, hook in hooks.items() if not getattr(hook, "__module__", "").startswith(f"{__package__}.")]


def _check(name: str, value: Any, now: Mapping[str, Any]) -> None:
    if name in _TYPES and not isinstance(value, _TYPES[name][0]):
        raise InputError(f"{name} must be {_TYPES[name][1]}, not {value!r}.")
    if name == "reduction":
        one_of(name, value, ("mean", "sum"))
    elif name == "rule":
        one_of(name, value, RULES)
    elif name == "pool":
        one_of(name, value, ("auto", None, *POOLS))
    elif name == "seed" and whole_number(name, value, least=0) >= 2**32:
        raise InputError(f"seed must be below 2**32, not {value}.")
    elif name in ("remat", "truncate"):
        Chunking(now.get("remat"), now.get("truncate"))
    elif name in ("batch_size", "micro_batch", "population") and value is not None:
        whole_number(name, value)
    elif name == "clip_norm" and value is not None:
        positive(name, value)
    elif isinstance(value, bm.TrainVar):
        raise InputError(f"self.{name} is a TrainVar, but only the network's are trained. Move it into the network.")
    elif not now.get("debug") and not isinstance(value, bm.Variable) and has_tracer(value):
        raise InputError(users_line() + KEPT)
    data = now.get("data")
    if name in ("data", "batch_size", "by_length") and not isinstance(data, Trials | None):
        is_data_set = not callable(data) and not hasattr(data, "collate_fn")
        for option in ["by_length"] if is_data_set else ["batch_size", "by_length"]:
            if now.get(option) is not None:
                kind = "a data set" if is_data_set else "a callable or a loader, which makes its own batches"
                raise InputError(f"{option} has no effect on {kind}. Leave it out.")
