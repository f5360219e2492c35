"""Ring buffers, whose indices go round with time, rewritten as buffers that shift."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..circuit import dataflow
from ..circuit.dataflow import Node
from .operations import index_inputs
from .step import TracedStep

_WRITES = ("scatter", "dynamic_update_slice")
_READS = ("gather", "dynamic_slice")
_STEPS = 2**16  # For how many steps an index is followed.


def unwound(step: TracedStep) -> TracedStep:
    """Observed from the index that writes, every other one stands still and the buffer turns."""
    for i, buffer in enumerate(step.state):
        write = step.results.state[i]
        if write.op not in _WRITES or write.inputs[0] is not buffer:
            continue
        changing = step.changing()
        if not any(write.inputs[k] in changing for k in index_inputs(write)):
            continue
        users = [node for node in dataflow.ancestors(step.results) if {buffer, write}.intersection(node.inputs)]
        is_only_indexed = all(node is write or node.op in _READS for node in users)
        if not is_only_indexed or sum(node in (buffer, write) for node in jax.tree.leaves(step.results)) > 1:
            continue
        paths = _followed(step, [node.inputs[k] for node in users for k in index_inputs(node)])
        turn = paths and _turn(users, paths, buffer.shape)
        if paths and turn:
            step = _turning(step, i, {index: dataflow.constant(path[0]) for index, path in paths.items()}, users, *turn)
    return step


def _followed(step: TracedStep, indices: list[Node]) -> dict[Node, np.ndarray] | None:
    """Each index at every step, if they depend on nothing but the time and counters."""
    counters: list[int] = []
    while True:
        nodes = dataflow.ancestors([indices, [step.results.state[i] for i in counters]])
        found = [i for i, state in enumerate(step.state) if state in nodes]
        if found == counters:
            break
        counters = found
    states = [step.state[i] for i in counters]
    leaves = {node for node in nodes if not node.inputs and node.op != "constant" and node.equation is None}
    first = [dataflow.value_of(step.results.rest[i]) for i in counters]
    if leaves - {step.time, *states} or any(value is None for value in first):
        return None

    def tick(counts: list[jax.Array], time: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        given = {step.time: time, **dict(zip(states, counts, strict=True))}
        return dataflow.evaluate(([step.results.state[i] for i in counters], indices), given)

    with jax.core.eval_context():
        paths = jax.lax.scan(tick, first, np.arange(_STEPS, dtype=np.int32))[1]  # type: ignore[arg-type]
    return dict(zip(indices, map(np.asarray, paths), strict=True))


def _turn(users: list[Node], paths: dict[Node, np.ndarray], shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The axis along which all the indices go round, and by how much a step."""
    for axis, length in enumerate(shape):
        turns = set()
        for node in users:
            along, extent = _indices(node, paths)
            if axis not in along or extent[axis] != 1:
                break
            path = along.pop(axis).reshape(_STEPS, -1)
            if path.min() < 0 or path.max() >= length or any((other != other[0]).any() for other in along.values()):
                break
            turns |= set(np.unique(np.diff(path.astype(int), axis=0) % length).tolist())
        else:
            if len(turns) == 1:
                return axis, turns.pop()
    return None


def _indices(node: Node, paths: dict[Node, np.ndarray]) -> tuple[dict[int, np.ndarray], dict[int, int]]:
    """By the buffer's axis: where an access starts at every step, and how many places it spans."""
    indices = [paths[node.inputs[k]] for k in index_inputs(node)]
    if node.op.startswith("dynamic"):
        return dict(enumerate(indices)), dict(enumerate(node.params.get("slice_sizes") or node.inputs[1].shape))
    numbers = node.params["dimension_numbers"]
    if node.op == "gather":
        axes = numbers.start_index_map
        extent = dict(enumerate(node.params["slice_sizes"]))
    else:
        axes = numbers.scatter_dims_to_operand_dims
        extent = {axis: int(axis in numbers.inserted_window_dims) for axis in axes}
    return {axis: indices[0][..., k] for k, axis in enumerate(axes)}, extent


def _turning(step: TracedStep, i: int, first: dict[Node, Node], users: list[Node], axis: int, turn: int) -> TracedStep:
    def rule(node: Node, original: Node) -> Node:
        if original not in users:
            return node
        indices = index_inputs(node)
        inputs = tuple(first[original.inputs[k]] if k in indices else x for k, x in enumerate(node.inputs))
        return replace(node, inputs=inputs)

    step = step.rewritten(rule)
    state = list(step.results.state)
    state[i] = dataflow.apply(partial(jnp.roll, shift=-turn, axis=axis), state[i])
    return replace(step, results=step.results._replace(state=state))
