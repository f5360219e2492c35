"""The ``snn-trainer`` command.

Each command is a module with ``add_arguments(parser)`` and ``run(args)``. They import NumPy, JAX and the rest
of the package inside ``run``, which keeps ``--help`` instant.
"""

import argparse
import atexit
import gc
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from .. import __version__
from ..errors import DivergedError, InputError

COMMANDS = ("train", "crossvalidate", "evaluate", "predict", "plot", "inspect", "convert", "export", "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="snn-trainer", description="Train spiking networks on windowed trials.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f".{name}", __name__)
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    args = parser.parse_args(argv)
    args.words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        _collect_less()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Class names need not fit the locale.
    with warnings.catch_warnings(), _showing_notes():
        warnings.showwarning = _show_warning
        try:
            import_module(f".{args.command}", __name__).run(args)
        except (InputError, OSError, DivergedError) as error:
            print(f"snn-trainer {args.command}: {error}", file=sys.stderr)
            return 1 if isinstance(error, DivergedError) else 2
        except KeyboardInterrupt:
            return 130
    return 0


def _collect_less() -> None:
    """For a process of our own. Imports make a million lasting objects, which the collector would search in vain."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextmanager
def _showing_notes() -> Iterator[None]:
    logger, handler = logging.getLogger("snn_trainer"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
