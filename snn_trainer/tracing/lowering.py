"""Rewriting a step in fewer kinds of operation: elementwise ones, moves, sums and products."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..circuit.operations import COPIES, CUSTOM_CALLS, LOGICAL
from .exprel import exprel
from .operations import ELEMENTWISE, MOVES, number, product_kind, refusal
from .step import TracedStep

_LINEAR = COPIES | {"add", "add_any", "sub", "neg", "convert_element_type", "broadcast_in_dim"}
_NEUTRAL = {"add": 0, "add_any": 0, "sub": 0, "mul": 1, "div": 1}
_FINITE = {*_LINEAR, *LOGICAL, *MOVES, "mul", "abs", "max", "min", "select_n", "reduce_sum", "stop_gradient"}
_LONGEST_SCAN = 32  # An inner loop of up to this many turns is written out.
_LARGEST_WINDOW = 64


def lowered(step: TracedStep) -> TracedStep:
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
    def __init__(self, step: TracedStep) -> None:
        self._trials = step.trials
        self._changing = step.changing()
        self._trained = dataflow.descendants(step.results, step.weights)
        others = [node for node in self._changing if not node.inputs and node is not step.time]
        self._per_trial = dataflow.descendants(step.results, others)
        self._opened: dict[Any, list[Node]] = {}

    def __call__(self, node: Node, original: Node) -> Node:
        if node.op in COPIES:
            return node.inputs[node.index]
        if original not in self._changing or (node.equation and node.equation.effects):
            return node
        if node.op in CUSTOM_CALLS:
            return self._with_slopes(node, original)
        if node.op == "cond" or (node.op == "scan" and node.params["length"] <= _LONGEST_SCAN):
            call = (id(node.equation), node.inputs)
            if call not in self._opened:
                self._opened[call] = (
                    _all_branches(node)
                    if node.op == "cond"
                    else dataflow.apply(partial(_unrolled, node), *node.inputs, origin=node.origin)
                )
            return self._opened[call][node.index]
        if node.op in ("reduce_max", "reduce_min") and node.inputs[0].size <= _LARGEST_WINDOW * node.size:
            return dataflow.apply(partial(_extreme, node), *node.inputs, origin=node.origin)
        if node.op == "exprel":
            return dataflow.apply(exprel, *node.inputs, origin=node.origin)
        if node.op in ("reduce_window_sum", "reduce_window_max"):
            return dataflow.apply(partial(_pooled, node), *node.inputs, origin=node.origin)
        if (same := _unchanged_operand(node)) is not None:
            return same
        if _is_stacked(node, self._trials):
            return _by_batch(node, self._trials)
        # A time is divided exactly, because it is often compared or rounded next.
        by_constant = node.op == "div" and original.inputs[1] not in self._changing and original in self._per_trial
        if by_constant and jnp.issubdtype(node.dtype, jnp.floating):
            return dataflow.apply(lambda x, divisor: x * (1 / divisor), *node.inputs, origin=node.origin)
        return node

    def _with_slopes(self, node: Node, original: Node) -> Node:
        """A function with a derivative of its own, such as a surrogate, as plain operations and one ``sloped``."""

        def inline(function: Any, *more: Node) -> Node:
            return dataflow.apply(function, *node.inputs, *more, origin=node.origin, plain=True)

        value = inline(lambda *inputs: node.compute(*inputs)[node.index])
        if not jnp.issubdtype(node.dtype, jnp.floating):
            return value
        pairs = []
        for i, (argument, before) in enumerate(zip(node.inputs, original.inputs, strict=True)):
            if jnp.issubdtype(argument.dtype, jnp.floating) and (before in self._changing or before in self._trained):
                like = argument if node.op == "custom_jvp_call" else node
                ones = dataflow.apply(partial(jnp.ones, like.shape, like.dtype))
                slope = inline(partial(_derivative, node, i), ones)
                if slope.shape != node.shape or not _is_proportional(slope, ones, node.inputs):
                    raise refusal(node, "has a derivative of its own that is not one slope for each neuron")
                pairs += [argument, slope]
        if not pairs:
            return dataflow.apply(jax.lax.stop_gradient, value)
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
    for node in dataflow.ancestors(slope, until=[*inputs, ones]):
        flags = [source in reached for source in node.inputs]
        if any(flags):
            reached.add(node)
            is_factor = (node.op == "mul" and not all(flags)) or (node.op == "div" and not flags[1])
            if not (node.op in _LINEAR or is_factor or (node.op == "select_n" and not flags[0])):
                return False
    return True


def _all_branches(node: Node) -> list[Node]:
    """A ``cond`` as a choice among the results of all its branches."""
    which, *operands = node.inputs
    results: list[Node] = []
    for i, branch in enumerate(node.params["branches"]):
        is_taken = dataflow.apply(partial(jnp.equal, i), which, origin=node.origin)
        own = _guarded(dataflow.Builder().call(branch, operands, node.origin), operands, is_taken)
        pairs = zip(own, results, strict=False)
        results = [dataflow.apply(jnp.where, is_taken, *pair, origin=node.origin) for pair in pairs] if i else own
    return results


def _guarded(results: list[Node], operands: list[Node], is_taken: Node) -> list[Node]:
    """A branch whose infinities and NaNs, at steps that do not take it, reach neither a value nor a gradient."""
    inside = set(dataflow.ancestors(results, until=operands)) - set(operands)

    def guard(node: Node, otherwise: Callable[[jax.Array], jax.Array]) -> Node:
        if node.op == "constant" or not jnp.issubdtype(node.dtype, jnp.floating):
            return node
        return dataflow.apply(lambda taken, x: jnp.where(taken, x, otherwise(x)), is_taken, node, origin=node.origin)

    def rule(node: Node, original: Node) -> Node:
        is_safe = node.op in _FINITE or product_kind(node) or node.dtype == bool or not node.inputs
        if original not in inside or is_safe:
            return node
        inputs = tuple(guard(source, jax.lax.stop_gradient) for source in node.inputs)
        return guard(replace(node, inputs=inputs), jnp.zeros_like)

    return dataflow.rewrite(results, rule)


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


def _is_stacked(node: Node, trials: int) -> bool:
    """Whether it works on several batches that lie end to end, as where spikes and rates pass through one layer."""
    if not node.shape or node.shape[0] % trials or node.shape[0] // trials not in (2, 3):
        return False
    numbers: Any = node.params.get("dimension_numbers")
    if node.op == "conv_general_dilated":
        return numbers.lhs_spec[0] == numbers.out_spec[0] == 0 and node.params["batch_group_count"] == 1
    if node.op == "dot_general":
        return 0 not in numbers[0][0] and not numbers[1][0]
    return node.op in ELEMENTWISE or (node.op == "reduce_sum" and 0 not in node.params["axes"])


def _by_batch(node: Node, trials: int) -> Node:
    def part(source: Node, first: int) -> Node:
        is_weights = product_kind(node) and source is not node.inputs[0]
        if is_weights or source.shape[:1] != node.shape[:1]:
            return source
        return dataflow.apply(lambda x: x[first : first + trials], source, origin=node.origin)

    parts = [
        replace(node, shape=(trials, *node.shape[1:]), inputs=tuple(part(source, first) for source in node.inputs))
        for first in range(0, node.shape[0], trials)
    ]
    return dataflow.apply(lambda *batches: jnp.concatenate(batches), *parts, origin=node.origin)


def _extreme(node: Node, values: jax.Array) -> jax.Array:
    """A maximum or minimum over a few values, as in a softmax. Equal ones share the gradient, as in JAX."""
    axes = node.params["axes"]
    slices = list(jnp.moveaxis(values, axes, range(len(axes))).reshape(-1, *node.shape))
    extreme = jax.lax.stop_gradient(reduce(jnp.maximum if node.op == "reduce_max" else jnp.minimum, slices))
    winners = [jnp.where(x == extreme, x - jax.lax.stop_gradient(x), 0) for x in slices]
    return extreme + reduce(jnp.add, winners) / reduce(jnp.add, [(x == extreme).astype(x.dtype) for x in slices])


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
