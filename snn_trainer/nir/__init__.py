"""Exchanging networks with other simulators through the Neuromorphic Intermediate Representation."""

from .cells import SinabsLIF
from .exporting import to_nir
from .importing import from_nir

__all__ = ["SinabsLIF", "from_nir", "to_nir"]
