"""Standard models of cortex, in mV and ms, at a step of 0.1 ms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import snn_trainer as st
from snn_trainer.cells import Arrays

DT = 0.1
_SPIKE = st.surrogates.FastSigmoid()


@dataclass(frozen=True)
class Refractory:
    """What follows a neuron's integration: a spike, a reset, and a pause in which the voltage is held."""

    threshold: float
    reset: float
    ms: float

    def __call__(self, state: Arrays, v: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
        v = jnp.where(state["wait"] > 0, self.reset, v)
        spike = _SPIKE(v - self.threshold)
        wait = jnp.where(spike > 0, round(self.ms / DT) - 1.0, state["wait"] - 1)
        return {"v": jnp.where(spike > 0, self.reset, v), "wait": wait}, spike


class VogelsAbbott(st.Cell):
    """A leaky neuron with two conductances, in units of the leak's, by Euler's method."""

    state: ClassVar = {"v": -60.0, "ge": 0.0, "gi": 0.0, "wait": 0.0}
    ports: ClassVar = ("excitatory", "inhibitory")
    conductances: ClassVar[Mapping[str, int]] = {"excitatory": 1, "inhibitory": -1}
    fire = Refractory(threshold=-50.0, reset=-60.0, ms=5.0)

    def step(self, constants: Arrays, state: Arrays, current: jax.Array, *more: jax.Array) -> tuple[Arrays, jax.Array]:
        v, ge, gi = state["v"], state["ge"] + current, state["gi"] + more[0]
        after, spike = self.fire(state, v + DT / 20 * (-60 + 20 - v + ge * (0 - v) + gi * (-80 - v)))
        return after | {"ge": ge * (1 - DT / 5), "gi": gi * (1 - DT / 10)}, spike


class DeltaNeuron(st.Cell):
    """A leaky neuron whose voltage jumps by each spike's weight."""

    state: ClassVar = {"v": 0.0, "wait": 0.0}
    fire = Refractory(threshold=20.0, reset=10.0, ms=2.0)

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        return self.fire(state, state["v"] * (1 - DT / 20) + current)


def coba(seed: int = 0) -> tuple[st.Network, dict[str, Any]]:
    """Vogels and Abbott (2005), as in the benchmarks of Brette et al. (2007), and its first voltages."""
    sizes = {"E": 3200, "I": 800}
    projections = [
        st.Projection(source, target, connect=0.02, weights=weight, port=port)
        for source, weight, port in (("E", 0.6, "excitatory"), ("I", 6.7, "inhibitory"))
        for target in sizes
    ]
    populations = {name: st.Population(size, VogelsAbbott()) for name, size in sizes.items()}
    rng = np.random.default_rng(seed)
    initial = {f"{name}.v": rng.uniform(-60, -50, size) for name, size in sizes.items()}
    return st.Network(0, populations, projections, dt=DT, seed=seed), initial


def brunel(seed: int = 0, g: float = 5.0, eta: float = 2.0) -> st.Network:
    """Brunel (2000). ``g`` is inhibition over excitation, and ``eta`` the drive over that which reaches threshold."""
    drive = st.PoissonDrive(rate=eta * 10, weight=0.1, sources=1000)
    populations = {
        name: st.Population(size, DeltaNeuron(), poisson=drive) for name, size in (("E", 10_000), ("I", 2500))
    }
    projections = [
        # Spikes reach a later population in the same step, and the others one step late, so all take 1.5 ms.
        st.Projection(source, target, connect=0.1, weights=weight, delay=1.5 - DT * (source + target != "EI"))
        for source, weight in (("E", 0.1), ("I", -0.1 * g))
        for target in populations
    ]
    return st.Network(0, populations, projections, dt=DT, seed=seed)


def vogels(seed: int = 0) -> st.Network:
    """Vogels et al. (2011): inhibition onto the excitatory neurons starts at zero, and learns. The leak is 10 nS."""
    rule = st.InhibitorySTDP(learning_rate=0.001, target_rate=3.0, tau=20.0, bounds=(0.0, 10.0))
    projections = [
        *(st.Projection("E", target, connect=0.02, weights=0.03, port="excitatory") for target in "EI"),
        st.Projection("I", "I", connect=0.02, weights=0.3, port="inhibitory"),
        st.Projection("I", "E", connect=0.02, weights=0.0, port="inhibitory", plasticity=rule),
    ]
    populations = {"E": st.Population(8000, VogelsAbbott()), "I": st.Population(2000, VogelsAbbott())}
    return st.Network(0, populations, projections, dt=DT, seed=seed)
