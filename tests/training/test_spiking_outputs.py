"""Each recipe of docs/losses.md learns, through windows that open at different steps. The page itself has the first."""

import brainpy as bp
import numpy as np
import pytest

import snn_trainer as st

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
LABELS = np.arange(128) % 2
ONSETS = RNG.integers(10, size=128)
ELAPSED = np.arange(30)[:, None] - ONSETS


def network(outputs):
    return st.Stack(st.Spiking(20, 32, st.LIF(tau=5.0)), st.Spiking(32, outputs, st.LIF(tau=5.0)), calibrate=0.05)


def test_populations_learn_to_answer_by_their_spike_count():
    cued = (ELAPSED >= 0)[..., None] & (np.arange(20) // 10 == LABELS[:, None])
    trials = st.Trials(RNG.random((30, 128, 20)) < 0.05 + 0.25 * cued, LABELS, onsets=ONSETS, dt=1.0)
    trainer = st.Classifier(network(6), bp.optim.Adam(0.005), trials[:96], pool="count", population=3, batch_size=16)
    trainer.fit(10, progress=False)
    spikes = trainer.predict(trials[96:]) * (ELAPSED[:, 96:, None] >= 0)
    assert (spikes.sum(0).reshape(32, 2, 3).sum(-1).argmax(-1) == LABELS[96:]).mean() > 0.9
    assert spikes.mean() < 0.3


class Timer(st.Trainer):
    def loss(self, outputs, batch):
        return st.losses.spike_time_error(outputs, batch.targets, self.window.mask(batch), tau=5.0, dt=1.0)


def test_a_neuron_learns_to_fire_at_its_target_time():
    patterns = RNG.random((2, 30, 20)) < 0.15
    times = np.array([[8.0, -1.0], [-1.0, 14.0]])[LABELS]
    trials = st.Trials(patterns[LABELS, ELAPSED] & (ELAPSED >= 0)[..., None], times, onsets=ONSETS, dt=1.0)
    trainer = Timer(network(2), bp.optim.Adam(bp.optim.CosineAnnealingLR(0.005, 30)), trials, batch_size=16)
    trainer.fit(30, progress=False)
    step, trial, neuron = np.nonzero(trainer.predict(trials))
    assert np.array_equal(np.bincount(trial), np.ones(128))
    assert np.array_equal(neuron, LABELS[trial])
    assert np.abs(step - ONSETS[trial] - times[trial, neuron]).max() <= 3  # Well inside tau.
