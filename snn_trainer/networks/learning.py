"""Weights that follow a plasticity rule within each trial."""

from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from ..circuit.core import Block
from ..circuit.terms import Dense, Plastic, Route, Sparse, Term
from ..errors import InputError, one_of
from ..plasticity import Plasticity, limits
from . import rules
from . import weights as shaping
from .part import Bounds
from .rules import RuleInPlace, SynapseStep
from .synapses import Synapses


class LearningSynapses(Synapses):
    """The part of a ``Projection`` that holds its rule, if it has one."""

    plasticity_rule: Plasticity | None = None
    _dt: float

    @property
    def plasticity(self) -> Any:
        return self.plasticity_rule and RuleInPlace(self)

    def set_rule_parameter(self, name: str, value: Any) -> None:
        self._check_attached()
        one_of("A parameter of the rule", name, list(self.rule_parameters))
        value = shaping.checked(name, value, ())
        low, high = self._specs()[name].bounds or (None, None)
        if np.clip(value, -np.inf if low is None else low, high) != value:
            raise InputError(f"{name} must stay within its bounds, {low} to {high}, not {value}.")
        self._give(self.rule_parameters[name], value)

    def bounds(self) -> list[Bounds]:
        if self.plasticity_rule is None:
            return super().bounds()
        own = [
            Bounds(self.rule_parameters[name], spec.bounds[0], spec.bounds[1], is_range=True)
            for name, spec in self._specs().items()
            if spec.bounds and spec.trained
        ]
        if self.trained:
            own.append(Bounds(self.W, *limits(self.plasticity_rule)))
        return own + super().bounds()

    def draw_rule(self, rng: np.random.Generator) -> None:
        for name, spec in self._specs().items():
            self._redraw(self.rule_parameters[name], spec.draw(name, 1, rng)[0])

    def plastic(self, name: str, term: Term, spikes: str, third: Route | None) -> tuple[Plastic, list[Block]]:
        """The plastic form of its product, and the blocks of its traces, given the signal of the target's spikes."""
        rule = self.plasticity_rule
        assert rule is not None
        if type(term) not in (Dense, Sparse):
            raise InputError(
                f"A rule changes a matrix or a list of synapses, but {self!r} makes a {type(term).__name__}."
            )
        step = SynapseStep.of(rule)
        values = {name: variable.value for name, variable in self.rule_parameters.items()}

        def decays(traces: Any) -> dict[str, jax.Array]:
            return {trace: jnp.exp(-self._dt / values[tau]) for trace, tau in traces.items()}

        pre = rules.trace_block(
            step, name, "pre", Route.whole(term.source, self.sizes[0], term.delay), decays(rule.pre_traces)
        )
        post = rules.trace_block(
            step, name, "post", Route.whole(spikes, self.sizes[1]), decays(rule.post_traces), third
        )
        low, high = map(jnp.asarray, limits(rule))
        for _, lowest, highest, *_ in self._wiring_bounds():
            low, high = jnp.clip(low, lowest, highest), jnp.clip(high, lowest, highest)
        plastic = Plastic(
            term.source,
            term.weights,
            senders=term.senders if isinstance(term, Sparse) else None,
            receivers=term.receivers if isinstance(term, Sparse) else None,
            low=low.astype(self._dtype),
            high=high.astype(self._dtype),
            constants=tuple(values[name] for name in rule.parameters()),
            decays=tuple(decays(rule.synapse_traces).values()),
            change=step,
            of_senders=pre.outputs,
            of_receivers=(spikes, *post.outputs),
            triggers=1 + (third is not None),
            name=name,
            delay=term.delay,
        )
        return plastic, [block for block in (pre, post) if block.outputs]

    def _take_rule(self, rule: Plasticity | None) -> None:
        self.plasticity_rule = None if rule is None else rules.checked(rule)
        self.rule_parameters = bm.VarDict({name: self._variable((), x.trained) for name, x in self._specs(0.0).items()})

    def _specs(self, dt: float | None = None) -> dict[str, Any]:
        return {} if self.plasticity_rule is None else rules.specs(self.plasticity_rule, self._dt if dt is None else dt)

    def _first_weights(self, rng: np.random.Generator) -> np.ndarray:
        """Between two bounds they are uniform."""
        if self.plasticity_rule is None:
            return super()._first_weights(rng)
        low, high = limits(self.plasticity_rule)
        if not np.isfinite([low, high]).all():
            drawn = super()._first_weights(rng)
            return np.clip(np.abs(drawn) if low >= 0 else -np.abs(drawn) if high <= 0 else drawn, low, high)
        if self.signs is not None:
            ends = shaping.between_signs(self.signs_in_effect())
            low, high = np.clip(low, *ends), np.clip(high, *ends)
        return low + (high - low) * rng.random(self.W.shape)

    def _check_weights(self, values: np.ndarray) -> None:
        super()._check_weights(values)
        if self.plasticity_rule is None:
            return
        low, high = limits(self.plasticity_rule)
        if self.signs is not None and ((low >= 0 and (self.signs < 0).all()) or (high <= 0 and (self.signs > 0).all())):
            raise InputError(
                f"The rule's bounds, {low:g} to {high:g}, leave no weight of the sign that Dale's law gives "
                f"{self.source!r}. Inhibition by a current takes bounds such as (-10.0, 0.0)."
            )
        present = np.asarray(values if self.mask is None else values[np.asarray(self.mask.value)], np.float32)
        if (outside := (present < np.float32(low)) | (present > np.float32(high))).any():
            raise InputError(f"A weight of {present[outside][0]:g} is outside the rule's bounds, {low:g} to {high:g}.")

    def _edit(self, name: str, value: Any) -> bool:
        if self.plasticity_rule is not None and ((name == "bits" and value is not None) or name == "gain"):
            raise InputError(f"Plastic weights are as the rule leaves them, so they take no {name}.")
        return super()._edit(name, value)
