"""Keeping trials that have ended, or only fill a batch up, out of statistics over trials such as batch norm's."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..errors import InputError
from .step import TracedStep

_NEUTRAL = {"reduce_sum": 0, "reduce_prod": 1, "reduce_max": -np.inf, "reduce_min": np.inf, "dot_general": 0}


def over_living_trials(step: TracedStep, retrace: Callable[[int], TracedStep]) -> TracedStep:
    """The step with its sums, means and extremes over trials restricted to ``step.alive``.

    ``retrace`` gives the same step for another number of trials, which shows the axes that count trials.
    """
    reductions = _reductions(step)
    if step.trials == 1 or not any(
        node.inputs[0].shape[i] % step.trials == 0 for node in reductions for i in _axes(node)
    ):
        return step
    others = _reductions(retrace(step.trials + 1))
    if [node.op for node in others] != [node.op for node in reductions]:
        raise InputError(
            "The network's step takes other sums for another number of trials, so the trials that only fill a batch "
            "up cannot be kept out of them. Write it with operations on whole (B, ...) arrays."
        )
    trial_axes = {
        node: axis
        for node, other in zip(reductions, others, strict=True)
        for axis in _axes(node)
        if node.inputs[0].shape[axis] != other.inputs[0].shape[axis]
    }
    counts = {node.inputs[0].size // node.size for node in trial_axes if node.op == "reduce_sum"}

    statistics = dataflow.descendants(step.results, trial_axes)
    running = set(dataflow.ancestors(step.results.weights)) - set(
        dataflow.ancestors([step.results.seen, step.results.state])
    )

    def rule(node: Node, original: Node) -> Node:
        if original in trial_axes:
            return _masked(node, trial_axes[original], step.alive)
        if node.op == "div" and (total := _total(original.inputs[0])) in trial_axes:
            mean = partial(_mean, total.inputs[0].size // total.size)
            return dataflow.apply(mean, *node.inputs, step.alive, origin=node.origin)
        if node.op == "mul" and original in statistics and original in running:
            for count in counts:
                if _is_number(node.inputs[1], count / (count - 1)):
                    return dataflow.apply(partial(_unbiased, count), node.inputs[0], step.alive, origin=node.origin)
        return node

    return step.rewritten(rule)


def _living(count: int, alive: jax.Array) -> jax.Array:
    """How many of ``count`` values, spread evenly over the trials, belong to living ones."""
    return jnp.where(alive.any(), alive.sum() * (count // len(alive)), count)


def _mean(count: int, total: jax.Array, divisor: jax.Array, alive: jax.Array) -> jax.Array:
    fewer = jnp.maximum(divisor - count + _living(count, alive).astype(divisor.dtype), 1)
    return total / jnp.where((divisor == count) | (divisor == count - 1), fewer, divisor)


def _unbiased(count: int, variance: jax.Array, alive: jax.Array) -> jax.Array:
    """Bessel's correction, which a running variance gets as a plain number."""
    living = _living(count, alive).astype(variance.dtype)
    return variance * living / jnp.maximum(living - 1, 1)


def _reductions(step: TracedStep) -> list[Node]:
    changing = step.changing()
    return [
        node
        for node in dataflow.ancestors(step.results)
        if node.op in _NEUTRAL
        and node.inputs[0] in changing
        and (node.op != "dot_general" or node.inputs[1] in changing)
    ]


def _axes(node: Node) -> tuple[int, ...]:
    return node.params["dimension_numbers"][0][0] if node.op == "dot_general" else node.params["axes"]


def _masked(node: Node, axis: int, alive: Node) -> Node:
    def reduce(values: jax.Array, alive: jax.Array, *others: jax.Array) -> jax.Array:
        shape = [-1 if i == axis else 1 for i in range(values.ndim)]
        kept = jnp.repeat(alive | ~alive.any(), values.shape[axis] // len(alive)).reshape(shape)
        return node.compute(jnp.where(kept, values, _NEUTRAL[node.op]).astype(values.dtype), *others)[0]

    return dataflow.apply(reduce, node.inputs[0], alive, *node.inputs[1:], origin=node.origin)


def _total(node: Node) -> Node:
    while node.op in ("broadcast_in_dim", "reshape", "convert_element_type"):
        node = node.inputs[0]
    return node


def _is_number(node: Node, number: float) -> bool:
    return node.op == "constant" and not node.shape and math.isclose(float(node.value), number, rel_tol=1e-7)
