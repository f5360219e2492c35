"""From a circuit to a model. Blocks without a memory become part of the paths between those with one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from ..backends.circuit import INPUT, Block, Circuit, Port
from ..backends.plan import plan
from ..backends.terms import Convolution, Dense, Filter, Route, Term
from ..cells import LIF, CubaLIF, Leaky
from ..errors import InputError
from ..networks import Driver, Network, Population
from .cells import MS, NEURONS, TIME_CONSTANTS, NirCubaNeuron, NirNeuron, SinabsLIF
from .measuring import Dynamics, measure
from .model import Model, Neurons
from .signals import Delay, Kernel, Matrix, Pool, Scale, Shape, Shift, Signal

# Looked up by exact type: a subclass, such as ALIF, has other equations.
_BUILT_IN: dict[Any, str] = {LIF: "LIF", SinabsLIF: "LIF", CubaLIF: "CubaLIF", Leaky: "LI"}
_OUR_NAMES = {"v_threshold": "threshold", "tau_mem": "tau"}
_IMPLIED = {"r": 1.0, "w_in": 1.0, "v_leak": 0.0, "v_reset": 0.0}


def model_of(circuit: Circuit, driver: Driver) -> Model:
    reader = _Reader(circuit, driver)
    output = reader.side_by_side(circuit.outputs)
    found: dict[str, Neurons] = {}
    while waiting := reader.sources - found.keys():
        found |= {name: reader.neurons(name) for name in sorted(waiting)}
    order = [name for stage in plan(circuit) for index in stage for name in circuit.blocks[index].outputs]
    neurons = [_without_lags(found[name], order) for name in order if name in found]
    return Model(driver.dt, reader.inputs, neurons, output, circuit.outputs[0].partition(":")[0])


def _without_lags(neurons: Neurons, order: list[str]) -> Neurons:
    """The step that closes a loop goes without saying in NIR."""
    back = order[order.index(neurons.name) :]
    paths = [replace(path, delay=path.delay - (path.source in back)) for path in neurons.received.paths]
    if any(path.delay < 0 for path in paths):
        raise InputError(f"{neurons.title} takes feedback that NIR cannot express: its bias starts a step late.")
    return replace(neurons, received=replace(neurons.received, paths=tuple(paths)))


class _Reader:
    """Follows a circuit's signals back. ``sources`` collects those that come from neurons."""

    def __init__(self, circuit: Circuit, driver: Driver) -> None:
        self.dt = driver.dt
        self.blocks = {name: block for block in circuit.blocks for name in block.outputs}
        self.populations: dict[str, Population] = {}
        self.inputs: Shape = (circuit.channels,)
        if isinstance(driver.net, Network):
            self.populations = dict(driver.net.populations)
            self.inputs = driver.net.graph.inputs
        else:
            terms = (term for block in circuit.blocks for term in block.terms())
            self.inputs = next(
                (t.image for t in terms if isinstance(t, Convolution) and t.source == INPUT), self.inputs
            )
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
        if self.declared(name) is not None:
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
            values = _parameters(population, kind)
            method = getattr(population.cell, "method", "exponential")
            reset = getattr(population.cell, "reset", "zero")
            received = self.port(name, self.blocks[name].ports[0])
        spiking = "v_threshold" in values
        return Neurons(
            name, self.title(name), kind, values, method, reset if spiking else None, replace(received, shape=shape)
        )

    def declared(self, name: str) -> str | None:
        """The type of node, for the cells that are known to be one."""
        cell: Any = self.populations[name].cell if name in self.populations else None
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
            if gains.any():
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
        match term:
            case Dense():
                yield signal.then(Matrix(_numbers(term.weights)))
            case Convolution():
                yield signal.then(Kernel(_numbers(term.weights), term.image, term.stride, term.padding, term.dilation))
            case Route():
                yield _routed(signal, term, self.blocks[name].width)
            case Filter():
                # A delay between two whole steps is a mix of both.
                kernel = _numbers(term.kernel)
                for taps in np.argsort(-np.abs(kernel), axis=0, kind="stable")[: np.count_nonzero(kernel, 0).max()]:
                    shares = kernel[taps, np.arange(signal.size)]
                    yield signal.then(Delay(taps)).then(Scale(shares))
            case _:
                raise InputError(f"{self.title(name)} is fed by a {type(term).__name__}, which NIR cannot express.")

    def shape(self, name: str) -> Shape:
        if name in self.populations:
            return self.populations[name].shape
        block: Block = self.blocks[name]
        return next((term.target_image for term in block.terms() if isinstance(term, Convolution)), (block.width,))

    def title(self, name: str) -> str:
        if name.startswith("layers.") and name in self.populations:
            return f"Layer {name.removeprefix('layers.')}"
        return f"Population {name!r}" if name in self.populations else f"The network's {name!r}"


def _numbers(values: Any) -> np.ndarray:
    values = np.asarray(values, float)
    if not np.isfinite(values).all():
        raise InputError("The network holds NaN or infinity, so it cannot be exported. Did its training diverge?")
    return values


def _parameters(population: Population, kind: str) -> dict[str, np.ndarray]:
    values = {name: _numbers(population.per_neuron(x.value)) for name, x in population.parameters.items()}
    if type(population.cell) in _BUILT_IN:
        values |= {theirs: values[ours] for theirs, ours in _OUR_NAMES.items() if ours in values}
        values |= {name: np.full(population.size, value) for name, value in _IMPLIED.items()}
    return {name: values[name] / (MS if name in TIME_CONSTANTS else 1) for name in NEURONS[kind]}


def _routed(signal: Signal, route: Route, width: int) -> Signal:
    """A copy, a pool, or else a matrix of ones and zeros."""
    if route.runs == ((0, 0, width),) and signal.size == width:
        return signal
    senders, receivers = route.pairs()
    if len(signal.shape) == 3 and (pool := _as_pool(signal.shape, senders, receivers, width)):
        return signal.then(pool)
    matrix = np.zeros((signal.size, width))
    np.add.at(matrix, (senders, receivers), 1)
    return signal.then(Matrix(matrix))


def _as_pool(image: Any, senders: np.ndarray, receivers: np.ndarray, width: int) -> Pool | None:
    """The window is that of the first receiver, and the strides are those between the windows' corners."""
    order = np.lexsort((senders, receivers))
    if len(senders) % width or not np.array_equal(receivers[order], np.arange(width).repeat(len(senders) // width)):
        return None
    windows = senders[order].reshape(width, -1)
    _, rows, columns = np.unravel_index(windows, image)
    window = int(rows[0].max()) + 1, int(columns[0].max()) + 1
    down, across = (
        int(min(corners[corners > 0], default=side))
        for corners, side in zip((rows[:, 0], columns[:, 0]), image[1:], strict=True)
    )
    places = np.lib.stride_tricks.sliding_window_view(np.arange(math.prod(image)).reshape(image), window, axis=(1, 2))  # type: ignore[call-overload]
    is_pool = np.array_equal(places[:, ::down, ::across].ravel(), windows.ravel())
    return Pool(image, window, (down, across)) if is_pool else None
