"""Gathering trials into a padded ``Batch`` of NumPy arrays. This runs before every step, so it is kept lean."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..batch import NO_SPIKE, Batch, SpikeList, Tags
from .augment import Augment, Variation, check_suits, generators
from .contents import Contents
from .limits import check_cells
from .store import Store


def plain_batch(data: Contents, rows: np.ndarray, size: int, steps: int, compact: bool, dtype: Any) -> Batch:
    store, listed = data.store, rows.tolist()
    lengths = _filled(store.lengths[rows], size)
    _check_room(lengths, steps, store)
    sparse = store.sparse if compact else None
    inputs: Any
    if sparse is not None:
        inputs = _spike_list([sparse.positions(row) for row in listed], sparse, size, steps)
    else:
        inputs = np.zeros((steps, size, store.channels), np.uint8 if store.fits_byte else dtype)
        for slot, row in enumerate(listed):
            inputs[: lengths[slot], slot] = store.frames(row)

    def per_step(array: np.ndarray, dtype: Any) -> np.ndarray:
        out = np.zeros((steps, size, *array.shape[2:]), dtype)
        out[: len(array), : len(rows)] = array[:steps].take(rows, 1)
        return out

    if data.targets is not None and data.per_step:
        targets: np.ndarray | None = per_step(data.targets, _target_dtype(data.targets, dtype))
    else:
        targets = _per_trial_targets(data, rows, size, dtype)
    events = {name: _filled(at[rows], size) for name, at in data.events.items()}
    mask = None if data.mask is None else per_step(data.mask, bool)
    return Batch(inputs, targets, lengths, events, mask, data.per_step, _info(data, rows, size, dtype))


def augmented_batch(
    data: Contents,
    rows: np.ndarray,
    size: int,
    steps: int,
    compact: bool,
    dtype: Any,
    augment: Augment,
    seed: Sequence[int],
    indices: np.ndarray,
) -> Batch:
    store = data.store
    check_suits(augment, data)
    sparse = store.sparse if store.spikes else None
    lengths = np.zeros(size, np.int32)
    events = {name: np.zeros(size, np.int32) for name in data.events}
    stepwise = data.targets if data.per_step else None
    if stepwise is None:
        targets = _per_trial_targets(data, rows, size, dtype)
    else:
        targets = np.zeros((steps, size, *stepwise.shape[2:]), _target_dtype(stepwise, dtype))
    # The silence that a shift puts in front has no per-step label.
    masked = data.mask is not None or (data.per_step and augment.shift > 0)
    mask = np.zeros((steps, size), bool) if masked else None
    frames = np.zeros((0 if store.spikes else size, steps, store.channels), dtype)
    spikes = []

    rng_of = generators(seed)
    for slot, (index, row) in enumerate(zip(indices.tolist(), rows.tolist(), strict=True)):
        old = {name: int(at[row]) for name, at in data.events.items()}
        varied = Variation(augment, rng_of(index), data, row)
        lengths[slot] = varied.length
        if varied.length > steps:
            break
        for name, step in old.items():
            events[name][slot] = varied.event(step)
        if store.spikes:
            spikes.append(varied.positions((sparse or store).positions(row)))
        else:
            varied.frames(store.frames(row), frames[slot, : varied.length])
        shown = slice(varied.first, varied.length)
        if stepwise is not None and targets is not None:
            targets[shown, slot] = stepwise[varied.sources(), row]
        if mask is not None:
            mask[shown, slot] = True if data.mask is None else data.mask[varied.sources(), row]
    _check_room(lengths, steps, store)

    inputs: Any
    if not store.spikes:
        inputs = np.ascontiguousarray(frames.swapaxes(0, 1))
    elif compact and sparse is not None:
        inputs = _spike_list(spikes, sparse, size, steps)
    else:
        inputs = np.zeros((steps, size, store.channels), np.uint8 if store.fits_byte else dtype)
        for slot, positions in enumerate(spikes):
            counts = np.bincount(positions, minlength=int(lengths[slot]) * store.channels).reshape(-1, store.channels)
            # Squeezing time can merge steps into a count that a byte would wrap.
            inputs[: lengths[slot], slot] = np.minimum(counts, 255) if store.fits_byte else counts
    return Batch(inputs, targets, lengths, events, mask, data.per_step, _info(data, rows, size, dtype))


def _spike_list(spikes: Sequence[np.ndarray], store: Store, size: int, steps: int) -> SpikeList:
    positions = np.empty((size, store.capacity), np.int32)
    for slot, trial in enumerate(spikes):
        positions[slot, : len(trial)] = trial
        positions[slot, len(trial) :] = NO_SPIKE
    positions[len(spikes) :] = NO_SPIKE
    return SpikeList(positions, steps, store.channels)


def _per_trial_targets(data: Contents, rows: np.ndarray, size: int, dtype: Any) -> np.ndarray | None:
    if data.targets is None:
        return None
    return _filled(data.targets[rows].astype(_target_dtype(data.targets, dtype)), size)


def _info(data: Contents, rows: np.ndarray, size: int, dtype: Any) -> dict[str, np.ndarray | Tags]:
    info: dict[str, np.ndarray | Tags] = {}
    for name, column in data.info.items():
        if name in data.wide_columns:
            info[name] = Tags(_filled(Tags.of(column[rows]).codes, size))
        else:
            narrow = bool if column.dtype == bool else _target_dtype(column, dtype)
            info[name] = _filled(column[rows].astype(narrow), size)
    return info


def _target_dtype(targets: np.ndarray, dtype: Any) -> Any:
    return dtype if targets.dtype.kind == "f" else np.int32


def _filled(array: np.ndarray, size: int) -> np.ndarray:
    out = np.zeros((size, *array.shape[1:]), array.dtype)
    out[: len(array)] = array
    return out


def _check_room(lengths: np.ndarray, steps: int, store: Store) -> None:
    check_cells(steps, store.channels)
    if lengths.max() > steps:
        raise ValueError(f"A batch of {steps} steps has no room for a trial of {lengths.max()}.")
