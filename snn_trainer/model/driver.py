"""What the Trainer needs from a network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any, NamedTuple

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from .. import __version__, process
from ..backends.select import Backend
from ..backends.stream import Stream, Streamed
from ..batch import Batch, Inputs
from ..circuit.core import Circuit, Span, Trace, UnavailableError
from ..errors import InputError, whole_number
from ..networks import Network, Population, description, paths
from ..networks.mode import Intervention, Mode, spike_signal, state_signal
from ..networks.network import USUAL_SHARE
from ..networks.part import Bounds, Part
from ..tracing.style import advice
from . import calibration, constraints, identity, redrawing
from .calibration import Feeds
from .constraints import ByPath
from .identity import Json
from .substeps import coarsened, refined

_VERSIONS = [__version__, *map(version, ("brainpy", "brainstate", "jax"))]  # A trace may differ with any of them.

Meter = Callable[[], Mapping[str, jax.Array]]
"""Gives each population's (B, H) spikes in some trials, with the variables as they are at the call."""


class PlasticWeights(NamedTuple):
    """Weights that change within a trial. ``by_trial`` gives a flat row for each trial the form that users see."""

    name: str
    size: int
    by_trial: Callable[[np.ndarray], Any]


class Driver(ABC):
    """All that a Trainer knows of a network, whatever its kind.

    Attributes:
        network: the network, if it is a ``Network``.
        nodes: its layers, by path.
        transient: the state that every batch starts afresh.
        populations, spiking: by name; the second are those whose firing is reported.
        substeps: how many steps the network takes for each of the data's. An input is held for all of them.
        channels, channels_seen: the width of the input where the network says, and else where data has shown it.
        requested: the back end that was asked for.
        interventions: those that are in force.
        voltages: for each spiking population that has one, the path of its voltage.
        output: which of the things that a user's step gives is the output.

    >>> import snn_trainer as st
    >>> st.Trainer(st.Stack(st.Readout(3, 1), dt=2.0)).driver.dt
    2.0
    """

    nodes: dict[str, Any]
    transient: list[Any]
    populations: Mapping[str, Any]
    spiking: dict[str, Any]
    voltages: dict[str, str]
    requested: str
    output: int | str | None = None
    takes_input = True
    image: tuple[int, ...] | None = None  # The shape of the data's images.
    width: int | None = None  # Of the outputs, where known without a run.
    _variables: dict[str, Any]

    def __init__(self, net: Any, substeps: int) -> None:
        self.net = net
        self.network = net if isinstance(net, Network) else None
        self.channels = None if self.network is None else math.prod(net.inputs)
        self.channels_seen = self.channels
        self.substeps = whole_number("substeps", substeps)
        self.interventions: tuple[Intervention, ...] = ()
        self._data_dt: float | None = None
        self._constraints: tuple[ByPath | None, ByPath | None] = None, None
        self._imposed: list[Bounds] = []
        self._replacements = 0  # Of constants, private ones among them, which no fingerprint looks at.
        self._surveyed: list[Any] = []
        self._chosen: tuple[Any, Backend] | None = None
        self._identity: tuple[Any, Json] | None = None

    # What differs between the two drivers.

    @property
    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The number of neurons in each population that can be lesioned."""

    @property
    @abstractmethod
    def states(self) -> dict[str, int]:
        """The size of each state in one trial, by its path."""

    @abstractmethod
    def circuit(self, mode: Mode) -> Circuit:
        """The network as a back end sees it, with its present weights."""

    @abstractmethod
    def _streamed(self, mode: Mode, known: dict) -> Callable[[tuple[int, ...]], Streamed]:
        """From the shape of one step's inputs to the network with the weights that it has now.

        ``known`` lasts as long as the stream, and spares it the work that new weights need not repeat.
        """

    @abstractmethod
    def fingerprint(self) -> Any:
        """Equal for as long as the libraries' part of ``run`` and ``constrain`` would compile the same."""

    @abstractmethod
    def rehearse(self) -> Hashable:
        """What the user's own code in the network computes just now."""

    @abstractmethod
    def check_rule(self, mode: Mode) -> None:
        """Raise an ``InputError`` that says why, unless the mode's rule can train this network."""

    @abstractmethod
    def _step_checksum(self, mode: Mode) -> str | None:
        """Of what the user's own code computes in one step; None where there is none, or it cannot be traced yet."""

    @abstractmethod
    def _network_dt(self) -> float | None: ...

    @abstractmethod
    def _backend(self) -> Backend: ...

    @abstractmethod
    def _run(self, inputs: Inputs, span: Span, mode: Mode) -> Trace: ...

    @abstractmethod
    def _metered(self, batch: Batch) -> tuple[Feeds, Meter]:
        """The weights that feed each population, which a Network need not give, and a meter on this batch."""

    def supplied(self, inputs: Inputs, span: Span, mode: Mode) -> Inputs:
        """The inputs of ``circuit(mode)``, which may have further channels."""
        return inputs

    def pull(self) -> None:  # noqa: B027
        """Bring ``variables`` up to date, where they are copies of the network's."""

    def push(self) -> None:  # noqa: B027
        """Bring the network up to date, where ``variables`` are copies."""

    # Running.

    def run(self, batch: Batch, mode: Mode) -> Trace:
        """A batch from rest. Counts and spikes go by the populations' names, and no state is returned."""
        self.check_rule(mode)
        return self._by_population(self._run(*refined(batch, mode, self.substeps)), mode)

    def _by_population(self, trace: Trace, mode: Mode) -> Trace:
        own = {name: spike_signal(name) if spike_signal(name) in trace.counts else name for name in self.spiking}
        spikes = {name: trace.signals[signal] for name, signal in own.items()} if mode.record else {}
        counts = {name: trace.counts[signal] for name, signal in own.items()}
        signals = spikes | {signal: trace.signals[signal] for signal in map(state_signal, mode.states)}
        return coarsened(Trace(trace.outputs, counts, signals, None), self.substeps)

    def stream(self, noise: bool, seed: int) -> Stream:
        self.refuse_timed("A stream")
        mode = Mode(noise=noise, interventions=self.interventions)
        return Stream(partial(self._streamed, mode, {}), self.channels_seen, self.substeps, seed)

    def simulated(self, mode: Mode, shape: tuple[int, ...]) -> tuple[Streamed, bool]:
        """The network for one step's inputs of this shape, and whether its outputs are anything but spikes."""
        streamed = self._streamed(mode, {})(shape)
        return streamed, not set(streamed.program.outputs) <= self.spiking.keys() - self.graded

    def fixed_circuit(self) -> Circuit:
        """What is counted and exported: the circuit of evaluation, with the interventions that are in force."""
        circuit = self.circuit(Mode(interventions=self.interventions))
        try:
            circuit.refuse_stateful_terms()
        except UnavailableError as error:
            raise InputError(f"This network can be neither counted nor exported: {error}.") from None
        return circuit

    def refuse_timed(self, what: str) -> None:
        for own in self.interventions:
            if own.is_timed:
                raise InputError(
                    f"{what} has no trials, whose events and info say when and how strongly {own.target!r} is "
                    "perturbed. Leave out the window, and give the strength as a number."
                )

    def state_path(self, path: object) -> str:
        """A state's path as it stands in ``states``."""
        known = [*self.states, *self.plastic]
        if not isinstance(path, str) or path not in known:
            raise InputError(f"There is no state {path!r}. The network has {known}.")
        return path

    def state_size(self, path: str) -> int:
        return self.plastic[path].size if path in self.plastic else self.states[path]

    @property
    def plastic(self) -> dict[str, PlasticWeights]:
        """By their paths. ``states=True`` leaves those out."""
        edges = self.network.graph.plastic if self.network else ()
        return {x.weights_path: PlasticWeights(x.name, x.projection.W.size, x.projection.by_trial) for x in edges}

    @property
    def graded(self) -> set[str]:
        """Those of ``spiking`` that send a rate or a voltage."""
        ours = {name: node for name, node in self.spiking.items() if isinstance(node, Population)}
        return {name for name, population in ours.items() if not calibration.fires(population)}

    def backend(self) -> Backend:
        """The one that trains the network. It is there to be described: each run selects its own."""
        fingerprint = self.fingerprint(), self.requested, process.platform()
        if self._chosen is None or self._chosen[0] != fingerprint:
            backend = self._backend()
            if self.plastic:  # The gradient through plastic weights is taken on the loop.
                backend = Backend("loop", backend.run)
            self._chosen = fingerprint, backend if self.substeps == 1 else backend._replace(max_events_per_step=0.0)
        return self._chosen[1]

    def forget(self) -> None:
        """Something that the network reads may have changed."""
        self._chosen = None
        self._identity = None

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Within this, a Network's own ``run`` is refused."""
        networks = [node for node in self.nodes.values() if isinstance(node, Network)]
        try:
            for net in networks:
                net.reserve(True)
            yield
        finally:
            for net in networks:
                net.reserve(False)

    @property
    def dt(self) -> float:
        """The data's step: ``substeps`` of the network's own; failing that the data's, or of BrainPy's default."""
        own = self._network_dt()
        return own * self.substeps if own else self._data_dt or float(bm.get_dt()) * self.substeps

    def accept_dt(self, dt: float | None) -> None:
        own = self._network_dt() or (self._data_dt and self._data_dt / self.substeps)
        if dt and own and not math.isclose(dt, own * self.substeps, rel_tol=1e-6):
            taking = f" with substeps={self.substeps}" if self.substeps > 1 else ""
            problem = f"The trials have dt={dt:g} ms, but the network runs at dt={own:g} ms{taking}."
            raise InputError(f"{problem} {advice(own, dt, self.substeps)}")
        self._data_dt = own * self.substeps if own else dt
        for part in self._parts() if self._data_dt else ():
            part.adopt_dt(self.dt / self.substeps)

    def accept_channels(self, channels: int, image: Sequence[int] | None = None) -> None:  # noqa: B027
        """The data has this many input channels, which may be an image."""

    # Variables.

    @property
    def variables(self) -> dict[str, Any]:
        """All that lasts from batch to batch, by path: weights, constants and running statistics."""
        if (net := self.network) is not None:  # A mask or a scaling that is assigned later adds to them.
            optional = [
                net.input_scaling,
                net.output_scaling,
                *(x for own in net.projections for x in (own.mask, own.W)),
            ]
            if list(map(id, optional)) != list(map(id, self._surveyed)):
                self._surveyed = optional
                passing = set(map(id, self.transient))
                found = paths.variables(net).items()
                self._variables = {path: x for path, x in found if x.batch_axis is None and id(x) not in passing}
        return self._variables

    @property
    def trained(self) -> dict[str, Any]:
        return {path: variable for path, variable in self.variables.items() if isinstance(variable, bm.TrainVar)}

    @cached_property
    def dtype(self) -> Any:
        floats = (x.dtype for x in (*self.trained.values(), *self.transient) if isinstance(x, bm.Variable))
        return next((dtype for dtype in floats if jnp.issubdtype(dtype, jnp.floating)), jnp.result_type(float))

    def impose(self, signs: ByPath | None, masks: ByPath | None) -> None:
        """Hold weights to these from now on. Those that were drawn are still calibrated."""
        fresh = [own for own in self.network.projections if own.is_fresh] if self.network else []
        self._constraints = signs, masks
        plastic = {id(edge.projection.W) for edge in self.network.graph.plastic} if self.network else ()
        self._imposed = constraints.imposed(self.trained, signs, masks, plastic)
        self.push()
        for projection in fresh:
            projection.mark_fresh()

    def redraw(self, seed: int) -> None:
        """Give a network that is back at its first weights others, from this seed."""
        if self.network is None:
            redrawing.reshuffle(self.trained, seed, self._imposed)
            self.push()
            return
        if not any(projection.is_fresh for projection in self.network.projections):
            raise InputError("This network's weights were given, loaded or trained before, so no seed draws them.")
        self.network.redraw(seed)
        self.impose(*self._constraints)

    def constrain(self) -> None:
        """Bring the trained variables back within their bounds, after an update."""
        constraints.hold(self._bounds())

    def ranges(self) -> dict[str, tuple[float, float]]:
        """(low, high) of each trained variable that lies between two numbers, by path."""
        ends = {id(x.variable): (x.low, x.high) for x in self._bounds() if x.is_range and None not in (x.low, x.high)}
        found = {path: ends[id(variable)] for path, variable in self.variables.items() if id(variable) in ends}
        return {path: (float(low), float(high)) for path, (low, high) in found.items() if 0 < high - low < math.inf}

    def needs_calibration(self) -> bool:
        """Whether ``calibrate`` would change anything unasked."""
        net = self.network
        return net is not None and net.needs_calibration() and any(calibration.gains(net, False).values())

    def calibrate(self, batch: Batch, share: float | None = None, requested: bool = False) -> None:
        """Scale weights until each population fires on ``share`` of the steps. Unasked, only those that were drawn."""
        self.pull()
        feeds, counts = self._metered(jax.device_put(batch))
        if self.network is not None:
            feeds = calibration.gains(self.network, requested)
            share = share or self.network.calibrate
        if requested and self.graded and not feeds:
            raise InputError("There is nothing to calibrate: rate units have no share of steps on which they fire.")
        calibration.calibrate(feeds, counts, int(np.sum(batch.lengths)), share or USUAL_SHARE, requested)
        self.push()

    def mark_calibrated(self, is_calibrated: bool = True) -> None:
        """Weights that were loaded or trained are no longer calibrated unasked, until they are back at their first."""
        if self.network is not None:
            self.network.mark_calibrated(is_calibrated)

    def constants(self) -> dict[str, np.ndarray]:
        """The arrays of a user's network that are no variables, by path. They are stored with the variables."""
        return identity.arrays(self.nodes)

    def assign_constants(self, constants: Mapping[str, np.ndarray]) -> list[str]:
        """Returns the paths of those that were different."""
        if replaced := identity.assign(self.nodes, constants):
            self._replacements += 1
            self.forget()
        return replaced

    def make_room(self, saved: Mapping[str, np.ndarray]) -> None:
        """Before these values are loaded, make the variables that a Network gains as it is pruned."""
        for path in saved.keys() - self.variables.keys() if self.network else ():
            owner, _, name = path.rpartition(".")
            if name in ("mask", "recurrent_mask") and owner in self.nodes:
                setattr(self.nodes[owner], name, np.ones_like(saved[path]))

    def describe(self) -> Json:
        """The network, for a run's config.json."""
        own = description.describe(self.network) if self.network else {"class": type(self.net).__name__, "dt": self.dt}
        return own | {"identity": self.identity()}

    def expect_data_of(self, described: Json, substeps: int) -> None:
        """Take the step and the input width of a stored run, without which a user's step cannot be traced."""
        if "class" in described and described["identity"] is not None:
            self.accept_dt(described["dt"] / substeps * self.substeps)
            if self.channels_seen is None:
                self.accept_channels(described["identity"]["channels"], described["identity"]["image"])

    def identity(self) -> Json:
        """What the user's own code adds to a network's description: its numbers, and checksums of its step."""
        fingerprint = self.fingerprint()
        if self._identity is None or self._identity[0] != fingerprint:
            parameters = {name for x in self._parts() if isinstance(x, Population) for name in x.parameters}
            own: Json = {"versions": [*_VERSIONS, jnp.result_type(float).name], "cell_parameters": sorted(parameters)}
            own |= {"numbers": identity.numbers(self.nodes)}
            steps = {"step": self._step_checksum(Mode()), "training_step": self._step_checksum(Mode(training=True))}
            self._identity = self.fingerprint(), own | steps | {"channels": self.channels_seen, "image": self.image}
        return self._identity[1]

    def _parts(self) -> list[Part]:
        """Our own layers and networks among the nodes."""
        return [node for node in self.nodes.values() if isinstance(node, Part)]

    def _bounds(self) -> list[Bounds]:
        return [*(bounds for part in self._parts() for bounds in part.bounds()), *self._imposed]
