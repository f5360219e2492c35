"""What a network costs to run, in the counts that NeuroBench defines. They are never measured energy."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..backends.circuit import INPUT, Block, Circuit, Span
from ..backends.select import Backend, select
from ..backends.simulate import simulate
from ..backends.terms import Convolution, Dense
from ..batch import Batch, as_floats, stored_inputs
from ..errors import InputError
from ..networks import Driver, Network
from ..networks.mode import Mode

Reading = tuple[str, int]
"""A signal, and by how many steps it is read late."""


def count_cost(driver: Driver, mode: Mode, batches: Iterable[Batch]) -> dict[str, Any]:
    """The figures of ``Trainer.cost``: for the whole network, and under "layers" for each population."""
    circuit = driver.circuit(mode)
    traffic = _Traffic(circuit, select(driver.backend()[0], circuit))
    for batch in batches:
        traffic.add(stored_inputs(batch), batch.lengths)
    if not traffic.trials:
        raise InputError("The cost is a mean over trials, but none were given.")

    layers: dict[str, Counter] = defaultdict(Counter)
    itemsize = np.dtype(circuit.dtype).itemsize
    for block in circuit.blocks:
        layers[_owner(block.outputs[0])] += _tally(block, circuit, traffic)
    for signal, depth in circuit.depths().items():
        layers[_owner(signal)]["state_bytes"] += depth * circuit.widths()[signal] * itemsize
    if isinstance(driver.net, Network):
        for name in driver.net.populations:
            layers[name]["parameter_bytes"] = _stored_bytes(driver.net, name)
    by_layer = {name: _figures(tally, traffic.trials) for name, tally in layers.items() if name != INPUT}
    return _figures(sum(layers.values(), Counter()), traffic.trials) | {"layers": by_layer}


def _owner(signal: str) -> str:
    """A population's pooled or delayed output, such as "motor:late 2", counts as the population's."""
    return signal.partition(":")[0]


def _stored_bytes(net: Network, name: str) -> int:
    """A circuit spreads a channel's parameters over its neurons, and holds quantised weights as floats."""
    population = net.populations[name]
    variables = [population.bias, *population.parameters.values()]
    weights = 0
    for projection in net.projections:
        if projection.target == name:
            if (values := projection.weights) is not None:
                weights += math.ceil(values.size * (projection.bits or 8 * values.dtype.itemsize) / 8)
            variables += [] if projection.delays is None else [projection.delays]
    return weights + sum(variable.size * variable.dtype.itemsize for variable in variables)


def _synapses(block: Block) -> Iterator[Dense | Convolution]:
    """The terms with weights. Pooling, delays and noise have none."""
    return (term for term in block.terms() if isinstance(term, Dense | Convolution))


class _Traffic:
    """How often each neuron's output is not zero, summed over trials. Late arrivals count if the trial still runs."""

    def __init__(self, circuit: Circuit, backend: Backend) -> None:
        readings = {(term.source, term.delay) for block in circuit.blocks for term in _synapses(block)}
        readings |= {(name, 0) for name in circuit.counted}
        self.trials = 0
        self.steps = 0
        self.active: dict[Reading, Any] = dict.fromkeys(readings, 0)
        self.real_valued: set[Reading] = set()
        self._circuit = replace(circuit, recorded=tuple(sorted({name for name, _ in readings} - {INPUT})))

        @jax.jit
        def count(circuit: Circuit, inputs: Any, lengths: jax.Array) -> dict[Reading, tuple]:
            span = Span(0, inputs.shape[0], lengths, jnp.arange(len(lengths), dtype=jnp.uint32))
            inputs = jnp.where(span.alive(), as_floats(inputs), 0).astype(circuit.dtype)
            signals = simulate(backend, circuit, inputs, span).signals | {INPUT: inputs}
            counts = {}
            for name, delay in readings:
                arriving = jnp.where(span._replace(start=delay).alive(), signals[name], 0)
                counts[name, delay] = (arriving != 0).sum((0, 1)), ((arriving != 0) & (abs(arriving) != 1)).any()
            return counts

        self._count = count

    def add(self, inputs: Any, lengths: Any) -> None:
        self.trials += int(np.count_nonzero(lengths))
        self.steps += int(np.sum(lengths))
        for reading, (active, real_valued) in self._count(self._circuit, inputs, lengths).items():
            self.active[reading] += np.asarray(active, np.int64)
            if real_valued:
                self.real_valued.add(reading)


def _fan_out(term: Dense | Convolution, present: np.ndarray, sources: int, targets: int) -> np.ndarray:
    """For each source neuron, the number of targets that it reaches through the weights that are ``present``."""
    if isinstance(term, Dense):
        return present.sum(1)
    wiring: Any = replace(term, weights=jnp.asarray(present, jnp.float32))
    reached = jax.grad(lambda x: wiring(lambda _: x, None, targets).sum())(jnp.zeros((1, sources), jnp.float32))
    return np.rint(reached[0]).astype(np.int64)


def _tally(block: Block, circuit: Circuit, traffic: _Traffic) -> Counter:
    """The sums behind a block's figures, in which its incoming weights count as its own."""
    tally: Counter = Counter()
    widths = circuit.widths()
    for term in _synapses(block):
        reading = (term.source, term.delay)
        present = np.asarray(term.weights) != 0
        sizes = (widths[term.source], block.width)
        kind = "multiply_accumulates" if reading in traffic.real_valued else "accumulates"
        tally[kind] += int(traffic.active[reading] @ _fan_out(term, present, *sizes))
        tally["dense_operations"] += traffic.steps * int(_fan_out(term, np.ones_like(present), *sizes).sum())
        tally["weights"] += present.size
        tally["zero_weights"] += int((~present).sum())
    for name in set(block.outputs) & set(circuit.counted):
        tally["outputs"] += traffic.steps * block.width
        tally["zero_outputs"] += traffic.steps * block.width - int(traffic.active[name, 0].sum())

    itemsize = np.dtype(circuit.dtype).itemsize
    tally["parameter_bytes"] = itemsize * sum(map(np.size, jax.tree.leaves((block.ports, block.constants))))
    tally["state_bytes"] = itemsize * block.width * len(block.rest)
    return tally


def _figures(tally: Counter, trials: int) -> dict[str, Any]:
    """A sparsity is None where there is nothing that could be zero."""
    return {
        "synaptic_operations": (tally["accumulates"] + tally["multiply_accumulates"]) / trials,
        "accumulates": tally["accumulates"] / trials,
        "multiply_accumulates": tally["multiply_accumulates"] / trials,
        "dense_operations": tally["dense_operations"] / trials,
        "activation_sparsity": tally["zero_outputs"] / tally["outputs"] if tally["outputs"] else None,
        "connection_sparsity": tally["zero_weights"] / tally["weights"] if tally["weights"] else None,
        "footprint_bytes": tally["parameter_bytes"] + tally["state_bytes"],
    }
