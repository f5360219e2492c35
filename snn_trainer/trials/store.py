"""Inputs kept trial after trial, without padding: as frames of values, or as a list of spikes."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

SPARSE = 0.125  # Spikes per step and channel up to which a list of spikes is the faster form.


class Store(ABC):
    """The inputs of N trials. Trial ``row`` is ``values[offsets[row]:offsets[row + 1]]``."""

    values: Any  # A NumPy array, or a data set in an open file.
    offsets: np.ndarray
    lengths: np.ndarray
    channels: int
    dtype: np.dtype  # What ``Trials.inputs`` comes as.
    spikes: bool  # Whether the values count spikes.
    fits_byte: bool  # Whether they are counts of at most 255.

    @abstractmethod
    def frames(self, row: int) -> np.ndarray:
        """(length, F) values."""

    @abstractmethod
    def positions(self, row: int) -> np.ndarray:
        """``step * F + channel`` once for each spike, ascending."""

    @abstractmethod
    def _nonzero(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Flat indices of the non-zero values, and those values."""

    @property
    @abstractmethod
    def sparse(self) -> "Events | None":
        """These inputs as events, if they are sparse counts."""

    def digest(self, row: int) -> int:
        """64 bits that depend on a trial's values but not on how they are stored."""
        where, values = self._nonzero(row)
        return zlib.crc32(where.astype("<i4").data) << 32 | zlib.crc32(values.astype("<f8").data)

    def _read(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def _is_sparse(self, spikes: int) -> bool:
        return spikes <= SPARSE * int(self.lengths.sum()) * self.channels


class Frames(Store):
    """``values`` is (sum of lengths, F); uint8 if the inputs are counts."""

    def __init__(self, values: Any, lengths: np.ndarray, dtype: Any) -> None:
        self.values, self.lengths, self.offsets = values, lengths, offsets_of(lengths)
        self.channels, self.dtype = int(values.shape[1]), np.dtype(dtype)
        self.spikes = self.fits_byte = values.dtype == np.uint8

    def frames(self, row: int) -> np.ndarray:
        return self._read(row)

    def positions(self, row: int) -> np.ndarray:
        where, counts = self._nonzero(row)
        where = where.astype(np.int32)
        return np.repeat(where, counts) if counts.max(initial=0) > 1 else where

    def _nonzero(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        flat = self._read(row).ravel()
        where = np.flatnonzero(flat != 0)  # Several times faster on bools than on numbers.
        return where, flat[where]

    @cached_property
    def sparse(self) -> "Events | None":
        if not self.spikes or not self._is_sparse(np.count_nonzero(self.values)):
            return None
        if self.values.max() > 1 and not self._is_sparse(int(self.values.sum(dtype=np.int64))):
            return None
        return Events.of([self.positions(row) for row in range(len(self.lengths))], self.lengths, self.channels)


class Events(Store):
    """``values`` holds every trial's spike positions."""

    spikes = True

    def __init__(
        self, values: Any, offsets: np.ndarray, lengths: np.ndarray, channels: int, fits_byte: bool, dtype: Any = None
    ) -> None:
        self.values, self.offsets, self.lengths = values, offsets, lengths
        self.channels, self.fits_byte = int(channels), fits_byte
        self.dtype = np.dtype(dtype or (np.uint8 if fits_byte else np.int32))

    @staticmethod
    def of(positions: Sequence[np.ndarray], lengths: np.ndarray, channels: int) -> "Events":
        offsets = offsets_of([len(trial) for trial in positions])
        values = np.concatenate(positions, dtype=np.int32)
        return Events(values, offsets, lengths, channels, all(map(counts_fit_byte, positions)))

    def frames(self, row: int) -> np.ndarray:
        frames = np.zeros((self.lengths[row], self.channels), np.uint8 if self.fits_byte else np.int32)
        np.add.at(frames.reshape(-1), self._read(row), frames.dtype.type(1))
        return frames

    def positions(self, row: int) -> np.ndarray:
        return self._read(row)

    def _nonzero(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        positions = self._read(row)
        firsts = np.flatnonzero(np.diff(positions, prepend=np.int32(-1)) != 0)
        return positions[firsts], np.diff(firsts, append=len(positions))

    @cached_property
    def sparse(self) -> "Events | None":
        return self if self._is_sparse(int(self.offsets[-1])) else None

    @cached_property
    def capacity(self) -> int:
        """Room for the fullest trial, rounded up to 1 or 1.5 times a power of two so that sets share shapes."""
        most = max(int(np.diff(self.offsets).max()), 64)
        power = 1 << (most - 1).bit_length()
        return power * 3 // 4 if most <= power * 3 // 4 else power


def offsets_of(sizes: Any) -> np.ndarray:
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
