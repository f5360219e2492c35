"""A user's step as a Circuit on a back end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ...backends.circuit import Circuit, Span, State, UnavailableError
from ...backends.select import Backend
from ...backends.simulate import simulate
from ..mode import Mode
from . import graph, loop
from .blocks import Layout
from .flows import is_range, taken
from .loop import Run
from .lowering import lowered
from .reading import read
from .rings import unwound
from .step import Step, digest


class Fusion:
    """What is read off one trace of a step, and holds for any number of trials.

    Raises ``UnavailableError`` where the step has no Circuit.

    Attributes:
        holders: the variables whose arrays are its parameters.
        key: equal for two fusions that compute the same, whatever their weights.
    """

    def __init__(self, step: Step, voltages: bool = False) -> None:
        constants = [node for node in graph.ancestors(step.results) if node.op == "constant"]
        if any(isinstance(node.value, jax.core.Tracer) for node in constants):
            raise UnavailableError("the network reads an array of the batch that is not its input")
        self._step = unwound(lowered(step))
        self._reading = read(self._step, voltages)
        self._layout = Layout(self._reading, step.weights, step.populations)
        if step.written():
            raise UnavailableError("the network changes a variable that no reset touches, such as a running statistic")
        self.holders = step.holders
        self.key = digest(self._step)

    def circuit(self, parameters: Sequence[Any], record: bool = False) -> Circuit:
        nodes = self._layout.fixed_nodes()
        values = graph.evaluate(nodes, dict(zip(self._step.parameters, parameters, strict=True)))
        return self._layout.circuit(dict(zip(nodes, values, strict=True)), record)

    def outline(self, record: bool = False) -> Circuit:
        """The circuit with mere shapes for its arrays."""
        shapes = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in self._step.parameters]
        return jax.eval_shape(lambda parameters: self.circuit(parameters, record), shapes)

    def run(self, backend: Backend, step: Step, parameters: Sequence[Any], inputs: Any, span: Span, mode: Mode) -> Run:
        """``step`` is the trace for this number of trials, whose reset gives the first state."""
        record = mode.record or mode.voltages
        circuit = self.circuit(parameters, record)
        state = self.rest(circuit, step, parameters, span.keys)
        trace = simulate(backend, circuit, inputs, span, state=state, chunking=mode.chunking, mesh=mode.mesh)
        spikes = list(zip(self._layout.spikes, self._reading.spikes, strict=True))
        voltages = zip(self._layout.voltages, self._reading.voltages, strict=True)
        return Run(
            taken(trace.outputs, self._reading.output.order).reshape(span.steps, *step.results.seen.output.shape),
            [taken(trace.counts[name], result.order) for name, result in spikes],
            [taken(trace.signals[name], result.order) for name, result in spikes if record],
            [result and taken(trace.signals[name], result.order) for name, result in voltages if record],  # type: ignore[misc]
        )

    def rest(self, circuit: Circuit, step: Step, parameters: Sequence[Any], keys: Any) -> State:
        """The circuit's first state, from the reset in ``step``, which is the trace for that number of trials."""
        return self._layout.state(circuit, loop.rest(step, parameters, keys).state, step.trials)

    @property
    def keeps_order(self) -> bool:
        """Whether the circuit's outputs are the network's as they stand."""
        return is_range(self._reading.output.order, self._reading.output.flow.width)

    def standalone(self, parameters: Sequence[Any]) -> Circuit:
        """The circuit with the network's first state as its own rest."""
        step = self._step
        circuit = self.circuit(parameters)
        blocks, lines = self.rest(circuit, step, parameters, np.arange(step.trials, dtype=np.uint32))
        if any((values != values[0]).any() for values in jax.tree.leaves(blocks)) or any(map(np.any, lines.values())):
            raise UnavailableError("its first state is random, or a delay does not start empty")
        if not self.keeps_order:
            raise UnavailableError("its outputs are repeated or put in another order")
        pairs = zip(circuit.blocks, blocks, strict=True)
        return replace(circuit, blocks=tuple(replace(block, rest=tuple(x[0] for x in own)) for block, own in pairs))
