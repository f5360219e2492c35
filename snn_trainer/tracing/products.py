"""Matrix products and convolutions by weights that are the same at every step, as terms."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..circuit.dataflow import Node
from ..circuit.terms import Convolution, Dense, Sparse, Term
from .flows import PendingTerm, Sum, is_range
from .operations import refusal
from .views import View, Views

_MOST_GROUPS = 16  # Several vectors a trial share one matrix, which grows with the square of their number.


def dense(views: Views, node: Node, side: int, view: View) -> View:
    """The result of a ``dot_general`` whose input number ``side`` has this view, and whose other one is the weights."""
    contracted, grouped = node.params["dimension_numbers"]
    weights = node.inputs[1 - side]
    own_free = [axis for axis in range(view.ndim) if axis not in (*contracted[side], *grouped[side])]
    other_free = [axis for axis in range(len(weights.shape)) if axis not in (*contracted[1 - side], *grouped[1 - side])]
    view = view.transpose([*grouped[side], *own_free, *contracted[side]])
    (places,), trial_axis = views.split([view], node)
    free = range(len(grouped[side]), len(grouped[side]) + len(own_free))
    if trial_axis is not None and trial_axis not in free:
        raise refusal(node, "sums over trials")

    outer_shape = places.shape[: places.ndim - len(contracted[side])]
    vectors = math.prod(outer_shape)
    if vectors > _MOST_GROUPS:
        raise refusal(
            node, f"multiplies {vectors} vectors in each trial. Up to {_MOST_GROUPS}, or a convolution, can be fused"
        )
    groups = math.prod(outer_shape[: len(grouped[side])])
    length = places.size // vectors
    result_shape = tuple(weights.shape[axis] for axis in other_free)
    order = [*grouped[1 - side], *contracted[1 - side], *other_free]

    def term(width: int, senders: np.ndarray, chosen: np.ndarray, name: str, delay: int, values: jax.Array) -> Dense:
        rows = jnp.transpose(values, order).reshape(groups * length, -1).astype(node.dtype)
        if vectors == 1 and is_range(senders, width) and is_range(chosen - chosen[0], width):
            return Dense(name, rows[chosen[0] : chosen[0] + width], delay)
        vector, element = np.divmod(chosen, length)
        matrix = jnp.zeros((width, vectors, rows.shape[1]), rows.dtype)
        matrix = matrix.at[senders, vector].add(rows[vector // (vectors // groups) * length + element])
        read = tuple(tuple(senders[vector == own].tolist()) for own in range(vectors))
        return Dense(name, matrix.reshape(width, -1), delay, read)

    terms = [
        PendingTerm(flow, partial(term, flow.width, senders, chosen), weights)
        for flow, senders, chosen in views.parts(places.ravel())
    ]
    total = views.add(Sum(vectors * math.prod(result_shape), terms))
    result = views.view(total.reshape((*outer_shape, *result_shape)), trial_axis)
    return result if side == 0 else np.moveaxis(result, free, range(-len(free), 0))


def sparse(views: Views, node: Node, view: View) -> View:
    """The result of a ``sparse_product``. Where it reads a slice of a flow, the senders are counted in that flow."""
    (places,), trial_axis = views.split([view], node)
    if places.size != view.shape[-1] or trial_axis == view.ndim - 1:
        raise refusal(node, "does not take one vector from each trial")
    (flow, among, _), *others = views.parts(places.ravel())
    if others or not is_range(among - among[0], places.size):
        flow, among = views.flow(places.ravel(), node), np.zeros(1, int)

    def term(name: str, delay: int, arrays: tuple[jax.Array, ...]) -> Sparse:
        weights, senders, receivers = arrays
        return Sparse(name, weights.astype(node.dtype), senders + int(among[0]), receivers, delay)

    total = views.add(Sum(node.shape[-1], [PendingTerm(flow, term, node.inputs[1:])]))
    return views.view(total.reshape(*places.shape[:-1], -1), trial_axis)


def product(kind: type[Term], views: Views, node: Node, side: int, view: View) -> View:
    """The result of any other product. A term takes and gives flat vectors, and images with their channels first."""
    params = node.params
    order, _, result_order = params.get("dimension_numbers", (range(view.ndim), None, range(len(node.shape))))
    if kind is Convolution:
        is_plain = set(params["lhs_dilation"]) == {1} and params["batch_group_count"] == 1
        if side or view.ndim not in (3, 4) or not is_plain or np.min(params["padding"]) < 0:
            raise refusal(node, "is transposed, cropped or in three dimensions")
    (places,), trial_axis = views.split([view.transpose(order)], node)
    if trial_axis != 0:
        raise refusal(node, "does not take one image or vector from each trial")
    term = PendingTerm(
        views.flow(places.ravel(), node), partial(kind.read, params, places.shape), node.inputs[1 - side]
    )
    shape = [node.shape[axis] for axis in result_order[1:]]
    return views.view(views.add(Sum(math.prod(shape), [term])).reshape(shape), 0).transpose(np.argsort(result_order))


def channels_last(nodes: list[Node]) -> set[tuple[int, int]]:
    """(number of axes in a trial, channels) of the images that the convolutions keep with their channels last."""
    found = set()
    for node in nodes:
        if node.op == "conv_general_dilated":
            image_order, _, result_order = node.params["dimension_numbers"]
            for order, shape in ((image_order, node.inputs[0].shape), (result_order, node.shape)):
                if order[1] == len(shape) - 1:
                    found.add((len(shape) - 1, shape[-1]))
    return found
