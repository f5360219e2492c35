"""``(exp(x) - 1) / x``, on which exponential Euler rests, and whose derivative loses all its digits near 0."""

from functools import reduce

import jax
import jax.numpy as jnp

from ..circuit import dataflow
from ..circuit.dataflow import Node
from .operations import number
from .step import TracedStep


def exprel(x: jax.Array) -> jax.Array:
    """In plain operations, with an accurate derivative. In brainstate it is an operation of its own."""
    is_small = jnp.abs(x) < 0.5
    near = jnp.where(is_small, x, 0)
    far = jnp.where(is_small, 1, x)
    series = reduce(lambda higher, n: 1 + near * higher * (1 / n), range(9, 1, -1), jnp.ones_like(x))
    return jnp.where(is_small, series, (jnp.exp(far) - 1) / far)


def with_accurate_slopes(step: TracedStep) -> TracedStep:
    """BrainPy writes the quotient out. Its value stays, and its derivative, which is -67 at 2e-5, becomes the true 0.5.

    Otherwise the gradient of a nonlinear neuron would differ by some per cent with the last bit of ``exp``.
    """
    quotients = step.changing() & {node for node in dataflow.ancestors(step.results) if _is_quotient(node)}

    def rule(node: Node, original: Node) -> Node:
        return dataflow.apply(_as_written, node.inputs[1], origin=node.origin) if original in quotients else node

    return step.rewritten(rule) if quotients else step


def _is_quotient(node: Node) -> bool:
    if node.op != "div" or node.inputs[0].op != "sub":
        return False
    (power, one), x = node.inputs[0].inputs, node.inputs[1]
    return power.op == "exp" and power.inputs[0] is x and number(one) == 1


@jax.custom_jvp
def _as_written(x: jax.Array) -> jax.Array:
    return (jnp.exp(x) - 1) / x


@_as_written.defjvp
def _accurate_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,) = primals
    return _as_written(x), jax.jvp(exprel, (x,), (jnp.ones_like(x),))[1] * tangents[0]
