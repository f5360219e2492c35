"""What the Trainer needs from a network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import brainpy.math as bm
import numpy as np

from .. import fingerprints
from ..backends.circuit import Circuit
from ..batch import Batch
from ..errors import InputError
from .mode import Activity, Mode, ambient
from .network import Network
from .part import Part

__all__ = ["Activity", "Driver", "Mode"]


class Driver(ABC):
    """All that a Trainer knows of a network, whatever its kind.

    Attributes:
        nodes: the network's layers, by path.
        variables: all that lasts from batch to batch, by path: weights, constants and running statistics.
        transient: the state that every batch starts afresh.
        spiking: the populations whose firing is reported, by name.

    >>> import snn_trainer as st
    >>> st.Trainer(st.Stack(st.Readout(3, 1), dt=2.0)).driver.dt
    2.0
    """

    nodes: dict[str, Any]
    variables: dict[str, Any]
    transient: list[Any]
    spiking: dict[str, Any]
    channels: int | None = None  # Of the inputs and of the outputs, where known without a run.
    width: int | None = None
    substeps = 1  # How many steps the network takes for each of the data's.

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
        for part in self._parts() if self._data_dt else ():
            part.adopt_dt(self.dt / self.substeps)

    def accept_channels(self, channels: int) -> None:  # noqa: B027
        """The data has this many input channels."""

    def backend(self) -> tuple[str, float]:
        """The back end's name, and the spikes a step below which it wants sparse inputs as a ``SpikeList``."""
        return "loop", 0.0

    def constrain(self) -> None:
        """Bring the trained variables back within their constraints, after an update."""
        for part in self._parts():
            part.constrain()

    def pull(self) -> None:  # noqa: B027
        """Bring ``variables`` up to date, where they are copies of the network's."""

    def push(self) -> None:  # noqa: B027
        """Bring the network up to date, where ``variables`` are copies."""

    @abstractmethod
    def _own_dt(self) -> float | None: ...

    @abstractmethod
    def run(self, batch: Batch, mode: Mode) -> Activity:
        """The ``Activity`` of a batch, from rest."""

    @property
    def sizes(self) -> dict[str, int]:
        """The number of neurons in each population that can be lesioned."""
        raise NotImplementedError

    @contextmanager
    def observing(self, mode: Mode) -> Iterator[list[Activity]]:
        """Within this, a Network's ``run(xs, lengths)`` runs in ``mode``, and adds its Activity to the list."""
        seen: list[Activity] = []
        path_of = {id(node): path for path, node in self.spiking.items()}

        def report(paths: dict[str, str], activity: Activity) -> None:
            renamed = ({paths[name]: values for name, values in group.items()} for group in activity[1:])
            seen.append(Activity(activity.outputs, *renamed))

        with ExitStack() as stack:
            stack.enter_context(ambient(mode))
            for net in (node for node in self.nodes.values() if isinstance(node, Network)):
                paths = {name: path_of[id(population)] for name, population in net.graph.spiking.items()}
                lesions = {name: mode.lesions[path] for name, path in paths.items() if path in mode.lesions}
                own = mode if net is self.net else replace(mode, lesions=lesions)
                stack.enter_context(net.observed(own, partial(report, paths)))
            yield seen

    def calibrate(self, batch: Batch, share: float | None = None, requested: bool = False) -> None:
        """Scale weights until each population fires on ``share`` of the steps. Unasked, only a fresh network is."""
        raise NotImplementedError

    def wants_calibration(self) -> bool:
        """Whether ``calibrate`` would change anything unasked."""
        return False

    def make_room(self, saved: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Before these values are loaded, make the variables that a network gains as it is pruned."""

    def settle(self) -> None:  # noqa: B027
        """The weights were loaded or trained, so they are no longer calibrated unasked."""

    def unsettle(self) -> None:  # noqa: B027
        """The variables are back at their first values."""

    def ranges(self) -> dict[str, tuple[float, float]]:
        """(low, high) of each trained variable that is bounded on both sides, by path."""
        bounds = {id(variable): own for part in self._parts() for variable, own in part.ranges()}
        return {path: bounds[id(variable)] for path, variable in self.variables.items() if id(variable) in bounds}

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
        return (
            self.dt,
            [fingerprints.of_attributes(node) for node in self.nodes.values()],
            [part.revision() for part in self._parts()],
        )

    def _parts(self) -> list[Part]:
        """Our own layers and networks among the nodes, which look after their constraints themselves."""
        return [node for node in self.nodes.values() if isinstance(node, Part)]
