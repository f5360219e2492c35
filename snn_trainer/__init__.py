"""Train spiking networks on trials in which only part of the time counts.

Names are imported on first use, so that ``snn-trainer --help`` need not wait for JAX, and so that
devices can still be chosen after ``import snn_trainer``.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from . import analysis, encoders, losses, parallel, plots, readers, surrogates, tasks
    from .batch import Batch
    from .cells import ALIF, LIF, AdLIF, Cell, CubaLIF, Parameter
    from .diagnostics.watch import watch
    from .errors import DivergedError, InputError, TrainingWarning
    from .layers import Dropout, Readout, Spiking, Stack
    from .nir import from_nir, to_nir
    from .optim import as_scheduler
    from .recording import Recording
    from .runs import History, TensorBoard, load_network
    from .training import Classifier, Trainer
    from .trials import Augment, Trials
    from .windows import Window, after, before, between, last, whole

__all__ = [
    "ALIF", "LIF", "AdLIF", "Augment", "Batch", "Cell", "Classifier", "CubaLIF", "DivergedError", "Dropout",
    "History", "InputError", "Parameter", "Readout", "Recording", "Spiking", "Stack", "TensorBoard", "Trainer",
    "TrainingWarning", "Trials", "Window", "after", "analysis", "as_scheduler", "before", "between", "encoders",
    "from_nir", "last", "load_network", "losses", "parallel", "plots", "readers", "surrogates", "tasks", "to_nir",
    "watch", "whole",
]  # fmt: skip

_HOMES = {
    "batch": ["Batch"],
    "cells": ["ALIF", "LIF", "AdLIF", "Cell", "CubaLIF", "Parameter"],
    "diagnostics.watch": ["watch"],
    "errors": ["DivergedError", "InputError", "TrainingWarning"],
    "layers": ["Dropout", "Readout", "Spiking", "Stack"],
    "nir": ["from_nir", "to_nir"],
    "optim": ["as_scheduler"],
    "recording": ["Recording"],
    "runs": ["History", "TensorBoard", "load_network"],
    "training": ["Classifier", "Trainer"],
    "trials": ["Augment", "Trials"],
    "windows": ["Window", "after", "before", "between", "last", "whole"],
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    return import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return list(__all__)
