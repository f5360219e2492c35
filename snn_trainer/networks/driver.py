"""What the Trainer needs from a network, and how a Stack provides it."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import brainpy.math as bm
import jax

from ..batch import Batch
from ..errors import InputError
from ..layers import Spiking, Stack
from ..layers.base import CellLayer
from . import paths


class Driver(ABC):
    """Attributes:

    nodes: the network's layers, by path.
    variables: all that lasts from batch to batch, by path: weights, constants and running statistics.
    transient: the state that every batch starts afresh.
    spiking: the layers whose firing is reported, by path.
    """

    nodes: dict[str, Any]
    variables: dict[str, Any]
    transient: list[Any]
    spiking: dict[str, Any]
    channels: int | None = None  # Of the inputs and of the outputs, where known without a run.
    width: int | None = None

    def __init__(self, net: Any) -> None:
        self.net = net
        self._data_dt: float | None = None

    @property
    def trained(self) -> dict[str, Any]:
        return {path: variable for path, variable in self.variables.items() if isinstance(variable, bm.TrainVar)}

    @cached_property
    def dtype(self) -> Any:
        return next(iter(self.trained.values())).dtype

    @property
    def dt(self) -> float:
        """The network's own step; failing that the data's; failing that BrainPy's default."""
        return self._own_dt() or self._data_dt or float(bm.get_dt())

    def accept_dt(self, dt: float | None) -> None:
        known = self._own_dt() or self._data_dt
        if dt is not None and known is not None and not math.isclose(dt, known, rel_tol=1e-6):
            raise InputError(
                f"The trials have dt={dt:g} ms, but the network runs at dt={known:g} ms. Build the network with "
                f"dt={dt:g}, or bin the data again."
            )
        self._data_dt = known or dt

    def backend(self) -> tuple[str, bool]:
        """The back end's name, and whether it wants sparse inputs as a ``SpikeList``."""
        return "loop", False

    def constrain(self) -> None:
        for node in self.nodes.values():
            if isinstance(node, CellLayer):
                node._constrain()

    def pull(self) -> None:  # noqa: B027
        """Bring ``variables`` up to date, where they are copies of the network's."""

    def push(self) -> None:  # noqa: B027
        """Bring the network up to date, where ``variables`` are copies."""

    @abstractmethod
    def _own_dt(self) -> float | None: ...

    @abstractmethod
    def run(self, batch: Batch) -> jax.Array:
        """The outputs from rest, zero past each length. Leaves the spike counts in the current ``Pass``."""

    @abstractmethod
    def rasters(self, batch: Batch) -> list[jax.Array]:
        """Each spiking layer's (T, B, H) spikes."""

    @abstractmethod
    def traces(self, batch: Batch) -> list[tuple[jax.Array, jax.Array | None]]:
        """Each spiking layer's spikes and, if it has any, voltages."""

    def _survey(self) -> dict[str, Any]:
        """Find a BrainPy network's nodes, and return all its variables."""
        parts = paths.parts(self.net)
        self.nodes = {path: part for path, part in parts.items() if isinstance(part, bm.BrainPyObject)}
        self.spiking = {
            path or "net": node for path, node in self.nodes.items() if isinstance(vars(node).get("spike"), bm.Variable)
        }
        return paths.variables(self.net)


class StackDriver(Driver):
    net: Stack

    def __init__(self, net: Stack) -> None:
        super().__init__(net)
        self.variables = {path: variable for path, variable in self._survey().items() if variable.batch_axis is None}
        self.transient = []
        self.channels, self.width = net._cell_layers()[0].inputs, net._cell_layers()[-1].size

    def backend(self) -> tuple[str, bool]:
        backend = self.net._backend()
        return backend.name, backend.takes_spike_lists

    def _own_dt(self) -> float:
        return self.net.dt

    def run(self, batch: Batch) -> jax.Array:
        return self.net.run(batch._inputs, batch.lengths)

    def rasters(self, batch: Batch) -> list[jax.Array]:
        return self._of_spiking(self.net._run(batch._inputs, batch.lengths, layer_by_layer=True))

    def traces(self, batch: Batch) -> list[tuple[jax.Array, jax.Array | None]]:
        return self._of_spiking(self.net._trace(batch._inputs, batch.lengths))

    def _of_spiking(self, values: list[Any]) -> list[Any]:
        return [x for layer, x in zip(self.net._cell_layers(), values, strict=True) if isinstance(layer, Spiking)]
