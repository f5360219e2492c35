"""Finding the row of layers in a flat graph.

Whatever lies between populations is linear, so it folds into one matrix for each population that feeds another.
"""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from .cells import NEURONS
from .graph import PORT, Node

_LINEAR = ("Affine", "Linear", "Scale", "Flatten")


@dataclass(frozen=True)
class Signal:
    """``sum(output_of[name] @ matrix for name, matrix in terms.items()) + bias``. A matrix of None is the identity."""

    size: int
    terms: dict[str, np.ndarray | None]
    bias: np.ndarray | None = None

    def matrix(self, name: str) -> np.ndarray:
        matrix = self.terms[name]
        return np.eye(self.size) if matrix is None else matrix

    def times(self, matrix: np.ndarray) -> "Signal":
        terms = {name: matrix if own is None else own @ matrix for name, own in self.terms.items()}
        return Signal(matrix.shape[1], dict(terms), None if self.bias is None else self.bias @ matrix)

    def __add__(self, other: "Signal") -> "Signal":
        shared = {name: self.matrix(name) + other.matrix(name) for name in self.terms if name in other.terms}
        biases = [bias for bias in (self.bias, other.bias) if bias is not None]
        return Signal(self.size, self.terms | other.terms | shared, np.sum(biases, 0) if biases else None)


@dataclass(frozen=True)
class Stage:
    """A population, or the Output node, with what it receives from ``before`` and from itself."""

    node: Node
    before: str
    signal: Signal


def stages(nodes: dict[str, Node]) -> list[Stage]:
    """From the first population to the Output node."""
    for node in nodes.values():
        if node.type not in (*NEURONS, *_LINEAR, "Input", "Output", PORT):
            raise InputError(f"The {node} cannot be imported. These types can: {', '.join([*_LINEAR, *NEURONS])}.")
    first, node = _only("Input", nodes), _only("Output", nodes)
    if first.sources:
        raise InputError(f"The {first} is fed by {first.sources[0]!r}, but only the data can feed it.")
    order: dict[str, str] = {}  # Each population's predecessor, last population first.
    while node is not first:
        feeding = sorted(_populations(node, nodes, ()) - {node.name})
        if len(feeding) != 1 or feeding[0] in order:
            raise InputError(
                f"The {node} is fed by {', '.join(map(repr, feeding)) or 'nothing'}. Only a row of populations can be "
                "imported, each fed by the one before it and perhaps by itself: no branches, skips or longer loops."
            )
        order[node.name], node = feeding[0], nodes[feeding[0]]

    sizes, found = {first.name: int(first.array("shape").prod())}, []
    for name, before in reversed(order.items()):
        # Some tools save one number for a whole population, whose size then only its input tells.
        sizes[name] = _size(nodes[name], before, nodes, sizes)
        found.append(Stage(nodes[name], before, _received(nodes[name], nodes, sizes)))
    last = found[-1]
    _check_size(last.node, int(last.node.array("shape").prod()), last.signal.size)
    return found


def _only(kind: str, nodes: dict[str, Node]) -> Node:
    found = [node for node in nodes.values() if node.type == kind]
    if len(found) != 1:
        names = ", ".join(repr(node.name) for node in found) or "none"
        raise InputError(f"The graph needs exactly one {kind} node, but has {names}.")
    return found[0]


def _is_population(node: Node) -> bool:
    return node.type in NEURONS or node.type == "Input"


def _populations(node: Node, nodes: dict[str, Node], path: tuple[str, ...]) -> set[str]:
    """The populations whose outputs reach a node through linear nodes alone."""
    if node.name in path:
        raise InputError(f"The {node} is in a loop with no neurons, which has no order in which to run.")
    found: set[str] = set()
    for source in (nodes[name] for name in node.sources):
        found |= {source.name} if _is_population(source) else _populations(source, nodes, (*path, node.name))
    return found


def _size(node: Node, before: str, nodes: dict[str, Node], sizes: dict[str, int]) -> int:
    """The size of what reaches a node along one path from the population ``before``."""
    source = next(
        source
        for source in (nodes[name] for name in node.sources)
        if source.name == before or (not _is_population(source) and before in _populations(source, nodes, ()))
    )
    if source.name == before:
        return sizes[before]
    return _weights(source).shape[1] if source.type in ("Affine", "Linear") else _size(source, before, nodes, sizes)


def _received(node: Node, nodes: dict[str, Node], sizes: dict[str, int]) -> Signal:
    """NIR adds up all that arrives at a node."""
    if not node.sources:
        raise InputError(f"No edge leads to the {node}.")
    total, *others = (_sent(nodes[name], nodes, sizes) for name in node.sources)
    for other in others:
        if other.size != total.size:
            raise InputError(f"The {node} receives both {total.size} and {other.size} values, which cannot be added.")
        total += other
    return total


def _sent(node: Node, nodes: dict[str, Node], sizes: dict[str, int]) -> Signal:
    if _is_population(node):
        return Signal(sizes[node.name], {node.name: None})
    signal = _received(node, nodes, sizes)
    if node.type == "Scale":
        return signal.times(np.diag(each(node, "scale", signal.size)))
    if node.type in ("Affine", "Linear"):
        weights = _weights(node)
        _check_size(node, len(weights), signal.size)
        signal = signal.times(weights)
    if node.type == "Affine" and node.fields.get("bias") is not None:
        signal += Signal(signal.size, {}, each(node, "bias", signal.size))
    return signal  # Values are always flat here, so Flatten has nothing left to do.


def _weights(node: Node) -> np.ndarray:
    """(from, to); NIR's are (to, from)."""
    weights = node.array("weight")
    if weights.ndim < 2 or np.prod(weights.shape[:-2]) != 1:
        raise InputError(f"The {node} needs one matrix of weights, not an array of shape {weights.shape}.")
    return weights.reshape(weights.shape[-2:]).T


def each(node: Node, key: str, size: int, default: float | None = None) -> np.ndarray:
    """A parameter with one value for each of the ``size`` values that the node receives."""
    values = node.array(key, default).ravel()
    if values.size != 1:
        _check_size(node, values.size, size)
    return np.broadcast_to(values, size)


def _check_size(node: Node, expected: int, received: int) -> None:
    if expected != received:
        raise InputError(f"The {node} is made for {expected} values, but receives {received}.")
