"""What tells one network from another, besides its variables: its wiring, its constants and its equations."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import brainpy.math as bm
import brainstate
import jax
import numpy as np

from ..networks.part import Part

Json = dict[str, Any]


def checksum(fingerprint: object) -> str:
    """The same in every process, for the same versions of the libraries."""
    return f"{zlib.crc32(repr(fingerprint).encode()):08x}"


def numbers(nodes: Mapping[str, object]) -> Json:
    """The public attributes that are one number, by path."""
    found = {path: np.asarray(leaf).item() for path, leaf in _leaves(nodes) if np.ndim(leaf) == 0}
    return {path: value for path, value in found.items() if "._" not in f".{path}" and np.isfinite(value)}


def arrays(nodes: Mapping[str, object]) -> dict[str, np.ndarray]:
    """The attributes that are arrays but no variables, by path. They are often drawn: wiring, masks, time constants."""
    return {path: np.asarray(leaf) for path, leaf in _leaves(nodes) if np.ndim(leaf)}


def assign(nodes: Mapping[str, object], given: Mapping[str, np.ndarray]) -> list[str]:
    """Replace those of the ``arrays`` that differ from the ones given, and return their paths."""
    replaced = []
    for node, name, paths, leaves, structure in list(_attributes(nodes)):
        new = [_like(leaf, given.get(path)) for path, leaf in zip(paths, leaves, strict=True)]
        if changed := [path for path, after, before in zip(paths, new, leaves, strict=True) if after is not before]:
            vars(node)[name] = jax.tree.unflatten(structure, new)
            replaced += changed
    return replaced


def _like(leaf: Any, values: np.ndarray | None) -> Any:
    if values is None or not _is_numeric(leaf) or np.array_equal(leaf, values, equal_nan=True):
        return leaf
    return jax.device_put(values) if isinstance(leaf, jax.Array) else np.array(values)


def _leaves(nodes: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    for _, _, paths, leaves, _ in _attributes(nodes):
        yield from ((path, leaf) for path, leaf in zip(paths, leaves, strict=True) if _is_numeric(leaf))


def _attributes(nodes: Mapping[str, object]) -> Iterator[tuple[object, str, list[str], list[Any], Any]]:
    """Each attribute as a tree: it may be a list, a sparse matrix, or carry a unit."""
    for owner, node in nodes.items():
        for name, value in () if isinstance(node, Part) else vars(node).items():
            if not isinstance(value, dict) or all(type(key) is str for key in value):  # JAX sorts the keys.
                leaves, structure = jax.tree.flatten(value, _is_owned)
                path = f"{owner}.{name}" if owner else name
                paths = [path] if len(leaves) == 1 else [f"{path}[{i}]" for i in range(len(leaves))]
                yield node, name, paths, leaves, structure


def _is_owned(value: object) -> bool:
    return isinstance(value, brainstate.State | bm.BrainPyObject | brainstate.nn.Module)


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return not isinstance(leaf, jax.core.Tracer) and getattr(leaf.dtype, "kind", "O") in "biuf"
    return isinstance(leaf, float) or (isinstance(leaf, int) and abs(leaf) < 2**63)
