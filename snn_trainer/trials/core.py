"""The ``Trials`` class."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, one_of
from ..files import atomic
from . import cameras, continuous, hdf5, joining, npz, population, replacing, spike_times, splits, stills, union
from .checks import as_array
from .contents import Contents, from_arrays, target_count
from .items import is_data_set, is_loader, stacked_items
from .limits import check_size
from .records import arguments_of
from .spike_times import SpikeTrains
from .storage import PathLike, is_hdf5, reading

if TYPE_CHECKING:
    import awkward


class _NoSuchTrialError(InputError, IndexError):
    pass


class _FrozenColumns(dict[str, np.ndarray]):
    """Columns by name. Writing to this copy would change nothing, so it raises instead."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InputError('Trials never change. For another column, use trials.replace(info=trials.info | {"name": x}).')

    __setitem__ = __delitem__ = update = pop = setdefault = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, np.ndarray]]]:
        return dict, (dict(self),)


class Trials:
    """N trials of up to T steps on F channels, checked once and never changed.

    Args:
        inputs: (T, N, F), or a list of one (T_i, F) array a trial. Images have (C, H, W) in place of F.
        targets: (N,), (N, K), (T, N) or (T, N, K); with a list of inputs, also a list of (T_i,) or (T_i, K).
            Integers and text are classes, floats are values to regress, with NaN where one is missing.
            None for trials without labels.
        onsets: (N,) the step at which each trial's default window opens. 0 if not given.
        lengths: (N,) the steps that each trial has; whatever lies past them is ignored. T if not given.
        dt: milliseconds in a step. If not given, the network's is taken.
        events: further (N,) step indices by name, for windows such as ``between("onset", "go")``.
        mask: (T, N), or (T, N, K) by output: False where there is no label, or weights of at least 0 for the loss.
        batch_first: inputs are (N, T, F); per-step targets and the mask may then start with (N, T) too.
        classes: the names of classes 0, 1, ... Text targets are numbered in this order, else in sorted order.
        info: what else is known of each trial, as ``{name: (N,) numbers or text}`` or a data frame.
        channel_info: likewise of each channel, ``{name: (F,)}``: a unit's id, its area.
        target_info: likewise of each float target, ``{name: (K,)}``. Figures show the columns "name" and "unit".
        image_shape: (channels, height, width), if each step is an image that is flat in that order.
        continuous: the trials are unbroken stretches of a recording, to be split in time. See ``from_continuous``.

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
        inputs: ArrayLike,
        targets: ArrayLike | None = None,
        *,
        onsets: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        dt: float | None = None,
        events: Mapping[str, ArrayLike] | None = None,
        mask: ArrayLike | None = None,
        batch_first: bool = False,
        classes: Sequence[str] | None = None,
        info: Mapping[str, ArrayLike] | None = None,
        channel_info: Mapping[str, ArrayLike] | None = None,
        target_info: Mapping[str, ArrayLike] | None = None,
        image_shape: Sequence[int] | None = None,
        continuous: bool = False,
    ) -> None:
        self._data = from_arrays(
            inputs, targets=targets, onsets=onsets, lengths=lengths, dt=dt, events=events, mask=mask,
            batch_first=batch_first, classes=classes, info=info, channel_info=channel_info, image_shape=image_shape,
            target_info=target_info, continuous=continuous,
        )  # fmt: skip
        self._rows = np.arange(len(self._data.store.lengths))

    @classmethod
    def _of(cls, data: Contents, rows: np.ndarray | None = None) -> "Trials":
        trials = cls.__new__(cls)
        trials._data = data
        trials._rows = np.arange(len(data.store.lengths)) if rows is None else rows
        return trials

    @classmethod
    def from_static(
        cls,
        inputs: Any,
        targets: ArrayLike | None = None,
        *,
        steps: int = stills.USUAL_STEPS,
        dt: float | None = None,
        **options: Any,
    ) -> "Trials":
        """An image or a row of features a trial, held at every step. It is stored once, and weighed once.

        Args:
            inputs: (N, F), or images of (N, C, H, W) or (N, H, W). Or a PyTorch data set or loader of
                ``(input, target)`` pairs, which is read once, whole.
            steps: for how many each is held.
            options: as for ``Trials``: onsets, lengths, events, mask, classes, info, image_shape and so on.

        Example:
            >>> trials = Trials.from_static(np.ones((100, 1, 28, 28)), np.arange(100) % 10, steps=4, dt=1.0)
            >>> trials, trials.image_shape
            (Trials(100 trials, 4 steps of 1 ms, 784 still channels, integer targets), (1, 28, 28))
        """
        if unknown := set(options) - (set(inspect.signature(Trials).parameters) - {"batch_first", "continuous"}):
            raise InputError(f"from_static has no argument {', '.join(sorted(unknown))}.")
        if is_loader(inputs) or is_data_set(inputs):
            inputs, own = stacked_items(inputs)
            targets = own if targets is None else targets
        return cls._of(stills.from_static(inputs, targets=targets, steps=steps, dt=dt, **options))

    @classmethod
    def from_spike_times(
        cls,
        spikes: SpikeTrains,
        targets: ArrayLike | None = None,
        *,
        dt: float,
        start: ArrayLike | None = None,
        stop: ArrayLike | None = None,
        onset: ArrayLike | None = None,
        events: Mapping[str, ArrayLike] | None = None,
        time_unit: str | None = None,
        channels: int | None = None,
        classes: Sequence[str] | None = None,
        info: Mapping[str, ArrayLike] | None = None,
        channel_info: Mapping[str, ArrayLike] | None = None,
    ) -> "Trials":
        """Count spikes in half-open bins of ``dt`` milliseconds from each trial's start.

        Args:
            spikes: ``spikes[trial][unit]`` is a list of times in any order. An Awkward Array may instead hold
                a list of ``{"unit", "time"}`` records a trial, with units numbered from 0.
            start, stop, onset, events: times on the spikes' clock, each one number or one a trial. Without
                ``start`` a trial begins at 0, and without ``stop`` it ends with the bin of its last spike.
            time_unit: "s" (the default), "ms", "us", or a sampling rate such as "30kHz". Times that carry a unit, as
                timedeltas and Neo's spike trains do, are read in their own.
            channels: the number of units, where records do not show it.

        Example:
            >>> spikes = [[[0.012, 0.031], [0.015]]]  # One trial of two units, in seconds.
            >>> Trials.from_spike_times(spikes, dt=10.0).inputs[:, 0].tolist()
            [[0, 0], [1, 1], [0, 0], [1, 0]]
        """
        data = spike_times.from_spike_times(
            spikes, targets=targets, dt=dt, start=start, stop=stop, onset=onset, events=events, time_unit=time_unit,
            channels=channels, classes=classes, info=info, channel_info=channel_info,
        )  # fmt: skip
        return cls._of(data)

    @classmethod
    def from_awkward(cls, records: "awkward.Array", **arguments: Any) -> "Trials":
        """Trials from an Awkward Array with one record a trial.

        It takes the arguments of ``from_spike_times`` if there are ``spikes``, else those of ``Trials``. Data are
        read from the field of the argument's name, or from the one you name.

        Example:
            >>> import awkward as ak
            >>> records = ak.Array([{"units": [[0.1], [0.25]], "choice": "left", "cue": 0.2}])
            >>> Trials.from_awkward(records, spikes="units", targets="choice", onset="cue", stop=0.5, dt=10)
            Trials(1 trial, 50 steps of 10 ms, 2 channels, classes left)
        """
        arguments = arguments_of(records, arguments)
        return cls.from_spike_times(**arguments) if "spikes" in arguments else cls(**arguments)

    @classmethod
    def from_events(
        cls,
        recordings: Iterable[object],
        targets: ArrayLike | None = None,
        *,
        sensor_size: Sequence[int] | None = None,
        dt: float,
        time_unit: str | None = None,
        downsample: int = 1,
        duration: float | None = None,
        from_first_event: bool = False,
        onsets: ArrayLike | None = None,
        classes: Sequence[str] | None = None,
        info: Mapping[str, ArrayLike] | None = None,
    ) -> "Trials":
        """Count an event camera's events in images of ``dt`` milliseconds, flat in the order (polarity, y, x).

        The trials take four bytes an event.

        Args:
            recordings: for each trial, an array with the fields x, y, t and p, or (events, 4) in that order. Or a
                tonic data set, whose labels and ``sensor_size`` are then taken.
            sensor_size: (width, height, polarities), as in tonic. With 1 polarity, both count alike.
            time_unit: that of t: "us" (the default), "ns", "ms" or "s".
            downsample: merge squares of this many pixels a side.
            duration: make each trial this many ms long, leaving later events out. By default a trial ends with the
                step of its last event.
            from_first_event: start each trial at its first event, not at t = 0.
            onsets: (N,) steps.

        Example:
            >>> events = np.array([[0, 0, 1_000, 0], [3, 1, 25_000, 1]])  # x, y, t, p
            >>> trials = Trials.from_events([events], [7], sensor_size=(4, 2, 2), dt=10.0)
            >>> trials.image_shape, np.argwhere(trials.inputs[:, 0].reshape(3, 2, 2, 4)).tolist()
            ((2, 2, 4), [[0, 0, 0, 0], [2, 1, 1, 3]])
        """
        data = cameras.from_events(
            recordings, targets=targets, sensor_size=sensor_size, dt=dt, time_unit=time_unit, downsample=downsample,
            duration=duration, from_first_event=from_first_event, onsets=onsets, classes=classes, info=info,
        )  # fmt: skip
        return cls._of(data)

    @classmethod
    def from_continuous(
        cls,
        inputs: ArrayLike,
        targets: ArrayLike | None = None,
        *,
        dt: float | None = None,
        length: int | None = None,
        stride: int | None = None,
        warmup: int = 0,
        mask: ArrayLike | None = None,
        classes: Sequence[str] | None = None,
        channel_info: Mapping[str, ArrayLike] | None = None,
        target_info: Mapping[str, ArrayLike] | None = None,
    ) -> "Trials":
        """One unbroken recording, whole or cut into pieces. Either way ``split`` and ``folds`` go by time.

        Args:
            inputs: (T, F).
            targets: (T,) or (T, K). NaN is not scored, and a step that has nothing else is a gap.
            dt: milliseconds in a step.
            length, stride, warmup: in steps, as for ``pieces``. Without ``length`` the recording stays one trial.
            mask: (T,) or (T, K): False on further steps or outputs that have no label, or weights.

        Example:
            >>> x, y = np.ones((100, 8)), np.ones((100, 2))
            >>> Trials.from_continuous(x, y, dt=50.0, length=60, stride=20, warmup=10)
            Trials(3 trials, 60 steps of 50 ms, 8 channels, float targets at each step)
            >>> [part.steps for part in Trials.from_continuous(x, y, dt=50.0).split(0.2)]
            [80, 20]
        """
        tables = {"channel_info": channel_info, "target_info": target_info}
        whole = cls._of(continuous.recording(inputs, targets, mask, dt=dt, classes=classes, **tables))
        if length is not None:
            return whole.pieces(length, stride=stride, warmup=warmup)
        if stride is not None or warmup:
            raise InputError("stride and warmup say how pieces are cut, so they need length=, the steps in a piece.")
        return whole

    @classmethod
    def concat(
        cls, parts: Iterable["Trials"], *, channels: str = "same", targets: str | None = None, match: str | None = None
    ) -> "Trials":
        """The trials of each part, one after another. No inputs are copied or read.

        The parts must agree in their channels, ``dt``, kind of targets, and names of events and columns. Classes are
        matched by name.

        Args:
            channels: "union" for sessions with different units. Each part then has channels of its own, which are
                silent in the others' trials. Columns need not agree, and one named "session" numbers the parts.
            targets: "union" does the same for float targets, such as recorded spikes; the others' are NaN. It is the
                default where the channels are united and the parts' numbers of targets differ.
            match: a column of ``channel_info``, or of ``target_info``, by which a unit is known in several sessions.

        Example:
            >>> monday = Trials(np.ones((5, 2, 3)), ["up", "up"], info={"day": ["mon", "mon"]})
            >>> friday = Trials(np.ones((9, 1, 3)), ["down"], info={"day": ["fri"]})
            >>> both = Trials.concat([monday, friday])
            >>> both.classes, both.targets.tolist(), both.lengths.tolist(), both.info["day"].tolist()
            (('down', 'up'), [1, 1, 0], [5, 5, 9], ['mon', 'mon', 'fri'])
            >>> Trials.concat([monday, friday], channels="union").channel_info["session"].tolist()
            [0, 0, 0, 1, 1, 1]
        """
        one_of("channels", channels, ("same", "union"))
        one_of("targets", targets, (None, "same", "union"))
        given = [contents_of(part) for part in parts]
        widths = {target_count(data.targets, data.per_step) for data, _ in given}
        unites_targets = targets == "union" or (targets is None and channels == "union" and len(widths - {0}) > 1)
        if given and (channels == "union" or unites_targets):
            given = union.united(given, channels=channels == "union", targets=unites_targets, match=match)
        elif match is not None:
            raise InputError('match says which units several sessions share, so it needs channels="union".')
        return cls._of(joining.joined(given))

    @classmethod
    def pseudopopulation(cls, parts: Iterable["Trials"], *, by: str | Sequence[str] = (), seed: int = 0) -> "Trials":
        """Neurons that were recorded apart, side by side as if together: each trial takes one trial from each part.

        Those are of one condition, drawn at random, lined up at their onsets, and cut to the steps that all have. No
        recorded trial is used twice, so none can be on both sides of a split, and a condition has as many trials as
        in the part with fewest.

        Args:
            parts: with a class for each trial.
            by: columns of ``info`` that make a condition together with the class.

        Example:
            >>> first = Trials(np.ones((5, 4, 1)), ["a", "a", "b", "b"])
            >>> second = Trials(np.ones((7, 3, 2)), ["b", "a", "b"])
            >>> Trials.pseudopopulation([first, second])
            Trials(3 trials, 5 steps, 3 channels, classes a, b)
        """
        columns = [by] if isinstance(by, str) else list(by)
        return cls._of(population.joined([contents_of(part) for part in parts], columns, seed))

    @classmethod
    def load(cls, path: PathLike) -> "Trials":
        """Read a ``.npz`` file, or open a ``.h5`` file, whose inputs stay on disk until a batch needs them.

        Example:
            >>> np.savez("mine.npz", inputs=np.ones((5, 2, 3)), targets=["a", "b"], info_session=[1, 2])
            >>> Trials.load("mine.npz").info
            {'session': array([1, 2])}
        """
        read = hdf5.read if is_hdf5(path) else npz.read
        with reading(path) as file:
            return cls._of(read(file))

    def save(self, path: PathLike) -> None:
        """Write a dense ``.npz`` or, for large sets, a ``.h5``. A failure leaves no part of the file.

        Example:
            >>> Trials(np.ones((5, 2, 3)), dt=4.0).save("trials.npz")
            >>> Trials.load("trials.npz")
            Trials(2 trials, 5 steps of 4 ms, 3 channels, no targets)
        """
        if is_hdf5(path):
            with atomic(path) as scratch:
                hdf5.write(scratch, [(self._data, self._rows)])
            return
        with atomic(path) as scratch:
            labels = self._data.labels(self._rows)
            if self.still:
                store = self._data.store
                frames = np.stack(
                    [store.first_frame(row) for row in self._rows.tolist()], dtype=store.dtype, casting="unsafe"
                )
                npz.write(scratch, frames, self.lengths, labels | {"static_steps": self.steps})
            else:
                npz.write(scratch, self.inputs, self.lengths, labels)

    @classmethod
    def save_parts(cls, path: PathLike, parts: Iterable["Trials"]) -> "Trials":
        """Join sets of trials into one ``.h5`` file and open it. From a generator, one part is in memory at a time.

        Example:
            >>> Trials.save_parts("all.h5", (Trials(np.ones((steps, 2, 3))) for steps in (5, 9)))
            Trials(4 trials, 5 to 9 steps, 3 channels, no targets)
        """
        if not is_hdf5(path):
            raise InputError(f"{path}: parts are saved to a .h5 file.")
        with atomic(path) as scratch:
            hdf5.write(scratch, map(contents_of, parts))
        return cls.load(path)

    @property
    def inputs(self) -> np.ndarray:
        """Dense (T, N, F), zero past each trial's length. Built anew on each request, up to 2 GiB."""
        store = self._data.store
        shape = (self.steps, len(self), self.channels)
        check_size("Dense inputs", shape, store.dtype, _why_so_large(self.lengths))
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
        """(N,) the step at which each trial's default window opens."""
        return _frozen(self._data.events["onset"][self._rows])

    @property
    def lengths(self) -> np.ndarray:
        """(N,) steps."""
        return _frozen(self._data.store.lengths[self._rows])

    @property
    def events(self) -> dict[str, np.ndarray]:
        """Each event's (N,) steps, ``"onset"`` among them."""
        return {name: _frozen(at[self._rows]) for name, at in self._data.events.items()}

    @property
    def mask(self) -> np.ndarray | None:
        """(T, N), or (T, N, K) by output: bool, or floats if some weight is not 0 or 1. None if none was given."""
        return None if self._data.mask is None else _frozen(self._data.mask.take(self._rows, 1))

    @property
    def info(self) -> dict[str, np.ndarray]:
        """Each named column's (N,) numbers or text. To add one, see ``replace``."""
        return _FrozenColumns({name: _frozen(column[self._rows]) for name, column in self._data.info.items()})

    @property
    def channel_info(self) -> dict[str, np.ndarray]:
        """Each named column's (F,) numbers or text."""
        return _FrozenColumns({name: _frozen(column) for name, column in self._data.channel_info.items()})

    @property
    def target_info(self) -> dict[str, np.ndarray]:
        """Each named column's (K,) numbers or text, such as the float targets' "name" and "unit"."""
        return _FrozenColumns({name: _frozen(column) for name, column in self._data.target_info.items()})

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        """(channels, height, width), if each step is an image."""
        return self._data.image_shape

    @property
    def still(self) -> bool:
        """Whether each trial holds one input at all of its steps, as those of ``from_static`` do."""
        return self._data.store.still

    @property
    def continuous(self) -> bool:
        """Whether these are uncut stretches of a recording: marked so, or made as one trial with per-step targets."""
        return self._data.is_recording

    @property
    def starts(self) -> np.ndarray | None:
        """(N,) the step of a continuous recording at which each stretch or piece begins; None for other trials."""
        if self._data.starts is None:
            return _frozen(np.zeros(len(self), np.int64)) if self.continuous else None
        return _frozen(self._data.starts[self._rows])

    @property
    def dt(self) -> float | None:
        """Milliseconds in a step, if given."""
        return self._data.dt

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names of classes 0, 1, ..., if they have any."""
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
        """F."""
        return self._data.store.channels

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: slice | ArrayLike) -> "Trials":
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
            labels = "classes " + ", ".join(self.classes if len(self.classes) <= 6 else [*self.classes[:6], "..."])
        else:
            labels = "float targets" if targets.dtype.kind == "f" else "integer targets"
        width = "" if self.dt is None else f" of {self.dt:g} ms"
        if self.per_step:
            labels += " at each step"
        channels = "still channels" if self.still else "channels"
        count = "1 trial" if len(self) == 1 else f"{len(self)} trials"
        return f"Trials({count}, {steps} steps{width}, {self.channels} {channels}, {labels})"

    def replace(self, **changes: Any) -> "Trials":
        """These trials with other values for some of the constructor's arguments. The inputs are shared if they stay.

        Class names stay with new integer targets, and go with any others. ``target_info`` goes with the old targets.

        Example:
            >>> trials = Trials(np.ones((5, 2, 3)), [0, 1], dt=2.0)
            >>> trials.replace(targets=["b", "a"], info={"session": [7, 7]})
            Trials(2 trials, 5 steps of 2 ms, 3 channels, classes a, b)
        """
        unknown = set(changes) - set(inspect.signature(Trials).parameters)
        if unknown:
            raise InputError(f"replace takes the arguments of Trials, not {', '.join(sorted(unknown))}.")
        return self._of(replacing.replaced(self._data, self._rows, changes, lambda: self.inputs))

    def pieces(self, length: int, *, stride: int | None = None, warmup: int = 0) -> "Trials":
        """Cut each trial into pieces to train on. ``starts`` tells where each came from.

        Pieces in which no step has a label are left out, and so is an end that is too short for one more stride.

        Args:
            length: the steps in a piece. A shorter trial stays whole.
            stride: the steps from one piece's start to the next. By default each step is scored once.
            warmup: the steps at a piece's start in which the network settles. Its onset follows them.

        Example:
            >>> pieces = Trials.from_continuous(np.ones((100, 8)), np.ones(100)).pieces(40, warmup=10)
            >>> pieces.starts.tolist(), pieces.onsets.tolist()
            ([0, 30, 60], [10, 10, 10])
        """
        return self._of(continuous.pieces(self._data, self._rows, length, stride, warmup))

    def split(
        self, fraction: float = 0.2, *, seed: int = 0, groups: str | ArrayLike | None = None
    ) -> tuple["Trials", "Trials"]:
        """``(rest, held_out)``, each in the original order, with about ``fraction`` of the trials held out.

        Per-trial classes keep their shares, as far as whole groups allow. Of a continuous recording or its pieces the
        last part is held out. Whatever shares a step with the held-out trials is dropped from the rest.

        Args:
            groups: (N,), say each trial's speaker, or the name of a column of ``info``. Whole groups are held out.

        Example:
            >>> trials = Trials(np.ones((5, 6, 3)), info={"mouse": list("aabbcc")})
            >>> [part.info["mouse"].tolist() for part in trials.split(0.3, groups="mouse")]
            [['a', 'a', 'b', 'b'], ['c', 'c']]
        """
        if self.continuous and groups is None:
            earlier, later = continuous.split(self._data, self._rows, fraction)
            return self._of(earlier), self._of(later)
        if groups is None and (times := times_of(self)) is not None:
            held = splits.latest(times, fraction)
        else:
            held = splits.held_out(len(self), self._labels(), fraction, seed, self._groups(groups))
        return self[self._rest(held)], self[held]

    def folds(
        self, k: int = 5, *, seed: int = 0, groups: str | ArrayLike | None = None
    ) -> list[tuple["Trials", "Trials"]]:
        """``k`` pairs of ``(rest, held_out)`` that hold each trial out once, chosen as by ``split``.

        The folds of a continuous recording are blocks in time, and the rest is the stretches on either side.

        Example:
            >>> recording = Trials.from_continuous(np.ones((90, 8)), np.ones(90))
            >>> [(rest.starts.tolist(), held.starts.tolist()) for rest, held in recording.folds(3)]
            [([30], [0]), ([0, 60], [30]), ([0], [60])]
        """
        if self.continuous and groups is None:
            return [(self._of(rest), self._of(held)) for rest, held in continuous.blocks(self._data, self._rows, k)]
        return [(self[rest], self[held]) for rest, held in self.fold_indices(k, seed=seed, groups=groups)]

    def fold_indices(
        self, k: int = 5, *, seed: int = 0, groups: str | ArrayLike | None = None
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """The indices of the trials in each pair of ``folds``, in the form that scikit-learn takes as ``cv``.

        Example:
            >>> Trials(np.ones((5, 4, 3))).fold_indices(2, groups=["a", "b", "a", "b"])[0]
            (array([0, 2]), array([1, 3]))
        """
        if self.continuous and groups is None:
            raise InputError("The folds of a continuous recording cut its trials. Use folds, or pieces first.")
        if groups is None and (times := times_of(self)) is not None:
            fold = splits.block_numbers(times, k)
        else:
            fold = splits.fold_numbers(len(self), self._labels(), k, seed, self._groups(groups))
        return [(np.flatnonzero(self._rest(fold == number)), np.flatnonzero(fold == number)) for number in range(k)]

    def _rest(self, held: np.ndarray) -> np.ndarray:
        if not self._data.may_overlap(self._rows):
            return ~held
        return splits.clear_of(held, self._data.origins[self._rows])

    def _groups(self, groups: str | ArrayLike | None) -> ArrayLike | None:
        if groups is None:
            return copies_of(self)
        if not isinstance(groups, str):
            return groups
        if groups not in self._data.info:
            raise InputError(f"groups={groups!r} is not a column of info. The columns are {list(self._data.info)}.")
        return self.info[groups]

    def _labels(self) -> np.ndarray | None:
        """(N,) classes, if each trial has one."""
        targets = None if self.per_step else self.targets
        return targets.ravel() if targets is not None and targets.dtype.kind == "i" and targets[0].size == 1 else None


def contents_of(trials: Trials) -> tuple[Contents, np.ndarray]:
    """What ``trials`` was chosen from, and which of its rows."""
    if not isinstance(trials, Trials):
        raise InputError(f"Each part must be a Trials, not a {type(trials).__name__}.")
    return trials._data, trials._rows


def times_of(trials: Trials) -> np.ndarray | None:
    """(N,) steps on one clock, if the trials are to be split in time."""
    data, rows = contents_of(trials)
    if trials.starts is not None or not data.may_overlap(rows):
        return trials.starts
    return splits.times_if_crowded(data.origins[rows])


def copies_of(trials: Trials) -> np.ndarray | None:
    """(N,) groups that keep the copies of a trial together, if there are any."""
    data, rows = contents_of(trials)
    return splits.copies(data.origins[rows]) if data.may_overlap(rows) else None


def from_contents(data: Contents) -> Trials:
    """All the trials of checked contents."""
    return Trials._of(data)


def _why_so_large(lengths: np.ndarray) -> str:
    usual = np.median(lengths)
    if lengths.max() > 10 * usual:
        return (
            f"Trial {lengths.argmax()} has {lengths.max():,} steps where most have {usual:,.0f}, and all are padded to "
            "it. Check where it stops; if that is right, save as .h5."
        )
    return "Take fewer trials or wider bins, or save as .h5."


def _frozen(array: np.ndarray) -> np.ndarray:
    """Writing to a copy would change nothing, so it raises instead."""
    array.flags.writeable = False
    return array
