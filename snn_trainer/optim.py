"""Another path to names of ``snn_trainer.training``."""

from .training.optimisers import as_scheduler
from .training.update import Updater

__all__ = ["Updater", "as_scheduler"]
