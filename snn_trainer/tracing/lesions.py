"""A lesion in a traced step, which means what it does in a Circuit: the neurons go on, and nothing hears of it."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..circuit.spikes import fired
from ..errors import InputError
from ..networks.mode import spike_signal
from .operations import MOVES, product_kind
from .step import TracedStep

Lesion = tuple[Node, Node | None]
"""(H,) amounts, and perhaps a (trials, 1) gate. A spike is lost if both are 1 at the step at which it is fired."""


def with_lesions(step: TracedStep, lesions: Sequence[tuple[int, Lesion]]) -> TracedStep:
    """The step without some populations' spikes, for all that reads them but the neurons' own equations."""
    by_spikes: dict[Node, tuple[int, list[Lesion]]] = {}
    for population, lesion in lesions:
        by_spikes.setdefault(fired(step.results.seen.spikes[population]), (population, []))[1].append(lesion)
    for population, own in by_spikes.values():
        step = _lesioned(step, population, own)
    return step


def _lesioned(step: TracedStep, population: int, lesions: list[Lesion]) -> TracedStep:
    earlier = []
    for amounts, gate in lesions:
        if gate is not None:
            step, gate = _remembering(step, gate)
        earlier.append((amounts, gate))
    seen = step.results.seen
    acting = {fired(seen.earlier_spikes[population]): earlier, fired(seen.spikes[population]): lesions}
    results = step.results
    sources = set(acting)
    own = _own_equations(step, sources)
    readers = []

    def heard(node: Node, original: Node) -> Node:
        if fired(original) not in sources:
            return node
        readers.append(node)
        for lesion in acting[fired(original)]:
            node = dataflow.apply(_silenced, node, *filter(None, lesion), origin=original.origin)
        return node

    def rule(node: Node, original: Node) -> Node:
        if original in own or fired(original) in sources or not sources.intersection(map(fired, original.inputs)):
            return node
        return replace(node, inputs=tuple(map(heard, node.inputs, original.inputs)))

    new = dataflow.rewrite(results, rule)
    kept = zip(step.state, new.state, results.state, strict=True)
    state = [node if leaf in own else heard(node, original) for leaf, node, original in kept]
    output = heard(new.seen.output, seen.output)
    if not readers and not step.populations[population].endswith(spike_signal("")):
        raise InputError(
            f"Nothing in the network's step reads the spikes that {step.populations[population]!r} stores, so a lesion "
            "cannot reach them. Pass on the same array that goes into its variable named spike."
        )
    spikes = list(map(heard, new.seen.spikes, seen.spikes))
    sent = new.seen._replace(output=output, spikes=spikes, states=list(map(heard, new.seen.states, seen.states)))
    return replace(step, results=new._replace(seen=sent, state=state))


def _remembering(step: TracedStep, node: Node) -> tuple[TracedStep, Node]:
    """The step with one more state, which holds what this node was a step ago."""
    leaf = dataflow.leaf("state", node)
    zeros = dataflow.apply(lambda: jnp.zeros(node.shape, node.dtype))
    results = step.results._replace(state=[*step.results.state, node], rest=[*step.results.rest, zeros])
    return replace(step, state=[*step.state, leaf], results=results), leaf


def _own_equations(step: TracedStep, spikes: set[Node]) -> set[Node]:
    """All that leads to these spikes, in this step or earlier ones, without passing from one neuron to another."""
    later = dict(zip(step.state, step.results.state, strict=True))
    others = set(map(fired, (*step.results.seen.spikes, *step.results.seen.earlier_spikes))) - spikes
    size = next(iter(spikes)).size
    found = set(spikes)
    queue = list(spikes)
    while queue:
        node = queue.pop()
        new = {x for x in ([later[node]] if node in later else node.inputs) if x.size == size and _stays(x)}
        queue += new - found - others
        found |= new - others
    return found


def _stays(node: Node) -> bool:
    return not product_kind(node) and (node.op not in MOVES or node.op in ("reshape", "squeeze", "broadcast_in_dim"))


def _silenced(spikes: jax.Array, amounts: jax.Array, gate: jax.Array | float = 1.0) -> jax.Array:
    return jnp.where((amounts * gate).reshape(-1, *spikes.shape[1:]) == 0, spikes, jnp.zeros_like(spikes))
