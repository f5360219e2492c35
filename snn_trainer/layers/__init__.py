"""BrainPy objects that own a network's variables."""

from .dropout import Dropout
from .neurons import Readout, Spiking
from .stack import Stack

__all__ = ["Dropout", "Readout", "Spiking", "Stack"]
