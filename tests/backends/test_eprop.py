"""e-prop against autodiff of networks written out by hand, with the gradient stopped where the rule drops it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from jax.lax import stop_gradient

import snn_trainer as st
from snn_trainer.backends import eprop
from snn_trainer.backends.select import select
from snn_trainer.cells import Leaky
from snn_trainer.circuit.core import INPUT, Block, Circuit, Port, Span
from snn_trainer.circuit.terms import Dense

pytestmark = pytest.mark.once

CHANNELS = 5
NEURONS = 12
OUTPUTS = 3
LENGTHS = np.array([75, 40, 0, 64], np.int32)  # They end in each of three strides.


class Wobbly(st.Cell):
    """Its output does not answer this step's current, and its state does not rest at 0."""

    state = {"v": 0.3, "u": 0.0}

    def parameters(self, dt):
        return {"pull": st.Parameter((0.1, 0.4))}

    def step(self, constants, state, current):
        spike = st.surrogates.Arctan()(state["v"] - 0.5)
        u = 0.8 * state["u"] + constants["pull"] * jnp.sin(state["v"])
        return {"v": 0.7 * state["v"] + 0.3 * jnp.tanh(current - u) - 0.2 * spike, "u": u}, spike


class Cascade(st.Cell):
    """It has more states than the kernels unroll."""

    state = dict.fromkeys("abcde", 0.0)

    def step(self, constants, state, current):
        before = [jnp.tanh(current), *state.values()]
        after = {name: 0.9 * state[name] + 0.1 * fed for name, fed in zip(state, before, strict=False)}
        return after, st.surrogates.Arctan()(after["e"] - 0.2)


CELLS = [st.LIF(), st.CubaLIF(reset="subtract"), st.ALIF(refractory=2.0), st.AdLIF(), Leaky(), Wobbly()]
CELLS += [st.CobaLIF(), st.TwoCompartmentLIF(), Cascade()]


def draw(cell, inputs, size, seed, gain=1.0):
    rng = np.random.default_rng(seed)
    own = {name: parameter.draw(name, size, rng) for name, parameter in cell.parameters(1.0).items()}
    weights = {"W": rng.normal(0, gain, (inputs, size)), "V": rng.normal(0, 0.2, (size, size))}
    drawn = {"own": own, "bias": rng.uniform(0, 1, size), **weights}
    drawn["other ports"] = [rng.uniform(0, 1, (inputs, size)) for _ in cell.ports[1:]]
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), drawn)


def block(cell, layer, source, name, recurrent):
    size = len(layer["bias"])
    constants = cell.prepare(layer["own"], 1.0)
    names = list(constants)

    def function(values, state, ports):
        state, output = cell.step(
            dict(zip(names, values, strict=True)), dict(zip(cell.state, state, strict=True)), *ports
        )
        return [state[name] for name in cell.state], [output]

    terms = (Dense(source, layer["W"]), *([Dense(name, layer["V"], 1)] if recurrent else []))
    values = tuple(jnp.broadcast_to(value, size) for value in constants.values())
    ports = Port(terms, layer["bias"]), *(Port((Dense(source, weights),)) for weights in layer["other ports"])
    return Block(function, size, (name,), ports, values, tuple(cell.state.values()))


def by_rule(cells, layers, inputs, lengths, backend="native"):
    names = [INPUT, *(f"z{i}" for i in range(len(cells)))]
    blocks = [block(cells[i], layers[i], names[i], names[i + 1], i + 1 < len(cells)) for i in range(len(cells))]
    circuit = Circuit(CHANNELS, tuple(blocks), (names[-1],), counted=("z0",))
    span = Span(0, len(inputs), lengths, jnp.zeros(len(lengths), "uint32"))
    trace = eprop.on(select(backend, circuit)).run(circuit, inputs, circuit.rest(len(lengths)), span)
    return trace.outputs, trace.counts["z0"]


def by_hand(cells, layers, inputs, lengths, feedback=stop_gradient):
    """A hidden layer's past does not send the gradient on to the layer below. The readout's does."""

    def step(carry, x):
        after = []
        for cell, layer, (state, spikes) in zip(cells, layers, carry, strict=True):
            constants = cell.prepare(layer["own"], 1.0)
            if len(after) + 1 == len(cells):
                after.append(cell.step(constants, state, x @ layer["W"] + layer["bias"]))
                continue
            rest = feedback(spikes) @ layer["V"] + layer["bias"]
            others = [stop_gradient(x) @ weights for weights in layer["other ports"]]
            kept, _ = cell.step(constants, state, stop_gradient(x) @ layer["W"] + rest, *others)
            _, x = cell.step(constants, state, x @ layer["W"] + rest, *others)
            after.append((kept, x))
        return after, (after[-1][1], after[0][1])

    zeros = [jnp.zeros((len(lengths), len(layer["bias"]))) for layer in layers]
    first = [({name: z + value for name, value in cell.state.items()}, z) for cell, z in zip(cells, zeros, strict=True)]
    alive = (jnp.arange(len(inputs))[:, None] < lengths)[..., None]
    outputs, spikes = jax.lax.scan(step, first, jnp.where(alive, inputs, 0))[1]
    return outputs * alive, (spikes * alive).sum(0)


def gradient(run, cells, layers, **options):
    inputs = np.random.default_rng(0).poisson(0.4, (75, len(LENGTHS), CHANNELS)).astype(np.float32)
    inputs[40:, 1] = np.nan

    def loss(layers):
        outputs, counts = run(cells, layers, inputs, LENGTHS, **options)
        return jnp.mean((outputs[10:] - 0.3) ** 2) + 1e-3 * jnp.mean(counts**2), (outputs, counts)

    return jax.jit(jax.grad(loss, has_aux=True))(layers)


def assert_close(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: type(cell).__name__)
def test_one_recurrent_layer_has_autodiffs_gradient_with_the_recurrent_spikes_stopped(cell):
    cells = [cell, Leaky(tau=(3.0, 12.0))]
    layers = [draw(cell, CHANNELS, NEURONS, 0, gain=3.0), draw(cells[1], NEURONS, OUTPUTS, 1)]
    found, expected = gradient(by_rule, cells, layers), gradient(by_hand, cells, layers)
    assert_close(found, expected)
    if isinstance(cell, Wobbly | st.CobaLIF):
        assert_close(gradient(by_rule, cells, layers, backend="loop"), expected)
    assert all(np.abs(values).max() > 0 for values in jax.tree.leaves(found[0][0]))


def test_a_lower_layer_learns_from_what_comes_back_within_the_step():
    cells = [st.LIF(), st.ALIF(), st.LIF()]
    sizes = [CHANNELS, NEURONS, 7, OUTPUTS]
    layers = [draw(cell, *sizes[i : i + 2], seed=i, gain=3.0) for i, cell in enumerate(cells)]
    found = gradient(by_rule, cells, layers)
    assert_close(found, gradient(by_hand, cells, layers))
    assert_close(found, gradient(by_rule, cells, layers, backend="loop"))
    through_time = gradient(by_hand, cells, layers, feedback=lambda spikes: spikes)
    with pytest.raises(AssertionError):
        assert_close(found, through_time)


@pytest.mark.parametrize("backend", ["native", "loop"])
def test_memory_grows_with_the_inputs_and_outputs_only(backend):
    cells = [st.ALIF(), Leaky()]
    layers = [draw(cells[0], CHANNELS, 200, 0), draw(cells[1], 200, OUTPUTS, 1)]

    def floats(steps):
        inputs = jax.ShapeDtypeStruct((steps, len(LENGTHS), CHANNELS), jnp.float32)
        slope = jax.grad(lambda layers, inputs: (by_rule(cells, layers, inputs, LENGTHS, backend)[0] ** 2).sum())
        return jax.jit(slope).lower(layers, inputs).compile().memory_analysis().temp_size_in_bytes / 4

    for_each_step_of_a_trial = (floats(10_100) - floats(100)) / 10_000 / len(LENGTHS)
    assert for_each_step_of_a_trial < 2 * CHANNELS + 8 * OUTPUTS  # One record of the neurons would be 200.


class Sparing(st.Classifier):
    def penalty(self, rates, batch):
        return 1e-4 * st.losses.rate_penalty(rates, high=10.0)


def test_a_trainer_drops_only_the_path_through_the_recurrent_spikes():
    def update(rule):
        net = toys.stack(2, dropout=0.2, excitatory=0.7, noise=0.3, recurrent_weights=np.zeros((9, 9)))
        trainer = Sparing(net, toys.sgd(), toys.trials(classes=2), rule=rule, window=st.windows.after().shift(1))
        hidden = net.layers[0]
        first = toys.gradient(trainer)
        hidden.V.value = 5.0 * np.outer(hidden.signs, np.ones(9)).astype(np.float32)
        return first, toys.gradient(trainer), hidden

    (first, second, hidden), (exact_first, exact_second, _) = update("eprop"), update("bptt")
    # The recurrent weights start at 0, where that path carries nothing.
    assert first[0] == pytest.approx(exact_first[0], rel=1e-5)
    toys.assert_same(first[1], exact_first[1], tolerance=1e-4)
    assert all(values.any() for values in first[1].values())
    assert second[0] == pytest.approx(exact_second[0], rel=1e-3)
    with pytest.raises(AssertionError):
        toys.assert_same(second[1], exact_second[1], tolerance=1e-4)
    assert (np.asarray(hidden.V) * np.asarray(hidden.signs)[:, None] >= 0).all()


def test_the_kernels_keep_the_traces_of_sparse_and_delayed_projections():
    def update(backend):
        populations = {"a": st.Population(20, st.ALIF()), "b": st.Population(9), "out": st.Population(2, Leaky())}
        wiring = [("input", "a", {}), ("a", "a", {"connect": 0.3, "delay": 40.0}), ("a", "b", {"connect": 0.5})]
        wiring += [("b", "a", {}), ("b", "out", {})]
        projections = [st.Projection(source, target, **options) for source, target, options in wiring]
        net = st.Network(CHANNELS, populations, projections, "out", backend=backend, calibrate=0.1)
        inputs = np.random.default_rng(0).poisson(0.2, (100, 4, CHANNELS))
        trials = st.Trials(inputs, [0, 1, 0, 1], lengths=[100, 41, 80, 7])
        return toys.gradient(Sparing(net, toys.sgd(), trials, rule="eprop"))[1]

    found = update("native")
    toys.assert_same(found, update("loop"), tolerance=1e-3)
    assert all(values.any() for values in found.values())


def areas(delay):
    return st.Network(
        inputs=CHANNELS,
        populations={"first": st.Population(4), "out": st.Population(2, Leaky())},
        projections=[st.Projection("input", "first"), st.Projection("first", "out", delay=delay)],
        outputs="out",
    )


@pytest.mark.parametrize(
    ("network", "options", "reason"),
    [
        (toys.Linear, {}, "needs a Stack or a Network.* not a Linear"),
        (toys.stack, {"remat": 4}, "remat and truncate"),
        (toys.stack, {"truncate": 4}, "remat and truncate"),
        (lambda: st.Stack(st.Conv((1, 4, 4), 2, 3), st.Readout(8, 2)), {}, "through a convolution"),
        (lambda: areas(st.Parameter((0.0, 3.0))), {}, "through a delay for each neuron"),
        (lambda: areas(2.0), {}, "'first' reaches no output without a delay"),
    ],
)
def test_what_the_rule_cannot_serve_is_refused_with_the_reason(network, options, reason):
    with pytest.raises(st.InputError, match=reason):
        st.Trainer(network(), rule="eprop", **options)
