"""What the kernels must not round otherwise than BrainPy does: integers, and the time.

A last bit matters little to a voltage. In a count or a time it moves an event by a whole step, and perhaps only after
thousands of steps, where no trial run would see it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..circuit.operations import COPIES
from .operations import MOVES, index_inputs, refusal
from .step import TracedStep, rounded

_EXACT = 2**24  # The kernels hold integers as float32, which has every whole number up to this.
_HORIZONS = tuple(2**power for power in range(24, 19, -1))  # Lengths of run for which integers are bounded in turn.
_FOLLOWED = 64  # Steps over which the growth of each state is followed.
_CLOCK_STEPS = 2**16

_ARITHMETIC = ("add", "sub", "mul", "neg", "div", "rem", "integer_pow", "square", "reduce_sum", "scatter-add")
_AT_MOST_AN_INPUT = {*COPIES, "convert_element_type", "stop_gradient", "neg", "abs", "max", "min", "select_n"}
_MAGNITUDES: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("add", "sub"), lambda node, a, b: a + b),
    **dict.fromkeys(("floor", "ceil"), lambda node, a: a + 1),
    **dict.fromkeys(
        ("sign", "sin", "cos", "tanh", "logistic", "uniform", "heaviside_surrogate_gradient"), lambda *_: 1
    ),
    "mul": lambda node, a, b: a * b if a and b else 0,
    "square": lambda node, a: a * a,
    "integer_pow": lambda node, a: math.prod([a] * node.params["y"]) if node.params["y"] >= 0 else math.inf,
    "rem": lambda node, a, b: min(a, b),
    "div": lambda node, a, b: a / least if (least := _least(node.inputs[1])) else math.inf,
    "clamp": lambda node, low, x, high: max(low, high),
    "sloped": lambda node, value, *_: value,
    "reduce_sum": lambda node, a: a * node.inputs[0].size / node.size,
}


def with_exact_products(step: TracedStep) -> TracedStep:
    """A product of the time or of a count is rounded before anything is added to it, as in ``i * dt - t_last``."""
    clock = _clock(step)
    changing = step.changing()

    def is_count(node: Node) -> bool:
        return node in changing and node.op == "convert_element_type" and _is_integer(node.inputs[0])

    def rule(node: Node, original: Node) -> Node:
        if node.op == "rounded" and node.inputs[0].op == "rounded":
            return node.inputs[0]
        is_counted = node.op == "mul" and (original in clock or any(map(is_count, original.inputs)))
        return rounded(node) if is_counted and not _is_integer(node) else node

    return step.rewritten(rule)


def check_clock(step: TracedStep, needed: list[Node]) -> None:
    """Refuse a comparison or a rounding of the time that XLA, which rearranges arithmetic, decides otherwise."""
    clock = _clock(step)
    decided = [node for node in needed if node in clock and _is_decision(node) and node.size <= _FOLLOWED]
    if not decided:
        return

    def as_compiled(time: jax.Array) -> list[jax.Array]:
        plain = dataflow.rewrite(decided, lambda node, _: node.inputs[0] if node.op == "rounded" else node)
        return dataflow.evaluate(plain, {step.time: time})

    def as_in_a_kernel(time: jax.Array) -> list[jax.Array]:
        return dataflow.evaluate(dataflow.rewrite(decided, _in_float32), {step.time: time})

    times: Any = np.arange(_CLOCK_STEPS, dtype=np.int32)
    with jax.core.eval_context(), jax.disable_jit(False):
        results = zip(decided, jax.lax.map(as_compiled, times), jax.vmap(as_in_a_kernel)(times), strict=True)
        for node, theirs, ours in results:
            if len(steps := np.nonzero(np.asarray(theirs) != np.asarray(ours))[0]):
                raise refusal(node, f"depends at step {steps[0]} on how the time is rounded. Count in bp.share['i']")


def exact_steps(step: TracedStep, needed: list[Node]) -> float:
    """For how many steps each integer among ``needed`` is certain neither to wrap round nor to lose a digit."""
    changing = step.changing()
    integers = [node for node in needed if node in changing and _is_integer(node) and _may_overflow(node)]
    if not integers:
        return math.inf
    nodes = step.needed(integers)
    for horizon in _HORIZONS:
        bounds = _bounds(step, nodes, horizon)
        inexact = [node for node in integers if not _is_exact(node, bounds)]
        if not inexact:
            return horizon
    limit = min(np.iinfo(inexact[0].dtype).max, _EXACT)
    raise refusal(inexact[0], f"is in {inexact[0].dtype}, and may leave the range of ±{limit:,} or wrap round")


def _clock(step: TracedStep) -> set[Node]:
    """The nodes that follow from the time and from constants alone."""
    leaves = [node for node in dataflow.ancestors(step.results) if not node.inputs and node.equation is None]
    others = [node for node in leaves if node.op != "constant" and node is not step.time]
    return dataflow.descendants(step.results, [step.time]) - dataflow.descendants(step.results, others)


def _is_decision(node: Node) -> bool:
    """Whether the last bit of a float that goes in can change more than the last bit of what comes out."""
    floats = [source for source in node.inputs if jnp.issubdtype(source.dtype, jnp.floating)]
    is_narrowed = node.op == "convert_element_type" and node.dtype != node.inputs[0].dtype
    return bool(floats) and (is_narrowed or node.dtype == bool or node.op in ("floor", "ceil", "sign"))


def _in_float32(node: Node, _: Node) -> Node:
    if node.dtype != np.float64:
        return node
    narrowed = dataflow.apply(lambda x: x.astype(np.float32).astype(np.float64), node)
    return replace(narrowed, origin=node.origin)


def _is_integer(node: Node) -> bool:
    return node.dtype is not None and jnp.issubdtype(node.dtype, jnp.integer)


def _may_overflow(node: Node) -> bool:
    if node.op == "convert_element_type":
        return np.iinfo(node.dtype).min > -_EXACT and node.inputs[0].dtype != bool
    return node.op in _ARITHMETIC


def _is_exact(node: Node, bounds: Mapping[Node, float]) -> bool:
    limits = np.iinfo(node.dtype)
    if limits.min == 0 and (node.op in ("sub", "neg") or not all(map(_is_unsigned, node.inputs))):
        return False
    return bounds[node] <= min(limits.max, _EXACT) and all(bounds[source] <= _EXACT for source in node.inputs)


def _is_unsigned(node: Node) -> bool:
    if node.op in ("sloped", "convert_element_type") and not _is_integer(node):
        return _is_unsigned(node.inputs[0])
    return node.dtype.kind in "bu" or node.op == "heaviside_surrogate_gradient"


def _bounds(step: TracedStep, nodes: list[Node], steps: int) -> dict[Node, float]:
    """The largest magnitude of each node within so many steps. A state that grows ever faster has none."""
    states = [i for i, state in enumerate(step.state) if state in nodes]
    rest = _magnitudes(dataflow.ancestors([step.results.rest[i] for i in states]), {})
    first = np.array([rest[step.results.rest[i]] for i in states], float)

    def magnitudes(of_states: np.ndarray) -> dict[Node, float]:
        given = {step.state[i]: float(bound) for i, bound in zip(states, of_states, strict=True)}
        return _magnitudes(nodes, given | {step.time: steps})

    def stepped(of_states: np.ndarray) -> np.ndarray:
        found = magnitudes(of_states)
        return np.maximum(first, [found[step.results.state[i]] for i in states])

    path = [first]
    for _ in range(_FOLLOWED):
        path.append(np.maximum(path[-1], stepped(path[-1])))
    with np.errstate(invalid="ignore", over="ignore"):
        growth = np.diff(path, axis=0)
        rate = growth[_FOLLOWED // 2 :].max(0)
        bounds = np.where(rate <= growth[: _FOLLOWED // 2].max(0), path[-1] + steps * rate, math.inf)
    return magnitudes(np.minimum(bounds, stepped(bounds)))  # A remainder caps what seemed to grow.


def _magnitudes(nodes: list[Node], given: Mapping[Node, float]) -> dict[Node, float]:
    found = dict(given)
    for node in nodes:
        if node in found:
            continue
        inputs = [found[source] for source in node.inputs]
        if node.dtype == bool:
            found[node] = 1
        elif node.op == "constant" and not dataflow.is_key(node):
            found[node] = float(np.abs(np.asarray(node.value, float)).max(initial=0))
        elif node.op == "iota":
            found[node] = max(node.shape)
        elif node.op in _MAGNITUDES:
            found[node] = _MAGNITUDES[node.op](node, *inputs)
        elif node.op in MOVES:
            found[node] = max(bound for i, bound in enumerate(inputs) if i not in index_inputs(node))
        else:
            found[node] = max(inputs) if node.op in (*_AT_MOST_AN_INPUT, "rounded") else math.inf
    return found


def _least(divisor: Node) -> float:
    values = dataflow.value_of(divisor)
    return 0.0 if values is None else float(np.abs(values).min())
