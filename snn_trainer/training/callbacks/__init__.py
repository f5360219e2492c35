"""All that ``fit`` does besides updating. Each is given the plain ``TrainingState``."""

from .base import Callback
from .checkpoints import Checkpoints
from .functions import Functions
from .health import Health
from .interrupts import Interrupts
from .progress import ProgressBar
from .stopping import EarlyStopping

__all__ = ["Callback", "Checkpoints", "EarlyStopping", "Functions", "Health", "Interrupts", "ProgressBar"]
