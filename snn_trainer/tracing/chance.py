"""Giving each trial of a user's network its own random draws, the same on every back end."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from ..circuit import dataflow, draws
from ..circuit.dataflow import Node
from ..circuit.draws import Moment
from .step import TracedStep

_SAMPLERS = {"uniform": draws.uniform, "normal": draws.normal}


def with_own_draws(step: TracedStep, keeps_streams: bool) -> TracedStep:
    """Draws of shape (trials, ...) from a generator become "uniform" and "normal" leaves, each with its stream.

    With ``keeps_streams``, those that a part of a Network has named take the stream that they have in its circuit.
    """
    from_generator = dataflow.descendants(step.results, step.keys)
    streams = itertools.count(2**30 if keeps_streams else 0)
    names = (node for node in dataflow.ancestors(step.results) if node.op == "name" and keeps_streams)
    named = {node.inputs[0]: int(node.params["name"][7:]) for node in names if node.params["name"][:7] == "stream "}

    def rule(node: Node, original: Node) -> Node:
        if node.op not in dataflow.DRAWS or original.inputs[0] not in from_generator:
            return node
        stream = named.get(original, next(streams))
        if node.shape[:1] != (step.trials,):
            return node
        if node.op == "_normal":
            return Node("normal", node.shape, node.dtype, value=stream, origin=node.origin)
        _, *settings = node.inputs
        dtype = settings[0].dtype if node.op == "_bernoulli" else node.dtype
        uniform = Node("uniform", node.shape, dtype, value=stream, origin=node.origin)
        return dataflow.apply(
            jnp.less if node.op == "_bernoulli" else _stretched, uniform, *settings, origin=node.origin
        )

    return step.rewritten(rule)


def shared_draws(step: TracedStep) -> list[Node]:
    """The uniform and normal draws that have no axis of trials, and so are shared by all."""
    others = [node for node in step.changing() if not node.inputs and node not in step.keys]
    from_keys = dataflow.descendants(step.results, step.keys) - dataflow.descendants(step.results, others)
    nodes = step.needed(step.results.seen)
    return [x for x in nodes if x in from_keys and x.op in ("_normal", "_uniform") and step.trials not in x.shape]


def drawn(nodes: Iterable[Node], keys: list[Node], moment: Moment) -> dict[Node, Any]:
    """The values at one step of the draws and the generators' keys among ``nodes``."""
    values = {}
    for node in nodes:
        if node.op in _SAMPLERS:
            flat = _SAMPLERS[node.op](node.value, moment, node.size // node.shape[0])
            values[node] = flat.reshape(node.shape).astype(node.dtype)
        elif node.op == "key":
            # For any other kind of draw. It follows from the seed too, but depends on a trial's company.
            words = draws.bits(2**31 + keys.index(node), moment, 2).sum(0, dtype=jnp.uint32)
            values[node] = jax.random.wrap_key_data(words, impl="threefry2x32") if dataflow.is_key(node) else words
    return values


def _stretched(uniform: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    low = low.astype(uniform.dtype)
    return uniform * (high.astype(uniform.dtype) - low) + low
