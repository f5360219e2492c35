"""A step's own backward rules, which JAX calls only after the trial, when the network's state is gone."""

from collections.abc import Sequence
from typing import Any

import brainstate
import jax
import jax.numpy as jnp

from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..errors import InputError
from .step import TracedStep


def check_backward_rules(step: TracedStep, transient: Sequence[Any]) -> None:
    """Refuse a rule that reads a state. One that a reset made anew is not in ``transient``, and holds a tracer."""
    states = set(map(id, transient))
    calls = {id(node.equation): node for node in dataflow.ancestors(step.results) if node.op == "custom_vjp_call"}
    for node in calls.values():
        for variable in _read_by_rule(node):
            if id(variable) in states or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(variable.value)):
                raise InputError(
                    "The backward rule of a custom_vjp or custom_gradient in the network's step reads one of its "
                    "states, which is gone by the time that the rule runs. Give the state to that function as an "
                    "argument, so that its forward rule can keep it. The network can be evaluated as it is."
                )


def _read_by_rule(node: Node) -> list[Any]:
    def differentiate(*inputs: jax.Array) -> Any:
        def total(*inputs: jax.Array) -> jax.Array:
            return sum((jnp.sum(x) for x in node.compute(*inputs) if _is_float(x)), jnp.zeros(()))

        return jax.grad(total, [i for i, x in enumerate(inputs) if _is_float(x)])(*inputs)

    with brainstate.StateTraceStack() as touched:
        if any(map(_is_float, node.inputs)):
            jax.eval_shape(differentiate, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in node.inputs))
    return list(touched.states)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
