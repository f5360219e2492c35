"""The drivers of a Network or a Stack, and the choice of a driver for any network."""

import math
from collections.abc import Mapping
from typing import Any

import brainpy as bp
import brainpy.math as bm
import brainstate
import jax
import numpy as np

from .. import fingerprints
from ..backends.circuit import Circuit
from ..backends.stream import Stream
from ..batch import Batch, stored_inputs
from ..errors import InputError, warn
from . import calibration, description, paths
from .blocks import is_built_in
from .driver import Driver
from .mode import Activity, Mode
from .modules import ModuleDriver
from .network import Network
from .part import is_ours
from .population import Population
from .systems import BrainPyDriver


def driver_for(net: Any, backend: str | None = None, substeps: int = 1, signs: Any = None, masks: Any = None) -> Driver:
    """The one way in which a Trainer drives ``net``, whatever its kind.

    >>> import snn_trainer as st
    >>> list(driver_for(st.Stack(st.Spiking(3, 4), st.Readout(4, 1))).spiking)
    ['layers.0']
    """
    if isinstance(net, Network):
        net.backend = net.requested_backend if backend is None else backend
        if net.is_rewritten or substeps != 1 or signs or masks:
            return SteppedNetworkDriver(net, net.requested_backend, substeps, signs, masks)
        return NetworkDriver(net)
    if isinstance(net, bp.DynamicalSystem):
        driver = BrainPyDriver(net, backend, substeps, signs, masks)
        driver.accept_dt(None)
        if not signs:
            _warn_of_loose_signs(driver)
        return driver
    if isinstance(net, brainstate.nn.Module):
        return ModuleDriver(net, backend, substeps, signs, masks)
    raise InputError(f"net must be a Stack, a Network, a bp.DynamicalSystem or a brainstate.nn.Module, not {net!r}.")


class NetworkDriver(Driver):
    """Runs a Network as the Circuit that it makes of itself.

    >>> import snn_trainer as st
    >>> NetworkDriver(st.Stack(st.Spiking(3, 4, st.LIF()))).ranges()
    {'layers.0.parameters.tau': (5.0, 25.0)}
    """

    net: Network

    def __init__(self, net: Network) -> None:
        super().__init__(net)
        self.spiking = net.graph.spiking
        self.transient = []
        self.channels = math.prod(net.graph.inputs)
        self.width = None if "run" in net.overrides() else net.graph.output_width()
        self._meter: tuple[Any, calibration.Meter] | None = None
        self._surveyed: list[Any] | None = None
        self._survey()

    @property
    def variables(self) -> dict[str, Any]:  # type: ignore[override]
        self._survey()
        return self._variables

    @property
    def requested(self) -> str:
        return self.net.requested_backend

    @requested.setter
    def requested(self, backend: str) -> None:
        self.net.backend = backend

    @property
    def sizes(self) -> dict[str, int]:
        """Populations, and also projections, as "source->target", whose neurons are the source's."""
        graph = self.net.graph
        sizes = {name: population.size for name, population in graph.populations.items()}
        return sizes | {edge.name: math.prod(edge.projection.source_shape) for edge in graph.edges}

    def backend(self) -> tuple[str, float]:
        backend = self.net.selected_backend()
        expects_arrays = backend.name == "loop" and "run" in self.net.overrides()
        return backend.name, 0.0 if expects_arrays else backend.most_listed

    def run(self, batch: Batch, mode: Mode) -> Activity:
        with self.observing(mode) as seen:
            outputs = self.net.run(stored_inputs(batch), batch.lengths)  # A subclass may have its own.
        return seen[-1]._replace(outputs=outputs) if seen else Activity(outputs, {}, {}, {})

    def wants_calibration(self) -> bool:
        return bool(calibration.pending(self.net))

    def calibrate(self, batch: Batch, share: float | None = None, requested: bool = False) -> None:
        fingerprint = self.fingerprint(deep=True)
        if self._meter is None or self._meter[0] != fingerprint:
            self._meter = fingerprint, calibration.meter(self.net)
        calibration.calibrate(self.net, self._meter[1], batch, share, requested)

    def make_room(self, saved: Mapping[str, np.ndarray]) -> None:
        for path in saved.keys() - self.variables.keys():
            owner, _, name = path.rpartition(".")
            if name in ("mask", "recurrent_mask") and owner in self.nodes:
                setattr(self.nodes[owner], name, np.ones_like(saved[path]))

    def settle(self) -> None:
        self.net.settled = True

    def unsettle(self) -> None:
        self.net.settled = False

    def circuit(self, mode: Mode) -> Circuit:
        return self.net.circuit(mode)

    def stream(self, mode: Mode | None = None) -> Stream:
        return Stream(self.net.circuit(mode), backend=self.net.backend)

    def describe(self) -> dict[str, Any]:
        return description.describe(self.net)

    def fingerprint(self, deep: bool = False) -> Any:
        net = self.net
        parts = [net, *net.graph.parts()]
        cells = [population.cell for population in net.populations.values() if not is_built_in(population.cell)]
        users = [*cells, *(part for part in parts if not is_ours(type(part)))]
        shallow = [part.revision() for part in parts], list(map(fingerprints.of_attributes, users))
        return (shallow, self._traced() if users else None) if deep else shallow

    def _own_dt(self) -> float:
        return self.net.dt

    def _traced(self) -> Any:
        """What the user's cells, and a subclass's ``run``, compute just now."""
        blocks = jax.eval_shape(lambda: self.net.graph.circuit(Mode())).blocks
        constants = fingerprints.of_trace(lambda: [own.constants() for own in self.net.populations.values()])
        inputs = np.zeros((2, 2, math.prod(self.net.graph.inputs)), self.dtype)
        run = fingerprints.of_trace(self.net.run, inputs, np.full(2, 2)) if "run" in self.net.overrides() else None
        return [block.function for block in blocks], constants, run

    def _survey(self) -> None:
        """Find the nodes and the variables. A mask or a scaling that is assigned later adds to them."""
        net = self.net
        optional = [net.input_scaling, net.output_scaling, *(projection.mask for projection in net.projections)]
        if self._surveyed is None or list(map(id, optional)) != list(map(id, self._surveyed)):
            self._surveyed = optional
            self.nodes = {path: part for path, part in paths.parts(net).items() if isinstance(part, bm.BrainPyObject)}
            self._variables = {path: own for path, own in paths.variables(net).items() if own.batch_axis is None}


class SteppedNetworkDriver(BrainPyDriver):
    """Runs a Network through its ``update``, like one that a user wrote. It is still calibrated when it is new."""

    net: Network

    def _find_parts(self) -> None:
        super()._find_parts()
        names = {id(population): name for name, population in self.net.populations.items()}
        self.spiking = {names.get(id(node), path): node for path, node in self.spiking.items()}

    def wants_calibration(self) -> bool:
        return bool(calibration.pending(self.net))

    def calibrate(self, batch: Batch, share: float | None = None, requested: bool = False) -> None:
        if requested:
            super().calibrate(batch, share, requested)
        else:
            calibration.calibrate(self.net, calibration.meter(self.net), batch, share)
        self.settle()

    def settle(self) -> None:
        self.net.settled = True

    def unsettle(self) -> None:
        self.net.settled = False


def _warn_of_loose_signs(driver: Driver) -> None:
    for path, node in driver.nodes.items():
        if path and isinstance(node, Population) and node.signs is not None and not node.joined:
            warn(
                f"net.{path} has excitatory=, but outside a Stack or Network Dale's law holds only for its own "
                "recurrent weights. To hold the weights that read it to their signs too, give the Trainer "
                f'signs={{"NEXT_LAYER.W": net.{path}.signs}}.'
            )
