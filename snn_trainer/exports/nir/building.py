"""From the stages of a graph to a Network.

A projection holds pools, then a delay, then one set of weights. A path with more goes through relay populations, which
pass their current on.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ...cells import Cell
from ...cells.imported import NirOutput
from ...circuit.core import INPUT
from ...circuit.geometry import Shape
from ...circuit.maps import Delay, Kernel, Map, Matrix, Pool, Scale, Shift
from ...networks import Network, Population, Projection, SumPool
from .signals import Path, Signal, by_channel
from .wiring import Stage


def fewest(values: np.ndarray, shape: Shape) -> np.ndarray:
    """One value a channel where that says it all, so that training keeps them shared."""
    shared = by_channel(values, shape[0]) if len(shape) == 3 else None
    return values if shared is None else shared


class NetworkBuilder:
    """``shapes`` has that of each node's population, by the node's name."""

    def __init__(self, stages: list[Stage], dt: float) -> None:
        self.stages = stages
        self.dt = dt
        self.shapes = {stage.node.name: _shape(stage, stages) for stage in stages}
        self.populations: dict[str, Population] = {}
        self.projections: list[Projection] = []
        self.names = {stages[0].node.name: INPUT}
        for stage in stages[1:]:
            self.names[stage.node.name] = self.free(str(stage.node.metadata.get("population", stage.node.name)))

    def network(self, cells: Sequence[Cell], backend: str) -> Network:
        first, *neurons, last = self.stages
        for stage, cell in zip(neurons, cells, strict=True):
            self.add(stage.node.name, cell, stage.signal)
        output = last.signal.paths[0].source
        if output == first.node.name or last.signal.paths != (Path(output),) or last.signal.bias is not None:
            output = last.node.name
            self.add(output, NirOutput(), last.signal)
        inputs = self.shapes[first.node.name]
        options: dict[str, Any] = {"dt": self.dt, "backend": backend, "calibrate": False}
        return Network(inputs, self.populations, self.projections, self.names[output], **options)

    def free(self, name: str) -> str:
        name = name.replace(":", "_").replace("->", "_")
        numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
        return next(free for free in numbered if free and free not in self.names.values())

    def add(self, node: str, cell: Cell, signal: Signal) -> None:
        """A bias that the graph lacks is frozen, so that training does not add it."""
        for path in signal.paths:
            self.connect(path, node)
        shape = self.shapes[node]
        bias = None if signal.bias is None else fewest(signal.bias, shape)
        self.populations[self.names[node]] = Population(
            shape, cell, bias=bias, frozen=("bias",) if bias is None else ()
        )

    def connect(self, path: Path, target: str) -> None:
        steps = list(path.maps)
        shape = self.shapes[path.source]
        options: dict[str, Any] = {"via": [], "delay": path.delay * self.dt}
        while steps and isinstance(pool := steps[0], Pool) and pool.image == shape and not any(pool.padding):
            options["via"].append(SumPool(pool.window, stride=pool.stride))
            shape = pool.result
            del steps[0]
        if steps and isinstance(delay := steps[0], Delay):
            options["delay"] += delay.steps * self.dt
            del steps[0]

        step: Map | None = None
        if steps and (
            isinstance(steps[0], Scale | Matrix) or (isinstance(steps[0], Kernel | Pool) and steps[0].image == shape)
        ):
            step = steps.pop(0)
        wanted = _image(steps) or (None if steps else self.shapes[target])
        if isinstance(step, Kernel | Pool):
            result: Shape = step.result
        else:
            result = wanted or (step.weights.shape[1:] if isinstance(step, Matrix) else shape)
        options |= _weights(step, shape, result)

        end = target
        if steps or result != self.shapes[target]:
            end = f"{target}\0{len(self.names)}"  # No node has this name.
            self.names[end] = self.free(f"before_{self.names[target]}")
            self.shapes[end] = result
            bias = steps.pop(0).bias if steps and isinstance(steps[0], Shift) else None  # type: ignore[union-attr]
            self.add(end, NirOutput(), Signal(result, (), bias))
        self.projections.append(Projection(self.names[path.source], self.names[end], **options))
        if end != target:
            self.connect(replace(path, source=end, maps=tuple(steps), delay=0), target)


def _image(steps: Sequence[Map]) -> Shape | None:
    """The image that some maps take, if they take one."""
    first = next((step for step in steps if not isinstance(step, Scale | Shift | Delay)), None)
    return first.image if isinstance(first, Kernel | Pool) else None


def _shape(stage: Stage, stages: list[Stage]) -> Shape:
    """An image if it receives one, or if it is read as one."""
    shape = stage.signal.shape
    if len(shape) >= 3 and math.prod(shape[:-3]) == 1:
        return shape[-3:]
    paths = (path for other in stages for path in other.signal.paths if path.source == stage.node.name)
    return next(filter(None, (_image(path.maps) for path in paths)), (stage.signal.size,))


def _weights(step: Map | None, source: Shape, target: Shape) -> dict[str, Any]:
    """A projection's arguments. A scale and a padded pool have no weights in the graph, so theirs are not trained."""
    if isinstance(step, Pool):
        return _weights(step.kernel(), source, target) | {"trained": False}
    if isinstance(step, Matrix):
        return {"weights": step.weights}
    if isinstance(step, Kernel):
        geometry = {"stride": step.stride, "padding": step.padding, "dilation": step.dilation}
        return {"weights": step.weights, "kernel": step.weights.shape[2:], "groups": step.groups, **geometry}
    if not isinstance(step, Scale):
        return {"identity": True}
    shared = by_channel(step.factors, source[0]) if len(source) == 3 and source == target else None
    if shared is None:
        return {"weights": np.diag(step.factors), "trained": False}
    return {"weights": np.diag(shared)[:, :, None, None], "kernel": 1, "trained": False}
