"""From a NIR graph to a Stack or a Network."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from ...cells.builtin import Spike
from ...cells.imported import CHOICES, MS, NEURONS, TIME_CONSTANTS, NirCubaNeuron, NirNeuron, NirOutput
from ...circuit.geometry import Shape
from ...errors import InputError, inform, one_of, positive
from ...networks import Network, Readout, Spiking, Stack
from . import reading, wiring
from .building import NetworkBuilder, fewest
from .signals import Path

_ABSENT = {"v_reset": 0.0, "w_in": 1.0}  # From files older than these parameters.


def from_nir(
    path_or_graph: Any,
    *,
    dt: float,
    method: str | None = None,
    reset: str | None = None,
    surrogate: Spike | None = None,
    backend: str = "auto",
) -> Network:
    """A trainable network whose outputs are the graph's. Its weights are never rescaled.

    A row of dense layers becomes a ``Stack``, and any other graph a ``Network``, with the nodes' names.
    Either takes flat inputs (T, B, F), with images in the order (channel, y, x).

    Args:
        path_or_graph: a .nir file or a ``nir.NIRGraph``, with one input and one output.
        dt: the step in ms. NIR's equations are continuous, so no file says.
        method: "euler", or "exponential", which is exact for an input that is constant within a step. Euler steps
            that are longer than a time constant are taken only on request.
        reset: "zero", which sets the voltage to the node's ``v_reset``; "subtract", which takes the threshold off; or
            "sinabs", which fires and subtracts as often as it can, and keeps an IF node above minus its threshold.
            This and ``method`` default to what ``to_nir`` recorded in the graph, else to "euler" and "zero".
        surrogate: for training; ``Exponential()`` by default. Its width counts in distances from reset to threshold.
        backend: as for ``Network``.

    Example:
        >>> import nir
        >>> import numpy as np
        >>> import snn_trainer as st
        >>> neurons = nir.IF(r=np.ones(3), v_threshold=np.ones(3))
        >>> st.from_nir(nir.NIRGraph.from_list(nir.Linear(np.ones((3, 2))), neurons), dt=1000)
        Stack(Spiking(2, 3, NirNeuron), dt=1000)
    """
    dt = positive("dt", dt)
    if surrogate is not None and (isinstance(surrogate, type) or not callable(surrogate)):
        raise InputError(f"surrogate must be a spike function, such as st.surrogates.Arctan(), not {surrogate!r}.")
    given = {"method": method, "reset": reset, "surrogate": surrogate}
    given = {name: value for name, value in given.items() if value is not None}
    for name, choices in CHOICES.items():
        one_of(name, given.get(name, choices[0]), choices)

    stages = wiring.stages(reading.read(path_or_graph), dt)
    if target := stages[0].node.metadata.get("target"):
        raise InputError(f"This graph was written for {target}, in that tool's units. Export it again with no target.")
    made_for = float(stages[0].node.metadata.get("euler_dt", dt))
    if not math.isclose(dt, made_for, rel_tol=1e-6):
        raise InputError(
            f"This graph's time constants were adjusted for Euler steps of {made_for:g} ms, not dt={dt:g}. "
            f"Give dt={made_for:g}, or export it again without for_euler."
        )
    builder = NetworkBuilder(stages, dt)
    cells = [_cell(stage.node, builder.shapes[stage.node.name], dt, given) for stage in stages[1:-1]]
    if not any(cell.spiking for cell in cells) and (idle := [name for name in given if name != "method"]):
        raise InputError(f"The graph has no spiking neurons, so leave out {' and '.join(idle)}.")
    if "method" in given and all(cell.node in ("I", "IF") for cell in cells):
        inform("The graph has no time constants, so both methods give the same result.")
    if not _is_dense_row(stages):
        return builder.network(cells, backend)

    *row, (last, output) = pairwise(stages)
    layers = [_layer(before, stage, cell) for (before, stage), cell in zip(row, cells, strict=True)]
    if not layers or output.signal.paths != (Path(last.node.name),) or output.signal.bias is not None:
        layers.append(_layer(last, output, NirOutput()))
    return Stack(*layers, dt=dt, backend=backend, calibrate=False)


def _cell(node: reading.NirNode, shape: Shape, dt: float, given: dict[str, Any]) -> NirNeuron:
    settings = dict(given)
    for name, choices in CHOICES.items():
        recorded = settings.setdefault(name, node.metadata.get(name, choices[0]))
        if not isinstance(recorded, str) or recorded not in choices:
            raise InputError(f"The graph's metadata has {name}={recorded!r}. Give {name} as one of {choices}.")
    values: dict[str, Any] = {
        name: fewest(wiring.each(node, name, shape, _ABSENT.get(name)), shape) for name in NEURONS[node.type]
    }
    for name in (name for name in TIME_CONSTANTS if name in values):
        values[name] = values[name] * MS
        shortest = values[name].min()
        if shortest <= 0:
            raise InputError(f"The {node} has {name} = {shortest / MS:g} s, but time constants must be above 0.")
        if settings["method"] == "euler" and dt > shortest * (1 + 1e-4):
            fact = f"dt={dt:g} ms is longer than {name} = {shortest:g} ms in the {node}, so Euler's method overshoots."
            if "method" not in given and "method" not in node.metadata:
                raise InputError(
                    f'{fact} Give the dt that the network was made for, or method="exponential". If it was made to '
                    'overshoot, give method="euler".'
                )
            inform(fact)
    if settings["reset"] != "zero" and np.any(values.get("v_reset", 0)):
        raise InputError(
            f'The {node} resets to a v_reset other than 0, which reset="{settings["reset"]}" would ignore.'
        )
    return (NirCubaNeuron if "tau_syn" in values else NirNeuron)(node=node.type, **values, **settings)


def _is_dense_row(stages: list[wiring.Stage]) -> bool:
    """Whether each population is fed by the one before it, perhaps by itself, and by nothing but matrices."""
    return all(
        {path.source for path in stage.signal.paths} - {stage.node.name} == {before.node.name}
        and all(path.is_dense and not path.delay for path in stage.signal.paths)
        and "population" not in stage.node.metadata
        for before, stage in pairwise(stages)
    )


def _layer(before: wiring.Stage, stage: wiring.Stage, cell: NirNeuron | NirOutput) -> Spiking | Readout:
    """What the graph lacks, a bias or weights on an edge, is frozen so that training does not add it."""
    signal = stage.signal
    paths = {"W" if path.source == before.node.name else "V": path for path in signal.paths}
    weights = paths["W"].matrix(signal.size)
    frozen: list[str] = [name for name in ("W", "V") if name in paths and not paths[name].has_weights]
    if signal.bias is None:
        frozen.append("bias")
    options: dict[str, Any] = {"cell": cell, "weights": weights, "bias": signal.bias, "frozen": frozen}
    if "V" in paths:
        return Spiking(*weights.shape, recurrent=True, recurrent_weights=paths["V"].matrix(signal.size), **options)
    return (Spiking if cell.spiking else Readout)(*weights.shape, **options)
