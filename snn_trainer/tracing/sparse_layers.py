"""The sparse products of brainevent and of JAX, rewritten as ours. Those then run on any back end, without numba."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from .. import process
from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..circuit.terms.base import EXACT
from ..circuit.terms.sparse import sparse_product
from ..errors import require
from .step import TracedStep

_ROWS = re.compile(r"(binary_)?csrm[vm]|csr_mat(vec|mat)")
_FIXED_NUMBER = re.compile(r"(binary_)?fcnm[vm]|ell_(binary_)?mat(vec|mat)")
_DRAWN_EACH_STEP = re.compile(r"(binary_|event_|float_)?jit(c_|[snu])m[vm](_normal)?")
_LARGEST_PROBED = 2**30  # Pairs of neurons, in a layer whose wiring is found by feeding it one sender at a time.
_PROBED_AT_ONCE = 2**23
_REMEMBERED = 64

_probed: dict[Hashable, tuple[np.ndarray, ...]] = {}


class SynapseList(NamedTuple):
    """Synapses in any order. ``weights`` gives theirs, or one for all, from the arrays of ``parameters``."""

    senders: np.ndarray
    receivers: np.ndarray
    parameters: Sequence[Node]
    weights: Callable[..., jax.Array] = jnp.ravel


def product(x: Node, synapses: SynapseList, width: int, origin: Node) -> Node:
    """From (..., senders) to (..., width)."""
    is_sorted = bool((np.diff(synapses.senders) >= 0).all())
    order = slice(None) if is_sorted else np.argsort(synapses.senders, kind="stable")
    senders, receivers = (dataflow.constant(ends[order], np.int32) for ends in synapses[:2])

    def multiplied(x: jax.Array, senders: jax.Array, receivers: jax.Array, *parameters: jax.Array) -> jax.Array:
        weights = jnp.broadcast_to(synapses.weights(*parameters), senders.shape)[order]
        return sparse_product(x.astype(origin.dtype), weights.astype(origin.dtype), senders, receivers, width)

    return dataflow.apply(multiplied, x, senders, receivers, *synapses.parameters, origin=origin.origin)


def with_sparse_products(step: TracedStep) -> TracedStep:
    changing = step.changing()

    def rule(node: Node, original: Node) -> Node:
        if node.equation is None or node.index:
            return node
        moving = [source in changing for source in original.inputs]
        if (rewritten := _rewritten(node, moving)) is not None:
            return rewritten
        if _needs_numba(node.equation):
            require("numba", "numba")
        return node

    return step.rewritten(rule)


def _needs_numba(equation: Any) -> bool:
    """Whether it is, or holds, one of brainevent's operations, which all have these settings."""
    inner = (own for jaxpr in jaxprs_in_params(equation.params) for own in jaxpr.eqns)
    is_theirs = {"backend", "outs"} <= equation.params.keys()
    return process.platform() == "cpu" and (is_theirs or any(map(_needs_numba, inner)))


def _rewritten(node: Node, moving: list[bool]) -> Node | None:
    """Each of these operations takes (senders,) or (senders, trials), and gives the same for its receivers."""
    if node.op in ("binary_densemv", "binary_densemm"):
        weights, x = node.inputs
        axis = 0 if node.params["transpose"] else 1
        dense = partial(jnp.tensordot, axes=(axis, 0), precision=EXACT)
        return dataflow.apply(dense, weights, as_it_counts(x, node), origin=node.origin)
    if _DRAWN_EACH_STEP.fullmatch(node.op) and sum(moving) == 1:
        place = moving.index(True)
        synapses = _by_probing(node, place)
    elif found := listed(node):
        place, synapses = found
    else:
        return None
    x = node.inputs[place]
    if synapses is None or len(x.shape) > 2:
        return None
    x = as_it_counts(x, node)
    is_last = node.op == "bcoo_dot_general" and node.params["dimension_numbers"][0][1][0] == len(x.shape) - 1
    x = x if is_last else dataflow.apply(jnp.transpose, x, origin=node.origin)
    return dataflow.apply(jnp.transpose, product(x, synapses, node.shape[0], node), origin=node.origin)


def as_it_counts(x: Node, node: Node) -> Node:
    """A product of events takes any value above zero for one spike, and passes the gradient as if it had not."""

    def events(x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return (x if x.dtype == bool else x > 0).astype(node.dtype)
        return ((x > 0) + (x - jax.lax.stop_gradient(x))).astype(node.dtype)

    return dataflow.apply(events, x, origin=node.origin) if re.search("binary|event", node.op) else x


def listed(node: Node) -> tuple[int, SynapseList] | None:
    """Which operand is the signal, and the synapses, for an operation whose wiring is constant."""
    is_paired = _ROWS.fullmatch(node.op) or node.op in ("coo_matvec", "coo_matmat")
    place = 3 if is_paired else 2 if _FIXED_NUMBER.fullmatch(node.op) or node.op == "bcoo_dot_general" else 0
    wiring: list = [dataflow.value_of(source) for source in node.inputs[1:place]]
    if not place or any(indices is None for indices in wiring):
        return None
    rows_send = node.params.get("transpose")
    if _ROWS.fullmatch(node.op):
        columns, starts = wiring
        rows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    elif is_paired:
        rows, columns = wiring
    elif node.op != "bcoo_dot_general":
        rows, columns = np.arange(len(wiring[0])).repeat(wiring[0].shape[1]), wiring[0].ravel()
    else:
        (contracted, _), (grouped, _) = node.params["dimension_numbers"]
        is_matrix = wiring[0].shape[1:] == (2,) and len(node.inputs[0].shape) == len(contracted) == 1 and not grouped
        if not is_matrix or (wiring[0] >= node.params["lhs_spinfo"].shape).any():
            return None
        rows, columns = wiring[0].T
        rows_send = contracted[0] == 0
    senders, receivers = (rows, columns) if rows_send else (columns, rows)
    return place, SynapseList(senders, receivers, node.inputs[:1])


def _by_probing(node: Node, place: int) -> SynapseList | None:
    """The synapses of a layer that draws them anew from its seed at each step, as its own kernel shows them.

    Its weights are linear in its leading operands: one weight, two bounds, or a mean and a deviation.
    """
    count = next(i for i, source in enumerate(node.inputs) if not jnp.issubdtype(source.dtype, jnp.floating))
    x = node.inputs[place]
    settings = {i: dataflow.value_of(source) for i, source in enumerate(node.inputs) if i >= count and i != place}
    if any(value is None for value in settings.values()) or x.shape[0] * node.shape[0] > _LARGEST_PROBED:
        return None
    if _needs_numba(node.equation):
        require("numba", "numba")
    numbers = (value.tobytes() for value in settings.values() if value.dtype.kind in "iu")  # type: ignore[union-attr]
    key = node.op, *(node.params.get(name) for name in ("shape", "transpose", "corder")), *numbers
    if key not in _probed:
        if len(_probed) == _REMEMBERED:
            _probed.pop(next(iter(_probed)))

        def respond(parameters: jax.Array, spikes: jax.Array) -> jax.Array:
            operands = settings | {i: parameters[i : i + 1] for i in range(count)} | {place: spikes}
            return node.compute(*(operands[i] for i in range(len(node.inputs))))[0]

        with jax.core.eval_context():
            _probed[key] = _responses(respond, count, x, node)
    senders, receivers, basis = _probed[key]
    return SynapseList(
        senders, receivers, node.inputs[:count], lambda *parameters: (jnp.stack(parameters) * basis).sum(0)
    )


def _responses(respond: Callable[..., jax.Array], count: int, x: Node, result: Node) -> tuple[np.ndarray, ...]:
    """The senders, the receivers, and the (count, synapses) weights with each parameter at 1 in turn."""
    sources, columns = x.shape[0], math.prod(x.shape[1:])
    calls = -(-min(max(_PROBED_AT_ONCE // max(sources, result.shape[0]), 1), sources) // columns)
    batched = jax.jit(jax.vmap(respond, (None, 0)))
    parts = []
    for first in range(0, sources, calls * columns):
        spikes = np.eye(calls * columns, sources, first, x.dtype).reshape(calls, columns, sources).swapaxes(1, 2)
        answers = [batched(unit, spikes.reshape(calls, *x.shape)) for unit in np.eye(count, dtype=result.dtype)]
        rows = np.reshape(answers, (count, calls, -1, columns)).swapaxes(2, 3).reshape(count, calls * columns, -1)
        senders, receivers = np.nonzero(rows.any(0))
        parts.append((first + senders, receivers, rows[:, senders, receivers]))
    return tuple(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
