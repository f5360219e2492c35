"""The native CPU back end against ``loop``, whose gradients are JAX's own."""

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from scipy.signal import lfilter

import snn_trainer as st
from snn_trainer.backends.cpu import layout
from snn_trainer.backends.simulate import Chunking
from snn_trainer.batch import stored_inputs
from snn_trainer.circuit import draws
from snn_trainer.model.drivers import driver_for
from snn_trainer.networks.mode import Mode
from snn_trainer.trials.access import make_batch


class Graded(st.Cell):
    """Known only to this test: other operations, a resting value, a counter, and spikes that are not 0 or 1."""

    state = {"v": -0.2, "count": 0.0}

    def parameters(self, dt):
        return {"leak": st.Parameter((0.7, 0.9)), "size": st.Parameter((0.5, 1.5))}

    def step(self, constants, state, current):
        v = constants["leak"] * state["v"] + jnp.tanh(0.2 * current) + 0.02 * jax.nn.softplus(state["v"]) ** 2
        v = jnp.clip(v, -2, 3) - 0.1 * jax.nn.sigmoid(state["count"]) + 0.01 * jnp.sin(v) / jnp.sqrt(1 + v * v)
        spike = bm.surrogate.Sigmoid()(v - 0.5)
        count = state["count"] + jnp.where((v > 0.5) & ~(state["count"] >= 3), 1, 0)
        return {"v": v - spike, "count": count}, spike * constants["size"]


def network(cells, sizes, backend, recurrent=True, dropout=0.0, noise=0.0, bias=0.0):
    rng, layers = np.random.default_rng(1), []
    for cell, inputs, size in zip(cells, sizes, sizes[1:], strict=False):
        given = {"weights": rng.normal(0, 12, (inputs, size)) / inputs**0.5, "bias": rng.normal(bias, 0.5, size)}
        layers += [st.Spiking(inputs, size, cell, recurrent=recurrent, noise=noise, **given), st.Dropout(dropout)]
    return st.Stack(*layers, st.Readout(*sizes[-2:]), backend=backend)


def results(net, inputs, lengths, chunking=None, of_inputs=False):
    """Outputs and counts, and the gradient of a mix of them for every parameter."""
    mix = np.random.default_rng(2).standard_normal((inputs.shape[0], len(lengths), net.layers[-1].size))

    def loss(inputs):
        mode = Mode(jnp.arange(len(lengths), dtype=jnp.uint32), training=True, chunking=chunking or Chunking())
        outputs, counts, _, _ = driver_for(net).run(st.Batch(inputs, None, lengths, {}), mode)
        counts = list(counts.values())
        return (outputs * np.float32(mix)).sum() + 0.01 * (counts[0] ** 2).sum(), (outputs, counts)

    variables = list(net.train_vars().values())
    return bm.jit(bm.grad(loss, grad_vars=variables, argnums=0 if of_inputs else None, has_aux=True))(inputs)


def assert_agree(ours, reference):
    _, (_, counts) = reference
    assert all(np.any(count) for count in counts), "a silent layer would prove nothing"
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(reference), strict=True):
        assert np.any(b)
        assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b)


def spikes(steps, trials, channels, density=0.2):
    rng = np.random.default_rng(3)
    lengths = np.append(steps, rng.integers(0, steps + 1, trials - 1))
    return rng.poisson(density, (steps, trials, channels)).astype(np.uint8), lengths


CASES = {
    "lif": ([st.LIF()], (13, 37, 3), 41, 19, {}),
    "adlif": ([st.AdLIF()] * 2, (70, 129, 17, 2), 35, 9, {"dropout": 0.2, "noise": 0.3}),
    "feed-forward": ([st.LIF()] * 2, (5, 67, 23, 20), 16, 7, {"recurrent": False}),
    "dense": ([st.LIF()] * 2, (33, 50, 40, 1), 20, 17, {"bias": 15.0}),
    "one of each": ([st.AdLIF()], (1, 1, 1), 33, 1, {"bias": 9.0}),
    "other cells": ([st.CubaLIF(), st.ALIF(refractory=2.0), Graded()], (9, 21, 19, 31, 4), 37, 5, {}),
}


@pytest.mark.parametrize(
    "case", [case if case == "other cells" else pytest.param(case, marks=pytest.mark.once) for case in CASES]
)
def test_native_matches_loop(case):
    cells, sizes, steps, trials, options = CASES[case]
    inputs, lengths = spikes(steps, trials, sizes[0], 1.0 if case == "dense" else 0.2)
    inputs = np.where(np.arange(steps)[:, None, None] < lengths[:, None], inputs * np.float32(0.9), np.float32("nan"))
    native, loop = (network(cells, sizes, backend, **options) for backend in ("native", "loop"))
    assert_agree(results(native, inputs, lengths, of_inputs=True), results(loop, inputs, lengths, of_inputs=True))


@pytest.mark.once
def test_a_spike_list_is_read_whole_however_many_spikes_a_step_has():
    rng = np.random.default_rng(4)
    counts = rng.permutation(np.arange(50).repeat(3)).reshape(50, 3, 1)  # Fewer and more than a register holds.
    inputs = np.uint8(rng.permuted(np.arange(400) < counts, axis=2))
    inputs[::4] *= rng.integers(1, 3, 400, np.uint8)
    listed = stored_inputs(make_batch(st.Trials(inputs), np.arange(3), size=3, steps=50, compact=True))
    assert isinstance(listed, st.batch.SpikeList)
    weights = rng.normal(size=(400, 2))
    net = st.Stack(st.Readout(400, 2, tau=5.0, weights=weights), backend="native")
    decay = np.exp(-1 / 5)
    expected = lfilter([1 - decay], [1, -decay], inputs @ weights, axis=0)
    np.testing.assert_allclose(
        driver_for(net).run(st.Batch(listed, None, np.full(3, 50), {}), Mode()).outputs, expected, atol=1e-4
    )


@pytest.mark.once
def test_bytes_spike_lists_and_chunks_all_agree():
    inputs, lengths = spikes(50, 11, 60, density=0.08)
    trials = st.Trials(inputs, lengths=np.maximum(lengths, 1))
    listed = stored_inputs(make_batch(trials, np.arange(11), size=11, steps=50, compact=True))
    assert inputs.max() > 1 and isinstance(listed, st.batch.SpikeList)
    native, loop = (network([st.AdLIF()], (60, 20, 2), backend, dropout=0.1) for backend in ("native", "loop"))
    reference = results(loop, inputs, lengths)
    assert_agree(results(native, inputs, lengths), reference)
    assert_agree(results(native, listed, lengths, Chunking(remat=7)), reference)
    assert_agree(results(loop, inputs, lengths, Chunking(remat=7)), reference)
    truncated = Chunking(remat=10, truncate=20)
    assert_agree(results(native, inputs, lengths, truncated), results(loop, inputs, lengths, Chunking(truncate=20)))


@pytest.mark.once
def test_threads_that_swap_shares_give_the_same_bits(monkeypatch):
    monkeypatch.setenv("SNN_TRAINER_THREADS", "6")
    monkeypatch.setattr(layout, "_WORTH_A_THREAD", 1)
    inputs, lengths = spikes(300, 100, 60, density=0.08)
    lengths[-20:] = 0
    native, loop = (network([st.AdLIF()], (60, 20, 2), backend, False, 0.1) for backend in ("native", "loop"))
    once, again = (results(native, inputs, lengths) for _ in range(2))
    assert_agree(once, results(loop, inputs, lengths))
    assert all(map(np.array_equal, jax.tree.leaves(once), jax.tree.leaves(again)))


def test_native_trains_like_loop_under_x64():
    with jax.enable_x64():
        trials = toys.trials()
        wide = st.Trials(trials.inputs * 0.9, np.float64(trials.targets), onsets=trials.onsets, lengths=trials.lengths)
        trainers = [st.Trainer(toys.stack(backend=name), toys.sgd(), wide) for name in ("native", "loop")]
        (loss, ours), (expected, theirs) = map(toys.gradient, trainers)
        assert loss == pytest.approx(expected, rel=1e-5)
        toys.assert_same(ours, theirs, 1e-5)


def test_float64_takes_the_loop_and_native_refuses():
    with jax.enable_x64():
        with pytest.warns(st.TrainingWarning, match="float32 only"):
            assert st.Stack(st.Readout(2, 2), dtype="float64").run(np.ones((3, 1, 2))).dtype == np.float64
        with pytest.raises(st.InputError, match="float32 only"):
            st.Stack(st.Readout(2, 2), dtype="float64", backend="native").run(np.ones((3, 1, 2)))


def test_a_cell_that_mixes_neurons_is_never_compiled(recwarn):
    class Competing(st.Cell):
        state = {"v": 0.0}

        def step(self, constants, state, current):
            return state, current - current.mean(-1, keepdims=True)

    net = st.Stack(st.Spiking(2, 2, Competing(), weights=np.eye(2)))
    assert [net.backend, net.backend] == ["loop", "loop"]
    assert ["Competing.step uses the operation" in str(warning.message) for warning in recwarn] == [True]
    assert net.run(np.array([[[3.0, 1.0]]])).ravel().tolist() == [1, -1]


@pytest.mark.once
def test_draws_have_the_right_distributions():
    moment = draws.Moment(jnp.arange(200), jnp.arange(20, dtype=jnp.uint32))
    normal = np.asarray(draws.normal(0, moment, 50))
    assert [normal.mean(), normal.std(), (normal**4).mean() / 3] == pytest.approx([0, 1, 1], abs=0.02)
    for axis in range(3):
        assert abs(np.corrcoef(normal.ravel(), np.roll(normal, 1, axis).ravel())[0, 1]) < 0.01
    net = st.Stack(st.Readout(1, 50, tau=1e-3, weights=np.ones((1, 50))), st.Dropout(0.3))
    batch = st.Batch(np.ones((200, 20, 1)), None, np.full(20, 200), {})
    kept = np.asarray(driver_for(net).run(batch, Mode(moment.keys, training=True)).outputs)
    assert [(kept == 0).mean(), kept.mean()] == pytest.approx([0.3, 1], abs=0.01)
