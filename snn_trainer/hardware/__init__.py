"""A network on its way to a chip: what it costs to run, and its step as one C++ file."""

from .cpp import to_cpp

__all__ = ["to_cpp"]
