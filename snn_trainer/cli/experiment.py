"""One run of ``snn-trainer train``: choose, check, fit, test."""

import argparse
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import parallel, tasks
from ..errors import InputError, whole_number
from ..runs import RunFolder, TensorBoard
from ..study import labels, metrics, pretrained, suiting, tables, trainers
from ..study import recipe as recipes
from ..study.recipe import Recipe
from ..training import Trainer
from ..trials import Trials
from ..trials.access import fingerprint_of, split_by_size
from . import cued, flags
from .trained import check_one_experiment, scores_of, seed_folders

_SHAPE_THE_START = (
    "prune",
    "reset",
    "delays",
    "tau",
    "readout_tau",
)  # Flags whose effect only a run's first weights show.


def train(args: argparse.Namespace, out: Path, seed: int, devices: int | None) -> dict[str, Any]:
    whole_number("--seed", seed, least=0)
    folder = RunFolder(out)
    trials, test = _load(args, seed)
    given = {name: value for name, value in flags.recipe_settings(args).items() if value is not None}
    recipe = _defaults(args, trials, folder).with_settings(given)
    others = [test, Trials.load(recipe.validation) if isinstance(recipe.validation, str) else None]
    classes = labels.output_names([trials, *filter(None, others)], recipe, out if args.resume else None)
    trials = labels.with_classes(trials, classes, recipe.window)
    test = test and labels.with_classes(test, classes, recipe.window)
    by_class = _holds_out_groups_by_class(args, folder)
    split = partial(Trials.split if by_class else split_by_size, seed=seed, groups=args.groups)
    known, held_out = split(trials, args.test) if isinstance(args.test, float) else (trials, test)
    if args.trials and not _resumes(args, folder):
        is_uneven = recipes.has_classes(known) and not known.per_step and metrics.are_uneven(np.asarray(known.targets))
        recipe = suiting.suited(recipe, known, given, balance=is_uneven)
    net = trainers.network(recipe, trials, seed, args.backend or "auto")
    kind = trainers.trainer_kind(net, recipe, trials) if args.trials else cued.BuiltInCuedReport
    notes = {
        "flags": _flags_to_repeat(args, recipe, seed),
        "recipe": asdict(recipe),
        "measured": [name for name in suiting.MEASURED if name not in given],
        "groups_by_class": by_class,
        "start": pretrained.contents(recipe.start_from),
        "inputs": fingerprint_of(trials)["inputs"] if args.trials else None,
    }
    if _resumes(args, folder):
        _check_same_start(folder, notes)
    if args.seeds is not None:
        kept = [run for number, run in seed_folders(out.parent).items() if number not in args.seeds]
        check_one_experiment({run: RunFolder(run).config().get("notes") for run in kept} | {out: notes})
    if not args.trials and recipe.start_from is None:
        cued.start_readout(net, trials)

    # Checked as whole files, so that a message gives a trial's number in its file.
    checker = kind(net, **trainers.scoring_options(net, recipe, trials))
    for name, data in ((args.trials, trials), (args.test, test)):
        try:
            if data is not None:
                checker.check(data)
        except InputError as error:
            raise InputError(f"{name or 'The built-in task'}: {error}") from None

    whole = test or trials
    trials, test = known, held_out
    if test is not None:
        pretrained.refuse_if_seen(recipe.start_from, test, whole)
    if by_class or isinstance(recipe.validation, str) or not recipe.validation or trials.per_step:
        training, validation = trainers.training_and_validation(trials, recipe, seed, args.groups)
    else:
        training, validation = split(trials, recipe.validation)
    validation = validation and labels.with_classes(validation, classes, recipe.window)
    speed = {"remat": args.remat, "micro_batch": args.micro_batch, "devices": devices}
    trainer = trainers.trainer(kind, net, recipe, training, seed=seed, **speed)
    if not args.quiet and parallel.is_first():
        print(f"{training}, and {_amount(validation, recipe)} to validate", file=sys.stderr)
        print(f"{net} on the {net.backend} back end", file=sys.stderr)
    trainer.fit(
        recipe.epochs,
        validation=validation,
        run=out,
        resume=args.resume,
        overwrite=args.overwrite,
        patience=recipe.patience,
        checkpoint_every=args.checkpoint_every,
        progress=not args.quiet,
        callbacks=[TensorBoard(out / "tensorboard")] if args.tensorboard else [],
        notes=notes,
    )
    return _conclude(trainer, folder, test, shown=validation if test is None else test)


def _load(args: argparse.Namespace, seed: int) -> tuple[Trials, Trials | None]:
    """The trials to learn from, and the test trials if they are apart from those."""
    if isinstance(args.test, float) and not 0 < args.test < 1:
        raise InputError(f"--test is a share of the trials, between 0 and 1, or a file, not {args.test:g}.")
    if args.groups is not None and args.validation == 0 and not isinstance(args.test, float):
        raise InputError("--groups says how to hold trials out, but with --validation 0 none are.")
    trials = _labelled(args.trials) if args.trials else tasks.cued_report(2048, seed=seed)
    if isinstance(args.test, str):
        return trials, _labelled(args.test)
    return trials, None if args.trials or args.test else tasks.cued_report(512, seed=seed + 2**31)


def _labelled(file: str) -> Trials:
    trials = Trials.load(file)
    if trials[0].targets is None:
        raise InputError(f"{file} has no targets, so it can be used for prediction only.")
    return trials


def _resumes(args: argparse.Namespace, folder: RunFolder) -> bool:
    return bool(args.resume) and (folder.path / "config.json").exists()


def _check_same_start(folder: RunFolder, notes: dict[str, Any]) -> None:
    """``fit`` compares the settings, but the checkpoint would silently replace other first weights."""
    stored = folder.config().get("notes") or {}
    was, now = stored.get("recipe", {}), notes["recipe"]
    differing = [name for name in _SHAPE_THE_START if not np.array_equal(was.get(name), now[name])]
    changed = [f"--{name.replace('_', '-')}" for name in differing]
    if stored["start"] != notes["start"] if "start" in stored else was.get("start_from") != now["start_from"]:
        changed.append("network in --start-from")
    if changed:
        raise InputError(
            f"{folder.path} cannot be resumed: it began with another {changed[0]}. Replace it with --overwrite, or "
            "choose another folder."
        )


def _defaults(args: argparse.Namespace, trials: Trials, folder: RunFolder) -> Recipe:
    """A run that is resumed keeps the recipe that it began with, whatever the defaults have become."""
    if not _resumes(args, folder):
        recipe = recipes.choose(trials) if args.trials else recipes.CUED
        return recipe if args.start_from is None else recipes.for_fine_tuning(recipe, args.start_from)
    config = folder.config()
    if stored := (config.get("notes") or {}).get("recipe"):
        return Recipe.from_json(stored)
    return replace(recipes.unrecorded(trials, config) if args.trials else recipes.CUED, epochs=config["epochs"])


def _holds_out_groups_by_class(args: argparse.Namespace, folder: RunFolder) -> bool:
    """False for a run that began when held-out groups were chosen by their size alone, which keeps those groups."""
    if args.groups is None or not _resumes(args, folder):
        return True
    return bool((folder.config().get("notes") or {}).get("groups_by_class"))


def _flags_to_repeat(args: argparse.Namespace, recipe: Recipe, seed: int) -> dict[str, Any]:
    """All that decides the result, for ``--config``."""
    repeated = {name: vars(args)[name] for name in ("trials", "test", "groups", "backend", "remat", "micro_batch")}
    repeated |= {"seed": seed, **recipe.settings()}
    for name in ("trials", "test", "validation", "start_from"):
        if isinstance(repeated[name], str):
            repeated[name] = str(Path(repeated[name]).resolve())
    return {name: value for name, value in repeated.items() if value is not None}


def _amount(validation: Trials | None, recipe: Recipe) -> str:
    if validation is None:
        return "0"
    return f"{validation.lengths.sum()} steps" if recipe.pieces else str(len(validation))


def _conclude(trainer: Trainer, folder: RunFolder, test: Trials | None, shown: Trials | None) -> dict[str, Any]:
    """Go back to the best epoch, and only then look at the test trials."""
    found = trainer.summary()
    if "best_epoch" in found:
        trainer.restore_best()
    if test is not None:
        found |= {f"test_{name}": value for name, value in scores_of(trainer, test).items()}
        if isinstance(trainer, cued.BuiltInCuedReport):
            found["test_relative_error"] = found["test_error"] / float(np.var(np.asarray(test.targets)))
    is_decoder = shown is not None and shown.per_step and not recipes.has_classes(shown)
    recording = trainer.record(shown[:500], layers=False) if shown is not None and is_decoder else None
    if parallel.is_first():
        with folder.locked():
            # fit leaves earlier test scores only where it has not changed the weights.
            folder.write_json("metrics.json", folder.metrics() | found if test is None else found)
        if recording is not None and shown is not None:
            from .. import plots

            plots.decoded(recording, names=tables.target_names(shown), path=folder.path / "decoded.png")
        else:
            (folder.path / "decoded.png").unlink(missing_ok=True)  # It would pass for this run's.
    return found
