"""Which trained weights drive each population of a user's network, and so are scaled to calibrate it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..circuit.spikes import fired, is_surrogate
from .operations import MOVES, product_kind
from .step import TracedStep
from .views import moved_inputs

_INPUT = -1


def with_all_spikes(step: TracedStep) -> TracedStep:
    """Whatever passes through a surrogate is a population too, though no variable named ``spike`` holds it."""
    seen = step.results.seen
    nodes = dataflow.ancestors(step.results)
    products = [node for node in nodes if product_kind(node)]
    unnamed = step.changing().difference(dataflow.ancestors([seen.spikes, seen.earlier_spikes], until=products))
    found = [node for node in nodes if node in unnamed and is_surrogate(node)]
    spikes = [dataflow.apply(lambda x: x.reshape(step.trials, -1), node, origin=node.origin) for node in found]
    names = (*step.populations, *(f"#{i} at {dataflow.place(node)}" for i, node in enumerate(found, 1)))
    seen = seen._replace(spikes=[*seen.spikes, *spikes])
    return replace(step, results=step.results._replace(seen=seen), populations=names)


def feeds(step: TracedStep, trained: Collection[int]) -> dict[str, list[int]]:
    """Places among the step's weights, by population, nearest to the input first. Feedback and recurrence have none."""
    changing = step.changing()
    seen = step.results.seen
    senders = _senders(step)
    upstream = partial(_upstream, step, changing)
    sources: list[dict[Node, set[int]]] = []
    for spikes in seen.spikes:
        ends = upstream(fired(spikes).inputs, lambda node: node in senders or bool(product_kind(node)))
        products = [node for node in ends if product_kind(node) and node not in senders]
        sources.append({node: {senders[x] for x in upstream([node], senders.__contains__)} for node in products})

    found: dict[str, list[int]] = {}
    reached = {_INPUT}
    taken: set[int] = set()
    while nearest := [
        i for i, own in enumerate(sources) if i not in reached and any(x & reached for x in own.values())
    ]:
        for i in nearest:
            products = [node for node, origins in sources[i].items() if origins & reached]
            weights = {k for node in products for k in _weights_of(node, step, changing, trained)} - taken
            found[step.populations[i]] = sorted(weights)
            taken |= weights
        reached.update(nearest)
    return found | {name: [] for name in step.populations if name not in found}


def fed_by(step: TracedStep, population: int, trained: Collection[int]) -> list[int]:
    """The places of the weights that are the first to meet a population's spikes."""
    changing = step.changing()
    senders = _senders(step)
    found = []
    for product in filter(product_kind, changing):
        ends = _upstream(step, changing, product.inputs, lambda node: node in senders or bool(product_kind(node)))
        if population in map(senders.get, ends):
            found += _weights_of(product, step, changing, trained)
    return sorted(found)


def returns_spikes(step: TracedStep) -> bool:
    """Whether the output only repeats some of the populations' spikes, or any other flags."""
    senders = _senders(step)
    ends = [step.results.seen.output]
    while ends:
        node = ends.pop()
        if node.dtype == bool or senders.get(fired(node), _INPUT) != _INPUT:
            continue
        if node.op not in (*MOVES, "convert_element_type"):
            return False
        ends += filter(None, moved_inputs(node)) if node.op in MOVES else node.inputs
    return True


def _senders(step: TracedStep) -> dict[Node, int]:
    seen = step.results.seen
    spikes = {fired(node): i for nodes in (seen.earlier_spikes, seen.spikes) for i, node in enumerate(nodes)}
    return spikes | {step.input: _INPUT}


def _upstream(step: TracedStep, changing: set[Node], start: Sequence[Node], stop: Callable[[Node], bool]) -> list[Node]:
    """Where the walk back from ``start``, through earlier steps too, comes to a stop."""
    later = dict(zip(step.state, step.results.state, strict=True))
    found = set(start)
    queue = list(start)
    while queue:
        node = queue.pop()
        if not stop(node):
            new = changing.intersection([later[node]] if node in later else node.inputs) - found
            found |= new
            queue += new
    return [node for node in dataflow.ancestors(list(found)) if node in found and stop(node)]


def _weights_of(product: Node, step: TracedStep, changing: set[Node], trained: Collection[int]) -> list[int]:
    """The train vars that scale a product: those as large as its matrix, or else one factor of it."""
    for matrix in (node for node in product.inputs if node not in changing):
        nodes = dataflow.ancestors(matrix)
        used = [k for k in trained if step.weights[k] in nodes]
        return [k for k in used if step.weights[k].size == matrix.size] or used[:1]
    return []
