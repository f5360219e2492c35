"""Layers in a row."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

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
from .relays import Dropout, Relay
from .scaling import ScaleAndShift


class Stack(Network):
    """A ``Network`` in a row: ``Spiking``, ``Conv``, ``SumPool``, ``Dropout`` and ``Readout`` layers.

    Its populations are the layers that hold neurons, named "layers.0" and so on.

    Args:
        dt, seed, backend, calibrate, dtype, input_scaling, output_scaling: as for ``Network``.

    >>> import snn_trainer as st
    >>> net = st.Stack(st.Conv((2, 8, 8), 4, 3, cell=st.LIF()), st.SumPool(2), st.Readout(4 * 3 * 3, 10), dt=4.0)
    >>> list(net.populations), net.layers[2].weights.shape
    (['layers.0', 'layers.2'], (36, 10))
    """

    def __init__(
        self,
        *layers: Layer | Relay,
        dt: float = 1.0,
        seed: int = 0,
        backend: str = "auto",
        calibrate: bool | float = True,
        dtype: DTypeLike = "float32",
        input_scaling: ScaleAndShift | None = None,
        output_scaling: ScaleAndShift | None = None,
    ) -> None:
        Part.__init__(self)
        _check_layers(layers)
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


def _check_layers(layers: Sequence[Any]) -> None:
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer | Relay):
            raise InputError(
                f"A Stack takes Spiking, Conv, SumPool, Dropout and Readout layers, but layer {index} is a "
                f"{type(layer).__name__}. For other layers, give the Trainer a bp.DynamicalSystem of your own."
            )


def _row(layers: Sequence[Any], dtype: np.dtype) -> Graph:
    places = [index for index, layer in enumerate(layers) if layer.projections]
    if not places:
        raise InputError("A Stack needs at least one Spiking, Conv or Readout layer.")
    inputs = layers[places[0]].projections[0].source_shape
    for relay in reversed(layers[: places[0]]):
        inputs = relay.shape_before(inputs)

    populations: dict[str, Layer] = {}
    edges = []
    source = INPUT
    shape = inputs
    via: tuple[Relay, ...] = ()
    for index, layer in enumerate(layers):
        if index not in places:
            with naming(f"Layer {index}"):
                shape = layer.accept(shape)
            via += (layer,)
            continue
        if layer.joined or any(layer is other for other in layers[:index]):
            raise InputError(f"Layer {index} is already part of a Stack. Make a new layer for each place.")
        name = f"layers.{index}"
        into, *recurrent = layer.projections
        sender = max((i for i in range(index) if not isinstance(layers[i], Dropout)), default=0)
        _check_fit(sender, shape, index, into.source_shape)
        edges.append(Edge(into, source, name, layer.cell.ports[0], via))
        edges += [Edge(projection, name, name, layer.cell.ports[0]) for projection in recurrent]
        populations[name] = layer
        source = name
        shape = layer.shape
        via = ()
    return Graph(inputs, populations, tuple(edges), (source,), via, dtype, len(layers))


def _check_fit(sender: int, sent: Shape, receiver: int, taken: Shape) -> None:
    if len(sent) == len(taken) == 3 and sent != taken:
        raise InputError(f"Layer {sender} sends images of {sent}, but layer {receiver} takes {taken}.")
    if math.prod(sent) != math.prod(taken):
        has = f"has {sent[0]} neurons" if len(sent) == 1 else f"sends {sent}, which is {math.prod(sent)} values"
        raise InputError(f"Layer {sender} {has}, but layer {receiver} takes {math.prod(taken)} inputs.")
