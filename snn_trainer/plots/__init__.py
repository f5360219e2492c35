"""Pictures of runs and recordings."""

from .learning import loss

__all__ = ["loss"]
