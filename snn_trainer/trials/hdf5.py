"""The large trials file: HDF5, with inputs stored trial after trial and read only when a batch needs them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, require
from .checks import checked_lengths
from .contents import Contents, around, checked_dt
from .inputs import check_finite
from .joining import Labels
from .limits import check_cells, check_size
from .npz import check_format
from .store import Events, Frames, Store, counts_fit_byte

FORMAT = 1
_KIND = "snn_trainer.trials"
_CHUNK_BYTES = 2**18
_TRIALS_A_WRITE = 64


def write(path: Path, parts: Iterable[tuple[Contents, np.ndarray]]) -> None:
    """Write the chosen rows of each part, holding one part's inputs at a time."""
    h5py = require("h5py", "hdf5")
    labels, sizes = Labels(), [0]
    digests: list[int] = []
    fits_byte, dtypes = True, set()
    with h5py.File(path, "w") as file:
        for data, rows in parts:
            labels.add(data, rows)
            store = data.store
            if not len(file):
                as_events = isinstance(store, Events) or store.sparse is not None
                values = _create_values(file, store, as_events)
            if not (store.spikes if as_events else _fits(store, values.dtype)):
                raise InputError(
                    f"The first part's inputs are {'spike counts' if as_events else values.dtype}, but a later part "
                    f"has other values, of type {store.dtype}. All parts need the same kind."
                )
            fits_byte &= store.fits_byte
            dtypes.add(store.dtype)
            source = (store.sparse or store).positions if as_events else store.frames
            for start in range(0, len(rows), _TRIALS_A_WRITE):
                some = rows[start : start + _TRIALS_A_WRITE].tolist()
                trials = [source(row) for row in some]
                sizes += map(len, trials)
                digests += map(store.digest, some)
                block, end = np.concatenate(trials), len(values)
                values.resize(end + len(block), axis=0)
                values[end:] = block
        joined = labels.joined()
        file.attrs.update(kind=_KIND, format=FORMAT, steps=labels.steps, channels=store.channels)
        file.attrs.update(per_step=data.per_step, fits_byte=fits_byte, dtype=np.result_type(*dtypes).name)
        if data.dt is not None:
            file.attrs["dt"] = data.dt
        if data.classes is not None:
            file.create_dataset("classes", data=data.classes, dtype=h5py.string_dtype())
        file["offsets"], file["digests"] = np.cumsum(sizes, dtype=np.int64), np.array(digests, np.uint64)
        for name, array in joined.items():
            file[name] = array


def _create_values(file: Any, store: Store, as_events: bool) -> Any:
    name, each, dtype = ("positions", (), np.int32) if as_events else ("frames", (store.channels,), store.values.dtype)
    rows = max(1, _CHUNK_BYTES // np.empty(each, dtype).nbytes)
    # A small set gets one small chunk, and so a small file.
    rows = min(rows, max(len(store.values), 256))
    return file.create_dataset(name, (0, *each), dtype, maxshape=(None, *each), chunks=(rows, *each))


def _fits(store: Store, dtype: np.dtype) -> bool:
    return np.can_cast(np.uint8 if store.fits_byte else store.dtype, dtype)


def read(path: Path) -> Contents:
    file = open_file(path)
    try:
        if str(file.attrs.get("kind")) != _KIND:
            hint = "Make one from an NWB, SHD or SSC file with snn-trainer convert."
            raise InputError(f"this HDF5 file is not a trials file; it holds {', '.join(file) or 'nothing'}. {hint}")
        check_format(np.asarray(file.attrs["format"]).tolist(), FORMAT)
        return _contents(file)
    except BaseException as error:
        file.close()
        if isinstance(error, KeyError | OSError | TypeError | ValueError | RuntimeError) and not isinstance(
            error, InputError
        ):
            raise InputError(f"this trials file is damaged ({error}).") from None
        raise


def open_file(path: Path) -> Any:
    try:
        # With no chunk cache HDF5 reads just the bytes asked for, not the whole chunks around them.
        return require("h5py", "hdf5").File(path, "r", rdcc_nbytes=0)
    except OSError as error:
        raise InputError(
            f"this is not a whole HDF5 file; it may be truncated or of another format ({error})."
        ) from None


def whole(dataset: Any) -> np.ndarray:
    """A data set's values, if their size is within the limit."""
    check_size(dataset.name, dataset.shape, dataset.dtype)
    return np.asarray(dataset[()])


def _contents(file: Any) -> Contents:
    attrs = file.attrs
    steps, channels, dt = int(attrs["steps"]), int(attrs["channels"]), checked_dt(attrs.get("dt"))
    check_cells(steps, channels)
    lengths, offsets = whole(file["lengths"]), whole(file["offsets"]).astype(np.int64)
    lengths = checked_lengths(lengths, len(lengths), steps, dt)
    store: _StoredEvents | _StoredFrames
    if "positions" in file:
        store = _StoredEvents(file["positions"], offsets, lengths, channels, bool(attrs["fits_byte"]), attrs["dtype"])
        sound = store.values.ndim == 1 and store.values.dtype == np.int32
    else:
        store = _StoredFrames(file["frames"], lengths, attrs["dtype"])
        sound = store.values.shape[1:] == (channels,) and store.values.dtype.kind in "iuf"
    store.digests, sizes = whole(file["digests"]), np.diff(store.offsets)
    sound &= len(sizes) == len(lengths) == len(store.digests) > 0 and channels > 0 and store.offsets[0] == 0
    if not sound or sizes.min() < 0 or store.offsets[-1] != len(store.values):
        raise ValueError("its inputs do not match its index")
    check_size("One trial", (int(sizes.max()), *store.values.shape[1:]), store.values.dtype)
    optional: dict[str, Any] = {name: whole(file[name]) for name in ("targets", "mask", "classes") if name in file}
    events = {name: whole(file["events"][name]) for name in file["events"]}
    return around(store, steps, dt=dt, events=events, per_step=bool(attrs["per_step"]), **optional)


class _Stored(Store):
    """Inputs that stay in their file. They are checked as they are read, since kernels trust them."""

    digests: np.ndarray

    def digest(self, row: int) -> int:
        return int(self.digests[row])

    def _read(self, row: int) -> np.ndarray:
        try:
            values = super()._read(row)
            self._check(values, row)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.values.file.filename} is damaged at trial {row}: {error}") from None
        return values

    def _check(self, values: np.ndarray, row: int) -> None:
        raise NotImplementedError


class _StoredEvents(_Stored, Events):
    def _check(self, values: np.ndarray, row: int) -> None:
        if len(values) and (values[0] < 0 or values[-1] >= self.lengths[row] * self.channels):
            raise ValueError("a spike lies outside the trial.")
        if (values[1:] < values[:-1]).any() or (self.fits_byte and not counts_fit_byte(values)):
            raise ValueError("its spikes are out of order or repeated.")


class _StoredFrames(_Stored, Frames):
    @property
    def sparse(self) -> None:  # Sparse counts would have been stored as events.
        return None

    def _check(self, values: np.ndarray, row: int) -> None:
        check_finite(values, np.zeros(1, int), row)
