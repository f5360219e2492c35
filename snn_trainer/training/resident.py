"""Keeping a training set on the accelerator, so that a step sends only its trials' indices."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from ..batch import Batch, map_trials
from ..trials import Trials

_MOST_BYTES = 2**31  # It passes through the host's memory in one piece.


def suits(trials: Trials) -> bool:
    """Whether there is an accelerator, and the trials would take under a quarter of its memory."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return False
    room = min((device.memory_stats() or {}).get("bytes_limit", 0) // 4, _MOST_BYTES)
    first = trials[0]
    per_trial = first.inputs.nbytes + (0 if first.targets is None else first.targets.nbytes)
    return len(trials) * per_trial <= room


class Resident:
    def __init__(self) -> None:
        self._trials: Trials | None = None

    def take(self, trials: Trials, whole: Callable[[int], Batch], chosen: np.ndarray, size: int, steps: int) -> Batch:
        """``whole(steps)`` makes a batch of all the trials and one filler after them."""
        if self._trials is not trials:
            self._trials, self._whole = trials, jax.device_put(whole(int(trials.lengths.max())))
        indices = np.pad(chosen, (0, size - len(chosen)), constant_values=len(trials)).astype(np.int32)
        return _take(self._whole, indices, steps)


@partial(jax.jit, static_argnums=2)
def _take(whole: Batch, indices: jax.Array, steps: int) -> Batch:
    return map_trials(lambda values, axis: values[:steps, indices] if axis else values[indices], whole)
