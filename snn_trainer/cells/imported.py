"""Other tools' neurons as cells. Run folders name these classes; users meet NIR's only through ``from_nir``."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from ..errors import one_of
from ..surrogates import Exponential
from .builtin import LIF, Spike
from .protocol import Arrays, Cell, Parameter

MS = 1000.0  # To a second, which is NIR's unit of time.
CHOICES = {"method": ("euler", "exponential"), "reset": ("zero", "subtract", "sinabs")}  # The first is the default.
NEURONS = {
    "I": ("r",),
    "IF": ("r", "v_threshold", "v_reset"),
    "LI": ("tau", "r", "v_leak"),
    "LIF": ("tau", "r", "v_leak", "v_threshold", "v_reset"),
    "CubaLI": ("tau_syn", "tau_mem", "r", "v_leak", "w_in"),
    "CubaLIF": ("tau_syn", "tau_mem", "r", "v_leak", "w_in", "v_threshold", "v_reset"),
}
"""Each type of neuron node, and its parameters."""
TIME_CONSTANTS = ("tau", "tau_mem", "tau_syn")


def _fire_repeatedly(v: jax.Array, threshold: jax.Array, surrogate: Spike) -> tuple[jax.Array, jax.Array]:
    """The voltage that is left, and the number of spikes. Their slope is that of the first."""
    first = surrogate(v / threshold - 1)
    spikes = stop_gradient(jnp.floor(jnp.maximum(v / threshold, 0)))
    return v - threshold * spikes, spikes + (first - stop_gradient(first))


@dataclass(frozen=True, eq=False, kw_only=True)
class SinabsLIF(LIF):
    """``LIF`` as Sinabs runs it, for ``to_nir(target="sinabs")``. It fires as often in a step as its voltage allows::

        v ← α v + (1 - α) I,  z = ⌊max(v, 0) / threshold⌋,  v ← v - threshold z

    ``tau`` (ms), ``threshold`` and ``surrogate`` are as for ``LIF``.

    Example:
        >>> import numpy as np
        >>> import snn_trainer as st
        >>> constants = {"alpha": 0.5, "threshold": 1.0}
        >>> state, spikes = st.SinabsLIF().step(constants, {"v": 0.0}, np.float32(5.0))
        >>> float(spikes), float(state["v"])
        (2.0, 0.5)
    """

    reset: str = "sinabs"

    def __post_init__(self) -> None:
        one_of("A SinabsLIF's reset", self.reset, ("sinabs",))

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        v = current + constants["alpha"] * (state["v"] - current)
        v, spikes = _fire_repeatedly(v, constants["threshold"], self.surrogate)
        return {"v": v}, spikes


@dataclass(frozen=True, eq=False, kw_only=True)
class NirNeuron(Cell):
    """A node of type ``node``. Its parameters keep NIR's names, with time constants in ms; only those are trained."""

    node: str
    r: Any
    tau: Any = None
    v_leak: Any = None
    v_threshold: Any = None
    v_reset: Any = None
    method: str = "euler"
    reset: str = "zero"
    surrogate: Spike = field(default_factory=Exponential)
    state: ClassVar = {"v": 0.0}

    @property
    def spiking(self) -> bool:
        return self.v_threshold is not None

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        shortest = dt if self.method == "euler" else dt / 2  # Below dt, Euler's step overshoots.

        def parameter(name: str, values: np.ndarray) -> Parameter:
            if name in TIME_CONSTANTS:
                return Parameter(values, (min(shortest, float(np.min(values))), None))
            return Parameter(values, trained=False)

        return {name: parameter(name, getattr(self, name)) for name in NEURONS[self.node]}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        constants = dict(parameters)
        for name in set(TIME_CONSTANTS) & set(parameters):
            factor = dt / constants.pop(name)
            constants["synapse" if name == "tau_syn" else "membrane"] = (
                factor if self.method == "euler" else jnp.exp(-factor)
            )
        if "membrane" not in constants:
            constants["r"] = parameters["r"] * (dt / MS)
        if self.spiking:
            # Files use any unit of voltage, so the surrogate's width counts in distances from reset to threshold.
            gap = jnp.abs(parameters["v_threshold"] - parameters["v_reset"])
            constants["per_gap"] = 1 / jnp.where(gap > 0, gap, 1)
        return constants

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        if "membrane" in constants:
            v = self._relaxed(state["v"], constants["v_leak"] + constants["r"] * current, constants["membrane"])
        else:
            v = state["v"] + constants["r"] * current
        if not self.spiking:
            return {"v": v}, v
        if self.reset == "sinabs":
            v, spikes = _fire_repeatedly(v, constants["v_threshold"], self.surrogate)
            return {"v": jnp.maximum(v, -constants["v_threshold"]) if self.node == "IF" else v}, spikes
        spike = self.surrogate((v - constants["v_threshold"]) * constants["per_gap"])
        fired = stop_gradient(spike)
        if self.reset == "subtract":
            return {"v": v - constants["v_threshold"] * fired}, spike
        return {"v": v * (1 - fired) + constants["v_reset"] * fired}, spike

    def _relaxed(self, value: jax.Array, target: jax.Array, factor: jax.Array) -> jax.Array:
        if self.method == "euler":
            return value + factor * (target - value)
        return target + factor * (value - target)  # As the built-in cells write it, so that it rounds alike.


@dataclass(frozen=True, eq=False, kw_only=True)
class NirCubaNeuron(NirNeuron):
    """The same behind a synaptic current, which reaches the voltage in the same step."""

    tau_syn: Any
    tau_mem: Any
    w_in: Any
    state: ClassVar = {"v": 0.0, "i": 0.0}

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        i = self._relaxed(state["i"], constants["w_in"] * current, constants["synapse"])
        membrane, output = super().step(constants, state, i)
        return {**membrane, "i": i}, output


@dataclass(frozen=True, eq=False)
class NirOutput(Cell):
    """Passes its current on, for a graph that ends in weights, or has several maps in a row."""

    state: ClassVar = {"v": 0.0}
    spiking = False

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        return {"v": current}, current
