"""A trained network from its run folder."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from ..errors import InputError, inform
from ..model.driver import Driver
from ..model.drivers import driver_for
from ..networks import Network, description
from . import checkpoint
from .folder import RunFolder

CONSTANT = "constant/"
"""Begins the stored name of an array that is no variable."""


def load_network(run: str | os.PathLike[str], *, best: bool = True, backend: str = "auto") -> Network:
    """Rebuild a run's Network or Stack, with the weights of its best validation epoch if it had one, else the last.

    For a network of your own, or one with your own cells, build it and call ``trainer.restore(run)``.
    """
    folder = RunFolder(run)
    net = description.rebuild(folder.config()["network"], backend)
    load_weights(driver_for(net), folder.weights(best=best))
    return net


@contextmanager
def with_constants(driver: Driver, weights: Mapping[str, np.ndarray]) -> Iterator[None]:
    """Give the network the constants among these weights, and take them back if the block refuses it."""
    before = driver.constants()
    constants = {path.removeprefix(CONSTANT): x for path, x in weights.items() if path.startswith(CONSTANT)}
    replaced = driver.assign_constants(constants)
    try:
        yield
    except InputError:
        driver.assign_constants(before)
        raise
    if replaced:
        inform(f"The network now has the stored arrays in place of its own: {', '.join(replaced)}.")


def load_weights(driver: Driver, weights: Mapping[str, np.ndarray], check: Callable[[], None] | None = None) -> None:
    """Load the variables and constants, or raise and change nothing. ``check`` may refuse the network with those."""
    variables = {path: x for path, x in weights.items() if not path.startswith(CONSTANT)}
    with with_constants(driver, weights):
        driver.make_room(variables)
        checkpoint.check_fit("network", driver.variables, variables)
        if check is not None:
            check()
    checkpoint.assign(driver.variables, variables)
    driver.push()
    driver.mark_calibrated()


def weights_of(driver: Driver) -> dict[str, np.ndarray]:
    """What ``load_weights`` takes."""
    driver.pull()
    return checkpoint.values_of(driver.variables) | {
        CONSTANT + path: np.array(x) for path, x in driver.constants().items()
    }
