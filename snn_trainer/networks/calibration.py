"""Scaling what enters each spiking population until it fires at a modest rate.

Real recordings are so sparse that the usual initial weights leave a network silent, and a silent one never learns.
"""

from collections.abc import Callable
from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from ..backends.select import select
from ..backends.simulate import simulate
from ..batch import Batch, stored_inputs
from ..errors import warn
from .graph import Edge, Graph
from .mode import Mode, whole_span
from .network import USUAL_SHARE, Network

_OCTAVES = (-6.0, 12.0)  # The factors that are searched, as powers of 2,
_OCTAVES_ON_REQUEST = (-16.0, 20.0)  # and those for weights that may be on any scale.
_HALVINGS = 10

Meter = Callable[[Any, Batch], dict[str, jax.Array]]
"""From a factor on each edge, and a batch, to the share of steps on which each spiking population fires."""


def pending(net: Network, requested: bool = False) -> dict[str, list[int]]:
    """For each spiking population, the edges whose gains are scaled. Unasked, only weights that were drawn are."""
    if not requested and (net.settled or not net.calibrate):
        return {}
    graph = net.graph
    chosen = {}
    for name in graph.spiking:
        driving = [index for index, edge in enumerate(graph.edges) if edge.target == name and _drives(graph, edge)]
        forward = [index for index in driving if not graph.lag(graph.edges[index])]
        chosen[name] = [index for index in forward or driving if requested or graph.edges[index].projection.is_fresh]
    return {name: edges for name, edges in chosen.items() if edges}


def meter(net: Network) -> Meter:
    """It reads the variables afresh at each call, so it stays compiled from one calibration to the next."""

    def shares(gains: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        circuit = net.graph.circuit(Mode(), gains)
        span = whole_span(stored_inputs(batch), batch.lengths, circuit.channels)
        counts = simulate(select(net.requested_backend, circuit), circuit, stored_inputs(batch), span).counts
        return {name: count.mean(1).sum() / jnp.sum(batch.lengths) for name, count in counts.items()}

    return bm.jit(shares)


def calibrate(net: Network, shares: Meter, batch: Batch, share: float | None = None, requested: bool = False) -> None:
    graph = net.graph
    chosen = pending(net, requested)
    if not chosen:
        net.settled = True
        return
    share = share or net.calibrate or USUAL_SHARE
    batch = jax.device_put(batch)

    gains = np.ones(len(graph.edges), graph.dtype)
    # Feedback changes the rates of the populations that were scaled before it began to flow.
    has_feedback = any(graph.lag(edge) and edge.source != edge.target for edge in graph.edges)
    missed = {}
    for name in [*chosen] * (2 if has_feedback else 1):

        def too_quiet(factor: float, name: str = name) -> bool:
            gains[chosen[name]] = factor
            return bool(np.asarray(shares(gains, batch)[name]) < share)

        factor = _search(too_quiet, _OCTAVES_ON_REQUEST if requested else _OCTAVES)
        # Where no gain gives the rate, as on inputs that are all zero, an extreme one would only do harm.
        gains[chosen[name]] = factor or 1.0
        missed[name] = factor is None
    for index in (index for edges in chosen.values() for index in edges):
        projection: Any = graph.edges[index].projection
        projection.gain = np.asarray(projection.gain.value) * gains[index]
    net.settled = True
    if requested and any(missed.values()):
        names = ", ".join(name for name in missed if missed[name])
        warn(f"No scaling of its input makes {names} fire on {share:.1%} of the steps, so it is left as it was.")


def _drives(graph: Graph, edge: Edge) -> bool:
    """Whether more of this edge means more firing. A population's own recurrence is never scaled."""
    signs = edge.projection.signs
    inhibits = graph.populations[edge.target].cell.conductances.get(edge.port, 1) < 0
    return edge.projection.gain is not None and not inhibits and (signs is None or bool((signs > 0).any()))


def _search(too_quiet: Callable[[float], bool], octaves: tuple[float, float]) -> float | None:
    low, high = octaves
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if too_quiet(2**middle) else (low, middle)
    return None if low == octaves[0] or high == octaves[1] else 2**high
