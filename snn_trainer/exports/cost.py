"""What a network costs to run, in the counts that NeuroBench defines. They are never measured energy."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..backends.select import Backend, select
from ..backends.simulate import simulate
from ..batch import Batch, Inputs, as_floats
from ..circuit.core import INPUT, Block, Circuit, Span
from ..circuit.geometry import within_groups
from ..circuit.terms import Term
from ..errors import InputError
from ..model import substeps
from ..model.driver import Driver
from ..networks import Network
from ..networks.mode import Mode, owner, payer
from ..networks.scaling import Scaling
from .origins import has_synapses, is_wiring

Reading = tuple[str, int]
"""A signal, and by how many steps it is read late."""


def count_cost(driver: Driver, batches: Iterable[tuple[Batch, np.ndarray]]) -> dict[str, Any]:
    """The figures of ``Trainer.cost``: for the whole network, and under "layers" for each population.

    Each batch comes with its trials' random keys, for a network that draws in evaluation too.
    """
    circuit = driver.fixed_circuit()
    traffic = _Traffic(circuit, select(driver.backend().name, circuit))
    for batch, keys in batches:
        mode = Mode(keys=jnp.asarray(keys), interventions=driver.interventions)
        inputs, span, _ = substeps.refined(batch, mode, driver.substeps)
        traffic.add(driver.supplied(inputs, span, mode), span)
    if not traffic.trials:
        raise InputError("The cost is a mean over trials, but none were given.")

    layers: dict[str, Counter] = defaultdict(Counter)
    itemsize = np.dtype(circuit.dtype).itemsize
    for block in circuit.blocks:
        synaptic = [term for term in block.terms() if has_synapses(driver, block, term)]
        layers[payer(block.outputs[0])] += _tally(block, synaptic, circuit, traffic)
    for signal, depth in circuit.depths().items():
        layers[owner(signal)]["state_bytes"] += depth * circuit.widths()[signal] * itemsize
    if isinstance(driver.net, Network):
        for tally in layers.values():
            tally["parameter_bytes"] = 0
        layers[INPUT]["parameter_bytes"] = _scaling_bytes(driver.net.input_scaling, math.prod(driver.net.inputs))
        for name in driver.net.populations:
            layers[name]["parameter_bytes"] = _stored_bytes(driver.net, name)
    by_layer = {name: _figures(tally, traffic.trials) for name, tally in layers.items() if name != INPUT}
    return _figures(sum(layers.values(), Counter()), traffic.trials) | {"layers": by_layer}


def _scaling_bytes(scaling: Scaling | None, width: int) -> int:
    return 0 if scaling is None else 2 * width * scaling.scale.dtype.itemsize


def _stored_bytes(net: Network, name: str) -> int:
    """A circuit spreads a channel's parameters over its neurons, and holds quantised weights as floats."""
    population = net.populations[name]
    variables = [population.bias, *population.parameters.values()]
    stored = _scaling_bytes(net.output_scaling, net.graph.output_width(name)) if name in net.outputs else 0
    for projection in net.projections:
        if projection.target == name:
            if (values := projection.values) is not None and not is_wiring(net, projection):
                synapses = int(within_groups(values.shape, projection.groups).sum()) if values.ndim > 1 else values.size
                stored += math.ceil(synapses * (projection.bits or 8 * values.dtype.itemsize) / 8)
            variables += [x for x in (projection.delays, projection.senders, projection.receivers) if x is not None]
            variables += [projection.norm.scale] if projection.norm and not projection.folds_norm else []
    return stored + sum(variable.size * variable.dtype.itemsize for variable in variables)


class _Traffic:
    """How often each neuron's output is not zero, summed over trials. Late arrivals count if the trial still runs.

    NeuroBench takes each call of a layer for accumulates if all that it is given is -1, 0 or 1. A call here is one step
    of one trial, so that no count depends on the batches. ``real_valued`` is the part of ``active`` from other calls.
    """

    def __init__(self, circuit: Circuit, backend: Backend) -> None:
        readings = {(term.source, term.delay) for term in circuit.terms() if term.weights is not None}
        readings |= {(name, 0) for name in circuit.counted}
        self.trials = 0
        self.steps = 0
        self.active: dict[Reading, Any] = dict.fromkeys(readings, 0)
        self.real_valued: dict[Reading, Any] = dict.fromkeys(readings, 0)
        self._circuit = replace(circuit, recorded=tuple(sorted({name for name, _ in readings} - {INPUT})))

        @jax.jit
        def count(circuit: Circuit, inputs: Inputs, lengths: jax.Array, keys: jax.Array) -> dict[Reading, tuple]:
            span = Span(0, inputs.shape[0], lengths, keys)
            inputs = jnp.where(span.alive(), as_floats(inputs), 0).astype(circuit.dtype)
            signals = simulate(backend, circuit, inputs, span).signals | {INPUT: inputs}
            counts = {}
            for name, delay in readings:
                arriving = jnp.where(span._replace(start=delay).alive(), signals[name], 0)
                active = arriving != 0
                is_real_valued = (active & (abs(arriving) != 1)).any(2, keepdims=True)
                counts[name, delay] = active.sum((0, 1)), (active & is_real_valued).sum((0, 1))
            return counts

        self._count = count

    def add(self, inputs: Inputs, span: Span) -> None:
        lengths = np.asarray(span.lengths)
        self.trials += int(np.count_nonzero(lengths))
        self.steps += int(np.sum(lengths))
        for reading, (active, real_valued) in self._count(self._circuit, inputs, lengths, span.keys).items():
            self.active[reading] += np.asarray(active, np.int64)
            self.real_valued[reading] += np.asarray(real_valued, np.int64)


def _tally(block: Block, synaptic: list[Term], circuit: Circuit, traffic: _Traffic) -> Counter:
    """The sums behind a block's figures, in which its incoming weights count as its own."""
    tally: Counter = Counter()
    widths = circuit.widths()
    fillers = 0
    for term in synaptic:
        reading = (term.source, term.delay)
        synapses = term.synapses()
        present = np.asarray(term.weights) != 0
        sizes = (widths[term.source], block.width)
        reached = term.fan_out(present, *sizes)
        tally["accumulates"] += int((traffic.active[reading] - traffic.real_valued[reading]) @ reached)
        tally["multiply_accumulates"] += int(traffic.real_valued[reading] @ reached)
        absent = int(term.pairs_without_synapse(*sizes).sum())
        tally["dense_operations"] += traffic.steps * (int(term.fan_out(synapses, *sizes).sum()) + absent)
        tally["weights"] += int(synapses.sum()) + absent
        tally["zero_weights"] += int((synapses & ~present).sum()) + absent
        fillers += int((~synapses).sum())
    for name in set(block.outputs) & set(circuit.counted):
        tally["outputs"] += traffic.steps * block.width
        tally["zero_outputs"] += traffic.steps * block.width - int(traffic.active[name, 0].sum())

    itemsize = np.dtype(circuit.dtype).itemsize
    tally["parameter_bytes"] = itemsize * (sum(map(np.size, jax.tree.leaves((block.ports, block.constants)))) - fillers)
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
