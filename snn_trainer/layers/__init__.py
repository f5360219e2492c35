"""The layers of a Stack. They live in ``snn_trainer.networks``."""

from ..networks import Dropout, Readout, Spiking, Stack, calibration, description  # noqa: F401

__all__ = ["Dropout", "Readout", "Spiking", "Stack"]
