"""Scaling each spiking layer's input until it fires at a modest rate.

Real recordings are so sparse that the usual initial weights leave a network silent, and a silent one never learns.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ..batch import Batch
from ..kernels import chunks
from ..kernels.chain import Link
from .base import whole_span
from .neurons import Spiking
from .stack import Stack

_OCTAVES = (-6.0, 12.0)  # The gains that are searched, as powers of 2.
_HALVINGS = 10


def pending(net: Stack) -> list[int]:
    """Which cell layers still have the weights that they were drawn with."""
    if net._settled or not net.calibrate:
        return []
    return [
        index
        for index, layer in enumerate(net._cell_layers())
        if isinstance(layer, Spiking) and layer._is_as_drawn("W") and float(layer.gain.value) == 1
    ]


def calibrate(net: Stack, batch: Batch) -> None:
    layers, runner = net._cell_layers(), net._backend().run
    chosen = pending(net)

    @jax.jit
    def shares(gains: jax.Array, batch: Batch) -> jax.Array:
        links: list[Link] = net._links()
        links = [replace(link, weights=link.weights * gains[i]) for i, link in enumerate(links[: len(gains)])]
        span = whole_span(batch._inputs, batch.lengths, layers[0].inputs)
        counts = chunks.run(runner, links, batch._inputs, span, chunks.Chunking()).counts
        return jnp.stack([count.mean(1).sum() for count in counts]) / batch.lengths.sum()

    batch = jax.device_put(batch)
    gains = np.ones(chosen[-1] + 1, layers[0].W.dtype)
    for index in chosen:
        low, high = _OCTAVES
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            gains[index] = 2**middle
            too_quiet = np.asarray(shares(gains, batch))[index] < net.calibrate
            low, high = (middle, high) if too_quiet else (low, middle)
        # Where no gain gives the rate, as on inputs that are all zero, an extreme one would only do harm.
        gains[index] = 1.0 if low == _OCTAVES[0] or high == _OCTAVES[1] else 2**high
    for index in chosen:
        layers[index].gain.value = jax.device_put(gains[index])
    net._settled = True
