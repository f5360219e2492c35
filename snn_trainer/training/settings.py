"""A run's settings: what config.json records, and what must be the same to resume it."""

import json
import platform
import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .. import __version__
from ..errors import InputError, warn
from ..layers import description
from ..networks import StackDriver
from ..runs.schema import FORMAT
from ..trials import Trials
from .feed import Source

if TYPE_CHECKING:
    from .trainer import Trainer

_COMPARED = ("trainer", "network", "optimiser", "data", "validation")
_SPEED_ONLY = ("remat", "micro_batch", "debug")
_SCHEDULE_LENGTHS = ("optimiser.schedule.T_max", "optimiser.schedule.decay_steps")


def identify(source: Source | None) -> dict[str, str] | str | None:
    return source._fingerprint() if isinstance(source, Trials) else source and "callable"


def describe(trainer: "Trainer", epochs: int, validation: Any, monitor: str) -> dict[str, Any]:
    driver, kind = trainer._driver, type(trainer)
    attributes = {name: value for owner in reversed(kind.__mro__) for name, value in vars(owner).items()} | vars(
        trainer
    )
    own = {
        name: value.tolist() if isinstance(value, np.generic) else value
        for name, value in attributes.items()
        if name[0] != "_"
        and name not in _SPEED_ONLY
        and isinstance(value, bool | int | float | str | np.generic | None)
    }
    own.pop("data", None)
    network = description.describe(driver.net) if isinstance(driver, StackDriver) else None
    config = {
        "format": FORMAT,
        "versions": {"snn_trainer": __version__, "python": platform.python_version()}
        | {name: version(name) for name in ("brainpy", "jax", "numpy")},
        "backend": driver.backend()[0],
        "platform": jax.default_backend(),
        "devices": trainer._placement.devices,
        "epochs": epochs,
        **{name: getattr(trainer, name) for name in _SPEED_ONLY},
        "spiking_layers": list(driver.spiking),
        "trainer": {
            **own,
            "class": kind.__name__,
            "classifies": trainer._has_classes,
            "hooks": [name for name in ("forward", "loss", "metrics", "penalty") if trainer._overrides(name)],
            "window": repr(trainer.window),
            "augment": trainer.augment and vars(trainer.augment),
            "lr_scale": trainer.lr_scale and dict(trainer.lr_scale),
            "monitor": monitor,
            "rule": "bptt",
            "substeps": 1,
        },
        "network": network or {"class": type(driver.net).__name__, "dt": driver.dt},
        "optimiser": trainer._updater.describe(),
        "data": identify(trainer.data),
        "validation": validation,
    }
    return json.loads(json.dumps(config, default=lambda value: np.asarray(value).tolist()))


def check_same(saved: dict[str, Any], now: dict[str, Any], folder: Any) -> None:
    found = [row for group in _COMPARED for row in _differences(group, saved[group], now[group])]
    if now["epochs"] != saved["epochs"]:
        for name, old, new in [row for row in found if row[0] in _SCHEDULE_LENGTHS]:
            found.remove((name, old, new))
            verb = "stretched" if new > old else "shortened"
            warn(f"The run now has {now['epochs']} epochs, not {saved['epochs']}, so its schedule is {verb} to match.")
    if found:
        lines = "".join(f"\n  {name}: was {_brief(old)}, is now {_brief(new)}" for name, old, new in found[:8])
        raise InputError(f"{folder} cannot be resumed with other data or settings:{lines}")


def _differences(name: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(f"{name}.{key}", old.get(key), new.get(key))
    elif old != new and (old == old or new == new):
        yield name, old, new


def _brief(value: Any) -> str:
    return re.sub(r"^(.{60}).+", r"\1...", str(value))
