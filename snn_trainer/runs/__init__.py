"""What a training leaves behind: its history, checkpoints and run folder."""

from .folder import RunFolder
from .history import History
from .loading import load_network
from .tensorboard import TensorBoard

__all__ = ["History", "RunFolder", "TensorBoard", "load_network"]
