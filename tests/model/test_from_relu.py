"""A ReLU network that is given as arrays, and its spiking copy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import snn_trainer as st

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
IMAGES = RNG.random((40, 1, 8, 8), np.float32)
KERNEL, INNER, OUT = RNG.normal(0, 3, (4, 1, 3, 3)), RNG.normal(0, 0.3, (36, 36)), RNG.normal(0, 1, (36, 3))
MEAN, VARIANCE, SCALE, SHIFT = RNG.uniform(0.5, 2, (4, 4))


def in_numpy():
    x = np.einsum("ncyxij,ocij->nyxo", sliding_window_view(IMAGES, (3, 3), (2, 3)), KERNEL)
    x = np.maximum((x - MEAN) * SCALE / np.sqrt(VARIANCE + 1e-5) + SHIFT, 0)
    x = x.reshape(40, 3, 2, 3, 2, 4).max((2, 4)).transpose(0, 3, 1, 2).reshape(40, -1)
    return np.maximum(x @ INNER + x - 1, 0) @ OUT + 2


def original():
    first = st.Conv((1, 8, 8), 4, 3, cell=st.ReLU(), weights=KERNEL, bias=SHIFT, norm="batch")
    first.norm.mean, first.norm.variance, first.norm.scale = MEAN, VARIANCE, SCALE
    block = st.Residual(st.Spiking(36, 36, st.ReLU(), weights=INNER, bias=-1.0), join="current")
    return st.Stack(first, st.MaxPool(2), block, st.Readout(36, 3, tau=0, weights=OUT, bias=2.0))


def test_the_copy_spikes_and_comes_closer_with_more_steps():
    net, expected = original(), in_numpy()
    np.testing.assert_allclose(net.run(IMAGES[None])[0], expected, atol=1e-3)
    errors = []
    for steps in (16, 512):
        trials = st.Trials.from_static(IMAGES, steps=steps)
        recording = st.Trainer(st.from_relu(net, trials, percentile=100)).record(trials)
        assert [np.unique(spikes).tolist() for spikes in recording.spikes.values()] == [[0, 1]] * 2
        errors.append(np.abs(recording.outputs.mean(0) - expected).mean() / expected.std())
    assert errors[1] < 0.02 and errors[1] < errors[0] / 8


@pytest.mark.parametrize(
    ("layer", "trials", "message"),
    [
        (st.Spiking(64, 2, st.LIF()), st.Trials.from_static(IMAGES), "has LIF"),
        (st.Spiking(64, 2, st.ReLU(), recurrent=True), st.Trials.from_static(IMAGES), "without loops"),
        (st.Spiking(64, 2, st.ReLU(), weights=-np.ones((64, 2))), st.Trials.from_static(IMAGES), "ever above zero"),
        (st.Spiking(64, 2, st.ReLU()), st.Trials(IMAGES[None]), "still inputs"),
    ],
)
def test_what_has_no_spiking_copy_is_refused(layer, trials, message):
    with pytest.raises(st.InputError, match=message):
        st.from_relu(st.Stack(layer, st.Readout(2, 1, tau=0)), trials)
