"""Reading a lowered step as flows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..circuit import dataflow
from ..circuit.core import UnavailableError
from ..circuit.dataflow import Node
from ..circuit.operations import LOGICAL
from ..circuit.terms import Dense, Normal, Sparse, Uniform
from . import products
from .flows import ConstantSlice, Fixed, Flow, Input, Operation, PendingTerm, StateRead, Sum, Time
from .operations import ELEMENTWISE, MOVES, number, product_kind, refusal
from .plastic_layers import PLASTIC_PRODUCT
from .step import TracedStep
from .views import Places, View, Views, moved, moved_inputs, scatter_targets


@dataclass(frozen=True)
class Result:
    """``flow[order]`` is an array of the network's."""

    flow: Flow
    order: np.ndarray


class Reading(NamedTuple):
    """The flows that a run returns. All others are reached from them."""

    input: Input
    output: Flow
    spikes: list[Result]
    states: list[Result]


def read(step: TracedStep) -> Reading:
    """Raises ``UnavailableError`` at the first operation that a Circuit has no place for."""
    if step.results.effects:
        raise refusal(step.results.effects[0], "prints or calls back to Python")
    reader = _FlowReader(step, {})
    if shifted := reader.shifted_axes():
        reader = _FlowReader(step, shifted)
    return reader.reading()


class _FlowReader:
    """Gives every array that changes a view. ``shifted`` holds, for a buffer's state, the axis that counts its rows."""

    def __init__(self, step: TracedStep, shifted: dict[int, int]) -> None:
        self._step = step
        self._changing = step.changing()
        self._views = Views(step.trials)
        self._known: dict[Node, View] = {}
        self._rows: dict[int, list[StateRead]] = {}
        seen = step.results.seen
        self._wanted = (seen.output, seen.spikes, seen.states)
        nodes = step.needed(self._wanted)
        self._channels_last = products.channels_last(nodes)

        self._input = Input(step.input.shape[1])
        self._known[step.input] = self._views.view(self._views.add(self._input), 0)
        self._known[step.time] = self._views.view(self._views.add(Time(1)).reshape(()), None)
        for i, state in enumerate(step.state):
            if state in nodes:
                self._add_state(i, shifted.get(i))
        for node in nodes:
            if node in self._changing and node not in self._known and not self._is_key_work(node):
                self._known[node] = self._changing_view(node)

    def shifted_axes(self) -> dict[int, int]:
        """For each state of which a slice only moves on to the next, the axis of a trial's part along which it does."""
        found = {}
        for i in self._rows:
            state = self._step.state[i]
            old, new = self._places([state, self._step.results.state[i]], state.shape, state)[0]
            for axis in range(old.ndim if old.ndim > 1 else 0):
                before, after = (np.moveaxis(x, axis, 0).reshape(old.shape[axis], -1) for x in (old, new))
                if (after[1:] == before[:-1]).all(1).any() or (after[:-1] == before[1:]).all(1).any():
                    found[i] = axis
        return found

    def reading(self) -> Reading:
        for i, rows in self._rows.items():
            new = self._step.results.state[i]
            (_, places), trial_axis = self._places([self._step.state[i], new], new.shape, new)
            if rows[0].trial_axis != trial_axis:
                raise refusal(new, "puts the values of several trials into a state without a batch axis")
            for row in rows:
                row.new = self._views.flow(places.ravel()[row.places], new)
        output, *others = self._wanted
        in_order = self._views.flow(self._trial_places(output), output)
        return Reading(self._input, in_order, *jax.tree.map(self._whole, others))

    def _is_key_work(self, node: Node) -> bool:
        """Splitting a key is not the operation to name, but the draw that it leads to is."""
        return node.op == "key" or dataflow.is_key(node) or (bool(node.inputs) and all(
            source in self._changing and source not in self._known for source in node.inputs
        ) and node.op in ("random_unwrap", *MOVES))  # fmt: skip

    def _add_state(self, i: int, row_axis: int | None) -> None:
        state = self._step.state[i]
        trial_axis = state.shape.index(self._step.trials) if self._step.trials in state.shape else None
        shape = tuple(size for axis, size in enumerate(state.shape) if axis != trial_axis)
        order = np.arange(math.prod(shape)).reshape(shape)
        places = np.empty(order.size, int)
        self._rows[i] = []
        for part in [order] if row_axis is None else np.moveaxis(order, row_axis, 0):
            row = StateRead(part.size, i, trial_axis, self._flat(part), number(self._step.results.rest[i]) == 0)
            places[row.places] = self._views.add(row)
            self._rows[i].append(row)
        self._known[state] = self._views.view(places.reshape(shape), trial_axis)

    def _flat(self, places: np.ndarray) -> np.ndarray:
        """An array in the order of a flow. A Circuit's images have their channels first."""
        is_image = places.ndim > 1 and (places.ndim, places.shape[-1]) in self._channels_last
        return (np.moveaxis(places, -1, 0) if is_image else places).ravel()

    def _whole(self, node: Node) -> Result:
        ordered, order = np.unique(self._trial_places(node), return_inverse=True)
        return Result(self._views.flow(ordered, node), order)

    def _trial_places(self, node: Node) -> Places:
        (places,), trial_axis = self._places([node], node.shape, node)
        if trial_axis != 0:
            raise refusal(node, "does not give a result for each trial")
        return places.ravel()

    def _places(self, inputs: list[Node], shape: tuple[int, ...], node: Node) -> tuple[list[Places], int | None]:
        return self._views.split([np.broadcast_to(self._view(source, node), shape) for source in inputs], node)

    def _view(self, source: Node, user: Node) -> View:
        if source not in self._known:
            if source in self._changing:
                raise refusal(user, "is a kind of draw that is not fused. Uniform, normal and Bernoulli draws are")
            self._known[source] = self._fixed_view(source)
        return self._known[source]

    def _fixed_view(self, node: Node) -> View:
        """Along an axis on which it is even, such as the trials', all elements get one place."""
        if node.op in MOVES and MOVES[node.op] is None and node.op != "scatter":
            return moved(node, [self._view(source, node) for source in node.inputs])
        if node.op in (*ELEMENTWISE, "exprel") or (
            node.op.startswith("custom_") and {x.shape for x in node.inputs} == {node.shape}
        ):
            sources = [np.broadcast_to(self._view(source, node), node.shape) for source in node.inputs]
        else:
            sources = [np.asarray(node.value)] if node.op == "constant" else [np.arange(node.size).reshape(node.shape)]
        senders = np.arange(node.size).reshape(node.shape)
        for axis in range(len(node.shape)):
            if all((values == values.take([0], axis)).all() for values in sources):
                senders = senders.take([0], axis)
        places = self._views.add(Fixed(senders.size, [ConstantSlice(node, senders.ravel(), np.arange(senders.size))]))
        return np.broadcast_to(self._views.view(places.reshape(senders.shape), None), node.shape)

    def _changing_view(self, node: Node) -> View:
        if node.op in ("uniform", "normal"):
            term = Uniform(node.value) if node.op == "uniform" else Normal(node.value)
            places = self._views.add(Sum(node.size // node.shape[0], [PendingTerm(None, lambda *_: term)]))
            return self._views.view(places.reshape(node.shape[1:]), 0)
        if node.op == "shared":  # Every trial has the same in these channels.
            places = self._trial_places(node.inputs[0])
            return self._views.view(places.reshape(node.shape), None)
        if node.op == "weight":
            raise UnavailableError("the network changes a variable that no reset touches, such as a running statistic")
        if node.op in MOVES:
            return moved(node, [self._view(source, node) if source else None for source in moved_inputs(node)])
        for source in node.inputs:
            if source in self._changing:
                self._view(source, node)
        rules = {
            **dict.fromkeys(ELEMENTWISE, self._elementwise),
            "reduce_sum": self._sum,
            "scatter-add": self._scattered,
            PLASTIC_PRODUCT: self._plastic_product,
        }
        if node.op in rules:
            return rules[node.op](node)
        return self._product(node)

    def _elementwise(self, node: Node) -> View:
        first = node.inputs[0]
        if node.op == "convert_element_type" and (node.dtype in (np.float32, first.dtype) or first.dtype == bool):
            return self._view(first, node)  # So a product of spikes reads the spikes themselves, whatever their type.
        if (node.op in LOGICAL or node.op == "select_n") and first.dtype != bool:
            raise refusal(node, "works on integers, not booleans")
        operands, trial_axis = self._places(list(node.inputs), node.shape, node)
        order = self._flat(np.arange(operands[0].size).reshape(operands[0].shape))
        flow = Operation(order.size, node, [self._views.flow(places.ravel()[order], node) for places in operands])
        if jnp.issubdtype(node.dtype, jnp.inexact) and not flow.is_known:
            _require_float32(node)
        places = np.empty(order.size, int)
        places[order] = self._views.add(flow)
        is_shared = all(self._views.is_shared(self._view(source, node)) for source in node.inputs)
        places = places.reshape(operands[0].shape)
        if is_shared and trial_axis is not None:
            return np.broadcast_to(np.expand_dims(self._views.view(places, None), trial_axis), node.shape)
        return self._views.view(places, trial_axis)

    def _product(self, node: Node) -> View:
        kind = product_kind(node)
        if kind is None:
            raise refusal(node)
        side = int(node.inputs[0] not in self._changing)
        if self._changing.intersection(node.inputs) - {node.inputs[side]} or (kind is Sparse and side):
            raise refusal(node, "has weights that change from step to step")
        _require_float32(node)
        view = self._view(node.inputs[side], node)
        if kind is Dense:
            return products.dense(self._views, node, side, view)
        if kind is Sparse:
            return products.sparse(self._views, node, view)
        return products.product(kind, self._views, node, side, view)

    def _plastic_product(self, node: Node) -> View:
        _require_float32(node)
        source, *watched = (self._views.flow(self._trial_places(x), node) for x in node.inputs)
        term = PendingTerm(source, node.value.term, watched=watched, state=node.value.state)
        return self._views.view(self._views.add(Sum(node.shape[1], [term])), 0)

    def _sum(self, node: Node) -> View:
        axes = node.params["axes"]
        (places,), trial_axis = self._places([node.inputs[0]], node.inputs[0].shape, node)
        if trial_axis in axes:
            raise refusal(node, "sums over trials")
        own_axes = [axis for axis in range(len(node.inputs[0].shape)) if axis != trial_axis]
        kept = [1 if axis in axes else size for axis, size in zip(own_axes, places.shape, strict=True)]
        targets = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), places.shape)
        total = self._views.add(self._views.summed(places.ravel(), targets.ravel(), math.prod(kept), node))
        return self._views.view(total.reshape(kept), trial_axis).reshape(node.shape)

    def _scattered(self, node: Node) -> View:
        start, _, updates = node.inputs
        goes = scatter_targets(node)
        (first,), trial_axis = self._places([start], start.shape, node)
        if trial_axis is None or (goes < 0).any() or node.size >= 2**24:
            raise refusal(node)
        total = Sum(first.size, [])
        places = self._views.add(total)
        result = self._views.view(places.reshape(first.shape), trial_axis)
        (senders, receivers), _ = self._views.split([self._view(updates, node), result.ravel()[goes]], node)
        summed = self._views.summed(
            np.append(first, senders), np.append(np.arange(first.size), receivers - places[0]), first.size, node
        )
        total.terms = summed.terms
        total.slices = summed.slices
        return result


def _require_float32(node: Node) -> None:
    if node.dtype != np.float32:
        raise refusal(node, f"is in {node.dtype}, and the kernels are float32 only")
