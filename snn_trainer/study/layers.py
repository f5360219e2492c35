"""The layers of a recipe's network."""

import math
from typing import Any

from ..cells import ALIF, IF, LIF, AdLIF, Cell, CubaLIF, Parameter
from ..cells.imported import SinabsLIF
from ..circuit.geometry import Shape
from ..errors import InputError
from ..networks import Conv, Dropout, MaxPool, MeanPool, Readout, Spiking
from ..trials import Trials
from .recipe import SPIKING_POOLS, Recipe

_LEAKY_CELLS = {"adlif": AdLIF, "lif": LIF, "cubalif": CubaLIF, "alif": ALIF, "sinabs": SinabsLIF}
_POOLS = {"max": MaxPool, "mean": MeanPool}


def of(recipe: Recipe, trials: Trials, outputs: int) -> list[Any]:
    dt = trials.dt or 1.0
    options: dict[str, Any] = {"bits": recipe.bits, "norm": None if recipe.norm == "none" else recipe.norm}
    if recipe.delays is not None:
        options["delay"] = Parameter((0.0, recipe.delays))
    layers: list[Any] = [Dropout(recipe.input_dropout)] if recipe.input_dropout else []

    shape = input_shape(trials)
    for channels in recipe.conv:
        stride = 2 if recipe.downsample == "stride" else 1
        sliding: Any = {"stride": stride, "padding": recipe.kernel // 2}
        layers.append(Conv(shape, channels, recipe.kernel, cell=_cell(recipe, dt), **sliding, **options))
        shape = layers[-1].shape
        if recipe.downsample in _POOLS:
            if min(shape[1:]) < 2:
                raise InputError(f"--conv: images of {shape[1:]} cannot be halved again. Give fewer convolutions.")
            layers.append(_POOLS[recipe.downsample](2))
            shape = layers[-1].accept(shape)
    layers += [Dropout(recipe.dropout)] if recipe.dropout and recipe.conv else []

    width = math.prod(shape)
    options |= {"recurrent": recipe.recurrent, "recurrent_connect": recipe.connect}
    options["recurrent_delay"] = options.get("delay") if recipe.recurrent else None
    for size in recipe.hidden:
        layers.append(Spiking(width, size, _cell(recipe, dt), **options))
        layers += [Dropout(recipe.dropout)] if recipe.dropout else []
        width = size
    if recipe.pool in SPIKING_POOLS:
        tau = _tau(recipe, recipe.tau, dt) if trials.still else None
        layers.append(
            Spiking(width, outputs, (SinabsLIF if recipe.cell == "sinabs" else LIF)(tau=tau), bits=recipe.bits)
        )
    else:
        tau = recipe.readout_tau or (recipe.for_nir and (5 * dt, 5 * dt))
        layers.append(Readout(width, outputs, tau=_tau(recipe, tau, dt), bits=recipe.bits))
    return layers


def input_shape(trials: Trials) -> Shape:
    """What a convolution slides over: the images, or else the row of channels."""
    planes, height, width = trials.image_shape or (1, 1, trials.channels)
    return (planes, width) if height == 1 else (planes, height, width)


def _cell(recipe: Recipe, dt: float) -> Cell:
    return IF() if recipe.cell == "if" else _LEAKY_CELLS[recipe.cell](tau=_tau(recipe, recipe.tau, dt))


def _tau(recipe: Recipe, tau: Any, dt: float) -> Any:
    """A single time constant is where training starts, and a range is kept to. For NIR none falls below a step."""
    if tau is None:
        return None
    low, high = (max(end, dt) for end in tau) if recipe.for_nir else tau
    if low < high:
        return low, high
    return Parameter(low, (dt, None)) if recipe.for_nir else low
