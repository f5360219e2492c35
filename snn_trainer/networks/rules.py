"""A plasticity rule on a projection: its parameters, and the term and the blocks that it adds to a circuit."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import fingerprints
from ..cells import Parameter
from ..circuit.core import Arrays, Block, Port
from ..circuit.terms import Route
from ..errors import InputError
from ..plasticity import Plasticity, limits
from .blocks import Step
from .part import is_ours

WEIGHT = "w"


def checked(rule: object) -> Plasticity:
    if not isinstance(rule, Plasticity):
        raise InputError(f"plasticity must be an instance of st.Plasticity, such as st.STDP(), not {rule!r}.")
    limits(rule)
    name = type(rule).__name__
    traces = [*rule.pre_traces.items(), *rule.post_traces.items(), *rule.synapse_traces.items()]
    if len({WEIGHT, "weights", *(trace for trace, _ in traces)}) < len(traces) + 2:
        raise InputError(f'Each trace of {name} needs a name of its own, other than "w" and "weights".')
    for trace, tau in traces:
        if tau not in rule.parameters():
            raise InputError(f"The trace {trace!r} of {name} decays with {tau!r}, which is none of its parameters.")
    is_modulated = type(rule).on_third_factor is not Plasticity.on_third_factor
    if is_modulated and rule.third_factor is None:
        raise InputError(f'{name} needs a third_factor: a population\'s name, or a channel such as ("input", 0).')
    if rule.third_factor is not None and not is_modulated:
        raise InputError(f"{name} has a third_factor, but no method on_third_factor to use it.")
    SynapseStep.of(rule)  # A faulty rule is refused now, not inside a compiled step.
    return rule


def specs(rule: Plasticity, dt: float) -> dict[str, Parameter]:
    """The rule's parameters. A time constant stays at half a step or more."""
    found = {
        name: x if isinstance(x, Parameter) else Parameter(x, trained=False) for name, x in rule.parameters().items()
    }
    for name in {*rule.pre_traces.values(), *rule.post_traces.values(), *rule.synapse_traces.values()}:
        low, high = found[name].bounds or (None, None)
        if not np.min(found[name].initial) >= dt / 2:
            raise InputError(
                f"{name} is a time constant of at least half a step, {dt / 2:g} ms, not {found[name].initial}."
            )
        found[name] = replace(found[name], bounds=(max(low or 0.0, dt / 2), high))
    return found


class RuleInPlace:
    """``projection.plasticity``: the rule's parameters as they are now, which may be assigned, and its settings."""

    def __init__(self, projection: Any) -> None:
        vars(self)["_projection"] = projection

    def __getattr__(self, name: str) -> Any:
        projection = vars(self)["_projection"]
        variables = projection.rule_parameters
        return variables[name].value if name in variables else getattr(projection.plasticity_rule, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._projection.set_rule_parameter(name, value)

    def __repr__(self) -> str:
        values = (f"{name}={x.value:.4g}" for name, x in self._projection.rule_parameters.items())
        return f"{type(self._projection.plasticity_rule).__name__}({', '.join(values)})"


@dataclass(frozen=True)
class SynapseStep:
    """A rule as the ``change`` of a ``Plastic`` term. Equal ones compare equal, as a ``CellStep`` does."""

    rule: Plasticity = field(compare=False)
    identity: Hashable = None

    @classmethod
    def of(cls, rule: Plasticity) -> "SynapseStep":
        if is_ours(type(rule)):
            return cls(rule, id(rule))
        ports = 4 + (rule.third_factor is not None) + len(rule.pre_traces) + len(rule.post_traces)
        value = jax.ShapeDtypeStruct((2, 3), jnp.float32)
        probes = [(value,) * count for count in (len(rule.parameters()), 1 + len(rule.synapse_traces), ports)]

        def both(*arguments: Arrays) -> Any:
            spikes = arguments[2][0]
            return cls(rule)(*arguments), [rule.trace(x, spikes, spikes) for x in (*rule.pre_traces, *rule.post_traces)]

        return cls(rule, (id(rule), fingerprints.of_jaxpr(jax.make_jaxpr(both)(*probes))))

    def __call__(self, constants: Arrays, state: Arrays, ports: Arrays) -> Step:
        rule = self.rule
        parameters = dict(zip(rule.parameters(), constants, strict=True))
        low, high, pre, *others = ports
        seen = dict(zip(rule.pre_traces, others, strict=False))
        post, *others = others[len(seen) :]
        third = others.pop(0) if rule.third_factor is not None else None
        seen |= zip(rule.post_traces, others, strict=True)
        before = dict(zip((WEIGHT, *rule.synapse_traces), state, strict=True))
        after = self._added(before, post, "on_post", parameters, seen | before)
        after = self._added(after, pre, "on_pre", parameters, seen | before)
        if third is not None:
            after = self._added(after, third, "on_third_factor", parameters, seen | after)
        clipped = jnp.minimum(jnp.maximum(after[WEIGHT], low), high)
        after[WEIGHT] = jnp.where(low < high, clipped, low)  # A masked weight passes no gradient on.
        return tuple(after.values()), ()

    def _added(self, state: dict[str, jax.Array], amount: jax.Array, method: str, *arguments: Mapping) -> dict:
        changes = getattr(self.rule, method)(*arguments)
        if not isinstance(changes, Mapping) or not changes.keys() <= state.keys():
            raise InputError(
                f"{type(self.rule).__name__}.{method} must return a dict of what it adds to {list(state)}."
            )
        return {name: values + amount * changes[name] if name in changes else values for name, values in state.items()}


@dataclass(frozen=True)
class _TraceStep:
    """Sends some traces of the first port's spikes, decayed and without this step's. Any other port passes through."""

    synapse: SynapseStep
    names: tuple[str, ...]

    def __call__(self, constants: Arrays, state: Arrays, ports: Arrays) -> Step:
        decayed = [decay * trace for decay, trace in zip(constants, state, strict=True)]
        after = (self.synapse.rule.trace(*named, ports[0]) for named in zip(self.names, decayed, strict=True))
        return tuple(after), (*ports[1:], *decayed)


def trace_signal(edge: str, side: str, name: str) -> str:
    return f"{edge}:{side} {name}"


def trace_block(
    step: SynapseStep, edge: str, side: str, spikes: Route, decays: Mapping[str, jax.Array], third: Route | None = None
) -> Block:
    """The "pre" or "post" traces of the projection named ``edge``, after any third factor. It may send nothing."""
    width = spikes.runs[0][2]
    names = ["(third factor)"] * (third is not None) + list(decays)
    return Block(
        _TraceStep(step, tuple(decays)),
        width,
        tuple(trace_signal(edge, side, name) for name in names),
        tuple(Port((route,)) for route in (spikes, third) if route is not None),
        tuple(jnp.broadcast_to(decay, width) for decay in decays.values()),
        (0.0,) * len(decays),
        f"{type(step.rule).__name__}.trace",
    )
