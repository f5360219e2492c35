"""One pass of the hooks over a batch, inside a compiled step: how the network is run, and what its run gave."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import brainpy.math as bm
import jax
import jax.numpy as jnp

from .. import fingerprints
from ..backends.simulate import Chunking
from ..batch import Batch, map_trials, stored_inputs
from ..circuit.core import Trace
from ..model.driver import Driver
from ..networks.mode import Intervention, Mode, state_signal
from .options import Options
from .tally import Sums, joined

Function = Callable[[Batch], Any]


class UpdateConditions(NamedTuple):
    """What tells one update from the next, besides its batch."""

    numbers: Any  # uint32: the seed, and the update's number.
    progress: Any  # As in Mode.
    votes: Any  # Among joined processes, the signal that each device's has received.
    interventions: tuple[Intervention, ...]

    def key(self) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.numbers[0]), self.numbers[1])

    def signal(self) -> Any:
        return 0 if self.votes is None else self.votes.max()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EvaluationConditions:
    """Random keys, interventions and switches of one evaluation batch."""

    keys: Any
    interventions: tuple[Intervention, ...]
    states: tuple[str, ...] = field(metadata={"static": True})  # Those that are recorded.
    function: str = field(metadata={"static": True})  # The name of the Evaluator's method that is run.
    noise: bool = field(metadata={"static": True})
    labels_by_step: bool | None = field(metadata={"static": True})  # How trials without labels are answered.


class Rehearsal(NamedTuple):
    """A pass that has been traced, with shapes in place of its arrays, so that it can be traced again."""

    function: Function
    batch: Batch
    mode: Mode
    traces: list[Trace]


class _NotKeptError(Exception):
    """A hook asked for the spikes or the states of a run that did not keep them."""


class Passes:
    """Gives ``forward``, ``rasters`` and ``recorded``, which take no mode, that of the pass that they are in."""

    def __init__(self, options: Options, driver: Driver, mesh: jax.sharding.Mesh | None) -> None:
        self._options = options
        self._driver = driver
        self._mesh = mesh
        self._mode = Mode()
        self._latest: Trace | None = None  # Of the latest run that ``forward`` made.
        self._batch: Batch | None = None  # The pass's own,
        self._forwarded: Batch | None = None  # and that of the latest run.
        self._runs: list[tuple[Batch, Trace]] = []
        self._stand_ins: list[Trace] = []
        self._kept: dict[str, set[str | None]] = {}  # For each function, the states that it reads; None for the spikes.
        self._lacking: set[str | None] = set()
        self._rehearsals: list[Rehearsal] | None = None  # A list only while a step is traced.

    def mode(self, **settings: Any) -> Mode:
        options = self._options
        # A checkpointed chunk is always traced, which would hide its values. Without one the gradient is the same.
        chunking = Chunking(None if options.debug else options.remat, options.truncate)
        return Mode(chunking=chunking, mesh=self._mesh, **settings)

    def through(self, function: Function, batch: Batch, mode: Mode, key: jax.Array) -> Any:
        """``function(batch)``, with the network in ``mode`` and ``bm.random`` at ``key``."""
        kept = self._kept.setdefault(function.__name__, set())
        self._mode = _keeping(mode, kept)
        self._batch = batch
        bm.random.DEFAULT.value = key  # Compiled puts the global generator back.
        try:
            with self._driver.reserved():
                result = function(batch)
            if self._lacking:
                kept |= self._lacking
                raise _NotKeptError
            if self._rehearsals is not None:
                plain = replace(self._mode, keys=None, interventions=(), progress=1.0, learner=None)
                self._rehearsals.append(Rehearsal(function, _shapes(batch), plain, [_shapes(x) for _, x in self._runs]))
            return result
        finally:
            self._mode = Mode()
            self._latest = self._batch = self._forwarded = None
            self._runs = []
            self._lacking = set()

    def tracing(self, trace: Callable[[], None]) -> list[Rehearsal]:
        """Trace a step, and once more if it turns out to need spikes or states. Returns the passes that it made."""
        self._rehearsals = []
        try:
            try:
                trace()
            except _NotKeptError:
                trace()
            return self._rehearsals
        finally:
            self._rehearsals = None

    def rehearse(self, rehearsal: Rehearsal) -> Hashable:
        """What a pass computes just now. Zeros stand in for the network's runs, which makes it quick to trace."""

        def again(batch: Batch, keys: jax.Array) -> Any:
            return self.through(rehearsal.function, batch, replace(rehearsal.mode, keys=keys), jax.random.key(keys[0]))

        self._stand_ins = list(rehearsal.traces)
        try:
            return fingerprints.of_trace(
                again, rehearsal.batch, jax.ShapeDtypeStruct((rehearsal.batch.size,), "uint32")
            )
        finally:
            self._stand_ins = []

    def run(self, batch: Batch) -> Trace:
        self._latest = self._run(batch, self._mode)
        self._forwarded = batch
        return self._latest

    def counts(self) -> dict[str, jax.Array]:
        """Each spiking population's (B, H) spikes in the latest run."""
        return {name: self._latest.counts[name] for name in self._driver.spiking} if self._latest else {}

    def latest(self, batch: Batch) -> Trace:
        """The latest run; or a new one, where ``forward`` made none."""
        return self._latest or self.run(batch)

    def rasters(self, batch: Batch) -> list[jax.Array]:
        trace = self._keeping(batch, None)
        sizes = {} if trace else self._driver.sizes
        return [trace.signals[name] if trace else self._zeros(batch, sizes[name]) for name in self._driver.spiking]

    def state(self, path: str, batch: Batch) -> jax.Array:
        path = self._driver.state_path(path)
        trace = self._keeping(batch, path)
        return trace.signals[state_signal(path)] if trace else self._zeros(batch, self._driver.state_size(path))

    def _keeping(self, batch: Batch, wanted: str | None) -> Trace | None:
        """The run of this batch that holds a state, or the spikes. None where the step is to be traced again for it."""
        if batch is self._batch and self._forwarded and not any(ran is batch for ran, _ in self._runs):
            batch = self._forwarded  # The outputs came from other inputs.
        same = [trace for ran, trace in self._runs if ran is batch]
        mode = _keeping(self._mode, {wanted})
        is_kept = (mode.record, mode.states) == (self._mode.record, self._mode.states)
        if same and is_kept:
            return same[0]
        if not is_kept and self._rehearsals is not None:
            self._lacking.add(wanted)
            return None
        return self._run(batch, mode)

    def _zeros(self, batch: Batch, size: int) -> jax.Array:
        return jnp.zeros((batch.steps, batch.size, size), self._driver.dtype)

    def _run(self, batch: Batch, mode: Mode) -> Trace:
        if self._stand_ins:
            jax.lax.optimization_barrier((stored_inputs(batch), batch.lengths))  # The trace shows what would be run.
            trace = jax.tree.map(lambda like: jax.lax.full(like.shape, 0, like.dtype), self._stand_ins.pop(0))
        else:
            if mode.keys is not None and len(mode.keys) != batch.size:  # A hook may run other trials than the batch's.
                mode = replace(mode, keys=mode.keys[0] + jnp.arange(batch.size, dtype=jnp.uint32))
            trace = self._driver.run(batch, mode)
        self._runs.append((batch, trace))
        return trace


def _keeping(mode: Mode, wanted: set[str | None]) -> Mode:
    states = sorted({*mode.states, *(path for path in wanted if path is not None)})
    return replace(mode, record=mode.record or None in wanted, states=tuple(states))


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


def _shapes(tree: object) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tree)
