"""Following each element of an array through reshapes, slices and concatenations, back to the flow that it is from."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..circuit.terms import Route
from .flows import ConstantSlice, Fixed, Flow, Operation, PendingTerm, Sum, Time, is_range
from .operations import index_inputs, refusal

View = np.ndarray
"""For each element of an array of the trace, a code for its place and its trial."""

Places = np.ndarray
"""Numbers that count through the elements of all the flows."""

_MANY_RUNS = 4096
_FAN_OUT = 8  # Beyond both, copying values one by one is slower than leaving them to XLA.


class Views:
    def __init__(self, trials: int) -> None:
        self._trials = trials  # Also the code for "every trial alike".
        self._flows: list[Flow] = []
        self._starts = [0]
        self._made: dict[bytes, Flow] = {}

    def add(self, flow: Flow) -> Places:
        self._flows.append(flow)
        self._starts.append(self._starts[-1] + flow.width)
        return np.arange(*self._starts[-2:])

    def view(self, places: Places, trial_axis: int | None) -> View:
        """An array in which each trial has these places."""
        codes = places * (self._trials + 1)
        if trial_axis is None:
            return codes + self._trials
        return np.stack([codes + trial for trial in range(self._trials)], trial_axis)

    def split(self, views: Sequence[View], node: Node) -> tuple[list[Places], int | None]:
        """The inverse of ``view``, for arrays of one shape that ``node`` works on."""
        places, trials = np.divmod(np.stack(views), self._trials + 1)
        is_shared = trials == self._trials
        if is_shared.all():
            # A time or a counter may have been broadcast over the trials.
            is_shared_axis = [size == self._trials and _is_even(places, i + 1) for i, size in enumerate(views[0].shape)]
            axis = is_shared_axis.index(True) if any(is_shared_axis) else None
            return list(places if axis is None else places.take(0, axis + 1)), axis
        for axis, size in enumerate(views[0].shape):
            if size == self._trials and _is_even(places, axis + 1):
                in_order = np.moveaxis(trials, axis + 1, -1) == np.arange(size)
                if (in_order | np.moveaxis(is_shared, axis + 1, -1)).all():
                    return list(places.take(0, axis + 1)), axis
        raise refusal(node, "does not treat each trial alone and alike")

    def is_shared(self, view: View) -> bool:
        return bool((view % (self._trials + 1) == self._trials).all())

    def parts(self, places: Places) -> Iterator[tuple[Flow, np.ndarray, np.ndarray]]:
        """Each flow that some of the flat ``places`` lie in, where in it, and which of them those are."""
        owners = np.searchsorted(self._starts, places, side="right") - 1
        for owner in np.unique(owners):
            (chosen,) = np.nonzero(owners == owner)
            yield self._flows[owner], places[chosen] - self._starts[owner], chosen

    def flow(self, places: Places, node: Node) -> Flow:
        """The flow that holds these flat places, in order."""
        key = places.tobytes()
        if key not in self._made:
            (flow, senders, _), *others = self.parts(places)
            if not others and is_range(senders, flow.width):
                self._made[key] = flow
            elif not others and flow.is_known:
                self._made[key] = _retaken(flow, senders, {})
            else:
                total = self.summed(places, np.arange(len(places)), len(places), node)
                self._made[key] = total if total.terms else Fixed(total.width, total.slices)
        return self._made[key]

    def summed(self, places: Places, targets: np.ndarray, width: int, node: Node) -> Sum:
        """``vector[targets] += places``."""
        total = Sum(width, [])
        for flow, senders, chosen in self.parts(places):
            if isinstance(flow, Fixed):
                total.slices += [
                    piece._replace(receivers=targets[chosen][piece.receivers]) for piece in _slices(flow, senders)
                ]
                continue
            runs = Route.between("", senders, targets[chosen]).runs
            if len(runs) > max(_MANY_RUNS, _FAN_OUT * flow.width):
                raise refusal(node, "works on many copies of each neuron. A matrix product could be fused")
            total.terms.append(PendingTerm(flow, lambda name, delay, _, runs=runs: Route(name, runs, delay)))  # type: ignore[misc]
        return total


def moved(node: Node, views: Sequence[View | None]) -> View:
    """The view of a move's result, from those of its inputs that are not indices."""
    first = views[0]
    assert first is not None
    if node.op == "broadcast_in_dim":
        kept = dict(zip(node.params["broadcast_dimensions"], first.shape, strict=True))
        return np.broadcast_to(first.reshape([kept.get(axis, 1) for axis in range(len(node.shape))]), node.shape)
    if node.op == "squeeze" or (node.op == "reshape" and node.params["dimensions"] is None):
        return first.reshape(node.shape)
    if node.op == "transpose":
        return first.transpose(node.params["permutation"])
    if node.op == "concatenate":
        return np.concatenate(views, node.params["dimension"])  # type: ignore[arg-type]
    if node.op == "slice":
        strides = node.params["strides"] or [1] * first.ndim
        return first[tuple(map(slice, node.params["start_indices"], node.params["limit_indices"], strides))]
    # For all others, let JAX move the elements' numbers. Past the ends it gives 0 or less.
    codes = np.concatenate([[0], *(view.ravel() for view in views if view is not None)])
    operands = []
    count = 1
    for source, view in zip(node.inputs, views, strict=True):
        if view is None:
            operands.append(indices(node, source))
        else:
            operands.append(np.arange(count, count + view.size, dtype=np.int32).reshape(view.shape))
            count += view.size
    assert node.equation is not None
    params = {**node.params, "fill_value": 0} if node.op == "gather" else node.params
    with jax.core.eval_context():
        results = node.equation.primitive.bind(*operands, **params)
    numbers = np.asarray(results[node.index] if node.equation.primitive.multiple_results else results)
    if (numbers <= 0).any():
        raise refusal(node, "reads past the end of an array")
    return codes[numbers]


def scatter_targets(node: Node) -> np.ndarray:
    """For each update of a "scatter-add", its flat place in the result, or -1. Exact for up to 2**24 places."""
    start, where, updates = node.inputs
    with jax.core.eval_context():
        # The transpose of adding is reading, and it tells where each update goes. Those that are dropped read 0.
        zeros = np.zeros(start.shape, node.dtype)
        targets = indices(node, where)
        _, pull = jax.vjp(lambda x: node.compute(zeros, targets, x)[0], np.zeros(updates.shape, node.dtype))
        return np.asarray(pull(np.arange(1, node.size + 1, dtype=node.dtype).reshape(node.shape))[0], int) - 1


def indices(node: Node, source: Node) -> np.ndarray:
    values = dataflow.value_of(source)
    if values is None:
        raise refusal(node, "takes indices that are not constants")
    return values


def moved_inputs(node: Node) -> list[Node | None]:
    return [None if i in index_inputs(node) else source for i, source in enumerate(node.inputs)]


def _is_even(values: np.ndarray, axis: int) -> bool:
    return bool((values == values.take([0], axis)).all())


def _slices(flow: Fixed, places: np.ndarray) -> list[ConstantSlice]:
    """Those of ``flow[places]``."""
    slices = []
    for node, senders, receivers in flow.slices:
        sender_of = np.full(flow.width, -1)
        sender_of[receivers] = senders
        (chosen,) = np.nonzero(sender_of[places] >= 0)
        if len(chosen):
            slices.append(ConstantSlice(node, sender_of[places][chosen], chosen))
    return slices


def _retaken(flow: Flow, places: np.ndarray, made: dict[Flow, Flow]) -> Flow:
    """``flow[places]`` for a known flow, worked out afresh at the new width."""
    if flow not in made:
        if isinstance(flow, Fixed):
            made[flow] = Fixed(len(places), _slices(flow, places))
        elif isinstance(flow, Operation):
            operands = [_retaken(operand, places, made) for operand in flow.operands]
            made[flow] = Operation(len(places), flow.node, operands)
        else:
            made[flow] = Time(len(places))
    return made[flow]
