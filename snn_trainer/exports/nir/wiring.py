"""Finding the populations of a flat graph, their order, and the signal that each receives."""

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ...cells.imported import MS, NEURONS
from ...circuit.geometry import Geometry, Image, Pair, Shape, within_groups
from ...circuit.maps import Delay, Kernel, Matrix, Pool, Scale, Shift
from ...errors import InputError
from .reading import PORT, NirNode
from .signals import Signal

_LINEAR = ("Affine", "Linear", "Scale", "Conv1d", "Conv2d", "SumPool2d", "AvgPool2d", "Flatten", "Delay")


@dataclass(frozen=True)
class Stage:
    """The Input node, a population or the Output node, with what it receives."""

    node: NirNode
    signal: Signal


def stages(nodes: dict[str, NirNode], dt: float) -> list[Stage]:
    """From the Input node to the Output node, in the order in which they step."""
    for node in nodes.values():
        if node.type not in (*NEURONS, *_LINEAR, "Input", "Output", PORT):
            raise InputError(f"The {node} cannot be imported. These types can: {', '.join([*_LINEAR, *NEURONS])}.")
    first = _only("Input", nodes)
    last = _only("Output", nodes)
    if first.sources:
        raise InputError(f"The {first} is fed by {first.sources[0]!r}, but only the data can feed it.")

    order = [*_in_order(first, last, nodes), last]
    shapes = {first.name: tuple(int(size) for size in first.array("shape").ravel())}
    walk = _Walk(nodes, shapes, dt)
    # Some tools save one number for a whole population, whose shape then only what feeds it tells.
    for node in order:
        shapes[node.name] = walk.received(node).shape
    found = [Stage(node, walk.received(node)) for node in order]
    _check_size(last, int(last.array("shape").prod()), found[-1].signal.size)
    return [Stage(first, Signal(shapes[first.name], ())), *found]


def each(node: NirNode, key: str, shape: Shape, default: float | None = None) -> np.ndarray:
    """A parameter, flat, with one value for each value that the node receives."""
    values = node.array(key, default)
    size = math.prod(shape)
    if values.size == size:
        return values.ravel()
    if values.size == 1:
        return np.full(size, values.item())
    if len(shape) == 3 and values.shape == (shape[0], 1, 1):
        return np.broadcast_to(values, shape).ravel()
    raise _size_error(node, values.size, size)


def _only(kind: str, nodes: dict[str, NirNode]) -> NirNode:
    found = [node for node in nodes.values() if node.type == kind]
    if len(found) != 1:
        names = ", ".join(repr(node.name) for node in found) or "none"
        raise InputError(f"The graph needs exactly one {kind} node, but has {names}.")
    return found[0]


def _is_population(node: NirNode) -> bool:
    return node.type in NEURONS or node.type == "Input"


def _feeding(node: NirNode, nodes: dict[str, NirNode], passed: tuple[str, ...] = ()) -> set[str]:
    """The populations whose outputs reach a node through linear nodes alone."""
    if node.name in passed:
        raise InputError(f"The {node} is in a loop with no neurons, which has no order in which to run.")
    if not node.sources and node.type in _LINEAR:
        raise InputError(f"No edge leads to the {node}.")
    found: set[str] = set()
    for source in (nodes[name] for name in node.sources):
        found |= {source.name} if _is_population(source) else _feeding(source, nodes, (*passed, node.name))
    return found


def _in_order(first: NirNode, last: NirNode, nodes: dict[str, NirNode]) -> list[NirNode]:
    """The populations that reach the output. Only an edge that closes a loop leads back to an earlier one."""
    feeding: dict[str, set[str]] = {}
    waiting = [last.name]
    while waiting:
        name = waiting.pop()
        feeding[name] = _feeding(nodes[name], nodes)
        waiting += feeding[name] - feeding.keys()

    entered = set()
    finished: list[NirNode] = []

    def visit(name: str) -> None:
        entered.add(name)
        for target in sorted(feeding):
            if name in feeding[target] and target not in entered:
                visit(target)
        finished.append(nodes[name])

    visit(first.name)
    for name in reversed(feeding):
        if name not in entered:
            raise InputError(f"The {nodes[name]} is fed by nothing that comes from the {first}.")
    order = [node for node in reversed(finished) if node.type in NEURONS]
    if all("order" in node.metadata for node in order):  # Where to_nir has recorded it.
        order.sort(key=lambda node: int(node.metadata["order"]))
    return order


@dataclass(frozen=True)
class _Walk:
    """Follows edges back to the populations. Those whose shape is not yet known are left out."""

    nodes: dict[str, NirNode]
    shapes: dict[str, Shape]
    dt: float

    def received(self, node: NirNode) -> Signal:
        """NIR adds up all that arrives at a node."""
        signals = [self.sent(self.nodes[name]) for name in node.sources if self.is_known(self.nodes[name])]
        if not signals:
            raise InputError(f"The {node} is fed by nothing that steps before it.")
        for other in signals:
            if other.size != signals[0].size:
                raise InputError(
                    f"The {node} receives both {signals[0].size} and {other.size} values, which cannot be added."
                )
        return reduce(Signal.__add__, signals)

    def is_known(self, node: NirNode) -> bool:
        feeding = {node.name} if _is_population(node) else _feeding(node, self.nodes)
        return not feeding.isdisjoint(self.shapes)

    def sent(self, node: NirNode) -> Signal:
        if _is_population(node):
            return Signal.of(node.name, self.shapes[node.name])
        signal = self.received(node)
        match node.type:
            case "Scale":
                return signal.then(Scale(each(node, "scale", signal.shape)))
            case "Affine" | "Linear":
                return _dense(node, signal)
            case "Conv1d" | "Conv2d":
                return _convolved(node, signal)
            case "SumPool2d" | "AvgPool2d":
                return _pooled(node, signal)
            case "Flatten":
                return replace(signal, shape=(signal.size,))
            case "Delay":
                return signal.then(_delay(node, signal, self.dt))
        return signal


def _dense(node: NirNode, signal: Signal) -> Signal:
    weights = node.array("weight")
    if weights.ndim < 2 or np.prod(weights.shape[:-2]) != 1:
        raise InputError(f"The {node} needs one matrix of weights, not an array of shape {weights.shape}.")
    _check_size(node, weights.shape[-1], signal.size)
    signal = signal.then(Matrix(weights.reshape(weights.shape[-2:]).T))
    if node.type == "Affine" and node.fields.get("bias") is not None:
        signal = signal.then(Shift(each(node, "bias", signal.shape)))
    return signal


def _convolved(node: NirNode, signal: Signal) -> Signal:
    """One dimension is taken as an image of one row, and groups as weights that are zero between them."""
    axes = 1 if node.type == "Conv1d" else 2
    weights = node.array("weight")
    groups = int(node.array("groups", 1))
    if weights.ndim != 2 + axes or groups < 1 or len(weights) % groups:
        raise InputError(f"The {node} cannot have weights of shape {weights.shape} in {groups} groups.")
    weights = weights if axes == 2 else weights[:, :, None]
    weights = np.tile(weights, (1, groups, 1, 1))
    weights = weights * within_groups(weights.shape, groups)
    recorded = int(node.metadata.get("expanded_groups", groups))  # Where to_nir has written the zeros out.
    if not weights[~within_groups(weights.shape, recorded)].any():
        groups = recorded

    given = node.fields.get("input_shape")
    extent = signal.shape[-axes:] if given is None else tuple(map(int, np.ravel(given)[-axes:]))
    image: Image = (weights.shape[1], extent[0] if axes == 2 else 1, extent[-1])
    _check_size(node, math.prod(image), signal.size)

    dilation = _pair(node, "dilation", axes, least=1)
    mode = node.fields.get("padding")
    padding = Geometry.of(
        weights.shape[2:], 1, mode if isinstance(mode, str) else _pair(node, "padding", axes, 0), dilation
    ).padding
    kernel = Kernel(weights, image, _pair(node, "stride", axes, least=1), padding, dilation, groups)
    _check_fits(node, kernel)
    signal = signal.then(kernel)
    if node.fields.get("bias") is None:
        return signal
    return signal.then(Shift(np.repeat(each(node, "bias", (len(weights),)), signal.size // len(weights))))


def _pooled(node: NirNode, signal: Signal) -> Signal:
    if len(signal.shape) < 2:
        raise InputError(f"The {node} needs images, but receives {signal.size} flat values.")
    image = (math.prod(signal.shape[:-2]), signal.shape[-2], signal.shape[-1])
    window, stride = (_pair(node, key, 2, least=1) for key in ("kernel_size", "stride"))
    pool = Pool(image, window, stride, _pair(node, "padding", 2, least=0))
    _check_fits(node, pool.kernel())
    signal = signal.then(pool)
    if node.type == "AvgPool2d":
        return signal.then(Scale(np.full(signal.size, 1 / math.prod(pool.window))))
    return signal


def _delay(node: NirNode, signal: Signal, dt: float) -> Delay:
    steps = each(node, "delay", signal.shape) * MS / dt
    wrong = (steps < 0) | ~np.isclose(steps, np.rint(steps), rtol=1e-5, atol=1e-5)
    if wrong.any():
        raise InputError(
            f"The {node} has a delay of {steps[wrong][0] * dt:g} ms, but a delay must be a whole number of steps of "
            f"dt={dt:g} ms, and at least 0. Give a dt that divides it."
        )
    return Delay(np.rint(steps).astype(int))


def _pair(node: NirNode, key: str, axes: int, least: int) -> Pair:
    """A setting for (y, x). With one axis, y has the least value, which is the one without effect."""
    values = node.array(key, least).ravel()
    if values.size not in (1, axes) or (values < least).any() or (values % 1).any():
        raise InputError(f"The {node} needs whole numbers of at least {least} for {key}, not {values.tolist()}.")
    return int(values[0]) if axes == 2 else least, int(values[-1])


def _check_fits(node: NirNode, kernel: Kernel) -> None:
    if min(kernel.result) < 1:
        raise InputError(f"The window of the {node} is larger than its images, which have the shape {kernel.image}.")


def _check_size(node: NirNode, expected: int, received: int) -> None:
    if expected != received:
        raise _size_error(node, expected, received)


def _size_error(node: NirNode, expected: int, received: int) -> InputError:
    return InputError(f"The {node} is made for {expected} values, but receives {received}.")
