"""The reference back end: a program's step, in plain JAX, under ``bm.for_loop``."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import brainpy.math as bm
import brainstate
import jax
import jax.numpy as jnp

from ..batch import Inputs, SpikeList
from ..circuit.core import PORT, Circuit, Program, Signals, Span, State, Trace
from ..circuit.draws import Moment
from . import sparse_inputs

Carry = TypeVar("Carry")

# Mapping the pages of what is stored takes a third of a large step. So there the state is stored once a stretch.
_MANY_VALUES = 2**22
_STRETCH = 8


def for_loop(
    body: Callable[..., tuple[Carry, Any]], carry: Carry, operands: tuple, unroll: int = 1
) -> tuple[Carry, Any]:
    """``bm.for_loop`` over a pure ``body(carry, *operands)``, which returns the next carry and what to keep."""
    held = brainstate.ShortTermState(carry)

    def advance(*operands: jax.Array) -> Any:
        held.value, kept = body(held.value, *operands)
        return kept

    kept = bm.for_loop(advance, operands, unroll=unroll)
    return held.value, kept


def run(circuit: Circuit, inputs: Inputs, state: State, span: Span) -> Trace:
    """Every block at every step. On a CPU that beats dense products over all steps, whose arrays miss the cache."""
    if isinstance(inputs, SpikeList):
        if inputs.positions.shape[1] / inputs.steps < sparse_inputs.break_even(circuit):
            circuit, inputs = sparse_inputs.premultiplied(circuit, inputs)
        else:
            inputs = inputs.dense()
    # Only the state and the ports' sums are stored for the backward pass: the rest is cheaper to redo.
    redone = partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(PORT))
    stored = span.steps * len(span.lengths) * sum(block.width for block in circuit.blocks)
    return run_steps(circuit, inputs, state, span, redone, _STRETCH if stored > _MANY_VALUES else 0)


def run_steps(
    program: Program, inputs: jax.Array, state: object, span: Span, wrap: Callable = lambda f: f, stretch: int = 0
) -> Trace:
    """The ``Runner`` of any program. ``wrap`` is applied to each step, and to each ``stretch`` of so many steps."""

    def body(carry: tuple[Any, Signals], time: jax.Array, x: jax.Array) -> tuple[tuple[Any, Signals], Signals]:
        state, counts = carry
        alive = (time < span.lengths)[:, None]
        state, sent = program.step(state, jnp.where(alive, x, 0), Moment(time, span.keys), alive[:, 0])
        counts = {name: count + jnp.where(alive, sent[name], 0) for name, count in counts.items()}
        kept = {name: jnp.where(alive, sent[name], 0) for name in (*program.outputs, *program.recorded)}
        return (state, counts), kept

    def several(carry: tuple[Any, Signals], *operands: jax.Array) -> tuple[tuple[Any, Signals], Signals]:
        return for_loop(wrap(body), carry, operands)

    carry = state, program.no_counts(len(span.lengths))
    operands = span.moment().times, inputs
    stretched = span.steps - span.steps % stretch if stretch else 0
    parts = []
    if stretched:
        stretches = tuple(x[:stretched].reshape(-1, stretch, *x.shape[1:]) for x in operands)
        carry, kept = for_loop(wrap(several), carry, stretches)
        parts.append({name: x.reshape(stretched, *x.shape[2:]) for name, x in kept.items()})
    if stretched < span.steps or not parts:
        carry, kept = several(carry, *(x[stretched:] for x in operands))
        parts.append(kept)
    state, counts = carry
    signals = jax.tree.map(lambda *own: jnp.concatenate(own), *parts)
    return Trace.of(program, signals, counts, state)
