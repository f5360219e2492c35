"""Draw the learning curves of runs, or what a network did in a saved recording."""

import argparse
import sys
from pathlib import Path

from ..errors import InputError
from ..files import refuse_overwriting

# Each kind of plot, and the options that it takes.
_KINDS = {
    "loss": (),
    "outputs": ("align", "trial"),
    "decoded": ("trial",),
    "raster": ("align", "layer", "trial", "neuron", "by"),
    "rates": ("align", "layer", "neuron", "by"),
    "state": ("align", "layer", "trial", "neuron"),
    "accuracy": ("align",),
    "confusion": (),
    "psychometric": ("by", "choice"),
    "trajectories": ("align", "layer", "by"),
}
_OPTIONS = ("align", "layer", "trial", "neuron", "by", "choice")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="RUN", help="run folders, or one .npz from snn-trainer predict")
    add("--out", type=Path, metavar="FILE.png", help="or .pdf or .svg; default: beside a single source, else loss.png")
    add("--kind", choices=_KINDS, help="default: loss for runs, outputs for a recording")
    add("--align", metavar="EVENT", help="the event at time 0")
    add(
        "--layer",
        "--state",
        metavar="NAME",
        help="a spiking layer, or a state's path such as motor.w; default: the last",
    )
    add("--trial", type=int, metavar="I", help="the one trial to show")
    add("--neuron", type=int, metavar="I", help="the one neuron to show")
    add("--by", metavar="COLUMN", help="the column of the trials' info that gives the condition")
    add("--choice", metavar="CLASS", help="the class whose share a psychometric curve shows; default: the last")


def run(args: argparse.Namespace) -> None:
    from .. import plots
    from ..recording import Recording

    first = args.sources[0]
    several = len(args.sources) > 1
    kind = args.kind or ("outputs" if first.suffix == ".npz" and first.name != "history.npz" else "loss")
    options = {name: vars(args)[name] for name in _OPTIONS if vars(args)[name] is not None}
    for name in options:
        if name not in _KINDS[kind]:
            kinds = ", ".join(other for other, names in _KINDS.items() if name in names)
            raise InputError(f"--{name} does not apply to --kind {kind}, only to {kinds}.")
    if kind == "loss":
        folder = first if first.is_dir() else first.parent
        out = args.out or (Path("loss.png") if several else folder / "loss.png")
        refuse_overwriting([out], _pictures(args.sources))
        plots.loss(*args.sources, path=out)
    else:
        if several or first.is_dir():
            raise InputError(
                f"--kind {kind} draws one file, made by: snn-trainer predict RUN TRIALS --record --out FILE.npz"
            )
        recording = Recording.load(first)
        if kind == "outputs" and "trial" in options:
            options["trials"] = [options.pop("trial")]
        if kind == "state" and "neuron" in options:
            options["neurons"] = [options.pop("neuron")]
        if kind == "psychometric" and "by" not in options:
            raise InputError(
                f"--kind psychometric needs --by and a column of the trials' info: {list(recording.info)}."
            )
        out = args.out or first.with_name(f"{first.stem}-{kind}.png")
        getattr(plots, kind)(recording, path=out, **options)
    print(f"Wrote {out}", file=sys.stderr)


def _pictures(sources: list[Path]) -> list[Path]:
    """The runs' own pictures, other than the curves of a single run, which are drawn again as they were."""
    folders = [source if source.is_dir() else source.parent for source in sources]
    seeds = [seed for folder in folders for seed in folder.glob("seed-*")]
    curves = [run / "loss.png" for run in (seeds if len(folders) == 1 else folders + seeds)]
    return curves + [run / "decoded.png" for run in folders + seeds]
