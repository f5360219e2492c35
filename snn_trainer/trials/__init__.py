"""The checked data set, its files and its batches."""

from .augment import Augment
from .core import Trials

__all__ = ["Augment", "Trials"]
