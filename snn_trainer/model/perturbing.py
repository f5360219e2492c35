"""From the arguments of ``lesion`` and ``stimulate`` to the interventions that are in force."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..networks import Population
from ..networks.mode import Intervention
from ..windows import Window
from .driver import Driver


def lesion(driver: Driver, target: str, neurons: ArrayLike | None, window: Window | None) -> Intervention:
    if target not in driver.sizes:
        raise InputError(f"There is no population {target!r} to lesion. The network has {list(driver.sizes)}.")
    return Intervention(True, target, _chosen(driver.sizes[target], neurons, target), _checked(window))


def stimulus(
    driver: Driver, target: str, strength: ArrayLike, neurons: ArrayLike | None, window: Window | None
) -> Intervention:
    population = driver.populations.get(target)
    if isinstance(population, Population):
        size = population.size
    elif population is not None:
        raise InputError(
            f"Only its own code knows what drives {target!r}. Stimulate one of its states, such as "
            f"{driver.voltages.get(target, target + '.V')!r}."
        )
    else:
        target = driver.state_path(target)
        size = driver.state_size(target)
        if target in driver.plastic:
            raise InputError(
                f"A stimulus reaches a neuron's state, not {target!r}. Assign to a stream's state instead."
            )
    if isinstance(strength, str):
        return Intervention(False, target, _chosen(size, neurons, target), _checked(window), strength)
    return Intervention(False, target, _strengths(size, neurons, strength, target), _checked(window))


@contextmanager
def in_force(driver: Driver, intervention: Intervention) -> Iterator[None]:
    before = driver.interventions
    driver.interventions = _joined(before, intervention)
    try:
        yield
    finally:
        driver.interventions = before


def _joined(before: tuple[Intervention, ...], new: Intervention) -> tuple[Intervention, ...]:
    """Those in force, with one more. One that differs from an earlier one only by its amounts adds to those."""
    for i, old in enumerate(before):
        if replace(old, amounts=None) == replace(new, amounts=None):
            amounts = np.maximum(old.amounts, new.amounts) if new.is_lesion else old.amounts + new.amounts
            return *before[:i], replace(new, amounts=amounts), *before[i + 1 :]
    return *before, new


def _checked(window: object) -> Window | None:
    if not isinstance(window, Window | None):
        raise InputError(f'window must be one such as st.between("onset", "go"), not {window!r}.')
    return window


def _chosen(size: int, neurons: ArrayLike | None, target: str) -> np.ndarray:
    """(size,): 1 for each of the listed neurons, and 0 for the others."""
    listed = np.arange(size) if neurons is None else np.atleast_1d(neurons)
    is_mask = listed.dtype == bool and listed.shape == (size,)
    is_list = listed.ndim == 1 and listed.dtype.kind in "iu" and ((listed >= 0) & (listed < size)).all()
    if listed.size and not is_mask and not is_list:
        raise InputError(
            f"neurons must be numbers from 0 to {size - 1}, or {size} bools, as {target!r} has {size} neurons; "
            f"not {np.array2string(listed, threshold=8)}."
        )
    flags = np.zeros(size, np.float32)
    flags[listed if is_mask else listed.astype(int)] = 1
    return flags


def _strengths(size: int, neurons: ArrayLike | None, strength: ArrayLike, target: str) -> np.ndarray:
    """(size,) from one number, or from one for each of the listed neurons."""
    amounts = _chosen(size, neurons, target)
    values = np.asarray(strength)
    listed = np.flatnonzero(amounts) if neurons is None or np.asarray(neurons).dtype == bool else np.atleast_1d(neurons)
    if values.dtype.kind not in "iuf" or values.shape not in ((), listed.shape) or not np.isfinite(values).all():
        raise InputError(
            f"A stimulus's strength must be a finite number, one for each of its {listed.size} neurons, or the name of "
            f"a column of the trials' info, not {strength!r}."
        )
    amounts[listed.astype(int)] = values
    return amounts


@dataclass(frozen=True, eq=False)
class Lesion:
    """For ``simulate``: a population, or the listed ``neurons`` of it, sends nothing from ``start`` to ``stop`` ms.

    ``target`` is as for ``Trainer.lesion``.

    >>> Lesion("I", start=200.0, stop=400.0).target
    'I'
    """

    target: str
    neurons: ArrayLike | None = None
    _: KW_ONLY
    start: float = 0.0
    stop: float | None = None


@dataclass(frozen=True, eq=False)
class Stimulus:
    """For ``simulate``: ``strength`` is added to a current, or to a state, at each step from ``start`` to ``stop`` ms.

    The other arguments are as for ``Trainer.stimulate``.

    >>> Stimulus("E", 0.5, neurons=range(100), start=200.0).strength
    0.5
    """

    target: str
    strength: ArrayLike
    neurons: ArrayLike | None = None
    _: KW_ONLY
    start: float = 0.0
    stop: float | None = None
