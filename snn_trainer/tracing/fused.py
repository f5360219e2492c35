"""A user's step as a Circuit on a back end."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..backends.pieces import run_in_pieces
from ..backends.select import Backend
from ..backends.simulate import check_length, simulate
from ..batch import Inputs, as_floats
from ..circuit import dataflow
from ..circuit.core import Circuit, Signals, Span, State, Trace, UnavailableError
from ..circuit.draws import Moment
from ..circuit.named_state import Place
from ..networks.mode import Mode, state_signal
from . import chance, exactness, unfused
from .flows import taken
from .grouping import BlockLayout
from .lowering import lowered
from .plastic_layers import with_plastic_products
from .reading import read
from .rings import unwound
from .sparse_patterns import with_listed_synapses
from .step import TracedStep, digest


class Fusion:
    """What is read off one trace of a step, and holds for any number of trials.

    Raises ``UnavailableError`` where the step has no Circuit.

    Attributes:
        holders: the variables whose arrays are its parameters.
        exact_steps: the longest run for which its integers are exact.
        key: equal for two fusions that compute the same, whatever their weights.
    """

    def __init__(self, step: TracedStep) -> None:
        constants = [node for node in dataflow.ancestors(step.results) if node.op == "constant"]
        if any(isinstance(node.value, jax.core.Tracer) for node in constants):
            raise UnavailableError("the network reads an array of the batch that is not its input")
        self._shared = chance.shared_draws(step)
        simple = with_listed_synapses(lowered(with_plastic_products(step.widened(self._shared, "shared"))))
        self._step = exactness.with_exact_products(unwound(simple))
        self._reading = read(self._step)
        self._needed = self._step.needed(self._step.results.seen)
        self.exact_steps = exactness.exact_steps(self._step, self._needed)
        self._layout = BlockLayout(self._reading, step.weights, step.populations)
        if step.written():
            raise UnavailableError("the network changes a variable that no reset touches, such as a running statistic")
        self.holders = step.holders
        self.key = digest(self._step), digest(step) if self._shared else None

    def check_clock(self) -> None:
        """Raises ``UnavailableError`` where the kernels would tell the time otherwise. It takes a compile."""
        exactness.check_clock(self._step, self._needed)

    def circuit(self, parameters: Sequence[Any], record: bool = False) -> Circuit:
        nodes = self._layout.fixed_nodes()
        values = dataflow.evaluate(nodes, dict(zip(self._step.parameters, parameters, strict=True)))
        return self._layout.circuit(dict(zip(nodes, values, strict=True)), record)

    def outline(self, record: bool = False) -> Circuit:
        """The circuit with mere shapes for its arrays."""
        shapes = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in self._step.parameters]
        return jax.eval_shape(lambda parameters: self.circuit(parameters, record), shapes)

    def run(
        self, backend: Backend, step: TracedStep, parameters: Sequence[Any], inputs: Inputs, span: Span, mode: Mode
    ) -> Trace:
        """``step`` is the trace for this number of trials, whose reset gives the first state."""
        check_length(span.steps, self.exact_steps)
        circuit = self.circuit(parameters, mode.record)
        state = self.rest(circuit, step, parameters, span.keys)
        inputs = self.supplied(parameters, inputs, span)
        run = partial(simulate, backend, chunking=mode.chunking, mesh=mode.mesh)
        trace, _ = run_in_pieces(run, circuit, inputs, span, state)
        signals = self.signals(step)

        def in_order(arrays: Signals, names: Sequence[str]) -> Signals:
            return {name: taken(arrays[signals[name][0]], signals[name][1]) for name in names}

        kept = unfused.recorded(mode, step.populations, step.kept)
        return trace._replace(counts=in_order(trace.counts, step.populations), signals=in_order(trace.signals, kept))

    def signals(self, step: TracedStep) -> dict[str, tuple[str, np.ndarray]]:
        """For each population and each state that is kept: the circuit's signal, and where in it each neuron lies."""
        names = [*step.populations, *map(state_signal, step.kept)]
        orders = [result.order for result in (*self._reading.spikes, *self._reading.states)]
        return dict(zip(names, zip([*self._layout.spikes, *self._layout.states], orders, strict=True), strict=True))

    @property
    def shares_draws(self) -> bool:
        return bool(self._shared)

    def supplied(self, parameters: Sequence[Any], inputs: Inputs, span: Span) -> Inputs:
        """The inputs and, as further channels, the draws that all trials share, which no trial's kernel could make."""
        if not self._shared:
            return inputs

        def draws(time: jax.Array) -> jax.Array:
            given = dict(zip(self._step.parameters, parameters, strict=True))
            given |= chance.drawn(dataflow.ancestors(self._shared), self._step.keys, Moment(time, span.keys))
            return jnp.concatenate([x.ravel() for x in dataflow.evaluate(self._shared, given)])

        drawn = jax.vmap(draws)(span.moment().times)[:, None]
        return jnp.concatenate([as_floats(inputs), jnp.repeat(drawn, len(span.keys), axis=1)], axis=2)

    def places(self, circuit: Circuit, state: int) -> list[Place]:
        return self._layout.places(circuit, state)

    def rest(self, circuit: Circuit, step: TracedStep, parameters: Sequence[Any], keys: jax.Array) -> State:
        """The circuit's first state, from the reset in ``step``, which is the trace for that number of trials."""
        return self._layout.state(circuit, unfused.rest(step, parameters, keys).state, step.trials)

    def standalone(self, parameters: Sequence[Any]) -> Circuit:
        """The circuit with the network's first state as its own rest."""
        step = self._step
        circuit = self.circuit(parameters)
        circuit.refuse_stateful_terms()
        blocks, lines = self.rest(circuit, step, parameters, jnp.arange(step.trials, dtype=jnp.uint32))
        if any((values != values[0]).any() for values in jax.tree.leaves(blocks)) or any(map(np.any, lines.values())):
            raise UnavailableError("its first state is random, or a delay does not start empty")
        pairs = zip(circuit.blocks, blocks, strict=True)
        return replace(circuit, blocks=tuple(replace(block, rest=tuple(x[0] for x in own)) for block, own in pairs))
