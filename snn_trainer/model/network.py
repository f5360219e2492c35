"""The driver of a Network or a Stack, which runs the Circuit that the network makes of itself."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import brainpy.math as bm
import brainstate
import jax
import numpy as np

from .. import fingerprints, process
from ..backends import eprop
from ..backends.packing import packed
from ..backends.packs import PackedVariables
from ..backends.pieces import Statistics, run_in_pieces
from ..backends.select import Backend, select
from ..backends.simulate import simulate
from ..backends.stream import Streamed
from ..batch import Batch, Inputs
from ..circuit.core import Circuit, Signals, Span, Trace
from ..circuit.named_state import Names, Place, leaves_of, whole
from ..errors import InputError
from ..networks import Network, paths
from ..networks.blocks import is_built_in
from ..networks.mode import Mode, owner
from ..networks.part import is_ours
from ..networks.rules import SynapseStep, trace_signal
from ..networks.synapses import DENSEST_LISTED
from . import identity
from .calibration import Feeds
from .driver import Driver, Meter
from .interventions import intervened
from .substeps import refined

_DENSEST_FOR_XLA = 0.01  # Of a masked matrix that is run as a list. XLA visits the synapses of silent neurons too.


class NetworkDriver(Driver):
    """Runs a Network in which no subclass has rewritten a step.

    >>> import snn_trainer as st
    >>> NetworkDriver(st.Stack(st.Spiking(3, 4, st.LIF())), substeps=1).ranges()
    {'layers.0.parameters.tau': (5.0, 25.0)}
    """

    net: Network

    def __init__(self, net: Network, substeps: int) -> None:
        super().__init__(net, substeps)
        self.nodes = {path: part for path, part in paths.parts(net).items() if isinstance(part, bm.BrainPyObject)}
        self.populations = net.populations
        self.spiking = net.graph.spiking
        self.voltages = {name: f"{name}.{population.voltage_name}" for name, population in self.spiking.items()}
        self._places = {
            f"{name}.{state}": (name, place)
            for name, population in net.populations.items()
            for place, state in enumerate(population.cell.state)
        }
        self.transient = []
        self.width = net.graph.output_width()
        self._meter: tuple[Any, Any] = None, None  # What was compiled for calibration, after its fingerprint.
        self._measured: tuple[int, ...] = ()

    @property
    def requested(self) -> str:  # type: ignore[override]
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

    @property
    def states(self) -> dict[str, int]:
        return {path: self.populations[name].size for path, (name, _) in self._places.items()}

    def circuit(self, mode: Mode) -> Circuit:
        if self.net.is_rewritten:
            raise InputError("The network was given a hook of BrainPy's after this Trainer was made. Make a new one.")
        return intervened(self.net.graph.circuit(mode), mode.interventions, self._places)

    def _quickest(self, mode: Mode) -> Circuit:
        """The circuit in which each masked matrix has the form that the back end runs faster."""
        if not any(projection.unmasked(1.0) for projection in self.net.projections):
            return self.circuit(mode)
        is_fused = process.platform() == "cpu" and self.backend().name == "native"
        return self.circuit(replace(mode, sparse_below=DENSEST_LISTED if is_fused else _DENSEST_FOR_XLA))

    def _streamed(self, mode: Mode, known: dict) -> Callable[[tuple[int, ...]], Streamed]:
        circuit = self._quickest(mode)
        structure = self.requested, jax.tree.structure(circuit)
        if structure not in known:
            known[structure] = select(self.requested, circuit).name
        # A population comes before any pool with a state that bears its name.
        blocks = {owner(block.outputs[0]): i for i, block in reversed(list(enumerate(circuit.blocks))) if block.rest}
        places = {path: (blocks[name], place) for path, (name, place) in self._places.items()}
        streamed = Streamed.of(known[structure], circuit, places)
        return lambda _: streamed._replace(names=streamed.names | self._plastic_names(circuit))

    def _plastic_names(self, circuit: Circuit) -> Names:
        """Where each plastic projection's weights and traces lie in the circuit's state."""
        leaves: Any = leaves_of(circuit)
        names: Names = {}
        for edge in self.net.graph.plastic:
            path = edge.weights_path
            rule: Any = edge.projection.plasticity_rule
            for block, own in zip(circuit.blocks, leaves.blocks, strict=True):
                for side, traces in (("pre", rule.pre_traces), ("post", rule.post_traces)):
                    found = (name for name in traces if trace_signal(edge.name, side, name) in block.outputs)
                    names |= {
                        f"{edge.name}.{x}": whole(leaf, 0, block.width) for x, leaf in zip(found, own, strict=False)
                    }
                for term, leaf in zip(block.stateful(), own[len(block.rest) :], strict=True):
                    if getattr(term, "name", None) == edge.name:
                        synapses = np.arange(self.state_size(path))
                        for i, name in enumerate(["weights", *rule.synapse_traces]):
                            names[f"{edge.name}.{name}"] = (
                                len(synapses),
                                [Place(leaf, 0, synapses + i * len(synapses), synapses)],
                            )
        return names

    def accept_channels(self, channels: int, image: Sequence[int] | None = None) -> None:
        if process.platform() != "cpu":
            self.backend()  # Before anything is traced, so that the kernels' check sees the real constants.

    def fingerprint(self) -> Any:
        return [part.revision() for part in (self.net, *self.net.graph.parts())]

    def rehearse(self) -> Hashable:
        graph = self.net.graph
        if all(is_ours(type(part)) for part in (*graph.parts(), *self._rules())) and all(
            is_built_in(x.cell) for x in graph.populations.values()
        ):
            return None
        circuit = partial(graph.circuit, Mode(training=True))
        return jax.tree.structure(jax.eval_shape(circuit)), fingerprints.of_trace(circuit)

    def check_rule(self, mode: Mode) -> None:
        if mode.rule == "eprop":
            if mode.chunking.remat or mode.chunking.truncate:
                raise InputError(
                    'remat and truncate shorten a backward pass, and rule="eprop" makes none. Leave them out.'
                )
            eprop.check(jax.eval_shape(lambda: self.circuit(mode)))

    def _step_checksum(self, mode: Mode) -> str | None:
        own = [population for population in self.net.populations.values() if not is_built_in(population.cell)]
        steps = [fingerprints.of_trace(population.try_step)[0] for population in own]
        steps += [SynapseStep.of(rule).identity[1] for rule in self._rules() if not is_ours(type(rule))]  # type: ignore[index]
        return identity.checksum(steps) if steps else None

    def _rules(self) -> list[Any]:
        return [edge.projection.plasticity_rule for edge in self.net.graph.plastic]

    def _network_dt(self) -> float:
        return self.net.dt

    def _backend(self) -> Backend:
        return self.net.selected_backend()

    def _run(self, inputs: Inputs, span: Span, mode: Mode) -> Trace:
        trace, statistics = self._run_and_measure(inputs, span, mode)
        for index in statistics if mode.learns_statistics else ():
            self.net.graph.norms[index].follow(statistics[index])
        return trace

    def _run_and_measure(self, inputs: Inputs, span: Span, mode: Mode) -> tuple[Trace, dict[int, Statistics]]:
        """With the statistics of each norm that goes by the batch's, by its projection's number."""
        self.net.check_inputs((*inputs.shape[:2], inputs.shape[2] - mode.gates))
        circuit = self._quickest(mode)
        backend = select(self.requested, circuit)
        if mode.learner is not None:
            return mode.learner(backend, circuit, inputs, span), {}
        if mode.rule == "eprop":
            return simulate(eprop.on(backend), circuit, inputs, span, mesh=mode.mesh), {}
        run = partial(simulate, backend, chunking=mode.chunking, mesh=mode.mesh, keeps_state=False)
        trace, found = run_in_pieces(run, circuit, inputs, span, isolates_channels=backend.run_from_rest is not None)
        signals = {index: self.net.graph.norm_signal(index) for index in self.net.graph.norms}
        return trace, {index: found[signal] for index, signal in signals.items() if signal in found}

    def calibrate(self, batch: Batch, share: float | None = None, requested: bool = False) -> None:
        """The norms that may be rescaled go by this batch's statistics meanwhile, and keep those."""
        graph = self.net.graph
        self._measured = tuple(i for i in graph.norms if requested or graph.edges[i].projection.is_fresh)
        super().calibrate(batch, share, requested)
        for index, statistics in self._meter[1](batch)[1].items() if self._measured else ():
            graph.norms[index].start_from(statistics)

    def _metered(self, batch: Batch) -> tuple[Feeds, Meter]:
        mode = Mode(measured=self._measured)

        def meter(batch: Batch) -> tuple[Signals, dict[int, Statistics]]:
            trace, statistics = self._run_and_measure(*refined(batch, mode, self.substeps))
            return self._by_population(trace, mode).counts, statistics

        fingerprint = self.fingerprint(), self.rehearse(), mode, jax.tree.flatten(jax.tree.map(jax.typeof, batch))
        if self._meter[0] != fingerprint:
            self._meter = fingerprint, _reading_variables(meter, batch)
        return {}, lambda: self._meter[1](batch)[0]


def _reading_variables(function: Callable[[Batch], Any], like: Batch) -> Callable[[Batch], Any]:
    """``bm.jit`` for a function that assigns no variable. It is quicker to compile, and to call."""
    traced = brainstate.transform.StatefulFunction(function).make_jaxpr(like)
    read = PackedVariables(list(traced.get_states(like)))
    call = jax.jit(packed(lambda values, batch: traced.jaxpr_call(read.packs.unpack(values), batch)[1]))
    return lambda batch: call(read.values(), batch)
