"""PyTorch's data loaders and tonic's data sets as sources of batches. Neither library is imported."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from .cameras import sensor_size_of
from .checks import as_array
from .core import Trials

DEFAULT_BATCH = 32


def as_source(data: Any, *, dt: float | None = None, batch_size: int | None = None, seed: int = 0) -> Any:
    """A loader or a data set as a callable that yields one ``Trials`` a batch. Anything else is returned as it is.

    Args:
        dt: the step in ms at which raw events are binned.
        batch_size, seed: for a data set, which is shuffled anew in each epoch. A loader has its own.
    """
    if isinstance(data, Trials) or callable(data):
        return data
    if hasattr(data, "collate_fn") and hasattr(data, "dataset"):
        return _Loader(data, dt)
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if indexed and not hasattr(data, "shape") and not isinstance(data, Sequence | Mapping):
        return _DataSet(data, dt, batch_size or DEFAULT_BATCH, seed)
    return data


class _DataSet:
    """Items are read when their batch is, so a random transform draws anew in each epoch."""

    def __init__(self, data: Any, dt: float | None, batch_size: int, seed: int) -> None:
        self._data = data
        self._dt = dt
        self._batch_size = batch_size
        self._seed = seed

    def __call__(self, epoch: int = 0) -> Iterator[Trials]:
        order = np.random.default_rng((self._seed, epoch)).permutation(len(self._data)).tolist()
        for first in range(0, len(order), self._batch_size):
            items = [self._data[index] for index in order[first : first + self._batch_size]]
            yield _from_items(items, self._data, self._dt)


class _Loader:
    def __init__(self, loader: Any, dt: float | None) -> None:
        self._loader = loader
        self._dt = dt
        self._batch_first = getattr(loader.collate_fn, "batch_first", True)

    def __call__(self) -> Iterator[Trials]:
        for batch in self._loader:
            if isinstance(batch, Trials):
                yield batch
            elif isinstance(batch, list) and all(isinstance(item, tuple) for item in batch):
                yield _from_items(batch, self._loader.dataset, self._dt)
            else:
                yield self._from_arrays(batch)

    def _from_arrays(self, batch: Any) -> Trials:
        inputs, targets, *onsets = map(_dense, _checked_item(batch, "A DataLoader's batch"))
        if targets.ndim == 1 and inputs.ndim > 1 and inputs.shape[0] != inputs.shape[1]:
            self._batch_first = len(targets) != inputs.shape[1]
        inputs = inputs if self._batch_first else inputs.swapaxes(0, 1)
        inputs = inputs.reshape(len(inputs), *_frames(inputs[0]).shape)
        if not self._batch_first and targets.shape[:2] == inputs.shape[1::-1] and targets.ndim > 1:
            targets = targets.swapaxes(0, 1)
        return Trials(inputs, targets, onsets=onsets[0] if onsets else None, batch_first=True)


def _from_items(items: list[Any], data: Any, dt: float | None) -> Trials:
    inputs, targets, *rest = zip(*(_checked_item(item, "A data set's item") for item in items), strict=True)
    onsets = np.array([_dense(onset) for onset in rest[0]]) if rest else None
    labels = [_dense(target) for target in targets]
    if getattr(getattr(inputs[0], "dtype", None), "names", None) is None:
        return Trials([_frames(_dense(frames)) for frames in inputs], labels, onsets=onsets)
    if dt is None:
        raise InputError(
            "This data set holds raw events, and the network has no dt. Use Trials.from_events(data, dt=)."
        )
    # One batch is too few recordings to judge their clock by, and tonic's is always in microseconds.
    return Trials.from_events(inputs, labels, sensor_size=sensor_size_of(data), dt=dt, time_unit="us", onsets=onsets)


def _checked_item(item: Any, what: str) -> Sequence[Any]:
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        came = f"{len(item)} values" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
        raise InputError(f"{what} must be (inputs, target) or (inputs, target, onset), not {came}.")
    return item


def _frames(trial: np.ndarray) -> np.ndarray:
    """One trial as (T, F) or (T, C, H, W)."""
    still_image = trial.ndim == 3 and len(trial) in (1, 3) and min(trial.shape[1:]) > 2
    if trial.ndim < 2 or still_image:
        raise InputError(
            f"Each trial must be (T, F) or (T, channels, height, width), but one is {trial.shape}, with no time in it. "
            "st.encoders.rate and latency turn still values into spikes."
        )
    return trial.reshape(len(trial), -1) if trial.ndim == 3 else trial


def _dense(value: Any) -> np.ndarray:
    array = as_array("A batch", value.to_dense() if getattr(value, "is_sparse", False) else value)
    if array.dtype.kind == "U":
        raise InputError("Batches of text labels would each be numbered differently. Give class numbers instead.")
    return array
