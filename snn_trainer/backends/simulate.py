"""Whole trials on any back end: a chunk at a time where they are long, and a share a device where there are several."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from ..batch import TRIAL_AXIS, SpikeList
from ..errors import InputError, whole_number
from .circuit import Circuit, Runner, Span, State, Trace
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

    def split(self, inputs: jax.Array) -> jax.Array:
        """(T, ...) as (chunks, size, ...), with zeros after the end."""
        size = self.size(len(inputs))
        padded = jnp.pad(inputs, [(0, -len(inputs) % size)] + [(0, 0)] * (inputs.ndim - 1))
        return padded.reshape(-1, size, *inputs.shape[1:])

    def carried(self, value: jax.Array, start: jax.Array) -> jax.Array:
        """A state as it enters the chunk that begins at ``start``."""
        if self.truncate is None:
            return value
        return jnp.where(start % self.truncate == 0, jax.lax.stop_gradient(value), value)


def simulate(
    backend: Backend,
    circuit: Circuit,
    inputs: Any,
    span: Span,
    *,
    state: State | None = None,
    chunking: Chunking | None = None,
    mesh: Mesh | None = None,
) -> Trace:
    """Run (steps, B, F) inputs, or a ``SpikeList``, from ``state`` or else from rest."""
    chunks = chunking or Chunking()
    stays_listed = backend.most_listed > 0 if chunks.size(span.steps) == span.steps else backend.lists_in_chunks
    if isinstance(inputs, SpikeList) and not stays_listed:
        inputs = inputs.dense()

    def run(circuit: Circuit, inputs: Any, state: State, lengths: jax.Array, keys: jax.Array) -> Trace:
        own = span._replace(lengths=lengths, keys=keys)
        return _in_chunks(backend.run, circuit, inputs, state, own, chunks)

    if mesh is not None:
        # Left to itself, XLA would hand every device's kernel the whole batch.
        first: Any = PartitionSpec(TRIAL_AXIS)
        second: Any = PartitionSpec(None, TRIAL_AXIS)
        states = State(first, second)
        specs = (PartitionSpec(), first if isinstance(inputs, SpikeList) else second, states, first, first)
        results = Trace(second, first, second, states)
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False)
    return run(circuit, inputs, circuit.rest(len(span.lengths)) if state is None else state, span.lengths, span.keys)


def _in_chunks(run: Runner, circuit: Circuit, inputs: Any, state: State, span: Span, chunking: Chunking) -> Trace:
    size = chunking.size(span.steps)
    if size == span.steps:
        return run(circuit, inputs, state, span)
    listed = isinstance(inputs, SpikeList)

    def advance(carry: tuple, chunk: tuple) -> tuple[tuple, tuple]:
        counts, state = carry
        offset, part = chunk
        state = jax.tree.map(lambda value: chunking.carried(value, offset), state)
        trace = run(circuit, inputs if listed else part, state, span._replace(start=span.start + offset, steps=size))
        return (jax.tree.map(jnp.add, counts, trace.counts), trace.state), (trace.outputs, trace.signals)

    widths = circuit.widths()
    counts = {name: jnp.zeros((len(span.lengths), widths[name]), circuit.dtype) for name in circuit.counted}
    (counts, state), kept = jax.lax.scan(
        jax.checkpoint(advance, prevent_cse=False) if chunking.remat else advance,
        (counts, state),
        (jnp.arange(0, span.steps, size, dtype=jnp.int32), None if listed else chunking.split(inputs)),
    )
    outputs, signals = jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:])[: span.steps], kept)
    return Trace(outputs, counts, signals, state)
