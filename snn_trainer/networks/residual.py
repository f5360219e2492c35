"""Layers with a shortcut around them."""

from collections.abc import Sequence
from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from ..cells import Leaky
from ..circuit.geometry import Shape
from ..errors import InputError, one_of
from .layers import Layer
from .part import FixedList, Part
from .population import Population
from .relays import Relay


class Residual(Part):
    """Layers in a row, with a shortcut from their input to their end.

    In a Stack its layers are named "layers.2.layers.0" and so on, the shortcut "layers.2.shortcut", and the sum
    "layers.2".

    Args:
        join: "output" adds the shortcut to what the last layer sends, as in a SEW ResNet (Fang et al., 2021), so spikes
            add up. "current" adds it to the last layer's current, as in the usual ResNet, so the block sends spikes.
        shortcut: a layer on the shortcut, such as a convolution that gives it the last layer's shape. With
            ``cell=st.Leaky(tau=0)`` it is linear.

    >>> import snn_trainer as st
    >>> block = st.Residual(st.Conv((4, 8, 8), 4, 3, padding="same", cell=st.IF(), norm="batch"))
    >>> list(st.Stack(st.Conv((1, 10, 10), 4, 3, cell=st.IF()), block, st.Readout(256, 10)).populations)
    ['layers.0', 'layers.1.layers.0', 'layers.1', 'layers.2']
    """

    def __init__(
        self, *layers: "Population | Relay | Residual", join: str = "output", shortcut: Layer | None = None
    ) -> None:
        super().__init__()
        one_of("join", join, ("output", "current"))
        check_layers("Residual", layers)
        if not isinstance(shortcut, Layer | None):
            raise InputError(f"shortcut must be a Spiking, Conv or Readout layer, not {shortcut!r}.")
        if join == "current" and not isinstance(layers[-1], Population):
            raise InputError(f'With join="current" the last layer must hold neurons, but it is {layers[-1]!r}.')
        self.layers = FixedList(layers)
        self.join = join
        self.shortcut = shortcut
        self.shape = _sent_by(layers)
        self.sum = Population(self.shape, Leaky(tau=0), frozen="bias") if join == "output" else None
        self._seal()

    def update(self, x: ArrayLike) -> jax.Array:
        """One step, from (B, inputs) to (B, size), for use inside any BrainPy network."""
        x = bm.as_jax(x)
        skipped = jax.lax.collapse(jnp.asarray(x), 1) if self.shortcut is None else self.shortcut(x)
        *first, last = self.layers
        for layer in first:
            x = layer(x)
        if self.sum is not None:
            return self.sum(last(x) + skipped)
        with last.stimulated(skipped):
            return last(x)

    def __repr__(self) -> str:
        options = ["join='current'"] * (self.sum is None) + [f"shortcut={self.shortcut}"] * (self.shortcut is not None)
        return f"Residual({', '.join([*map(repr, self.layers), *options])})"


def check_layers(holder: str, layers: Sequence[Any]) -> None:
    for index, layer in enumerate(layers):
        if not isinstance(layer, Population | Relay | Residual):
            raise InputError(
                f"A {holder} takes Spiking, Conv, Readout, Population, Residual, Dropout and pooling layers, but layer "
                f"{index} is a {type(layer).__name__}. For others, give the Trainer a bp.DynamicalSystem of your own."
            )
    if all(isinstance(layer, Relay) for layer in layers):
        raise InputError(f"A {holder} needs at least one Spiking, Conv or Readout layer.")


def _sent_by(layers: Sequence[Any]) -> Shape:
    *first, last = layers
    return last.accept(_sent_by(first)) if isinstance(last, Relay) else last.shape
