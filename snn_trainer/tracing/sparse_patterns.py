"""Sparse products that are written out: as a gather and a sum by index, or as a matrix times a constant mask."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..networks.synapses import listed
from .operations import number
from .sparse_layers import SynapseList, product
from .step import TracedStep
from .views import moved, scatter_targets

_SPREADING = ("gather", "broadcast_in_dim", "reshape", "squeeze", "transpose")


def with_listed_synapses(step: TracedStep) -> TracedStep:
    """For a step whose number of trials is the length of no other axis."""
    changing = step.changing()

    def rule(node: Node, original: Node) -> Node:
        if original not in changing:
            return node
        if node.op == "scatter-add":
            node = _summed_by_index(node, changing, step.trials) or node
        elif node.op == "dot_general" and node.inputs[1] not in changing:
            node = _masked(node) or node
        changing.add(node)
        return node

    return step.rewritten(rule)


def _masked(node: Node) -> Node | None:
    x, weights = node.inputs
    is_plain = node.params["dimension_numbers"] == (((len(x.shape) - 1,), (0,)), ((), ()))
    if not is_plain or weights.op != "mul" or len(weights.shape) != 2 or x.shape[1:-1]:
        return None
    for factor in (source for source in weights.inputs if source.shape == weights.shape):
        mask = dataflow.value_of(factor)
        if mask is not None and (wiring := listed(mask)):
            synapses = SynapseList(*wiring, [weights], lambda values, wiring=wiring: values[tuple(wiring)])
            return product(x, synapses, node.shape[-1], node)
    return None


def _summed_by_index(node: Node, changing: set[Node], trials: int) -> Node | None:
    """``start.at[receivers].add(weights * x[senders])``, in any order of its steps."""
    start, where, updates = node.inputs
    chain, x = _spread_from(updates, changing)
    is_weighted = any(link.op == "mul" for link in chain)
    if where in changing or not (is_weighted or updates.size > x.size) or node.size >= 2**24:
        return None
    if x.shape.count(trials) != 1 or node.shape.count(trials) != 1 or dataflow.value_of(where) is None:
        return None
    comes = np.arange(x.size).reshape(x.shape)
    for link in chain:
        is_moved = link.op in _SPREADING
        comes = moved(link, [comes, None][: len(link.inputs)]) if is_moved else np.broadcast_to(comes, link.shape)
    goes = scatter_targets(node)
    if comes.shape != goes.shape or (goes < 0).any():
        return None
    (sending, senders), (receiving, receivers) = _split(comes, x.shape, trials), _split(goes, node.shape, trials)
    if (
        not np.array_equal(sending, receiving)
        or (np.bincount(sending, minlength=trials) != len(sending) // trials).any()
    ):
        return None
    order = np.argsort(sending, kind="stable").reshape(trials, -1)
    if any((ends[order] != ends[order[0]]).any() for ends in (senders, receivers)):
        return None

    factors = [source for link in chain for source in link.inputs if source not in changing]

    def weights(*arrays: jax.Array) -> jax.Array:
        given = dict(zip(factors, arrays, strict=True)) | {x: jnp.ones(x.shape, x.dtype)}
        return dataflow.evaluate(updates, given).ravel()[order[0]]

    def by_trial(values: jax.Array) -> jax.Array:
        return jnp.moveaxis(values, values.shape.index(trials), 0).reshape(trials, -1)

    def added(start: jax.Array, sums: jax.Array, is_zero: bool) -> jax.Array:
        axis = node.shape.index(trials)
        sums = jnp.moveaxis(sums.reshape(jnp.moveaxis(start, axis, 0).shape), 0, axis)
        return sums if is_zero else start + sums

    synapses = SynapseList(senders[order[0]], receivers[order[0]], factors, weights)
    sums = product(dataflow.apply(by_trial, x, origin=node.origin), synapses, node.size // trials, node)
    return dataflow.apply(partial(added, is_zero=number(start) == 0), start, sums, origin=node.origin)


def _spread_from(node: Node, changing: set[Node]) -> tuple[list[Node], Node]:
    """The moves and the products by constants that lead to a node, first to last, and what they start from."""
    chain: list[Node] = []
    while node.op in (*_SPREADING, "mul", "convert_element_type"):
        sources = [source for source in node.inputs if source in changing]
        is_cast = node.op == "convert_element_type"
        if len(sources) != 1 or (is_cast and not jnp.issubdtype(node.dtype, jnp.floating)):
            break
        if node.op == "gather" and dataflow.value_of(node.inputs[1]) is None:
            break
        chain.insert(0, node)
        node = sources[0]
    return chain, node


def _split(places: np.ndarray, shape: tuple[int, ...], trials: int) -> tuple[np.ndarray, np.ndarray]:
    """Flat places in an array of this shape as their trials, and their flat places within a trial."""
    inner = int(np.prod(shape[shape.index(trials) + 1 :]))
    outer, within = np.divmod(places.ravel(), inner)
    return outer % trials, outer // trials * inner + within
