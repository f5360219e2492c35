"""One step of a user's network, and its reset, as a graph."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import brainstate
import jax
import jax.numpy as jnp
import numpy as np

from ... import fingerprints
from ...errors import warn
from . import graph
from .graph import Node

_CASTS = ("convert_element_type", "stop_gradient", "copy", "copy_p", "reshape")


class Seen(NamedTuple):
    """What is read off the network as it takes a step. The lists are by population."""

    output: Any
    spikes: list[Any]
    voltages: list[Any]  # None where a population has none.
    earlier_spikes: list[Any]  # As the network would read them before the step.


class Results(NamedTuple):
    """The nodes that a step gives."""

    seen: Seen
    state: list[Node]
    rest: list[Node]  # The state before the first step.
    weights: list[Node]  # The same nodes as went in, but for running statistics and the like.
    effects: list[Node]


def _leaf(kind: str, shape: tuple[int, ...], dtype: Any) -> Node:
    return graph.leaf(kind, jax.ShapeDtypeStruct(shape, dtype))


@dataclass(frozen=True)
class Step:
    """A step for a batch of ``trials``. All but ``results`` and ``holders`` are the leaves of its graph.

    Attributes:
        holders: the variables that last from batch to batch. ``weights`` stands for their arrays, in order.
        state: the arrays of the variables that every batch starts afresh.
        keys: the random generators' keys.
        alive: bool (trials,), false for trials that have ended or only fill the batch up.
        populations: their names.
        lesions: by the population's number, factors on its spikes.
    """

    trials: int
    holders: list[Any]
    weights: list[Node]
    state: list[Node]
    keys: list[Node]
    time: Node
    input: Node
    alive: Node
    results: Results
    populations: tuple[str, ...] = ()
    lesions: dict[int, Node] = field(default_factory=dict)

    @property
    def parameters(self) -> list[Node]:
        """The leaves that are given once for a whole run."""
        return [*self.weights, *self.lesions.values()]

    def written(self) -> list[int]:
        """Which of ``weights`` the step changes."""
        return [i for i, node in enumerate(self.weights) if self.results.weights[i] is not node]

    def changing(self) -> set[Node]:
        """The nodes that may differ from one step to the next."""
        drawn = [node for node in graph.ancestors(self.results) if node.op in ("uniform", "normal")]
        written = [self.weights[i] for i in self.written()]
        sources = [*self.state, *self.keys, self.time, self.input, self.alive, *drawn, *written]
        return graph.descendants(self.results, sources)

    def rewritten(self, rule: Callable[[Node, Node], Node]) -> "Step":
        return replace(self, results=graph.rewrite(self.results, rule))


def trace(
    reset: Callable[[], Any], advance: Callable[[Any, Any], Seen], transient: Sequence[Any], x: jax.ShapeDtypeStruct
) -> Step:
    """Trace ``reset()`` and then ``advance(i, x)``, and leave every variable as it was."""
    builder = graph.Builder()
    holders: dict[int, tuple[Any, list[Node]]] = {}
    keys: list[Node] = []

    def add(function: Callable[..., Any], arguments: list[Node], state: list[Node]) -> tuple[Any, dict[Node, Node]]:
        """The function's results, and what becomes of each leaf."""
        shapes = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in arguments]
        closed, touched, results = brainstate.transform.make_jaxpr(function, return_shape=True)(*shapes)
        own = _by_holder(transient, state)
        avals = _by_holder(touched, closed.in_avals[len(arguments) :])
        leaves: list[Node] = []
        for holder in touched:
            if id(holder) in own:
                leaves += own[id(holder)]
            elif isinstance(holder, brainstate.random.RandomState):
                keys.append(graph.leaf("key", *avals[id(holder)]))
                leaves.append(keys[-1])
            else:
                fresh = [graph.leaf("weight", aval) for aval in avals[id(holder)]]
                leaves += holders.setdefault(id(holder), (holder, fresh))[1]
        nodes = builder.call(closed, [*arguments, *leaves])
        count = len(nodes) - len(leaves)
        changes = dict(zip(leaves, nodes[count:], strict=True))
        return jax.tree.unflatten(jax.tree.structure(results), nodes[:count]), changes

    def rest() -> list[Any]:
        for holder in transient:
            holder.value = (
                holder.value
            )  # A delay's reset bypasses state tracking, and leaks a tracer unless seen first.
        reset()
        return arrays_of(transient)

    entry = [holder.value for holder in transient]
    first, _ = add(rest, [], [graph.constant(_zeros(array)) for array in jax.tree.leaves(entry)])
    state = [graph.leaf("state", node) for node in first]
    time = _leaf("time", (), np.dtype(np.int32))
    inputs = graph.leaf("input", x)
    try:
        for holder, value in zip(transient, values_for(transient, map(_zeros, first)), strict=True):
            holder.restore_value(value)
        seen, changes = add(lambda i, x: advance(i, x), [time, inputs], state)
    finally:
        for holder, value in zip(transient, entry, strict=True):
            holder.restore_value(value)
    weights = [node for _, nodes in holders.values() for node in nodes]
    results = Results(
        seen,
        state=[changes.get(node, node) for node in state],
        rest=first,
        weights=[changes.get(node, node) for node in weights],
        effects=builder.effects,
    )
    alive = _leaf("alive", x.shape[:1], np.dtype(bool))
    step = Step(
        x.shape[0], [holder for holder, _ in holders.values()], weights, state, keys, time, inputs, alive, results
    )
    return _without_argument_checks(step)


def with_lesions(step: Step, populations: Sequence[int]) -> Step:
    """The step with a factor on each of these populations' spikes, for all that reads them."""
    seen = step.results.seen
    factors = {i: _leaf("weight", (seen.spikes[i].size // step.trials,), np.dtype(np.float32)) for i in populations}
    sources: Mapping[Node, Node] = {
        fired(spikes[i]): factors[i] for spikes in (seen.spikes, seen.earlier_spikes) for i in populations
    }

    for i in populations:
        stored = [k for k, new in enumerate(step.results.state) if fired(new) is fired(seen.spikes[i])]
        others = [new for k, new in enumerate(step.results.state) if k not in stored]
        if {fired(seen.spikes[i]), *(step.state[k] for k in stored)}.isdisjoint(graph.ancestors([seen.output, others])):
            warn(
                f"Nothing in the network's step reads the spikes that {step.populations[i]!r} stores, so the lesion "
                "changes no output. Pass on the same array that goes into its variable named spike."
            )

    def silenced(spikes: jax.Array, factor: jax.Array) -> jax.Array:
        return jnp.where(factor.reshape(spikes.shape[1:]) != 0, spikes, jnp.zeros_like(spikes))

    def rule(node: Node, original: Node) -> Node:
        is_lesioned = original in sources and original.op != "state"
        return graph.apply(silenced, node, sources[original], origin=node.origin) if is_lesioned else node

    return replace(step.rewritten(rule), lesions=factors)


def _uncast(node: Node) -> Node:
    """The node that this one is a mere copy of, in another type or shape."""
    while node.op in _CASTS:
        node = node.inputs[0]
    return node


def fired(spikes: Node) -> Node:
    """The spikes that are sent on, where they are stored in another type or shape, or as ``spikes > 0``."""
    node = _uncast(spikes)
    if node.op in ("gt", "ne") and node.inputs[1].op == "constant":
        source = _uncast(node.inputs[0])
        if source.dtype == bool or is_surrogate(source):
            return source
    return node


def is_surrogate(node: Node) -> bool:
    """Whether it is a step function with a derivative of its own."""
    if node.op in ("custom_jvp_call", "custom_vjp_call") and jnp.issubdtype(node.dtype, jnp.floating):
        inside = graph.apply(lambda *inputs: node.compute(*inputs)[node.index], *node.inputs, plain=True)
        return _uncast(inside).dtype == bool
    return node.op == "heaviside_surrogate_gradient"


def arrays_of(holders: Sequence[Any]) -> list[Any]:
    """Some variables' values as a flat list. One value may be a dict of arrays, or carry a unit."""
    return jax.tree.leaves([holder.value for holder in holders])


def values_for(holders: Sequence[Any], arrays: Iterable[Any]) -> list[Any]:
    """The inverse of ``arrays_of``."""
    return jax.tree.unflatten(jax.tree.structure([holder.value for holder in holders]), arrays)


def _zeros(like: Any) -> np.ndarray:
    return np.zeros(np.shape(like), like.dtype if hasattr(like, "dtype") else jnp.result_type(like))


def _by_holder(holders: Sequence[Any], items: Sequence[Any]) -> dict[int, list[Any]]:
    remaining = iter(items)
    return {id(holder): [next(remaining) for _ in jax.tree.leaves(holder.value)] for holder in holders}


def _without_argument_checks(step: Step) -> Step:
    """BrainPy checks some arguments by calling back to Python on every step, which fails on several devices."""
    changing = step.changing()

    def is_check(node: Node) -> bool:
        in_sampler = any("/brainstate/random/" in frame.file_name for frame in graph.frames(node.equation))
        return node.op == "cond" and (in_sampler or node not in changing)

    effects = [node for node in step.results.effects if not is_check(node)]
    return replace(step, results=step.results._replace(effects=effects))


def digest(step: Step) -> Hashable:
    """Equal for two steps that compute the same from the same leaves."""
    leaves = [*step.parameters, *step.state, *step.keys, step.time, step.input, step.alive]
    numbers = {node: i for i, node in enumerate(leaves)}
    entries: list[Hashable] = [(node.shape, node.dtype) for node in leaves]
    for node in graph.ancestors(step.results):
        if node not in numbers:
            numbers[node] = len(numbers)
            settings = fingerprints.of_parameter((node.value, *node.params.values()))
            entries.append((node.op, node.index, node.shape, node.dtype, settings, *map(numbers.get, node.inputs)))
    return tuple(entries), tuple(numbers[node] for node in jax.tree.leaves(step.results))
