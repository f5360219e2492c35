"""Score a trained run on a trials file."""

import argparse
import json


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("trials", metavar="TRIALS")
    parser.add_argument("--last", action="store_true", help="use the last weights, not the best validation epoch's")
    parser.add_argument("--backend", choices=("auto", "native", "loop"), default="auto")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def run(args: argparse.Namespace) -> None:
    from ..trials import Trials

    trials = Trials.load(args.trials)
    from .trained import rebuild

    scores = rebuild(args.run, last=args.last, backend=args.backend, scoring=True).evaluate(trials)
    print(json.dumps(scores) if args.json else "\n".join(f"{name}: {value:.4g}" for name, value in scores.items()))
