"""Setting a network's variables other than by an update: calibrating, loading, and going back to the start."""

import io
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..batch import stored_inputs
from ..errors import InputError, positive
from ..networks import Driver
from ..parallel import Placement
from ..runs import checkpoint
from ..runs.loading import load_weights
from ..trials import Trials
from ..trials.access import make_batch
from .update import Updater

_TRIALS = 64  # The most that calibration looks at,
_STEPS = 2000  # and the most of each.


class Weights:
    def __init__(self, driver: Driver, updater: Updater, placement: Placement) -> None:
        self._driver = driver
        self._updater = updater
        self._placement = placement
        driver.pull()
        self._first = {path: variable.value for path, variable in driver.variables.items()}
        self._first_of_opt = [(variable, variable.value) for variable in updater.state.values()]
        self._was_fresh = driver.wants_calibration()
        self._replaced: set[str] = set()  # The paths of what calibration or loading has changed.

    def values(self) -> dict[str, np.ndarray]:
        self._driver.pull()
        return checkpoint.values_of(self._driver.variables)

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        before = self.values()
        load_weights(self._driver, values)
        self._replaced |= {path for path in before if not np.array_equal(before[path], values.get(path, ()))}

    def calibrate(self, trials: Trials, share: float | None = None, requested: bool = False) -> None:
        """Unless it is ``requested``, only a network that is fresh and asks for it is calibrated."""
        driver = self._driver
        if share is not None and positive("share", share) >= 1:
            raise InputError(f"share is the share of steps on which a neuron fires, below 1, not {share}.")
        if requested or driver.wants_calibration():
            chosen = np.unique(np.linspace(0, len(trials) - 1, _TRIALS).astype(int))
            size = 1 << (len(chosen) - 1).bit_length()  # So that folds of nearly one size share a compile.
            batch = make_batch(trials, chosen, size=size, steps=trials.steps, dtype=driver.dtype)
            batch = replace(batch.with_inputs(stored_inputs(batch)[:_STEPS]), lengths=np.minimum(batch.lengths, _STEPS))
            before = {path: variable.value for path, variable in driver.variables.items()}
            driver.calibrate(batch, share, requested)
            self._replaced |= {path for path, value in before.items() if driver.variables[path].value is not value}
        driver.settle()

    def restart(self) -> None:
        """What only the user has assigned, such as a fitted scaling, stays."""
        self._driver.pull()
        for path in (self._updater.moving | self._replaced) & self._first.keys():
            self._driver.variables[path].value = self._first[path]
        self._driver.push()
        for variable, value in self._first_of_opt:
            variable.value = value
        self._updater.in_ranges = True
        if self._was_fresh:
            self._driver.unsettle()

    def agree(self, seed: int) -> None:
        """Have all processes start from the first one's weights: with unlike seeds they would drift apart unseen."""
        if self._placement.processes > 1:
            message = io.BytesIO()
            checkpoint.write(message, checkpoint.Checkpoint({"seed": seed}, {"net": self.values()}))
            first = checkpoint.read(io.BytesIO(self._placement.from_first(message.getvalue())))
            self.load(first.groups["net"])
            if seed != first.notes["seed"]:
                raise InputError(f"Every process needs the same seed, but this has {seed} and the first has another.")
