"""Score a network on held-out folds of each file, beside a linear decoder and chance."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import flags, scores
from .cache import compilation_cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trials", nargs="*", default=[], metavar="TRIALS", help=".npz or .h5 files, each scored on its own")
    add("--out", type=Path, metavar="FOLDER", help="for the tables, predictions, figure and runs; required")
    add("--folds", type=int, metavar="K", help="default 5")
    add("--shuffles", type=int, metavar="N", help="train N more times on shuffled targets, for a p-value")
    add("--metric", choices=("accuracy", "balanced_accuracy"), help="default: balanced where classes are uneven")
    add("--validation", type=flags.share_or_file, metavar="SHARE", help="of a fold's training part, to pick the epoch")
    add("--seed", type=int, metavar="S", help="of the folds, the shuffles and the networks; default 0")
    add("--json", action="store_true", help="print a JSON list with one object a file, and nothing else")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="continue the work in FOLDER, which is the default")
    existing("--overwrite", action="store_true", help="replace the work in FOLDER")
    flags.add_recipe_arguments(parser)


def run(args: argparse.Namespace) -> None:
    flags.apply_config(args, add_arguments)
    if not args.trials or args.out is None:
        raise InputError("Give trials files and a folder: snn-trainer crossvalidate TRIALS... --out FOLDER")
    if args.devices is not None:
        from .. import parallel

        parallel.use_devices(args.devices)
    from ..study import crossvalidate

    names: tuple[str, ...] = ("out", "folds", "groups", "shuffles", "metric", "seed", "overwrite")
    names += ("backend", "remat", "micro_batch", "devices")
    options = {name: vars(args)[name] for name in names if vars(args)[name] is not None}
    options |= flags.recipe_settings(args) | {"progress": not args.quiet}
    with compilation_cache(), flags.saying_how_to_continue(args.words):
        if len(args.trials) == 1:
            results = [crossvalidate(args.trials[0], **options)]
        else:
            results = crossvalidate(args.trials, **options)
    summaries = [result.summary() for result in results]
    if args.json:
        print(scores.as_json(summaries))
    else:
        by_file = ({summary.pop("file"): _for_reading(summary)} for summary in summaries if "error" not in summary)
        print(*(line for found in by_file for line in scores.lines(found)), f"results: {args.out}", sep="\n")
    if failed := [result.file for result in results if result.error is not None]:
        raise InputError(f"{len(failed)} of {len(results)} files could not be scored: {', '.join(failed)}")


def _for_reading(summary: dict[str, Any]) -> dict[str, Any]:
    """With each of the other scores on one line."""

    def shown(value: float | None) -> str:
        return "undefined" if value is None else f"{value:.4g}"

    others = {name: each for name, each in summary.pop("scores").items() if name != summary["metric"]}
    return summary | {
        name: f"network {shown(each['network'])}, linear {shown(each['linear'])}, paired p {shown(each['paired_p'])}"
        for name, each in others.items()
    }
