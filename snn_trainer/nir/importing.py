"""From a NIR graph to a Stack."""

from typing import Any

import numpy as np

from ..cells.builtin import Spike
from ..errors import InputError, one_of, positive, warn
from ..networks import Readout, Spiking, Stack
from . import graph, wiring
from .cells import CHOICES, MS, NEURONS, TIME_CONSTANTS, NirCubaNeuron, NirNeuron, NirOutput

_ABSENT = {"v_reset": 0.0, "w_in": 1.0}  # From files older than these parameters.


def from_nir(
    path_or_graph: Any,
    *,
    dt: float,
    method: str | None = None,
    reset: str | None = None,
    surrogate: Spike | None = None,
    backend: str = "auto",
) -> Stack:
    """A trainable network whose outputs are the graph's. Its weights are never rescaled.

    Args:
        path_or_graph: a .nir file or a ``nir.NIRGraph``: a row of populations, each of which may be recurrent.
        dt: the step in ms. NIR's equations are continuous, so no file says.
        method: "euler", or "exponential", which is exact for an input that is constant within a step.
        reset: "zero", which sets the voltage to the node's ``v_reset``, or "subtract", which takes the threshold off.
            This and ``method`` default to what ``to_nir`` recorded in the graph, else to "euler" and "zero".
        surrogate: for training; ``Exponential()`` by default. Its width counts in distances from reset to threshold.
        backend: as for ``Stack``.

    Example::

        net = st.from_nir("braille.nir", dt=0.1, reset="subtract")
        spikes = net.run(inputs)
    """
    dt = positive("dt", dt)
    if surrogate is not None and (isinstance(surrogate, type) or not callable(surrogate)):
        raise InputError(f"surrogate must be a spike function, such as st.surrogates.Arctan(), not {surrogate!r}.")
    given = {"method": method, "reset": reset, "surrogate": surrogate}
    given = {name: value for name, value in given.items() if value is not None}
    for name, choices in CHOICES.items():
        one_of(name, given.get(name, choices[0]), choices)

    *populations, output = wiring.stages(graph.read(path_or_graph))
    cells = [_cell(stage.node, stage.signal.size, dt, given) for stage in populations]
    layers = [_layer(stage, cell) for stage, cell in zip(populations, cells, strict=True)]
    if not layers or output.signal.terms[output.before] is not None or output.signal.bias is not None:
        layers.append(_layer(output, NirOutput()))
    if not any(cell.spiking for cell in cells) and (idle := [name for name in given if name != "method"]):
        warn(f"The graph has no spiking neurons, so {' and '.join(idle)} can have no effect.")
    return Stack(*layers, dt=dt, backend=backend, calibrate=False)


def _cell(node: graph.Node, size: int, dt: float, given: dict[str, Any]) -> NirNeuron:
    settings = dict(given)
    for name, choices in CHOICES.items():
        recorded = settings.setdefault(name, node.metadata.get(name, choices[0]))
        if not isinstance(recorded, str) or recorded not in choices:
            raise InputError(f"The graph's metadata has {name}={recorded!r}. Give {name} as one of {choices}.")
    values: dict[str, Any] = {name: wiring.each(node, name, size, _ABSENT.get(name)) for name in NEURONS[node.type]}
    for name in (name for name in TIME_CONSTANTS if name in values):
        values[name] = values[name] * MS
        shortest = values[name].min()
        if shortest <= 0:
            raise InputError(f"The {node} has {name} = {shortest / MS:g} s, but time constants must be above 0.")
        if settings["method"] == "euler" and dt > shortest * (1 + 1e-4):
            warn(
                f"dt={dt:g} ms is longer than {name} = {shortest:g} ms in the {node}, so Euler's method overshoots. "
                'Give the dt that the network was made for, or method="exponential".'
            )
    if settings["reset"] == "subtract" and np.any(values.get("v_reset", 0)):
        raise InputError(f'The {node} resets to a v_reset other than 0, which reset="subtract" would ignore.')
    return (NirCubaNeuron if "tau_syn" in values else NirNeuron)(node=node.type, **values, **settings)


def _layer(stage: wiring.Stage, cell: NirNeuron | NirOutput) -> Spiking | Readout:
    """What the graph lacks, a bias or weights on an edge, is frozen so that training does not add it."""
    signal, own = stage.signal, stage.node.name
    weights = signal.matrix(stage.before)
    frozen = [name for name, source in (("W", stage.before), ("V", own)) if signal.terms.get(source, 0) is None]
    options: dict[str, Any] = {
        "cell": cell,
        "weights": weights,
        "bias": signal.bias,
        "frozen": frozen + ["bias"] * (signal.bias is None),
    }
    if own in signal.terms:
        return Spiking(*weights.shape, recurrent=True, recurrent_weights=signal.matrix(own), **options)
    return (Spiking if isinstance(cell, NirNeuron) and cell.spiking else Readout)(*weights.shape, **options)
