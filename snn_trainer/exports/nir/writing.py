"""From a model to the nodes and edges of a NIR graph."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn

import numpy as np

from ...cells.imported import MS
from ...circuit.core import INPUT
from ...circuit.geometry import Shape, as_image
from ...circuit.maps import Delay, Kernel, Map, Matrix, Pool, Scale, Shift
from ...errors import InputError, require
from .model import BEFORE_LESION, Model, Neurons
from .signals import Path, Signal, by_channel


def graph_of(model: Model, dtype: str, target: str | None) -> Any:
    """The ``nir.NIRGraph``."""
    writer = _GraphWriter(model, dtype, target)
    for place, neurons in enumerate(model.neurons):
        writer.feed(place, neurons)
    writer.finish()
    return writer.graph()


class _GraphWriter:
    def __init__(self, model: Model, dtype: str, target: str | None) -> None:
        self.nir = require("nir", "nir")
        self.model = model
        self.dtype = dtype
        self.target = target
        self.nodes: dict[str, Any] = {"input": self.nir.Input(np.array(model.inputs))}
        self.edges: list[tuple[str, str]] = []
        self.node_of = {INPUT: "input"}
        self.shapes = {INPUT: model.inputs} | {neurons.name: neurons.received.shape for neurons in model.neurons}
        self.places = {INPUT: -1} | {neurons.name: place for place, neurons in enumerate(model.neurons)}
        self.loops: list[tuple[Path, Neurons]] = []

    def feed(self, place: int, neurons: Neurons) -> None:
        """Add a population with the paths that lead forward to it, then the paths that lead back from it."""
        paths = self.with_bias(neurons.received, place)
        shape = neurons.received.shape
        ends = [
            self.add_path(path, neurons.name, neurons.title, shape)
            for path in paths
            if self.places[path.source] < place
        ]
        self.node_of[neurons.name] = self.add("neurons", neurons.name, self.neuron_node(neurons), *ends)
        self.loops += [(path, neurons) for path in paths if self.places[path.source] >= place]
        # Before the onward edge: nirtorch takes the node that it visits last as the output.
        for path, reached in self.loops:
            if path.source == neurons.name:
                end = self.add_path(path, reached.name, reached.title, reached.received.shape, "recurrent")
                self.edges.append((end, self.node_of[reached.name]))

    def finish(self) -> None:
        output = self.model.output
        paths = self.with_bias(output, len(self.model.neurons))
        self.edges += [
            (self.add_path(path, self.model.output_name, "The output", output.shape), "output") for path in paths
        ]
        self.nodes["output"] = self.nir.Output(np.array(output.shape))

    def graph(self) -> Any:
        """What all populations share goes into the graph's metadata, and the rest into their own."""
        settings = {}
        for neurons in self.model.neurons:
            given = {"method": neurons.method, "reset": neurons.reset}
            settings[neurons.name] = {key: value for key, value in given.items() if value is not None}
        common = {key: value for own in reversed(settings.values()) for key, value in own.items()}
        has_feedback = any(path.source != neurons.name for path, neurons in self.loops)
        for place, (name, own) in enumerate(settings.items() if self.target is None else ()):
            metadata: dict[str, Any] = {key: value for key, value in own.items() if value != common[key]}
            if has_feedback:
                metadata["order"] = place
            if not name.startswith("layers."):
                metadata["population"] = name.removesuffix(BEFORE_LESION)
            self.nodes[self.node_of[name]].metadata = metadata
        try:
            metadata = common if self.target is None else {"target": self.target}
            return self.nir.NIRGraph(self.nodes, self.edges, metadata=metadata, type_check=self.target != "sinabs")
        except ValueError as error:
            raise InputError(
                f"The nir package would refuse this graph ({error}). It takes every convolution's kernel for a square."
            ) from error

    def add(self, role: str, owner: str, node: Any, *sources: str) -> str:
        population = owner.removesuffix(BEFORE_LESION)
        name = role + re.sub(r"\W", "_", f"_{population}".removeprefix("_layers."), flags=re.ASCII)
        if self.target:  # A file keeps nodes by name, and snnTorch needs them in order, between "input" and "output".
            name = f"n{len(self.nodes):03}_{name}"
        numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
        name = next(free for free in numbered if free not in self.nodes)
        self.nodes[name] = node
        self.edges += [(source, name) for source in sources]
        return name

    def neuron_node(self, neurons: Neurons) -> Any:
        values = {
            name: values.reshape(neurons.received.shape) if values.ndim == 1 else values
            for name, values in neurons.values.items()
        }
        # Seconds are kept as float64, from which the float32 milliseconds come back exactly.
        dtype = np.float32 if self.target else float
        return getattr(self.nir, neurons.kind)(**{name: np.array(x, dtype) for name, x in values.items()})

    def with_bias(self, signal: Signal, place: int) -> Sequence[Path]:
        """The paths, with the bias at the end of one: if possible, of one that leads forward and ends in weights."""
        if signal.bias is None:
            return signal.paths

        def ends_in_weights(path: Path) -> bool:
            return bool(path.maps) and isinstance(path.maps[-1], Matrix | Kernel)

        best = min(signal.paths, key=lambda path: (self.places[path.source] >= place, not ends_in_weights(path)))
        if not ends_in_weights(best) and not signal.bias.any():
            return signal.paths
        return [path.then(Shift(signal.bias)) if path is best else path for path in signal.paths]

    def add_path(self, path: Path, owner: str, title: str, wanted: Shape, role: str = "weights") -> str:
        """Returns the last node."""
        last = self.node_of[path.source]
        shape = self.shapes[path.source]

        def refuse(cause: str) -> NoReturn:
            raise InputError(f"{title} cannot be written as NIR: {cause}.")

        def append(role: str, node: Any) -> None:
            nonlocal last
            last = self.add(role, owner, node, last)

        def reshape(to: Shape) -> None:
            if to != shape and len(to) > 1:
                refuse(f"values of shape {shape} would have to become images of shape {to}, and NIR can only flatten")
            if to != shape:
                # Counted from the end, because some tools count the axis of trials and some do not.
                append("flatten", self.nir.Flatten({"input": np.array(shape)}, -len(shape), -1))

        if path.delay:
            append("delay", self.nir.Delay(np.full(shape, path.delay * self.model.dt / MS)))
        steps = [step for step in path.maps if not (isinstance(step, Scale) and np.allclose(step.factors, 1, 1e-6, 0))]
        while steps:
            step = steps.pop(0)
            if isinstance(step, Shift):
                steps.insert(0, step)
                step = Scale(np.ones(len(step.bias)))
            if isinstance(step, Pool) and len(shape) == 1:
                step = step.matrix()
            # Each tool pads a convolution alike, and NIR has no pool along a row.
            if isinstance(step, Pool) and (len(shape) == 2 or (any(step.padding) and self.target)):
                step = step.kernel()
            takes_bias = isinstance(step, Scale | Matrix | Kernel) and steps and isinstance(steps[0], Shift)
            bias = vars(steps.pop(0))["bias"] if takes_bias else None
            if isinstance(step, Scale) and (bias is not None or self.target):
                step = _as_weights(step, shape) or refuse("a gain differs within a channel of an image")
            match step:
                case Scale(factors):
                    append("scale", self.nir.Scale(self.array(factors.reshape(shape))))
                case Delay(delays):
                    append("delay", self.nir.Delay(delays.reshape(shape) * self.model.dt / MS))
                case Matrix(weights):
                    reshape(weights.shape[:1])
                    append(role, self.dense_node(weights, bias))
                    shape = weights.shape[1:]
                case Kernel():
                    skip = 2 if shape == step.image[::2] and step.image[1] == 1 else 1  # A row has no height.
                    reshape(step.image[::skip])
                    if len(shape) == 2 and self.target in ("sinabs", "norse"):
                        refuse("the tool's importer fails on a convolution or pool along a row. Give it a height of 1")
                    append(role, self.convolution_node(step, bias, len(shape) == 2) or refuse(_UNEVEN))
                    shape = step.result[::skip]
                case Pool():
                    reshape(step.image)
                    kind = self.nir.AvgPool2d if step.mean else self.nir.SumPool2d
                    append("pool", kind(np.array(step.window), np.array(step.stride), np.array(step.padding)))
                    shape = step.result
        reshape(wanted)
        return last

    def dense_node(self, weights: np.ndarray, bias: np.ndarray | None) -> Any:
        if bias is None and self.target != "sinabs":  # Whose importer leaves Linear nodes out.
            return self.nir.Linear(self.array(weights.T))
        return self.nir.Affine(self.array(weights.T), self.array(np.zeros(weights.shape[1]) if bias is None else bias))

    def convolution_node(self, kernel: Kernel, bias: np.ndarray | None, is_row: bool) -> Any:
        """None if NIR cannot hold it."""
        channels = len(kernel.weights)
        shared = np.zeros(channels) if bias is None else by_channel(bias, channels)
        padding: Any = tuple(before for before, _ in kernel.padding)
        if replace(kernel, padding=((padding[0], padding[0]), (padding[1], padding[1]))).result != kernel.result:
            reach = np.multiply(kernel.dilation, np.subtract(kernel.weights.shape[2:], 1))
            is_same = (
                kernel.stride == (1, 1) and kernel.result[1:] == kernel.image[1:] and (reach // 2 == padding).all()
            )
            padding = "same" if is_same else None
        if shared is None or padding is None:
            return None
        weights = self.array(kernel.weights)
        sides: Any = kernel.image[1:], kernel.stride, padding, kernel.dilation
        if is_row:
            weights, sides = weights[:, :, 0], [pair if isinstance(pair, str) else pair[1] for pair in sides]
        node = (self.nir.Conv1d if is_row else self.nir.Conv2d)(sides[0], weights, *sides[1:], 1, self.array(shared))
        if kernel.groups > 1 and not self.target:  # nir's type check refuses groups, so their zeros are written out.
            node.metadata = {"expanded_groups": kernel.groups}
        return node

    def array(self, values: np.ndarray) -> np.ndarray:
        return np.array(values, np.float32 if self.target else self.dtype, order="C")


_UNEVEN = "a convolution there has one bias a channel, and the same padding on both sides"


def _as_weights(scale: Scale, shape: Shape) -> Map | None:
    """For where a Scale node will not do."""
    if len(shape) == 1:
        return Matrix(np.diag(scale.factors))
    factors = by_channel(scale.factors, shape[0])
    return None if factors is None else Kernel(np.diag(factors)[:, :, None, None], as_image(shape))
