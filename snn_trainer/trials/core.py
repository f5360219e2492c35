"""The ``Trials`` class."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from ..files import atomic
from . import hdf5, npz, spike_times, splits
from .augment import Augment
from .checks import as_array
from .contents import Contents, from_arrays
from .fingerprint import fingerprint
from .limits import check_size
from .records import arguments_of
from .storage import PathLike, is_hdf5, reading

if TYPE_CHECKING:
    from ..batch import Batch


class _NoSuchTrialError(InputError, IndexError):
    pass


class Trials:
    """N trials of up to T steps on F channels, checked once and never changed.

    Args:
        inputs: (T, N, F), or a list of one (T_i, F) array a trial.
        targets: (N,), (N, K), (T, N) or (T, N, K); with a list of inputs, also a list of (T_i,) or (T_i, K).
            Integers and text are classes, floats are values to regress. None for trials without labels.
        onsets: (N,) the step at which each trial's default window opens. 0 if not given.
        lengths: (N,) the steps that each trial has; whatever lies past them is ignored. T if not given.
        dt: milliseconds in a step. If not given, the network's is taken.
        events: further (N,) step indices by name, for windows such as ``between("onset", "go")``.
        mask: bool (T, N), False on steps that have no label.
        batch_first: inputs are (N, T, F); per-step targets and the mask may then start with (N, T) too.
        classes: the names of classes 0, 1, ... Text targets are numbered in this order, else in sorted order.

    Example:
        >>> trials = Trials(np.zeros((50, 3, 8)), ["left", "right", "left"], onsets=[10, 25, 12], dt=4.0)
        >>> trials[1:]
        Trials(2 trials, 50 steps of 4 ms, 8 channels, classes left, right)
    """

    __slots__ = ("__weakref__", "_data", "_rows")
    _data: Contents
    _rows: np.ndarray

    def __init__(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        onsets: Any = None,
        lengths: Any = None,
        dt: float | None = None,
        events: Mapping[str, Any] | None = None,
        mask: Any = None,
        batch_first: bool = False,
        classes: Sequence[str] | None = None,
    ) -> None:
        self._data = from_arrays(
            inputs, targets=targets, onsets=onsets, lengths=lengths, dt=dt, events=events, mask=mask,
            batch_first=batch_first, classes=classes,
        )  # fmt: skip
        self._rows = np.arange(len(self._data.store.lengths))

    @classmethod
    def _of(cls, data: Contents, rows: np.ndarray | None = None) -> "Trials":
        trials = cls.__new__(cls)
        trials._data, trials._rows = data, np.arange(len(data.store.lengths)) if rows is None else rows
        return trials

    @classmethod
    def from_spike_times(
        cls,
        spikes: Any,
        targets: Any = None,
        *,
        dt: float,
        start: Any = 0,
        stop: Any = None,
        onset: Any = None,
        events: Mapping[str, Any] | None = None,
        time_unit: str | None = None,
        channels: int | None = None,
        classes: Sequence[str] | None = None,
    ) -> "Trials":
        """Count spikes in half-open bins of ``dt`` milliseconds from each trial's start.

        Args:
            spikes: ``spikes[trial][unit]`` is a list of times in any order. An Awkward Array may instead hold
                a list of ``{"unit", "time"}`` records a trial, with units numbered from 0.
            start, stop, onset, events: times on the spikes' clock, each one number or one a trial. Without
                ``stop`` a trial ends with the bin of its last spike.
            time_unit: "s" (the default), "ms", "us", or a sampling rate such as "30kHz".
            channels: the number of units, where records do not show it.
        """
        data = spike_times.from_spike_times(
            spikes, targets=targets, dt=dt, start=start, stop=stop, onset=onset, events=events, time_unit=time_unit,
            channels=channels, classes=classes,
        )  # fmt: skip
        return cls._of(data)

    @classmethod
    def from_awkward(cls, records: Any, **arguments: Any) -> "Trials":
        """Trials from an Awkward Array with one record a trial.

        It takes the arguments of ``from_spike_times`` if there are ``spikes``, else those of ``Trials``. Data are
        read from the field of the argument's name, or from the one you name:
        ``Trials.from_awkward(records, spikes="units", targets="choice", onset="cue", stop=1.5, dt=10)``.
        """
        arguments = arguments_of(records, arguments)
        return cls.from_spike_times(**arguments) if "spikes" in arguments else cls(**arguments)

    @classmethod
    def load(cls, path: PathLike) -> "Trials":
        """Read a ``.npz`` file, or open a ``.h5`` file, whose inputs stay on disk until a batch needs them."""
        read = hdf5.read if is_hdf5(path) else npz.read
        with reading(path) as file:
            return cls._of(read(file))

    def save(self, path: PathLike) -> None:
        """Write a dense ``.npz`` or, for large sets, a ``.h5``. A failure leaves no part of the file."""
        if is_hdf5(path):
            with atomic(path) as scratch:
                hdf5.write(scratch, [(self._data, self._rows)])
            return
        names = ("inputs", "targets", "onsets", "lengths", "dt", "mask", "classes", "per_step")
        events = {f"event_{name}": at for name, at in self.events.items() if name != "onset"}
        with atomic(path) as scratch:
            npz.write(scratch, {name: getattr(self, name) for name in names} | events)

    @classmethod
    def save_parts(cls, path: PathLike, parts: Iterable["Trials"]) -> "Trials":
        """Join sets of trials into one ``.h5`` file and open it. From a generator, one part is in memory at a time."""
        if not is_hdf5(path):
            raise InputError(f"{path}: parts are saved to a .h5 file.")

        def unpacked(part: Any) -> tuple[Contents, np.ndarray]:
            if not isinstance(part, Trials):
                raise InputError(f"Each part must be a Trials, not a {type(part).__name__}.")
            return part._data, part._rows

        with atomic(path) as scratch:
            hdf5.write(scratch, map(unpacked, parts))
        return cls.load(path)

    @property
    def inputs(self) -> np.ndarray:
        """Dense (T, N, F), zero past each trial's length. Built anew on each request, up to 2 GiB."""
        store, shape = self._data.store, (self.steps, len(self), self.channels)
        check_size("Dense inputs", shape, store.dtype, "Take fewer trials or wider bins, or save as .h5.")
        inputs = np.zeros(shape, store.dtype)
        for trial, row in enumerate(self._rows.tolist()):
            inputs[: store.lengths[row], trial] = store.frames(row)
        return _frozen(inputs)

    @property
    def targets(self) -> np.ndarray | None:
        """int32 classes or floats, time first if ``per_step``; None for trials without labels."""
        targets = self._data.targets
        return None if targets is None else _frozen(targets.take(self._rows, int(self.per_step)))

    @property
    def onsets(self) -> np.ndarray:
        return _frozen(self._data.events["onset"][self._rows])

    @property
    def lengths(self) -> np.ndarray:
        return _frozen(self._data.store.lengths[self._rows])

    @property
    def events(self) -> dict[str, np.ndarray]:
        """Each event's (N,) steps, ``"onset"`` among them."""
        return {name: _frozen(at[self._rows]) for name, at in self._data.events.items()}

    @property
    def mask(self) -> np.ndarray | None:
        return None if self._data.mask is None else _frozen(self._data.mask.take(self._rows, 1))

    @property
    def dt(self) -> float | None:
        return self._data.dt

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self._data.classes

    @property
    def per_step(self) -> bool:
        """Whether the targets start with (T, N)."""
        return self._data.per_step

    @property
    def steps(self) -> int:
        """T. A selection of trials keeps the T of the set it came from."""
        return self._data.steps

    @property
    def channels(self) -> int:
        return self._data.store.channels

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: Any) -> "Trials":
        """The trials chosen by an index, a slice, indices or a bool mask. No inputs are copied or read."""
        if not isinstance(which, slice):
            index = as_array("The index", which)
            if isinstance(which, tuple) or index.ndim > 1 or (index.size and index.dtype.kind not in "biu"):
                raise InputError(f"Choose trials by an index, a slice, indices or a bool mask, not by {which!r}.")
            which = np.atleast_1d(index) if index.size else slice(0)
        try:
            rows = self._rows[which]
        except IndexError as error:
            raise _NoSuchTrialError(f"There are {len(self)} trials: {error}.") from None
        if len(rows) == 0:
            raise InputError(f"That choice leaves none of the {len(self)} trials.")
        return self._of(self._data, rows)

    def __iter__(self) -> Iterator["Trials"]:
        return (self[trial] for trial in range(len(self)))

    def __repr__(self) -> str:
        lengths = self.lengths
        steps = f"{lengths.min()} to {lengths.max()}" if lengths.min() < lengths.max() else lengths.max()
        targets = self._data.targets
        if targets is None:
            labels = "no targets"
        elif self.classes is not None:
            labels = "classes " + ", ".join(self.classes[:6]) + ", ..." * (len(self.classes) > 6)
        else:
            labels = "float targets" if targets.dtype.kind == "f" else "integer targets"
        width = "" if self.dt is None else f" of {self.dt:g} ms"
        return (
            f"Trials({len(self)} trial{'s' * (len(self) > 1)}, {steps} steps{width}, {self.channels} channels, "
            f"{labels}{' at each step' * self.per_step})"
        )

    def split(self, fraction: float = 0.2, *, seed: int = 0, groups: Any = None) -> tuple["Trials", "Trials"]:
        """``(rest, held_out)``, each in the original order, with about ``fraction`` of the trials held out.

        Per-trial classes keep their shares. With ``groups`` (N,), say each trial's speaker, whole groups are held
        out instead.
        """
        held = splits.held_out(len(self), self._labels(), fraction, seed, groups)
        return self[~held], self[held]

    def folds(self, k: int = 5, *, seed: int = 0) -> list[tuple["Trials", "Trials"]]:
        """``k`` pairs of ``(rest, held_out)`` that hold each trial out once, stratified like ``split``."""
        fold = splits.fold_numbers(len(self), self._labels(), k, seed)
        return [(self[fold != number], self[fold == number]) for number in range(k)]

    def _labels(self) -> np.ndarray | None:
        """(N,) classes, if each trial has one."""
        targets = None if self.per_step else self.targets
        return targets.ravel() if targets is not None and targets.dtype.kind == "i" and targets[0].size == 1 else None

    def _batch(
        self,
        indices: Any,
        *,
        size: int,
        steps: int,
        compact: bool = False,
        dtype: Any = np.float32,
        augment: Augment | None = None,
        seed: Sequence[int] = (),
    ) -> "Batch":
        """The trials at ``indices`` as NumPy arrays, padded to ``size`` trials and exactly ``steps`` steps.

        Counts up to 255 come as uint8 or, if ``compact`` and sparse, as a ``SpikeList`` whose capacity is the same
        for every batch. A trial's augmentation depends only on ``seed`` and its index.
        """
        from . import batching  # Imports JAX, which converting and inspecting files can do without.

        indices = np.asarray(indices, np.intp)
        common = (self._data, self._rows[indices], int(size), int(steps), compact, dtype)
        if augment is None or augment == Augment():
            return batching.plain_batch(*common)
        return batching.augmented_batch(*common, augment, seed, indices)

    def _fingerprint(self) -> dict[str, str]:
        """A short value for each field, equal for equal content however it is stored."""
        return fingerprint(self._data, self._rows)

    def _like_inputs(self, per_trial: Sequence[np.ndarray]) -> Any:
        """One (T_i, F) array a trial, rearranged into the shape that the inputs came in."""
        cut = [np.asarray(x)[:length] for x, length in zip(per_trial, self.lengths, strict=True)]
        return self._data.layout(cut, self._rows, self.steps)


def contents_of(trials: Trials) -> tuple[Contents, np.ndarray]:
    """What ``trials`` was chosen from, and which of its rows."""
    return trials._data, trials._rows


def from_contents(data: Contents) -> Trials:
    """All the trials of checked contents."""
    return Trials._of(data)


def _frozen(array: np.ndarray) -> np.ndarray:
    """Writing to a copy would change nothing, so it raises instead."""
    array.flags.writeable = False
    return array
