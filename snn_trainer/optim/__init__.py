"""The update rule around a BrainPy or optax optimiser."""

from .bridges import as_scheduler
from .updater import Updater

__all__ = ["Updater", "as_scheduler"]
