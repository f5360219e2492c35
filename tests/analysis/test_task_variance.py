from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from sklearn.metrics import silhouette_score

import snn_trainer as st
from snn_trainer.analysis import TaskVariance, cluster_neurons, task_variance

pytestmark = pytest.mark.once


def recording(values, lengths, **events):
    inside = np.arange(len(values))[:, None] < lengths
    info = {"task": np.array(["a", "b"])[np.arange(len(lengths)) % 2]}
    events = {"onset": np.zeros(len(lengths), int), **events}
    return st.Recording(values, {}, {}, inside, lengths, events, 10.0, info=info, states={"rnn.h": values})


def test_trials_are_lined_up_by_their_own_events_and_padding_is_left_out():
    rng = np.random.default_rng(0)
    courses, starts = rng.normal(size=(5, 8, 3)) + 100 * np.arange(5)[:, None, None], rng.integers(6, size=8)
    sizes = np.array([5, 0, 5, 0, 3, 0, 3, 0])
    values = np.full((12, 8, 3), np.nan)
    for n, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        values[: start + size, n] = np.r_[np.zeros((start, 3)), courses[:size, n]]
    made = recording(values, starts + sizes, delay=starts)
    expected = (3 * courses[:3, ::2].var(1, ddof=1).sum(0) + courses[3:, [0, 2]].var(1, ddof=1).sum(0)) / 11
    variance = task_variance(made, "rnn.h", window=st.after("delay"))
    np.testing.assert_allclose(variance.values, np.c_[expected, np.full(3, np.nan)])
    assert variance.tasks == ("a", "b") and (variance.normalised[:, 0] == 1).all()
    assert (task_variance(made, window=st.after("delay"), align="onset").values[:, 0] > 100).all()


def test_spikes_are_smoothed_rates_in_hz():
    spikes = np.random.default_rng(0).random((60, 10, 4)) < 0.3
    made = recording(spikes, np.full(10, 60), start=np.full(10, 20), stop=np.full(10, 40))
    made = replace(made, spikes={"hidden": spikes})
    hz = gaussian_filter1d(100.0 * spikes, 2, axis=0)[20:40]
    variance = task_variance(made, window=st.between("start", "stop"), smooth_ms=20)
    np.testing.assert_allclose(variance.values.T, [hz[:, task::2].var(1, ddof=1).mean(0) for task in (0, 1)])
    for options, message in [
        ({"by": "rule"}, "column"),
        ({"window": st.before()}, "No two"),
        ({"layer": "x"}, "rnn.h"),
    ]:
        with pytest.raises(st.InputError, match=message):
            task_variance(made, **options)


def test_planted_clusters_are_found_whatever_each_neurons_scale():
    rng = np.random.default_rng(0)
    planted = rng.permutation(60) % 4
    values = (np.eye(4)[planted] + 0.1 * rng.random((60, 4))) * rng.uniform(1, 50, (60, 1))
    values[:3] *= 1e-6
    variance = TaskVariance(values, tuple("abcd"))
    clusters = cluster_neurons(variance)
    assert clusters.labels.tolist() == [-1] * 3 + planted[3:].tolist()
    assert clusters.silhouettes[4] == pytest.approx(silhouette_score(variance.normalised[3:], planted[3:]))
    assert cluster_neurons(variance, counts=7).silhouettes == {7: clusters.silhouettes[7]}
    with pytest.raises(st.InputError, match="too few"):
        cluster_neurons(TaskVariance(np.ones((9, 2)), ("a", "b")))
