"""Seeded random circuits with every kind of term, and a NumPy simulation of them."""

import jax
import jax.numpy as jnp
import numpy as np

import snn_trainer as st
from snn_trainer.backends.simulate import simulate
from snn_trainer.circuit.core import INPUT, Block, Circuit, Port, Span
from snn_trainer.circuit.terms import Clock, Convolution, Dense, Filter, Normal, PoissonCounts, Route, Sparse, Uniform

IMAGE = (2, 7, 6)


def spiking(constants, state, ports):
    v = constants[0] * state[0] + ports[0] / (1 + ports[1] ** 2)
    spike = st.surrogates.Arctan()(v - 1)
    return (v - spike,), (spike, v)


def leaky(constants, state, ports):
    v = constants[0] * state[0] + 0.3 * ports[0]
    return (v,), (v,)


def random_circuit(seed, blocks=4, draws=True):
    rng = np.random.default_rng(seed)

    def array(*shape, scale=1.0):
        return jnp.asarray(rng.normal(0, scale, shape), jnp.float32)

    convolution = Convolution(INPUT, array(5, 2, 3, 2, scale=0.6), IMAGE, (2, 1), ((1, 0), (1, 2)), (1, 2))
    image = convolution.target_image
    second = Convolution("z0", array(19, 5, 2, 3, scale=0.3), image, (1, 2), delay=int(rng.integers(3)))
    sizes = [int(np.prod(image)), int(np.prod(second.target_image)), *map(int, rng.integers(1, 70, blocks - 2))]
    widths = {INPUT: int(np.prod(IMAGE))} | {f"{kind}{i}": n for i, n in enumerate(sizes) for kind in "zv"}

    def term(index):
        sender = int(rng.integers(-1, blocks))
        source = INPUT if sender < 0 else f"{rng.choice(['z', 'z', 'v'])}{sender}"
        delay = int(rng.choice([0, 0, 1, 4, 37])) + (sender >= index)
        if rng.random() < 0.3:
            senders = np.append(np.arange(min(widths[source], sizes[index])), rng.integers(widths[source], size=2))
            receivers = np.append(senders[:-2], rng.integers(sizes[index], size=2))
            return Route.between(source.replace("v", "z"), senders, receivers, delay)
        weights = array(widths[source], sizes[index], scale=0.3 / widths[source] ** 0.5)
        wiring = jnp.nonzero(jnp.abs(weights) >= jnp.abs(weights).mean())
        return Sparse(source, weights[wiring], *wiring, delay) if index % 2 else Dense(source, weights, delay)

    made = []
    for i, size in enumerate(sizes):
        first = (convolution, second)[i] if i < 2 else Dense(f"z{i - 1}", array(sizes[i - 1], size, scale=0.3))
        current = [first, *(term(i) for _ in range(rng.integers(3)))]
        shunt = [Filter(f"z{i}", array(3, size, scale=0.3), 1) if rng.random() < 0.4 else term(i)]
        if draws and i == 2:
            current += [Normal(3, 0.2), PoissonCounts(5, 0.7, 0.1)]
            shunt.append(Uniform(4))
        ports = (Port(tuple(current), 0.4 + array(size, scale=0.1)), Port(tuple(shunt)))
        leak = jnp.asarray(rng.uniform(0.3, 0.7, size), jnp.float32)
        made.append(Block(spiking, size, (f"z{i}", f"v{i}"), ports, (leak,), (array(size, scale=0.1),)))
    terms = (*(Dense(f"z{i}", array(size, 3, scale=0.2)) for i, size in enumerate(sizes)), Clock())
    made.append(Block(leaky, 3, ("y",), (Port(terms),), (jnp.full(3, 0.8),), (0.0,)))
    return Circuit(widths[INPUT], tuple(made), ("y", "v2"), counted=("z0", "z2"), recorded=("z1",))


def random_inputs(seed, steps=45, trials=11, density=0.15):
    rng = np.random.default_rng(seed)
    lengths = np.append(steps, rng.integers(0, steps + 1, trials - 1))
    inputs = rng.poisson(density, (steps, trials, int(np.prod(IMAGE)))).astype(np.float32)
    return inputs, Span(0, steps, jnp.asarray(lengths, jnp.int32), jnp.arange(trials, dtype=jnp.uint32))


def results(backend, circuit, inputs, span, **options):
    """A trace's arrays, and the gradient of a mix of them for the circuit's arrays and the inputs."""

    def loss(circuit, inputs):
        kept = simulate(backend, circuit, inputs, span, **options)[:3]
        rng = np.random.default_rng(0)
        return sum((x * rng.standard_normal(x.shape, np.float32)).sum() for x in jax.tree.leaves(kept)), kept

    found = jax.jit(jax.grad(loss, (0, 1), has_aux=True, allow_int=True))(circuit, inputs)
    return jax.tree.map(lambda x: None if x.dtype == jax.float0 else x, found)


def by_hand(circuit, inputs, span):
    """Every signal (T, B, width), one neuron's sum at a time. The circuit must draw nothing."""
    steps, trials, _ = inputs.shape
    signals = {name: np.zeros((steps, trials, width)) for name, width in circuit.widths().items()} | {INPUT: inputs}
    states = [[np.broadcast_to(x, (trials, block.width)) for x in block.rest] for block in circuit.blocks]

    def value(term, t, width):
        def past(ago):
            return signals[term.source][t - ago] if t >= ago else 0 * signals[term.source][0]

        total = np.zeros((trials, width))
        match term:
            case Clock():
                total += t
            case Dense():
                total += past(term.delay) @ np.asarray(term.weights)
            case Sparse():
                np.add.at(total.T, term.receivers, (past(term.delay)[:, term.senders] * np.asarray(term.weights)).T)
            case Filter():
                total += sum(row * past(term.delay + k) for k, row in enumerate(np.asarray(term.kernel)))
            case Route():
                for first, to, count in term.runs:
                    total[:, to : to + count] += past(term.delay)[:, first : first + count]
            case Convolution(stride=(sy, sx), dilation=(dy, dx), target_image=(_, height, breadth)):
                padded = np.pad(past(term.delay).reshape(trials, *term.image), ((0, 0), (0, 0), *term.padding))
                for y, x in np.ndindex(term.weights.shape[2:]):
                    patch = padded[:, :, y * dy :: sy, x * dx :: sx][:, :, :height, :breadth]
                    total += np.einsum("bchw,oc->bohw", patch, np.asarray(term.weights)[..., y, x]).reshape(trials, -1)
        return total

    for t in range(steps):
        for i, block in enumerate(circuit.blocks):
            ports = [
                sum(value(term, t, block.width) for term in port.terms)
                + np.asarray(0 if port.bias is None else port.bias)
                for port in block.ports
            ]
            leak = np.asarray(block.constants[0])
            if block.function is leaky:
                states[i] = outputs = [leak * states[i][0] + 0.3 * ports[0]]
            else:
                v = leak * states[i][0] + ports[0] / (1 + ports[1] ** 2)
                states[i], outputs = [v - (v > 1)], [v > 1, v]
            for name, output in zip(block.outputs, outputs, strict=True):
                signals[name][t] = output
    return {name: np.where(span.alive(), values, 0) for name, values in signals.items()}
