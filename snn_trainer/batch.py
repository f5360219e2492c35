"""A batch of trials, padded to a fixed shape: what the compiled step and a subclass's hooks receive."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .errors import InputError

NO_SPIKE = np.iinfo(np.int32).max
TRIAL_AXIS = "trials"  # Its name on a mesh of devices.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SpikeList:
    """Spike counts as events.

    ``positions`` is int32 (B, capacity). A trial's row holds ``step * channels + channel`` once for each spike,
    in ascending order, then ``NO_SPIKE`` to its end.
    """

    positions: Any
    steps: int = field(metadata={"static": True})
    channels: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.steps, self.positions.shape[0], self.channels

    def dense(self) -> jax.Array:
        step, channel = jnp.divmod(self.positions, self.channels)
        trial = jnp.arange(self.shape[1])[:, None]
        return jnp.zeros(self.shape, jnp.float32).at[step, trial, channel].add(1.0, mode="drop")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StillInputs:
    """A (B, channels) ``frame`` that is held for the (B,) ``lengths`` of the trials."""

    frame: Any
    lengths: Any
    steps: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int]:
        trials, channels = self.frame.shape
        return self.steps, trials, channels

    def dense(self) -> jax.Array:
        return jnp.where((jnp.arange(self.steps)[:, None] < self.lengths)[..., None], self.frame, 0)


Compact = SpikeList | StillInputs
"""Inputs without an axis of time. Their arrays have the trials first."""

Inputs = Compact | jax.Array
"""A batch's inputs in the form that they were gathered in."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Tags:
    """A column of text in a batch. JAX holds no text, so each value travels as a 64-bit hash, and can be compared.

    Whole numbers past 32 bits, such as ids, travel in the same way.

    Attributes:
        codes: uint32 (B, 2).

    Example:
        >>> sides = Tags.of(np.array(["left", "right", "left"]))
        >>> (sides == "left").tolist(), sides.isin(["right", "up"]).tolist()
        ([True, False, True], [False, True, False])
    """

    codes: Any

    @staticmethod
    def of(values: np.ndarray) -> "Tags":
        digests = b"".join(hashlib.blake2b(str(value).encode(), digest_size=8).digest() for value in values.flat)
        return Tags(np.frombuffer(digests, "<u4").reshape(*values.shape, 2))

    def __eq__(self, value: object) -> Any:
        other = value if isinstance(value, Tags) else Tags.of(np.asarray(value))
        return (self.codes == other.codes).all(-1)

    def __ne__(self, value: object) -> Any:
        return ~(self == value)

    def isin(self, values: Iterable[str | int]) -> Any:
        """Bool (B,): whether each trial's value is one of these."""
        return (self.codes[..., None, :] == Tags.of(np.array(list(values))).codes).all(-1).any(-1)

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise InputError('A column of text in a batch can only be compared: use == "name", != or .isin([...]).')


class _NoSuchColumnError(InputError, KeyError):
    __str__ = InputError.__str__


class _Info(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise _NoSuchColumnError(f"These trials have no info[{name!r}]. Their columns are {sorted(self)}.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """B trials of T steps. Trials that only fill the batch up have length 0, and no weight in the loss.

    Attributes:
        inputs: float (T, B, F), zero past each trial's length.
        targets: (B,), (B, K), (T, B) or (T, B, K); None for trials without labels.
        onsets: (B,) step indices; the same as ``events["onset"]``.
        lengths: (B,) steps.
        events: each named event's (B,) step indices.
        mask: the trials' flags or weights, (T, B) or (T, B, K); None if they have none.
        info: each column of the trials' ``info``, (B,). A column of text can be compared, by ``==``, ``!=`` and
            ``isin``, to give a bool (B,).

    Example:
        >>> from snn_trainer import Trials
        >>> from snn_trainer.trials.access import make_batch
        >>> trials = Trials(np.ones((4, 2, 3)), [0, 1], info={"gain": [0.5, 2.0], "side": ["left", "right"]})
        >>> batch = make_batch(trials, [0, 1], size=2, steps=4)
        >>> batch.steps, batch.size, batch.info["gain"].tolist(), (batch.info["side"] == "left").tolist()
        (4, 2, [0.5, 2.0], [True, False])
    """

    _inputs: Any  # Compact, or (T, B, F) of uint8 or float.
    targets: Any
    lengths: Any
    events: dict[str, Any]
    mask: Any = None
    _per_step: bool = field(default=False, metadata={"static": True})  # Whether targets start with (T, B).
    _info: dict[str, Any] = field(default_factory=dict)

    @property
    def info(self) -> dict[str, Any]:
        return _Info(self._info)

    @property
    def inputs(self) -> jax.Array:
        return as_floats(self._inputs)

    @property
    def onsets(self) -> Any:
        return self.events["onset"]

    @property
    def steps(self) -> int:
        return self._inputs.shape[0]

    @property
    def size(self) -> int:
        return self._inputs.shape[1]

    def with_inputs(self, inputs: Any) -> "Batch":
        """The same trials with other (T, B, F) inputs.

        Example:
            >>> batch = Batch(np.ones((4, 1, 3)), None, lengths=np.array([4]), events={"onset": np.array([0])})
            >>> batch.with_inputs(batch.inputs[..., :2]).inputs.shape
            (4, 1, 2)
        """
        return replace(self, _inputs=inputs)


def stored_inputs(batch: Batch) -> Any:
    """The inputs in the form they were gathered in: compact, or (T, B, F) of uint8 or float."""
    return batch._inputs


def targets_per_step(batch: Batch) -> bool:
    """Whether the targets start with (T, B)."""
    return batch._per_step


def as_floats(inputs: Any) -> jax.Array:
    """Inputs in any stored form as a float (T, B, F) array."""
    inputs = inputs.dense() if isinstance(inputs, Compact) else jnp.asarray(inputs)
    return inputs if jnp.issubdtype(inputs.dtype, jnp.floating) else inputs.astype(jnp.float32)


def map_trials(function: Callable[[Any, int], Any], batch: Batch) -> Batch:
    """Apply ``function(array, trial_axis)`` to every array of a batch."""
    inputs = batch._inputs
    inputs = (
        jax.tree.map(lambda array: function(array, 0), inputs) if isinstance(inputs, Compact) else function(inputs, 1)
    )
    return replace(
        batch,
        _inputs=inputs,
        targets=None if batch.targets is None else function(batch.targets, int(batch._per_step)),
        lengths=function(batch.lengths, 0),
        events={name: function(steps, 0) for name, steps in batch.events.items()},
        mask=None if batch.mask is None else function(batch.mask, 1),
        _info=jax.tree.map(lambda column: function(column, 0), batch._info),
    )
