"""From a Stack to a NIR graph."""

import io
import os
from typing import Any

import numpy as np

from ..cells import LIF, CubaLIF, Leaky
from ..errors import InputError, require, warn
from ..files import atomic
from ..networks import Stack
from ..networks.layers import Layer as CellLayer
from .cells import MS, NEURONS, TIME_CONSTANTS, NirCubaNeuron, NirNeuron, NirOutput

# Looked up by exact type: a subclass, such as ALIF, has other equations.
_BUILT_IN = {LIF: "LIF", CubaLIF: "CubaLIF", Leaky: "LI"}
_OUR_NAMES = {"v_threshold": "threshold", "tau_mem": "tau"}
_IMPLIED = {"r": 1.0, "w_in": 1.0, "v_leak": 0.0, "v_reset": 0.0}


def to_nir(net: Stack, path: str | os.PathLike[str] | None = None, *, for_euler: bool = False) -> Any:
    """The network as a ``nir.NIRGraph``, which is also written to ``path`` if that is given.

    Time constants are in seconds and nothing depends on ``dt``. NIR has no field for the integrator or the kind of
    reset, so they go into the metadata, where ``from_nir`` finds them. Dropout and noise act only in training, and are
    left out.

    ``for_euler`` lengthens the time constants so that a tool that steps by Euler's method at ``net.dt``, as Norse and
    snnTorch do, gets exactly the decays that were trained. Such a file suits that ``dt`` alone.
    """
    nir = require("nir", "nir")
    if not isinstance(net, Stack):
        raise InputError(f"Only a Stack can be exported to NIR, not a {type(net).__name__}.")
    layers = {index: layer for index, layer in enumerate(net.layers) if isinstance(layer, CellLayer)}
    nodes: dict[str, Any] = {"input": nir.Input(np.array([layers[min(layers)].inputs]))}
    edges, settings, before = [], {}, "input"

    def append(name: str, node: Any) -> str:
        nodes[name] = node
        edges.append((before, name))
        return name

    for index, layer in layers.items():
        weights, bias = np.array(layer.weights).T.copy(), np.array(layer.bias.value)
        unbiased = "bias" in layer.frozen and not bias.any()
        before = append(f"weights{index}", nir.Linear(weights) if unbiased else nir.Affine(weights, bias))
        if type(layer.cell) is NirOutput:
            continue
        kind, values = _neurons(index, layer)
        method, step = getattr(layer.cell, "method", "exponential"), net.dt / MS
        if for_euler and method != "euler":
            method = "euler"
            values |= {name: -step / np.expm1(-step / values[name]) for name in TIME_CONSTANTS if name in values}
        before = append(f"neurons{index}", getattr(nir, kind)(**values))
        settings[before] = {"method": method}
        if "v_threshold" in values:
            settings[before]["reset"] = vars(layer.cell)["reset"]
        if layer.V is not None:  # Before the onward edge: nirtorch takes the node that it visits last as the output.
            recurrent = np.array(layer.recurrent_weights).T.copy()
            edges.append((append(f"recurrent{index}", nir.Linear(recurrent)), before))
    append("output", nir.Output(np.array([layers[max(layers)].size])))

    common = {key: value for own in reversed(settings.values()) for key, value in own.items()}
    for name, own in settings.items():
        nodes[name].metadata = {key: value for key, value in own.items() if value != common[key]}
    if subtracting := [name for name, own in settings.items() if own.get("reset") == "subtract"]:
        warn(
            f"NIR has no reset by subtraction, which {', '.join(subtracting)} use. from_nir will find it in the "
            "metadata, but other tools must be told."
        )
    graph = nir.NIRGraph(nodes, edges, metadata=common)
    if path is not None:
        # In memory first: HDF5 crashes the process when a write to disk fails.
        contents = io.BytesIO()
        nir.write(contents, graph)
        with atomic(path) as scratch:
            scratch.write_bytes(contents.getvalue())
    return graph


def _neurons(index: int, layer: CellLayer) -> tuple[str, dict[str, np.ndarray]]:
    """The type of the layer's node, and its parameters."""
    cell = layer.cell
    values = {name: np.array(variable.value, float) for name, variable in layer.parameters.items()}
    if type(cell) in (NirNeuron, NirCubaNeuron):
        kind = vars(cell)["node"]
    elif type(cell) in _BUILT_IN:
        kind = _BUILT_IN[type(cell)]
        values |= {theirs: values[ours] for theirs, ours in _OUR_NAMES.items() if ours in values}
        values |= {name: np.full(layer.size, value) for name, value in _IMPLIED.items()}
    else:
        raise InputError(
            f"Layer {index} has {type(cell).__name__} neurons, which NIR cannot express. "
            "To export a network, train it with LIF or CubaLIF cells."
        )
    # Seconds are kept as float64, from which the float32 milliseconds come back exactly.
    return kind, {name: values[name] / (MS if name in TIME_CONSTANTS else 1) for name in NEURONS[kind]}
