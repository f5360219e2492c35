"""One step of a user's network, and its reset, as a graph."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import brainstate
import jax
import jax.numpy as jnp
import numpy as np

from .. import fingerprints
from ..circuit import dataflow
from ..circuit.dataflow import Node


class Observed(NamedTuple):
    """What is read off the network as it takes a step. Each array is (trials, size)."""

    output: Any
    spikes: list[Any]  # By population.
    states: list[Any]  # Those that are kept.
    earlier_spikes: list[Any]  # As the network would read them before the step.


class Results(NamedTuple):
    """The nodes that a step gives."""

    seen: Observed
    state: list[Node]
    rest: list[Node]  # The state before the first step.
    weights: list[Node]  # The same nodes as went in, but for running statistics and the like.
    effects: list[Node]


@dataclass(frozen=True, eq=False)
class TracedStep:
    """A step for a batch of ``trials``. All but ``results`` and ``holders`` are the leaves of its graph.

    Attributes:
        holders: the variables that last from batch to batch. ``weights`` stands for their arrays, in order.
        state: the arrays of the variables that every batch starts afresh.
        keys: the random generators' keys.
        alive: bool (trials,), false for trials that have ended or only fill the batch up.
        populations, kept: the names of those, and the paths of the states that are kept.
        amounts: those of each intervention.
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
    kept: tuple[str, ...] = ()
    amounts: tuple[Node, ...] = ()

    @property
    def parameters(self) -> list[Node]:
        """The leaves that are given once for a whole run."""
        return [*self.weights, *self.amounts]

    def written(self) -> list[int]:
        """Which of ``weights`` the step changes."""
        return [i for i, node in enumerate(self.weights) if self.results.weights[i] is not node]

    def changing(self) -> set[Node]:
        """The nodes that may differ from one step to the next."""
        drawn = [node for node in dataflow.ancestors(self.results) if node.op in ("uniform", "normal")]
        written = [self.weights[i] for i in self.written()]
        sources = [*self.state, *self.keys, self.time, self.input, self.alive, *drawn, *written]
        return dataflow.descendants(self.results, sources)

    def needed(self, wanted: object) -> list[Node]:
        """All that a tree of nodes depends on, over any number of steps."""
        roots = jax.tree.leaves(wanted)
        while True:
            nodes = dataflow.ancestors(roots)
            found = set(nodes)
            updates = zip(self.state, self.results.state, strict=True)
            more = [new for state, new in updates if state in found and new not in found]
            if not more:
                return nodes
            roots += more

    def rewritten(self, rule: Callable[[Node, Node], Node]) -> "TracedStep":
        return replace(self, results=dataflow.rewrite(self.results, rule))

    def widened(self, parts: Sequence[Node], op: str | None = None) -> "TracedStep":
        """The step with further input channels, which take the place of these nodes.

        Each is (trials, n) or, with ``op``, the result of that operation on such channels.
        """
        if not parts:
            return self
        sizes = [self.input.shape[1], *(node.size if op else node.shape[1] for node in parts)]
        wide = Node("input", (self.trials, sum(sizes)), self.input.dtype)
        starts = np.cumsum([0, *sizes]).tolist()
        own, *others = dataflow.apply(lambda x: [x[:, a:b] for a, b in pairwise(starts)], wide)
        # A copy, so that products read a signal with the network's own inputs and no others.
        new = {self.input: rounded(own)}
        for node, channels in zip(parts, others, strict=True):
            new[node] = Node(op, node.shape, node.dtype, (channels,), origin=node.origin) if op else channels
        return replace(self.rewritten(lambda node, original: new.get(original, node)), input=wide)


def rounded(node: Node) -> Node:
    """A copy that no compiler joins with the operations around it."""
    return Node("rounded", node.shape, node.dtype, (node,), jax.lax.optimization_barrier, origin=node.origin)


def trace(
    reset: Callable[[], Any],
    advance: Callable[..., Observed],
    transient: Sequence[Any],
    x: jax.ShapeDtypeStruct,
    given: Sequence[Node] = (),
) -> TracedStep:
    """Trace ``reset()`` and then ``advance(i, x, *given)``, and leave every variable as it was."""
    builder = dataflow.Builder()
    holders: dict[int, tuple[Any, list[Node]]] = {}
    keys: list[Node] = []

    def add(function: Callable[..., Any], arguments: list[Node], state: list[Node]) -> tuple[Any, dict[Node, Node]]:
        """The function's results, and what becomes of each leaf."""
        shapes = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in arguments]
        with jax.default_matmul_precision("highest"):  # As in our own products. A GPU would round to TF32.
            closed, touched, results = brainstate.transform.make_jaxpr(function, return_shape=True)(*shapes)
        own = _by_holder(transient, state)
        avals = _by_holder(touched, closed.in_avals[len(arguments) :])
        leaves: list[Node] = []
        for holder in touched:
            if id(holder) in own:
                leaves += own[id(holder)]
            elif isinstance(holder, brainstate.random.RandomState):
                keys.append(dataflow.leaf("key", *avals[id(holder)]))
                leaves.append(keys[-1])
            else:
                fresh = [dataflow.leaf("weight", aval) for aval in avals[id(holder)]]
                leaves += holders.setdefault(id(holder), (holder, fresh))[1]
        nodes = builder.call(closed, [*arguments, *leaves])
        count = len(nodes) - len(leaves)
        changes = dict(zip(leaves, nodes[count:], strict=True))
        return jax.tree.unflatten(jax.tree.structure(results), nodes[:count]), changes

    def rest() -> list[Any]:
        touch(transient)
        reset()
        return arrays_of(transient)

    entry = [holder.value for holder in transient]
    first, _ = add(rest, [], [dataflow.constant(_zeros(array)) for array in jax.tree.leaves(entry)])
    state = [dataflow.leaf("state", node) for node in first]
    time = Node("time", (), np.dtype(np.int32))
    inputs = dataflow.leaf("input", x)
    try:
        for holder, value in zip(transient, values_for(transient, map(_zeros, first)), strict=True):
            holder.restore_value(value)
        seen, changes = add(lambda *arrays: advance(*arrays), [time, inputs, *given], state)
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
    alive = Node("alive", x.shape[:1], np.dtype(bool))
    step = TracedStep(
        x.shape[0], [holder for holder, _ in holders.values()], weights, state, keys, time, inputs, alive, results
    )
    return _without_argument_checks(step)


def touch(holders: Sequence[Any]) -> None:
    """A delay's reset bypasses state tracking, and leaks a tracer unless its variable has been seen first."""
    for holder in holders:
        holder.value = holder.value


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


def _without_argument_checks(step: TracedStep) -> TracedStep:
    """BrainPy checks some arguments by calling back to Python on every step, which fails on several devices."""
    changing = step.changing()

    def is_check(node: Node) -> bool:
        in_sampler = any("/brainstate/random/" in frame.file_name for frame in dataflow.frames(node.equation))
        return node.op == "cond" and (in_sampler or node not in changing)

    effects = [node for node in step.results.effects if not is_check(node)]
    return replace(step, results=step.results._replace(effects=effects))


def digest(step: TracedStep) -> Hashable:
    """Equal for two steps that compute the same from the same leaves."""
    leaves = [*step.parameters, *step.state, *step.keys, step.time, step.input, step.alive]
    numbers = {node: i for i, node in enumerate(leaves)}
    entries: list[Hashable] = [(node.shape, node.dtype) for node in leaves]
    for node in dataflow.ancestors(step.results):
        if node not in numbers:
            numbers[node] = len(numbers)
            settings = fingerprints.of_parameter((node.value, *node.params.values()))
            entries.append((node.op, node.index, node.shape, node.dtype, settings, *map(numbers.get, node.inputs)))
    return tuple(entries), tuple(numbers[node] for node in jax.tree.leaves(step.results))
