"""Train a network on a trials file, or on the built-in cued task."""

import argparse
import json
import math
import re
import shlex
import statistics
import sys
from pathlib import Path

from ..errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trials", nargs="?", metavar="TRIALS", help=".npz or .h5; integer targets are classes, floats are regressed")
    add("--test", metavar="TRIALS", help="scored once at the end, with the best validation epoch's weights")
    add("--validation", metavar="SHARE|TRIALS", help="share of trials to hold out (0 for none), or a file; default 0.1")
    add("--window", help="the scored steps, such as after, 'last(20)' or 'between(onset, go)'; default after")
    add("--epochs", type=int, metavar="N", help="with --resume, the total; default: by the number of trials")
    seeds = parser.add_mutually_exclusive_group().add_argument
    seeds("--seed", type=int, default=0, metavar="S")
    seeds("--seeds", type=_seeds, metavar="0-4", help="one run a seed, in RUN/seed-S; reports mean and spread")

    add = parser.add_argument_group("run folder").add_argument
    add("--out", type=Path, metavar="RUN", help="default: a new folder under runs/")
    add("--resume", action="store_true", help="continue the run in RUN, or start it")
    add("--overwrite", action="store_true", help="replace the run in RUN")
    add("--checkpoint-every", type=int, metavar="N", help="updates between checkpoints within an epoch; default 1000")
    add("--tensorboard", action="store_true", help="also log to RUN/tensorboard")
    add("--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group("network and optimiser").add_argument
    add("--hidden", type=_sizes, metavar="N[,N...]", help="neurons in each spiking layer")
    add("--cell", choices=("adlif", "lif", "cubalif", "alif"), type=str.lower)
    add("--recurrent", action=argparse.BooleanOptionalAction)
    add("--dropout", type=float, metavar="RATE")
    add("--pool", choices=("mean", "max", "last", "softmax", "none"), help="for classes; default mean")
    add("--lr", type=float, metavar="RATE", help="Adam's first learning rate, which decays to zero on a cosine")
    add("--batch-size", type=int, metavar="N")
    add("--patience", type=int, metavar="N", help="stop after N epochs without a better validation loss")

    add = parser.add_argument_group("speed and memory").add_argument
    add("--backend", choices=("auto", "native", "loop"), default="auto")
    add("--remat", type=int, metavar="STEPS", help="recompute chunks in the backward pass: less memory, same gradient")
    add("--truncate", type=int, metavar="STEPS", help="cut the gradient every STEPS steps")
    add("--micro-batch", type=int, metavar="N", help="accumulate the gradient over parts of N trials")

    add = parser.add_argument_group("devices and processes").add_argument
    add("--devices", type=int, metavar="N", help="split each batch over N devices; with several processes, N in each")
    add("--coordinator", metavar="HOST:PORT", help="where the process of rank 0 listens")
    add("--processes", type=int, metavar="N")
    add("--rank", type=int, metavar="R")
    add("--slurm", action="store_true", help="join the other tasks of this SLURM job step")


def run(args: argparse.Namespace) -> None:
    for file in (args.trials, args.test):
        if file is not None and not Path(file).is_file():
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
    devices = None if joins else args.devices
    try:
        if args.seeds is None:
            metrics = experiment.train(args, out, args.seed, devices)
        else:
            runs = [experiment.train(args, out / f"seed-{seed}", seed, devices) for seed in args.seeds]
            metrics = _summary(runs) | {"seeds": args.seeds}
            if parallel.is_first():
                from .. import plots

                RunFolder(out).write_json("metrics.json", metrics)
                plots.loss(out, path=out / "loss.png")
    except (KeyboardInterrupt, SystemExit):
        words = [word for word in args.words if word not in ("--resume", "--overwrite")]
        words += [] if args.out else ["--out", str(out)]
        print(f"To continue: snn-trainer {shlex.join(words)} --resume", file=sys.stderr)
        raise
    if parallel.is_first():
        for name, value in metrics.items():
            if not name.endswith("_std"):
                spread = f" ± {metrics[f'{name}_std']:.2g}" if f"{name}_std" in metrics else ""
                print(f"{name}: {f'{value:.4g}' if isinstance(value, float) else json.dumps(value)}{spread}")
        print(f"run: {out}")


def _default_folder(args: argparse.Namespace) -> Path:
    stem = Path(args.trials).stem if args.trials else "cued_report"
    folder, number = Path("runs", stem), 1
    while folder.exists() and not (args.resume or args.overwrite):
        number += 1
        folder = Path("runs", f"{stem}-{number}")
    return folder


def _summary(runs: list[dict]) -> dict:
    """Each score's mean over the seeds, and as ``<score>_std`` its sample standard deviation."""
    summary = {}
    for name in runs[0]:
        values = [run[name] for run in runs if isinstance(run.get(name), float) and math.isfinite(run[name])]
        if len(values) == len(runs):
            summary[name] = statistics.fmean(values)
            if len(runs) > 1:
                summary[f"{name}_std"] = statistics.stdev(values)
    return summary


def _sizes(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", text):
        raise argparse.ArgumentTypeError(f"give sizes such as 128 or 128,64, not {text!r}")
    return [int(size) for size in text.split(",")]


def _seeds(text: str) -> list[int]:
    spans = [re.fullmatch(r"(\d+)(?:-(\d+))?", part) for part in text.split(",")]
    seeds = [list(range(int(span[1]), int(span[2] or span[1]) + 1)) if span else [] for span in spans]
    if not all(seeds):
        raise argparse.ArgumentTypeError(f"give seeds such as 0-4 or 1,3,7, not {text!r}")
    return sorted({seed for span in seeds for seed in span})
