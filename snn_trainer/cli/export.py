"""Write a run's best network as a NIR graph for other simulators and chips, or as one C++ file."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..errors import InputError

_CPP = (".cpp", ".cc", ".cxx")
_OTHER_CODE = (".c", ".h", ".hpp", ".cu", ".ino")
_SOURCES = ("trials", "test", "validation", "start_from")  # The flags of a run that name the files it was made from.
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
    parser.add_argument(
        "--reader-is-told",
        action="store_true",
        help="write NIR that its reader must be told more about, such as a reset by subtraction",
    )
    parser.add_argument("--prefix", metavar="NAME", help="for C++: name the functions NAME_step and so on; default snn")


def run(args: argparse.Namespace) -> None:
    suffix = args.out.suffix.lower()
    if args.out.is_dir():
        raise InputError(f"--out must name a file, but {args.out} is a folder.")
    if suffix in _OTHER_CODE:
        raise InputError(f"The code that export writes is C++, so --out must end in .cpp, not {suffix}.")
    if suffix in _CPP and (args.target or args.for_euler or args.reader_is_told):
        raise InputError(
            f"--target, --for-euler and --reader-is-told are for NIR files, but {args.out} is C++. Leave them out."
        )
    if suffix not in _CPP and args.prefix is not None:
        raise InputError(f"--prefix names C++ functions, but {args.out} is NIR. Leave it out, or write a .cpp file.")
    if args.target and args.for_euler:
        raise InputError("Give --target or --for-euler, not both: --target sets the time constants itself.")

    from ..exports.cpp import to_cpp
    from ..exports.nir.exporting import to_nir
    from ..runs import RunFolder, load_network

    folder = RunFolder(args.run)
    config = folder.config()
    flags = (config.get("notes") or {}).get("flags", {})
    _check_out(args.out, [*folder.files(), *(Path(flags[x]) for x in _SOURCES if isinstance(flags.get(x), str))])
    _check_trainer(config["trainer"], args.run)
    net = load_network(args.run, backend="loop")
    if suffix in _CPP:
        to_cpp(net, args.out, prefix="snn" if args.prefix is None else args.prefix, **_decision(config))
    else:
        to_nir(net, args.out, for_euler=args.for_euler, target=args.target, reader_is_told=args.reader_is_told)
    print(f"Wrote {args.out}", file=sys.stderr)
    if args.target:
        print(f"Read it with nir.read, then {_LOADERS[args.target].format(seconds=net.dt / 1000)}", file=sys.stderr)


def _decision(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which a C++ file decides as the run's classifier did, if that can be told."""
    from ..training.classifier import final_pool

    trainer = config["trainer"]
    if not trainer["classifies"] or "decide" in trainer["hooks"]:
        return {}
    pool = final_pool(trainer.get("pool", "auto"), trainer.get("population"), bool(config.get("labels_by_step")))
    return {} if pool is None else {"pool": pool, "population": trainer.get("population")}


def _check_out(out: Path, kept: list[Path]) -> None:
    """Any run's folder takes only an export's suffixes, which also guards the files that the run has yet to write."""
    from ..runs import RunFolder

    place = out.resolve()
    if place.exists() and any(file.exists() and place.samefile(file) for file in kept):
        raise InputError(f"--out would overwrite {out}, which belongs to the run. Choose another file.")
    for file in (place, out.parent.resolve() / out.name):
        folder = RunFolder(file.parent)
        has_run = any(checkpoint.exists() for checkpoint in (folder.last, folder.previous, folder.best))
        if has_run and file.suffix.lower() not in (".nir", *_CPP):
            raise InputError(f"{out} could take the place of a file of the run {file.parent}. End it in .nir or .cpp.")


def _check_trainer(trainer: dict[str, Any], run: Path) -> None:
    """The network alone must be what answered in the run."""
    alone = f"export st.load_network({str(run)!r}) in Python"
    if "forward" in trainer["hooks"]:
        raise InputError(
            f"{run} was trained by {trainer['class']}, whose own forward() an export would leave out. For the network "
            f"alone, {alone}, and do to its inputs and outputs what forward does."
        )
    if (substeps := trainer["substeps"]) > 1:
        raise InputError(
            f"An export takes one step for each input, and {run} took substeps={substeps}. Instead, {alone}, and hold "
            f"each input for {substeps} steps."
        )
