"""Setting a network's variables other than by an update: calibrating, loading, and going back to the start."""

import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..batch import stored_inputs
from ..errors import InputError, positive, whole_number
from ..model.driver import Driver
from ..parallel import Placement
from ..runs import RunFolder, checkpoint, schema
from ..runs.loading import CONSTANT, load_weights, weights_of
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
        self._original = dict(self._first)
        self._is_at_first = True
        self._first_of_opt = [(variable, variable.value) for variable in updater.state.values()]
        self._was_fresh = driver.needs_calibration()
        self._replaced: set[str] = set()  # The paths of what calibration or loading has changed.
        self._was_requested = self._is_due = False  # A calibration that was asked for is made again after a restart.
        self._share: float | None = None

    def values(self) -> dict[str, np.ndarray]:
        return weights_of(self._driver)

    def load(self, values: Mapping[str, np.ndarray], check: Callable[[], None] | None = None) -> None:
        before = self.values()
        load_weights(self._driver, values, check)
        self._is_due = False
        self._replaced |= {path for path in before if not np.array_equal(before[path], values.get(path, ()))}

    def restore(self, folder: RunFolder, best: bool, strict: bool) -> None:
        """Load a run's weights. With ``strict``, only into the network that was trained."""
        driver = self._driver
        weights = folder.weights(best=best)
        if not strict:
            self.load({path: x for path, x in weights.items() if not path.startswith(CONSTANT)})
            return
        config = folder.config()

        def check() -> None:
            driver.expect_data_of(config["network"], config["trainer"]["substeps"])
            driver.forget()
            schema.check_same_network(config["network"], schema.as_stored(driver.describe()), folder.path)

        self.load(weights, check)

    def shape(self) -> str:
        """Changes with each edit that changes the network's answers, unless it is one of a variable."""
        return schema.shape_of(schema.as_stored(self._driver.describe()))

    def is_edited_since(self, values: Mapping[str, np.ndarray], shape: str | None) -> bool:
        """Whether these values are of the network as it was before pruning, or another such edit."""
        masks = {path: x.value for path, x in self._driver.variables.items() if x.dtype == bool}
        is_pruned = any(not np.array_equal(mask, values.get(path, ())) for path, mask in masks.items())
        return is_pruned or shape not in (None, self.shape())

    def calibrate(self, trials: Trials, share: float | None = None, requested: bool = False) -> None:
        """Unless it is ``requested``, only a network that is fresh and asks for it is calibrated."""
        driver = self._driver
        if share is not None and positive("share", share) >= 1:
            raise InputError(f"share is the share of steps on which a neuron fires, below 1, not {share}.")
        if requested:
            self._was_requested = True
            self._share = share
        elif self._is_due:
            requested = True
            share = self._share
        self._is_due = False
        if requested or driver.needs_calibration():
            chosen = np.unique(np.linspace(0, len(trials) - 1, _TRIALS).astype(int))
            size = 1 << (len(chosen) - 1).bit_length()  # So that folds of nearly one size share a compile.
            batch = make_batch(trials, chosen, size=size, steps=trials.steps, dtype=driver.dtype)
            inputs = stored_inputs(batch)
            first = replace(inputs, steps=min(batch.steps, _STEPS)) if trials.still else inputs[:_STEPS]
            batch = replace(batch.with_inputs(first), lengths=np.minimum(batch.lengths, _STEPS))
            before = {path: variable.value for path, variable in driver.variables.items()}
            driver.calibrate(batch, share, requested)
            self._replaced |= {path for path, value in before.items() if driver.variables[path].value is not value}
        driver.mark_calibrated()

    def leave_first(self) -> None:
        """The first update is about to be made. What the user has assigned until now is part of the first weights."""
        self._driver.pull()
        for path, variable in self._driver.variables.items() if self._is_at_first else ():
            if path not in self._replaced and not np.array_equal(variable.value, self._first.get(path, ())):
                self._first[path] = self._original[path] = variable.value
        self._is_at_first = False

    def restart(self, seed: int | None) -> None:
        """What only the user has assigned, such as a fitted scaling, stays."""
        self.leave_first()
        before = {path: variable.value for path, variable in self._driver.variables.items()}
        for path in (self._updater.moving | self._replaced) & self._first.keys():
            self._driver.variables[path].value = self._first[path]
        if seed is not None:
            self._redraw(whole_number("seed", seed, least=0), before)
        self._driver.push()
        for variable, value in self._first_of_opt:
            variable.value = value
        self._is_at_first = True
        self._updater.in_ranges = True
        self._is_due = self._was_requested
        if self._was_fresh:
            self._driver.mark_calibrated(False)

    def _redraw(self, seed: int, before: Mapping[str, Any]) -> None:
        """New first weights. A user's network gets them from its very first, so that a seed always gives the same."""
        variables = self._driver.variables
        for path in self._driver.trained if self._driver.network is None else ():
            variables[path].value = self._original[path]
        try:
            self._driver.redraw(seed)
        except InputError:
            for path, value in before.items():
                variables[path].value = value
            raise
        self._first |= {path: variables[path].value for path in self._first.keys() & variables.keys()}

    def agree(self, seed: int) -> None:
        """Have all processes start from the first one's weights: with unlike seeds they would drift apart unseen."""
        if self._placement.processes > 1:
            message = io.BytesIO()
            checkpoint.write(message, checkpoint.Checkpoint({"seed": seed}, {"net": self.values()}))
            first = checkpoint.read(io.BytesIO(self._placement.from_first(message.getvalue())))
            self.load(first.groups["net"])
            if seed != first.notes["seed"]:
                raise InputError(f"Every process needs the same seed, but this has {seed} and the first has another.")
