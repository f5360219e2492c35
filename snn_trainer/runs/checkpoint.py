"""The checkpoint file: an .npz of named arrays, with JSON notes and a checksum over all of it. No pickle."""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError
from ..files import atomic
from . import schema


class DamagedError(InputError):
    """A stored file is not whole."""


class Checkpoint(NamedTuple):
    notes: dict[str, Any]
    groups: dict[str, dict[str, np.ndarray]]  # Such as "net", "opt" and "epochs"; then by path or name.


def write(file: Any, checkpoint: Checkpoint) -> None:
    arrays = {f"{group}/{name}": x for group, members in checkpoint.groups.items() for name, x in members.items()}
    notes = {**checkpoint.notes, "format": schema.FORMAT, "groups": list(checkpoint.groups)}
    arrays["notes"] = np.frombuffer(json.dumps(notes).encode(), np.uint8)
    write_arrays(file, {**arrays, "sha256": _digest(arrays)})


def write_arrays(file: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """Like ``np.savez``, whose own argument names would clash with some of ours."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(values), allow_pickle=False)


def save(path: Path, checkpoint: Checkpoint) -> None:
    with atomic(path) as scratch:
        write(scratch, checkpoint)


def read(file: Any) -> Checkpoint:
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:  # Before NumPy believes any header's shape.
                raise ValueError("an entry fails its CRC")
            arrays = {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
        if not np.array_equal(arrays.pop("sha256"), _digest(arrays)):
            raise ValueError("its checksum is wrong")
        notes = json.loads(arrays.pop("notes").tobytes())
    except PermissionError:
        raise
    except Exception as error:  # Damage surfaces as almost any exception of zipfile's or NumPy's.
        raise DamagedError(f"{file} is damaged or is not a checkpoint ({error}).") from error
    notes = schema.current_notes(file, notes)
    groups: dict[str, dict[str, np.ndarray]] = {group: {} for group in notes["groups"]}
    for key, values in arrays.items():
        group, _, name = key.partition("/")
        groups[group][name] = values
    return Checkpoint(notes, groups)


def values_of(variables: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {path: np.array(_plain(variable.value)) for path, variable in variables.items()}


def check_fit(what: str, variables: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> None:
    problems = [f"{path} is missing" for path in variables if path not in values]
    problems += [f"{path} has no place here" for path in values if path not in variables]
    for path in [path for path in variables if path in values]:
        shape = np.shape(_plain(variables[path].value))
        if shape != values[path].shape:
            problems.append(f"{path} has shape {values[path].shape}, not {shape}")
    if problems:
        more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise InputError(
            f"The checkpoint does not fit this {what}: {'; '.join(problems[:4])}{more}. Nothing was loaded."
        )


def assign(variables: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> None:
    for path, variable in variables.items():
        own = variable.value
        saved = values[path]
        if _is_key(own):
            variable.value = jax.random.wrap_key_data(jnp.asarray(saved))
        elif saved.ndim == 0 and getattr(own, "weak_type", isinstance(own, int | float)):
            variable.value = jnp.asarray(saved.item())  # Stays weakly typed, so the step need not compile again.
        else:
            variable.value = jax.device_put(np.array(saved, own.dtype))


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _plain(value: Any) -> Any:
    return jax.random.key_data(value) if _is_key(value) else value


def _digest(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        values = np.asarray(arrays[name])
        digest.update(f"{name} {values.dtype.str} {values.shape}".encode())
        digest.update(values.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)
