"""Rewriting a model so that another tool's own importer runs it as we do.

Each importer reads NIR in its own way. The functions here say how, as of snnTorch 1.0, Sinabs 3.1 and Norse 1.1.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import reduce
from typing import NoReturn

import numpy as np

from ...cells.imported import MS
from ...circuit.core import INPUT
from ...circuit.maps import Delay, Map, Matrix, Pool, Scale
from .model import Model, Neurons
from .signals import Path, Signal, by_channel

_SNNTORCH_STEP = 1e-4  # In seconds.


class UnsuitedError(Exception):
    """The tool would not run this network as we do. The message says why."""


def for_snntorch(model: Model) -> Model:
    """It steps by 0.1 ms, adds its input to the voltage unscaled, has one threshold a layer, and pools by the mean."""
    _check_row(model, feedback=False)

    def rewrite(neurons: Neurons) -> Neurons:
        if neurons.kind in ("I", "LI", "CubaLI"):
            _refuse(neurons, "does not spike, and its importer has only neurons that do. End in a spiking layer")
        _check_neurons(neurons, ("LIF", "CubaLIF"), "zero", "st.LIF() or st.CubaLIF()")
        values = dict(neurons.values)
        threshold = values["v_threshold"] / _gain(neurons, model.dt)
        for tau, gain in (("tau", "r"), ("tau_mem", "r"), ("tau_syn", "w_in")):
            if tau in values:
                values[gain] = 1 / _share(neurons, tau, model.dt)
                values[tau] = _SNNTORCH_STEP * values[gain]
        shared = threshold[0] if by_channel(threshold, 1) is not None else 1.0
        values["v_threshold"] = np.full_like(threshold, shared)
        received = _with_mean_pools(neurons.received).then(Scale(shared / threshold))
        return replace(neurons, values=values, method="euler", received=received)

    return replace(model, neurons=list(map(rewrite, model.neurons)), output=_with_mean_pools(model.output))


def for_sinabs(model: Model) -> Model:
    """It counts time constants in steps, decays exactly, adds its input unscaled, and runs a layer at a time."""
    _check_row(model, feedback=False)

    def rewrite(neurons: Neurons) -> Neurons:
        _check_neurons(neurons, ("IF", "LIF", "LI"), "sinabs", "st.SinabsLIF()")
        gain = _gain(neurons, model.dt)
        values = neurons.values | {"r": np.ones_like(gain)}
        received = neurons.received
        if neurons.reset:
            values["v_threshold"] = values["v_threshold"] / gain
        else:
            received = received.then(Scale(gain))
        if "tau" in values:
            values["tau"] = -1 / np.log(np.maximum(1 - _share(neurons, "tau", model.dt), 1e-30))
            if len(received.shape) == 3:
                values = _one_a_channel(neurons, values)
        return replace(neurons, values=values, received=received)

    return replace(model, neurons=list(map(rewrite, model.neurons)))


def for_norse(model: Model) -> Model:
    """It steps by Euler's method, ignores ``r`` but in a CubaLIF, and leaves out neurons that do not spike."""
    _check_row(model, feedback=True)

    def rewrite(neurons: Neurons) -> Neurons:
        _check_neurons(neurons, ("IF", "LIF", "CubaLIF", "I", "LI"), "zero", "st.LIF() or st.CubaLIF()")
        if neurons.reset is None:
            return _as_linear_loop(neurons, model.dt)
        neurons = neurons.for_euler(model.dt)
        if neurons.kind == "CubaLIF":
            return neurons
        ignored = _gain(neurons, model.dt) if neurons.kind == "IF" else neurons.values["r"]
        values = {"r": np.ones_like(ignored), "v_threshold": neurons.values["v_threshold"] / ignored}
        return replace(neurons, values=neurons.values | values)

    return replace(model, neurons=list(map(rewrite, model.neurons)))


TARGETS: dict[str, Callable[[Model], Model]] = {"snntorch": for_snntorch, "sinabs": for_sinabs, "norse": for_norse}


def _refuse(neurons: Neurons, cause: str) -> NoReturn:
    raise UnsuitedError(f"{neurons.title} {cause}")


def _check_row(model: Model, feedback: bool) -> None:
    """All three run through nirtorch, which has no delays, and gives a node of two branches one of them too late."""
    places = {INPUT: -1} | {neurons.name: place for place, neurons in enumerate(model.neurons)}
    ends = [*((neurons.title, neurons.received) for neurons in model.neurons), ("The output", model.output)]
    for place, (title, signal) in enumerate(ends):
        sources = [places[path.source] for path in signal.paths]
        if not feedback and max(sources, default=-1) >= place:
            raise UnsuitedError(f"{title} is recurrent or takes feedback, which its importer cannot run. Norse's can")
        if any(path.delay or any(isinstance(step, Delay) for step in path.maps) for path in signal.paths):
            raise UnsuitedError(f"{title} is fed through a delay, which its importer lacks")
        if [source for source in sources if source < place] != [place - 1]:
            raise UnsuitedError(f"{title} is not fed by the one population before it alone. Its importer needs a row")


def _check_neurons(neurons: Neurons, kinds: Collection[str], reset: str, cells: str) -> None:
    if neurons.kind not in kinds:
        _refuse(neurons, f"has {neurons.kind} neurons, which its importer does not run as NIR says. Train with {cells}")
    if neurons.reset not in (None, reset):
        theirs = "fire several spikes a step and subtract them" if reset == "sinabs" else "reset to zero"
        _refuse(neurons, f"has reset={neurons.reset!r}, but its importer's neurons {theirs}. Train with {cells}")
    for name, values in neurons.values.items():
        if name in ("v_leak", "v_reset") and values.any():
            _refuse(neurons, f"has a {name} other than 0, which its importer does not honour")
        if name in ("r", "w_in", "v_threshold") and (values <= 0).any():
            _refuse(neurons, f"has a {name} that is not above 0")


def _share(neurons: Neurons, tau: str, dt: float) -> np.ndarray:
    share = neurons.share(tau, dt)
    if (share > 1 + 1e-6).any():
        _refuse(neurons, f"has a {tau} shorter than the step, so that Euler's method overshoots")
    return share


def _gain(neurons: Neurons, dt: float) -> np.ndarray:
    """What an input of 1 adds to the voltage in the step in which it arrives."""
    values = neurons.values
    shares = [neurons.share(tau, dt) for tau in ("tau", "tau_mem", "tau_syn") if tau in values]
    return values["r"] * values.get("w_in", 1) * (math.prod(shares) if shares else dt / MS)


def _with_mean_pools(signal: Signal) -> Signal:
    def steps(step: Map) -> list[Map]:
        if not isinstance(step, Pool) or any(step.padding):
            return [step]
        return [replace(step, mean=True), Scale(np.full(math.prod(step.result), float(math.prod(step.window))))]

    (path,) = signal.paths
    rebuilt = reduce(Path.then, (new for old in path.maps for new in steps(old)), Path(path.source))
    return replace(signal, paths=(rebuilt,))


def _one_a_channel(neurons: Neurons, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Sinabs's importer fails on leaky neurons whose parameters have the shape of an image."""
    shaped = {}
    for name, flat in values.items():
        shared = by_channel(flat, neurons.received.shape[0])
        if shared is None:
            _refuse(neurons, f"has a {name} that differs within a channel. Give its cell one tau, and freeze it")
        shaped[name] = shared[:, None, None]
    return shaped


def _as_linear_loop(neurons: Neurons, dt: float) -> Neurons:
    """``v ← kept v + gain I``, as a Linear node that feeds itself."""
    size = neurons.received.size
    kept = 1 - neurons.share("tau", dt) if neurons.kind == "LI" else np.ones(size)
    received = replace(neurons.received.then(Scale(_gain(neurons, dt))), shape=(size,))
    received += Signal.of(neurons.name, (size,)).then(Matrix(np.diag(kept)))
    return replace(neurons, kind="Linear", values={"weight": np.eye(size)}, received=received)
