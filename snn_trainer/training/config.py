"""What a run stores of a Trainer: its settings in config.json, and its variables in a checkpoint."""

import platform
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from .. import __version__, process
from ..model.driver import Driver
from ..runs import RunFolder, checkpoint, schema
from ..runs.checkpoint import Checkpoint
from ..runs.loading import with_constants
from ..runs.schema import FORMAT, as_stored
from ..trials import Trials
from ..trials.access import fingerprint_of
from .checks import Checker
from .options import Options
from .state import TrainingState
from .update import Updater
from .weights import Weights

_SPEED_ONLY = ("remat", "micro_batch", "debug")


def identify(source: object) -> dict[str, str] | str | None:
    if isinstance(source, Trials):
        return fingerprint_of(source)
    return None if source is None else "callable"


def describe(
    trainer: Options,
    own: dict[str, Any],
    driver: Driver,
    updater: Updater,
    devices: int,
    epochs: int,
    validation: object,
) -> dict[str, Any]:
    """``own`` is added to the Trainer's plain attributes, which include those of a subclass."""
    driver.forget()
    attributes = {name: value for owner in reversed(type(trainer).__mro__) for name, value in vars(owner).items()}
    plain = {
        name: value
        for name, value in (attributes | vars(trainer)).items()
        if name[0] != "_"
        and name not in (*_SPEED_ONLY, "data")
        and isinstance(value, bool | int | float | str | np.generic | None)
    }
    config = {
        "format": FORMAT,
        "versions": {"snn_trainer": __version__, "python": platform.python_version()}
        | {name: version(name) for name in ("brainpy", "jax", "numpy")},
        "backend": driver.backend().name,
        "platform": process.platform(),
        "devices": devices,
        "epochs": epochs,
        **{name: getattr(trainer, name) for name in _SPEED_ONLY},
        "spiking_layers": list(driver.spiking),
        "trainer": {
            **plain,
            **own,
            "class": type(trainer).__name__,
            "window": repr(trainer.window),
            "augment": trainer.augment and asdict(trainer.augment),
            "lr_scale": trainer.lr_scale and dict(trainer.lr_scale),
        },
        "network": driver.describe(),
        "optimiser": updater.describe(),
        "data": identify(trainer.data),
        "validation": validation,
    }
    return as_stored(config)


def digests(arrays: Mapping[str, Any] | None) -> dict[str, str] | None:
    if not arrays:
        return None
    return {path: f"{zlib.crc32(np.asarray(x, np.float32).tobytes()):08x}" for path, x in arrays.items()}


class Saved(NamedTuple):
    """All that a checkpoint is made from, besides the training's state."""

    driver: Driver
    weights: Weights
    updater: Updater
    own: dict[str, Any]  # The Trainer's attributes that are Variables.
    checker: Checker
    release: Callable[[], None]  # Brings the variables up to date.

    def present_config(self) -> dict[str, Any]:
        """The entries of config.json that may change in mid-fit.

        A callable shows its labels only once it has been called, and a callback may edit the network.
        """
        self.release()
        return as_stored(self.checker.labels() | {"network": self.driver.describe()})

    def present_weights(self) -> Weights:
        self.release()
        return self.weights

    def check_resumable(self, stored: Checkpoint, folder: RunFolder, config: dict[str, Any]) -> None:
        before = folder.config()
        with with_constants(self.driver, stored.groups["net"]):
            self.driver.expect_data_of(before["network"], before["trainer"]["substeps"])
            schema.check_resumable(before, config | {"network": self.present_config()["network"]}, folder.path)

    def capture(self, state: TrainingState) -> Checkpoint:
        self.release()
        notes, groups = state.stored()
        variables = {
            "net": self.weights.values(),
            "opt": checkpoint.values_of(self.updater.state),
            "trainer": checkpoint.values_of(self.own),
        }
        return Checkpoint(notes | {"steps_in_ranges": self.updater.in_ranges}, variables | groups)

    def adopt(self, stored: Checkpoint, state: TrainingState) -> None:
        """Put the training where the checkpoint was, or raise and change nothing."""
        groups = stored.groups
        checkpoint.check_fit("optimiser", self.updater.state, groups["opt"])
        checkpoint.check_fit("Trainer", self.own, groups["trainer"])
        self.weights.load(groups["net"])
        checkpoint.assign(self.updater.state, groups["opt"])
        checkpoint.assign(self.own, groups["trainer"])
        self.updater.in_ranges = stored.notes["steps_in_ranges"]
        state.adopt(stored)
