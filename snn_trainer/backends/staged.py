"""A circuit run stage by stage, as suits an accelerator: what enters a stage is worked out for all steps at once."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp

from ..batch import Inputs, as_floats
from ..circuit.core import INPUT, Block, Circuit, Port, Signals, Span, State, Trace, step_blocks
from ..circuit.draws import Moment
from ..circuit.plan import plan, sent_by
from ..process import platform
from . import loop

Drives = tuple[tuple[jax.Array, ...], ...]
"""For each block of a stage and each of its ports, the (steps, B, width) sum of all that comes from outside."""

TimeLoop = Callable[[tuple[Block, ...], Drives, State, Span], tuple[State, Signals]]
"""Runs one stage, whose ports hold only the terms that read its own signals, and whose state only its own lines.
Returns its blocks' last state, and every signal that the stage sends,
which may hold anything past a trial's length."""

_UNROLL = 8  # Every iteration costs a launch.


def scan(blocks: tuple[Block, ...], drives: Drives, state: State, span: Span) -> tuple[State, Signals]:
    """The time loop that serves any stage."""

    def body(state: State, time: jax.Array, drives: Drives) -> tuple[State, Signals]:
        driven = [
            replace(block, ports=tuple(Port(port.terms, drive) for port, drive in zip(block.ports, own, strict=True)))
            for block, own in zip(blocks, drives, strict=True)
        ]
        return step_blocks(driven, state, {}, Moment(time, span.keys), dtype)

    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves((drives, state)))
    if len(blocks) == 1 and not jax.tree.leaves(state):  # Nothing passes between steps, so all go at once.
        (block,) = blocks
        _, outputs = block.step((), drives[0], jnp.zeros((span.steps, len(span.keys), block.width), dtype))
        return state, dict(zip(block.outputs, outputs, strict=True))
    unroll = 1 if platform() == "cpu" else _UNROLL
    return loop.for_loop(body, state, (span.moment().times, drives), unroll)


def time_loops(circuit: Circuit) -> list[tuple[Block, ...]]:
    """The stages that carry something from step to step, as a ``TimeLoop`` is given them."""
    stages = (tuple(_keeping(circuit.blocks[i], sent_by(circuit, own), True) for i in own) for own in plan(circuit))
    return [stage for stage in stages if any(block.rest or any(block.terms()) for block in stage)]


def run(circuit: Circuit, inputs: Inputs, state: State, span: Span, time_loop: TimeLoop = scan) -> Trace:
    alive = span.alive()
    signals = {INPUT: jnp.where(alive, as_floats(inputs), 0).astype(circuit.dtype)}
    states = list(state.blocks)
    for stage in plan(circuit):
        own = sent_by(circuit, stage)
        blocks = [circuit.blocks[index] for index in stage]
        drives = tuple(_drives(_keeping(block, own, False), signals, state.lines, span) for block in blocks)
        inner = tuple(_keeping(block, own, True) for block in blocks)
        fed_back = replace(circuit, blocks=inner).depths()
        lines = {name: state.lines[name][:depth] for name, depth in fed_back.items()}
        first = State(tuple(states[index] for index in stage), lines)
        last, sent = time_loop(inner, drives, first, span)
        signals |= {name: jnp.where(alive, values, 0) for name, values in sent.items()}
        for index, values in zip(stage, last.blocks, strict=True):
            states[index] = values
    lines = {name: jnp.concatenate([signals[name][::-1], line])[: len(line)] for name, line in state.lines.items()}
    counts = {name: signals[name].sum(0) for name in circuit.counted}
    return Trace.of(circuit, signals, counts, State(tuple(states), lines))


def _keeping(block: Block, own: list[str], inside: bool) -> Block:
    """The block with only the terms that read the stage's ``own`` signals, or with only the others and the biases."""
    ports = tuple(
        Port(tuple(term for term in port.terms if (term.source in own) == inside), None if inside else port.bias)
        for port in block.ports
    )
    return replace(block, ports=ports)


def _drives(block: Block, signals: Signals, lines: Mapping[str, jax.Array], span: Span) -> tuple[jax.Array, ...]:
    def past(source: str, ago: int) -> jax.Array:
        if ago == 0:
            return signals[source]
        return jnp.concatenate([lines[source][:ago][::-1], signals[source]])[: span.steps]

    shape = (span.steps, len(span.lengths), block.width)
    values = block.sums(past, span.moment())
    return tuple(jnp.broadcast_to(jnp.asarray(value, signals[INPUT].dtype), shape) for value in values)
