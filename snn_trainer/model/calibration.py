"""Scaling what enters each spiking population until it fires at a modest rate.

Real recordings are so sparse that the usual initial weights leave a network silent, and a silent one never learns.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial

import brainpy.math as bm
import jax
import numpy as np

from ..errors import warn
from ..networks import Network, Population
from ..networks.graph import Edge, Graph

Feeds = Mapping[str, list[bm.Variable]]
"""For each population, nearest to the input first, the variables that scale what drives it."""

# The factors that are searched, as powers of 2. Weights that were given may be on any scale, but the nearest factor
# that works is the safest, since extreme ones can overflow a neuron.
_OCTAVES = ((-6.0, 12.0),)
_OCTAVES_ON_REQUEST = ((-4.0, 4.0), (-10.0, 10.0), (-16.0, 20.0))
_HALVINGS = 10
_SWEEPS = 3  # Populations in a loop change each other's rates.
_NEAR = 1.25  # A rate within this factor of the aim is not searched for again.
_MISSED = 3  # Beyond this one, the user is told.


def gains(net: Network, requested: bool) -> Feeds:
    """A Network's feeds. Unasked, only weights that were drawn are scaled."""
    graph = net.graph
    feeds = {}
    for name in (name for name, population in graph.spiking.items() if fires(population)):
        scaled = [edge.projection for edge in _driving(graph, name) if requested or edge.projection.is_fresh]
        feeds[name] = [own.gain if own.norm is None else own.norm.scale for own in scaled]  # A norm would undo a gain.
    return feeds


def fires(population: Population) -> bool:
    return bool(population.cell.spiking) and not population.cell.graded


def calibrate(
    feeds: Feeds, counts: Callable[[], Mapping[str, jax.Array]], steps: int, aim: float, requested: bool
) -> None:
    """Scale the feeds until each population fires on the share ``aim`` of the steps.

    Args:
        counts: gives each population's (B, H) spikes with the present variables, in trials of so many ``steps`` in all.
    """

    latest = cache(counts)

    def share(name: str, first: list[np.ndarray] | None = None, octave: float = 0.0) -> float:
        for variable, values in zip(feeds[name], first or (), strict=False):
            variable.value = jax.device_put(values * values.dtype.type(2**octave))
            latest.cache_clear()
        return float(np.asarray(latest()[name]).mean(1).sum() / steps)

    waiting = [name for name in feeds if feeds[name]]
    for sweep in range(_SWEEPS):
        for name in list(waiting):
            if sweep and aim / _NEAR <= share(name) <= aim * _NEAR:
                continue
            scaled = partial(share, name, [np.asarray(variable.value) for variable in feeds[name]])
            octave = _search(scaled, aim, _OCTAVES_ON_REQUEST if requested else _OCTAVES)
            # Where no gain gives the rate, as on inputs that are all zero, an extreme one would only do harm.
            if not aim / _NEAR <= scaled(octave) <= aim * _NEAR:
                waiting.remove(name)
    for name in feeds if requested else ():
        if not aim / _MISSED < (found := share(name)) < aim * _MISSED:
            warn(
                f"The population {name!r} fires on {found:.2%} of the steps, and no scaling of the weights into it "
                f"gave {aim:.2%}. Check its input, its threshold and its bias."
            )


def _search(share: Callable[[float], float], aim: float, ranges: tuple[tuple[float, float], ...]) -> float:
    """The octave at which ``share`` crosses the aim, or else comes near the most that it reaches. Failing both, 0.

    Behind a norm, half of the current is negative whatever the factor, which can cap the rate below the aim.
    """
    if (octave := _crossing(share, aim, ranges)) is not None:
        return octave
    within_reach = share(ranges[0][1]) / _NEAR
    return (_crossing(share, within_reach, ranges[:1]) or 0.0) if share(0.0) < within_reach < aim else 0.0


def _crossing(share: Callable[[float], float], aim: float, ranges: tuple[tuple[float, float], ...]) -> float | None:
    """In the first range that has one."""
    for ends in ranges:
        low, high = ends
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (middle, high) if share(middle) < aim else (low, middle)
        if low != ends[0] and high != ends[1]:
            return high
    return None


def _driving(graph: Graph, name: str) -> list[Edge]:
    """The edges whose weights set a population's rate. One without any gets those of the linear layer before it."""
    if driving := [edge for edge in graph.incoming(name) if _drives(graph, edge)]:
        return [edge for edge in driving if not graph.lag(edge)] or driving
    sources = (edge.source for edge in graph.incoming(name) if edge.projection.identity and not graph.lag(edge))
    linear = (source for source in sources if source in graph.populations and source not in graph.spiking)
    return [edge for source in linear for edge in _driving(graph, source)]


def _drives(graph: Graph, edge: Edge) -> bool:
    """Whether more of this edge means more firing. Recurrence and plastic weights are never scaled."""
    signs = edge.projection.signs
    inhibits = graph.populations[edge.target].cell.conductances.get(edge.port, 1) < 0
    is_scalable = edge.projection.gain is not None and edge.projection.plasticity_rule is None
    return is_scalable and not inhibits and (signs is None or bool((signs > 0).any()))
