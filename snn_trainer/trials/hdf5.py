"""The large trials file: HDF5, with inputs stored trial after trial and read only when a batch needs them."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, require
from .checks import as_text, checked_lengths
from .contents import Contents, around, checked_dt
from .inputs import check_finite
from .joining import Labels
from .limits import check_cells, check_size
from .npz import FORMAT, check_format, format_for
from .store import Events, Frames, Packed, Stills, Store, counts_fit_byte

if TYPE_CHECKING:
    import h5py
    from _typeshed import ReadableBuffer


_KIND = "snn_trainer.trials"
_CHUNK_BYTES = 2**18
_TRIALS_A_WRITE = 64
_ATTRIBUTES = ("dt", "per_step", "image_shape", "continuous")
_ARRAYS = ("targets", "mask", "classes", "starts", "origins")
_TABLES = ("info", "channel_info", "target_info")


class _QuietFile(io.FileIO):
    """A file that keeps its errors for later, because HDF5 crashes the process when it closes after a failed write."""

    error: OSError | None = None

    def write(self, data: "ReadableBuffer", /) -> int:
        left = whole_view = memoryview(data).cast("B")
        with self._keeping_errors():
            while left and self.error is None:
                left = left[super().write(left) :]
        return len(whole_view)

    def truncate(self, size: int | None = None, /) -> int:
        with self._keeping_errors():
            super().truncate(size)
        return size or 0

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


def write(path: Path, parts: Iterable[tuple[Contents, np.ndarray]]) -> None:
    """Write the chosen rows of each part, holding one part's inputs at a time."""
    with _QuietFile(path, "w+") as disk:
        try:
            _write(disk, parts)
        finally:
            disk.check()


def _write(disk: _QuietFile, parts: Iterable[tuple[Contents, np.ndarray]]) -> None:
    h5py = require("h5py", "hdf5")
    labels = Labels()
    sizes = [0]
    digests: list[int] = []
    fits_byte = True
    dtypes = set()
    with h5py.File(disk, "w") as file:
        for data, rows in parts:
            labels.add(data, rows)
            store = data.store
            if not len(file):
                as_events = (
                    store.sparse is not None or (store.spikes and not store.fits_byte) or isinstance(store, Events)
                )
                values = _create_values(file, store, rows, as_events)
                are_still = store.still
            if are_still and not store.still:
                raise InputError("The first part's inputs are still, but a later part's are not. Put that one first.")
            if not (store.spikes if as_events else np.can_cast(store.frame_dtype, values.dtype)):
                raise InputError(
                    f"The first part's inputs are {'spike counts' if as_events else values.dtype}, but a later part "
                    f"has other values, of type {store.dtype}. All parts need the same kind."
                )
            fits_byte &= store.fits_byte
            dtypes.add(store.dtype)
            source = (store.sparse or store).positions if as_events else store.frames
            for start in range(0, len(rows), _TRIALS_A_WRITE):
                some = rows[start : start + _TRIALS_A_WRITE].tolist()
                trials = [store.first_frame(row)[None] if are_still else source(row) for row in some]
                sizes += map(len, trials)
                digests += map(store.digest, some)
                block = np.concatenate(trials)
                end = len(values)
                values.resize(end + len(block), axis=0)
                values[end:] = block
                disk.check()
        joined = labels.joined()
        _write_labels(file, joined)
        file.attrs.update(kind=_KIND, format=format_for(joined["mask"], are_still), still=are_still)
        file.attrs.update(steps=labels.steps, channels=store.channels)
        file.attrs.update(fits_byte=fits_byte, dtype=np.result_type(*dtypes).name)
        file["lengths"] = np.concatenate(labels.lengths)
        file["offsets"] = np.cumsum(sizes, dtype=np.int64)
        file["digests"] = np.array(digests, np.uint64)


def _create_values(file: "h5py.File", store: Store, rows: np.ndarray, as_events: bool) -> Any:
    name, each, dtype = ("positions", (), np.int32) if as_events else ("frames", (store.channels,), store.frame_dtype)
    size = len(rows) if store.still else int(store.lengths[rows].sum())
    if as_events:
        size = len(rows) * (store.sparse or store).most_spikes
    # A small set gets one small chunk, and so a small file.
    chunk = min(max(1, _CHUNK_BYTES // np.empty(each, dtype).nbytes), max(size, 256))
    return file.create_dataset(name, (0, *each), dtype, maxshape=(None, *each), chunks=(chunk, *each))


def _write_labels(file: "h5py.File", labels: dict[str, Any]) -> None:
    def stored(values: ArrayLike) -> np.ndarray:
        array = np.asarray(values)
        return array.astype(require("h5py", "hdf5").string_dtype()) if array.dtype.kind == "U" else array

    file.attrs.update({name: labels[name] for name in _ATTRIBUTES if labels[name] is not None})
    for name in _ARRAYS:
        if labels[name] is not None:
            file[name] = stored(labels[name])
    for name, at in labels["events"].items():
        file[f"events/{name}"] = at
    for table in _TABLES:
        if labels[table]:
            group = file.create_group(table, track_order=True)
            for name, column in labels[table].items():
                group[quote(name, safe=" ")] = stored(column)


def _read_labels(file: "h5py.File") -> dict[str, Any]:
    def loaded(dataset: "h5py.Dataset") -> np.ndarray:
        array = whole(dataset)
        return as_text(array.astype(bytes)) if array.dtype == object else array

    labels = {name: file.attrs[name] for name in _ATTRIBUTES if name in file.attrs}
    labels |= {name: loaded(file[name]) for name in _ARRAYS if name in file}
    labels["events"] = {name: whole(at) for name, at in file["events"].items()}
    for table in _TABLES:
        labels[table] = {unquote(name): loaded(column) for name, column in file.get(table, {}).items()}
    return labels | {"dt": checked_dt(labels.get("dt")), "per_step": bool(labels["per_step"])}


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


def whole(dataset: "h5py.Dataset") -> np.ndarray:
    """A data set's values, if their size is within the limit."""
    check_size(dataset.name, dataset.shape, dataset.dtype)
    require_filters(dataset)
    return np.asarray(dataset[()])


def require_filters(dataset: "h5py.Dataset") -> None:
    """Load the filters that a data set was compressed with, or say which is missing."""
    if dataset.chunks is None:
        return
    is_available = require("h5py", "hdf5").h5z.filter_avail
    settings = dataset.id.get_create_plist()
    for number, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not is_available(number):
            with suppress(ImportError):
                import_module("hdf5plugin")  # Importing it registers its filters.
        if not is_available(number):
            known_as = f" ({name.decode(errors='replace').partition(';')[0]})" if name else ""
            raise InputError(
                f"{dataset.name} is compressed with the HDF5 filter {number}{known_as}, which is not installed. "
                "For Zstd, Blosc, LZ4 and most others: pip install hdf5plugin"
            )


def _contents(file: "h5py.File") -> Contents:
    attrs = file.attrs
    steps = int(attrs["steps"])
    channels = int(attrs["channels"])
    check_cells(steps, channels)
    labels = _read_labels(file)
    offsets = whole(file["offsets"]).astype(np.int64)
    lengths = whole(file["lengths"])
    lengths = checked_lengths(lengths, len(lengths), steps, labels["dt"])
    store: _StoredEvents | _StoredFrames
    if "positions" in file:
        store = _StoredEvents(file["positions"], offsets, lengths, channels, bool(attrs["fits_byte"]), attrs["dtype"])
        sound = store.values.ndim == 1 and store.values.dtype == np.int32
    else:
        store = (_StoredStills if attrs.get("still") else _StoredFrames)(file["frames"], lengths, attrs["dtype"])
        sound = store.values.shape[1:] == (channels,) and store.values.dtype.kind in "iuf"
    require_filters(store.values)
    store.digests = whole(file["digests"])
    sizes = np.diff(store.offsets)
    sound &= len(sizes) == len(lengths) == len(store.digests) > 0 and channels > 0 and store.offsets[0] == 0
    if not sound or sizes.min() < 0 or store.offsets[-1] != len(store.values):
        raise ValueError("its inputs do not match its index")
    check_size("One trial", (int(sizes.max()), *store.values.shape[1:]), store.values.dtype)
    return around(store, steps, **labels)


class _Stored(Packed):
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


class _StoredStills(_StoredFrames, Stills):
    pass
