"""Networks that are not a row: feedback, skips, delays and ports."""

import shutil

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.backends.simulate import Chunking
from snn_trainer.model.drivers import driver_for
from snn_trainer.networks.mode import Mode

pytestmark = pytest.mark.once

DT = 2.0
LIF = st.LIF()
LEAKY = st.Leaky()


def random_network(seed, backend="loop"):
    rng = np.random.default_rng(seed)
    sizes = {"input": 6} | {name: int(rng.integers(3, 20)) for name in ("a", "b", "c")} | {"out": 2}
    pairs = [("input", "a"), ("a", "b"), ("b", "c"), ("c", "out"), ("c", "a")]
    pairs += [(str(rng.choice(list(sizes))), str(rng.choice(list(sizes)[1:]))) for _ in range(5)]
    projections = [
        st.Projection(
            source,
            target,
            weights=rng.normal(0.5, 3, (sizes[source], sizes[target])) * (0.1 if "out" in (source, target) else 1),
            mask=rng.random((sizes[source], sizes[target])) < 0.8 if rng.random() < 0.3 else None,
            delay=DT * rng.integers(4, size=sizes[source] if index == 1 else None),
        )
        for index, (source, target) in enumerate(pairs)
    ]
    populations = {name: st.Population(sizes[name], LIF, bias=rng.uniform(0, 2, sizes[name])) for name in "abc"}
    populations["out"] = st.Population(2, LEAKY)
    return st.Network(6, populations, projections, ["out", "b"], dt=DT, seed=seed, backend=backend)


def random_inputs(seed=0):
    rng = np.random.default_rng(seed)
    return rng.poisson(0.4, (30, 5, 6)).astype(np.float32), np.array([30, 12, 1, 25, 30])


def by_hand(net, inputs, lengths, silenced=()):
    """Each population's outputs, from the rules in the manual."""
    steps, trials, _ = inputs.shape
    order = ["input", *net.populations]
    sent = {name: np.zeros((steps, trials, own.size)) for name, own in net.populations.items()} | {"input": inputs}
    voltages = dict.fromkeys(net.populations, 0.0)
    for t in range(steps):
        for name, population in net.populations.items():
            current = np.zeros((trials, population.size)) + np.asarray(population.bias.value)
            for projection in (own for own in net.projections if own.target == name):
                if f"{projection.source}->{name}" in silenced:
                    continue
                weights = np.asarray(projection.weights)
                ago = np.broadcast_to(projection.delay, len(weights)) / net.dt
                ago = ago.astype(int) + (order.index(projection.source) >= order.index(name))
                for neuron in np.flatnonzero(ago <= t):
                    current += np.outer(sent[projection.source][t - ago[neuron], :, neuron], weights[neuron])
            decay = np.exp(-net.dt / np.asarray(population.tau))
            v = decay * voltages[name] + (1 - decay) * current
            voltages[name] = v * (v <= 1) if population.spiking else v
            sent[name][t] = (v > 1 if population.spiking else v) * (name not in silenced)
    return {name: values * (np.arange(steps)[:, None] < lengths)[..., None] for name, values in sent.items()}


def outputs_by_hand(net, *args, **options):
    sent = by_hand(net, *args, **options)
    return np.concatenate([sent[name] for name in net.outputs], axis=-1)


def outputs_and_gradients(net, inputs, lengths, **options):
    def loss():
        outputs = driver_for(net).run(st.Batch(inputs, None, lengths, {}), Mode(**options)).outputs
        return (outputs * np.random.default_rng(0).standard_normal(outputs.shape, np.float32)).sum(), outputs

    gradients, outputs = bm.jit(bm.grad(loss, grad_vars=list(net.train_vars().values()), has_aux=True))()
    return outputs, np.concatenate([np.ravel(gradient) for gradient in gradients])


@pytest.mark.parametrize("seed", range(2))
def test_random_graphs_agree_on_both_back_ends_and_with_numpy(seed):
    inputs, lengths = random_inputs(seed)
    net = random_network(seed, "native")
    assert all(values.any() for values in by_hand(net, inputs, lengths).values())
    native = outputs_and_gradients(net, inputs, lengths, chunking=Chunking(remat=7 if seed else None))
    net.backend = "loop"
    loop = outputs_and_gradients(net, inputs, lengths)
    for outputs, _ in (native, loop):
        np.testing.assert_allclose(outputs, outputs_by_hand(net, inputs, lengths), atol=1e-4)
    assert np.linalg.norm(native[1] - loop[1]) < 1e-4 * np.linalg.norm(loop[1])


def test_streaming_and_stepping_equal_the_whole_run():
    inputs, _ = random_inputs()
    net = random_network(0)
    expected = outputs_by_hand(net, inputs, np.full(5, 30))
    stream = st.Trainer(net).stream()
    np.testing.assert_allclose([stream(x) for x in inputs], expected, atol=1e-4)
    net.reset(5)
    np.testing.assert_allclose(bm.for_loop(net.step_run, (np.arange(30), inputs)), expected, atol=1e-4)


def test_a_population_or_a_projection_can_be_lesioned():
    inputs, lengths = random_inputs()
    trials = st.Trials(inputs, lengths=lengths)
    net = random_network(0)
    trainer = st.Trainer(net)
    whole = outputs_by_hand(net, inputs, lengths)
    for name in ("a", "c->a"):
        expected = by_hand(net, inputs, lengths, silenced=[name])
        with trainer.lesion(name):
            recording = trainer.record(trials)
        assert list(recording.spikes) == list(recording.voltages) == ["a", "b", "c"]
        assert np.abs(recording.outputs - whole).max() > 0.1
        for population, spikes in recording.spikes.items():
            np.testing.assert_array_equal(spikes, expected[population])


def test_a_network_in_a_row_has_the_circuit_of_the_stack():
    stack = st.Stack(
        st.Spiking(6, 9, LIF, recurrent=True, excitatory=0.7, noise=0.1),
        st.Dropout(0.2),
        st.Readout(9, 2, cell=LEAKY),
        seed=4,
    )
    populations = {"layers.0": st.Population(9, LIF, excitatory=0.7, noise=0.1), "layers.2": st.Population(2, LEAKY)}
    projections = [
        st.Projection("layers.0", "layers.0"),
        st.Projection("input", "layers.0"),
        st.Projection("layers.0", "layers.2", via=st.Dropout(0.2)),
    ]
    network = st.Network(6, populations, projections, "layers.2", seed=4)
    for mode, blocks in ((Mode(), 2), (Mode(training=True), 3)):
        ours, theirs = (jax.tree.flatten(net.graph.circuit(mode)) for net in (network, stack))
        assert ours[1] == theirs[1] and len(stack.graph.circuit(mode).blocks) == blocks
        assert all(map(np.array_equal, ours[0], theirs[0]))


def two_areas():
    """Conductances, two compartments, Dale's law, noise, a learned delay and scaling, in one loop."""
    return st.Network(
        6,
        {
            "Area1": st.Population(20, st.CobaLIF(), excitatory=0.75, noise=0.05),
            "L2/3": st.Population(10, st.TwoCompartmentLIF(), excitatory=0.8),
            "choice": st.Population(2, LEAKY),
        },
        [
            st.Projection("input", "Area1", port="excitatory"),
            st.Projection("Area1", "Area1", port="inhibitory"),
            st.Projection("Area1", "L2/3", delay=st.Parameter((0.0, 4.0), bounds=(0.0, 6.0))),
            st.Projection("L2/3", "Area1", delay=4.0, mask=~np.eye(10, 20, dtype=bool), bits=6),
            st.Projection("input", "L2/3", port="dendrite", via=st.Dropout(0.1)),
            st.Projection("L2/3", "choice"),
        ],
        "choice",
        dt=DT,
        calibrate=0.05,
        input_scaling=(0.5, 0.0),
    )


@pytest.mark.filterwarnings("ignore:.*constant guess")
def test_a_graph_is_calibrated_constrained_resumed_and_loaded(tmp_path):
    inputs, _ = random_inputs()
    trials = st.Trials(inputs, [0, 1, 0, 1, 1], dt=DT)
    first = st.Classifier(two_areas(), bp.optim.Adam(lr=0.05), trials)
    for spikes in first.record(trials).spikes.values():
        assert spikes.mean() == pytest.approx(0.05, abs=0.015)
    delays = np.array(first.net.projections[2].delay)

    def keep_a_copy(trainer, row):
        if len(trainer.history.batch_loss) == 3:
            shutil.copytree(tmp_path / "whole", tmp_path / "cut")

    first.fit(4, run=tmp_path / "whole", callbacks=[keep_a_copy], progress=False)
    resumed = st.Classifier(two_areas(), bp.optim.Adam(lr=0.05), trials)
    resumed.fit(4, run=tmp_path / "cut", resume=True, progress=False)
    assert np.array_equal(resumed.history.batch_loss, first.history.batch_loss)

    loaded = st.load_network(tmp_path / "cut")
    np.testing.assert_allclose(loaded.run(inputs), first.predict(trials), atol=1e-5)
    opening, closing, onward, back = (np.asarray(projection.weights) for projection in loaded.projections[:4])
    assert opening.min() == 0 and closing.min() == 0 and closing[15:].any() and not closing[:15].any()
    assert onward[:15].min() == 0 == onward[15:].max() and not np.diag(back).any()
    learned = np.asarray(loaded.projections[2].delay)
    assert learned.min() >= 0 and learned.max() <= 6 and np.abs(learned - delays).max() > 0.3


def test_calibration_leaves_given_weights_until_it_is_asked():
    inputs, _ = random_inputs()
    trials = st.Trials(inputs, np.zeros(5), dt=DT)
    net = st.Stack(st.Spiking(6, 30, LIF, weights=np.random.default_rng(0).uniform(0, 0.01, (6, 30))), dt=DT)
    trainer = st.Trainer(net, data=st.Trials(inputs, np.zeros((5, 30)), dt=DT))
    assert not trainer.predict(trials).any()
    trainer.calibrate()
    assert trainer.predict(trials).mean() == pytest.approx(0.02, abs=0.005)


def test_scaling_comes_first_and_last():
    inputs, lengths = random_inputs()
    net = random_network(0)
    scale = np.arange(1.0, 1 + net.graph.output_width())
    expected = outputs_by_hand(net, 2 * inputs - 0.25, lengths) * scale + 3
    net.input_scaling = (2.0, -0.25)
    net.output_scaling = (scale, 3.0)
    alive = (np.arange(30)[:, None] < lengths)[..., None]
    np.testing.assert_allclose(net.run(inputs, lengths), expected * alive, atol=1e-3)


def test_an_identity_projection_passes_its_source_on():
    net = st.Network(
        3,
        {"out": st.Population(3, st.Leaky(tau=1e-3))},
        [st.Projection("input", "out", identity=True, delay=2.0)],
        "out",
    )
    inputs = jnp.arange(15.0).reshape(5, 1, 3)
    np.testing.assert_array_equal(net.run(inputs)[2:], inputs[:3])
    assert "identity" in repr(net) and "6 trained" in repr(net)


def network(*projections, outputs="b", **populations):
    populations = {"a": st.Population(3, LIF), "b": st.Population(2, LEAKY)} | populations
    return st.Network(4, populations, [st.Projection(*p[:2], **dict(p[2:])) for p in projections], outputs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: network(("input", "c")), "target must be one of 'a', 'b', not 'c'"),
        (lambda: network(("a", "input")), "target must be one of"),
        (lambda: network(("inputs", "b")), "source must be one of 'input', 'a', 'b', not 'inputs'"),
        (lambda: network(("input", "a"), ("b", "a")), "Nothing reaches the output 'b'"),
        (lambda: network(("input", "b"), outputs="c"), "output must be one of"),
        (lambda: network(("input", "b", ("delay", 2.5))), "input to b: delay=2.5 ms is not a whole.*Use 2 or 3"),
        (lambda: network(("input", "b", ("delay", [0, 1, 1.5, 2]))), "delay=1.5 ms is not a whole"),
        (lambda: network(("input", "b", ("delay", [0, 1]))), "one for each of 4 neurons"),
        (lambda: network(("input", "b", ("delay", -1.0))), "at least 0"),
        (lambda: network(("input", "b", ("delay", st.Parameter(0.0)))), "needs a range"),
        (lambda: network(("input", "b", ("port", "soma"))), "port must be one of 'current'"),
        (lambda: network(("input", "b", ("weights", np.ones((2, 4))))), r"'input', 'b'.*\(4, 2\) \(from, to\)"),
        (lambda: network(("input", "b", ("kernel", 3))), "takes images"),
        (lambda: network(("input", "b", ("stride", 2))), "kernel="),
        (lambda: network(("input", "b", ("identity", True))), "as large"),
        (lambda: network(("input", "b"), input=st.Population(2)), "cannot be named 'input'"),
        (lambda: network(("input", "b"), a=st.Spiking(4, 3)), "belong in a Stack"),
        (lambda: network(("input", "b"), a=network(("input", "b")).populations["a"]), "already has a place"),
        (lambda: st.Projection("input", "b").weights, "until it is part of a Network"),
        (lambda: st.Spiking(3, 100_000, recurrent=True), "fewer neurons"),
    ],
)
def test_bad_graphs_are_refused(make, message):
    with pytest.raises(st.InputError, match=message):
        make()
