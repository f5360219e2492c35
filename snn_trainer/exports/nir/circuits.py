"""From a circuit to a model. Blocks without a memory become part of the paths between those with one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from ...cells import IF, LIF, CubaLIF, Leaky
from ...cells.imported import MS, NEURONS, TIME_CONSTANTS, NirCubaNeuron, NirNeuron, SinabsLIF
from ...circuit.core import INPUT, Block, Circuit, Port
from ...circuit.geometry import Shape
from ...circuit.maps import Kernel, Map, Matrix, Pool, Scale, Shift
from ...circuit.plan import plan
from ...circuit.terms import Convolution, Maximum, Term
from ...errors import InputError
from ...model.driver import Driver
from ...networks import Network, Population
from ...networks.mode import owner
from ..origins import has_synapses, is_quantised
from .measuring import Dynamics, measure
from .model import BEFORE_LESION, Model, Neurons
from .signals import Signal

# Looked up by exact type: a subclass, such as ALIF, has other equations.
_BUILT_IN: dict[Any, str] = {IF: "IF", LIF: "LIF", SinabsLIF: "LIF", CubaLIF: "CubaLIF", Leaky: "LI"}
_OUR_NAMES = {"v_threshold": "threshold", "tau_mem": "tau"}
_IMPLIED = {"r": 1.0, "w_in": 1.0, "v_leak": 0.0, "v_reset": 0.0}


def model_of(circuit: Circuit, driver: Driver) -> Model:
    _numbers([np.sum(leaf) for block in circuit.blocks for leaf in jax.tree.leaves(block.ports)])
    reader = _CircuitReader(circuit, driver)
    output = reader.side_by_side(circuit.outputs)
    found: dict[str, Neurons] = {}
    while waiting := reader.sources - found.keys():
        found |= {name: reader.neurons(name) for name in sorted(waiting)}
    order = [name for stage in plan(circuit) for index in stage for name in circuit.blocks[index].outputs]
    neurons = [_without_lags(found[name], order) for name in order if name in found]
    return Model(driver.dt, reader.inputs, neurons, output, owner(circuit.outputs[0]))


def _without_lags(neurons: Neurons, order: list[str]) -> Neurons:
    """The step that closes a loop goes without saying in NIR."""
    back = order[order.index(neurons.name) :]
    paths = [replace(path, delay=path.delay - (path.source in back)) for path in neurons.received.paths]
    if any(path.delay < 0 for path in paths):
        raise InputError(f"{neurons.title} takes feedback that NIR cannot express: its bias starts a step late.")
    return replace(neurons, received=replace(neurons.received, paths=tuple(paths)))


class _CircuitReader:
    """Follows a circuit's signals back. ``sources`` collects those that come from neurons."""

    def __init__(self, circuit: Circuit, driver: Driver) -> None:
        self.driver = driver
        self.dt = driver.dt
        self.blocks = {name: block for block in circuit.blocks for name in block.outputs}
        self.populations: dict[str, Population] = {}
        self.inputs: Shape = (circuit.channels,)
        if isinstance(driver.net, Network) and not driver.net.is_rewritten:
            for name, population in driver.net.populations.items():
                self.populations[name + BEFORE_LESION if name + BEFORE_LESION in self.blocks else name] = population
            self.inputs = driver.net.graph.inputs
        else:
            images = (t.image for t in circuit.terms() if isinstance(t, Convolution) and t.source == INPUT)
            self.inputs = next(images, self.inputs)
        self.sources: set[str] = set()
        self.measured: dict[str, Dynamics] = {}
        self.open: list[str] = []

    def side_by_side(self, names: tuple[str, ...]) -> Signal:
        signals = [self.sent(name) for name in names]
        if len(signals) == 1:
            return signals[0]
        ends = np.cumsum([0, *(signal.size for signal in signals)])
        placed = (x.then(Matrix(np.eye(x.size, ends[-1], start))) for x, start in zip(signals, ends, strict=False))
        return reduce(Signal.__add__, placed)

    def sent(self, name: str) -> Signal:
        if name == INPUT:
            return Signal.of(INPUT, self.inputs)
        signal = Signal.of(name, self.shape(name))
        if self.declared(name) is not None or self.maximum(name) is not None:
            self.sources.add(name)
            return signal
        dynamics = self.dynamics(name)
        if dynamics.membrane is not None:
            self.sources.add(name)
            if np.any(dynamics.scale != 1):
                signal = signal.then(Scale(np.asarray(dynamics.scale)))
            return signal.then(Shift(np.asarray(dynamics.shift))) if np.any(dynamics.shift) else signal
        if name in self.open:
            raise InputError(f"{self.title(name)} is in a loop with no neurons, which NIR cannot express.")
        self.open.append(name)
        signal = self.current(name, dynamics)
        self.open.pop()
        return signal

    def neurons(self, name: str) -> Neurons:
        if (maximum := self.maximum(name)) is not None:
            return self.any_spike(name, maximum)
        shape = self.shape(name)
        kind = self.declared(name)
        if kind is None:
            dynamics = self.dynamics(name)
            kind, values = dynamics.node(self.dt)
            method = "exponential"
            reset = "subtract" if dynamics.v_reset is None else "zero"
            received = self.current(name, dynamics)
        else:
            population = self.populations[name]
            values = _parameters(population, kind, self.dt)
            method = getattr(population.cell, "method", "exponential")
            reset = getattr(population.cell, "reset", "zero")
            received = self.port(name, self.blocks[name].ports[0])
        spiking = "v_threshold" in values
        return Neurons(
            name, self.title(name), kind, values, method, reset if spiking else None, replace(received, shape=shape)
        )

    def maximum(self, name: str) -> Maximum | None:
        return next((term for term in self.blocks[name].terms() if isinstance(term, Maximum)), None)

    def any_spike(self, name: str, term: Maximum) -> Neurons:
        """NIR has no max pool. One of spikes is a sum pool into neurons that fire at any input, however they step."""
        signal = self.sent(term.source)
        if not self.is_binary(signal):
            raise InputError(
                f"{self.title(owner(name))} goes through a max pool, which NIR can express for single spikes only. "
                "Train with st.MeanPool, or export the network as C++."
            )
        received = replace(signal.then(Pool(term.image, term.window, term.stride)), shape=self.shape(name))
        values = _IMPLIED | {"tau": self.dt / MS, "v_threshold": 0.5}
        each = {key: np.full(received.size, values[key]) for key in NEURONS["LIF"]}
        return Neurons(name, f"The max pool after {owner(name)!r}", "LIF", each, "exponential", "zero", received)

    def is_binary(self, signal: Signal) -> bool:
        """Whether it is the spikes of one population, which may be lesioned, or pooled by their maximum."""
        path, *others = signal.paths
        are_gates = all(isinstance(step, Scale) and np.isin(step.factors, (0, 1)).all() for step in path.maps)
        if others or not are_gates or signal.bias is not None or path.source == INPUT:
            return False
        return self.neurons(path.source).reset in ("zero", "subtract")

    def declared(self, name: str) -> str | None:
        """The type of node, for the cells that are known to be one."""
        cell: Any = self.populations[name].cell if name in self.populations else None
        if type(cell) is Leaky and not cell.has_memory:
            return None
        return cell.node if type(cell) in (NirNeuron, NirCubaNeuron) else _BUILT_IN.get(type(cell))

    def dynamics(self, name: str) -> Dynamics:
        if name not in self.measured:
            found = measure(self.blocks[name], name)
            if found is None and name in self.populations:
                raise InputError(
                    f"{self.title(name)} has {type(self.populations[name].cell).__name__} neurons, which NIR cannot "
                    "express. To export a network, train it with LIF or CubaLIF cells, or export it as C++."
                )
            if found is None:
                raise InputError(
                    f"{self.title(name)} follows equations that NIR cannot express. Its neurons integrate, with at "
                    "most one leak and one synaptic current, and reset to a fixed voltage or by the distance from "
                    "their start to their threshold. Any network can be exported as C++."
                )
            self.measured[name] = found
        return self.measured[name]

    def current(self, name: str, dynamics: Dynamics) -> Signal:
        parts = []
        for port, gains, lag in zip(self.blocks[name].ports, dynamics.gains, dynamics.lags, strict=True):
            if gains.any() or not dynamics.gains.any():
                signal = self.port(name, port)
                parts.append((signal if np.all(gains == 1) else signal.then(Scale(gains))).delayed(lag))
        total = reduce(Signal.__add__, parts)
        return total.then(Shift(dynamics.bias)) if dynamics.bias.any() else total

    def port(self, name: str, port: Port) -> Signal:
        parts = [part for term in port.terms for part in self.term(name, term)]
        if not parts:
            raise InputError(f"{self.title(name)} has an input that nothing feeds, which NIR cannot express.")
        total = reduce(Signal.__add__, parts)
        if name in self.populations and "bias" in self.populations[name].frozen and not np.asarray(port.bias).any():
            return total
        return total if port.bias is None else total.then(Shift(_numbers(port.bias) + np.zeros(total.size)))

    def term(self, name: str, term: Term) -> Iterator[Signal]:
        if term.source is None:
            raise InputError(f"{self.title(name)} reads the time or draws random numbers, which NIR cannot express.")
        signal = self.sent(term.source).delayed(term.delay)
        block = self.blocks[name]
        for maps in term.maps(signal.shape, block.width):
            if term.weights is not None and not has_synapses(self.driver, block, term):
                maps = tuple(new for step in maps for new in _without_weights(step))
            elif is_quantised(self.driver, block, term):
                maps = tuple(replace(x, quantised=True) if isinstance(x, Matrix | Kernel) else x for x in maps)
            result = reduce(Signal.then, maps, signal)
            is_row = len(signal.shape) == 2 and len(result.shape) == 3
            yield replace(result, shape=result.shape[::2]) if is_row else result

    def shape(self, name: str) -> Shape:
        if name in self.populations:
            return self.populations[name].shape
        if (maximum := self.maximum(name)) is not None:
            image = maximum.target_image
            return {1: (math.prod(image),), 2: image[::2], 3: image}[len(self.sent(maximum.source).shape)]
        block: Block = self.blocks[name]
        return next((term.target_image for term in block.terms() if isinstance(term, Convolution)), (block.width,))

    def title(self, name: str) -> str:
        if name.startswith("layers.") and name in self.populations:
            return f"Layer {owner(name).removeprefix('layers.')}"
        return f"Population {owner(name)!r}" if name in self.populations else f"The network's {name!r}"


def _without_weights(step: Map) -> tuple[Map, ...]:
    """The scale or the pool for which ``from_nir`` made these weights, unless they have been changed since."""
    if isinstance(step, Matrix) and np.array_equal(step.weights, np.diag(np.diag(step.weights))):
        return (Scale(np.diag(step.weights)),)
    if isinstance(step, Kernel) and len(step.weights) == step.image[0] and step.dilation == (1, 1):
        (down, _), (across, _) = step.padding
        pool = Pool(step.image, step.weights.shape[2:], step.stride, (down, across))
        sums = pool.kernel()
        factors = np.diag(step.weights[:, :, 0, 0])
        if sums.padding == step.padding and np.array_equal(sums.weights * factors[:, None, None], step.weights):
            scale = Scale(np.repeat(factors, np.prod(step.result[1:])))
            return (scale,) if pool.window == (1, 1) == pool.stride and not any(pool.padding) else (pool, scale)
    return (step,)


def _numbers(values: ArrayLike) -> np.ndarray:
    values = np.asarray(values, float)
    if not np.isfinite(values).all():
        raise InputError("The network holds NaN or infinity, so it cannot be exported. Did its training diverge?")
    return values


def _parameters(population: Population, kind: str, dt: float) -> dict[str, np.ndarray]:
    values = {name: _numbers(population.per_neuron(x.value)) for name, x in population.parameters.items()}
    if type(population.cell) in _BUILT_IN:
        values |= {theirs: values[ours] for theirs, ours in _OUR_NAMES.items() if ours in values}
        values |= {name: np.full(population.size, value) for name, value in _IMPLIED.items()}
    if type(population.cell) is IF:
        values["r"] = values["r"] * MS / dt
    return {name: values[name] / (MS if name in TIME_CONSTANTS else 1) for name in NEURONS[kind]}
