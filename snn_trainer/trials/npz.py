"""The dense trials file: a NumPy ``.npz`` that is easy to write by hand."""

import difflib
import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from ..errors import InputError, warn
from .contents import Contents, from_arrays
from .limits import check_size

FORMAT = 1
_KEYS = ("inputs", "targets", "onsets", "lengths", "dt", "mask", "classes", "per_step", "format")


def write(path: Path, arrays: Mapping[str, Any]) -> None:
    np.savez_compressed(path, format=FORMAT, **{name: value for name, value in arrays.items() if value is not None})


def read(path: Path) -> Contents:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if "format" in members:
                check_format(_read_member(archive, members["format"]).tolist(), FORMAT)
            wanted = _known(list(members), path)
            for name in wanted:
                with archive.open(members[name]) as file:
                    check_header(name, file, members[name].file_size)
            arrays: dict[str, Any] = {name: _read_member(archive, members[name]) for name in wanted}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError, OSError) as error:
        raise InputError(
            f"this is not a whole .npz file; it may be truncated or of another format ({error})."
        ) from None
    arrays.pop("format", None)
    if "per_step" in arrays:
        arrays["per_step"] = bool(arrays["per_step"].any())
    events = {name.removeprefix("event_"): arrays.pop(name) for name in wanted if name.startswith("event_")}
    return from_arrays(**arrays, events=events)


def check_format(found: Any, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(f"the file has format {found!r}; this version reads up to {newest}. Upgrade snn_trainer.")


def check_header(name: str, file: IO[bytes], size: int) -> None:
    """Refuse a ``.npy`` stream of ``size`` bytes by its header alone, before its array is allocated."""
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} is a pickled array, which could run code and is never loaded. Save plain numbers or text: "
            "pad trials of unequal length and add lengths."
        )
    check_size(name, shape, dtype, "Keep large sets as .h5, which is read in part.")
    if math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"{name} should have shape {shape} but holds only {size:,} bytes; the file is truncated.")


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        check_header(member.filename, file, member.file_size)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _known(names: list[str], path: Path) -> list[str]:
    if "inputs" not in names:
        raise InputError(f"a trials file needs an array named inputs; this one has {', '.join(names) or 'none'}.")
    known = [name for name in names if name in _KEYS or name.startswith("event_")]
    others = [name for name in names if name not in known]
    for name in others:
        for meant in difflib.get_close_matches(name.lower(), set(_KEYS) - set(names), n=1, cutoff=0.8):
            raise InputError(f"the array {name!r} would be ignored. Is it meant to be {meant!r}?")
    if others:
        warn(f"{path}: ignoring {', '.join(others)}. A trials file holds {', '.join(_KEYS[:7])} and event_<name>.")
    return known
