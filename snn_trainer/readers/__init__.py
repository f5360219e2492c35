"""From the files that labs and public data sets keep to ``Trials``."""

from .downloads import fetch

__all__ = ["fetch"]
