"""The reference back end: the circuit's step, in plain JAX, under ``bm.for_loop``."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import brainpy.math as bm
import brainstate
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from ..batch import SpikeList
from . import sparse_inputs
from .circuit import INPUT, Arrays, Block, Circuit, Span, State, Trace
from .draws import Moment
from .terms import Past

Signals = dict[str, jax.Array]
_PORT = "port"


def step(
    blocks: Sequence[Block], state: State, signals: Mapping[str, jax.Array], moment: Moment, dtype: Any
) -> tuple[State, Signals]:
    """One step of some blocks, given this step's (B, width) signals from elsewhere. Returns every signal."""
    sent = dict(signals)

    def past(source: str, ago: int) -> jax.Array:
        return state.lines[source][ago - 1] if ago else sent[source]

    states = []
    for block, own in zip(blocks, state.blocks, strict=True):
        like = jnp.zeros((len(moment.keys), block.width), dtype)
        ports = tuple(checkpoint_name(value, _PORT) for value in port_values(block, past, moment))
        own, outputs = block.step(own, ports, like)
        states.append(own)
        sent.update(zip(block.outputs, outputs, strict=True))
    lines = {name: jnp.concatenate([sent[name][None], line[:-1]]) for name, line in state.lines.items()}
    return State(tuple(states), lines), sent


def port_values(block: Block, past: Callable[[Any, int], jax.Array], moment: Moment) -> Arrays:
    """Each port's sum, which may need broadcasting to the block's shape."""
    values = []
    for port in block.ports:
        total: Any = 0.0 if port.bias is None else port.bias
        for term in port.terms:
            source: Past = partial(past, term.source)
            total = total + term(source, moment, block.width)
        values.append(total)
    return tuple(values)


def for_loop(body: Callable[..., tuple[Any, Any]], carry: Any, operands: tuple, unroll: int = 1) -> tuple[Any, Any]:
    """``bm.for_loop`` over a pure ``body(carry, *operands)``, which returns the next carry and what to keep."""
    held = brainstate.ShortTermState(carry)

    def advance(*operands: Any) -> Any:
        held.value, kept = body(held.value, *operands)
        return kept

    kept = bm.for_loop(advance, operands, unroll=unroll)
    return held.value, kept


def run(circuit: Circuit, inputs: Any, state: State, span: Span) -> Trace:
    """Every block at every step. On a CPU that beats dense products over all steps, whose arrays miss the cache."""
    if isinstance(inputs, SpikeList):
        if inputs.positions.shape[1] / inputs.steps < sparse_inputs.break_even(circuit):
            circuit, inputs = sparse_inputs.premultiplied(circuit, inputs)
        else:
            inputs = inputs.dense()
    widths = circuit.widths()

    # Only the state and the ports' sums are stored for the backward pass: the rest is cheaper to redo.
    @partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(_PORT))
    def body(carry: tuple[State, Signals], time: jax.Array, x: jax.Array) -> tuple[tuple[State, Signals], Signals]:
        state, counts = carry
        alive = (time < span.lengths)[:, None]
        x = jnp.where(alive, x, 0).astype(circuit.dtype)
        state, sent = step(circuit.blocks, state, {INPUT: x}, Moment(time, span.keys), circuit.dtype)
        counts = {name: count + jnp.where(alive, sent[name], 0) for name, count in counts.items()}
        kept = {name: jnp.where(alive, sent[name], 0) for name in (*circuit.outputs, *circuit.recorded)}
        return (state, counts), kept

    counts = {name: jnp.zeros((len(span.lengths), widths[name]), circuit.dtype) for name in circuit.counted}
    (state, counts), signals = for_loop(body, (state, counts), (span.moment().times, inputs))
    return Trace.of(circuit, signals, counts, state)
