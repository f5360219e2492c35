"""One way for the Trainer to drive every kind of network."""

from typing import Any

import brainpy as bp
import brainstate

from ..errors import InputError
from ..layers import Stack
from .driver import Driver, StackDriver
from .mode import Activity, Mode
from .modules import ModuleDriver
from .systems import BrainPyDriver

__all__ = ["Activity", "Driver", "Mode", "StackDriver", "driver_for"]


def driver_for(net: Any, backend: str | None = None, substeps: int = 1, signs: Any = None, masks: Any = None) -> Driver:
    if backend is not None and isinstance(net, Stack):
        net.backend = backend
    # A subclass of Stack that rewrites the step must be run through that step.
    if isinstance(net, Stack) and type(net).update is Stack.update:
        return StackDriver(net)
    if isinstance(net, bp.DynamicalSystem):
        return BrainPyDriver(net, backend, substeps, signs, masks)
    if isinstance(net, brainstate.nn.Module):
        return ModuleDriver(net, backend, substeps, signs, masks)
    raise InputError(f"net must be a Stack, a bp.DynamicalSystem or a brainstate.nn.Module, not {net!r}.")
