"""Networks and the parts that they are made of, which own the variables and turn them into a Circuit."""

from .drive import PoissonDrive
from .layers import Conv, Readout, Spiking
from .network import Network
from .pools import MaxPool, MeanPool, SumPool
from .population import Population
from .projection import Projection
from .relays import Dropout
from .residual import Residual
from .stack import Stack

__all__ = [
    "Conv",
    "Dropout",
    "MaxPool",
    "MeanPool",
    "Network",
    "PoissonDrive",
    "Population",
    "Projection",
    "Readout",
    "Residual",
    "Spiking",
    "Stack",
    "SumPool",
]
