"""A circuit whose gradient comes from eligibility traces, which move forward in time.

A trace is the slope of one neuron's state with respect to one of that neuron's own parameters, in one trial. With
``A = ∂h'/∂h``, ``B = ∂h'/∂I``, ``C = ∂z/∂h`` and ``D = ∂z/∂I`` for a cell, presynaptic signal ``x`` and learning signal
``L``, each step is::

    gradient += L (C ε + D x)        ε ← A ε + B x

Doing that at every step would read and write every trace every time. ``STRIDE`` steps are therefore composed first,
neuron by neuron, and applied to the traces at once. The result is the same for any stride. This is the
reference, and runs anywhere; cpu/eligibility.h is its twin in the kernels.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..circuit.core import Arrays, Block, Circuit, Port, Signals, Span, State, Trace
from ..circuit.draws import Moment
from ..circuit.terms import Dense, Sparse
from . import loop

STRIDE = 32


class PerParameter(NamedTuple):
    """One array for each of a block's parameters."""

    constants: Arrays
    biases: Arrays  # One a port.
    weights: tuple[dict[int, jax.Array], ...]  # For each port, by the place of each term with weights.


class Met(NamedTuple):
    """What a block met at each step of a stride. Each array is (steps, B, width)."""

    states: Arrays  # Before the step.
    ports: Arrays
    presynaptic: tuple[dict[int, jax.Array], ...]  # As ``PerParameter.weights``.


def run(circuit: Circuit, inputs: jax.Array, state: State, span: Span) -> Trace:
    """``loop.run``, with a gradient that goes from signals and counts to the circuit."""
    return _run(circuit, inputs, state, span.moment(), span.lengths)


@jax.custom_vjp
def _run(circuit: Circuit, inputs: jax.Array, state: State, moment: Moment, lengths: jax.Array) -> Trace:
    return loop.run(circuit, inputs, state, Span(moment.times[0], len(inputs), lengths, moment.keys))


def _forward(*arguments: Any) -> tuple[Trace, tuple]:
    return _run(*arguments), arguments


def _backward(arguments: tuple, slopes: Trace) -> tuple:
    """Run the trials again from their start, now that the loss's slope at each step is known."""
    circuit, inputs, state, moment, lengths = arguments
    size = min(STRIDE, len(inputs))

    def stride(carry: tuple, offset: jax.Array) -> tuple[tuple, None]:
        def part(series: jax.Array) -> jax.Array:
            return jnp.take(series, offset + jnp.arange(size), axis=0, mode="clip")

        state, traces, gradients = carry
        span = Span(moment.times[0] + offset, size, jnp.minimum(lengths, moment.times[-1] + 1), moment.keys)
        state, seen = _watch(circuit, state, part(inputs), span)
        d_signals = jax.tree.map(part, slopes.signals)
        learning = {
            name: jnp.where(span.alive(), d_signals.get(name, 0) + slopes.counts.get(name, 0), zeros)
            for name, zeros in _zeros(circuit, span).items()
        }
        learning = _sent_back(circuit, seen, learning, span.moment())
        advanced = [_advance(*each, learning) for each in zip(circuit.blocks, seen, traces, strict=True)]
        gradients = jax.tree.map(lambda total, rows: total + rows[0].sum(0), gradients, advanced)
        return (state, jax.tree.map(lambda rows: rows[1:], advanced), gradients), None

    gradients = [_no_gradient(block, circuit.dtype) for block in circuit.blocks]
    traces = [_at_rest(own, block, len(lengths)) for own, block in zip(gradients, circuit.blocks, strict=True)]
    (_, _, gradients), _ = jax.lax.scan(stride, (state, traces, gradients), jnp.arange(0, len(inputs), size))
    return replace(circuit, blocks=tuple(map(_as_block, circuit.blocks, gradients))), None, None, None, None


_run.defvjp(_forward, _backward)


def _watch(circuit: Circuit, state: State, inputs: jax.Array, span: Span) -> tuple[State, list[Met]]:
    def step(state: State, now: tuple[jax.Array, jax.Array]) -> tuple[State, list[Met]]:
        time, x = now
        moment = Moment(time, span.keys)
        alive = time < span.lengths
        after, sent = circuit.step(state, jnp.where(alive[:, None], x, 0), moment, alive)

        def past(source: str, ago: int) -> jax.Array:
            return state.lines[source][ago - 1] if ago else sent[source]

        def seen(block: Block, states: Arrays) -> Met:
            zeros = jnp.zeros((len(x), block.width), circuit.dtype)
            ports = tuple((zeros + value).astype(zeros.dtype) for value in block.sums(past, moment))
            presynaptic = tuple(
                {place: past(term.source, term.delay) for place, term in _synapses(port).items()}
                for port in block.ports
            )
            return Met(states, ports, presynaptic)

        return after, list(map(seen, circuit.blocks, state.blocks))

    return jax.lax.scan(step, state, (span.moment().times, inputs))


def _sent_back(circuit: Circuit, seen: list[Met], direct: Signals, moment: Moment) -> Signals:
    """Each signal's learning signal: its own slope, plus what comes back from its readers within the same step."""
    learning = dict(direct)
    for block, own in zip(circuit.blocks[::-1], seen[::-1], strict=True):
        slopes = tuple(learning[name] for name in block.outputs)
        (states, _), pull_back = jax.vjp(partial(block.step, own.states, like=slopes[0]), own.ports)
        (d_ports,) = pull_back((jax.tree.map(jnp.zeros_like, states), slopes))
        for port, d_port in zip(block.ports, d_ports, strict=True):
            for term in port.terms:
                if term.source is not None and term.delay == 0:
                    _, transposed = jax.vjp(
                        lambda x, term=term, block=block: term(lambda _: x, moment, block.width), direct[term.source]
                    )
                    learning[term.source] += transposed(d_port)[0]
    return learning


def _advance(block: Block, seen: Met, traces: PerParameter, learning: Signals) -> PerParameter:
    """For each parameter, (1 + states, B, ...): each trial's gradient over the stride, then its new traces."""
    slopes = tuple(learning[name] for name in block.outputs)
    like = slopes[0][0]

    def alone(constants: Arrays, state: Arrays, ports: Arrays) -> tuple[Arrays, Arrays]:
        step = jax.checkpoint(partial(replace(block, constants=constants).step, like=like), prevent_cse=False)
        return jax.lax.scan(step, state, ports, length=len(slopes[0]))

    constants = tuple(jnp.broadcast_to(constant, like.shape) for constant in block.constants)
    _, pull_back = jax.vjp(alone, constants, tuple(state[0] for state in seen.states), seen.ports)
    # Neurons do not meet, so one pull with a slope of 1 everywhere gives each neuron's own derivative.
    loss, *states = jnp.eye(1 + len(seen.states), dtype=like.dtype)[..., None, None]
    d_last = tuple(row * jnp.ones_like(like) for row in states)
    d_constants, d_first, d_ports = jax.vmap(pull_back)((d_last, tuple(loss[:, None] * slope for slope in slopes)))

    def with_the_past(recent: jax.Array, trace: jax.Array, spread: Callable = lambda factor: factor) -> jax.Array:
        for factor, earlier in zip(d_first, trace, strict=True):
            recent += spread(factor) * earlier
        return recent

    def of_weights(term: Dense | Sparse, x: jax.Array, d_port: jax.Array, trace: jax.Array) -> jax.Array:
        if isinstance(term, Dense):
            recent = jnp.einsum("tbi,rtbj->rbij", x, d_port, precision="highest")
            return with_the_past(recent, trace, lambda factor: factor[:, :, None])
        recent = (x[..., term.senders] * d_port[..., term.receivers]).sum(1)
        return with_the_past(recent, trace, lambda factor: factor[..., term.receivers])

    weights = tuple(
        {place: of_weights(term, presynaptic[place], d_port, own[place]) for place, term in _synapses(port).items()}
        for port, presynaptic, d_port, own in zip(block.ports, seen.presynaptic, d_ports, traces.weights, strict=True)
    )
    biases = tuple(d_port.sum(1) for d_port in d_ports)
    constants, biases = jax.tree.map(with_the_past, (d_constants, biases), traces[:2])
    return PerParameter(constants, biases, weights)


def _synapses(port: Port) -> dict[int, Dense | Sparse]:
    return {place: term for place, term in enumerate(port.terms) if isinstance(term, Dense | Sparse)}


def _zeros(circuit: Circuit, span: Span) -> Signals:
    shape = (span.steps, len(span.lengths))
    return {name: jnp.zeros((*shape, width), circuit.dtype) for name, width in circuit.widths().items()}


def _no_gradient(block: Block, dtype: str) -> PerParameter:
    zeros = jnp.zeros(block.width, dtype)
    weights = tuple(
        {place: jnp.zeros_like(term.weights) for place, term in _synapses(port).items()} for port in block.ports
    )
    return PerParameter((zeros,) * len(block.constants), (zeros,) * len(block.ports), weights)


def _at_rest(parameters: PerParameter, block: Block, trials: int) -> PerParameter:
    return jax.tree.map(lambda x: jnp.zeros((len(block.rest), trials, *x.shape), x.dtype), parameters)


def _as_block(block: Block, gradient: PerParameter) -> Block:
    """The gradient in the shape of the block, as JAX wants it."""
    ports = []
    for port, bias, weights in zip(block.ports, gradient.biases, gradient.weights, strict=True):
        unwired = jax.tree.map(lambda _: None, port.terms)
        terms = tuple(replace(x, weights=weights[i]) if i in weights else x for i, x in enumerate(unwired))
        ports.append(Port(terms, None if port.bias is None else bias))
    return replace(block, ports=tuple(ports), constants=gradient.constants, rest=(None,) * len(block.rest))
