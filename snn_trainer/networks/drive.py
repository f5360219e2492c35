"""Poisson input from outside a network."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from ..circuit.terms import PoissonCounts
from ..errors import InputError, positive, whole_number

_MOST_A_STEP = 10_000  # Spikes that a neuron gets, on average.


@dataclass(frozen=True)
class PoissonDrive:
    """Gives each neuron of a ``Population`` its own ``sources`` Poisson spike trains, each of ``rate`` Hz.

    Every spike adds ``weight`` to ``port``, the cell's first by default, as a spike through a projection does. The
    drive is part of the model, so it is on in evaluation too, and follows from ``seed`` there.

    >>> import snn_trainer as st
    >>> st.Population(100, st.LIF(), poisson=st.PoissonDrive(20.0, weight=0.1, sources=1000)).poisson[0].rate
    20.0
    """

    rate: float
    weight: float = 1.0
    sources: int = 1
    port: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.weight, Real) or not np.isfinite(self.weight):
            raise InputError(f"The weight of a PoissonDrive must be one finite number, not {self.weight!r}.")
        object.__setattr__(self, "weight", float(self.weight))
        object.__setattr__(self, "rate", positive("The rate of a PoissonDrive, in Hz,", self.rate, or_zero=True))
        object.__setattr__(self, "sources", whole_number("sources", self.sources))

    def term(self, stream: int, dt: float) -> PoissonCounts:
        mean = self.rate * self.sources * dt / 1000
        if mean > _MOST_A_STEP:
            raise InputError(
                f"{self!r} gives each neuron {mean:,.0f} spikes a step, and the limit is {_MOST_A_STEP:,}. So many "
                "are Gaussian: use bias and noise."
            )
        return PoissonCounts(stream, mean, self.weight)
