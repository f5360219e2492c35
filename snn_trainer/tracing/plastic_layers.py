"""Weights that brainevent's rules change at each spike, as BrainPy's STDP does, read as a ``Plastic`` term.

Such weights are a state of the step. It goes through a chain of changes and clips, and then into one product.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ..circuit import dataflow
from ..circuit.core import Arrays
from ..circuit.dataflow import Node
from ..circuit.terms import Plastic
from . import sparse_layers
from .operations import number, refusal
from .step import TracedStep

PLASTIC_PRODUCT = "plastic_product"
"""A node of (x, senders' spikes, what a receiver's spike adds, receivers' spikes, what a sender's spike adds)."""

_RULES = {"dense_on_pre": "pre", "binary_csr_plast": "pre", "dense_on_post": "post", "csr2csc_on_post": "post"}


class Chain(NamedTuple):
    """What a step does to each weight, in order: "pre", "post", "max" and "min". It is a ``Plastic`` term's change."""

    links: tuple[str, ...]

    def __call__(self, constants: Arrays, state: Arrays, ports: Arrays) -> tuple[Arrays, Arrays]:
        low, high, _, *signals = ports
        pre, on_post, post, on_pre = map(jax.lax.stop_gradient, signals)  # As in brainevent.
        (weights,) = state
        for link in self.links:
            if link in ("pre", "post"):
                spikes, change = (pre, on_pre) if link == "pre" else (post, on_post)
                weights = weights + jnp.where(spikes != 0, change, 0)
            else:
                weights = jnp.maximum(low, weights) if link == "max" else jnp.minimum(high, weights)
        return (weights,), ()


class PlasticLayer(NamedTuple):
    """The value of a ``PLASTIC_PRODUCT``. ``state`` is the place of its weights among the step's states."""

    state: int
    shape: tuple[int, ...]
    chain: Chain
    low: float
    high: float
    senders: np.ndarray | None
    receivers: np.ndarray | None

    def term(self, source: str, delay: int, _: None, *watched: str) -> Plastic:
        """Its first weights stand in for those of a run's first state."""
        return Plastic(
            source,
            jnp.zeros(self.shape, jnp.float32),
            senders=None if self.senders is None else jnp.asarray(self.senders, jnp.int32),
            receivers=None if self.receivers is None else jnp.asarray(self.receivers, jnp.int32),
            low=jnp.float32(self.low),
            high=jnp.float32(self.high),
            constants=(),
            decays=(),
            change=self.chain,  # type: ignore[arg-type]  # mypy takes no NamedTuple for a callable.
            of_senders=watched[:2],
            of_receivers=watched[2:],
            triggers=1,
            name=f"state {self.state}",
            delay=delay,
            changes_first=True,
        )


def with_plastic_products(step: TracedStep) -> TracedStep:
    """Raises ``UnavailableError`` for plastic weights that are used in any other way."""
    for place in range(len(step.state)):
        chain = _chain(step, place)
        if any(link in ("pre", "post") for link, _ in chain):
            step = _with_product(step, place, chain)
    return step


def _chain(step: TracedStep, place: int) -> list[tuple[str, Node]]:
    """From a state to its next value, if only rules and clips by numbers lie between."""
    chain = []
    node = step.results.state[place]
    while node is not step.state[place]:
        if node.op in ("max", "min") and number(node.inputs[0]) is not None:
            chain.append((node.op, node))
            node = node.inputs[1]
        elif (own := _in_one_trial(node)) and own.op in _RULES:
            chain.append((_RULES[own.op], node))
            node = own.inputs[0]
        else:
            return []
    return chain[::-1]


def _in_one_trial(node: Node) -> Node | None:
    """brainevent takes a batch of weights by a scan of one operation. This is that operation, on the whole batch."""
    body = node.params["jaxpr"].jaxpr if node.op == "scan" else None
    if body is None or len(body.eqns) != 1 or body.outvars[node.index] is not body.eqns[0].outvars[0]:
        return None
    equation = body.eqns[0]
    if any(isinstance(variable, Literal) for variable in equation.invars):
        return None
    inputs = tuple(node.inputs[body.invars.index(variable)] for variable in equation.invars)
    return replace(node, op=equation.primitive.name, inputs=inputs, equation=equation, index=0)


def _with_product(step: TracedStep, place: int, chain: list[tuple[str, Node]]) -> TracedStep:
    weights, last = step.state[place], chain[-1][1]
    state = [weights if i == place else new for i, new in enumerate(step.results.state)]
    step = replace(step, results=step.results._replace(state=state))
    inside = {weights, *(node for _, node in chain)}
    users = [node for node in step.needed(step.results.seen) if node not in inside and inside.intersection(node.inputs)]
    found = _product(users[0], last) if len(users) == 1 else None
    rules: dict[str, Any] = {link: _in_one_trial(node) for link, node in chain if link in ("pre", "post")}
    if found is None or inside.intersection(jax.tree.leaves(step.results.seen)):
        raise refusal(next(iter(rules.values())), "changes weights that are also read, other than by one product")
    bounds: dict[str, Any] = {link: number(node.inputs[0]) for link, node in chain if link not in rules}
    if len({(link, node if link in rules else number(node.inputs[0])) for link, node in chain}) > len(rules | bounds):
        raise refusal(next(iter(rules.values())), "changes weights that have two rules on one side, or two bounds")

    x, senders, receivers = found
    pre, on_pre = rules["pre"].inputs[-2:] if "pre" in rules else (_zeros(x), _zeros(users[0]))
    on_post, post = rules["post"].inputs[-2:] if "post" in rules else (_zeros(x), _zeros(users[0]))
    links = Chain(tuple(link for link, _ in chain))
    low, high = bounds.get("max", -np.inf), bounds.get("min", np.inf)
    layer = PlasticLayer(place, weights.shape[1:], links, low, high, senders, receivers)
    inputs = x, pre, on_post, post, on_pre
    product = Node(PLASTIC_PRODUCT, users[0].shape, weights.dtype, inputs, layer, origin=users[0].origin)
    return step.rewritten(lambda node, original: product if original is users[0] else node)


def _product(node: Node, weights: Node) -> tuple[Node, np.ndarray | None, np.ndarray | None] | None:
    """What is multiplied by each trial's own ``weights`` and, if those are a list, their senders and receivers."""
    if node.op == "dot_general":
        is_plain = node.params["dimension_numbers"] == (((1,), (1,)), ((0,), (0,))) and len(node.shape) == 2
        return (node.inputs[0], None, None) if is_plain and node.inputs[1] is weights else None
    own = _in_one_trial(node)
    found = own and own.inputs[0] is weights and sparse_layers.listed(own)
    if not own or not found or (np.diff(found[1].senders) < 0).any():
        return None
    place, synapses = found
    return sparse_layers.as_it_counts(own.inputs[place], own), synapses.senders, synapses.receivers


def _zeros(like: Node) -> Node:
    return dataflow.constant(np.zeros(like.shape, np.float32))
