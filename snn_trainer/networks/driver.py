"""What the Trainer needs from a network, and how a Stack provides it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import brainpy.math as bm
import jax

from .. import fingerprints
from ..backends.circuit import Circuit
from ..batch import Batch
from ..errors import InputError
from ..layers import Spiking, Stack, calibration, context, description
from ..layers.base import CellLayer
from . import paths
from .mode import Activity, Mode

__all__ = ["Activity", "Driver", "Mode"]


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
    def run(self, batch: Batch, mode: Any = None) -> Any:
        """The ``Activity`` of a batch, from rest."""

    @property
    def sizes(self) -> dict[str, int]:
        """The number of neurons in each population that can be lesioned."""
        raise NotImplementedError

    @contextmanager
    def observing(self, mode: Mode) -> Iterator[list[Activity]]:
        """Within this, ``net.run(xs, lengths)`` runs in ``mode``, and adds its Activity to the list."""
        yield []

    def calibrate(self, batch: Batch, share: float | None = None, requested: bool = False) -> None:
        """Scale weights until each population fires on ``share`` of the steps. Unasked, only a fresh network is."""
        raise NotImplementedError

    def wants_calibration(self) -> bool:
        """Whether ``calibrate`` would change anything unasked."""
        return False

    def settle(self) -> None:  # noqa: B027
        """The weights were loaded or trained, so they are no longer calibrated unasked."""

    def unsettle(self) -> None:  # noqa: B027
        """The variables are back at their first values."""

    def ranges(self) -> dict[str, tuple[float, float]]:
        """(low, high) of each trained variable that is bounded on both sides, by path."""
        return {}

    def circuit(self, mode: Mode) -> Circuit:
        """The network as a back end sees it, with its present weights."""
        raise InputError(f"A {type(self.net).__name__} has no circuit.")

    def stream(self, mode: Mode | None = None) -> Any:
        """A callable from one step's (B, F) inputs to its (B, K) outputs, with a ``reset()``."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The network, for a run's config.json."""
        return {"class": type(self.net).__name__, "dt": self.dt}

    def fingerprint(self, deep: bool = False) -> Any:
        """Equal for as long as ``run`` and ``constrain`` would compile the same. ``deep`` traces the user's code."""
        return self.dt, [fingerprints.of_attributes(node) for node in self.nodes.values()]

    def rasters(self, batch: Batch) -> list[jax.Array]:
        raise NotImplementedError

    def traces(self, batch: Batch) -> list[tuple[jax.Array, jax.Array | None]]:
        raise NotImplementedError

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

    def run(self, batch: Batch, mode: Any = None) -> Any:
        if mode is None:
            return self.net.run(batch._inputs, batch.lengths)
        with self.observing(mode) as seen:
            self.net.run(batch._inputs, batch.lengths)
        spikes = voltages = {}
        if mode.voltages:
            spikes, voltages = (dict(zip(self.spiking, x, strict=True)) for x in zip(*self.traces(batch), strict=True))
        elif mode.record:
            with self.observing(mode):
                spikes = dict(zip(self.spiking, self.rasters(batch), strict=True))
        return seen[0]._replace(spikes=spikes, voltages=voltages)

    @contextmanager
    def observing(self, mode: Mode) -> Iterator[list[Activity]]:
        seen: list[Activity] = []
        run = self.net.run

        def noting(xs: Any, lengths: Any = None) -> jax.Array:
            outputs = run(xs, lengths)
            seen.append(Activity(outputs, {path: now.counts[id(node)] for path, node in self.spiking.items()}, {}, {}))
            return outputs

        with context.using(context.Pass(mode.keys if mode.training else None, mode.chunking, mode.mesh)) as now:
            vars(self.net)["run"] = noting
            try:
                yield seen
            finally:
                vars(self.net).pop("run", None)

    @property
    def sizes(self) -> dict[str, int]:
        return {path: node.size for path, node in self.nodes.items() if isinstance(node, CellLayer)}

    def wants_calibration(self) -> bool:
        return bool(calibration.pending(self.net))

    def calibrate(self, batch: Batch, share: float | None = None, requested: bool = False) -> None:
        if self.wants_calibration():
            calibration.calibrate(self.net, batch)
        self.settle()

    def settle(self) -> None:
        self.net._settled = True

    def unsettle(self) -> None:
        self.net._settled = False

    def describe(self) -> dict[str, Any]:
        return description.describe(self.net)

    def rasters(self, batch: Batch) -> list[jax.Array]:
        return self._of_spiking(self.net._run(batch._inputs, batch.lengths, layer_by_layer=True))

    def traces(self, batch: Batch) -> list[tuple[jax.Array, jax.Array | None]]:
        return self._of_spiking(self.net._trace(batch._inputs, batch.lengths))

    def _of_spiking(self, values: list[Any]) -> list[Any]:
        return [x for layer, x in zip(self.net._cell_layers(), values, strict=True) if isinstance(layer, Spiking)]
