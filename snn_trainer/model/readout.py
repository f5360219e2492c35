"""A Network's readout as a linear regression.

The readout's cell is a linear filter, so it may as well filter each of its sources, and weigh them afterwards. Those
filtered sources are the regressors. Blocks that work them out are added to the circuit.
"""

from dataclasses import replace
from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from ..circuit.core import Block, Circuit, Port, State
from ..circuit.terms import Dense, Route
from ..errors import InputError
from ..networks.mode import owner
from .driver import Driver
from .network import NetworkDriver


class LinearReadout:
    """Its coefficients are (regressors, outputs): the weights in effect of each trained projection, then the bias.

    Args:
        what: names the method in messages.

    Attributes:
        variables: those that hold the coefficients, in order.
        is_fed_back: whether any population hears the output.
    """

    def __init__(self, driver: Driver, what: str) -> None:
        if not isinstance(driver, NetworkDriver):
            raise InputError(f"{what} needs a Stack or a Network, whose readout is known, not a step of your own.")
        graph = driver.net.graph
        self._name, *others = graph.outputs
        population = graph.populations[self._name]
        self._edges = sorted(graph.incoming(self._name), key=graph.lag)  # As their terms are.
        self._fitted = [i for i, edge in enumerate(self._edges) if edge.projection.trained]
        self._has_bias = isinstance(population.bias, bm.TrainVar)
        projections = [self._edges[i].projection for i in self._fitted]
        if others or graph.output_via or graph.output_scaling is not None or len(population.cell.ports) > 1:
            raise InputError(f"{what} needs one output population with one port, and nothing after it.")
        if not projections or any(edge.source == self._name for edge in self._edges):
            raise InputError(f"{what} needs a trained projection into {self._name!r}, and none from there to itself.")
        for own in projections:
            limits = (own.mask, own.signs, own.bits, own.kernel, own.plasticity_rule, own.senders)
            if any(limit is not None for limit in limits) or own.overrides():
                raise InputError(
                    f"{what} solves for a full matrix of free weights, and {own!r} is sparse, masked, rounded, plastic "
                    "or under Dale's law."
                )
            if own.norm is not None:
                raise InputError(f"{what} solves for a full matrix of free weights, which needs no norm on {own!r}.")
        self.variables = [own.W for own in projections] + [population.bias] * self._has_bias
        self._gains = [own.gain for own in projections] + [None] * self._has_bias
        self.size = sum(own.sizes[0] for own in projections) + self._has_bias
        self.is_fed_back = any(edge.source == self._name for edge in graph.edges)
        self._population = population
        self._what = what

    def check_cell(self) -> None:
        """It looks at the cell's parameters, so it cannot be called while a step is traced."""
        if not _is_one_linear_filter(self._population.block("", [()])):
            raise InputError(
                f"{self._what} needs a readout that filters linearly, from a rest at 0 and the same for each "
                f"output, such as st.Leaky(tau=20.0). That of {self._name!r} does not."
            )

    def coefficients(self) -> jax.Array:
        pairs = zip(self.variables, self._gains, strict=True)
        return jnp.vstack([variable.value * (1 if gain is None else gain.value) for variable, gain in pairs])

    def values_for(self, coefficients: Any) -> list[Any]:
        """Those of ``variables`` that give these coefficients."""
        parts = zip(self._split(coefficients), self.variables, self._gains, strict=True)
        return [rows.reshape(x.shape) / (1 if gain is None else gain.value) for rows, x, gain in parts]

    def with_regressors(self, circuit: Circuit) -> Circuit:
        """Their blocks come last, and their signals are the last that are recorded."""
        readout = circuit.blocks[self._place(circuit)]
        terms: list[Any] = [readout.ports[0].terms[i] for i in self._fitted]
        ports = [(len(x.weights), Port((Route.whole(x.source, len(x.weights), x.delay),))) for x in terms]
        ports += [(1, Port((), jnp.ones(1, circuit.dtype)))] * self._has_bias
        blocks = [
            replace(
                readout,
                width=width,
                outputs=tuple(f"{name}:regressors {i}" for name in readout.outputs),
                ports=(port, *[Port(())] * (len(readout.ports) - 1)),
                constants=tuple(jnp.broadcast_to(constant[0], width) for constant in readout.constants),
            )
            for i, (width, port) in enumerate(ports)
        ]
        recorded = (*circuit.recorded, *(block.outputs[0] for block in blocks))
        return replace(circuit, blocks=(*circuit.blocks, *blocks), recorded=recorded)

    def regressors(self, circuit: Circuit, signals: dict[str, jax.Array]) -> jax.Array:
        """(T, B, regressors), which are taken out of a run's ``signals``."""
        return jnp.concatenate([signals.pop(name) for name in circuit.recorded[-len(self.variables) :]], axis=2)

    def changed(self, circuit: Circuit, change: jax.Array) -> Circuit:
        """The circuit with this added to its coefficients."""
        place = self._place(circuit)
        port, *others = circuit.blocks[place].ports
        parts = self._split(change)
        terms: list[Any] = list(port.terms)
        for i, part in zip(self._fitted, parts, strict=False):
            terms[i] = Dense(terms[i].source, terms[i].weights + part, terms[i].delay)
        port = Port(tuple(terms), port.bias + parts[-1][0] if self._has_bias else port.bias)
        block = replace(circuit.blocks[place], ports=(port, *others))
        return replace(circuit, blocks=(*circuit.blocks[:place], block, *circuit.blocks[place + 1 :]))

    def as_if_always(self, circuit: Circuit, state: State, change: jax.Array) -> State:
        """The state in which the readout would be had its coefficients always had this change."""
        place = self._place(circuit)
        filtered = (jnp.concatenate(own, axis=1) for own in zip(*state.blocks[-len(self.variables) :], strict=True))
        shifts = (jnp.matmul(values, change, precision="highest") for values in filtered)
        own = tuple(map(jnp.add, state.blocks[place], shifts))
        return state._replace(blocks=(*state.blocks[:place], own, *state.blocks[place + 1 :]))

    def _place(self, circuit: Circuit) -> int:
        return next(i for i, block in enumerate(circuit.blocks) if block.rest and owner(block.outputs[0]) == self._name)

    def _split(self, coefficients: Any) -> list[Any]:
        rows = np.cumsum([variable.size // variable.shape[-1] for variable in self.variables])
        return [coefficients[start:end] for start, end in zip([0, *rows], rows, strict=False)]


def _is_one_linear_filter(block: Block) -> bool:
    with jax.core.eval_context():
        first, second = np.random.default_rng(0).normal(0, 10, (2, len(block.rest) + 1, 8, 1)).astype(np.float32)
        like = jnp.zeros((8, block.width))

        def step(values: np.ndarray) -> np.ndarray:
            return np.array(jax.tree.leaves(block.step(tuple(like + x for x in values[1:]), (values[0],), like)))

        together = step(first - 2 * second)
        is_linear = np.allclose(together, step(first) - 2 * step(second), rtol=0, atol=1e-4 * np.abs(together).max())
        return is_linear and not any(block.rest) and np.allclose(together, together[..., :1], rtol=1e-6, atol=0)
