"""Neuron equations, each written once for every back end."""

from .builtin import ALIF, LIF, AdLIF, CubaLIF, Leaky
from .protocol import Arrays, Cell, Parameter

__all__ = ["ALIF", "LIF", "AdLIF", "Arrays", "Cell", "CubaLIF", "Leaky", "Parameter"]
