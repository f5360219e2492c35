"""The flags that ``train`` and ``crossvalidate`` share, and reading them from a file."""

import argparse
import json
import re
import shlex
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from ..errors import InputError

_FILES = ("trials", "test", "validation", "start_from", "out")  # In a config file, these start from its folder.


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="flags from a .toml or .json file, or those of an earlier run")
    add("--window", help="the scored steps, such as after, 'last(20)' or 'between(onset, go)'; default after")
    add("--latency", type=int, metavar="STEPS", help="open the window so much later; default: measured, for few trials")
    add("--pieces", type=_sizes_from_0, metavar="LENGTH[,STRIDE[,WARMUP]]", help="in steps, for a continuous recording")
    add("--groups", metavar="COLUMN", help="never split trials that share a value in this column of their info")
    add("--epochs", type=int, metavar="N", help="with --resume, the total; default: by the number of trials")
    add("--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group("network and optimiser").add_argument
    add("--hidden", type=sizes, metavar="N[,N...]", help="neurons in each spiking layer, after any convolutions")
    add(
        "--conv",
        type=sizes,
        metavar="N[,N...]",
        help="begin with convolutions of so many channels, over images or rows",
    )
    add("--kernel", type=int, metavar="N", help="the convolutions' width; default 3")
    shrinking = ("max", "mean", "stride", "none")
    add("--downsample", choices=shrinking, type=str.lower, help="how each convolution's result is halved; default max")
    add("--norm", choices=("batch", "none"), type=str.lower, help="of each hidden layer; default: batch with --conv")
    add("--cell", choices=("adlif", "lif", "cubalif", "alif", "sinabs", "if"), type=str.lower)
    add(
        "--tau", type=_times, metavar="MS[,MS]", help="the membranes' first time constant, or a range that they keep to"
    )
    add("--readout-tau", type=_times, metavar="MS[,MS]", help="the same for the outputs")
    add("--recurrent", action=argparse.BooleanOptionalAction)
    add("--connect", type=float, metavar="CHANCE", help="sparse recurrence: join each pair of neurons with this chance")
    add("--dropout", type=float, metavar="RATE", help="after each spiking layer")
    add("--input-dropout", type=float, metavar="RATE")
    add("--scale", action=argparse.BooleanOptionalAction, help="--no-scale: never standardise inputs or targets")
    add("--delays", type=float, metavar="MS", help="learn a delay of up to MS for each source of each spiking layer")
    pools = ("mean", "max", "last", "softmax", "none", "count", "first_spike")
    add("--pool", choices=pools, help="for classes; default mean. With count or first_spike the outputs spike")
    add("--rule", choices=("bptt", "eprop"), type=str.lower, help="default bptt")
    add("--lr", type=float, metavar="RATE", help="Adam's first learning rate, which decays to zero on a cosine")
    add("--weight-decay", type=float, metavar="RATE", help="AdamW's; default: up to 1 for few trials of many channels")
    add("--augment", metavar="OPTION=VALUE,...", help="such as drop=0.3,shift=5,stretch=0.8:1.25 or noise=0.1; or none")
    add("--class-weight", metavar="WEIGHTS", help="balanced, none, 1,3 or left=1,right=3; default: balanced if uneven")
    add("--batch-size", type=int, metavar="N")
    add("--patience", type=int, metavar="N", help="stop after N epochs without a better validation loss")

    add = parser.add_argument_group("fine-tuning, and fitting a chip").add_argument
    add("--start-from", metavar="RUN|FILE.nir", help="go on training this network, in place of a new one")
    add("--reset", choices=("zero", "subtract", "sinabs"), help="how the neurons of FILE.nir reset, if it does not say")
    add(
        "--for-nir", nargs="?", const="any", choices=("any", "snntorch", "sinabs", "norse"), type=str.lower,
        help="choose defaults that NIR, or this tool's importer, can express; and refuse before training if it cannot",
    )  # fmt: skip
    add("--bits", type=int, metavar="N", help="train with weights that are rounded to N bits")
    add("--prune", type=float, metavar="SHARE", help="with --start-from, hold this share of the weights at zero")

    add = parser.add_argument_group("speed and memory").add_argument
    add("--backend", choices=("auto", "native", "loop"), help="default auto")
    add("--remat", type=int, metavar="STEPS", help="recompute chunks in the backward pass: less memory, same gradient")
    add("--truncate", type=int, metavar="STEPS", help="cut the gradient every STEPS steps")
    add("--micro-batch", type=int, metavar="N", help="accumulate the gradient over parts of N trials")
    add("--devices", type=int, metavar="N", help="split each batch over N devices; with several processes, N in each")


def share_or_file(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def recipe_settings(args: argparse.Namespace) -> dict[str, Any]:
    from ..study.recipe import SETTINGS

    return {name: vars(args).get(name) for name in SETTINGS}


@contextmanager
def saying_how_to_continue(words: list[str]) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        kept = [word for word in words if word not in ("--resume", "--overwrite")]
        print(f"To continue: snn-trainer {shlex.join(kept)} --resume", file=sys.stderr)
        raise


def apply_config(args: argparse.Namespace, add_arguments: Callable[[argparse.ArgumentParser], None]) -> None:
    """Give each flag that is not on the command line its value from ``--config``."""
    if args.config is None:
        return
    file = args.config / "config.json" if args.config.is_dir() else args.config

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(f"{file}: {message}")

    parser = Parser(allow_abbrev=False, add_help=False)
    add_arguments(parser)
    defaults = vars(parser.parse_args([]))
    given = {name for name, default in defaults.items() if vars(args)[name] != default}
    if given & {"seed", "seeds"}:
        given |= {"seed", "seeds"}
    if given & {"resume", "overwrite"}:
        given |= {"resume", "overwrite"}
    flags, of_run = _read(file)
    words = []
    for name, value in flags.items():
        if name not in defaults or name == "config":
            if of_run:  # Such as --test, which crossvalidate lacks.
                continue
            raise InputError(f"{file}: {args.command} has no flag --{name.replace('_', '-')}.")
        if name not in given and value is not None and value is not defaults[name]:
            words += _words(name, value, file.parent)
    for name, value in vars(parser.parse_args(words)).items():
        if name not in given:
            setattr(args, name, value)


def _read(file: Path) -> tuple[dict[str, Any], bool]:
    """The flags in a file, by their names in Python, and whether it is a run's own configuration."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        flags = json.loads(text) if file.suffix.lower() == ".json" else tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{file} cannot be read: {error}. Write TOML such as: epochs = 20") from None
    if not isinstance(flags, dict):
        raise InputError(f'{file} must hold flags by name, such as {{"epochs": 20}}.')
    if not {"format", "trainer", "network"} <= flags.keys():
        return {name.lstrip("-").replace("-", "_"): value for name, value in flags.items()}, False
    if "flags" not in (flags.get("notes") or {}):
        raise InputError(f"{file} holds no flags: that run was made in Python, or by version 0.1. Type them instead.")
    from ..study.recipe import Recipe

    # The recipe also has those settings that were no flags yet when the run was made.
    notes = flags["notes"]
    shaping = Recipe.from_json(notes["recipe"]).settings() if "recipe" in notes else {}
    return {name: list(x) if isinstance(x, tuple) else x for name, x in shaping.items()} | notes["flags"], True


def _words(name: str, value: object, folder: Path) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, dict):
        value = [f"{key}={':'.join(map(str, x)) if isinstance(x, list) else x}" for key, x in value.items()]
    values = value if isinstance(value, list) else [value]
    texts = [str(folder / Path(x).expanduser() if name in _FILES and isinstance(x, str) else x) for x in values]
    return texts if name == "trials" else [f"--{flag}={','.join(texts)}"]


def sizes(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", text):
        raise argparse.ArgumentTypeError(f"give sizes such as 128 or 128,64, not {text!r}")
    return [int(size) for size in text.split(",")]


def _sizes_from_0(text: str) -> list[int]:
    if not re.fullmatch(r"\d+(,\d+)*", text):
        raise argparse.ArgumentTypeError(f"give whole numbers of steps such as 200 or 200,50,30, not {text!r}")
    return [int(size) for size in text.split(",")]


def _times(text: str) -> list[float]:
    try:
        return [float(time.strip().removesuffix("ms")) for time in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give milliseconds such as 20 or 10,100, not {text!r}") from None
