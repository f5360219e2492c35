"""The flags and the report that the experiments share."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import snn_trainer as st


def flags(name: str, about: str | None, *, epochs: int | None, data: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data is not None:
        parser.add_argument("--data", type=Path, metavar="DIR", help=f"the folder of {data}; default: download them")
    parser.add_argument("--out", type=Path, default=Path("runs", name), metavar="RUN", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    parser.add_argument("--epochs", type=int, default=epochs, metavar="N", help=f"default: {epochs or 'see above'}")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run in RUN")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in RUN")
    return parser


def run(experiment: Callable[[argparse.Namespace], dict[str, Any]], parser: argparse.ArgumentParser) -> None:
    """Run the experiment and write its scores to metrics.json. Bad input ends it with one message."""
    args = parser.parse_args()
    start = time.perf_counter()
    if (args.epochs is not None and args.epochs < 1) or args.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0.")
    try:
        metrics = experiment(args)
    except (st.InputError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        sys.exit(2)
    metrics |= {"seconds": round(time.perf_counter() - start, 1), "cpu_seconds": round(time.process_time(), 1)}
    (args.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    print(json.dumps({name: value for name, value in metrics.items() if not isinstance(value, list)}, indent=2))


def fit_and_test(
    trainer: st.Trainer, validation: st.Trials, test: st.Trials, args: argparse.Namespace, monitor: str = "val_loss"
) -> dict[str, Any]:
    """Train, go back to the best validation epoch, and only then look at the test trials."""
    existing = {"resume": args.resume, "overwrite": args.overwrite}
    trainer.fit(args.epochs, validation=validation, run=args.out, monitor=monitor, **existing)
    trainer.restore_best()
    return {
        **{f"test_{name}": value for name, value in trainer.evaluate(test).items()},
        **{f"val_{name}": value for name, value in trainer.evaluate(validation).items()},
        "parameters": parameters(trainer.net),
    }


def parameters(net: st.Network) -> int:
    """How many numbers are trained."""
    return sum(int(variable.size) for variable in net.train_vars().unique().values())
