"""The measures by which experiments/fit_spikes.py judges its model."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import snn_trainer as st

pytestmark = pytest.mark.once


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    return import_module("fit_spikes")


def test_poisson_spikes_have_their_rates_and_a_fano_factor_of_1(script):
    sides = np.arange(2000) % 2
    spikes = np.random.default_rng(0).poisson(0.1 + 0.2 * sides[:, None], (100, 2000, 3))
    np.testing.assert_allclose(script.averages(spikes, sides).mean((1, 2)), [10, 30], rtol=0.02)
    assert script.fano_factor(spikes, sides) == pytest.approx(1, abs=0.06)
    assert script.fano_factor(2 * spikes, sides) == pytest.approx(2, abs=0.12)


def test_the_model_hears_only_the_side_and_the_time_since_each_trials_own_cue(script):
    counts = np.random.default_rng(0).poisson(1, (130, 3, 2))
    task = script.as_task(st.Trials(counts, [0, 1, 0], onsets=[55, 60, 70], dt=10.0))
    heard = script.around_cue(task.inputs, task)
    np.testing.assert_array_equal(heard[:, 0], heard[:, 2])
    assert (heard[:, 0] != heard[:, 1]).any()
    np.testing.assert_array_equal(script.around_cue(task.targets, task)[:, 2], counts[20:120, 2])


def test_trials_are_paired_within_their_side(script):
    sides = np.array([0, 0, 1, 1])
    spikes = np.ones((10, 4, 2)) * np.array([0.1, 0.2, 0.3, 0.4])[:, None]  # 10 to 40 Hz.
    assert script.paired_distance(spikes[:, [1, 0, 3, 2]], spikes, sides, sides) == pytest.approx(0)
    assert script.paired_distance(spikes[:, ::-1], spikes, sides, sides) == pytest.approx(20)
