"""Layers in a row."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from ..circuit.core import INPUT
from ..circuit.geometry import Shape
from ..errors import InputError
from .graph import Edge, Graph
from .layers import Layer
from .network import Network, checked_dtype
from .part import FixedList, Part, naming
from .population import Population
from .projection import Projection
from .relays import Dropout, Relay
from .residual import Residual, check_layers
from .scaling import ScaleAndShift


class Stack(Network):
    """A ``Network`` in a row: ``Spiking``, ``Conv``, ``Readout``, ``Residual``, ``Dropout`` and pooling layers.

    Its populations are the layers that hold neurons, named "layers.0" and so on. A bare ``Population`` is a layer
    without weights: what comes is its current, as where a pool lies between a convolution and its neurons.

    Args:
        dt, seed, backend, calibrate, dtype, input_scaling, output_scaling: as for ``Network``.

    >>> import snn_trainer as st
    >>> net = st.Stack(st.Conv((2, 8, 8), 4, 3, cell=st.LIF()), st.SumPool(2), st.Readout(4 * 3 * 3, 10), dt=4.0)
    >>> list(net.populations), net.layers[2].weights.shape
    (['layers.0', 'layers.2'], (36, 10))
    """

    def __init__(
        self,
        *layers: Population | Relay | Residual,
        dt: float = 1.0,
        seed: int = 0,
        backend: str = "auto",
        calibrate: bool | float = True,
        dtype: DTypeLike = "float32",
        input_scaling: ScaleAndShift | None = None,
        output_scaling: ScaleAndShift | None = None,
    ) -> None:
        Part.__init__(self)
        check_layers("Stack", layers)
        graph = _row(layers, checked_dtype(dtype))
        self.layers = FixedList(layers)
        # In containers that BrainPy does not search, so that each variable has one path: its layer's.
        self.populations = MappingProxyType(graph.populations)
        self.projections = tuple(edge.projection for edge in graph.edges)
        self._assemble(graph, dt, seed, backend, calibrate, input_scaling, output_scaling)

    def __repr__(self) -> str:
        return f"Stack({', '.join(map(repr, self.layers))}, dt={self.dt:g})"

    def _step(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = layer(x)
        return x


class _End(NamedTuple):
    """What a row of layers sends: a population's output after some relays. ``sender`` is for messages."""

    source: str
    via: tuple[Relay, ...]
    shape: Shape
    sender: str


def _row(layers: Sequence[Any], dtype: np.dtype) -> Graph:
    inputs = _taken_by(layers)
    row = _RowBuilder()
    end = row.add_all(layers, "layers", _End(INPUT, (), inputs, "0"))
    position = max(len(layers), len(row.populations))
    edges, holders = tuple(row.edges), tuple(row.residuals)
    return Graph(inputs, row.populations, edges, (end.source,), end.via, dtype, position, holders=holders)


def _taken_by(layers: Sequence[Any]) -> Shape:
    first, *others = layers
    if isinstance(first, Relay):
        return first.shape_before(_taken_by(others))
    if isinstance(first, Residual):
        return _taken_by(first.layers)
    return first.projections[0].source_shape if isinstance(first, Layer) else first.shape


class _RowBuilder:
    """Collects the populations and the edges of layers, in the order in which they step."""

    def __init__(self) -> None:
        self.populations: dict[str, Population] = {}
        self.edges: list[Edge] = []
        self.residuals: list[Residual] = []

    def add_all(self, layers: Sequence[Any], path: str, end: _End) -> _End:
        for index, layer in enumerate(layers):
            name = f"{path}.{index}"
            if isinstance(layer, Relay):
                with naming(f"Layer {_number(name)}"):
                    shape = layer.accept(end.shape)
                sender = end.sender if isinstance(layer, Dropout) else _number(name)
                end = _End(end.source, (*end.via, layer), shape, sender)
            else:
                end = (self._add_residual if isinstance(layer, Residual) else self._add_layer)(layer, name, end)
        return end

    def _add_layer(self, layer: Population, name: str, end: _End) -> _End:
        if layer.joined or any(layer is other for other in self.populations.values()):
            raise InputError(f"Layer {_number(name)} is already part of a Stack. Make a new layer for each place.")
        self.populations[name] = layer
        if isinstance(layer, Layer):
            into, *recurrent = layer.projections
            _check_fit(end.sender, end.shape, _number(name), into.source_shape)
            self.edges.append(Edge(into, end.source, name, layer.cell.ports[0], end.via))
            self.edges += [Edge(projection, name, name, layer.cell.ports[0]) for projection in recurrent]
        else:
            _check_fit(end.sender, end.shape, _number(name), layer.shape)
            self._add_identity(end, name)
        return _End(name, (), layer.shape, _number(name))

    def _add_residual(self, block: Residual, name: str, start: _End) -> _End:
        self.residuals.append(block)
        skipped = start if block.shortcut is None else self._add_layer(block.shortcut, f"{name}.shortcut", start)
        end = self.add_all(block.layers, f"{name}.layers", start)
        if not _fits(skipped.shape, end.shape):
            raise InputError(
                f"The layers of Residual {_number(name)} send {end.shape}, to which its shortcut cannot add "
                f'{skipped.shape}. Keep the shape, as with padding="same", or give shortcut= a layer that changes it.'
            )
        if block.sum is not None:
            self.populations[name] = block.sum
            self._add_identity(end, name)
            end = _End(name, (), end.shape, _number(name))
        self._add_identity(skipped, end.source)
        return end

    def _add_identity(self, end: _End, target: str) -> None:
        population = self.populations[target]
        projection = Projection(end.source, target, identity=True)
        projection.attach(end.shape, population.shape)
        self.edges.append(Edge(projection, end.source, target, population.cell.ports[0], end.via))


def _number(name: str) -> str:
    return name.replace("layers.", "")


def _fits(sent: Shape, taken: Shape) -> bool:
    return sent == taken or (min(len(sent), len(taken)) == 1 and math.prod(sent) == math.prod(taken))


def _check_fit(sender: str, sent: Shape, receiver: str, taken: Shape) -> None:
    if len(sent) == len(taken) > 1 and sent != taken:
        raise InputError(f"Layer {sender} sends images of {sent}, but layer {receiver} takes {taken}.")
    if math.prod(sent) != math.prod(taken):
        has = f"has {sent[0]} neurons" if len(sent) == 1 else f"sends {sent}, which is {math.prod(sent)} values"
        raise InputError(f"Layer {sender} {has}, but layer {receiver} takes {math.prod(taken)} inputs.")
