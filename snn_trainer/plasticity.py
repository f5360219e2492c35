"""Rules by which a synapse changes within a trial, each written once for every back end.

Times are in ms. A parameter is a number, which is not trained, or a ``Parameter``.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from .cells import Arrays, Parameter
from .errors import InputError, positive

Setting = float | Parameter
ThirdFactor = str | tuple[str, int]


class Plasticity:
    """Subclass this for a rule of your own. Written in plain JAX, it gets a kernel with no further work.

    In each step, the spikes that arrive are first transmitted by the weights as they stand. Every trace then decays by
    ``exp(-dt / tau)``. Once the target has stepped, ``on_pre`` times the arriving spike and ``on_post`` times the
    target's spike are added, both worked out from the same values, and then ``on_third_factor`` times that factor.
    The weight is clipped to ``bounds``. Last, each neuron's traces gain its spike.

    The three methods take the parameters and the ``synapse``: its weight "w" and all traces, by name. They return what
    is added to "w" or to the synapse's own traces. They must be pure, and treat each synapse alone.

    Attributes:
        bounds: ``(low, high)`` of the weights, or None. Dale's law and masks narrow them.
        third_factor: a population's name or "input", with one value for all target neurons or one for each; or
            ``(name, index)`` for one of its values. It is read in the same step.

    >>> import snn_trainer as st
    >>> class Hebb(st.Plasticity):
    ...     pre_traces = {"x": "tau"}
    ...     bounds = (0.0, 1.0)
    ...
    ...     def parameters(self):
    ...         return {"rate": st.Parameter(0.01), "tau": 20.0}
    ...
    ...     def on_post(self, parameters, synapse):
    ...         return {"w": parameters["rate"] * (synapse["x"] - synapse["w"])}
    >>> st.Projection("input", "cortex", plasticity=Hebb())
    Projection('input', 'cortex')
    """

    pre_traces: ClassVar[Mapping[str, str]] = {}
    """The traces of each sending neuron's spikes, each with the name of the parameter that is its time constant."""

    post_traces: ClassVar[Mapping[str, str]] = {}
    """The same for each receiving neuron."""

    synapse_traces: ClassVar[Mapping[str, str]] = {}
    """The same for each synapse, such as its eligibility. They start at 0, and only the rule adds to them."""

    bounds: tuple[float, float] | None = None
    third_factor: ThirdFactor | None = None

    def parameters(self) -> Mapping[str, Setting]:
        """The rule's parameters by name. Each is one number for the whole projection."""
        return {}

    def on_pre(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        """What a spike that arrives adds."""
        return {}

    def on_post(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        """What a spike of the receiving neuron adds."""
        return {}

    def on_third_factor(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        """What a third factor of 1 adds in one step."""
        return {}

    def trace(self, name: str, decayed: jax.Array, spikes: jax.Array) -> jax.Array:
        """A neuron's trace at the end of a step. For nearest spikes only: ``decayed * (1 - spikes) + spikes``."""
        return decayed + spikes


@dataclass(frozen=True, eq=False, kw_only=True)
class STDP(Plasticity):
    """Spike-timing-dependent plasticity between all pairs of spikes (Song, Miller and Abbott, 2000)::

        w += potentiation x_pre post - depression pre x_post

    With an ``exponent`` μ above 0 it depends on the weight (Gütig et al., 2003): where u is the weight's place between
    its bounds, from 0 to 1, potentiation is times ``(1 - u) ** μ`` and depression times ``u ** μ``.

    >>> STDP(potentiation=0.5, bounds=(0.0, 4.0), exponent=1.0).on_post({"potentiation": 0.5}, {"w": 3.0, "x_pre": 1.0})
    {'w': 0.125}
    """

    potentiation: Setting = 0.01
    depression: Setting = 0.01
    tau_pre: Setting = 20.0
    tau_post: Setting = 20.0
    bounds: tuple[float, float] | None = None
    exponent: float = 0.0
    pre_traces: ClassVar = {"x_pre": "tau_pre"}
    post_traces: ClassVar = {"x_post": "tau_post"}

    def __post_init__(self) -> None:
        if positive("exponent", self.exponent, or_zero=True) and not all(map(math.isfinite, limits(self))):
            raise InputError(f"STDP that depends on the weight needs both bounds, not {self.bounds}.")

    def parameters(self) -> Mapping[str, Setting]:
        return {name: getattr(self, name) for name in ("potentiation", "depression", "tau_pre", "tau_post")}

    def on_pre(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        return {"w": -parameters["depression"] * synapse["x_post"] * self._room(synapse["w"] - limits(self)[0])}

    def on_post(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        return {"w": parameters["potentiation"] * synapse["x_pre"] * self._room(limits(self)[1] - synapse["w"])}

    def _room(self, distance: jax.Array) -> jax.Array | float:
        if self.exponent == 0:
            return 1.0
        low, high = limits(self)
        share = distance / (high - low)
        return share if self.exponent == 1 else jnp.maximum(share, 1e-12) ** self.exponent  # A root has no slope at 0.


@dataclass(frozen=True, eq=False, kw_only=True)
class InhibitorySTDP(Plasticity):
    """Inhibition that grows until its target fires at ``target_rate`` Hz (Vogels et al., 2011)::

        w += learning_rate (x_pre post + pre (x_post - 2 target_rate tau))

    That suits weights into a conductance. Where the upper bound is 0 or less, they grow downwards instead.

    >>> rule = InhibitorySTDP(learning_rate=0.5, bounds=(-10.0, 0.0))
    >>> rule.on_pre(rule.parameters(), {"x_post": 0.0})
    {'w': 0.06}
    """

    learning_rate: Setting = 0.01
    target_rate: Setting = 3.0
    tau: Setting = 20.0
    bounds: tuple[float, float] | None = (0.0, math.inf)
    pre_traces: ClassVar = {"x_pre": "tau"}
    post_traces: ClassVar = {"x_post": "tau"}

    def parameters(self) -> Mapping[str, Setting]:
        return {name: getattr(self, name) for name in ("learning_rate", "target_rate", "tau")}

    def on_pre(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        return self._stronger(parameters, synapse["x_post"] - parameters["target_rate"] * parameters["tau"] / 500)

    def on_post(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        return self._stronger(parameters, synapse["x_pre"])

    def _stronger(self, parameters: Arrays, amount: jax.Array) -> Arrays:
        return {"w": (-1 if limits(self)[1] <= 0 else 1) * parameters["learning_rate"] * amount}


@dataclass(frozen=True, eq=False, kw_only=True)
class ThreeFactor(STDP):
    """``STDP``'s change goes into each synapse's eligibility e, which a third factor M turns into weight::

        e += potentiation x_pre post - depression pre x_post,  then  w += learning_rate M e

    e decays with ``tau_eligibility``. M counts at each step, so a reward of one step gives ``learning_rate e`` once.

    >>> ThreeFactor(third_factor=("input", 0)).on_third_factor({"learning_rate": 0.5}, {"eligibility": 0.2})
    {'w': 0.1}
    """

    third_factor: ThirdFactor | None = None
    learning_rate: Setting = 1.0
    tau_eligibility: Setting = 1000.0
    synapse_traces: ClassVar = {"eligibility": "tau_eligibility"}

    def parameters(self) -> Mapping[str, Setting]:
        return {**super().parameters(), "learning_rate": self.learning_rate, "tau_eligibility": self.tau_eligibility}

    def on_pre(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        return {"eligibility": super().on_pre(parameters, synapse)["w"]}

    def on_post(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        return {"eligibility": super().on_post(parameters, synapse)["w"]}

    def on_third_factor(self, parameters: Arrays, synapse: Arrays) -> Arrays:
        return {"w": parameters["learning_rate"] * synapse["eligibility"]}


def limits(rule: Plasticity) -> tuple[float, float]:
    """A rule's bounds, with infinities where it has none."""
    try:
        low, high = (None, None) if rule.bounds is None else rule.bounds
        ends = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    except (TypeError, ValueError):
        ends = math.nan, math.nan
    if not ends[0] < ends[1]:
        raise InputError(f"A rule's bounds must be (low, high) with low below high, or None, not {rule.bounds!r}.")
    return ends
