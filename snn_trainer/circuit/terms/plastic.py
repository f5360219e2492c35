"""A product by weights that change within a trial."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ..draws import Moment
from .base import EXACT, Elementwise, Past, Term, static
from .sparse import first_places, sparse_product

VISITED_AT_ONCE = 80
"""The floats in a row of the synapses that the kernels hand to a rule. As in plastic.h."""


class Plastic(Term):
    """``source @ weights``, where each trial has its own weights. Its state is those, and then each synapse's traces.

    Once every block has stepped, the synapses' traces decay, and ``change`` gives their next state. It must leave a
    synapse as it is while its sender, its receiver and its third factor are all silent: the kernels do not visit those.

    Attributes:
        weights: the first ones: (from, to), or one for each of ``senders`` and ``receivers``.
        low, high: the bounds, which broadcast against them.
        change: a block's function. Its state is the term's, and its ports are the bounds, what arrives from the source,
            and the signals ``of_senders`` and ``of_receivers``.
        constants, decays: scalars, for ``change`` and for each of the synapses' traces.
        of_receivers: first the ``triggers``: their spikes, and any third factor.
        name: of its projection.
        shown: the signal that carries the weights after each step, where they are recorded.
        changes_first: they change before the product, by earlier blocks' signals. The senders' spikes are then not
            the source, but the first ``of_senders``.
    """

    source: str = static()
    weights: jax.Array
    senders: jax.Array | None
    receivers: jax.Array | None
    low: jax.Array
    high: jax.Array
    constants: tuple[jax.Array, ...]
    decays: tuple[jax.Array, ...]
    change: Callable[..., Any] = static()
    of_senders: tuple[str, ...] = static()
    of_receivers: tuple[str, ...] = static()
    triggers: int = static()
    name: str = static()
    delay: int = static(default=0)
    shown: str | None = static(default=None)
    changes_first: bool = static(default=False)
    gains_from_tiles = False

    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        if self.senders is None:
            return jnp.einsum("bi,bij->bj", past(self.delay), self.weights, precision=EXACT)
        return sparse_product(past(self.delay), self.weights, self.senders, self.receivers, width)

    def rest(self, trials: int) -> jax.Array:
        return self.starting(jnp.broadcast_to(self.weights, (trials, *self.weights.shape)))

    def starting(self, weights: jax.Array) -> jax.Array:
        """The state of trials that have these first weights."""
        first = jnp.where(weights < self.low, self.low, jnp.where(weights > self.high, self.high, weights))
        return jnp.stack([first, *(jnp.zeros_like(first) for _ in self.decays)], axis=1)

    def at(self, state: jax.Array) -> "Plastic":
        return replace(self, weights=state[:, 0])

    def advance(self, state: jax.Array, past: Past, sent: Mapping[str, jax.Array]) -> jax.Array:
        is_dense = self.senders is None
        pre = [past(self.delay), *(sent[name] for name in self.of_senders)]
        ports = [x[:, :, None] if is_dense else x[:, self.senders] for x in pre]
        ports += [sent[name][:, None] if is_dense else sent[name][:, self.receivers] for name in self.of_receivers]
        decayed = state[:, 0], *(decay * state[:, i] for i, decay in enumerate(self.decays, 1))
        return jnp.stack(self.change(self.constants, decayed, (self.low, self.high, *ports))[0], axis=1)

    @property
    def watched(self) -> tuple[str, ...]:
        return *self.of_senders, *self.of_receivers

    def elementwise(self) -> Elementwise:
        return Elementwise(self.change, len(self.constants), 1 + len(self.decays), 3 + len(self.watched))

    def numbers(self) -> Sequence[int]:
        return len(self.of_senders), self.triggers, len(self.constants), len(self.decays), self.changes_first

    def matrix(self) -> jax.Array:
        """A row of each constant, the decays, and each synapse's bounds."""
        bounds = (jnp.broadcast_to(bound, self.weights.shape).ravel() for bound in (self.low, self.high))
        rows = (jnp.full(VISITED_AT_ONCE, constant) for constant in self.constants)
        return jnp.concatenate([*rows, *(decay[None] for decay in self.decays), *bounds])[None]

    def table(self, sources: int, targets: int) -> jax.Array:
        """That of ``Sparse``; then where each receiver starts in a list by receiver, that list, and its senders."""
        senders, receivers = self.senders, self.receivers
        if senders is None or receivers is None:
            senders, receivers = jnp.divmod(jnp.arange(sources * targets, dtype=jnp.int32), targets)
        in_order, order = jax.lax.sort_key_val(receivers, jnp.arange(len(receivers), dtype=jnp.int32))
        by_receiver = first_places(in_order, targets), order, senders[order]
        return jnp.concatenate([first_places(senders, sources), receivers, *by_receiver])
