"""The kinds of operation that a Circuit has a place for."""

import numpy as np

from ..circuit import dataflow, operations
from ..circuit.core import UnavailableError
from ..circuit.dataflow import Node
from ..circuit.operations import COPIES
from ..circuit.terms import KINDS, Term

ELEMENTWISE = operations.ELEMENTWISE | {"sloped", "rounded"}

MOVES: dict[str, int | None] = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "tile")),
    **dict.fromkeys(("concatenate", "stack", "unstack", "pad")),
    "gather": 1,
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
    "scatter": None,
}  # fmt: skip
"""Operations that only put values in other places, with the number of leading inputs that are not indices."""


def product_kind(node: Node) -> type[Term] | None:
    """The kind of term that is read from this operation, if it is a product by weights."""
    return next((kind for kind in KINDS if kind.primitive == node.op), None)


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
    return UnavailableError(f"the operation {node.op.lstrip('_')!r} at {dataflow.place(node)} {reason}")
