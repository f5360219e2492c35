"""Write a run's best network as a NIR graph for other simulators and chips, or as one C++ file."""

import argparse
import sys
from pathlib import Path

from ..errors import InputError, warn

_CPP = (".cpp", ".cc", ".cxx")
_OTHER_CODE = (".c", ".h", ".hpp", ".cu", ".ino")
_LOADERS = {
    "snntorch": "snntorch.import_nir.import_from_nir(graph)",
    "sinabs": "sinabs.from_nir(graph, batch_size=...)",
    "norse": "norse.torch.from_nir(graph, dt={seconds:g})",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder; for NIR, of LIF or CubaLIF cells")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="FILE.nir, or FILE.cpp")
    parser.add_argument(
        "--target", type=str.lower, choices=_LOADERS, help="write NIR that this tool runs as we do, or say why not"
    )
    parser.add_argument(
        "--for-euler", action="store_true", help="adjust time constants for tools that take Euler steps of the run's dt"
    )


def run(args: argparse.Namespace) -> None:
    suffix = args.out.suffix.lower()
    if args.out.is_dir():
        raise InputError(f"--out must name a file, but {args.out} is a folder.")
    if suffix in _OTHER_CODE:
        raise InputError(f"The code that export writes is C++, so --out must end in .cpp, not {suffix}.")
    if suffix in _CPP and (args.target or args.for_euler):
        raise InputError(f"--target and --for-euler are for NIR files, but {args.out} is C++. Leave them out.")
    if args.target and args.for_euler:
        raise InputError("Give --target or --for-euler, not both: --target sets the time constants itself.")

    from ..hardware import to_cpp
    from ..nir import to_nir
    from ..runs import RunFolder, load_network

    net = load_network(args.run, backend="loop")
    trainer = RunFolder(args.run).config()["trainer"]
    if "forward" in trainer["hooks"]:
        warn(f"{trainer['class']} had its own forward(), which is not exported: this is the network alone.")
    if suffix in _CPP:
        to_cpp(net, args.out)
    else:
        to_nir(net, args.out, for_euler=args.for_euler, target=args.target)
    print(f"Wrote {args.out}", file=sys.stderr)
    if args.target:
        print(f"Read it with nir.read, then {_LOADERS[args.target].format(seconds=net.dt / 1000)}", file=sys.stderr)
