"""The Spiking Heidelberg Digits (SHD) and Spiking Speech Commands (SSC) of Cramer et al."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, whole_number
from ..trials import Trials
from ..trials.binning import Bins, bin_width, through_last_spike
from ..trials.clocks import likely_unit
from ..trials.contents import around
from ..trials.core import from_contents
from ..trials.hdf5 import require_filters, whole
from ..trials.limits import MAX_BINS, check_size
from ..trials.storage import PathLike, is_hdf5
from ..trials.store import Events
from .nwb import opened
from .table import as_cells

if TYPE_CHECKING:
    import h5py


_CHANNELS = 700
_LONGEST = 60  # Seconds. The recordings last under two.
_PART = 512


def read_heidelberg(
    path: PathLike, *, dt: float, pool: int = 1, min_steps: int = 1, out: PathLike | None = None
) -> Trials:
    """Bin an SHD or SSC file. Each trial ends with the bin of its last spike.

    Args:
        path: the HDF5 file, with ``spikes/times`` in seconds, ``spikes/units`` and ``labels``.
        dt: milliseconds in a step.
        pool: add up this many neighbouring channels: 5 turns the 700 into 140.
        min_steps: lengthen shorter trials to this with silence.
        out: also save the trials here. A ``.h5`` file is written and then read in part, so it may exceed memory.

    Returns:
        Trials of (T, N, 700 / pool) counts and (N,) classes. ``info`` has each recording's ``id`` and ``speaker``.

    Example:
        >>> import h5py, numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with h5py.File(f"{folder}/shd.h5", "w") as file:  # One recording of two spikes.
        ...         file["labels"] = [7]
        ...         for name, row in {"times": np.array([0.001, 0.018]), "units": np.array([3, 699])}.items():
        ...             file.create_dataset(f"spikes/{name}", (1,), h5py.vlen_dtype(row.dtype))[0] = row
        ...     read_heidelberg(f"{folder}/shd.h5", dt=4, pool=5)
        Trials(1 trial, 5 steps of 4 ms, 140 channels, integer targets)
    """
    dt = bin_width(dt)
    pool = whole_number("pool", pool)
    min_steps = whole_number("min_steps", min_steps)
    if pool > _CHANNELS or min_steps > MAX_BINS:
        raise InputError(f"pool is at most {_CHANNELS}, and min_steps at most {MAX_BINS:,}.")
    if out is not None and Path(out).resolve() == Path(path).resolve():
        raise InputError(f"{out} is the file being read. Write to another.")
    streamed = out is not None and is_hdf5(out)
    with opened(Path(path)) as file:
        if not is_heidelberg(file):
            raise InputError("an SHD or SSC file has spikes/times, spikes/units and labels, and this has not.")
        labels = whole(file["labels"])
        if (
            labels.dtype.kind not in "iu"
            or not labels.shape == file["spikes/times"].shape == file["spikes/units"].shape
        ):
            raise InputError("spikes/times, spikes/units and labels should each have one entry a recording.")
        if labels.ndim != 1 or len(labels) == 0:
            raise InputError("it holds no list of recordings.")
        classes = list(as_cells(whole(file["extra/keys"]))) if "extra/keys" in file else None
        info = {"id": np.arange(len(labels))}
        if "extra/speaker" in file and file["extra/speaker"].shape == labels.shape:
            info["speaker"] = as_cells(whole(file["extra/speaker"]))

        def as_trials(store: Events, first: int) -> Trials:
            rows = slice(first, first + len(store.lengths))
            known: dict[str, Any] = {
                "targets": labels[rows],
                "info": {name: column[rows] for name, column in info.items()},
            }
            return from_contents(around(store, int(store.lengths.max()), dt=dt, classes=classes, **known))

        parts = _parts(file, dt, pool, min_steps)
        if out is not None and streamed:
            return Trials.save_parts(out, (as_trials(part, number * _PART) for number, part in enumerate(parts)))
        trials = as_trials(_joined(parts, len(labels)), 0)
    if out is not None:
        trials.save(out)
    return trials


def is_heidelberg(file: "h5py.File") -> bool:
    return all(name in file for name in ("spikes/times", "spikes/units", "labels"))


def _parts(file: "h5py.File", dt: float, pool: int, min_steps: int) -> Iterator[Events]:
    channels = -(-_CHANNELS // pool)
    for name in ("times", "units"):
        require_filters(file["spikes"][name])
    for first in range(0, len(file["labels"]), _PART):
        # The files hold float16, in which scaling to steps would round.
        times = [np.asarray(x, np.float64) for x in file["spikes/times"][first : first + _PART]]
        units = [np.asarray(x, np.int64) for x in file["spikes/units"][first : first + _PART]]
        for trial, (at, unit) in enumerate(zip(times, units, strict=True), first):
            if at.ndim != 1 or at.shape != unit.shape or not ((at >= 0) & (unit >= 0) & (unit < _CHANNELS)).all():
                raise InputError(
                    f"recording {trial} needs a time from 0 on and a unit below {_CHANNELS} for each spike."
                )
        start = np.zeros(len(times))
        last = np.array([at.max(initial=0) for at in times])
        if last.max() > _LONGEST:
            unit_of_time = likely_unit(min(last.max(), 1e9))
            raise InputError(f"times should be seconds but reach {last.max():g}; they look to be in {unit_of_time}.")
        bins = Bins(start, np.maximum(through_last_spike(start, last, dt), min_steps * dt / 1000), dt, channels)
        positions = [np.sort(bins.positions(trial, at, units[trial] // pool)) for trial, at in enumerate(times)]
        yield Events.of(positions, bins.lengths, channels)


def _joined(parts: Iterator[Events], trials: int) -> Events:
    kept: list[Events] = []
    for part in parts:
        kept.append(part)
        spikes = sum(len(x.values) for x in kept)
        read = sum(len(x.lengths) for x in kept)
        check_size("All spikes", (spikes * trials // read,), np.int32, "Give out= a .h5 file, which is read in part.")
    positions = [part.positions(row) for part in kept for row in range(len(part.lengths))]
    return Events.of(positions, np.concatenate([part.lengths for part in kept]), kept[0].channels)
