"""Populations and the projections between them, and how they become a Circuit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ..circuit.core import INPUT, Block, Circuit
from ..circuit.geometry import Shape
from ..circuit.terms import Route, Term
from ..errors import InputError, one_of, whole_number
from . import blocks
from .mode import Mode, product_signal, spike_signal, state_signal
from .norm import BatchNorm
from .part import Part
from .population import Population
from .projection import Projection
from .relays import Relay
from .scaling import Scaling

_STEP = {"update", "__call__", "reset_state", "step_run", "weights", "recurrent_weights", "values"}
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

    @property
    def weights_path(self) -> str:
        """Under which plastic weights are recorded."""
        return f"{self.name}.weights"


@dataclass(frozen=True)
class Graph:
    """The structure of a network. Populations step in their order.

    A population draws its noise from the random stream after that of its dropout. The input counts as being at
    ``input_position``. ``holders`` are the parts that only hold others, as a residual block does.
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
    holders: tuple[Part, ...] = ()

    @property
    def spiking(self) -> dict[str, Population]:
        return {name: population for name, population in self.populations.items() if population.spiking}

    @property
    def plastic(self) -> list[Edge]:
        return [edge for edge in self.edges if edge.projection.plasticity_rule is not None]

    @property
    def norms(self) -> dict[int, BatchNorm]:
        """By the number of their edge."""
        return {index: norm for index, edge in enumerate(self.edges) if (norm := edge.projection.norm) is not None}

    def norm_signal(self, index: int) -> str:
        return product_signal(self.edges[index].name, index)

    @property
    def is_rewritten(self) -> bool:
        """Whether a subclass has changed what one of the parts does in a step, which no circuit would know."""
        return any(part.overrides() & _STEP for part in self.parts())

    def parts(self) -> list[Part]:
        relays = [relay for edge in self.edges for relay in edge.via]
        projections = [edge.projection for edge in self.edges]
        return [*self.populations.values(), *projections, *relays, *self.output_via, *self.holders]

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

    def stream(self, name: str, via: Sequence[Relay] = ()) -> int:
        """The random stream of dropout on what the input or a population sends, after some relays."""
        position = self.input_position if name == INPUT else list(self.populations).index(name)
        return 2 * position + _NEXT_RELAY * len(via)

    def output_width(self, *names: str) -> int:
        """Of these outputs, or else of all."""
        return sum(math.prod(self.shape(name, self.output_via)) for name in names or self.outputs)

    def _product(self, index: int, term: Term, is_by_batch: bool) -> Block:
        """Sends what an edge delivers to its norm or, by the running statistics, that times the norm's factors."""
        edge = self.edges[index]
        if is_by_batch:
            return blocks.passing(self.norm_signal(index), self.populations[edge.target].size, term)
        return blocks.scaling(self.norm_signal(index), term, edge.projection.factors())

    def circuit(self, mode: Mode) -> Circuit:
        """With the present weights. Lesions and stimuli are left to ``model.interventions``."""
        onward: dict[str, list[Block]] = {name: [] for name in (INPUT, *self.populations)}
        terms: dict[str, dict[str, list[Term]]] = {
            name: {port: [] for port in population.cell.ports} for name, population in self.populations.items()
        }
        last: list[Block] = []
        products: dict[str, list[Block]] = {name: [] for name in self.populations}
        norms = self.norms
        by_batch = {index: norm for index, norm in norms.items() if mode.learns_statistics or index in mode.measured}
        # Those with a lag come last, as a layer's recurrence follows its input.
        for index, edge in sorted(enumerate(self.edges), key=lambda item: self.lag(item[1])):
            signal = self._carried(index, edge, mode, onward[edge.source])
            delay = self.lag(edge) + edge.projection.fixed_steps()
            folds_norm = edge.projection.folds_norm and index not in by_batch
            term = edge.projection.term(signal, delay, mode.sparse_below, folds_norm)
            if index in norms and not folds_norm:
                products[edge.target].append(product := self._product(index, term, index in by_batch))
                term = Route.whole(self.norm_signal(index), product.width)
            if edge.projection.plasticity_rule is not None:
                term = self._plastic(edge, term, mode, last)
            terms[edge.target][edge.port].append(term)
        outputs = self._answers(mode, last)

        made = onward[INPUT]
        for name, population in self.populations.items():
            for port, term in population.random_terms(self.stream(name) + 1, mode.noisy):
                terms[name][port].append(term)
            ports = terms[name].values()
            kept = tuple(state for state in population.cell.state if f"{name}.{state}" in mode.states)
            block = population.block(name, list(map(tuple, ports)), kept=kept)
            for edge in (self.edges[index] for index in norms if index not in by_batch):
                if edge.target == name:
                    block = _with_more_bias(block, population.cell.ports.index(edge.port), edge.projection.shifts())
            made += [*products[name], block, *onward[name]]
        once = {block.outputs: block for block in (*made, *last)}  # Projections from one source may share a relay.
        sent = {signal for signals in once for signal in signals}
        counted = tuple(spike_signal(name) if spike_signal(name) in sent else name for name in self.spiking)
        recorded = (*(counted if mode.record else ()), *map(state_signal, mode.states))
        channels = math.prod(self.inputs)
        standardised = tuple(norm.of(self.norm_signal(index)) for index, norm in by_batch.items())
        return Circuit(channels, tuple(once.values()), outputs, counted, recorded, self.dtype.name, standardised)

    def third_factor(self, edge: Edge) -> Route | None:
        """From the signal that a rule names to each of the target's neurons."""
        factor = edge.projection.plasticity_rule.third_factor  # type: ignore[union-attr]
        if factor is None:
            return None
        name: Any
        name, *index = factor if isinstance(factor, tuple | list) and len(factor) == 2 else (factor,)
        one_of("The third factor", name, [INPUT, *self.populations])
        sources, targets = math.prod(self.shape(name)), self.populations[edge.target].size
        if not index and sources == targets:
            return Route.whole(name, targets)
        place = whole_number("The index of the third factor", index[0], least=0) if index else 0
        if place >= sources or not (index or sources == 1):
            raise InputError(
                f"A third factor is one value, or one for each of the {targets} target neurons, and {name!r} has "
                f"{sources}. Choose one of them, from ({name!r}, 0) to ({name!r}, {sources - 1})."
            )
        return Route.between(name, np.full(targets, place), np.arange(targets))

    def _plastic(self, edge: Edge, product: Term, mode: Mode, made: list[Block]) -> Term:
        """The blocks of its traces are added to ``made``."""
        target = self.populations[edge.target]
        spikes = spike_signal(edge.target) if target.own_spikes() is not None else edge.target
        if (third := self.third_factor(edge)) is not None:
            third = replace(third, source=self._relayed(third.source, (), mode, made))
        term, traces = edge.projection.plastic(edge.name, product, spikes, third)
        made += traces
        return replace(term, shown=state_signal(edge.weights_path)) if edge.weights_path in mode.states else term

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

    def _carried(self, index: int, edge: Edge, mode: Mode, made: list[Block]) -> str:
        """The signal that an edge's weights meet. The blocks that lead to it are added to ``made``."""
        signal = self._relayed(edge.source, edge.via, mode, made)
        if (spread := edge.projection.spread(signal, mode.progress if mode.training else 1.0)) is not None:
            made.append(blocks.passing(f"{edge.source}:late {index}", spread.kernel.shape[1], spread))
            signal = made[-1].outputs[0]
        return signal

    def _relayed(self, source: str, via: Sequence[Relay], mode: Mode, made: list[Block]) -> str:
        signal = source
        if source == INPUT and self.input_scaling is not None:
            made.append(self.input_scaling.block(INPUT))
            signal = made[-1].outputs[0]
        for place, relay in enumerate(via):
            shape, stream = self.shape(source, via[:place]), self.stream(source, via[:place])
            if own := relay.blocks(signal, shape, stream, mode, self.dtype):
                made += own
                signal = own[-1].outputs[0]
        return signal


def _with_more_bias(block: Block, place: int, shifts: jax.Array) -> Block:
    ports = list(block.ports)
    bias = ports[place].bias
    ports[place] = replace(ports[place], bias=shifts if bias is None else bias + shifts)
    return replace(block, ports=tuple(ports))
