"""What can be added into a block's port: a linear map of a signal, a random draw, or the time."""

from .base import KINDS, Past, Term, static
from .convolution import Convolution
from .dense import Dense
from .maximum import Maximum
from .plastic import Plastic
from .route import Filter, Route
from .sourceless import Clock, Normal, PoissonCounts, Uniform
from .sparse import Sparse

__all__ = [
    "KINDS",
    "Clock",
    "Convolution",
    "Dense",
    "Filter",
    "Maximum",
    "Normal",
    "Past",
    "Plastic",
    "PoissonCounts",
    "Route",
    "Sparse",
    "Term",
    "Uniform",
    "static",
]
