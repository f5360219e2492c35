"""Save a trained run's outputs, and classes, for a trials file."""

import argparse
from pathlib import Path

from ..errors import InputError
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
    from ..study import tables
    from ..study.rows import Rows
    from .trained import rebuild

    if args.out.resolve() in {file.resolve() for file in (Path(args.trials), *RunFolder(args.run).files())}:
        raise InputError(f"--out would overwrite {args.out}, which this command reads. Choose another file.")
    with compilation_cache():
        trainer = rebuild(args.run, last=args.last, backend=args.backend, scoring=False)
        recording = trainer.record(trials, layers=args.record)
    if args.out.suffix == ".npz":
        recording.save(args.out)
    else:
        learned_by_step = bool(RunFolder(args.run).config()["labels_by_step"])
        per_step = learned_by_step if recording.targets is None else trials.per_step
        tables.write_table(args.out, tables.answer_columns(recording, Rows(recording.window, per_step)))
    print(args.out)
