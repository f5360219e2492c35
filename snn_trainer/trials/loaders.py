"""PyTorch's data loaders and tonic's data sets as sources of batches. Neither library is imported."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from ..errors import InputError
from .cameras import attribute_of, sensor_size_of
from .core import Trials
from .items import checked_item, dense, is_data_set, is_indexed, is_loader, stacked

DEFAULT_BATCH = 32
_CLOCK_SAMPLE = 64  # The recordings by which the unit of a data set's times is judged.


def as_source(data: object, *, dt: float | None = None, batch_size: int | None = None, seed: int | None = 0) -> Any:
    """A loader or a data set as a callable that yields one ``Trials`` a batch. Anything else is returned as it is.

    Args:
        dt: the step in ms at which raw events are binned.
        batch_size, seed: for a data set, which is shuffled anew in each epoch unless ``seed`` is None.
    """
    if isinstance(data, Trials) or callable(data):
        return data
    if is_loader(data):
        return _Loader(data, dt)
    if is_data_set(data):
        return _DataSet(data, dt, batch_size or DEFAULT_BATCH, seed)
    return data


class _DataSet:
    """Items are read when their batch is, so a random transform draws anew in each epoch."""

    def __init__(self, data: Any, dt: float | None, batch_size: int, seed: int | None) -> None:
        self._data = data
        self._reader = _ItemReader(data, dt)
        self._batch_size = batch_size
        self._seed = seed

    def __call__(self, epoch: int = 0) -> Iterator[Trials]:
        order = list(range(len(self._data)))
        if self._seed is not None:
            order = np.random.default_rng((self._seed, epoch)).permutation(len(order)).tolist()
        for first in range(0, len(order), self._batch_size):
            yield self._reader.trials([self._data[index] for index in order[first : first + self._batch_size]])


@dataclass
class _Collated:
    """One batch of items that are equally long, or else a batch for each; and the shape of each batch's items."""

    batches: list[object]
    shapes: list[tuple[int, ...]]


@dataclass
class _WithoutPadding:
    """A loader's ``collate_fn``, which is kept from padding one trial to the length of another."""

    collate: Callable[..., object]

    def __call__(self, items: object) -> object:
        if not (isinstance(items, list) and items and all(isinstance(x, tuple | list) and x for x in items)):
            return self.collate(items)
        shapes = [tuple(getattr(item[0], "shape", ())) for item in items]
        if len({shape[:1] for shape in shapes}) == 1:
            return _Collated([self.collate(items)], shapes[:1])
        return _Collated([self.collate([item]) for item in items], shapes)


class _Loader:
    def __init__(self, loader: Any, dt: float | None) -> None:
        self._loader = copy.copy(loader)
        self._loader.collate_fn = _WithoutPadding(loader.collate_fn)
        if getattr(loader, "_iterator", None) is not None:
            self._loader._iterator = None  # Workers that PyTorch has kept alive would go on with the old function.
        self._reader = _ItemReader(loader.dataset, dt)
        self._batch_first = getattr(loader.collate_fn, "batch_first", True)

    def __call__(self) -> Iterator[Trials]:
        for batch in self._loader:
            yield self._trials(batch if isinstance(batch, _Collated) else _Collated([batch], [()]))

    def _trials(self, collated: _Collated) -> Trials:
        if parts := [batch for batch in collated.batches if isinstance(batch, Trials)]:
            return parts[0] if len(parts) == 1 else Trials.concat(parts)
        items: list[tuple[object, ...]] = []
        for batch, shape in zip(collated.batches, collated.shapes, strict=True):
            if _is_list_of_items(batch):
                items += batch
                continue
            inputs, targets, *onsets = self._trial_first(batch)
            if _is_still(inputs[0]):
                items += zip(inputs, targets, *onsets, strict=True)
                continue
            inputs = inputs.reshape(len(inputs), *_frames(inputs[0]).shape)
            length = _unpadded_length(inputs, shape)
            if len(collated.batches) == 1:
                lengths = np.full(len(inputs), length)
                return Trials(inputs, targets, onsets=onsets[0] if onsets else None, lengths=lengths, batch_first=True)
            labels = targets[0, :length] if targets.shape[1:2] == inputs.shape[1:2] else targets[0]
            items.append((inputs[0, :length], labels, *(onset[0] for onset in onsets)))
        return self._reader.trials(items)

    def _trial_first(self, batch: object) -> list[np.ndarray]:
        inputs, targets, *onsets = map(dense, checked_item(batch, "A DataLoader's batch"))
        if targets.ndim == 1 and inputs.ndim > 1 and inputs.shape[0] != inputs.shape[1]:
            self._batch_first = len(targets) != inputs.shape[1]
        inputs = inputs if self._batch_first else inputs.swapaxes(0, 1)
        if not self._batch_first and targets.shape[:2] == inputs.shape[1::-1] and targets.ndim > 1:
            targets = targets.swapaxes(0, 1)
        return [inputs, targets, *onsets]


class _ItemReader:
    """Makes trials of a data set's items, and bins those that are raw events."""

    def __init__(self, data: Any, dt: float | None) -> None:
        self._data = data
        self._dt = dt
        self._time_unit: str | None = None

    def trials(self, items: Sequence[object]) -> Trials:
        inputs, targets, *rest = zip(*(checked_item(item, "A data set's item") for item in items), strict=True)
        onsets = np.array([dense(onset) for onset in rest[0]]) if rest else None
        labels = [dense(target) for target in targets]
        if not _are_events(inputs[0]):
            arrays = list(map(dense, inputs))
            if _is_still(arrays[0]):
                return Trials.from_static(stacked("inputs", arrays), stacked("targets", labels), onsets=onsets)
            return Trials(list(map(_frames, arrays)), labels, onsets=onsets)
        self._time_unit = self._time_unit or attribute_of(self._data, "time_unit") or self._judged_unit(inputs)
        return self._binned(inputs, labels, onsets=onsets, time_unit=self._time_unit)

    def _judged_unit(self, recordings: Sequence[object]) -> str:
        """Microseconds, if the times can be. A batch that looks odd may be so by chance, and more are then asked."""
        try:
            self._binned(recordings)
        except InputError:
            if is_indexed(self._data):
                chosen = np.unique(np.linspace(0, len(self._data) - 1, _CLOCK_SAMPLE).astype(int)).tolist()
                recordings = [x for index in chosen if _are_events(x := self._data[index][0])] or recordings
            try:
                self._binned(recordings)
            except InputError as error:
                advice = " A data set names its unit in an attribute time_unit." * ("time_unit" in str(error))
                raise InputError(f"{error}{advice}") from None
        return "us"

    def _binned(self, recordings: Sequence[object], labels: list[np.ndarray] | None = None, **options: Any) -> Trials:
        if self._dt is None:
            raise InputError(
                "This data set holds raw events, and the network has no dt. Use Trials.from_events(data, dt=)."
            )
        return Trials.from_events(recordings, labels, sensor_size=sensor_size_of(self._data), dt=self._dt, **options)


def _unpadded_length(inputs: np.ndarray, shape: tuple[int, ...]) -> int:
    """The steps of (N, T, ...) inputs that came from items of that shape, where zeros pad them to a fixed T."""
    are_the_frames = len(shape) > 1 and np.prod(shape[1:]) == inputs[0, 0].size and shape[0] <= inputs.shape[1]
    return shape[0] if are_the_frames and not inputs[:, shape[0] :].any() else inputs.shape[1]


def _is_list_of_items(batch: object) -> TypeGuard[list[tuple[object, ...]]]:
    return isinstance(batch, list) and all(isinstance(item, tuple) for item in batch)


def _are_events(inputs: object) -> bool:
    return getattr(getattr(inputs, "dtype", None), "names", None) is not None


def _is_still(trial: np.ndarray) -> bool:
    """Whether it has no time in it: a row of features, or a grey or colour image."""
    return trial.ndim == 1 or (trial.ndim == 3 and len(trial) in (1, 3) and min(trial.shape[1:]) > 2)


def _frames(trial: np.ndarray) -> np.ndarray:
    """One trial as (T, F) or (T, C, H, W)."""
    return trial.reshape(len(trial), -1) if trial.ndim == 3 else trial
