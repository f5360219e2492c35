"""Random changes to training trials."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InputError, positive, whole_number
from .store import Store

_JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835  # The stride of PCG64.jumped, which spreads streams evenly.


@dataclass(frozen=True)
class Augment:
    """How to vary each training trial, afresh each time it is drawn. Pass it as ``Trainer(augment=...)``.

    Onsets, events, lengths, per-step targets and the mask move with the data.

    Attributes:
        stretch: scale time by a factor between these two, log-uniformly. Spikes keep their number.
        shift: move the trial by up to this many steps. Later adds silence in front; earlier cuts steps off the
            front, but never past the onset or another event.
        channel_shift: move all channels up or down by up to this many; those pushed out are lost.
        drop: the chance that each spike is left out. For spike counts only.
        mask_channels: zero a band of up to this many neighbouring channels.
        noise: add Gaussian noise of this standard deviation. Not for spike counts.
    """

    stretch: tuple[float, float] = (1.0, 1.0)
    shift: int = 0
    channel_shift: int = 0
    drop: float = 0.0
    mask_channels: int = 0
    noise: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.stretch, tuple | list) or len(self.stretch) != 2:
            raise InputError(f"stretch must be a pair of factors such as (0.8, 1.25), not {self.stretch!r}.")
        low, high = (positive("Each factor of stretch", factor) for factor in self.stretch)
        if low > high:
            raise InputError(f"stretch must be (smallest, largest), not {self.stretch!r}.")
        object.__setattr__(self, "stretch", (low, high))
        for name in ("shift", "channel_shift", "mask_channels"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=0))
        for name in ("drop", "noise"):
            object.__setattr__(self, name, positive(name, getattr(self, name), or_zero=True))
        if self.drop >= 1:
            raise InputError(f"drop is the chance of losing a spike and must be below 1, not {self.drop}.")

    def _max_steps(self, steps: int) -> int:
        """The longest that a trial of ``steps`` steps can become."""
        return max(1, _edge(steps, self.stretch[1])) + self.shift

    def _check(self, store: Store) -> None:
        if self.drop and not store.spikes:
            raise InputError("Augment(drop=...) drops spikes, but these inputs are not counts. Use noise= instead.")
        if self.noise and store.spikes:
            raise InputError("Augment(noise=...) is for real-valued inputs, but these are counts. Use drop= instead.")
        for name in ("channel_shift", "mask_channels"):
            if getattr(self, name) >= store.channels:
                raise InputError(f"Augment({name}={getattr(self, name)}) must be below the {store.channels} channels.")


def generators(seed: Sequence[int]) -> Callable[[int], np.random.Generator]:
    """A function from a trial's index to its own random stream, valid until the next call."""
    bits = np.random.PCG64(np.random.SeedSequence([len(seed), *map(int, seed)]))
    origin, rng = bits.state, np.random.Generator(bits)

    def of_trial(index: int) -> np.random.Generator:
        # Several times cheaper than seeding a new generator.
        bits.state = origin
        bits.advance(index * _JUMP % 2**128)
        return rng

    return of_trial


class Variation:
    """One draw of an ``Augment`` for one trial."""

    def __init__(self, augment: Augment, rng: np.random.Generator, length: int, earliest: int, channels: int) -> None:
        self.augment, self.rng, self.channels, self.old_length = augment, rng, channels, length
        stretch, shift, roll, width, place = rng.random(5).tolist()
        low, high = augment.stretch
        self.factor = min(low * (high / low) ** stretch, high)
        stretched = max(1, _edge(length, self.factor))
        room = min(augment.shift, _edge(earliest, self.factor), stretched - 1)
        self.shift = _pick(shift, -room, augment.shift)
        self.length = stretched + self.shift
        self.first = max(self.shift, 0)  # Steps before this one are added silence.
        self.roll = _pick(roll, -augment.channel_shift, augment.channel_shift)
        masked = _pick(width, 0, augment.mask_channels)
        start = _pick(place, 0, channels - masked)
        self.band = slice(start, start + masked)

    def event(self, step: int) -> int:
        return self.length if step == self.old_length else min(_edge(step, self.factor) + self.shift, self.length - 1)

    def sources(self) -> np.ndarray:
        """The old step that each new step from ``first`` on shows."""
        centres = np.arange(self.first - self.shift + 0.5, self.length - self.shift)
        return np.minimum((centres / self.factor).astype(np.intp), self.old_length - 1)

    def frames(self, frames: np.ndarray, out: np.ndarray) -> None:
        """Write the varied (T_i, F) values into the zeros of ``out``, which is (length, F)."""
        kept = self.channels - abs(self.roll)
        source, target = max(-self.roll, 0), max(self.roll, 0)
        out[self.first :, target : target + kept] = frames.take(self.sources(), 0)[:, source : source + kept]
        if self.augment.noise:
            noise = self.rng.standard_normal(out.shape, np.float32)
            noise *= self.augment.noise
            out += noise
        out[:, self.band] = 0

    def positions(self, positions: np.ndarray) -> np.ndarray:
        step = positions // self.channels
        channel = positions - step * self.channels + self.roll
        if self.factor != 1:
            # A spike lands anywhere in the steps that its own step became; else stretching would leave gaps.
            edges = np.ceil(np.arange(self.old_length + 1) * self.factor - 0.5).astype(np.int32)
            spread = self.rng.random(len(step), np.float32) * np.diff(edges).astype(np.float32).take(step)
            step = np.minimum(edges.take(step) + spread.astype(np.int32), self.length - self.shift - 1)
        step += self.shift
        keep = (step >= 0) & (channel >= 0) & (channel < self.channels)
        if self.augment.mask_channels:
            keep &= (channel < self.band.start) | (channel >= self.band.stop)
        if self.augment.drop:
            keep &= self.rng.random(len(step), np.float32) >= self.augment.drop
        moved = (step * self.channels + channel)[keep]
        return moved if self.factor == 1 else np.sort(moved)


def _edge(step: int, factor: float) -> int:
    """The first new step whose centre lies at or after the old ``step``."""
    return math.ceil(step * factor - 0.5)


def _pick(uniform: float, low: int, high: int) -> int:
    return low + int(uniform * (high - low + 1))
