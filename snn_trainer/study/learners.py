"""One Trainer that starts afresh on each fold, so that its steps are compiled once."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import brainpy.math as bm
import numpy as np

from .. import windows
from ..errors import InputError, whole_number
from ..recording import Recording
from ..runs import RunFolder
from ..runs.checkpoint import values_of
from ..training import Trainer
from ..trials import Trials
from ..trials.access import fingerprint_of
from . import labels, pretrained, trainers
from .folds import Fold
from .recipe import Recipe, choose, for_fine_tuning, for_folds
from .rows import Rows

_SPEED = ("remat", "micro_batch", "devices")
_FOR_ANY_TRAINER = ("epochs", "patience", "validation")
_PROBED = 32  # The trials on which a user's hooks are tried.


class Learner:
    """The network that ``snn-trainer train`` would make for the trials, or else the user's own ``trainer``.

    Attributes:
        trials: those that were given. If ``labels_are_names``, ours have their labels numbered as the outputs are.
    """

    def __init__(
        self, trials: Trials, trainer: Trainer | None, seed: int, settings: dict[str, Any], labels_are_names: bool
    ) -> None:
        settings = {name: value for name, value in settings.items() if value is not None}
        self._seed = seed
        self._trainer = trainer
        self._is_users = trainer is not None
        if trainer is None:
            backend = settings.pop("backend", "auto")
            self._speed = {name: settings.pop(name) for name in _SPEED if name in settings}
            defaults = choose(trials) if "patience" in settings else for_folds(trials)
            if "start_from" in settings:
                defaults = for_fine_tuning(defaults, str(settings["start_from"]))
            self.recipe = defaults.with_settings(settings)
            self.window = windows.parse(self.recipe.window)
            if labels_are_names:
                trials = labels.with_classes(trials, labels.output_names([trials], self.recipe), self.recipe.window)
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
        pretrained.refuse_if_seen(self.recipe.start_from, trials, trials)
        self.trials = trials
        self._notes = {
            "recipe": asdict(self.recipe),
            "start": pretrained.contents(self.recipe.start_from),
            "inputs": fingerprint_of(trials)["inputs"],
        }

    def describe(self, fold: Fold, steps: int) -> dict[str, Any]:
        """What must be the same for stored folds to be used again.

        A user's trainer may have been trained since it was made, so it is described as it begins on this fold.
        """
        if not self._is_users:
            return asdict(self.recipe) | {"start": self._notes["start"]}
        training, _ = self._divided(fold)
        trainer = self._restarted(training, steps)
        settings = trainer.settings()
        trainer.driver.pull()
        own = {name: value for name, value in vars(trainer).items() if isinstance(value, bm.Variable)}
        start: dict[str, Any] = {
            "weights": pretrained.digest(values_of(trainer.driver.variables)),
            "variables": pretrained.digest(values_of(own)),
            "lesions": pretrained.digest(
                {repr(replace(own, amounts=None)): own.amounts for own in trainer.driver.interventions}
            ),
        }
        if settings["trainer"]["hooks"]:  # Their code is known only by what it computes.
            scored = np.unique(Rows.of(training, self.window).trials)[:_PROBED]
            start["loss"] = f"{trainer.evaluate(training[scored])['loss']:.4g}"
        return asdict(self.recipe) | settings | {"start": start}

    def trained_on(self, fold: Fold, run: RunFolder) -> bool:
        """Whether the run's training inputs are this fold's."""
        return bool(run.config()["data"]["inputs"] == fingerprint_of(self._divided(fold)[0])["inputs"])

    def learn(self, fold: Fold, steps: int, run: Path | None, on_epoch: Callable[[], object]) -> Recording:
        """Train on the fold's known trials, continuing the run in ``run`` if there is one, and record its test trials.

        ``steps`` is the longest test trial of any fold.
        """
        training, validation = self._divided(fold)
        trainer = self._restarted(training, steps)

        def count_epoch(*_: object) -> None:
            on_epoch()

        trainer.fit(
            self.recipe.epochs,
            validation=validation,
            patience=self.recipe.patience,
            run=run,
            resume=run is not None,
            callbacks=[count_epoch],
            progress=False,
            notes=None if run is None or self._is_users else self._notes,
        )
        if "best_epoch" in trainer.summary():
            trainer.restore_best()
        return trainer.record(fold.test, layers=False)

    def _divided(self, fold: Fold) -> tuple[Trials, Trials | None]:
        groups = fold.groups if fold.groups is not None and len(np.unique(fold.groups)) > 2 else None
        return trainers.training_and_validation(fold.known, self.recipe, self._seed, groups)

    def _restarted(self, training: Trials, steps: int) -> Trainer:
        if self._trainer is None:
            self._trainer = trainers.trainer(
                self._kind, self._net, self.recipe, training, seed=self._seed, **self._speed
            )
        trainers.fit_scaling(self._trainer.net, self.recipe, training)
        self._trainer.restart(training, steps=steps)
        return self._trainer
