"""The dense trials file: a NumPy ``.npz`` that is easy to write by hand."""

import difflib
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from ..errors import InputError, inform
from ..masks import is_plain
from .columns import Columns, checked_columns
from .contents import Contents, from_arrays, target_count
from .continuous import recording
from .limits import check_size
from .stills import from_static

FORMAT = 3
_KEYS = (
    "inputs", "targets", "onsets", "lengths", "dt", "mask", "classes", "batch_first", "image_shape", "continuous",
    "starts", "origins", "per_step", "format", "static_steps",
)  # fmt: skip
_FLAGS = ("batch_first", "continuous", "per_step")
_ADVICE = {
    "pass batch_first=True": "add batch_first=True to np.savez",
    "use Trials.from_continuous": "add continuous=True to np.savez",
    "use Trials.from_static": "add static_steps=8 to np.savez",
}
_PREFIXES = {"events": "event_", "info": "info_", "channel_info": "channel_", "target_info": "target_"}


def format_for(mask: np.ndarray | None, still: bool) -> int:
    """The oldest format that holds these trials. Format 2 adds masks with weights or by output, and 3 still inputs."""
    return 3 if still else 1 if is_plain(mask) else 2


def write(path: Path, inputs: np.ndarray, lengths: np.ndarray, labels: Mapping[str, Any]) -> None:
    """``labels`` is what ``Contents.labels`` gives."""
    arrays: dict[str, Any] = {"format": format_for(labels["mask"], "static_steps" in labels)}
    arrays |= {"inputs": inputs, "lengths": lengths}
    arrays |= {name: value for name, value in labels.items() if name in _KEYS and value is not None}
    for table, prefix in _PREFIXES.items():
        arrays |= {prefix + name: column for name, column in labels[table].items()}
    arrays["onsets"] = arrays.pop("event_onset")
    if not labels["continuous"]:
        del arrays["continuous"]
    np.savez_compressed(path, **arrays)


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
    if arrays.pop("format", None) is None:
        _name_signed_classes(arrays)
    for name in set(_FLAGS) & set(arrays):
        arrays[name] = _flag(name, arrays[name])
    tables = {
        table: {name.removeprefix(prefix): arrays.pop(name) for name in wanted if name.startswith(prefix)}
        for table, prefix in _PREFIXES.items()
    }
    data = _contents(arrays | {"events": tables["events"]})
    info = _fitting("info", tables["info"], len(data.store.lengths), "trial", path)
    channel_info = _fitting("channel_info", tables["channel_info"], data.store.channels, "channel", path)
    target_info = _fitting(
        "target_info", tables["target_info"], target_count(data.targets, data.per_step), "target", path
    )
    return replace(data, info=info, channel_info=channel_info, target_info=target_info)


def _fitting(table: str, arrays: Columns, size: int, each: str, path: Path) -> Columns:
    """The arrays that are columns. Another, such as ``channel_count``, only happens to have such a name."""
    columns: Columns = {}
    for name, array in arrays.items():
        try:
            columns |= checked_columns(table, {name: array}, size, each)
        except InputError as error:
            inform(f"{path}: ignoring {_PREFIXES[table]}{name}. {error}")
    return columns


def _contents(arrays: dict[str, Any]) -> Contents:
    try:
        if "static_steps" in arrays:
            if arrays.pop("batch_first", True) is False or arrays.get("continuous"):
                raise InputError("still inputs have the trials first, and are not continuous.")
            return from_static(steps=arrays.pop("static_steps").tolist(), **arrays)
        if arrays.get("continuous") and arrays["inputs"].ndim < 3:
            return recording(**arrays)
        return from_arrays(**arrays)
    except InputError as error:
        message = str(error)
        for in_python, in_a_file in _ADVICE.items():
            message = message.replace(in_python, in_a_file)
        raise InputError(message) from None


def _flag(name: str, value: np.ndarray) -> bool:
    if value.size != 1 or value.item() not in (0, 1):
        raise InputError(f"{name} must be True or False, not {value.tolist()!r}.")
    return bool(value.item())


def _name_signed_classes(arrays: dict[str, Any]) -> None:
    """In a file written by hand, a vector of the integers -1 and 1 is two classes."""
    targets = arrays.get("targets")
    if targets is None or "classes" in arrays or targets.dtype.kind != "i" or targets.squeeze().ndim != 1:
        return
    if (targets == -1).any() and np.isin(targets, (-1, 1)).all():
        arrays.update(targets=(targets > 0).astype(np.int32), classes=("-1", "1"))


def check_format(found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(
            f"the file has format {found!r}, so a later version wrote it; this one reads up to {newest}. "
            "Upgrade snn_trainer."
        )


def check_header(name: str, file: IO[bytes], size: int) -> None:
    """Refuse a ``.npy`` stream of ``size`` bytes by its header alone, before its array is allocated."""
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    if dtype.hasobject:
        advice = f"Save np.asarray({name}, dtype=str) for text, as from pandas, or dtype=float for numbers."
        if name in ("inputs", "mask"):
            advice = "Save plain numbers: pad trials of unequal length and add lengths."
        raise InputError(f"{name} is a pickled array, which could run code and is never loaded. {advice}")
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
    # In a file written by hand, starts would be the trials' start times, not the places of a recording's pieces.
    keys = set(_KEYS) if "format" in names else set(_KEYS) - {"starts", "origins"}
    known = [name for name in names if name in keys or name.startswith(tuple(_PREFIXES.values()))]
    others = [name for name in names if name not in known]
    likely = keys - {"starts", "origins", "static_steps", *names}
    for name in others:
        for meant in difflib.get_close_matches(name.lower(), likely, n=1, cutoff=0.8):
            raise InputError(f"the array {name!r} would be ignored. Is it meant to be {meant!r}?")
    if others:
        inform(
            f"{path}: ignoring {', '.join(others)}. A trials file holds {', '.join(_KEYS[:10])}, event_<name>, "
            "info_<name> for a value a trial, and likewise channel_<name> and target_<name>."
        )
    return known
