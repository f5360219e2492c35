"""Scoring a network on trials that it never saw, beside a linear decoder and chance."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from ..errors import DivergedError, InputError, TrainingWarning, inform, one_of, whole_number
from ..files import atomic, refuse_overwriting
from ..recording import read_arrays
from ..runs import RunFolder
from ..training import Classifier, Trainer
from ..trials import Trials
from ..trials.access import fingerprint_of
from ..trials.loaders import as_source
from ..trials.sources import gathered
from . import baseline, figure, metrics, pretrained, report, results
from .folder import StudyFolder
from .folds import Fold, divide
from .learners import Learner
from .report import Arrays
from .results import CrossValidation
from .rows import Rows
from .shuffles import shuffled

Source = Trials | str | os.PathLike[str]


def crossvalidate(
    trials: Source | Sequence[Source] | Mapping[str, Source],
    *,
    out: str | os.PathLike[str] | None = None,
    folds: int = 5,
    groups: str | ArrayLike | None = None,
    shuffles: int = 0,
    metric: str | None = None,
    seed: int = 0,
    trainer: Trainer | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """Score a network, a tuned linear decoder and a constant guess on the same folds. Needs the ``study`` extra.

    Folds keep each class's share; one continuous recording is divided into blocks of time. Scaling, calibration, time
    constants, the best epoch and the linear decoder's features and model all come from a fold's training part.

    Args:
        trials: a trials file, or whatever ``fit`` takes as data; or a list of files or ``Trials``, or a dict of them by
            name, each of which is scored on its own.
        out: a folder for the tables, the out-of-fold predictions, the figure and each fold's run. Work that is already
            in it is continued.
        groups: a column of ``trials.info``, or (N,) values. A group, such as a session, is never split between folds.
        shuffles: how often to repeat all folds with shuffled targets, for the permutation test.
        metric: for classes, "accuracy" or "balanced_accuracy". By default the latter where classes are uneven. With
            it, both decoders are trained with balanced class weights.
        trainer: your own, in place of ``snn-trainer train``'s network. It is restarted for each fold; give ``epochs``.
        overwrite: replace the work in ``out``.
        settings: flags of ``snn-trainer train``, such as ``hidden=[64], epochs=40, window="last(20)"``.

    Returns:
        A ``CrossValidation``, or a list of them for several sets. Of several, one that fails has an ``error`` in place
        of its scores, and the others go on.

    Example:
        >>> side = np.arange(24) % 2
        >>> counts = np.random.default_rng(0).poisson(0.1 + np.eye(2)[side], (10, 24, 2))
        >>> result = crossvalidate(Trials(counts, side), folds=2, hidden=[8], epochs=1, backend="loop", progress=False)
        >>> result.metric, result.linear, result.chance
        ('accuracy', 1.0, 0.5)
    """
    baseline.check_installed()
    if overwrite and out is None:
        raise InputError("overwrite replaces the work in a folder: give out=.")
    plan = _Plan(
        folds=whole_number("folds", folds, least=2),
        groups=groups,
        shuffles=whole_number("shuffles", shuffles, least=0),
        metric=metric,
        seed=whole_number("seed", seed, least=0),
        trainer=trainer,
        settings=settings,
        overwrite=overwrite,
        progress=progress,
    )
    if callable(as_source(trials)):
        trials = gathered(trials, dt=None if trainer is None else trainer.driver.dt)
    is_single = isinstance(trials, Trials | str | os.PathLike)
    sources = _named([trials] if isinstance(trials, Trials | str | os.PathLike) else trials)
    found: dict[str, CrossValidation] = {}
    folders = {} if out is None else {name: StudyFolder(Path(out, name)) for name in sources}
    read = [Path(source) for _, source in sources.values() if isinstance(source, str | os.PathLike)]
    read += pretrained.files_of(settings.get("start_from"))
    refuse_overwriting([path for folder in folders.values() for path in folder.written()], read)
    with nullcontext() if out is None else RunFolder(out).locked():
        for name, (file, source) in sources.items():
            try:
                found[name] = _Study(plan, source, file, folders.get(name)).result()
            except (InputError, OSError, DivergedError, MemoryError) as error:
                if is_single:
                    raise
                inform(f"{file} is left out: {error}")
                found[name] = CrossValidation(file, error=str(error))
        scored = {name: result for name, result in found.items() if result.error is None}
        if out is not None and scored:
            results.write_folds(list(scored.values()), Path(out, "folds.csv"))
            results.write_scores(list(scored.values()), Path(out, "scores.csv"))
            figure.draw(list(scored.values()), list(scored), Path(out, "scores"))
    return next(iter(found.values())) if is_single else list(found.values())


def _named(sources: Sequence[Source] | Mapping[str, Source]) -> dict[str, tuple[str, Source]]:
    """Each set's path or name, and the set, by the name of its folder."""
    if isinstance(sources, Mapping):
        listed = [(str(name), source) for name, source in sources.items()]
    else:
        listed = [("trials" if isinstance(source, Trials) else os.fspath(source), source) for source in sources]
    if not listed:
        raise InputError("Give at least one set of trials to cross-validate.")
    named: dict[str, tuple[str, Source]] = {}
    for file, source in listed:
        stem = Path(file).name.removesuffix(".npz").removesuffix(".h5").strip(".") or "trials"
        candidates = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(listed) + 1))
        named[next(name for name in candidates if name not in named)] = (file, source)
    return named


@dataclass(frozen=True)
class _Plan:
    folds: int
    groups: Any
    shuffles: int
    metric: str | None
    seed: int
    trainer: Trainer | None
    settings: dict[str, Any]
    overwrite: bool
    progress: bool


class _Study:
    """The cross-validation of one set of trials. With a ``folder``, each finished fold is kept there."""

    def __init__(self, plan: _Plan, source: Source, file: str, folder: StudyFolder | None) -> None:
        self.plan = plan
        self.file = file
        self.folder = folder
        trials = source if isinstance(source, Trials) else Trials.load(source)
        if trials[0].targets is None:
            raise InputError(f"{file} has no targets, so there is nothing to score.")
        self.groups = _groups(trials, plan.groups)
        stored = None if folder is None or plan.overwrite else folder.stored()
        self.ways = {name: stored is None or bool(stored.get(name)) for name in ("labels_are_names", "suits_data")}
        self.learner = Learner(trials, plan.trainer, plan.seed, plan.settings, metric=plan.metric, **self.ways)
        self.trials = self.learner.trials
        self.folds = self._folds(self.trials)
        self.steps = max(int(fold.test.lengths.max()) for fold in self.folds)

    def result(self) -> CrossValidation:
        folds = self.folds
        if self.folder is not None:
            self._claim(self.folder)
        total = len(folds) * (1 + self.plan.shuffles) * self.learner.recipe.epochs
        with tqdm(total=total, desc=Path(self.file).name, unit="epoch", disable=not self.plan.progress) as self.bar:
            network = [self._trained(f"fold-{n}", partial(self._real, fold, n)) for n, fold in enumerate(folds)]
            self.bar.set_postfix_str("linear decoder")
            name = f"linear-{self.learner.metric}"
            linear = [self._kept(f"{name}-{n}", partial(self._linear, fold)) for n, fold in enumerate(folds)]
            by_chance = [self._shuffled_score(number) for number in range(self.plan.shuffles)]
        answers = report.OutOfFold(self.trials, self.learner.window, self.learner.metric, folds, network, linear)
        if self.folder is not None:
            answers.write(self.folder.path)
        return answers.result(self.file, self.groups, by_chance)

    def _folds(self, trials: Trials) -> list[Fold]:
        return divide(trials, self.plan.folds, self.groups, self.plan.seed)

    def _claim(self, folder: StudyFolder) -> None:
        """Make sure that the folds in the folder, if any, are those of this very study."""
        places = {str(n): np.array([fold.members, fold.firsts], np.int64) for n, fold in enumerate(self.folds)}
        study = {
            "data": fingerprint_of(self.trials),
            **self.ways,
            "folds": self.plan.folds,
            "groups": None if self.groups is None else np.unique(self.groups, return_inverse=True)[1].tolist(),
            "seed": self.plan.seed,
            **self.learner.describe(self.folds, self.steps),
            "division": pretrained.digest(places),
        }
        if self.plan.overwrite:
            folder.clear()
        folder.check(study)
        # Without groups, where the trials lie in their recording also decides which of them a fold may train on.
        for number, fold in enumerate(self.folds if self.groups is None else ()):
            run = RunFolder(folder.run(number))
            if (run.path / "config.json").exists() and not self.learner.trained_on(fold, run):
                folder.refuse("a study with other trials in its folds")
        folder.write(study)

    def _kept(self, name: str, work: Callable[[], Arrays]) -> Arrays:
        """The arrays that an earlier call left under this name, or else those of ``work``."""
        file = None if self.folder is None else self.folder.answers(name)
        if file and file.exists():
            return read_arrays(file)
        arrays = work()
        if file:
            with atomic(file) as scratch:
                np.savez(scratch, allow_pickle=False, **arrays)
        return arrays

    def _trained(self, name: str, work: Callable[[], Arrays]) -> Arrays:
        """The same for a network's training, which moves the bar."""
        finished = self.bar.n + self.learner.recipe.epochs
        self.bar.set_postfix_str(name.replace("-", " "), refresh=False)
        arrays = self._kept(name, work)
        self.bar.update(finished - self.bar.n)
        return arrays

    def _real(self, fold: Fold, number: int) -> Arrays:
        run = None if self.folder is None else self.folder.run(number)
        trainer = self.learner.learn(fold.known, fold.groups, self.steps, run, self.bar.update)
        recording = trainer.record(fold.test, layers=False)
        arrays = {"outputs": recording.outputs, "dt": np.array(recording.dt)}
        if isinstance(trainer, Classifier) and recording.predictions is not None:
            scores = Rows.of(fold.test, self.learner.window).take(trainer.probabilities(fold.test))
            arrays |= {"predictions": recording.predictions, "scores": scores}
        return arrays

    def _linear(self, fold: Fold) -> Arrays:
        balance = self.learner.metric == "balanced_accuracy"
        found = baseline.fitted(fold.known, fold.test, self.learner.window, self.plan.seed, fold.groups, balance)
        return {name: np.asarray(value) for name, value in found._asdict().items() if value is not None}

    def _shuffled_score(self, number: int) -> float:
        rng = np.random.default_rng([self.plan.seed, number])
        folds = self._folds(shuffled(self.trials, self.learner.window, self.groups, rng))

        def work(fold: Fold) -> Arrays:
            with warnings.catch_warnings(action="ignore", category=TrainingWarning):  # There is nothing to learn.
                trainer = self.learner.learn(fold.known, fold.groups, self.steps, None, self.bar.update)
                recording = trainer.record(fold.test, layers=False)
            rows = Rows.of(fold.test, self.learner.window)
            return {
                "true": rows.take(fold.test.targets),
                "network": rows.answers(recording.outputs, recording.predictions),
            } | ({} if rows.mask is None else {"weights": rows.weights})

        done = [self._trained(f"shuffle-{number}-fold-{n}", partial(work, fold)) for n, fold in enumerate(folds)]
        true, answers = (np.concatenate([arrays[name] for arrays in done]) for name in ("true", "network"))
        weights = [arrays.get("weights", np.ones((len(arrays["true"]), 1))) for arrays in done]
        return metrics.statistics(true, answers)[self.learner.metric](np.concatenate(weights))


def _groups(trials: Trials, groups: str | ArrayLike | None) -> np.ndarray | None:
    if not isinstance(groups, str):
        return None if groups is None else np.asarray(groups)
    if not trials.info:
        raise InputError(f"groups names the column {groups!r}, but these trials have no info.")
    one_of("groups", groups, list(trials.info))
    return trials.info[groups]
