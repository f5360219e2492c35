"""Describe a trials file and draw some of its trials, or list what a recording's file or folder holds."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "trials",
        metavar="TRIALS",
        help="a .npz or .h5 trials file, a .nwb or .mat file, or a Kilosort/Phy or ALF folder",
    )
    parser.add_argument("--plot", metavar="FILE.png", help="draw a raster with each trial's window shaded")
    parser.add_argument("--window", help="the window to shade, such as 'between(onset, go)' (default: after)")
    parser.add_argument("--count", type=int, metavar="N", help="how many trials to draw (default: 8)")


def run(args: Namespace) -> None:
    from ..readers.listing import is_session, listing
    from ..trials import Trials
    from ..trials.summary import summary

    if args.plot is None and (args.window is not None or args.count is not None):
        raise InputError("--window and --count say what to draw. Add --plot FILE.png.")
    if is_session(Path(args.trials)):
        if args.plot is not None:
            raise InputError(f"--plot draws trials. Make them from {args.trials} with snn-trainer convert.")
        print(*listing(Path(args.trials)), sep="\n")
        return
    trials = Trials.load(args.trials)
    print(summary(trials))
    if args.plot is not None:
        from ..plots.trials import inputs
        from ..windows import parse

        inputs(trials, args.plot, window=parse(args.window or "after"), count=8 if args.count is None else args.count)
