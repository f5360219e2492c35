"""A network as text: a table of its populations, and one of its projections."""

from collections.abc import Iterable, Sequence

import brainpy.math as bm
import numpy as np

from .graph import Edge, Graph
from .population import Population


def of(kind: str, graph: Graph, dt: float) -> str:
    populations = [_population(name, population, graph) for name, population in graph.populations.items()]
    projections = [_projection(edge, graph) for edge in graph.edges]
    total = sum(int(row[3]) for row in (*populations, *projections))
    return "\n\n".join(
        [
            f"{kind} of {_sides(graph.inputs)} inputs, dt={dt:g} ms, {total:,} trained parameters",
            _aligned([("population", "size", "cell", "trained", "notes"), *populations]),
            _aligned([("projection", "weights", "delay", "trained", "notes"), *projections]),
        ]
    )


def _population(name: str, population: Population, graph: Graph) -> tuple[str, ...]:
    notes = []
    if population.signs is not None:
        notes.append(f"{np.sum(population.signs > 0)} excitatory")
    if population.noise:
        notes.append(f"noise {population.noise:g}")
    notes += [f"Poisson drive of {own.sources} x {own.rate:g} Hz" for own in population.poisson]
    if name in graph.outputs:
        notes.append("output")
    trained = _trained([population.bias, *population.parameters.values()])
    return name, _sides(population.shape), type(population.cell).__name__, str(trained), ", ".join(notes)


def _projection(edge: Edge, graph: Graph) -> tuple[str, ...]:
    projection = edge.projection
    trained = _trained([projection.W, projection.delays, *projection.rule_parameters.values()])
    trained += 0 if projection.norm is None else _trained([projection.norm.scale])
    notes = [repr(relay) for relay in edge.via]
    if len(graph.populations[edge.target].cell.ports) > 1:
        notes.append(f"port {edge.port}")
    if projection.kernel is not None:
        notes.append(f"convolution with stride {_sides(projection.kernel.stride[1 - len(projection.source_shape) :])}")
    if projection.norm is not None:
        notes.append("batch norm")
    if projection.is_sparse:
        notes.append(f"{projection.W.size:,} synapses")
    if projection.mask is not None:
        masked = int(np.sum(~np.asarray(projection.mask.value)))
        notes.append(f"{masked} masked")
        trained -= masked if projection.trained else 0
    if projection.plasticity_rule is not None:
        notes.append(type(projection.plasticity_rule).__name__)
    if projection.bits:
        notes.append(f"{projection.bits} bits")
    if projection.learns_delays:
        notes.append("learned delays")
    extremes = dict.fromkeys(f"{pick(np.asarray(projection.delay)):.4g}" for pick in (np.min, np.max))
    delay = "" if list(extremes) == ["0"] else f"{'-'.join(extremes)} ms"
    weights = "identity" if projection.identity else _sides(projection.sizes)
    return f"{edge.source} -> {edge.target}", weights, delay, str(trained), ", ".join(notes)


def _trained(variables: Iterable[bm.Variable | None]) -> int:
    return sum(variable.size for variable in variables if isinstance(variable, bm.TrainVar))


def _sides(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
