"""A Trainer that starts afresh on each fold, so that folds of one recipe share its compiled steps."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import brainpy.math as bm
import numpy as np

from .. import windows
from ..errors import InputError, whole_number
from ..runs import RunFolder
from ..runs.checkpoint import values_of
from ..training import Trainer
from ..trials import Trials
from ..trials.access import fingerprint_of
from . import labels, metrics, pretrained, trainers
from .folds import Fold
from .recipe import Recipe, choose, for_fine_tuning, for_folds
from .rows import Rows
from .suiting import suited

_SPEED = ("remat", "micro_batch", "devices")
_FOR_ANY_TRAINER = ("epochs", "patience", "validation", "pieces")
_PROBED = 32  # The trials on which a user's hooks are tried.


class Learner:
    """The network that ``snn-trainer train`` would make for the trials, or else the user's own ``trainer``.

    Args:
        metric: what the network will be judged by. By default balanced accuracy, where classes are uneven.
        suits_data: whether the defaults follow each training part.

    Attributes:
        trials: those that were given. If ``labels_are_names``, ours have their labels numbered as the outputs are.
        recipe: the settings that all folds share.
    """

    def __init__(
        self,
        trials: Trials,
        trainer: Trainer | None,
        seed: int,
        settings: dict[str, Any],
        *,
        metric: str | None = None,
        labels_are_names: bool = True,
        suits_data: bool = True,
    ) -> None:
        settings = {name: value for name, value in settings.items() if value is not None}
        self._seed = seed
        self._users = trainer
        self._given = settings
        self._suits_data = suits_data
        self._trainers: dict[Recipe, Trainer] = {}
        if trainer is None:
            self._backend = settings.pop("backend", "auto")
            self._speed = {name: settings.pop(name) for name in _SPEED if name in settings}
            defaults = choose(trials) if "patience" in settings else for_folds(trials)
            if "start_from" in settings:
                defaults = for_fine_tuning(defaults, str(settings["start_from"]))
            self.recipe = defaults.with_settings(settings)
            self.window = windows.parse(self.recipe.window)
            if labels_are_names:
                trials = labels.with_classes(trials, labels.output_names([trials], self.recipe), self.recipe.window)
            net = trainers.network(self.recipe, trials, seed, self._backend)
            self._kind = trainers.trainer_kind(net, self.recipe, trials)
            trainer = self._kind(net, **trainers.scoring_options(net, self.recipe, trials))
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
        self.metric = metrics.chosen(metric, Rows.of(trials, self.window).take(trials.targets))
        self._notes = {"start": pretrained.contents(self.recipe.start_from), "inputs": fingerprint_of(trials)["inputs"]}

    def recipe_for(self, known: Trials) -> Recipe:
        """With the defaults that follow from these training trials."""
        if not self._suits_data:
            return self.recipe
        recipe = suited(self.recipe, known, self._given, balance=self.metric == "balanced_accuracy", is_fold=True)
        return recipe if self._users is None else replace(self.recipe, pieces=recipe.pieces)

    def describe(self, folds: list[Fold], steps: int) -> dict[str, Any]:
        """What must be the same for stored folds to be used again.

        A user's trainer may have been trained since it was made, so it is described as it begins on the first fold.
        """
        first, *others = recipes = [asdict(self.recipe_for(fold.known)) for fold in folds]
        varying = [name for name in first if any(other[name] != first[name] for other in others)]
        described = first | {name: [recipe[name] for recipe in recipes] for name in varying}
        if self._users is None:
            return described | {"start": self._notes["start"]}
        recipe = self.recipe_for(folds[0].known)
        training, _ = self._divided(folds[0].known, folds[0].groups, recipe)
        trainer = self._restarted(training, recipe, steps)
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
        return described | settings | {"start": start}

    def trained_on(self, fold: Fold, run: RunFolder) -> bool:
        """Whether the run's training inputs are this fold's."""
        training, _ = self._divided(fold.known, fold.groups, self.recipe_for(fold.known))
        return bool(run.config()["data"]["inputs"] == fingerprint_of(training)["inputs"])

    def learn(
        self,
        known: Trials,
        groups: np.ndarray | None = None,
        steps: int | None = None,
        run: Path | None = None,
        on_epoch: Callable[[], object] | None = None,
    ) -> Trainer:
        """Train on the known trials, continuing the run in ``run`` if there is one, and go back to the best epoch.

        The Trainer is used again by the next call. ``steps`` is the longest trial that it will be asked about.
        """
        recipe = self.recipe_for(known)
        training, validation = self._divided(known, groups, recipe)
        trainer = self._restarted(training, recipe, steps)

        def count_epoch(*_: object) -> None:
            if on_epoch is not None:
                on_epoch()

        trainer.fit(
            recipe.epochs,
            validation=validation,
            patience=recipe.patience,
            run=run,
            resume=run is not None,
            callbacks=[count_epoch],
            progress=False,
            notes=None if run is None or self._users is not None else {"recipe": asdict(recipe)} | self._notes,
        )
        if "best_epoch" in trainer.summary():
            trainer.restore_best()
        return trainer

    def _divided(self, known: Trials, groups: np.ndarray | None, recipe: Recipe) -> tuple[Trials, Trials | None]:
        groups = groups if groups is not None and len(np.unique(groups)) > 2 else None
        return trainers.training_and_validation(known, recipe, self._seed, groups)

    def _restarted(self, training: Trials, recipe: Recipe, steps: int | None) -> Trainer:
        trainer = self._users or self._trainers.get(recipe)
        if trainer is None:
            net = trainers.network(recipe, self.trials, self._seed, self._backend)
            trainer = trainers.trainer(self._kind, net, recipe, training, seed=self._seed, **self._speed)
            self._trainers[recipe] = trainer
        trainers.fit_scaling(trainer.net, recipe, training)
        trainer.restart(training, steps=steps)
        return trainer
