"""What a network did on some trials, as plain arrays that plots read."""

import os
import zipfile
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .errors import InputError, one_of
from .files import atomic
from .masks import is_plain, within

__all__ = ["Recording"]

_FORMAT = 2  # Adds a mask with weights or by output. A recording without one is written as format 1.
_GROUPS = {"spikes": "spikes_", "voltages": "voltages_", "states": "state_", "events": "event_", "info": "info_"}


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """The result of ``trainer.record(trials)``. Arrays are time first, and zero past each trial's length.

    Attributes:
        outputs: (T, N, K).
        spikes: each spiking layer's (T, N, H) spikes, by the layer's attribute path, in the network's order.
        voltages: the same layers' (T, N, H) voltages.
        window: bool (T, N), the scored steps.
        lengths: (N,) steps.
        events: each event's (N,) steps, "onset" among them.
        dt: the step in ms.
        targets: as in the trials, or None.
        predictions: for a Classifier, the class of each trial (N,) or of each step (T, N); else None.
        classes: the classes' names, where the trials have them.
        info: the trials' (N,) columns, such as each one's condition or its id.
        states: the (T, N, H) states that ``record(states=...)`` asked for, by path, such as "motor.w".
        mask: the trials' own, (T, N) or (T, N, K), where it has weights or is by output; else None.

    Example:
        >>> recording = example()
        >>> recording.outputs.shape, recording.spikes["hidden"].shape, recording.info["coherence"].shape
        ((30, 12, 2), (30, 12, 4), (12,))
    """

    outputs: np.ndarray
    spikes: dict[str, np.ndarray]
    voltages: dict[str, np.ndarray]
    window: np.ndarray
    lengths: np.ndarray
    events: dict[str, np.ndarray]
    dt: float
    targets: np.ndarray | None = None
    predictions: np.ndarray | None = None
    classes: tuple[str, ...] | None = None
    info: dict[str, np.ndarray] = field(default_factory=dict)
    states: dict[str, np.ndarray] = field(default_factory=dict)
    mask: np.ndarray | None = None

    def __post_init__(self) -> None:
        if is_plain(self.mask):  # The window says it all.
            object.__setattr__(self, "mask", None)

    def __repr__(self) -> str:
        steps, trials = self.window.shape
        states = f"states {list(self.states)}, " if self.states else ""
        return (
            f"Recording({trials} trials, up to {steps} steps of {self.dt:g} ms, "
            f"layers {list(self.spikes)}, {states}events {list(self.events)})"
        )

    @property
    def weights(self) -> np.ndarray:
        """``window.mask`` of all the trials, for ``st.losses``: ``window``, or ``mask`` inside it if there is one.

        Example:
            >>> example().weights.shape
            (30, 12)
        """
        return self.window if self.mask is None else within(self.mask, self.window)

    def activity(self, layer: str | None = None) -> tuple[str, np.ndarray]:
        """The name and the (T, N, H) values of a layer's spikes, or of the state with this path.

        A layer's voltages are "<layer>.v". The default is the last spiking layer, or else the last state.

        Example:
            >>> example().activity()[0], example().activity("hidden.w")[1].shape
            ('hidden', (30, 12, 4))
        """
        known = {f"{name}.v": values for name, values in self.voltages.items()} | self.states | self.spikes
        if not known:
            raise InputError(
                "This recording holds no spikes and no states. Use trainer.record, with states=True for a network "
                "without spikes, or add --record to snn-trainer predict."
            )
        layer = list(self.spikes or known)[-1] if layer is None else layer
        one_of("layer", layer, list(known))
        return layer, known[layer].reshape(*self.window.shape, -1)

    def aligned(self, values: ArrayLike, event: str = "onset") -> tuple[np.ndarray, np.ndarray]:
        """Shift each trial of (T, N, ...) ``values`` so that the event falls on the same row in all of them.

        Returns:
            The rows' times since the event in ms, and the shifted values, which are NaN where a trial has no data.

        Example:
            >>> recording = example()
            >>> times, window = recording.aligned(recording.window, "onset")
            >>> bool(window[times == 0].all()), bool(window[times == -10].any())
            (True, False)
        """
        one_of("The event to align on", event, list(self.events))
        values = np.asarray(values)
        if values.shape[:2] != self.window.shape:
            raise InputError(f"values must start with (steps, trials) = {self.window.shape}, not be {values.shape}.")
        at = self.events[event].astype(int)
        lengths = self.lengths.astype(int)
        steps = np.arange(-at.max(), (lengths - at).max())
        shifted = np.full((len(steps), *values.shape[1:]), np.nan, np.promote_types(values.dtype, np.float32))
        for trial, (first, length) in enumerate(zip(at.max() - at, lengths, strict=True)):
            shifted[first : first + length, trial] = values[:length, trial]
        return steps * self.dt, shifted

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a compressed ``.npz`` that ``np.load`` reads without pickle.

        Its keys are the attributes that are not None, with ``spikes_<layer>``, ``voltages_<layer>``,
        ``state_<path>``, ``event_<name>`` and ``info_<name>`` for the dictionaries, and ``format``.

        Example:
            >>> example().save("recording.npz")
            >>> Recording.load("recording.npz")
            Recording(12 trials, up to 30 steps of 10 ms, layers ['hidden'], states ['hidden.w'], events ['onset'])
        """
        if not os.fspath(path).endswith(".npz"):
            raise InputError(f"A recording is saved as .npz, so {os.fspath(path)!r} needs that suffix.")
        arrays: dict[str, Any] = {"format": 1 if self.mask is None else _FORMAT}
        for name, value in vars(self).items():
            if name in _GROUPS:
                arrays |= {_GROUPS[name] + key: array for key, array in value.items()}
            elif value is not None:
                arrays[name] = value
        with atomic(path) as scratch:
            np.savez_compressed(scratch, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recording":
        """Read what ``save`` or ``snn-trainer predict`` wrote."""
        arrays = read_arrays(path)
        missing = [key for key in ("outputs", "window", "lengths", "dt", "format") if key not in arrays]
        if missing:
            raise InputError(
                f"{path} is not a recording: it has no {', '.join(missing)}. "
                "Make one with: snn-trainer predict RUN TRIALS --record --out FILE.npz"
            )
        if arrays["format"] not in range(1, _FORMAT + 1):
            raise InputError(
                f"{path} has format {arrays['format']}; this version reads up to {_FORMAT}. Upgrade snn_trainer."
            )
        groups = {
            name: {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
            for name, prefix in _GROUPS.items()
        }
        return cls(
            outputs=arrays["outputs"],
            spikes=groups["spikes"],
            voltages=groups["voltages"],
            window=arrays["window"],
            lengths=arrays["lengths"],
            events=groups["events"],
            dt=float(arrays["dt"]),
            targets=arrays.get("targets"),
            predictions=arrays.get("predictions"),
            classes=tuple(map(str, arrays["classes"])) if "classes" in arrays else None,
            info=groups["info"],
            states=groups["states"],
            mask=arrays.get("mask"),
        )


def example() -> Recording:
    """A made-up recording of a choice between two sides, for the examples of the plots."""
    rng = np.random.default_rng(0)
    coherence = np.tile([-0.5, -0.1, 0.1, 0.5], 3)
    onsets = rng.integers(5, 15, 12)
    window = np.arange(30)[:, None] >= onsets
    evidence = np.cumsum(window * rng.normal(coherence, 1.0, (30, 12)), axis=0)
    outputs = np.stack([-evidence, evidence], axis=-1)
    spikes = rng.normal(outputs.repeat(2, axis=-1), 3.0) > 3
    return Recording(
        outputs=outputs,
        spikes={"hidden": spikes},
        voltages={},
        window=window,
        lengths=np.full(12, 30),
        events={"onset": onsets},
        dt=10.0,
        targets=np.where(coherence > 0, 1, 0),
        predictions=outputs[-1].argmax(-1),
        classes=("left", "right"),
        info={"coherence": coherence},
        states={"hidden.w": 0.1 * spikes.cumsum(0)},
    )


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Every array of an ``.npz`` file, in the order in which they were written."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole .npz file of plain arrays: {error}") from None
