"""Random changes to training trials."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InputError, one_of, positive, whole_number
from .columns import ImageShape
from .contents import Contents

IMAGE_OPTIONS = ("image_shift", "flip_x", "flip_y")
_JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835  # The stride of PCG64.jumped, which spreads streams evenly.


@dataclass(frozen=True)
class Augment:
    """How to vary each training trial, afresh each time it is drawn. Pass it as ``Trainer(augment=...)``.

    Onsets, events, lengths, per-step targets and the mask move with the data.

    Attributes:
        stretch: scale time by a factor between these two, log-uniformly. Spikes keep their number.
        shift: move the trial by up to this many steps. Later adds silence in front; earlier cuts steps off the
            front, but never past the onset or another event.
        channel_shift: move all channels up or down by up to this many; those pushed out are lost. Not for images.
        drop: the chance that each spike is left out. For spike counts only.
        mask_channels: zero a band of up to this many neighbouring channels.
        noise: add Gaussian noise of this standard deviation. Not for spike counts.
        image_shift: move all of a trial's images by up to this many pixels along each axis; those pushed out are lost.
        flip_x, flip_y: mirror half of the trials left to right, or top to bottom.

    Example:
        >>> Augment(image_shift=2, drop=0.1).image_shift
        2
    """

    stretch: tuple[float, float] = (1.0, 1.0)
    shift: int = 0
    channel_shift: int = 0
    drop: float = 0.0
    mask_channels: int = 0
    noise: float = 0.0
    image_shift: int = 0
    flip_x: bool = False
    flip_y: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.stretch, tuple | list) or len(self.stretch) != 2:
            raise InputError(f"stretch must be a pair of factors such as (0.8, 1.25), not {self.stretch!r}.")
        low, high = (positive("Each factor of stretch", factor) for factor in self.stretch)
        if low > high:
            raise InputError(f"stretch must be (smallest, largest), not {self.stretch!r}.")
        object.__setattr__(self, "stretch", (low, high))
        for name in ("shift", "channel_shift", "mask_channels", "image_shift"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=0))
        for name in ("drop", "noise"):
            object.__setattr__(self, name, positive(name, getattr(self, name), or_zero=True))
        for name in ("flip_x", "flip_y"):
            one_of(name, getattr(self, name), (False, True))
        if self.drop >= 1:
            raise InputError(f"drop is the chance of losing a spike and must be below 1, not {self.drop}.")


def max_steps(augment: Augment | None, steps: int) -> int:
    """The longest that a trial of ``steps`` steps can become."""
    return steps if augment is None else max(1, _edge(steps, augment.stretch[1])) + augment.shift


def check_suits(augment: Augment, data: Contents) -> None:
    store = data.store
    if augment.drop and not store.spikes:
        raise InputError("Augment(drop=...) drops spikes, but these inputs are not counts. Use noise= instead.")
    if augment.noise and store.spikes:
        raise InputError("Augment(noise=...) is for real-valued inputs, but these are counts. Use drop= instead.")
    for name in ("channel_shift", "mask_channels"):
        if getattr(augment, name) >= store.channels:
            raise InputError(f"Augment({name}={getattr(augment, name)}) must be below the {store.channels} channels.")
    if data.image_shape is None:
        for name in IMAGE_OPTIONS:
            if getattr(augment, name):
                raise InputError(
                    f"Augment({name}=...) is for images, and these trials have no image_shape. "
                    "Make them with Trials(..., image_shape=(channels, height, width))."
                )
        return
    _, height, width = data.image_shape
    if augment.channel_shift and min(height, width) > 1:
        raise InputError("Augment(channel_shift=...) would wrap these images around their edges. Use image_shift=.")
    if augment.image_shift and augment.image_shift >= min(height, width):
        raise InputError(f"Augment(image_shift={augment.image_shift}) must be below the images' {height} × {width}.")


def generators(seed: Sequence[int]) -> Callable[[int], np.random.Generator]:
    """A function from a trial's index to its own random stream, valid until the next call."""
    bits = np.random.PCG64(np.random.SeedSequence([len(seed), *map(int, seed)]))
    origin = bits.state
    rng = np.random.Generator(bits)

    def of_trial(index: int) -> np.random.Generator:
        # Several times cheaper than seeding a new generator.
        bits.state = origin
        bits.advance(index * _JUMP % 2**128)
        return rng

    return of_trial


class Variation:
    """One draw of an ``Augment`` for one trial.

    Attributes:
        length: the trial's new length.
        first: the steps of silence that a shift has put in front.
    """

    def __init__(self, augment: Augment, rng: np.random.Generator, data: Contents, row: int) -> None:
        self._augment = augment
        self._rng = rng
        self._channels = data.store.channels
        self._old_length = int(data.store.lengths[row])
        stretch, shift, roll, width, place = rng.random(5).tolist()

        low, high = augment.stretch
        self._factor = min(low * (high / low) ** stretch, high)
        stretched = max(1, _edge(self._old_length, self._factor))
        earliest = min(int(at[row]) for at in data.events.values())
        room = min(augment.shift, _edge(earliest, self._factor), stretched - 1)
        self._shift = _pick(shift, -room, augment.shift)
        self.length = stretched + self._shift
        self.first = max(self._shift, 0)

        masked = _pick(width, 0, augment.mask_channels)
        start = _pick(place, 0, self._channels - masked)
        self._band = slice(start, start + masked)
        self._moves = self._channel_moves(_pick(roll, -augment.channel_shift, augment.channel_shift), data.image_shape)

    def event(self, step: int) -> int:
        if step == self._old_length:
            return self.length
        return min(_edge(step, self._factor) + self._shift, self.length - 1)

    def sources(self) -> np.ndarray:
        """The old step that each new step from ``first`` on shows."""
        centres = np.arange(self.first - self._shift + 0.5, self.length - self._shift)
        return np.minimum((centres / self._factor).astype(np.intp), self._old_length - 1)

    def moved(self, values: np.ndarray) -> np.ndarray:
        """(..., F) values on their new channels."""
        if self._moves is None:
            return values
        moved = np.zeros((*values.shape[:-1], self._channels + 1), values.dtype)
        moved[..., np.maximum(self._moves, -1)] = values  # Those that are lost go to the spare channel.
        return moved[..., :-1]

    def frames(self, frames: np.ndarray, out: np.ndarray) -> None:
        """Write the varied (T_i, F) values into the zeros of ``out``, which is (length, F)."""
        out[self.first :] = self.moved(frames.take(self.sources(), 0))
        if self._augment.noise:
            noise = self._rng.standard_normal(out.shape, np.float32)
            noise *= self._augment.noise
            out += noise
            out[:, self._band] = 0

    def positions(self, positions: np.ndarray) -> np.ndarray:
        """The varied ``step * F + channel`` of each spike, ascending. Each option costs time only if it is used."""
        augment = self._augment
        stretched = self._factor != 1
        # A spike that is lost, off the channels or before the first step, gets a negative position.
        moved = positions + self._shift * self._channels
        if stretched or self._moves is not None:
            step = positions // self._channels
            if self._moves is not None:
                channel = positions - step * self._channels
                moved += (self._moves - np.arange(self._channels, dtype=np.int32)).take(channel, mode="wrap")
            if stretched:
                moved += (self._stretched(step) - step) * self._channels
        keep = moved >= 0
        if augment.drop:
            keep &= self._rng.random(len(moved), np.float32) >= augment.drop
        moved = moved[keep]
        if stretched or augment.flip_x or augment.flip_y:
            moved.sort()
        return moved

    def _stretched(self, step: np.ndarray) -> np.ndarray:
        """A spike lands anywhere in the steps that its own step became; else stretching would leave gaps."""
        edges = np.ceil(np.arange(self._old_length + 1) * self._factor - 0.5).astype(np.int32)
        counts = np.diff(step.searchsorted(np.arange(self._old_length + 1, dtype=step.dtype)))
        spread = self._rng.random(len(step), np.float32)
        spread *= np.diff(edges).astype(np.float32).repeat(counts)
        return np.minimum(edges[:-1].repeat(counts) + spread.astype(np.int32), self.length - self._shift - 1)

    def _channel_moves(self, roll: int, image_shape: ImageShape | None) -> np.ndarray | None:
        """(F,) the channel that each becomes, or a negative number if it is lost. None if all stay."""
        augment = self._augment
        as_image = image_shape is not None and any(getattr(augment, name) for name in IMAGE_OPTIONS)
        if not (as_image or roll or self._band.stop > self._band.start):
            return None
        moves: np.ndarray = np.arange(self._channels, dtype=np.int32)
        lost: np.ndarray = np.zeros(self._channels, bool)
        if as_image and image_shape is not None:
            planes, height, width = image_shape
            y, y_lost = self._moved_axis(height, augment.flip_y)
            x, x_lost = self._moved_axis(width, augment.flip_x)
            moves = ((moves[:planes, None] * height + y)[..., None] * width + x).ravel()
            lost = np.tile((y_lost[:, None] | x_lost).ravel(), planes)
        moves += roll
        lost |= (moves < 0) | (moves >= self._channels) | ((moves >= self._band.start) & (moves < self._band.stop))
        moves[lost] = -(self.length + max(-self._shift, 0)) * self._channels  # More than any step makes up for.
        return moves

    def _moved_axis(self, size: int, may_flip: bool) -> tuple[np.ndarray, np.ndarray]:
        """Where each pixel of an axis goes, and whether that is off the image."""
        flip, shift = self._rng.random(2).tolist()
        most = self._augment.image_shift
        pixels: np.ndarray = np.arange(size, dtype=np.int32)
        pixels = (pixels[::-1] if may_flip and flip < 0.5 else pixels) + _pick(shift, -most, most)
        return pixels, (pixels < 0) | (pixels >= size)


def _edge(step: int, factor: float) -> int:
    """The first new step whose centre lies at or after the old ``step``."""
    return math.ceil(step * factor - 0.5)


def _pick(uniform: float, low: int, high: int) -> int:
    return low + int(uniform * (high - low + 1))
