"""One pass of the hooks over a batch, inside a compiled step: how the network is run, and what its run gave."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import brainpy.math as bm
import jax
import jax.numpy as jnp

from ..batch import Batch, map_trials, stored_inputs
from ..networks import Activity, Driver, Mode
from .tally import Sums, joined

Function = Callable[[Batch], Any]


class Moment(NamedTuple):
    """What tells one update from the next, besides its batch."""

    numbers: Any  # uint32: the seed, and the update's number.
    progress: Any  # As in Mode.
    votes: Any  # Among joined processes, the signal that each device's has received.
    lesions: dict[str, Any]

    def key(self) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.numbers[0]), self.numbers[1])

    def signal(self) -> Any:
        return 0 if self.votes is None else self.votes.max()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conditions:
    """The same, for a batch that is evaluated."""

    keys: Any
    lesions: dict[str, Any]
    function: str = field(metadata={"static": True})  # The name of the Trainer's method that is run.
    noise: bool = field(metadata={"static": True})
    record: bool = field(metadata={"static": True})

    def switches(self) -> dict[str, bool]:
        return {"noise": self.noise, "record": self.record, "voltages": self.record}


class Rehearsal(NamedTuple):
    """A pass that has been traced, with shapes in place of its arrays, so that it can be traced again."""

    function: Function
    batch: Batch
    mode: Mode
    activities: list[Activity]


class _SpikesNeededError(Exception):
    """A hook asked for the spikes of a run that did not keep them."""


class Passes:
    """Gives ``forward`` and ``rasters``, whose only argument is the batch, the mode of the pass that they are in."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._mode = Mode()
        self._observed: list[Activity] = []  # Also those of a ``forward`` that calls ``net.run`` itself.
        self._runs: list[tuple[Batch, Activity]] = []
        self._stand_ins: list[Activity] = []
        self._may_retry = False
        self._keeps_spikes: set[str] = set()
        self.rehearsals: list[Rehearsal] = []

    def through(self, function: Function, batch: Batch, mode: Mode, key: jax.Array) -> Any:
        """``function(batch)``, with the network in ``mode`` and ``bm.random`` at ``key``."""
        mode = replace(mode, record=mode.record or function.__name__ in self._keeps_spikes)
        bm.random.DEFAULT.value = key  # Compiled puts the global generator back.
        self._mode = mode
        try:
            with self._driver.observing(mode) as self._observed:
                result = function(batch)
            if self._may_retry:
                plain = replace(mode, keys=None, lesions={}, progress=1.0)
                activities = [_shapes(activity) for _, activity in self._runs]
                self.rehearsals.append(Rehearsal(function, _shapes(batch), plain, activities))
            return result
        except _SpikesNeededError:
            self._keeps_spikes.add(function.__name__)
            raise
        finally:
            self._mode = Mode()
            self._observed = []
            self._runs = []

    def retrying(self, trace: Callable[[], None]) -> None:
        """Trace a step, and once more if it turns out to need the spikes."""
        self._may_retry = True
        try:
            trace()
        except _SpikesNeededError:
            trace()
        finally:
            self._may_retry = False

    def rehearse(self, rehearsal: Rehearsal, batch: Batch, keys: jax.Array) -> Any:
        """A pass in which zeros stand in for the network's runs, which makes it quick to trace."""
        self._stand_ins = list(rehearsal.activities)
        try:
            mode = replace(rehearsal.mode, keys=keys)
            return self.through(rehearsal.function, batch, mode, jax.random.key(keys[0]))
        finally:
            self._stand_ins = []

    def run(self, batch: Batch) -> Activity:
        activity = self._run(batch, self._mode)
        self._observed.append(activity)
        return activity

    def counts(self) -> dict[str, jax.Array]:
        """Each spiking population's (B, H) spikes in the latest run."""
        counts = self._observed[-1].counts if self._observed else {}
        return {name: counts[name] for name in self._driver.spiking if name in counts}

    def recorded(self, batch: Batch) -> Activity:
        """The latest run; or a new one, where ``forward`` made none."""
        return self._observed[-1] if self._observed else self.run(batch)

    def rasters(self, batch: Batch) -> list[jax.Array]:
        same = [activity for ran, activity in self._runs if ran is batch]
        if same and not self._mode.record and self._may_retry:
            raise _SpikesNeededError
        activity = same[0] if same and self._mode.record else self._run(batch, replace(self._mode, record=True))
        return [activity.spikes[name] for name in self._driver.spiking]

    def _run(self, batch: Batch, mode: Mode) -> Activity:
        if self._stand_ins:
            jax.lax.optimization_barrier((stored_inputs(batch), batch.lengths))  # The trace shows what would be run.
            activity = jax.tree.map(lambda like: jax.lax.full(like.shape, 0, like.dtype), self._stand_ins.pop(0))
        else:
            activity = self._driver.run(batch, mode)
        self._runs.append((batch, activity))
        return activity


def accumulated(
    gradient: Callable[..., tuple[dict[str, jax.Array], Sums]],
    batch: Batch,
    key: jax.Array,
    micro_batch: int | None,
    trained: Mapping[str, Any],
    debug: bool,
) -> tuple[dict[str, jax.Array], Sums]:
    """``gradient(part, its trials' keys, its key)``, added up over the parts of a batch."""
    keys = jax.random.bits(key, (batch.size,), jnp.uint32)
    parts = -(-batch.size // (micro_batch or batch.size))
    if parts == 1:
        return gradient(batch, keys, jax.random.fold_in(key, 0))

    def add(total: dict[str, jax.Array], index: jax.Array) -> tuple[dict[str, jax.Array], Sums]:
        def part(values: jax.Array, axis: int) -> jax.Array:
            # Every parts-th trial, so that each device keeps working on its own.
            shape = (*values.shape[:axis], -1, parts, *values.shape[axis + 1 :])
            return jnp.take(values.reshape(shape), index, axis + 1)

        grads, sums = gradient(map_trials(part, batch), part(keys, 0), jax.random.fold_in(key, index))
        return {path: total[path] + grads[path] for path in total}, sums

    zeros = {path: jnp.zeros_like(variable.value) for path, variable in trained.items()}
    with jax.disable_jit(debug):
        grads, sums = bm.scan(add, zeros, jnp.arange(parts))
    return grads, joined(sums)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tree)
