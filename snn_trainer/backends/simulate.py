"""Whole trials on any back end: a chunk at a time where they are long, and a share a device where there are several."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from ..batch import TRIAL_AXIS, Compact, Inputs, SpikeList
from ..circuit.core import Circuit, Program, Runner, Span, State, Trace
from ..errors import InputError, whole_number
from .loop import for_loop
from .select import Backend


@dataclass(frozen=True)
class Chunking:
    """Keep only every ``remat``-th state for the backward pass; cut the gradient every ``truncate`` steps."""

    remat: int | None = None
    truncate: int | None = None

    def __post_init__(self) -> None:
        for name, steps in vars(self).items():
            if steps is not None:
                whole_number(f"{name}, which counts steps,", steps)
        if self.remat and self.truncate and self.truncate % self.remat:
            raise InputError(f"truncate={self.truncate} must be a multiple of remat={self.remat}.")

    def size(self, steps: int) -> int:
        return min(self.remat or self.truncate or steps, steps)


def simulate(
    backend: Backend,
    circuit: Program,
    inputs: Inputs,
    span: Span,
    *,
    state: object = None,
    chunking: Chunking | None = None,
    mesh: Mesh | None = None,
    keeps_state: bool = True,
) -> Trace:
    """Run (steps, B, F) inputs, or compact ones, from ``state`` or else from a circuit's rest.

    Without ``keeps_state``, the trace may lack its last state.
    """
    assert not getattr(circuit, "norms", ()), "A circuit with norms runs in pieces."
    chunks = chunking or Chunking()
    if isinstance(circuit, Circuit) and circuit.stateful() and chunks.remat is None:
        # A backward pass would otherwise hold every trial's weights at every step.
        steps = chunks.truncate or span.steps
        sizes = (size for size in range(math.isqrt(steps), steps + 1) if not chunks.truncate or steps % size == 0)
        chunks = Chunking(next(sizes), chunks.truncate)
    stays_listed = backend.max_events_per_step > 0 if chunks.size(span.steps) == span.steps else backend.lists_in_chunks
    if isinstance(inputs, Compact) and not (stays_listed if isinstance(inputs, SpikeList) else backend.holds_stills):
        inputs = inputs.dense()

    is_whole = state is None and not keeps_state and chunks.size(span.steps) == span.steps
    from_rest = backend.run_from_rest if is_whole else None

    def run(circuit: Program, inputs: Inputs, state: object, lengths: jax.Array, keys: jax.Array) -> Trace:
        own = span._replace(lengths=lengths, keys=keys)
        return _in_chunks(from_rest or backend.run, circuit, inputs, state, own, chunks)

    if mesh is not None:
        # Left to itself, XLA would hand every device's kernel the whole batch.
        first: Any = PartitionSpec(TRIAL_AXIS)
        second: Any = PartitionSpec(None, TRIAL_AXIS)
        states: Any = None if from_rest else State(first, second)
        specs = (PartitionSpec(), first if isinstance(inputs, Compact) else second, states, first, first)
        results = Trace(second, first, second, states)
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False)
    if state is None and from_rest is None and isinstance(circuit, Circuit):
        state = circuit.rest(len(span.lengths))
    return run(circuit, inputs, state, span.lengths, span.keys)


def check_length(steps: int, exact_steps: float) -> None:
    if steps > exact_steps:
        raise InputError(
            f"This network counts in integers, which the kernels hold exactly for {exact_steps:,} steps, not "
            f'{steps:,}. Use backend="loop".'
        )


def _in_chunks(run: Runner, circuit: Program, inputs: Inputs, state: object, span: Span, chunking: Chunking) -> Trace:
    size = chunking.size(span.steps)
    if size == span.steps:
        return run(circuit, inputs, state, span)

    def cut(value: jax.Array, offset: jax.Array) -> jax.Array:
        if chunking.truncate is None or not jnp.issubdtype(value.dtype, jnp.inexact):
            return value
        return jnp.where(offset % chunking.truncate == 0, jax.lax.stop_gradient(value), value)

    def advance(carry: tuple, offset: jax.Array, part: jax.Array | None) -> tuple[tuple, tuple]:
        counts, state = carry
        state = jax.tree.map(partial(cut, offset=offset), state)
        end = span.start + span.steps  # The last chunk is filled up with steps that must change nothing.
        chunk = Span(span.start + offset, size, jnp.minimum(span.lengths, end), span.keys)
        trace = run(circuit, inputs if part is None else part, state, chunk)
        return (jax.tree.map(jnp.add, counts, trace.counts), trace.state), (trace.outputs, trace.signals)

    parts = None
    if not isinstance(inputs, Compact):
        parts = jnp.pad(inputs, ((0, -span.steps % size), (0, 0), (0, 0))).reshape(-1, size, *inputs.shape[1:])
    (counts, state), kept = for_loop(
        jax.checkpoint(advance, prevent_cse=False) if chunking.remat else advance,
        (circuit.no_counts(len(span.lengths)), state),
        (jnp.arange(0, span.steps, size, dtype=jnp.int32), parts),
    )
    outputs, signals = jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:])[: span.steps], kept)
    return Trace(outputs, counts, signals, state)
