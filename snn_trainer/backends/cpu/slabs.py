"""Wide layers, a slab of neurons at a time.

A step of 25,000 neurons does not fit into the cache. But where each channel of a circuit keeps to itself, as between a
batch norm and a pool, the kernels can run a few channels of one trial as if they were a trial of a narrow circuit.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ...circuit.core import Block, Circuit, Port

WIDEST = 1024
"""The neurons of a slab, unless one channel has more."""


def divided(circuit: Circuit) -> tuple[Circuit, int]:
    """The circuit of the first slab, and the number of slabs. They differ only in their arrays."""
    widths = circuit.widths().values()
    common = math.gcd(*widths)
    if max(widths) > 2 * WIDEST and all(term.keeps_to_channels for term in circuit.terms()):
        counts = [count for count in range(2, common + 1) if common % count == 0]
        enough = [count for count in counts if count * WIDEST >= max(widths)]
        for count in [*enough[:1], *reversed([count for count in counts if count not in enough])]:
            if (slab := _first_slab(circuit, count)) is not None:
                return slab, count
    return circuit, 1


def by_slab(values: Any, slabs: int) -> Any:
    """Arrays whose last axes are (trials, width), with a row for each slab of each trial."""
    return jax.tree.map(lambda x: x.reshape(*x.shape[:-2], x.shape[-2] * slabs, x.shape[-1] // slabs), values)


def by_trial(values: Any, slabs: int) -> Any:
    """The reverse."""
    return jax.tree.map(lambda x: x.reshape(*x.shape[:-2], x.shape[-2] // slabs, x.shape[-1] * slabs), values)


def _first_slab(circuit: Circuit, count: int) -> Circuit | None:
    widths = circuit.widths()
    blocks: list[Block] = []
    for block in circuit.blocks:
        width = block.width // count

        def first(values: Any, width: int = width) -> Any:
            return values[:width] if jnp.ndim(values) else values

        ports = []
        for port in block.ports:
            terms: Any = tuple(term.first_slab(count, widths[term.source], block.width) for term in port.terms)
            if any(term is None for term in terms):
                return None
            ports.append(Port(terms, jax.tree.map(first, port.bias)))
        constants, rest = jax.tree.map(first, (block.constants, block.rest))
        blocks.append(replace(block, width=width, ports=tuple(ports), constants=constants, rest=rest))
    return replace(circuit, channels=circuit.channels // count, blocks=tuple(blocks))
