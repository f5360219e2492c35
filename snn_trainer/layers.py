"""The layers of a Stack, under the path that programs import them from. They live in ``snn_trainer.networks``."""

from .networks import Dropout, Readout, Spiking, Stack

__all__ = ["Dropout", "Readout", "Spiking", "Stack"]
