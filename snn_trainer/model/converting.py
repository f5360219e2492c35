"""From a trained network of ReLU units to one of spiking neurons, whose rates stand for those units' values."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import brainpy.math as bm
import jax
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ..cells import IF, Leaky, ReLU
from ..circuit.core import INPUT
from ..errors import InputError, positive
from ..networks import Network, description, paths
from ..networks.graph import Graph
from ..networks.mode import Mode
from ..trials import Trials
from ..trials.access import make_batch
from .drivers import driver_for

_MOST_TRIALS = 512  # Evenly spaced ones stand for a larger set.
_BATCH = 64

Side = tuple[str, str]
"""A population's "current" or its "output"."""


def from_relu(net: Network, trials: Trials, *, percentile: float = 99.9) -> Network:
    """A spiking copy of a network of ``ReLU`` units, whose mean output over a trial comes close to the original's.

    Each ReLU becomes an ``IF`` neuron that subtracts at a spike. Its threshold is what one spike stands for, so the
    weights from it are multiplied by that. Norms are folded into the weights, and max pools go by counts. Biases gain
    half a threshold over a trial, so that counts are rounded rather than cut off. More steps come closer.

    Args:
        net: a ``Stack`` or ``Network`` without loops or delays, of ``ReLU`` and ``Leaky`` cells. Weights that were
            trained elsewhere are given as arrays, by ``weights=`` and ``bias=``.
        trials: training inputs from ``Trials.from_static``, with the steps that the copy will take.
        percentile: of a population's values above zero, the one at which its neurons fire at every step.

    Example:
        >>> import snn_trainer as st
        >>> hidden, last = st.Spiking(1, 1, st.ReLU(), weights=[[2.0]]), st.Readout(1, 1, tau=0, weights=[[3.0]])
        >>> trials = st.Trials.from_static([[1.0], [0.5]], steps=4)
        >>> spiking = st.from_relu(st.Stack(hidden, last, backend="loop"), trials, percentile=100)
        >>> st.Trainer(spiking).predict(trials)[..., 0].T.tolist()
        [[6.0, 6.0, 6.0, 6.0], [0.0, 6.0, 0.0, 6.0]]
    """
    if positive("percentile", percentile) > 100:
        raise InputError(f"percentile must be at most 100, such as 99.9, not {percentile}.")
    if not isinstance(trials, Trials) or not trials.still:
        raise InputError("from_relu sets thresholds from still inputs. Give st.Trials.from_static(images, steps=32).")
    _check_convertible(net)
    graph = net.graph
    units = _units(graph, _ceilings(net, trials, percentile))
    spiking = _spiking_twin(net)

    for edge, copy in zip(graph.edges, spiking.graph.edges, strict=True):
        if not edge.projection.identity:
            factor = units[edge.source, "output"] / units[edge.target, "current"]
            copy.projection.weights = factor * np.asarray(edge.projection.folded(edge.projection.values))
    for name, population in graph.populations.items():
        shifts = sum(np.asarray(x.projection.shifts()) for x in graph.incoming(name) if x.projection.norm is not None)
        bias = (np.asarray(population.per_neuron(population.bias.value)) + shifts) / units[name, "current"]
        twin: Any = spiking.populations[name]
        if type(population.cell) is ReLU:
            twin.threshold = threshold = units[name, "output"] / units[name, "current"]
            bias = bias + threshold / 2 / trials.steps
        twin.bias = bias.reshape(twin.bias.size, -1)[:, 0]

    factors = np.concatenate([np.full(graph.output_width(name), units[name, "output"]) for name in graph.outputs])
    if (factors != 1).any():
        scaling = net.output_scaling
        scale, shift = (1.0, 0.0) if scaling is None else (scaling.scale.value, scaling.shift.value)
        spiking.output_scaling = factors * scale, shift  # type: ignore[assignment]
    return spiking


def _check_convertible(net: object) -> None:
    if not isinstance(net, Network) or net.is_rewritten:
        raise InputError(
            "from_relu takes a plain Stack or Network. Build one of st.ReLU() cells, and give its layers the trained "
            "arrays as weights= and bias=."
        )
    cells = {name: type(population.cell) for name, population in net.populations.items()}
    for name, kind in cells.items():
        if kind not in (ReLU, Leaky):
            raise InputError(f"from_relu converts st.ReLU() cells, but {name!r} has {kind.__name__}.")
        if name not in net.outputs and kind is Leaky and net.populations[name].parameters:
            raise InputError(f"{name!r} has a memory, which only the output may have. Make it linear with tau=0.")
    if ReLU not in cells.values():
        raise InputError("from_relu has nothing to convert: the network has no st.ReLU() cells.")
    for edge in net.graph.edges:
        projection = edge.projection
        if projection.lag or np.any(projection.delay) or projection.plasticity_rule is not None:
            raise InputError(f"from_relu needs a network without loops, delays or plasticity, but {edge.name} has one.")


def _ceilings(net: Network, trials: Trials, percentile: float) -> dict[str, float]:
    """For each population of ReLU units, the value that a spike at every step stands for."""
    driver = driver_for(net)
    driver.accept_dt(trials.dt)
    outputs = bm.jit(lambda batch: driver.run(batch, Mode(record=True)).signals)
    chosen = np.unique(np.linspace(0, len(trials) - 1, _MOST_TRIALS).astype(int))
    active = defaultdict(list)
    for first in range(0, len(chosen), _BATCH):
        batch = make_batch(trials, chosen[first : first + _BATCH], size=_BATCH, steps=trials.steps, dtype=driver.dtype)
        one_step = replace(batch.with_inputs(batch.inputs[:1]), lengths=np.minimum(batch.lengths, 1))
        for name, values in jax.device_get(outputs(one_step)).items():
            active[name].append(values[values > 0])
    ceilings = {}
    for name in (name for name, population in net.populations.items() if type(population.cell) is ReLU):
        if not (values := np.concatenate(active[name])).size:
            raise InputError(f"No unit of {name!r} is ever above zero. Are the trials scaled as in its training?")
        ceilings[name] = float(np.percentile(values, percentile))
    return ceilings


def _units(graph: Graph, ceilings: dict[str, float]) -> dict[Side, float]:
    """What a value of 1 in the copy stands for. Sides that are joined without weights must agree."""
    sides = [(INPUT, "output"), *((name, side) for name in graph.populations for side in ("current", "output"))]
    joined = DisjointSet(sides)
    for name in graph.populations.keys() - ceilings.keys():
        joined.merge((name, "current"), (name, "output"))
    for edge in graph.edges:
        if edge.projection.identity:
            joined.merge((edge.source, "output"), (edge.target, "current"))
    units: dict[Side, float] = {}
    for group in joined.subsets():
        senders = sorted(name for name, side in group if side == "output" and name in ceilings)
        if senders and (INPUT, "output") in group:
            raise InputError(
                f"The input is added as it is to what {senders[0]!r} sends, and spikes have another scale. Put a "
                "layer before that shortcut, or on it."
            )
        units |= dict.fromkeys(group, max((ceilings[name] for name in senders), default=1.0))
    return units


def _spiking_twin(net: Network) -> Network:
    """The same structure and variables, with the other cells and pools, and without norms."""

    def rewritten(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(rewritten, part))
        if not isinstance(part, dict):
            return part
        if part == description.encoded(ReLU()):
            return description.encoded(IF(reset="subtract"))
        kept = {name: rewritten(value) for name, value in part.items() if name != "norm" or value != "batch"}
        return kept | {"by": "count"} if kept.get("kind") == "MaxPool" else kept

    twin = description.rebuild(rewritten(description.describe(net)) | {"calibrate": False}, net.requested_backend)
    originals = paths.variables(net)
    for path, variable in paths.variables(twin).items():
        if path in originals and variable.batch_axis is None:
            variable.value = originals[path].value
    return twin
