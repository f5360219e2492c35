"""A trained network from its run folder."""

import os
from collections.abc import Mapping

import numpy as np

from ..networks import Driver, Network, description, driver_for
from . import checkpoint
from .folder import RunFolder


def load_network(run: str | os.PathLike[str], *, best: bool = True, backend: str = "auto") -> Network:
    """Rebuild a run's Network or Stack, with the weights of its best validation epoch if it had one, else the last.

    For a network of your own, or one with your own cells, build it and call ``trainer.restore(run)``.
    """
    folder = RunFolder(run)
    net = description.rebuild(folder.config()["network"], backend)
    load_weights(driver_for(net), folder.weights(best=best))
    return net


def load_weights(driver: Driver, weights: Mapping[str, np.ndarray]) -> None:
    driver.make_room(weights)
    checkpoint.check_fit("network", driver.variables, weights)
    checkpoint.assign(driver.variables, weights)
    driver.push()
    driver.settle()
