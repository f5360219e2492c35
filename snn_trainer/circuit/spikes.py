"""Telling which value of a traced step is its spikes."""

import jax.numpy as jnp

from . import dataflow
from .dataflow import Node
from .operations import COPIES, CUSTOM_CALLS

_CASTS = ("convert_element_type", "stop_gradient", "copy", "copy_p", "reshape")


def fired(spikes: Node) -> Node:
    """The spikes that are sent on, where they are stored in another type or shape, or as ``spikes > 0``."""
    node = _uncast(spikes)
    if node.op in ("gt", "ne") and node.inputs[1].op == "constant":
        source = _uncast(node.inputs[0])
        if source.dtype == bool or is_surrogate(source):
            return source
    return node


def is_surrogate(node: Node) -> bool:
    """Whether it is a step function with a derivative of its own."""
    if node.op in CUSTOM_CALLS and jnp.issubdtype(node.dtype, jnp.floating):
        inside = dataflow.apply(lambda *inputs: node.compute(*inputs)[node.index], *node.inputs, plain=True)
        return _uncast(inside).dtype == bool
    return node.op == "heaviside_surrogate_gradient"


def spikes_behind(output: Node) -> Node | None:
    """The spikes of which a cell's output is made, as by scaling or filtering. None unless there is just one such.

    They are a surrogate's result, times any gates such as that of a refractory period.
    """
    nodes = dataflow.ancestors(output)
    binary: set[Node] = set()
    spikes: set[Node] = set()
    for node in nodes:
        values = node.inputs[1:] if node.op == "select_n" else node.inputs
        is_gate = node.op in (*_CASTS, *COPIES, "mul", "select_n", "broadcast_in_dim") and binary.issuperset(values)
        if is_surrogate(node) or (is_gate and spikes.intersection(values)):
            spikes.add(node)
        if node in spikes or is_gate or node.dtype == bool or (node.op == "constant" and _is_flag(node.value)):
            binary.add(node)
    last = spikes - {source for node in spikes for source in node.inputs}
    counts_several = any(node.op in ("floor", "ceil") for node in nodes)
    return last.pop() if len(last) == 1 and not counts_several else None


def _is_flag(values: object) -> bool:
    return getattr(values, "size", 0) == 1 and values in (0, 1)


def _uncast(node: Node) -> Node:
    """The node that this one is a mere copy of, in another type or shape."""
    while node.op in _CASTS:
        node = node.inputs[0]
    return node
