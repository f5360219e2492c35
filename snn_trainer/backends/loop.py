"""The reference back end: a program's step, in plain JAX, under ``bm.for_loop``."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import brainpy.math as bm
import brainstate
import jax
import jax.numpy as jnp
import numpy as np

from ..batch import Compact, Inputs, SpikeList
from ..circuit.core import INPUT, PORT, Arrays, Block, Circuit, Port, Program, Signals, Span, State, Trace
from ..circuit.draws import Moment
from ..circuit.terms import Dense
from . import sparse_inputs, timings
from .cpu.runner import threads

Carry = TypeVar("Carry")

# A large step may store its state once a stretch, and redo the rest. Whether that beats mapping the pages for all of it
# depends on the machine, so it is timed; but a huge step needs the memory. Both count neurons x steps x trials.
_LARGE, _HUGE = 2**22, 2**26
_STRETCH = 8
_NO_SLOWER = 1.15  # Timings vary by so much, and stretches spare memory.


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
    if isinstance(inputs, SpikeList) and inputs.positions.shape[1] / inputs.steps < sparse_inputs.break_even(circuit):
        circuit, inputs = sparse_inputs.premultiplied(circuit, inputs)
    elif isinstance(inputs, Compact):
        inputs = inputs.dense()
    stored = span.steps * len(span.lengths) * sum(block.width for block in circuit.blocks)
    is_stretched = stored > _HUGE or (
        stored > _LARGE and timings.measured(f"stretches {threads()}", _stretch_ratio) < _NO_SLOWER
    )
    return run_steps(circuit, inputs, state, span, _redone, _STRETCH if is_stretched else 0)


def _redone(step: Callable) -> Callable:
    """Only the state and the ports' sums are stored for the backward pass: the rest is cheaper to work out again."""
    return jax.checkpoint(step, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(PORT))


def _stretch_ratio() -> float:
    """The time of a gradient through two plain layers with stretches, over that without."""
    steps, trials, width = 128, 256, 128
    span = Span(0, steps, jnp.full(trials, steps), jnp.zeros(trials, jnp.uint32))

    def total(stretch: int, weights: jax.Array, inputs: jax.Array) -> jax.Array:
        blocks = tuple(
            Block(_leaky_unit, width, (name,), (Port((Dense(source, weights),)),), (weights[0],), (0.0,))
            for source, name in pairwise([INPUT, "first", "second"])
        )
        circuit = Circuit(width, blocks, (), counted=("second",))
        return run_steps(circuit, inputs, circuit.rest(trials), span, _redone, stretch).counts["second"].sum()

    arrays = np.full((width, width), 0.01, np.float32), np.ones((steps, trials, width), np.uint8)
    stretched, plain = (timings.seconds(jax.grad(partial(total, size)), *arrays) for size in (_STRETCH, 0))
    return stretched / plain


def _leaky_unit(constants: Arrays, state: Arrays, ports: Arrays) -> tuple[Arrays, Arrays]:
    v = ports[0] + constants[0] * (state[0] - ports[0])
    return (v,), (v / (1 + jnp.abs(v)),)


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
