"""Choosing a back end."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..errors import InputError, warn
from . import cpu, cuda, loop
from .chain import Link, Runner
from .codegen import UnavailableError

BACKENDS = ("auto", "native", "loop")
_explained: set[str] = set()


class Backend(NamedTuple):
    name: str
    run: Runner
    takes_spike_lists: bool = False


def select(requested: str, links: Sequence[Link]) -> Backend:
    """The back end for these layers, whose arrays may be mere shapes. It is compiled here if need be."""
    if requested != "loop":
        try:
            return _native(requested, links)
        except UnavailableError as error:
            reason = f"The native back end is not available: {error}."
            if requested == "native":
                raise InputError(f'{reason} backend="loop" runs everywhere.') from error
            if reason not in _explained:
                _explained.add(reason)
                warn(f'{reason} Using backend="loop", which gives the same results more slowly.')
    return Backend("loop", loop.run)


def _native(requested: str, links: Sequence[Link]) -> Backend:
    if links[0].weights.dtype != jnp.float32:
        raise UnavailableError(f"it is float32 only, and the network is {links[0].weights.dtype}")
    if jax.default_backend() == "cpu":
        return Backend("native", cpu.load(links), takes_spike_lists=True)
    if jax.default_backend() == "gpu":
        widest = cuda.WIDEST_POSSIBLE if requested == "native" else cuda.WIDEST_WORTHWHILE
        return Backend("native", partial(loop.run, time_loop=cuda.load(links, widest)))
    raise UnavailableError(f"it has no kernels for {jax.default_backend()}")
