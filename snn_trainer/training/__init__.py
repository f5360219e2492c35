"""The Trainer and its parts."""

from .classifier import Classifier
from .trainer import Trainer

__all__ = ["Classifier", "Trainer"]
