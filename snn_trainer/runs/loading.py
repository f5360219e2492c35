"""A trained Stack from its run folder."""

import os
from collections.abc import Mapping

import numpy as np

from ..errors import InputError
from ..layers import Stack, description
from ..networks import Driver, StackDriver
from . import checkpoint
from .folder import RunFolder


def load_network(run: str | os.PathLike[str], *, best: bool = True, backend: str = "auto") -> Stack:
    """Rebuild a run's Stack, with the weights of its best validation epoch if it had one, else the last.

    For a network of your own, or one with your own cells, build it and call ``trainer.restore(run)``.
    """
    folder = RunFolder(run)
    described = folder.config()["network"]
    if "layers" not in described:
        raise InputError(
            f"{run} trained a {described['class']}, which only its own code can build. "
            "Build it in Python and call trainer.restore(run)."
        )
    net = description.rebuild(described, backend)
    load_weights(StackDriver(net), folder.weights(best=best))
    return net


def load_weights(driver: Driver, weights: Mapping[str, np.ndarray]) -> None:
    checkpoint.check_fit("network", driver.variables, weights)
    checkpoint.assign(driver.variables, weights)
    driver.push()
    if isinstance(driver.net, Stack):
        driver.net._settled = True
