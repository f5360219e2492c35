"""A program's state by the paths that its user knows, each as a (B, H) array."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ..errors import InputError
from .core import Circuit, State


class Place(NamedTuple):
    """Where some ``columns`` of a named array lie: in a leaf of the state, ``within`` each trial's flat part."""

    leaf: int
    trial_axis: int | None
    within: np.ndarray
    columns: np.ndarray


Names = dict[str, tuple[int, list[Place]]]
"""For each path, its size and its places. A value may lie in two, such as a block and a delay line."""


def whole(leaf: int, trial_axis: int | None, size: int) -> tuple[int, list[Place]]:
    return size, [Place(leaf, trial_axis, np.arange(size), np.arange(size))]


def leaves_of(circuit: Circuit) -> State:
    """A circuit's state, with each leaf's number in its place."""
    blocks = tuple((0,) * (len(block.rest) + len(block.stateful())) for block in circuit.blocks)
    leaves, structure = jax.tree.flatten(State(blocks, dict.fromkeys(circuit.depths(), 0)))  # type: ignore[arg-type]
    return jax.tree.unflatten(structure, range(len(leaves)))


def of_circuit(circuit: Circuit, places: Mapping[str, tuple[int, int]]) -> Names:
    """The states at these (block, place), and as "NAME:past" each delay line, from the newest step on."""
    leaves: Any = leaves_of(circuit)
    widths = circuit.widths()
    names = {path: whole(leaves.blocks[i][k], 0, circuit.blocks[i].width) for path, (i, k) in places.items()}
    lines = circuit.depths().items()
    return names | {f"{name}:past": whole(leaves.lines[name], 1, depth * widths[name]) for name, depth in lines}


def read(names: Names, state: object) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves(state)
    arrays = {}
    for path, (size, places) in names.items():
        parts = [_by_trial(leaves[place.leaf], place.trial_axis) for place in places]
        arrays[path] = np.zeros((len(parts[0]), size), np.promote_types(parts[0].dtype, np.float32))
        for place, part in zip(places, parts, strict=True):
            arrays[path][:, place.columns] = part[:, place.within]
    return arrays


def written(names: Names, state: object, arrays: Mapping[str, np.ndarray]) -> Any:
    """The state with these arrays in their places. Each is (B, H), or broadcasts to that."""
    leaves, structure = jax.tree.flatten(state)
    for path, values in arrays.items():
        if path not in names:
            raise InputError(f"The network carries no state {path!r} from step to step. It has {list(names)}.")
        size, places = names[path]
        for leaf, trial_axis, within, columns in places:
            rows = _by_trial(leaves[leaf], trial_axis).copy()
            if values.shape not in ((), (size,), (1, size), (len(rows), size)) or not np.isfinite(values).all():
                raise InputError(
                    f"The state {path!r} takes finite values of shape {(len(rows), size)}, not {values.shape}."
                )
            rows[:, within] = np.broadcast_to(values, (len(rows), size))[:, columns]
            shape = np.shape(leaves[leaf])
            if trial_axis is not None:
                rows = np.moveaxis(
                    rows.reshape(len(rows), *shape[:trial_axis], *shape[trial_axis + 1 :]), 0, trial_axis
                )
            leaves[leaf] = rows.reshape(shape)
    return jax.tree.unflatten(structure, leaves)


def _by_trial(leaf: Any, trial_axis: int | None) -> np.ndarray:
    rows = np.asarray(leaf)[None] if trial_axis is None else np.moveaxis(np.asarray(leaf), trial_axis, 0)
    return rows.reshape(len(rows), -1)
