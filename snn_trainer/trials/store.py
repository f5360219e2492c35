"""Inputs kept trial after trial, without padding: as frames of values, as one still frame, or as spikes."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

if TYPE_CHECKING:
    import h5py


SPARSE = 0.125  # Spikes per step and channel up to which a list of spikes is the faster form.


class Store(ABC):
    """The inputs of N trials."""

    lengths: np.ndarray
    channels: int
    dtype: np.dtype  # What ``Trials.inputs`` comes as.
    frame_dtype: np.dtype  # What ``frames`` comes as.
    spikes: bool  # Whether the values count spikes.
    fits_byte: bool  # Whether they are counts of at most 255.
    has_frames = False  # Whether ``frames`` are at hand, and not made from positions.
    still = False  # Whether each trial holds one frame at all of its steps.

    @abstractmethod
    def frames(self, row: int) -> np.ndarray:
        """(length, F) values."""

    def first_frame(self, row: int) -> np.ndarray:
        return self.frames(row)[0]

    @abstractmethod
    def positions(self, row: int) -> np.ndarray:
        """``step * F + channel`` once for each spike, ascending."""

    @abstractmethod
    def digest(self, row: int) -> int:
        """64 bits that depend on a trial's values but not on how they are stored."""

    @property
    @abstractmethod
    def sparse(self) -> "Store | None":
        """These inputs in a form whose ``positions`` are at hand, if they are sparse counts."""

    @property
    def most_spikes(self) -> int:
        """The spikes of the fullest trial."""
        return max(len(self.positions(row)) for row in range(len(self.lengths)))

    @cached_property
    def capacity(self) -> int:
        """Room for the fullest trial, rounded up to 1 or 1.5 times a power of two so that sets share shapes."""
        most = max(self.most_spikes, 64)
        power = 1 << (most - 1).bit_length()
        return power * 3 // 4 if most <= power * 3 // 4 else power

    def sources(self, rows: np.ndarray) -> "list[tuple[Store, int]]":
        """Where each of these rows is kept."""
        return [(self, row) for row in rows.tolist()]

    def cut(self, spans: Sequence[tuple[int, int, int]]) -> "Store":
        """A copy that has a trial for each ``(row, first step, step after the last)``."""
        lengths = np.array([stop - first for _, first, stop in spans], np.int32)
        if not self.spikes or (self.fits_byte and self.sparse is None):
            frames = lru_cache(1)(self.frames)
            values = np.concatenate([frames(row)[first:stop] for row, first, stop in spans], dtype=self.frame_dtype)
            return Frames(values, lengths, self.dtype)
        positions = lru_cache(1)(self.positions)
        kept = []
        for row, first, stop in spans:
            edges = np.array([first, stop], np.int32) * self.channels
            low, high = positions(row).searchsorted(edges)
            kept.append(positions(row)[low:high] - edges[0])
        return Events.of(kept, lengths, self.channels, self.dtype)

    def _is_sparse(self, spikes: int) -> bool:
        return spikes <= SPARSE * int(self.lengths.sum()) * self.channels


class Packed(Store):
    """Inputs in one array: trial ``row`` is ``values[offsets[row]:offsets[row + 1]]``."""

    values: Any  # A NumPy array, or a data set in an open file.
    offsets: np.ndarray

    @abstractmethod
    def _nonzero(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Flat indices of the non-zero values, and those values."""

    def digest(self, row: int) -> int:
        where, values = self._nonzero(row)
        return zlib.crc32(where.astype("<i4").data) << 32 | zlib.crc32(values.astype("<f8").data)

    def _read(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]


class Frames(Packed):
    """``values`` is (sum of lengths, F); uint8 if the inputs are counts."""

    has_frames = True

    def __init__(self, values: "np.ndarray | h5py.Dataset", lengths: np.ndarray, dtype: DTypeLike) -> None:
        self.values = values
        self.lengths = lengths
        self.offsets = offsets_of(lengths)
        self.channels = int(values.shape[1])
        self.dtype = np.dtype(dtype)
        self.frame_dtype = values.dtype
        self.spikes = self.fits_byte = values.dtype == np.uint8

    def frames(self, row: int) -> np.ndarray:
        return self._read(row)

    def positions(self, row: int) -> np.ndarray:
        where, counts = self._nonzero(row)
        where = where.astype(np.int32)
        return np.repeat(where, counts) if counts.max(initial=0) > 1 else where

    def _nonzero(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        flat = self.frames(row).ravel()
        where = np.flatnonzero(flat != 0)  # Several times faster on bools than on numbers.
        return where, flat[where]

    @cached_property
    def sparse(self) -> Store | None:
        if not self.spikes or not self._is_sparse(np.count_nonzero(self.values)):
            return None
        if self.values.max() > 1 and not self._is_sparse(int(self.values.sum(dtype=np.int64))):
            return None
        return Events.of([self.positions(row) for row in range(len(self.lengths))], self.lengths, self.channels)


class Stills(Frames):
    """``values`` is (N, F). They are levels, such as an image's grey, even where they are whole numbers."""

    still = True

    def __init__(self, values: "np.ndarray | h5py.Dataset", lengths: np.ndarray, dtype: DTypeLike) -> None:
        super().__init__(values, lengths, dtype)
        self.offsets = np.arange(len(lengths) + 1)
        self.spikes = False

    def frames(self, row: int) -> np.ndarray:
        return np.broadcast_to(self._read(row), (self.lengths[row], self.channels))

    def first_frame(self, row: int) -> np.ndarray:
        return self._read(row)[0]


class Events(Packed):
    """``values`` holds every trial's spike positions."""

    spikes = True

    def __init__(
        self,
        values: "np.ndarray | h5py.Dataset",
        offsets: np.ndarray,
        lengths: np.ndarray,
        channels: int,
        fits_byte: bool,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.values = values
        self.offsets = offsets
        self.lengths = lengths
        self.channels = int(channels)
        self.fits_byte = fits_byte
        self.frame_dtype = np.dtype(np.uint8 if fits_byte else np.int32)
        self.dtype = self.frame_dtype if dtype is None else np.dtype(dtype)

    @staticmethod
    def of(
        positions: Sequence[np.ndarray], lengths: np.ndarray, channels: int, dtype: DTypeLike | None = None
    ) -> "Events":
        offsets = offsets_of([len(trial) for trial in positions])
        values = np.concatenate(positions, dtype=np.int32)
        return Events(values, offsets, lengths, channels, all(map(counts_fit_byte, positions)), dtype)

    def frames(self, row: int) -> np.ndarray:
        frames = np.zeros((self.lengths[row], self.channels), self.frame_dtype)
        np.add.at(frames.reshape(-1), self._read(row), frames.dtype.type(1))
        return frames

    def positions(self, row: int) -> np.ndarray:
        return self._read(row)

    def _nonzero(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        positions = self._read(row)
        firsts = np.flatnonzero(np.diff(positions, prepend=np.int32(-1)) != 0)
        return positions[firsts], np.diff(firsts, append=len(positions))

    @cached_property
    def sparse(self) -> Store | None:
        return self if self._is_sparse(int(self.offsets[-1])) else None

    @property
    def most_spikes(self) -> int:
        return int(np.diff(self.offsets).max())


class Gathered(Store):
    """Chosen rows of other stores, which are neither copied nor read."""

    def __init__(self, parts: Sequence[tuple[Store, np.ndarray]]) -> None:
        self._sources = [source for store, rows in parts for source in store.sources(rows)]
        self._stores = list(dict.fromkeys(store for store, _ in self._sources))
        self.lengths = np.concatenate([store.lengths[rows] for store, rows in parts])
        self.channels = self._stores[0].channels
        self.dtype = np.result_type(*{store.dtype for store in self._stores})
        self.frame_dtype = np.result_type(*{store.frame_dtype for store in self._stores})
        self.spikes = all(store.spikes for store in self._stores)
        self.fits_byte = all(store.fits_byte for store in self._stores)
        self.still = all(store.still for store in self._stores)

    def frames(self, row: int) -> np.ndarray:
        store, row = self._sources[row]
        return store.frames(row).astype(self.frame_dtype, copy=False)

    def first_frame(self, row: int) -> np.ndarray:
        store, row = self._sources[row]
        return store.first_frame(row).astype(self.frame_dtype, copy=False)

    def positions(self, row: int) -> np.ndarray:
        store, row = self._sources[row]
        return (store.sparse or store).positions(row)

    def digest(self, row: int) -> int:
        store, row = self._sources[row]
        return store.digest(row)

    @cached_property
    def sparse(self) -> Store | None:
        return self if all(store.sparse for store in self._stores) else None

    @property
    def most_spikes(self) -> int:
        return max((store.sparse or store).most_spikes for store in self._stores)

    def sources(self, rows: np.ndarray) -> list[tuple[Store, int]]:
        return [self._sources[row] for row in rows.tolist()]


def offsets_of(sizes: ArrayLike) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def counts_fit_byte(positions: np.ndarray) -> bool:
    """Whether none of these ascending positions comes more than 255 times."""
    return not (positions[255:] == positions[:-255]).any()


def as_counts(values: np.ndarray) -> np.ndarray | None:
    """``values`` as uint8 if all are whole numbers from 0 to 255."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return values.astype(np.uint8)
    counts = np.empty(values.shape, np.uint8)
    # Slabs stay in the cache between the cast and the comparison, and other data fail in the first one.
    slab = max(1, 2**16 * len(values) // values.size)
    with np.errstate(invalid="ignore"):
        for start in range(0, len(values), slab):
            part = slice(start, start + slab)
            counts[part] = values[part]
            if not (counts[part] == values[part]).all():
                return None
    return counts
