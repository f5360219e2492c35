"""Neuron equations, each written once for every back end."""

from .builtin import ALIF, IF, LIF, AdLIF, CobaLIF, CubaLIF, Leaky, Poisson, Rate, ReLU, TsodyksLIF, TwoCompartmentLIF
from .protocol import Arrays, Cell, Parameter

__all__ = [
    "ALIF",
    "IF",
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
    "ReLU",
    "TsodyksLIF",
    "TwoCompartmentLIF",
]
