"""Gathering trials into a padded ``Batch`` of NumPy arrays. This runs before every step, so it is kept lean."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
from numpy.typing import DTypeLike

from ..batch import NO_SPIKE, Batch, SpikeList, StillInputs, Tags
from .augment import Augment, Variation, check_suits, generators
from .contents import Contents
from .limits import check_cells
from .store import Store, counts_fit_byte


@dataclass(frozen=True)
class Form:
    """What a batch is padded to, whether sparse counts come as a ``SpikeList``, and the type of its floats."""

    size: int
    steps: int
    compact: bool
    dtype: DTypeLike


def plain_batch(data: Contents, rows: np.ndarray, form: Form) -> Batch:
    store = data.store
    lengths = _filled(store.lengths[rows], form.size)
    _check_room(int(lengths.max()), form, store)
    sparse = store.sparse if form.compact or not store.has_frames else None
    inputs: SpikeList | StillInputs | np.ndarray
    if store.still:
        inputs = _held(map(store.first_frame, rows.tolist()), lengths, store, form)
    elif sparse is not None:
        inputs = _from_spikes(map(sparse.positions, rows.tolist()), store, form)
    else:
        inputs = _no_frames(store, form)
        for slot, row in enumerate(rows.tolist()):
            inputs[: lengths[slot], slot] = store.frames(row)

    def per_step(array: np.ndarray) -> np.ndarray:
        out = np.zeros((form.steps, form.size, *array.shape[2:]), _narrowed(array, form))
        out[: len(array), : len(rows)] = array[: form.steps].take(rows, 1)
        return out

    targets = per_step(data.targets) if data.targets is not None and data.per_step else _targets(data, rows, form)
    events = {name: _filled(at[rows], form.size) for name, at in data.events.items()}
    mask = None if data.mask is None else per_step(data.mask)
    return Batch(inputs, targets, lengths, events, mask, data.per_step, _info(data, rows, form))


def augmented_batch(
    data: Contents, rows: np.ndarray, form: Form, augment: Augment, seed: Sequence[int], indices: np.ndarray
) -> Batch:
    """``indices`` are the trials' places in their set, which with ``seed`` decide how each is varied."""
    check_suits(augment, data)
    store = data.store
    shape = (form.steps, form.size)
    lengths = np.zeros(form.size, np.int32)
    events = {name: np.zeros(form.size, np.int32) for name in data.events}
    stepwise = data.targets if data.per_step else None
    if stepwise is None:
        targets = _targets(data, rows, form)
    else:
        targets = np.zeros((*shape, *stepwise.shape[2:]), _narrowed(stepwise, form))
    # The silence that a shift puts in front has no per-step label.
    mask: np.ndarray | None = np.zeros(shape, bool) if data.per_step and augment.shift > 0 else None
    if data.mask is not None:
        mask = np.zeros((*shape, *data.mask.shape[2:]), _narrowed(data.mask, form))
    rng_of = generators(seed)

    def vary(slot: int) -> Variation:
        """Draw a trial's variation, and fill in all but its inputs."""
        row = int(rows[slot])
        varied = Variation(augment, rng_of(int(indices[slot])), data, row)
        _check_room(varied.length, form, store)
        lengths[slot] = varied.length
        for name, at in data.events.items():
            events[name][slot] = varied.event(int(at[row]))
        shown = slice(varied.first, varied.length)
        if stepwise is not None and targets is not None:
            targets[shown, slot] = stepwise[varied.sources(), row]
        if mask is not None:
            mask[shown, slot] = True if data.mask is None else data.mask[varied.sources(), row]
        return varied

    inputs: SpikeList | StillInputs | np.ndarray
    if store.still and not (augment.shift or augment.noise):
        frames = [vary(slot).moved(store.first_frame(row)) for slot, row in enumerate(rows.tolist())]
        inputs = _held(frames, lengths, store, form)
    elif store.spikes:
        source = store.sparse or store
        spikes = (vary(slot).positions(source.positions(row)) for slot, row in enumerate(rows.tolist()))
        inputs = _from_spikes(spikes, store, form)
    else:
        inputs = _no_frames(store, form, as_floats=augment.noise > 0)
        for slot, row in enumerate(rows.tolist()):
            varied = vary(slot)
            varied.frames(store.frames(row), inputs[: varied.length, slot])
    return Batch(inputs, targets, lengths, events, mask, data.per_step, _info(data, rows, form))


def _held(frames: Iterable[np.ndarray], lengths: np.ndarray, store: Store, form: Form) -> StillInputs:
    held = _no_frames(store, replace(form, steps=1))[0]
    for slot, frame in enumerate(frames):
        held[slot] = frame
    return StillInputs(held, lengths, form.steps)


def _from_spikes(spikes: Iterable[np.ndarray], store: Store, form: Form) -> SpikeList | np.ndarray:
    """Each trial's positions are used as soon as they come, while they are in the cache."""
    if form.compact and store.sparse is not None:
        listed = _aligned((form.size, store.sparse.capacity))
        for row, positions in zip_longest(listed, spikes, fillvalue=np.zeros(0, np.int32)):
            row[: len(positions)] = positions
            row[len(positions) :] = NO_SPIKE
        return SpikeList(listed, form.steps, store.channels)
    frames = _no_frames(store, form)
    for slot, positions in enumerate(spikes):
        if store.fits_byte and not counts_fit_byte(positions):
            # Squeezing time can merge steps into a count that a byte would wrap.
            positions = np.concatenate([positions[:255], positions[255:][positions[255:] != positions[:-255]]])
        places = (positions // store.channels).astype(np.intp)
        places *= (form.size - 1) * store.channels
        places += positions
        np.add.at(frames.reshape(-1)[slot * store.channels :], places, frames.dtype.type(1))
    return frames


def _aligned(shape: tuple[int, int]) -> np.ndarray:
    """An empty int32 array that begins on a cache line. XLA would copy any other."""
    room = np.empty(math.prod(shape) + 16, np.int32)
    return room[-room.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


def _no_frames(store: Store, form: Form, as_floats: bool = False) -> np.ndarray:
    dtype = np.uint8 if store.fits_byte and not as_floats else form.dtype
    return np.zeros((form.steps, form.size, store.channels), dtype)


def _targets(data: Contents, rows: np.ndarray, form: Form) -> np.ndarray | None:
    return None if data.targets is None else _per_trial(data.targets, rows, form)


def _info(data: Contents, rows: np.ndarray, form: Form) -> dict[str, np.ndarray | Tags]:
    return {
        name: Tags(_filled(Tags.of(column[rows]).codes, form.size))
        if name in data.wide_columns
        else _per_trial(column, rows, form)
        for name, column in data.info.items()
    }


def _per_trial(array: np.ndarray, rows: np.ndarray, form: Form) -> np.ndarray:
    return _filled(array[rows].astype(_narrowed(array, form)), form.size)


def _narrowed(array: np.ndarray, form: Form) -> DTypeLike:
    return {"f": form.dtype, "b": np.bool_}.get(array.dtype.kind, np.int32)


def _filled(array: np.ndarray, size: int) -> np.ndarray:
    out = np.zeros((size, *array.shape[1:]), array.dtype)
    out[: len(array)] = array
    return out


def _check_room(length: int, form: Form, store: Store) -> None:
    check_cells(form.steps, store.channels)
    if length > form.steps:
        raise ValueError(f"A batch of {form.steps} steps has no room for a trial of {length}.")
