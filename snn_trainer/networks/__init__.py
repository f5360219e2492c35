"""Networks and the parts that they are made of, which own the variables and turn them into a Circuit."""

from .drive import PoissonDrive
from .layers import Conv, Readout, Spiking
from .network import Network
from .population import Population
from .projection import Projection
from .relays import Dropout, SumPool
from .stack import Stack

__all__ = [
    "Conv",
    "Dropout",
    "Network",
    "PoissonDrive",
    "Population",
    "Projection",
    "Readout",
    "Spiking",
    "Stack",
    "SumPool",
]
