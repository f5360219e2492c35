"""Choosing a back end."""

import math
from typing import NamedTuple

import jax

from ..errors import InputError, warn
from . import cpu, cuda, loop, sparse_inputs, staged
from .circuit import Circuit, Runner, UnavailableError

BACKENDS = ("auto", "native", "loop")
_explained: set[str] = set()


class Backend(NamedTuple):
    name: str
    run: Runner
    most_listed: float = 0.0  # The spikes a step below which it wants sparse inputs as a ``SpikeList``.
    lists_in_chunks: bool = False  # Whether it can run some of a ``SpikeList``'s steps.


def select(requested: str, circuit: Circuit) -> Backend:
    """The back end for a circuit, whose arrays may be mere shapes. Its kernels are compiled here if need be."""
    if requested != "loop":
        try:
            return native(requested, circuit)
        except UnavailableError as error:
            fall_back(requested, str(error))
    if jax.default_backend() != "cpu":
        return Backend("loop", staged.run)
    return Backend("loop", loop.run, most_listed=sparse_inputs.break_even(circuit))


def fall_back(requested: str, cause: str) -> None:
    """Raise where "native" was asked for. Otherwise say, once for each cause, that "loop" is taken."""
    reason = f"The native back end is not available: {cause}."
    if requested == "native":
        raise InputError(f'{reason} backend="loop" runs everywhere.')
    if reason not in _explained:
        _explained.add(reason)
        warn(f'{reason} Using backend="loop", which gives the same results more slowly.')


def native(requested: str, circuit: Circuit) -> Backend:
    """Raises ``UnavailableError``, where ``select`` would fall back."""
    if circuit.dtype != "float32":
        raise UnavailableError(f"it is float32 only, and the network is {circuit.dtype}")
    if jax.default_backend() == "cpu":
        cpu.load(circuit)
        return Backend("native", cpu.run, most_listed=math.inf, lists_in_chunks=True)
    if jax.default_backend() == "gpu":
        return Backend("native", cuda.load(circuit, timed=requested == "auto"))
    raise UnavailableError(f"it has no kernels for {jax.default_backend()}")
