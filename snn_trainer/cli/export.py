"""Write a run's best network as a NIR graph, for other simulators and for hardware."""

import argparse
import sys
from pathlib import Path

from ..errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder whose cells are LIF or CubaLIF")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.nir")
    parser.add_argument(
        "--for-euler", action="store_true", help="adjust time constants for tools that take Euler steps of the run's dt"
    )


def run(args: argparse.Namespace) -> None:
    if args.out.is_dir():
        raise InputError(f"--out must name a file, but {args.out} is a folder.")

    from .. import load_network, to_nir

    to_nir(load_network(args.run), args.out, for_euler=args.for_euler)
    print(f"Wrote {args.out}", file=sys.stderr)
