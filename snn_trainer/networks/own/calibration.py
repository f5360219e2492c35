"""Scaling the weights into each population of a user's network, until it fires at a working rate."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...backends.circuit import Span
from ...errors import InputError, warn
from ..mode import Mode
from . import graph, loop
from .graph import Node
from .operations import PRODUCTS
from .step import Step, fired, is_surrogate

_OCTAVES = 16  # How far a gain may go from 1, in powers of 2.
_STRIDE = 2
_HALVINGS = 7
_SWEEPS = 3  # Populations in a loop change each other's rates.
_NEAR = 1.25  # A rate within this factor of the aim is left alone.
_MISSED = 3  # Beyond this one, the user is told.
_INPUT = -1


class Feed(NamedTuple):
    """A population, and the step's weights that bring it signals from nearer to the input."""

    population: int
    weights: list[int]


def calibrate(
    step: Step,
    weights: Sequence[jax.Array],
    trained: Collection[int],
    inputs: jax.Array,
    span: Span,
    aim: float,
) -> dict[int, float]:
    """Factors on some of the step's ``weights``, with which each population fires on the share ``aim`` of all steps."""
    step = _with_all_spikes(step)
    spikes = step.results.seen.spikes
    if not spikes:
        raise InputError(
            "There is nothing to calibrate: no layer has a variable named spike, and no surrogate is used."
        )
    feeds = _feeds(step, trained)
    scaled = {i for feed in feeds for i in feed.weights}

    @jax.jit
    def rates(factors: jax.Array, weights: Sequence[jax.Array], inputs: jax.Array) -> jax.Array:
        weights = [
            values * factors[i].astype(values.dtype) if i in scaled else values for i, values in enumerate(weights)
        ]
        counts = loop.run_step(step, weights, inputs, span, Mode())[1].counts
        return jnp.stack([count.mean(1).sum() for count in counts]) / span.lengths.sum()

    def shares(factors: np.ndarray) -> np.ndarray:
        return np.asarray(rates(factors, weights, inputs))

    factors = _gains(shares, feeds, len(weights), aim)
    for i, share in enumerate(shares(factors)):
        if not aim / _MISSED < share < aim * _MISSED:
            name = repr(step.populations[i]) if i < len(step.populations) else f"at {graph.place(spikes[i])}"
            warn(
                f"The population {name} fires on {share:.2%} of the steps, and no scaling of the trained weights into "
                f"it gave {aim:.2%}. Check its input, its threshold and its bias."
            )
    return {i: float(factors[i]) for i in scaled if factors[i] != 1}


def _with_all_spikes(step: Step) -> Step:
    """Whatever passes through a surrogate is a population too, though no variable named ``spike`` holds it."""
    seen = step.results.seen
    nodes = graph.ancestors(step.results)
    products = [node for node in nodes if node.op in PRODUCTS]
    unnamed = step.changing().difference(graph.ancestors([seen.spikes, seen.earlier_spikes], until=products))
    found = [node for node in nodes if node in unnamed and is_surrogate(node)]
    spikes = [graph.apply(lambda x: x.reshape(step.trials, -1), node, origin=node.origin) for node in found]
    return replace(step, results=step.results._replace(seen=seen._replace(spikes=[*seen.spikes, *spikes])))


def _feeds(step: Step, trained: Collection[int]) -> list[Feed]:
    """For each population, nearest to the input first. Recurrent and feedback weights are in none."""
    changing = step.changing()
    seen = step.results.seen
    senders = {fired(node): i for nodes in (seen.earlier_spikes, seen.spikes) for i, node in enumerate(nodes)}
    senders[step.input] = _INPUT
    later = dict(zip(step.state, step.results.state, strict=True))

    def upstream(start: Sequence[Node], stop: Callable[[Node], bool]) -> list[Node]:
        """Where the walk back from ``start``, through earlier steps too, comes to a stop."""
        found = set(start)
        queue = list(start)
        while queue:
            node = queue.pop()
            if not stop(node):
                new = changing.intersection([later[node]] if node in later else node.inputs) - found
                found |= new
                queue += new
        return [node for node in graph.ancestors(list(found)) if node in found and stop(node)]

    sources: list[dict[Node, set[int]]] = []
    for spikes in seen.spikes:
        ends = upstream(fired(spikes).inputs, lambda node: node in senders or node.op in PRODUCTS)
        products = [node for node in ends if node.op in PRODUCTS and node not in senders]
        sources.append({node: {senders[x] for x in upstream([node], senders.__contains__)} for node in products})

    found: list[Feed] = []
    reached = {_INPUT}
    taken: set[int] = set()
    while nearest := [
        i for i, own in enumerate(sources) if i not in reached and any(x & reached for x in own.values())
    ]:
        for i in nearest:
            products = [node for node, origins in sources[i].items() if origins & reached]
            weights = {k for node in products for k in _weights_of(node, step, changing, trained)} - taken
            found.append(Feed(i, sorted(weights)))
            taken |= weights
        reached.update(nearest)
    return found + [Feed(i, []) for i in range(len(sources)) if i not in reached]


def _gains(shares: Callable[[np.ndarray], np.ndarray], feeds: Sequence[Feed], count: int, aim: float) -> np.ndarray:
    """Factors on the ``count`` weights. ``shares`` gives each population's share of steps with a spike, for such."""
    factors = np.ones(count, np.float32)
    for _ in range(_SWEEPS):
        before = factors.copy()
        for population, weights in feeds:

            def share(octave: float, population: int = population, weights: list[int] = weights) -> float:
                tried = factors.copy()
                tried[weights] *= 2**octave
                return float(shares(tried)[population])

            if weights:
                factors[weights] *= 2 ** _octave(share, aim)
        if np.array_equal(factors, before):
            break
    return factors


def _octave(share: Callable[[float], float], aim: float) -> float:
    """Where ``share`` crosses the aim, searching outwards from 0. If it never does, 0."""
    first = share(0)
    if aim / _NEAR <= first <= aim * _NEAR:
        return 0
    direction = _STRIDE if first < aim else -_STRIDE
    for far in range(direction, direction * (_OCTAVES // _STRIDE + 1), direction):
        if (share(far) < aim) != (first < aim):
            low, high = sorted((float(far), float(far - direction)))
            for _ in range(_HALVINGS):
                middle = (low + high) / 2
                low, high = (middle, high) if share(middle) < aim else (low, middle)
            return high
    return 0


def _weights_of(product: Node, step: Step, changing: set[Node], trained: Collection[int]) -> list[int]:
    """The train vars that scale a product: those as large as its matrix, or else one factor of it."""
    for matrix in set(product.inputs) - changing:
        nodes = graph.ancestors(matrix)
        used = [k for k in trained if step.weights[k] in nodes]
        return [k for k in used if step.weights[k].size == matrix.size] or used[:1]
    return []
