"""Describe a trials file, and draw some of its trials."""

from argparse import ArgumentParser, Namespace

from ..errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("trials", metavar="TRIALS", help="a .npz or .h5 trials file")
    parser.add_argument("--plot", metavar="FILE.png", help="draw a raster with each trial's window shaded")
    parser.add_argument("--window", help="the window to shade, such as 'between(onset, go)' (default: after)")
    parser.add_argument("--count", type=int, metavar="N", help="how many trials to draw (default: 8)")


def run(args: Namespace) -> None:
    from ..trials import Trials
    from ..trials.summary import summary

    if args.plot is None and (args.window is not None or args.count is not None):
        raise InputError("--window and --count say what to draw. Add --plot FILE.png.")
    trials = Trials.load(args.trials)
    print(summary(trials))
    if args.plot is not None:
        from ..plots.trials import inputs
        from ..windows import parse

        inputs(trials, args.plot, window=parse(args.window or "after"), count=8 if args.count is None else args.count)
