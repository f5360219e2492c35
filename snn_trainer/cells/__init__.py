"""Neuron equations, each written once for every back end."""

from .builtin import ALIF, LIF, AdLIF, CobaLIF, CubaLIF, Leaky, Poisson, Rate, TsodyksLIF, TwoCompartmentLIF
from .protocol import Arrays, Cell, Parameter

__all__ = [
    "ALIF",
    "LIF",
    "AdLIF",
    "Arrays",
    "Cell",
    "CobaLIF",
    "CubaLIF",
    "Leaky",
    "Parameter",
    "Poisson",
    "Rate",
    "TsodyksLIF",
    "TwoCompartmentLIF",
]
