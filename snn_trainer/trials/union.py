"""Giving sessions with different units one common set of channels, or of targets, so that they can be joined."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..errors import InputError
from .columns import Columns
from .contents import Contents, target_count
from .limits import check_size
from .store import Frames, Store

Part = tuple[Contents, np.ndarray]  # Contents, and the rows that were chosen of them.


class Widened(Store):
    """Another store's inputs, with its channel i at ``places[i]`` among more channels. The others are silent."""

    def __init__(self, store: Store, places: np.ndarray, channels: int) -> None:
        self._store = store
        self._places = places.astype(np.int32)
        self.channels = channels
        self.lengths = store.lengths
        self.dtype, self.frame_dtype = store.dtype, store.frame_dtype
        self.spikes, self.fits_byte = store.spikes, store.fits_byte

    def frames(self, row: int) -> np.ndarray:
        frames = np.zeros((self.lengths[row], self.channels), self.frame_dtype)
        frames[:, self._places] = self._store.frames(row)
        return frames

    def positions(self, row: int) -> np.ndarray:
        step, channel = np.divmod((self._store.sparse or self._store).positions(row), self._store.channels)
        return np.sort(step * self.channels + self._places[channel])

    def digest(self, row: int) -> int:
        frames = self.frames(row)
        return Frames(frames, np.array([len(frames)]), self.dtype).digest(0)

    @cached_property
    def sparse(self) -> Store | None:
        return self if self._store.sparse else None

    @property
    def most_spikes(self) -> int:
        return (self._store.sparse or self._store).most_spikes


def united(parts: Sequence[Part], *, channels: bool, targets: bool, match: str | None) -> list[Part]:
    """The parts in one form. Each trial, and each channel or target that is united, is told its "session"."""
    contents = [data for data, _ in parts]
    infos = _alike([{"session": np.full(len(data.store.lengths), n)} | data.info for n, data in enumerate(contents)])
    contents = [replace(data, info=info) for data, info in zip(contents, infos, strict=True)]
    if channels:
        contents = _with_all_channels(contents, [rows for _, rows in parts], match)
    if targets:
        contents = _with_all_targets(contents, match)
    return [(data, rows) for data, (_, rows) in zip(contents, parts, strict=True)]


def stacked(tables: Sequence[Columns], sizes: Sequence[int]) -> Columns:
    """The rows of each session's table one after another, with a column "session" unless they have their own."""
    alike = _alike(
        [{"session": np.full(size, n)} | table for n, (table, size) in enumerate(zip(tables, sizes, strict=True))]
    )
    return {name: np.concatenate([table[name] for table in alike]) for name in alike[0]}


def _with_all_channels(contents: list[Contents], chosen: list[np.ndarray], match: str | None) -> list[Contents]:
    if any(data.image_shape for data in contents):
        raise InputError('channels="union" is for units, but these channels are the pixels of images.')
    sizes = [data.store.channels for data in contents]
    places, table = _places("channel_info", [data.channel_info for data in contents], sizes, match)
    widened = []
    for data, rows, own in zip(contents, chosen, places, strict=True):
        store = Widened(data.store, own, len(table["session"]))
        origins = data.origins if data.may_overlap(rows) else None
        widened.append(replace(data, store=store, channel_info=table, inherited=origins))
    return widened


def _with_all_targets(contents: list[Contents], match: str | None) -> list[Contents]:
    sizes = [target_count(data.targets, data.per_step) for data in contents]
    if not all(sizes):
        raise InputError(
            'targets="union" leaves what a session did not record as NaN, so it needs float targets. '
            "Convert counts with .astype(float)."
        )
    places, table = _places("target_info", [data.target_info for data in contents], sizes, match)
    count = len(table["session"])

    def spread(values: np.ndarray, own: np.ndarray, rest: float) -> np.ndarray:
        check_size("The targets", (*values.shape[:-1], count), values.dtype)
        wide = np.full((*values.shape[:-1], count), rest, values.dtype)
        wide[..., own] = values
        return wide

    found = []
    for data, own in zip(contents, places, strict=True):
        given = np.asarray(data.targets)
        targets = spread(given.reshape(*given.shape[: 1 + data.per_step], -1), own, np.nan)
        mask = data.mask if data.mask is None or data.mask.ndim == 2 else spread(data.mask, own, 0)
        found.append(replace(data, targets=targets, mask=mask, target_info=table))
    return found


def _places(
    argument: str, tables: list[Columns], sizes: list[int], match: str | None
) -> tuple[list[np.ndarray], Columns]:
    """Where each session's channels or targets go among all of them, and the table of all."""
    table = stacked(tables, sizes)
    place = np.arange(sum(sizes))
    if match is not None:
        for number, own in enumerate(tables):
            if match not in own:
                raise InputError(f"match={match!r} is no column of part {number}'s {argument}, which has {list(own)}.")
            if len(np.unique(own[match])) < len(own[match]):
                raise InputError(f"match={match!r} must tell units apart, but it repeats a value in part {number}.")
        _, firsts, same = np.unique(table[match], return_index=True, return_inverse=True, equal_nan=False)
        place = firsts.argsort().argsort()[same]
        table = {name: column[np.sort(firsts)] for name, column in table.items()}
    return np.split(place, np.cumsum(sizes)[:-1]), table


def _alike(tables: list[Columns]) -> list[Columns]:
    """Each table with every column that any has, missing where it had none, and as text if any has it so."""
    alike: list[Columns] = [{} for _ in tables]
    for name in dict.fromkeys(name for table in tables for name in table):
        given = [table[name] for table in tables if name in table]
        is_text = any(column.dtype.kind == "U" for column in given)
        for table, new in zip(tables, alike, strict=True):
            shape = (len(table["session"]), *given[0].shape[1:])
            column = table[name] if name in table else np.full(shape, "" if is_text else np.nan)
            new[name] = column.astype(str) if is_text else column
    return alike
