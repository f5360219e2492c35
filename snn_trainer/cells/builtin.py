"""The built-in cells.

Times are in ms, and every decay is the exact ``exp(-dt / tau)``. A parameter is given as a number (where training
starts), a tuple ``(low, high)`` (drawn from that range and kept in it), or a ``Parameter``. Time constants left at
None span a fixed number of steps, whatever ``dt`` is.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from ..errors import InputError, one_of, positive
from ..surrogates import Exponential, FastSigmoid
from .protocol import Arrays, Cell, Parameter

Setting = float | tuple[float, float] | Parameter
Spike = Callable[[jax.Array], jax.Array]
_EXPONENTIAL, _FAST_SIGMOID = Exponential(), FastSigmoid()


def _learned(value: Setting, bounds: tuple[float, float | None]) -> Parameter:
    if isinstance(value, Parameter):
        return value
    return Parameter(value, value if isinstance(value, tuple) else bounds)


def _fixed(value: Setting) -> Parameter:
    return value if isinstance(value, Parameter) else Parameter(value, trained=False)


def _tau(name: str, value: Setting | None, dt: float, steps: tuple[float, float]) -> Parameter:
    tau = _learned((steps[0] * dt, steps[1] * dt) if value is None else value, (0.0, None))
    shortest = float(np.min(tau.initial))
    if not shortest > 0:
        raise InputError(f"{name} is a time constant in ms and must be above 0, not {tau.initial}.")
    low, high = tau.bounds or (None, None)
    return replace(tau, bounds=(low if low and low > 0 else min(dt / 2, shortest), high))


def _decay(tau: jax.Array, dt: float) -> jax.Array:
    return jnp.exp(-dt / tau)


def _reset(kind: str, v: jax.Array, spike: jax.Array, threshold: jax.Array) -> jax.Array:
    fired = stop_gradient(spike)
    return v * (1 - fired) if kind == "zero" else v - threshold * fired


@dataclass(frozen=True, eq=False, kw_only=True)
class IF(Cell):
    """Integrate-and-fire, with no leak: ``v ← v + I``, then a spike and a reset where ``v > threshold``.

    ``threshold``, ``reset`` and ``surrogate`` are as for ``LIF``.

    >>> state, spike = IF(reset="subtract").step({"threshold": 1.0}, {"v": 0.5}, 0.75)
    >>> float(state["v"]), float(spike)
    (0.25, 1.0)
    """

    threshold: Setting = 1.0
    reset: str = "zero"
    surrogate: Spike = _FAST_SIGMOID
    state: ClassVar = {"v": 0.0}

    def __post_init__(self) -> None:
        one_of("reset", self.reset, ("zero", "subtract"))

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        return {"threshold": _fixed(self.threshold)}

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        v = state["v"] + current
        spike = self.surrogate(v - constants["threshold"])
        return {"v": _reset(self.reset, v, spike, constants["threshold"])}, spike


@dataclass(frozen=True, eq=False, kw_only=True)
class LIF(Cell):
    """Leaky integrate-and-fire: ``v ← α v + (1 - α) I``, then a spike and a reset where ``v > threshold``.

    ``tau`` defaults to 5-25 steps. ``reset`` is "zero" or "subtract". The threshold is not trained unless it is
    given as a ``Parameter``.

    >>> import snn_trainer as st
    >>> st.Population(2, st.LIF(tau=20.0, reset="subtract")).tau.tolist()
    [20.0, 20.0]
    """

    tau: Setting | None = None
    threshold: Setting = 1.0
    reset: str = "zero"
    surrogate: Spike = _FAST_SIGMOID
    state: ClassVar = {"v": 0.0}

    def __post_init__(self) -> None:
        one_of("reset", self.reset, ("zero", "subtract"))

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        return {"tau": _tau("tau", self.tau, dt, (5, 25)), "threshold": _fixed(self.threshold)}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        return {"alpha": _decay(parameters["tau"], dt), "threshold": parameters["threshold"]}

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        v = current + constants["alpha"] * (state["v"] - current)
        spike = self.surrogate(v - constants["threshold"])
        return {"v": _reset(self.reset, v, spike, constants["threshold"])}, spike


@dataclass(frozen=True, eq=False, kw_only=True)
class CubaLIF(LIF):
    """``LIF`` behind a synaptic current, ``i ← σ i + (1 - σ) I``. ``tau_syn`` defaults to 2-10 steps.

    >>> CubaLIF().parameters(dt=0.5)["tau_syn"].bounds
    (1.0, 5.0)
    """

    tau_syn: Setting | None = None
    state: ClassVar = {"v": 0.0, "i": 0.0}

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        return {**super().parameters(dt), "tau_syn": _tau("tau_syn", self.tau_syn, dt, (2, 10))}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        return {**super().prepare(parameters, dt), "sigma": _decay(parameters["tau_syn"], dt)}

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        i = current + constants["sigma"] * (state["i"] - current)
        membrane, spike = super().step(constants, state, i)
        return {**membrane, "i": i}, spike


@dataclass(frozen=True, eq=False, kw_only=True)
class ALIF(LIF):
    """``LIF`` with an adaptive threshold and a refractory period, after Bellec et al. (2020).

    The threshold is ``threshold + beta a``, where ``a`` rises by 1 with each spike and decays with ``tau_adapt``
    (60-300 steps by default). For ``refractory`` ms after a spike the neuron integrates but cannot fire.

    >>> list(ALIF(refractory=2.0).parameters(dt=1.0))
    ['tau', 'threshold', 'tau_adapt', 'beta']
    """

    tau_adapt: Setting | None = None
    beta: Setting = (0.0, 0.3)
    refractory: float = 0.0
    surrogate: Spike = _EXPONENTIAL
    state: ClassVar = {"v": 0.0, "a": 0.0, "wait": 0.0}

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        tau_adapt = _tau("tau_adapt", self.tau_adapt, dt, (60, 300))
        return {**super().parameters(dt), "tau_adapt": tau_adapt, "beta": _learned(self.beta, (0.0, None))}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        steps = positive("refractory", self.refractory, or_zero=True) / dt
        if abs(steps - round(steps)) > 1e-6:
            raise InputError(f"refractory={self.refractory} ms is not a whole number of steps of dt={dt} ms.")
        return {
            **super().prepare(parameters, dt),
            "rho": _decay(parameters["tau_adapt"], dt),
            "beta": parameters["beta"],
            "pause": jnp.asarray(float(round(steps))),
        }

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        v = current + constants["alpha"] * (state["v"] - current)
        threshold = constants["threshold"] + constants["beta"] * state["a"]
        spike = jnp.where(state["wait"] > 0, 0.0, self.surrogate(v - threshold))
        return {
            "v": _reset(self.reset, v, spike, constants["threshold"]),
            "a": constants["rho"] * state["a"] + spike,
            "wait": stop_gradient(jnp.where(spike > 0, constants["pause"], jnp.maximum(state["wait"] - 1, 0.0))),
        }, spike


@dataclass(frozen=True, eq=False, kw_only=True)
class CobaLIF(LIF):
    """``LIF`` with conductances, in units of the leak's. Its ports are "current", "excitatory" and "inhibitory"::

        g ← σ g + (1 - σ) input,  for each of the two conductances
        v ← v∞ + (v - v∞) exp(-G dt / tau),  where G = 1 + gₑ + gᵢ and v∞ = (I + gₑ Eₑ + gᵢ Eᵢ) / G

    Rest is at 0 and the threshold at 1, so the default reversal potentials suit a threshold 15 mV above rest. Weights
    into a conductance are never negative, and under Dale's law only neurons of its kind open it. ``tau_excitatory``
    defaults to 2-10 steps, and ``tau_inhibitory`` to 5-20.

    >>> import snn_trainer as st
    >>> projections = [st.Projection("input", "cells", port="inhibitory")]
    >>> net = st.Network(3, {"cells": st.Population(4, st.CobaLIF())}, projections, "cells")
    >>> bool((net.projections[0].weights >= 0).all())
    True
    """

    tau_excitatory: Setting | None = None
    tau_inhibitory: Setting | None = None
    reversal_excitatory: Setting = 4.0
    reversal_inhibitory: Setting = -1.0
    state: ClassVar = {"v": 0.0, "excitatory": 0.0, "inhibitory": 0.0}
    ports: ClassVar = ("current", "excitatory", "inhibitory")
    conductances: ClassVar = {"excitatory": 1, "inhibitory": -1}

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        return {
            **super().parameters(dt),
            "tau_excitatory": _tau("tau_excitatory", self.tau_excitatory, dt, (2, 10)),
            "tau_inhibitory": _tau("tau_inhibitory", self.tau_inhibitory, dt, (5, 20)),
            "reversal_excitatory": _fixed(self.reversal_excitatory),
            "reversal_inhibitory": _fixed(self.reversal_inhibitory),
        }

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        constants = {"leak": dt / parameters["tau"], "threshold": parameters["threshold"]}
        for kind in self.conductances:
            constants[f"decay_{kind}"] = _decay(parameters[f"tau_{kind}"], dt)
            constants[f"reversal_{kind}"] = parameters[f"reversal_{kind}"]
        return constants

    def step(
        self, constants: Arrays, state: Arrays, current: jax.Array, *inputs: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        opened = {}
        for kind, signal in zip(self.conductances, inputs, strict=True):
            opening = jnp.where(signal < 0, 0.0, signal)  # A source that is not spikes may be negative.
            opened[kind] = opening + constants[f"decay_{kind}"] * (state[kind] - opening)
        total = 1 + opened["excitatory"] + opened["inhibitory"]
        goal = sum((g * constants[f"reversal_{kind}"] for kind, g in opened.items()), current) / total
        v = goal + jnp.exp(-constants["leak"] * total) * (state["v"] - goal)
        spike = self.surrogate(v - constants["threshold"])
        return {"v": _reset(self.reset, v, spike, constants["threshold"]), **opened}, spike


@dataclass(frozen=True, eq=False, kw_only=True)
class TwoCompartmentLIF(LIF):
    """``LIF`` with a passive dendrite, which spikes do not reset. Its ports are "soma" and "dendrite"::

        d ← δ d + (1 - δ) (I_dendrite + c (v - d))
        v ← α v + (1 - α) (I_soma + c (d - v))

    ``tau_dendrite`` defaults to 10-50 steps. ``coupling``, c, is in units of the leak.

    >>> TwoCompartmentLIF().ports
    ('soma', 'dendrite')
    """

    tau_dendrite: Setting | None = None
    coupling: Setting = (0.2, 1.0)
    state: ClassVar = {"v": 0.0, "dendrite": 0.0}
    ports: ClassVar = ("soma", "dendrite")

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        tau_dendrite = _tau("tau_dendrite", self.tau_dendrite, dt, (10, 50))
        coupling = _learned(self.coupling, (0.0, 1.0))
        return {**super().parameters(dt), "tau_dendrite": tau_dendrite, "coupling": coupling}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        delta = _decay(parameters["tau_dendrite"], dt)
        return {**super().prepare(parameters, dt), "delta": delta, "coupling": parameters["coupling"]}

    def step(
        self, constants: Arrays, state: Arrays, current: jax.Array, *inputs: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        drive = inputs[0] + constants["coupling"] * (state["v"] - state["dendrite"])
        dendrite = drive + constants["delta"] * (state["dendrite"] - drive)
        soma, spike = super().step(constants, state, current + constants["coupling"] * (dendrite - state["v"]))
        return {**soma, "dendrite": dendrite}, spike


@dataclass(frozen=True, eq=False, kw_only=True)
class TsodyksLIF(LIF):
    """``LIF`` whose synapses facilitate and depress, after Tsodyks, Pawelzik and Markram (1998)::

        u ← φ u,  x ← 1 - ρ (1 - x),  then with the spike z:  u ← u + release (1 - u) z,  r = u x z,  x ← x - r

    It sends ``r / release``, so a first spike counts as 1, and is counted and calibrated by z. ``tau_facilitation``
    and ``tau_depression``, the time constants of φ and ρ, default to 20 and 200 ms. None of the three is trained
    unless it is given as a range or a ``Parameter``.

    >>> import snn_trainer as st
    >>> list(st.TsodyksLIF(release=0.15, tau_facilitation=1500.0).state)
    ['v', 'u', 'x', 'spike']
    """

    release: Setting = 0.5
    tau_facilitation: Setting = 20.0
    tau_depression: Setting = 200.0
    state: ClassVar = {"v": 0.0, "u": 0.0, "x": 1.0, "spike": 0.0}

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        own = {name: _tau(name, getattr(self, name), dt, (1, 1)) for name in ("tau_facilitation", "tau_depression")}
        own["release"] = _learned(self.release, (1e-3, 1.0))
        if not 0 < np.min(own["release"].initial) <= np.max(own["release"].initial) <= 1:
            raise InputError(f"release is a share of the resources, above 0 and at most 1, not {self.release}.")
        fixed = [name for name in own if not isinstance(getattr(self, name), tuple | Parameter)]
        return {**super().parameters(dt), **own, **{name: replace(own[name], trained=False) for name in fixed}}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        return {
            **super().prepare(parameters, dt),
            "phi": _decay(parameters["tau_facilitation"], dt),
            "rho": _decay(parameters["tau_depression"], dt),
            "release": parameters["release"],
            "scale": 1 / parameters["release"],
        }

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        membrane, spike = super().step(constants, state, current)
        u = constants["phi"] * state["u"]
        u = u + constants["release"] * (1 - u) * spike
        x = 1 - constants["rho"] * (1 - state["x"])
        released = u * x * spike
        return {**membrane, "u": u, "x": x - released, "spike": spike}, released * constants["scale"]


@dataclass(frozen=True, eq=False, kw_only=True)
class AdLIF(Cell):
    """The symplectic-Euler adaptive neuron of Baronig et al., which can resonate::

        v ← α v + (1 - α) (I - w),  then a spike z and a reset to 0 where v > 1
        w ← β w + (1 - β) 120 (a v + b z)

    ``tau`` defaults to 5-25 steps and ``tau_adapt`` to 60-300 steps, the published ranges.

    >>> AdLIF().parameters(dt=4.0)["tau"].bounds
    (20.0, 100.0)
    """

    tau: Setting | None = None
    tau_adapt: Setting | None = None
    a: Setting = (0.0, 1.0)
    b: Setting = (0.0, 2.0)
    surrogate: Spike = _EXPONENTIAL
    state: ClassVar = {"v": 0.0, "w": 0.0}

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        return {
            "tau": _tau("tau", self.tau, dt, (5, 25)),
            "tau_adapt": _tau("tau_adapt", self.tau_adapt, dt, (60, 300)),
            "a": _learned(self.a, (0.0, 1.0)),
            "b": _learned(self.b, (0.0, 2.0)),
        }

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        coupling = -120 * jnp.expm1(-dt / parameters["tau_adapt"])
        return {
            "alpha": _decay(parameters["tau"], dt),
            "beta": _decay(parameters["tau_adapt"], dt),
            "a": coupling * parameters["a"],
            "b": coupling * parameters["b"],
        }

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        drive = current - state["w"]
        v = drive + constants["alpha"] * (state["v"] - drive)
        spike = self.surrogate(v - 1)
        v = v * (1 - stop_gradient(spike))
        return {"v": v, "w": constants["beta"] * state["w"] + constants["a"] * v + constants["b"] * spike}, spike


@dataclass(frozen=True, eq=False, kw_only=True)
class Leaky(Cell):
    """The readout's cell, ``v ← κ v + (1 - κ) I``, whose output is ``v``. ``tau`` defaults to 5 steps.

    With ``tau=0`` it has no memory and no parameter, and sends its current as it is.

    >>> Leaky().step({"kappa": 0.75}, {"v": 0.0}, 1.0)
    ({'v': 0.25}, 0.25)
    """

    tau: Setting | None = None
    state: ClassVar = {"v": 0.0}
    spiking = False

    @property
    def has_memory(self) -> bool:
        return not (isinstance(self.tau, Real) and self.tau == 0)

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        return {"tau": _tau("tau", 5 * dt if self.tau is None else self.tau, dt, (5, 5))} if self.has_memory else {}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        return {"kappa": _decay(parameters["tau"], dt)} if self.has_memory else {}

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        v = current + constants["kappa"] * (state["v"] - current) if self.has_memory else current
        return {"v": v}, v


@dataclass(frozen=True, eq=False, kw_only=True)
class Poisson(Cell):
    """Fires at random, at ``rate`` Hz plus its input, and at most once a step. The gradient is that of its mean.

    ``rate`` is not trained unless it is given as a range or a ``Parameter``. The state is the chance of a spike.

    >>> Poisson().step({"rate": 15.0, "seconds": 0.001}, {}, 5.0, 0.01)[1].item()
    1.0
    """

    rate: Setting = 0.0
    state: ClassVar = {"chance": 0.0}
    ports: ClassVar = ("rate", "draw")
    draws: ClassVar = ("draw",)

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        rate = _learned(self.rate, (0.0, 1000 / dt))
        if not 0 <= np.min(rate.initial) <= np.max(rate.initial) <= 1000 / dt:
            raise InputError(
                f"A Poisson neuron fires at most once a step, so its rate is from 0 to {1000 / dt:g} Hz, not "
                f"{self.rate}. For the sum of many trains, use st.PoissonDrive."
            )
        return {"rate": rate if isinstance(self.rate, tuple | Parameter) else replace(rate, trained=False)}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        return {"rate": parameters["rate"], "seconds": jnp.asarray(dt / 1000)}

    def step(
        self, constants: Arrays, state: Arrays, current: jax.Array, *inputs: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        chance = (constants["rate"] + current) * constants["seconds"]
        return {"chance": chance}, jnp.where(inputs[0] < chance, 1.0, 0.0) + (chance - stop_gradient(chance))


_ACTIVATIONS = {
    "tanh": jnp.tanh,
    "relu": lambda v: jnp.where(v > 0, v, 0.0),
    "softplus": jax.nn.softplus,
    "sigmoid": jax.nn.sigmoid,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Rate(Cell):
    """A rate unit: ``v ← α v + (1 - α) I``, which sends ``activation(v)``.

    ``activation`` is "tanh", "relu", "softplus" or "sigmoid". ``tau`` defaults to 5-25 steps. What it sends is
    recorded, lesioned and penalised as spikes are.

    >>> Rate(activation="relu").step({"alpha": 0.75}, {"v": 0.0}, 2.0)[1].item()
    0.5
    """

    tau: Setting | None = None
    activation: str = "tanh"
    state: ClassVar = {"v": 0.0}
    graded: ClassVar = True

    def __post_init__(self) -> None:
        one_of("activation", self.activation, list(_ACTIVATIONS))

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        return {"tau": _tau("tau", self.tau, dt, (5, 25))}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        return {"alpha": _decay(parameters["tau"], dt)}

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        v = current + constants["alpha"] * (state["v"] - current)
        return {"v": v}, _ACTIVATIONS[self.activation](v)


@dataclass(frozen=True, eq=False, kw_only=True)
class ReLU(Cell):
    """The unit of an ordinary network: it has no memory, and sends ``max(I, 0)``. ``from_relu`` makes it spike.

    >>> ReLU().step({}, {"v": 0.0}, jnp.array([-1.0, 2.0]))[1].tolist()
    [0.0, 2.0]
    """

    state: ClassVar = {"v": 0.0}
    graded: ClassVar = True

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        return {"v": current}, _ACTIVATIONS["relu"](current)
