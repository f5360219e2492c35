"""What a cell must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from ..errors import InputError

Arrays = Mapping[str, jax.Array]


@dataclass(frozen=True, eq=False)
class Parameter:
    """One number a neuron.

    Args:
        initial: a number, an array with one value a neuron, or a tuple ``(low, high)`` to draw uniformly from.
        bounds: ``(low, high)``, to which the value is clipped after every update. Either may be None.
        trained: whether the optimiser changes it.

    >>> Parameter((10.0, 30.0), bounds=(5.0, 100.0)).draw("tau", 3, np.random.default_rng(0)).round()
    array([23., 15., 11.])
    """

    initial: Any
    bounds: tuple[float | None, float | None] | None = None
    trained: bool = True

    def draw(self, name: str, size: int, rng: np.random.Generator) -> np.ndarray:
        """Initial values for ``size`` neurons."""
        given = np.asarray(self.initial, float)
        is_range = isinstance(self.initial, tuple)
        if is_range and (given.shape != (2,) or given[0] > given[1]):
            raise InputError(f"{name}: a tuple is a range (low, high), but {self.initial} came.")
        if not is_range and given.shape not in ((), (size,)):
            raise InputError(f"{name} needs one value, or one for each of {size} neurons, not shape {given.shape}.")
        low, high = self.bounds or (None, None)
        if not np.isfinite(given).all() or (np.clip(given, low, high) != given).any():
            raise InputError(f"{name} must start finite and within its bounds {self.bounds}, not at {self.initial}.")
        return rng.uniform(given[0], given[1], size) if is_range else np.broadcast_to(given, size)


class Cell(ABC):
    """A neuron's equations. Written in plain JAX, they get a fused native kernel with no further work.

    A cell with several inputs names them in ``ports``, and its ``step`` takes one argument for each.

    >>> import snn_trainer as st
    >>> class Integrator(st.Cell):
    ...     state = {"v": 0.0}
    ...
    ...     def parameters(self, dt):
    ...         return {"rate": st.Parameter(0.1, bounds=(0.0, 1.0))}
    ...
    ...     def step(self, constants, state, current):
    ...         v = state["v"] + constants["rate"] * current
    ...         spike = st.surrogates.Arctan()(v - 1)
    ...         return {"v": v - spike}, spike
    >>> st.Spiking(4, 8, Integrator())
    Spiking(4, 8, Integrator)
    """

    state: ClassVar[Mapping[str, float]]
    """Each state variable's resting value. The one named "v", or else the first, is recorded as the voltage."""

    ports: ClassVar[tuple[str, ...]] = ("current",)
    """The cell's inputs, which ``step`` takes in this order. The first gets the bias and the noise."""

    draws: ClassVar[tuple[str, ...]] = ()
    """The ports that get a new uniform draw from [0, 1) at each step, in evaluation too. No projection reaches them."""

    conductances: ClassVar[Mapping[str, int]] = {}
    """The ports whose weights cannot be negative, each with the sign of the neurons that open it under Dale's law."""

    spiking: Any = True
    """Whether the cell fires. In a ``Network``, only such populations are counted, recorded and calibrated.

    The output need not be the spike itself. The spike is then the state named "spike" or else, where the output is made
    from one surrogate's result, that result.
    """

    graded: ClassVar[bool] = False
    """Whether its firing is a rate, which is recorded and counted in the place of spikes, and is not calibrated."""

    def parameters(self, dt: float) -> Mapping[str, Parameter]:
        """The cell's parameters by name. ``dt`` (ms) is there for defaults that depend on it."""
        return {}

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        """Constants for ``step``, such as decays, worked out once a sequence. Any JAX operation will do."""
        return parameters

    @abstractmethod
    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        """The next state and the output, all of one shape. It must be pure, and treat each neuron alone."""


def driven_ports(cell: Cell) -> list[str]:
    return [port for port in cell.ports if port not in cell.draws]
