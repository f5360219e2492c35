"""One run of ``snn-trainer train``: choose, check, fit, test."""

import argparse
import json
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import brainpy as bp
import numpy as np

from .. import parallel, tasks, windows
from ..errors import InputError, positive, whole_number
from ..runs import RunFolder, TensorBoard
from ..training import Classifier, Trainer
from ..trials import Trials
from . import recipe
from .cued import BuiltInCuedReport

_HELD_OUT = 0.1


def train(args: argparse.Namespace, out: Path, seed: int, devices: int | None) -> dict[str, Any]:
    whole_number("--seed", seed, least=0)
    trials = Trials.load(args.trials) if args.trials else tasks.cued_report(2048, seed=seed)
    test = Trials.load(args.test) if args.test else None if args.trials else tasks.cued_report(512, seed=seed + 2**31)
    for name, data in ((args.trials, trials), (args.test, test)):
        if data is not None and data[0].targets is None:
            raise InputError(f"{name} has no targets, so it can be used for prediction only.")
    folder = RunFolder(out)
    chosen = recipe.choose(trials) if args.trials else recipe.CUED
    if args.resume and (out / "config.json").exists():
        chosen = replace(chosen, epochs=folder.config()["epochs"])
    given = {field.name: getattr(args, field.name, None) for field in fields(chosen)}
    chosen = replace(chosen, **{name: value for name, value in given.items() if value is not None})

    kind = BuiltInCuedReport if not args.trials else Classifier if recipe.has_classes(trials) else Trainer
    options = {name: getattr(args, name) for name in ("remat", "truncate", "micro_batch")}
    options["window"] = windows.parse("after" if args.window is None else args.window)
    if args.pool is not None:
        if kind is not Classifier:
            raise InputError("--pool is for class labels, but the targets are floats.")
        options["pool"] = None if args.pool == "none" else args.pool
    net = chosen.network(trials, options["window"], seed, args.backend)
    # Checked as whole files, so that a message gives a trial's number in its file.
    checker = kind(net, window=options["window"])
    for name, data in ((args.trials, trials), (args.test, test)):
        try:
            if data is not None:
                checker.check(data)
        except InputError as error:
            raise InputError(f"{name or 'The built-in task'}: {error}") from None

    training, validation = _split(trials, args.validation, seed)
    schedule = bp.optim.CosineAnnealingLR(positive("--lr", chosen.lr), whole_number("--epochs", chosen.epochs))
    trainer = kind(
        net, bp.optim.Adam(lr=schedule), training, batch_size=chosen.batch_size, clip_norm=1.5, augment=chosen.augment,
        seed=seed, devices=devices, **options,
    )  # fmt: skip
    if not args.quiet and parallel.is_first():
        held = len(validation) if validation else 0
        print(f"{training}, and {held} to validate\n{net} on the {net.backend} back end", file=sys.stderr)
    trainer.fit(
        chosen.epochs, validation=validation, run=out, resume=args.resume, overwrite=args.overwrite,
        patience=args.patience, checkpoint_every=args.checkpoint_every, progress=not args.quiet,
        callbacks=[TensorBoard(out / "tensorboard")] if args.tensorboard else [],
    )  # fmt: skip

    metrics = trainer.summary()
    if "best_epoch" in metrics:
        trainer.restore_best()
    if test is not None:
        metrics |= {f"test_{name}": value for name, value in trainer.evaluate(test).items()}
        if kind is BuiltInCuedReport:
            metrics["test_relative_error"] = metrics["test_error"] / float(np.var(test.targets))  # type: ignore[arg-type]
    if parallel.is_first():
        with folder.locked():
            folder.write_json("metrics.json", _earlier_test_scores(out) | metrics if test is None else metrics)
    return metrics


def _earlier_test_scores(out: Path) -> dict[str, Any]:
    """``fit`` leaves these only where it has not changed the weights."""
    file = out / "metrics.json"
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def _split(trials: Trials, validation: str | None, seed: int) -> tuple[Trials, Trials | None]:
    try:
        share = _HELD_OUT if validation is None else float(validation)
    except ValueError:
        return trials, Trials.load(str(validation))
    return (trials, None) if share == 0 else trials.split(share, seed=seed)
