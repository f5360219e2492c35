"""Convolutions, pools, quantised and pruned weights, and learned delays."""

import brainpy as bp
import brainpy.math as bm
import numpy as np
import pytest
import toys
from numpy.lib.stride_tricks import sliding_window_view

import snn_trainer as st
from snn_trainer.model.drivers import driver_for

pytestmark = pytest.mark.once

IMAGES = np.random.default_rng(0).poisson(0.3, (8, 4, 2, 9, 10)).astype(np.float32)
FLAT = IMAGES.reshape(8, 4, -1)
AT_ONCE = st.Leaky(tau=st.Parameter(1e-3, trained=False))


def convolved(images, weights, stride, padding):
    padded = np.pad(images, [(0, 0)] * 3 + [(side, side) for side in padding])
    windows = sliding_window_view(padded, weights.shape[2:], (3, 4))[:, :, :, :: stride[0], :: stride[1]]
    return np.einsum("tbcyxij,ocij->tboyx", windows, weights)


def pooled(images):
    return sliding_window_view(images, (2, 2), (3, 4))[:, :, :, ::2, ::2].sum((-1, -2))


@pytest.mark.parametrize("backend", ["native", "loop"])
def test_convolutions_and_pools_follow_numpy(backend):
    rng = np.random.default_rng(1)
    kernel = rng.normal(0.5, 4, (3, 2, 3, 2))
    bias = np.array([0.0, 0.5, 1.0])
    net = st.Stack(
        st.Conv((2, 9, 10), 3, (3, 2), stride=(2, 1), padding=(1, 0), cell=st.LIF(), weights=kernel, bias=bias),
        st.SumPool(2),
        st.Readout(3 * 2 * 4, 2, cell=AT_ONCE),
        backend=backend,
    )
    decay = np.exp(-1 / np.asarray(net.layers[0].tau))[:, None, None]
    v = 0
    spikes = []
    for current in convolved(IMAGES, kernel, (2, 1), (1, 0)) + bias[:, None, None]:
        v = decay * v + (1 - decay) * current
        spikes.append(v > 1)
        v = v * (v <= 1)
    expected = pooled(np.array(spikes)).reshape(8, 4, -1) @ np.asarray(net.layers[2].weights)
    assert 0.02 < np.mean(spikes) < 0.5
    np.testing.assert_allclose(net.run(FLAT), expected, atol=1e-5)
    if backend == "loop":
        net.reset(4)
        np.testing.assert_allclose(bm.for_loop(net.step_run, (np.arange(8), FLAT)), expected, atol=1e-5)


def test_a_network_convolves_after_a_pool():
    projection = st.Projection("input", "maps", via=st.SumPool(2), kernel=3, padding="same")
    net = st.Network((2, 9, 10), {"maps": st.Population((3, 4, 5), AT_ONCE)}, [projection], "maps")
    expected = convolved(pooled(IMAGES), np.asarray(projection.weights), (1, 1), (1, 1))
    np.testing.assert_allclose(net.run(IMAGES), expected.reshape(8, 4, -1), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*constant guess")
def test_a_convolutional_stack_is_calibrated_pruned_trained_and_loaded(tmp_path):
    net = st.Stack(
        st.SumPool(2, inputs=(2, 9, 10)),
        st.Conv((2, 4, 5), 4, 2, cell=st.LIF(), excitatory=0.5, bits=3),
        st.Dropout(0.1),
        st.SumPool((1, 2)),
        st.Readout(4 * 3 * 2, 2),
    )
    conv, readout = net.populations.values()
    trials = st.Trials(FLAT, [0, 1, 0, 1], dt=1.0)
    trainer = st.Classifier(net, bp.optim.Adam(lr=0.02), trials)
    assert trainer.record(trials).spikes["layers.1"].mean() == pytest.approx(0.02, abs=0.005)

    def prune_once(trainer, row):
        if readout.mask is None:
            before[:] = readout.weights
            net.prune(0.75)
            raw[:] = conv.W.value

    before = np.zeros((24, 2))
    raw = np.zeros((4, 2, 2, 2))
    trainer.fit(4, run=tmp_path, callbacks=[prune_once], progress=False)
    kept = np.asarray(readout.mask.value)
    assert kept.sum() == 12 and np.abs(before[kept]).min() >= np.abs(before[~kept]).max()
    assert (conv.W.value != raw).any(), "the gradient passes through the rounding"

    loaded = st.load_network(tmp_path)
    np.testing.assert_allclose(loaded.run(FLAT), trainer.predict(trials), atol=1e-6)
    after = np.asarray(loaded.layers[4].weights)
    assert not after[~kept].any() and (after != before)[kept].any() and after[:12].min() == 0 == after[12:].max()
    levels = np.asarray(loaded.layers[1].weights)
    levels = 3 * levels / np.abs(levels).max()
    assert np.allclose(levels, levels.round(), atol=1e-5) and np.mean(levels == 0) >= 0.75


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.Conv(180, 3, 3), "channels, height, width"),
        (lambda: st.Conv((2, 4, 4), 3, 5), "does not fit"),
        (lambda: st.Conv((2, 4, 4), 3, 2, weights=np.ones((2, 3, 2, 2))), "to, from, height, width"),
        (lambda: st.Stack(st.Conv((2, 4, 4), 3, 2), st.Readout(20, 1)), r"\(3, 3, 3\), which is 27 values"),
        (lambda: st.Stack(st.Conv((2, 4, 5), 3, 2), st.Conv((3, 4, 3), 1, 1)), r"images of \(3, 3, 4\)"),
        (lambda: st.Stack(st.Spiking(2, 16), st.SumPool(2)), "inputs="),
        (lambda: st.Spiking(2, 3, bits=1), "at least 2"),
        (lambda: st.Spiking(2, 3).prune(90), "0.9 for 90 %"),
        (lambda: st.Spiking(2, 3, recurrent_delay=1.0), "recurrent=True"),
    ],
)
def test_bad_layers_are_refused(make, message):
    with pytest.raises(st.InputError, match=message):
        make()


def test_four_delays_are_found():
    true = [3, 8, 13, 18]
    noise = np.random.default_rng(0).standard_normal((140, 32, 4))
    signals = sliding_window_view(noise, 21, 0) @ np.hanning(21) / 2.7
    targets = np.stack([np.pad(signals[..., i], ((late, 0), (0, 0)))[:120] for i, late in enumerate(true)], -1)
    delay = st.Parameter(10.0, bounds=(0.0, 25.0))
    net = st.Stack(
        st.Readout(4, 4, cell=AT_ONCE, weights=np.eye(4), frozen=("W", "bias"), delay=delay), backend="native"
    )
    assert driver_for(net).ranges() == {"layers.0.delays": (0.0, 25.0)}
    st.Trainer(net, bp.optim.Adam(lr=0.01), st.Trials(signals, targets, dt=1.0)).fit(100, progress=False)
    np.testing.assert_allclose(net.layers[0].delay, true, atol=0.5)
    net.round_delays()
    assert net.layers[0].delay.tolist() == true
    np.testing.assert_allclose(net.run(signals), targets, atol=1e-5)


def test_a_recurrent_delay_interpolates_between_whole_steps():
    """One neuron that fires once, and then hears its own spike 1 + 2.25 steps later."""
    cell = st.LIF(tau=st.Parameter(1e-3, trained=False))
    options = {"weights": [[2.0]], "recurrent_weights": [[0.8]], "recurrent_delay": st.Parameter(1.125, (0.5, 2.0))}
    net = st.Stack(st.Spiking(1, 1, cell, recurrent=True, **options), dt=0.5, backend="loop")
    voltages = st.Trainer(net).record(st.Trials(np.eye(7, 1)[..., None])).voltages["layers.0"]
    np.testing.assert_allclose(voltages.ravel(), [0, 0, 0, 0.6, 0.2, 0, 0], atol=1e-6)


def test_a_hook_may_run_another_network_but_not_its_own():
    class Hooked(st.Trainer):
        def forward(self, batch):
            return self.net.run(batch.inputs, batch.lengths)

    class Taught(st.Trainer):
        def loss(self, outputs, batch):
            return st.losses.squared_error(outputs, teacher.run(batch.inputs, batch.lengths), self.window.mask(batch))

    teacher = toys.stack()
    assert Taught(toys.stack()).evaluate(toys.trials())["loss"] == 0
    with pytest.raises(st.InputError, match=r"net.run would leave out.*super\(\).forward"):
        Hooked(teacher).evaluate(toys.trials())
    assert teacher.run(toys.trials().inputs).any()
