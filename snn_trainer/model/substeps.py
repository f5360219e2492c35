"""Running a network in finer steps than its data has. An input is held for all of them."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from ..backends.simulate import Chunking
from ..batch import Batch, Inputs, SpikeList, StillInputs, stored_inputs
from ..circuit.core import Span, Trace
from ..networks.mode import Mode


def refined(batch: Batch, mode: Mode, substeps: int) -> tuple[Inputs, Span, Mode]:
    """A batch's inputs with the interventions' gates, its span and the mode's chunks, in the network's steps."""
    inputs = stored_inputs(batch)
    if gates := [own.gate(batch)[..., None] for own in mode.interventions if own.is_timed]:
        inputs = jnp.concatenate([batch.inputs, *gates], axis=2)
    if substeps > 1:
        if isinstance(inputs, StillInputs):
            inputs = StillInputs(inputs.frame, inputs.lengths * substeps, inputs.steps * substeps)
        else:
            inputs = jnp.repeat(inputs.dense() if isinstance(inputs, SpikeList) else inputs, substeps, axis=0)
        chunks = (steps and steps * substeps for steps in (mode.chunking.remat, mode.chunking.truncate))
        mode = replace(mode, chunking=Chunking(*chunks))
    keys = jnp.arange(batch.size, dtype=jnp.uint32) if mode.keys is None else mode.keys
    lengths = jnp.asarray(batch.lengths, jnp.int32)
    return inputs, Span(0, batch.steps * substeps, lengths * substeps, keys), mode


def coarsened(trace: Trace, substeps: int) -> Trace:
    """A trace in the data's steps: the spikes within each are summed, and all else is as at its end."""

    def coarse(values: jax.Array, is_summed: bool) -> jax.Array:
        return values.reshape(-1, substeps, *values.shape[1:]).sum(1) if is_summed else values[substeps - 1 :: substeps]

    if substeps == 1:
        return trace
    signals = {name: coarse(values, name in trace.counts) for name, values in trace.signals.items()}
    return trace._replace(outputs=coarse(trace.outputs, False), signals=signals)
