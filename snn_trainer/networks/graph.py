"""Populations and the projections between them, and how they become a Circuit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from ..backends.circuit import INPUT, Block, Circuit, Span
from ..backends.terms import Normal, Term
from ..batch import as_floats
from . import blocks
from .images import Shape
from .mode import Mode
from .part import Part
from .population import Population
from .projection import Projection
from .relays import Relay
from .scaling import Scaling

_STEP = {"update", "__call__", "reset_state", "step_run", "weights", "recurrent_weights", "transmit"}
_NEXT_RELAY = 2**20  # From the random stream of one relay to that of the next in the same row.


class Edge(NamedTuple):
    """A projection in its place."""

    projection: Projection
    source: str
    target: str
    port: str
    via: tuple[Relay, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.source}->{self.target}"


@dataclass(frozen=True)
class Graph:
    """The structure of a network. Populations step in their order.

    The population at position p draws its noise from the random stream ``2 p + 1``, and dropout on what it sends from
    ``2 p``. For the input, p is ``input_position``.
    """

    inputs: Shape
    populations: Mapping[str, Population]
    edges: tuple[Edge, ...]
    outputs: tuple[str, ...]
    output_via: tuple[Relay, ...]
    dtype: np.dtype
    input_position: int
    input_scaling: Scaling | None = None
    output_scaling: Scaling | None = None

    @classmethod
    def of_layer(cls, layer: Population, projections: Sequence[Projection], dtype: np.dtype) -> "Graph":
        """A layer by itself."""
        sources = zip(projections, (INPUT, "layer"), strict=False)
        edges = tuple(Edge(projection, source, "layer", layer.cell.ports[0]) for projection, source in sources)
        return cls(projections[0].source_shape, {"layer": layer}, edges, ("layer",), (), dtype, 1)

    @property
    def spiking(self) -> dict[str, Population]:
        return {name: population for name, population in self.populations.items() if population.spiking}

    @property
    def is_rewritten(self) -> bool:
        """Whether a subclass has changed what one of the parts does in a step, which no circuit would know."""
        return any(part.overrides() & _STEP for part in self.parts())

    def parts(self) -> list[Part]:
        relays = [relay for edge in self.edges for relay in edge.via]
        return [*self.populations.values(), *(edge.projection for edge in self.edges), *relays, *self.output_via]

    def incoming(self, name: str) -> list[Edge]:
        return [edge for edge in self.edges if edge.target == name]

    def lag(self, edge: Edge) -> int:
        order = [INPUT, *self.populations]
        return int(order.index(edge.source) >= order.index(edge.target))

    def shape(self, name: str, via: Sequence[Relay] = ()) -> Shape:
        """Of what the input or a population sends, after some relays."""
        shape = self.inputs if name == INPUT else self.populations[name].shape
        for relay in via:
            shape = relay.accept(shape)
        return shape

    def output_width(self, *names: str) -> int:
        """Of these outputs, or else of all."""
        return sum(math.prod(self.shape(name, self.output_via)) for name in names or self.outputs)

    def circuit(self, mode: Mode, gains: Any = None) -> Circuit:
        """With the present weights, each edge's times its one of ``gains`` if they are given."""
        onward: dict[str, list[Block]] = {name: [] for name in (INPUT, *self.populations)}
        terms: dict[str, dict[str, list[Term]]] = {
            name: {port: [] for port in population.cell.ports} for name, population in self.populations.items()
        }
        # Those with a lag come last, as a layer's recurrence follows its input.
        for index, edge in sorted(enumerate(self.edges), key=lambda item: self.lag(item[1])):
            signal = self._carried(index, edge, mode, onward[edge.source])
            weights = edge.projection.weights
            if gains is not None and weights is not None:
                weights *= gains[index]
            delay = self.lag(edge) + edge.projection.fixed_steps()
            terms[edge.target][edge.port].append(edge.projection.product(signal, weights, delay))
        last: list[Block] = []
        outputs = self._answers(mode, last)

        made = onward[INPUT]
        for position, (name, population) in enumerate(self.populations.items()):
            ports = list(terms[name].values())
            if mode.noisy and population.noise:
                ports[0].append(Normal(2 * position + 1, population.noise))
            made += [*self._neurons(name, ports, mode), *onward[name]]
        once = {block.outputs: block for block in (*made, *last)}  # Projections from one source may share a relay.
        recorded = [*self.spiking] if mode.record or mode.voltages else []
        recorded += [voltage_of(name) for name in self.spiking if mode.voltages]
        channels = math.prod(self.inputs)
        return Circuit(channels, tuple(once.values()), outputs, tuple(self.spiking), tuple(recorded), self.dtype.name)

    def run_by_steps(self, net: bp.DynamicalSystem, xs: Any, span: Span) -> jax.Array:
        """Whole sequences through ``net.update``, for subclasses that have rewritten a step."""
        alive = span.alive()
        state = {variable: variable.value for variable in net.vars().values() if variable.batch_axis is not None}
        net.reset(len(span.lengths))
        outputs = bm.for_loop(net.step_run, (span.moment().times, jnp.where(alive, as_floats(xs), 0)))
        for variable, value in state.items():
            variable.value = value
        return jnp.where(alive, bm.as_jax(outputs), 0)

    def _answers(self, mode: Mode, made: list[Block]) -> tuple[str, ...]:
        """The signals that are the outputs. The blocks that lead to them are added to ``made``."""
        signals = []
        first = 0
        for name in self.outputs:
            signal = self._relayed(name, self.output_via, mode, made)
            if self.output_scaling is not None:
                made.append(self.output_scaling.block(signal, slice(first, first + self.output_width(name))))
                signal = made[-1].outputs[0]
            signals.append(signal)
            first += self.output_width(name)
        return tuple(signals)

    def _neurons(self, name: str, ports: list[list[Term]], mode: Mode) -> list[Block]:
        population = self.populations[name]
        sent = f"{name}:whole" if name in mode.lesions else name
        outputs = (sent, voltage_of(name)) if mode.voltages and population.spiking else (sent,)
        block = population.block(outputs, [tuple(port) for port in ports])
        if name not in mode.lesions:
            return [block]
        return [block, blocks.scaling(name, sent, jnp.asarray(mode.lesions[name], self.dtype))]

    def _carried(self, index: int, edge: Edge, mode: Mode, made: list[Block]) -> str:
        """The signal that an edge's weights meet. The blocks that lead to it are added to ``made``."""
        signal = self._relayed(edge.source, edge.via, mode, made)
        if edge.name in mode.lesions:
            factors = jnp.asarray(mode.lesions[edge.name], self.dtype)
            made.append(blocks.scaling(f"{edge.source}:cut {index}", signal, factors))
            signal = made[-1].outputs[0]
        if (spread := edge.projection.spread(signal, mode.progress if mode.training else 1.0)) is not None:
            made.append(blocks.passing(f"{edge.source}:late {index}", spread.kernel.shape[1], spread))
            signal = made[-1].outputs[0]
        return signal

    def _relayed(self, source: str, via: Sequence[Relay], mode: Mode, made: list[Block]) -> str:
        stream = 2 * (self.input_position if source == INPUT else list(self.populations).index(source))
        signal = source
        if source == INPUT and self.input_scaling is not None:
            made.append(self.input_scaling.block(INPUT))
            signal = made[-1].outputs[0]
        for place, relay in enumerate(via):
            block = relay.block(signal, self.shape(source, via[:place]), stream, mode, self.dtype)
            if block is not None:
                made.append(block)
                signal = block.outputs[0]
                stream += _NEXT_RELAY
        return signal


def voltage_of(name: str) -> str:
    """The signal that carries a population's voltage."""
    return f"{name}:voltage"
