"""Fusing a user's network, once it has been seen to give the network's own results."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...backends.circuit import UnavailableError
from ...backends.select import Backend, select
from ..mode import Mode
from . import check
from .fused import Fusion
from .step import Step

_verdicts: dict[Hashable, str | None] = {}  # A sweep builds the same network many times, and it is checked once.


class Choice(NamedTuple):
    fusion: Fusion
    backend: Backend


def choose(
    requested: str,
    mode: Mode,
    probe: Step,
    trace: Callable[[int], Step],
    numbers: Callable[[Step], Sequence[np.ndarray]],
) -> Choice:
    """Raises ``UnavailableError`` where the network must take its own steps.

    Args:
        probe: the step for a number of trials that is the length of no other axis.
        trace: gives the step for another number of trials.
        numbers: gives a step's parameters as plain arrays, even while JAX is tracing.
    """
    with _refusing_on_errors():
        fusion = Fusion(probe, mode.voltages)
        outline = fusion.outline(mode.record or mode.voltages)
    backend = select(requested, outline)
    key = (fusion.key, backend.name)
    if key not in _verdicts:
        with _refusing_on_errors():
            step = trace(check.TRIALS)
            _verdicts[key] = check.mismatch(fusion, backend, step, numbers(step))
    if _verdicts[key]:
        raise UnavailableError(
            f"in a trial run its {_verdicts[key]} differed from the network's own, as they do if a step depends on the "
            "number of trials"
        )
    return Choice(fusion, backend)


@contextmanager
def _refusing_on_errors() -> Iterator[None]:
    """A step may hold anything that JAX can do. One that cannot be read must still train on the loop."""
    try:
        yield
    except UnavailableError:
        raise
    except Exception as error:
        raise UnavailableError(f"reading its step failed with {type(error).__name__}: {error}") from error
