"""A network in NIR's terms, on its way out: neuron nodes, and the signal that each receives."""

from dataclasses import dataclass, replace

import numpy as np

from ...cells.imported import MS, TIME_CONSTANTS
from ...circuit.geometry import Shape
from .signals import Signal

BEFORE_LESION = ":whole"
"""Ends the name of what a lesioned population's neurons send. Its own name is that of what is left."""


@dataclass(frozen=True)
class Neurons:
    """Attributes:

    name: as paths give it for their source.
    title: what a message calls them, such as "Layer 2".
    kind, values: the type of their node, and its parameters: flat, with times in seconds.
    method, reset: as ``from_nir`` takes them. Neurons that do not spike have no reset.
    """

    name: str
    title: str
    kind: str
    values: dict[str, np.ndarray]
    method: str
    reset: str | None
    received: Signal

    def share(self, tau: str, dt: float) -> np.ndarray:
        """How much of the way to its target the variable with this time constant goes in a step of ``dt`` ms."""
        ratio = dt / MS / self.values[tau]
        return ratio if self.method == "euler" else -np.expm1(-ratio)

    def for_euler(self, dt: float) -> "Neurons":
        """With the time constants that give the same decays under Euler's method."""
        if self.method == "euler":
            return self
        taus = {name: dt / MS / self.share(name, dt) for name in TIME_CONSTANTS if name in self.values}
        return replace(self, method="euler", values=self.values | taus)


@dataclass(frozen=True)
class Model:
    """``neurons`` step in order. A path to the same or earlier ones takes one step more than its delay.

    ``output_name`` is that of the layer in which the output is formed.
    """

    dt: float
    inputs: Shape
    neurons: list[Neurons]
    output: Signal
    output_name: str
