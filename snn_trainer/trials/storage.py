"""Which kind of trials file a path names, and errors that say which file they are about."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError

PathLike = str | os.PathLike[str]


def is_hdf5(path: PathLike) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", ".h5", ".hdf5"):
        raise InputError(f"{path}: a trials file ends in .npz or .h5. snn-trainer convert makes one from spike times.")
    return suffix != ".npz"


@contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    """Yield the path of an existing file or folder, and put its name before any refusal."""
    if not Path(path).exists():
        raise InputError(f"{path}: there is no such file.")
    try:
        yield Path(path)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
