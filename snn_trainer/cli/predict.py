"""Save a trained run's outputs, and classes, for a trials file."""

import argparse
from pathlib import Path

from ..errors import InputError
from ..files import refuse_overwriting
from .cache import compilation_cache
from .evaluate import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=".npz for arrays, .csv for a table")
    parser.add_argument("--record", action="store_true", help="also save each layer's spikes and voltages")


def run(args: argparse.Namespace) -> None:
    if args.out.suffix not in (".npz", ".csv"):
        raise InputError(f"--out must end in .npz or .csv, not {args.out}.")
    if args.record and args.out.suffix == ".csv":
        raise InputError(f"A table cannot hold the spikes of --record. Use --out {args.out.with_suffix('.npz')}")
    from ..trials import Trials

    trials = Trials.load(args.trials)
    from ..runs import RunFolder
    from ..study import labels, pretrained, tables
    from ..study.rows import Rows
    from .trained import rebuild

    refuse_overwriting([args.out], [args.trials, *pretrained.files_of(args.run)])
    with compilation_cache():
        trainer = rebuild(args.run, last=args.last, backend=args.backend, scoring=False)
        recording = trainer.record(labels.for_run(trials, args.run), layers=args.record)
    if args.out.suffix == ".npz":
        recording.save(args.out)
    else:
        learned_by_step = bool(RunFolder(args.run).config()["labels_by_step"])
        per_step = learned_by_step if recording.targets is None else trials.per_step
        rows = Rows(recording.window, per_step, None if recording.mask is None else recording.weights)
        tables.write_table(args.out, tables.answer_columns(recording, rows))
    print(args.out)
