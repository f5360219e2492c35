"""Rewriting a step in fewer kinds of operation: elementwise ones, moves, sums and products."""

import itertools
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from . import graph
from .graph import Node
from .operations import COPIES, number, refusal
from .step import Step

_LINEAR = COPIES | {"add", "add_any", "sub", "neg", "convert_element_type", "broadcast_in_dim"}
_NEUTRAL = {"add": 0, "add_any": 0, "sub": 0, "mul": 1, "div": 1}
_LONGEST_SCAN = 32  # An inner loop of up to this many turns is written out.
_LARGEST_WINDOW = 64


def lowered(step: Step) -> Step:
    # A branch or an inner loop may hold more of the same, so go on until nothing changes.
    while True:
        simpler = step.rewritten(_Lowering(step))
        if set(jax.tree.leaves(simpler.results)) == set(jax.tree.leaves(step.results)):
            return step
        step = simpler


@jax.custom_jvp
def sloped(value: jax.Array, *pairs: jax.Array) -> jax.Array:
    """``value``, with a given derivative: ``pairs`` holds each argument, then the slope with respect to it."""
    return value


@sloped.defjvp
def _sloped_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    terms = (slope * tangent for slope, tangent in zip(primals[2::2], tangents[1::2], strict=True))
    return primals[0], reduce(jnp.add, terms)


class _Lowering:
    def __init__(self, step: Step) -> None:
        self._changing = step.changing()
        self._trained = graph.descendants(step.results, step.weights)
        others = [node for node in self._changing if not node.inputs and node is not step.time]
        self._per_trial = graph.descendants(step.results, others)
        self._opened: dict[Any, list[Node]] = {}

    def __call__(self, node: Node, original: Node) -> Node:
        if node.op in COPIES:
            return node.inputs[node.index]
        if original not in self._changing or (node.equation and node.equation.effects):
            return node
        if node.op in ("custom_jvp_call", "custom_vjp_call"):
            return self._with_slopes(node, original)
        if node.op == "cond" or (node.op == "scan" and node.params["length"] <= _LONGEST_SCAN):
            call = (id(node.equation), node.inputs)
            if call not in self._opened:
                opened = _both_branches if node.op == "cond" else _unrolled
                self._opened[call] = graph.apply(partial(opened, node), *node.inputs, origin=node.origin)
            return self._opened[call][node.index]
        if node.op in ("reduce_window_sum", "reduce_window_max"):
            return graph.apply(partial(_pooled, node), *node.inputs, origin=node.origin)
        if (same := _unchanged_operand(node)) is not None:
            return same
        # A time is divided exactly, because it is often compared or rounded next.
        by_constant = node.op == "div" and original.inputs[1] not in self._changing and original in self._per_trial
        if by_constant and jnp.issubdtype(node.dtype, jnp.floating):
            return graph.apply(lambda x, divisor: x * (1 / divisor), *node.inputs, origin=node.origin)
        return node

    def _with_slopes(self, node: Node, original: Node) -> Node:
        """A function with a derivative of its own, such as a surrogate, as plain operations and one ``sloped``."""

        def inline(function: Any, *more: Node) -> Node:
            return graph.apply(function, *node.inputs, *more, origin=node.origin, plain=True)

        value = inline(lambda *inputs: node.compute(*inputs)[node.index])
        if not jnp.issubdtype(node.dtype, jnp.floating):
            return value
        pairs = []
        for i, (argument, before) in enumerate(zip(node.inputs, original.inputs, strict=True)):
            if jnp.issubdtype(argument.dtype, jnp.floating) and (before in self._changing or before in self._trained):
                like = argument if node.op == "custom_jvp_call" else node
                ones = graph.apply(partial(jnp.ones, like.shape, like.dtype))
                slope = inline(partial(_derivative, node, i), ones)
                if slope.shape != node.shape or not _is_proportional(slope, ones, node.inputs):
                    raise refusal(node, "has a derivative of its own that is not one slope for each neuron")
                pairs += [argument, slope]
        if not pairs:
            return graph.apply(jax.lax.stop_gradient, value)
        return Node("sloped", node.shape, node.dtype, (value, *pairs), sloped, origin=node.origin)


def _derivative(node: Node, i: int, *arrays: jax.Array) -> jax.Array:
    *inputs, ones = arrays

    def function(argument: jax.Array) -> jax.Array:
        return node.compute(*inputs[:i], argument, *inputs[i + 1 :])[node.index]

    if node.op == "custom_jvp_call":
        return jax.jvp(function, (inputs[i],), (ones,))[1]
    return jax.vjp(function, inputs[i])[1](ones)[0]


def _is_proportional(slope: Node, ones: Node, inputs: tuple[Node, ...]) -> bool:
    """Whether each element of ``slope`` is a multiple of the same element of ``ones``."""
    reached = {ones}
    for node in graph.ancestors(slope, until=[*inputs, ones]):
        flags = [source in reached for source in node.inputs]
        if any(flags):
            reached.add(node)
            is_factor = (node.op == "mul" and not all(flags)) or (node.op == "div" and not flags[1])
            if not (node.op in _LINEAR or is_factor or (node.op == "select_n" and not flags[0])):
                return False
    return True


def _both_branches(node: Node, which: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    first, *others = (jaxpr_as_fun(branch)(*operands) for branch in node.params["branches"])
    for i, results in enumerate(others, 1):
        first = [jnp.where(which == i, new, old) for new, old in zip(results, first, strict=True)]
    return first


def _unrolled(node: Node, *operands: jax.Array) -> list[jax.Array]:
    body = node.params["jaxpr"]
    assert node.equation is not None
    # What is scanned over, and what is stacked, has one more axis outside the body than inside.
    scanned = [array.ndim > aval.ndim for array, aval in zip(operands, body.in_avals, strict=True)]
    results: list[Any] = node.equation.outvars
    carried = sum(outer.aval.ndim == inner.ndim for outer, inner in zip(results, body.out_avals, strict=True))
    fixed = scanned.count(False) - carried
    carry = list(operands[fixed : fixed + carried])
    order = slice(None, None, -1 if node.params["reverse"] else 1)
    kept = []
    for turn in range(node.params["length"])[order]:
        xs = (array[turn] for array in operands[fixed + carried :])
        outputs = jaxpr_as_fun(body)(*operands[:fixed], *carry, *xs)
        carry = outputs[:carried]
        kept.append(outputs[carried:])
    return [*carry, *map(jnp.stack, zip(*kept[order], strict=True))]


def _pooled(node: Node, values: jax.Array) -> jax.Array:
    """A pool as one slice for each place in its window. Of equal maxima the first gets the gradient, as in XLA."""
    window = node.params["window_dimensions"]
    if np.prod(window) > _LARGEST_WINDOW or set(node.params["base_dilation"]) != {1}:
        raise refusal(node, f"pools more than {_LARGEST_WINDOW} values, or dilated ones")
    is_sum = node.op == "reduce_window_sum"
    if np.any(node.params["padding"]):
        values = jnp.pad(values, node.params["padding"], constant_values=0 if is_sum else -np.inf)
    strides = np.array(node.params["window_strides"])
    slices = []
    for offsets in itertools.product(*map(range, window)):
        start = np.multiply(offsets, node.params["window_dilation"])
        stop = start + (np.array(node.shape) - 1) * strides + 1
        slices.append(jax.lax.slice(values, start.tolist(), stop.tolist(), strides.tolist()))
    return reduce(jnp.add if is_sum else lambda first, later: jnp.where(first >= later, first, later), slices)


def _unchanged_operand(node: Node) -> Node | None:
    """x, where the node is x + 0, x * 1 or the like. Integrators leave many of these."""
    if node.op not in _NEUTRAL:
        return None
    orders = [node.inputs] if node.op in ("sub", "div") else [node.inputs, node.inputs[::-1]]
    for kept, other in orders:
        if number(other) == _NEUTRAL[node.op] and (kept.shape, kept.dtype) == (node.shape, node.dtype):
            return kept
    return None
