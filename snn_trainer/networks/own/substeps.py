"""Running a network in finer steps than its data has. An input is held for all of them."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ...backends.circuit import Span
from ...backends.simulate import Chunking
from ...batch import Batch, stored_inputs
from ..mode import Activity, Mode
from .loop import Run, dense


def refined(batch: Batch, mode: Mode, substeps: int) -> tuple[Any, Span, Mode]:
    """A batch's inputs, its span and the mode's chunks, in the network's steps."""
    inputs = stored_inputs(batch)
    if substeps > 1:
        inputs = jnp.repeat(dense(inputs), substeps, axis=0)
        chunks = (steps and steps * substeps for steps in (mode.chunking.remat, mode.chunking.truncate))
        mode = replace(mode, chunking=Chunking(*chunks))
    keys = jnp.arange(batch.size, dtype=jnp.uint32) if mode.keys is None else mode.keys
    lengths = jnp.asarray(batch.lengths, jnp.int32)
    return inputs, Span(0, batch.steps * substeps, lengths * substeps, keys), mode


def coarsened(run: Run, populations: Collection[str], substeps: int) -> Activity:
    """A run in the data's steps: the spikes within each are summed, and all else is as at its end."""

    def at_ends(values: jax.Array) -> jax.Array:
        return values[substeps - 1 :: substeps] if substeps > 1 else values

    def summed(values: jax.Array) -> jax.Array:
        return values.reshape(-1, substeps, *values.shape[1:]).sum(1) if substeps > 1 else values

    voltages = zip(populations, run.voltages, strict=False)
    return Activity(
        at_ends(run.outputs),
        dict(zip(populations, run.counts, strict=True)),
        {name: summed(values) for name, values in zip(populations, run.spikes, strict=False)},
        {name: at_ends(values) for name, values in voltages if values is not None},
    )


def advice(built: float, wanted: float, substeps: int) -> str:
    """What to do about a network that was built for one step, in ms, and gets data with another."""
    ratio = round(wanted / built)
    text = f"Build the network inside `with bm.training_environment(dt={wanted:g}):`, or bin the data again."
    if ratio >= 1 and ratio != substeps and math.isclose(ratio * built, wanted, rel_tol=0.02):
        text += f" To keep both steps, give the Trainer substeps={ratio}."
    return text
