"""Keeping a training set on the accelerator, so that a step sends only its trials' indices."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .. import process
from ..batch import Batch, Compact, map_trials, stored_inputs
from ..trials import Trials
from .compiled import SMALL_BYTES

_PIECE_BYTES = 2**28  # What passes through the host's memory at a time.


def room() -> int:
    """The bytes that trials may take: a quarter of an accelerator's memory, and none of a CPU's."""
    device = process.device()
    return 0 if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit", 0) // 4


class Resident:
    def __init__(self) -> None:
        self._trials: Trials | None = None
        self._whole: Batch | None = None  # All the trials, and one filler after them.

    def holds(self, trials: Trials, assemble: Callable[[np.ndarray, int, int], Batch], size: int) -> bool:
        """Move the trials there if they fit. ``assemble(indices, size, steps)`` makes a batch of them.

        Batches of a ``size`` that is small stay on the host, where several of them can share a call.
        """
        if self._trials is not trials:
            self._trials = trials
            self._whole = None
            if room():
                self._whole = _upload(len(trials), size, partial(assemble, steps=int(trials.lengths.max())))  # type: ignore[call-arg]
        return self._whole is not None

    def take(self, chosen: np.ndarray, size: int, steps: int) -> Batch:
        assert self._whole is not None
        indices = np.pad(chosen, (0, size - len(chosen)), constant_values=self._whole.size - 1).astype(np.int32)
        return _take(self._whole, indices, steps)


def _upload(count: int, size: int, assemble: Callable[[np.ndarray, int], Batch]) -> Batch | None:
    per_trial = sum(array.nbytes for array in jax.tree.leaves(assemble(np.arange(1), 1)))
    if count * per_trial > room() or size * per_trial <= SMALL_BYTES:
        return None
    *firsts, last = np.array_split(np.arange(count), min(count, -(-count * per_trial // _PIECE_BYTES)))
    pieces = [jax.device_put(assemble(chosen, len(chosen))) for chosen in firsts]
    pieces.append(jax.device_put(assemble(last, len(last) + 1)))
    axes = map_trials(lambda _, axis: axis, pieces[0])
    return jax.tree.map(lambda axis, *parts: jnp.concatenate(parts, axis), axes, *pieces)


@partial(jax.jit, static_argnums=2)
def _take(whole: Batch, indices: jax.Array, steps: int) -> Batch:
    def pick(values: jax.Array, axis: int) -> jax.Array:
        if axis == 0:
            return values[indices]
        picked = values[:steps, indices]
        return jnp.pad(picked, [(0, steps - len(picked))] + [(0, 0)] * (picked.ndim - 1))

    batch = map_trials(pick, whole)
    inputs = stored_inputs(batch)
    return batch.with_inputs(replace(inputs, steps=steps)) if isinstance(inputs, Compact) else batch
