"""From the files that labs and public data sets keep to ``Trials``."""

from .conversion import convert
from .downloads import fetch
from .heidelberg import read_heidelberg
from .stills import read_idx

__all__ = ["convert", "fetch", "read_heidelberg", "read_idx"]
