"""Score a trained run, or a folder of seeds, on a trials file."""

import argparse
from pathlib import Path
from typing import Any

from . import scores
from .cache import compilation_cache

_TOTALS = ("synaptic_operations", "activation_sparsity", "connection_sparsity", "footprint_bytes")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("trials", metavar="TRIALS")
    parser.add_argument("--last", action="store_true", help="use the last weights, not the best validation epoch's")
    parser.add_argument("--backend", choices=("auto", "native", "loop"), default="auto")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--by", metavar="COLUMN", help="also score each value in this column of the trials' info")
    parser.add_argument("--cost", action="store_true", help="give operations, sparsity and footprint for each layer")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def run(args: argparse.Namespace) -> None:
    from ..trials import Trials

    loaded = Trials.load(args.trials)
    from ..runs import RunFolder
    from ..study.labels import for_run
    from .trained import check_one_experiment, rebuild, scores_of, seed_folders

    def score(folder: str | Path) -> dict[str, Any]:
        trainer = rebuild(folder, last=args.last, backend=args.backend, scoring=True)
        trials = for_run(loaded, folder)
        found = scores_of(trainer, trials)
        if args.by is not None:
            found["by"] = {str(value): each for value, each in trainer.evaluate(trials, by=args.by).items()}
        if args.cost:
            found["cost"] = trainer.cost(trials)
        elif not args.json:
            found |= {name: total for name, total in trainer.cost(trials).items() if name in _TOTALS}
        return found

    with compilation_cache():
        if seeds := seed_folders(args.run):
            check_one_experiment({folder: RunFolder(folder).config().get("notes") for folder in seeds.values()})
            found = scores.over_seeds([score(folder) for folder in seeds.values()]) | {"seeds": list(seeds)}
        else:
            found = score(args.run)
    if args.json:
        print(scores.as_json(found))
    else:
        groups = found.pop("by", {}).items()  # type: ignore[union-attr]
        by_value = {f"{args.by} = {value}": each for value, each in groups}
        print(*scores.lines(found | by_value), sep="\n")
