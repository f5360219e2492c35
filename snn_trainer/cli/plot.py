"""Draw the learning curves of runs, or what a network did in a saved recording."""

import argparse
import sys
from pathlib import Path

from ..errors import InputError

# Each kind of plot, and the options that it takes.
_KINDS = {
    "loss": (),
    "outputs": ("align", "trial"),
    "raster": ("align", "layer", "trial", "neuron"),
    "rates": ("align", "layer", "neuron"),
    "accuracy": ("align",),
    "confusion": (),
    "trajectories": ("align", "layer"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", type=Path, metavar="RUN", help="run folders, or one .npz from snn-trainer predict"
    )
    parser.add_argument("--out", type=Path, metavar="FILE.png", help="default: beside a single source, else loss.png")
    parser.add_argument("--kind", choices=_KINDS, help="default: loss for runs, outputs for a recording")
    parser.add_argument("--align", metavar="EVENT", help="the event at time 0")
    parser.add_argument("--layer", metavar="NAME", help="default: the last spiking layer")
    parser.add_argument("--trial", type=int, metavar="I", help="the one trial to show")
    parser.add_argument("--neuron", type=int, metavar="I", help="the one neuron to show")


def run(args: argparse.Namespace) -> None:
    from .. import plots
    from ..recording import Recording

    first, several = args.sources[0], len(args.sources) > 1
    kind = args.kind or ("outputs" if first.suffix == ".npz" and first.name != "history.npz" else "loss")
    options = {name: vars(args)[name] for name in _KINDS["raster"] if vars(args)[name] is not None}
    for name in options:
        if name not in _KINDS[kind]:
            kinds = ", ".join(other for other, names in _KINDS.items() if name in names)
            raise InputError(f"--{name} does not apply to --kind {kind}, only to {kinds}.")
    if kind == "loss":
        out = args.out or (Path() if several else first if first.is_dir() else first.parent) / "loss.png"
        plots.loss(*args.sources, path=out)
    else:
        if several or first.is_dir():
            raise InputError(
                f"--kind {kind} draws one file, made by: snn-trainer predict RUN TRIALS --record --out FILE.npz"
            )
        if kind == "outputs" and "trial" in options:
            options["trials"] = [options.pop("trial")]
        out = args.out or first.with_name(f"{first.stem}-{kind}.png")
        getattr(plots, kind)(Recording.load(first), path=out, **options)
    print(f"Wrote {out}", file=sys.stderr)
