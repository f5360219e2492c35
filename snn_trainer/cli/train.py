"""Train a network on a trials file, or on the built-in cued task."""

import argparse
import re
from pathlib import Path

from ..errors import InputError
from . import flags, scores
from .cache import compilation_cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trials", nargs="?", metavar="TRIALS", help=".npz or .h5; integer targets are classes, floats are regressed")
    held_out: dict = {"type": flags.share_or_file, "metavar": "SHARE|TRIALS"}
    add("--test", help="scored once at the end, with the best validation epoch's weights", **held_out)
    add("--validation", help="share of trials to hold out (0 for none), or a file; default 0.1", **held_out)
    seeds = parser.add_mutually_exclusive_group().add_argument
    seeds("--seed", type=int, metavar="S", help="default 0")
    seeds("--seeds", type=_seeds, metavar="0-4", help="one run a seed, in RUN/seed-S; reports mean and spread")

    add = parser.add_argument_group("run folder").add_argument
    add("--out", type=Path, metavar="RUN", help="default: a new folder under runs/")
    add("--resume", action="store_true", help="continue the run in RUN, or start it")
    add("--overwrite", action="store_true", help="replace the run in RUN")
    add("--checkpoint-every", type=int, metavar="N", help="updates between checkpoints within an epoch; default 1000")
    add("--tensorboard", action="store_true", help="also log to RUN/tensorboard")

    flags.add_recipe_arguments(parser)

    add = parser.add_argument_group("several processes").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where the process of rank 0 listens")
    add("--processes", type=int, metavar="N")
    add("--rank", type=int, metavar="R")
    add("--slurm", action="store_true", help="join the other tasks of this SLURM job step")


def run(args: argparse.Namespace) -> None:
    flags.apply_config(args, add_arguments)
    for file in (args.trials, args.test):
        if isinstance(file, str) and not Path(file).is_file():
            raise InputError(f"{file}: no such file.")
    joins = args.slurm or any(value is not None for value in (args.coordinator, args.processes, args.rank))
    from .. import parallel

    if args.devices is not None:
        parallel.use_devices(args.devices)
    if joins:
        parallel.join(args.coordinator, args.processes, args.rank)
    from ..runs import RunFolder
    from . import experiment

    out = args.out or _default_folder(args)
    _check_out(args, out)
    devices = None if joins else args.devices
    words = args.words if args.out else [*args.words, "--out", str(out)]
    with compilation_cache(), flags.saying_how_to_continue(words):
        if args.seeds is None:
            metrics = experiment.train(args, out, args.seed or 0, devices)
        else:
            runs = [experiment.train(args, out / f"seed-{seed}", seed, devices) for seed in args.seeds]
            metrics = scores.over_seeds(runs) | {"seeds": args.seeds}
            if parallel.is_first():
                from .. import plots

                RunFolder(out).write_json("metrics.json", metrics)
                plots.loss(out, path=out / "loss.png")
    if parallel.is_first():
        print(*scores.lines(metrics), f"run: {out}", sep="\n")


def _check_out(args: argparse.Namespace, out: Path) -> None:
    from ..files import refuse_overwriting
    from ..study.pretrained import files_of

    read = [Path(file) for file in (args.trials, args.test, args.validation) if isinstance(file, str)]
    if args.config is not None and not args.resume:
        read += files_of(args.config) if args.config.is_dir() else [args.config]
    runs = [out, *(out / f"seed-{seed}" for seed in args.seeds or ())]
    refuse_overwriting([file for run in runs for file in files_of(run)], read + files_of(args.start_from))
    if args.seeds is not None and (out / "config.json").exists():
        raise InputError(f"{out} holds a single run, which would answer for the seeds. Choose another folder.")


def _default_folder(args: argparse.Namespace) -> Path:
    stem = Path(args.trials).stem if args.trials else "cued_report"
    folder = Path("runs", stem)
    number = 1
    while folder.exists() and not (args.resume or args.overwrite):
        number += 1
        folder = Path("runs", f"{stem}-{number}")
    return folder


def _seeds(text: str) -> list[int]:
    spans = [re.fullmatch(r"(\d+)(?:-(\d+))?", part) for part in text.split(",")]
    seeds = [list(range(int(span[1]), int(span[2] or span[1]) + 1)) if span else [] for span in spans]
    if not all(seeds):
        raise argparse.ArgumentTypeError(f"give seeds such as 0-4 or 1,3,7, not {text!r}")
    return sorted({seed for span in seeds for seed in span})
