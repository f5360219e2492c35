"""Another path to ``st.watch``."""

from ..training.watch import watch

__all__ = ["watch"]
