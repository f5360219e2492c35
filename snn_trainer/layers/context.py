"""How the Trainer wants networks run just now.

It is ambient so that a subclass's ``forward`` can call ``net.run(xs, lengths)`` and still get dropout, chunks,
devices and firing rates.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import jax

from ..backends.simulate import Chunking


@dataclass
class Pass:
    keys: jax.Array | None = None  # uint32 (B,) in training. None turns dropout and noise off.
    chunking: Chunking = field(default_factory=Chunking)
    mesh: jax.sharding.Mesh | None = None
    counts: dict[int, jax.Array] = field(default_factory=dict)  # Filled in: (B, H) spikes, by the layer's id.


_current: ContextVar[Pass | None] = ContextVar("pass", default=None)


def current() -> Pass:
    return _current.get() or Pass()


@contextmanager
def using(settings: Pass) -> Iterator[Pass]:
    token = _current.set(settings)
    try:
        yield settings
    finally:
        _current.reset(token)
