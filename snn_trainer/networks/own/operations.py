"""The kinds of operation that a Circuit has a place for."""

import numpy as np

from ...backends.circuit import UnavailableError
from . import graph
from .graph import Node

LOGICAL = frozenset({"and", "or", "xor", "not"})
ELEMENTWISE = LOGICAL | {
    "abs", "add", "add_any", "atan", "ceil", "clamp", "convert_element_type", "cos", "cosh", "div", "eq", "erf", "exp",
    "exp2", "expm1", "floor", "ge", "gt", "heaviside_surrogate_gradient", "integer_pow", "is_finite", "le", "log",
    "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "one_minus_square", "pow", "rem", "rsqrt", "select_n",
    "sign", "sin", "sinh", "sloped", "sqrt", "square", "stop_gradient", "sub", "tan", "tanh",
}  # fmt: skip
COPIES = frozenset({"copy", "copy_p", "name", "sharding_constraint", "reshard", "device_put"})
PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})

MOVES: dict[str, int | None] = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "tile")),
    **dict.fromkeys(("concatenate", "stack", "unstack", "pad")),
    "gather": 1,
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
    "scatter": None,
}  # fmt: skip
"""Operations that only put values in other places, with the number of leading inputs that are not indices."""


def index_inputs(node: Node) -> range:
    """Which inputs of a move are indices."""
    if node.op.startswith("scatter"):
        return range(1, 2)
    return range(MOVES[node.op] or len(node.inputs), len(node.inputs))


def number(node: Node) -> float | None:
    """The one number that a node is full of, if that is plain to see."""
    if node.op == "constant":
        return float(node.value.item()) if node.size == 1 and isinstance(node.value, np.ndarray) else None
    if node.op in COPIES or node.op in ("broadcast_in_dim", "reshape", "squeeze", "stop_gradient"):
        return number(node.inputs[0])
    if node.op == "convert_element_type" and (value := number(node.inputs[0])) is not None:
        return float(np.asarray(value).astype(node.dtype))
    return None


def refusal(node: Node, reason: str = "has no fused form") -> UnavailableError:
    """Why the network stays on the loop."""
    return UnavailableError(f"the operation {node.op.lstrip('_')!r} at {graph.place(node)} {reason}")
