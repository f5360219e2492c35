"""Telling whether two sets of trials are the same, and if not, in what."""

import hashlib

import numpy as np

from ..masks import simplest
from .contents import Contents


def fingerprint(data: Contents, rows: np.ndarray) -> dict[str, str]:
    store = data.store
    lengths = store.lengths[rows]

    def inside(array: np.ndarray) -> np.ndarray:
        """A per-step array without its padding, which changes nothing in training."""
        return array[:, rows].swapaxes(0, 1)[np.arange(data.steps) < lengths[:, None]]

    targets = None if data.targets is None else inside(data.targets) if data.per_step else data.targets[rows]
    # A field that the trials do not have is left out, so that runs stored before it existed know their data.
    optional = {
        "info": ", ".join(f"{name}: {_digest(data.info[name][rows])}" for name in sorted(data.info)),
        "image_shape": str(data.image_shape or ""),
    }
    return {name: value for name, value in optional.items() if value} | {
        "trials": str(len(rows)),
        "channels": str(store.channels),
        "dt": str(data.dt),
        "classes": str(data.classes),
        "inputs": _digest(np.array([store.digest(row) for row in rows.tolist()], np.uint64)),
        "targets": _digest(targets),
        "lengths": _digest(lengths),
        "onsets": _digest(data.events["onset"][rows]),
        "events": ", ".join(f"{name}: {_digest(at[rows])}" for name, at in data.events.items() if name != "onset"),
        "mask": _digest(None if data.mask is None else simplest(inside(data.mask))),
    }


def _digest(array: np.ndarray | None) -> str:
    if array is None:
        return "None"
    if array.dtype.kind == "U":
        array = np.frombuffer(repr(array.tolist()).encode(), np.uint8)  # The same whatever the array's width.
    wide = np.ascontiguousarray(array, "<f8" if array.dtype.kind == "f" else array.dtype.newbyteorder("<"))
    return hashlib.sha256(str(array.shape).encode() + wide.tobytes()).hexdigest()[:16]
