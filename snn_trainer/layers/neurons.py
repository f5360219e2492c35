"""The layers that hold neurons."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from ..cells import AdLIF, Cell, Leaky
from ..cells.builtin import Setting
from ..errors import InputError, positive, whole_number
from . import wiring
from .base import CellLayer


class Spiking(CellLayer):
    """Spiking neurons, driven by ``x @ weights + bias`` and, if recurrent, by their own last spikes through ``V``.

    Args:
        inputs, size: the number of input channels, and of neurons.
        cell: the neuron's equations; ``AdLIF()`` by default.
        recurrent: whether the neurons connect to each other.
        excitatory: turns Dale's law on. This share of the neurons, the first ones, only excite and the others only
            inhibit: each other, and in a ``Stack`` the next layer too.
        mask, recurrent_mask: bool (from, to), False where there is no connection.
        self_connections: False keeps the diagonal of ``V`` at zero.
        frozen: what is not trained, among "W", "V", "bias" and the cell's parameters.
        noise: the standard deviation of Gaussian noise on the current at each step, in training only.
        weights, recurrent_weights, bias: initial values, (from, to). Given weights are never rescaled.
    """

    def __init__(
        self,
        inputs: int,
        size: int,
        cell: Cell | None = None,
        *,
        recurrent: bool = False,
        excitatory: float | None = None,
        mask: Any = None,
        recurrent_mask: Any = None,
        self_connections: bool = True,
        frozen: Collection[str] | str = (),
        noise: float = 0.0,
        weights: Any = None,
        recurrent_weights: Any = None,
        bias: Any = None,
    ) -> None:
        inputs, size = whole_number("inputs", inputs), whole_number("size", size)
        if not recurrent and (recurrent_mask is not None or recurrent_weights is not None or not self_connections):
            raise InputError("recurrent_mask, recurrent_weights and self_connections need recurrent=True.")
        if recurrent_mask is not None:
            recurrent_mask = wiring.checked_mask("recurrent_mask", recurrent_mask, (size, size))
        if not self_connections:
            recurrent_mask = ~np.eye(size, dtype=bool) & (True if recurrent_mask is None else recurrent_mask)
        super().__init__(
            inputs,
            size,
            AdLIF() if cell is None else cell,
            recurrent=recurrent,
            given={"W": weights, "V": recurrent_weights, "bias": bias},
            masks={"W": _input_mask(mask, inputs, size), "V": recurrent_mask},
            frozen=frozen,
            signs=None if excitatory is None else wiring.dale_signs(excitatory, size),
            noise=positive("noise", noise, or_zero=True),
        )
        self.spike = self._batched(0.0)

    def update(self, x: Any) -> jax.Array:
        self.spike.value = super().update(x)
        return self.spike.value

    def reset_state(self, batch_size: Any = 1, **_: Any) -> None:
        super().reset_state(batch_size)
        self.spike.value = self._filled(0.0, batch_size)


class Readout(CellLayer):
    """Leaky integrators, whose voltages are the network's outputs.

    Args:
        inputs, size: the number of input channels, and of outputs.
        tau: the time constant in ms, from which training starts; 5 steps by default.
        cell: other equations, in place of ``tau``.
        mask, frozen, weights, bias: as for ``Spiking``.
    """

    def __init__(
        self,
        inputs: int,
        size: int,
        *,
        tau: Setting | None = None,
        cell: Cell | None = None,
        mask: Any = None,
        frozen: Collection[str] | str = (),
        weights: Any = None,
        bias: Any = None,
    ) -> None:
        if cell is not None and tau is not None:
            raise InputError("Give a Readout either tau or a cell, not both.")
        super().__init__(
            inputs,
            size,
            Leaky(tau=tau) if cell is None else cell,
            recurrent=False,
            given={"W": weights, "bias": bias},
            masks={"W": _input_mask(mask, inputs, size)},
            frozen=frozen,
        )


def _input_mask(mask: Any, inputs: int, size: int) -> np.ndarray | None:
    return None if mask is None else wiring.checked_mask("mask", mask, (inputs, size))
