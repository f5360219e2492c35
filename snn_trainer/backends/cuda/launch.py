"""A stage's time loop as one launch forward, and one backward. cuda_neuron.h describes the arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...circuit.core import Block, Signals, Span, State
from ...circuit.terms import Dense
from ...circuit.terms.sparse import first_places
from ..staged import Drives
from .stage import WARP, LoopKernel, Product, as_products

TILE = 16  # Steps between the states that a feed-forward block keeps for the backward pass.
SIGNATURES = {
    "forward": ["arg"] * 6 + ["ret"] * 3 + ["attr.loop:int32", "attr.steps:int32", "stream"],
    "backward": ["arg"] * 8 + ["ret"] * 3 + ["attr.loop:int32", "attr.steps:int32", "stream"],
}

Wiring = tuple[jax.Array, jax.Array] | None
"""The senders and the receivers of a list of synapses."""


@dataclass(frozen=True)
class Launcher:
    """One kernel of a loaded library, as a ``staged.TimeLoop``.

    Each trial stops at its length: its state stays as it was, and its outputs are zero.
    """

    library: str
    place: int
    kernel: LoopKernel

    def __call__(self, stage: tuple[Block, ...], drives: Drives, state: State, span: Span) -> tuple[State, Signals]:
        stage = as_products(stage)
        terms: list[Any] = [term for block in stage for term in block.terms()]
        currents = [list(own) for own in drives]
        for term, product in zip(terms, self.kernel.products, strict=True):
            if term.delay:  # The kernel starts with nothing on its way, so what is arrives as a current.
                before = state.lines[term.source][: term.delay][::-1][: span.steps]
                arriving = term(lambda _, before=before: before, None, stage[product.target].width)
                own = currents[product.target]
                own[product.port] = jnp.asarray(own[product.port]).at[: len(before)].add(arriving)
        outputs, last = _fused(
            self,
            span.steps,
            _joined(jnp.broadcast_to(constant, block.width) for block in stage for constant in block.constants),
            [term.weights for term in terms],
            [None if isinstance(term, Dense) else (term.senders, term.receivers) for term in terms],
            _joined(jax.tree.leaves(currents)),
            jnp.clip(span.lengths - span.start, 0, span.steps).astype(jnp.int32),
            _joined(jax.tree.leaves(state.blocks)),
        )
        trials = len(span.lengths)
        sent = self.parted(outputs, "outputs", span.steps, trials)
        signals = {
            name: x for block, own in zip(stage, sent, strict=True) for name, x in zip(block.outputs, own, strict=True)
        }
        return State(tuple(map(tuple, self.parted(last, "states", trials))), {}), signals

    def parted(self, joined: jax.Array, kind: str, *leading: int) -> list[jax.Array]:
        """For each block, its (how many it has of that kind, *leading, width) values."""
        pieces = jnp.split(joined, np.prod(leading, dtype=int) * np.array(self.kernel.starts(kind)[1:-1], int))
        return [
            x.reshape(getattr(own, kind), *leading, own.width)
            for x, own in zip(pieces, self.kernel.blocks, strict=True)
        ]

    def launch(self, name: str, steps: int, sizes: Sequence[int], *arrays: jax.Array) -> Sequence[jax.Array]:
        results = [jax.ShapeDtypeStruct((size,), jnp.float32) for size in sizes]
        call = jax.ffi.ffi_call(f"{self.library}.{name}", results, vmap_method="sequential")
        return call(*arrays, loop=np.int32(self.place), steps=np.int32(steps))

    def forward(self, steps: int, arrays: Sequence[Any], saves: bool) -> Sequence[jax.Array]:
        constants, weights, wirings, currents, lengths, state = arrays
        saved = steps * state.size + currents.size if weights else -(-steps // TILE) * state.size
        sizes = [steps * len(lengths) * self.kernel.starts("outputs")[-1], state.size, saves * saved]
        synapses = self.synapses(weights, wirings, is_backward=False)
        return self.launch("forward", steps, sizes, constants, *synapses, currents, lengths, state)

    def synapses(self, weights: list[jax.Array], wirings: list[Wiring], is_backward: bool) -> tuple[jax.Array, ...]:
        """The weights and the tables, in the order of the neurons that sum them."""
        matrices, tables = [], [jnp.zeros(0, jnp.int32)]
        for product, values, wiring in zip(self.kernel.products, weights, wirings, strict=True):
            if wiring is None:
                matrix = values.T if is_backward else values
                matrices.append(jnp.pad(matrix, [(0, -side % WARP) for side in matrix.shape]))
                continue
            read, summing = wiring[::-1] if is_backward else wiring
            order = jnp.arange(len(values)) if is_backward else jnp.argsort(summing, stable=True)
            width = self.kernel.blocks[product.source if is_backward else product.target].width
            matrices.append(values[order])
            tables += [first_places(summing[order], width), read[order].astype(jnp.int32)]
        return _joined(matrices), jnp.concatenate(tables)


def _joined(arrays: Iterable[jax.Array]) -> jax.Array:
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *(jnp.asarray(x, jnp.float32).ravel() for x in arrays)])


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(launcher: Launcher, steps: int, *arrays: Any) -> tuple:
    return tuple(launcher.forward(steps, arrays, saves=False)[:2])


def _fused_forward(launcher: Launcher, steps: int, *arrays: Any) -> tuple[tuple, tuple]:
    constants, weights, wirings, currents, lengths, _ = arrays
    outputs, last, saved = launcher.forward(steps, arrays, saves=True)
    unused = jnp.zeros(0, jnp.float32)
    currents, sent = (unused, outputs) if weights else (currents, unused)
    return (outputs, last), (constants, weights, wirings, currents, lengths, saved, sent)


def _fused_backward(launcher: Launcher, steps: int, residuals: tuple, cotangents: tuple) -> tuple:
    constants, weights, wirings, currents, lengths, saved, sent = residuals
    d_outputs, d_last = cotangents
    kernel, trials = launcher.kernel, len(lengths)
    sizes = [steps * trials * kernel.starts("ports")[-1], d_last.size, trials * constants.size]
    arrays = constants, *launcher.synapses(weights, wirings, is_backward=True), currents, lengths, saved
    d_currents, d_state, d_by_trial = launcher.launch("backward", steps, sizes, *arrays, d_outputs, d_last)
    d_constants = _joined(own.sum(1) for own in launcher.parted(d_by_trial, "constants", trials))

    def of_weights(product: Product, wiring: Wiring) -> jax.Array:
        d_port = launcher.parted(d_currents, "ports", steps, trials)[product.target][product.port, product.delay :]
        x = launcher.parted(sent, "outputs", steps, trials)[product.source][product.output, : len(d_port)]
        if wiring is None:
            return jnp.einsum("tbi,tbj->ij", x, d_port, precision="highest")  # As Dense's own gradient.
        return (x[..., wiring[0]] * d_port[..., wiring[1]]).sum((0, 1))

    d_weights = list(map(of_weights, kernel.products, wirings))
    return d_constants, d_weights, None, d_currents, None, d_state


_fused.defvjp(_fused_forward, _fused_backward)
