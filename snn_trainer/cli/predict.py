"""Save a trained run's outputs, and classes, for a trials file."""

import argparse
from pathlib import Path

from ..errors import InputError
from .evaluate import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    parser.add_argument("--record", action="store_true", help="also save each layer's spikes and voltages")


def run(args: argparse.Namespace) -> None:
    from ..trials import Trials

    trials = Trials.load(args.trials)
    from ..runs import RunFolder
    from .trained import rebuild

    if args.out.suffix != ".npz":
        raise InputError(f"--out must end in .npz, not {args.out}.")
    if args.out.resolve() in {file.resolve() for file in (Path(args.trials), *RunFolder(args.run).files())}:
        raise InputError(f"--out would overwrite {args.out}, which this command reads. Choose another file.")
    trainer = rebuild(args.run, last=args.last, backend=args.backend, scoring=False)
    trainer.record(trials, layers=args.record).save(args.out)
    print(args.out)
