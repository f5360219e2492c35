"""Pictures of runs and recordings.

Each function returns a matplotlib ``Figure``, and saves it if given a ``path``. None needs a display or JAX.
"""

from .activity import raster, rates, trajectories
from .answers import accuracy, confusion, outputs, psychometric
from .decoding import decoded
from .learning import loss
from .multitask import lesions, task_variance
from .simulations import weights
from .states import state
from .trials import inputs

__all__ = [
    "accuracy",
    "confusion",
    "decoded",
    "inputs",
    "lesions",
    "loss",
    "outputs",
    "psychometric",
    "raster",
    "rates",
    "state",
    "task_variance",
    "trajectories",
    "weights",
]
