"""One Trainer that starts afresh on each fold, so that its steps are compiled once."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from .. import windows
from ..errors import InputError, whole_number
from ..recording import Recording
from ..training import Trainer
from ..trials import Trials
from . import trainers
from .folds import Fold
from .recipe import Recipe, choose, for_fine_tuning, for_folds

_SPEED = ("remat", "micro_batch", "devices")
_FOR_ANY_TRAINER = ("epochs", "patience", "validation")


class Learner:
    """The network that ``snn-trainer train`` would make for the trials, or else the user's own ``trainer``."""

    def __init__(self, trials: Trials, trainer: Trainer | None, seed: int, settings: dict[str, Any]) -> None:
        settings = {name: value for name, value in settings.items() if value is not None}
        self._seed = seed
        self._trainer = trainer
        self._own_settings = {} if trainer is None else trainer.settings()
        if trainer is None:
            backend = settings.pop("backend", "auto")
            self._speed = {name: settings.pop(name) for name in _SPEED if name in settings}
            defaults = choose(trials) if "patience" in settings else for_folds(trials)
            if "start_from" in settings:
                defaults = for_fine_tuning(defaults, str(settings["start_from"]))
            self.recipe = defaults.with_settings(settings)
            self.window = windows.parse(self.recipe.window)
            self._net = trainers.network(self.recipe, trials, seed, backend)
            self._kind = trainers.trainer_kind(self._net, self.recipe, trials)
            trainer = self._kind(self._net, **trainers.scoring_options(self._net, self.recipe, trials))
        else:
            if others := [name for name in settings if name not in _FOR_ANY_TRAINER]:
                raise InputError(f"{others[0]} has no effect on your own trainer. Build the trainer with it instead.")
            whole_number("With your own trainer, epochs", settings.get("epochs"))
            self.recipe = Recipe(pieces=choose(trials).pieces).with_settings(settings)
            self.window = trainer.window
        if isinstance(self.recipe.validation, str):
            raise InputError("Each fold validates on a share of its own training trials, so --validation is no file.")
        trainer.check(trials)  # As a whole, so that a message gives a trial's number in its file.

    def describe(self) -> dict[str, Any]:
        """What must be the same for stored folds to be used again."""
        return asdict(self.recipe) | self._own_settings

    def learn(self, fold: Fold, steps: int, run: Path | None, on_epoch: Callable[[], Any]) -> Recording:
        """Train on the fold's known trials, continuing the run in ``run`` if there is one, and record its test trials.

        ``steps`` is the longest test trial of any fold.
        """
        groups = fold.groups if fold.groups is not None and len(np.unique(fold.groups)) > 2 else None
        training, validation = trainers.training_and_validation(fold.known, self.recipe, self._seed, groups)
        if self._trainer is None:
            self._trainer = trainers.trainer(
                self._kind, self._net, self.recipe, training, seed=self._seed, **self._speed
            )
        trainer = self._trainer
        trainers.fit_scaling(trainer.net, self.recipe, training)
        trainer.restart(training, steps=steps)

        def count_epoch(*_: Any) -> None:
            on_epoch()

        trainer.fit(
            self.recipe.epochs,
            validation=validation,
            patience=self.recipe.patience,
            run=run,
            resume=run is not None,
            callbacks=[count_epoch],
            progress=False,
            notes=None if run is None or self._own_settings else {"recipe": asdict(self.recipe)},
        )
        if "best_epoch" in trainer.summary():
            trainer.restore_best()
        return trainer.record(fold.test, layers=False)
