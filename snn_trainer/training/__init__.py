"""The Trainer and its parts."""

from .classifier import Classifier
from .regressor import Regressor
from .trainer import Trainer

__all__ = ["Classifier", "Regressor", "Trainer"]
