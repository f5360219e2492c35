"""Networks, the layers that they are made of, and one way for the Trainer to drive any network."""

from .driver import Driver
from .drivers import NetworkDriver, driver_for
from .layers import Conv, Readout, Spiking
from .mode import Activity, Mode
from .network import Network
from .population import Population
from .projection import Projection
from .relays import Dropout, SumPool
from .stack import Stack

StackDriver = NetworkDriver  # The name that programs import it by.

__all__ = [
    "Activity",
    "Conv",
    "Driver",
    "Dropout",
    "Mode",
    "Network",
    "Population",
    "Projection",
    "Readout",
    "Spiking",
    "Stack",
    "StackDriver",
    "SumPool",
    "driver_for",
]
