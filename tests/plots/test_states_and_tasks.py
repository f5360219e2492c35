from dataclasses import replace

import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.analysis import Clusters, TaskVariance
from snn_trainer.cli import main
from snn_trainer.recording import example

pytestmark = pytest.mark.once

NAME = "$rnn_$.h"  # No valid formula.


@pytest.fixture
def rate_units():
    lengths = np.arange(19, 31)
    values = np.random.default_rng(0).normal(-2, 1, (30, 12, 10)) * (np.arange(30)[:, None] < lengths)[..., None]
    return replace(example(), spikes={}, states={NAME: values}, lengths=lengths, targets=None, predictions=None)


def test_a_state_is_drawn_to_the_trials_end(rate_units, tmp_path):
    values = rate_units.states[NAME][:21, 2]
    line = st.plots.state(rate_units, NAME, trial=2, neurons=[4], path=tmp_path / "a.png").axes[0].get_lines()[0]
    np.testing.assert_array_equal(
        line.get_xydata().T, [10 * (np.arange(21) - rate_units.events["onset"][2]), values[:, 4]]
    )
    image = st.plots.state(rate_units, trial=2, path=tmp_path / "b.svg").axes[0].images[0]
    np.testing.assert_array_equal(image.get_array(), values.T)
    assert f"{NAME} in trial 2" in (tmp_path / "b.svg").read_text()
    with pytest.raises(st.InputError, match="is a state"):
        st.plots.raster(rate_units)


def test_averages_and_trajectories_keep_a_states_unit(rate_units):
    values = rate_units.states[NAME]
    made = replace(rate_units, events={"onset": np.zeros(12, int)})
    course = st.plots.rates(made, layer=NAME, neuron=1, bin_ms=10).axes[0]
    np.testing.assert_allclose(course.patches[0].get_data().values[:19], values[:19, :, 1].mean(1))
    assert course.get_ylim()[0] < -2
    mean = (values.sum(1) / (values != 0).sum(1))[:25]
    left, sizes, _ = np.linalg.svd(mean - mean.mean(0), full_matrices=False)
    ax = st.plots.trajectories(made, layer=NAME).axes[0]
    np.testing.assert_allclose(np.abs(ax.get_lines()[0].get_xydata()), np.abs(left * sizes)[:, :2])
    assert "Hz" not in ax.get_xlabel()


@pytest.mark.parametrize("flags", [["state", "--neuron", "1"], ["rates"], ["trajectories"]])
def test_the_command_draws_a_state(rate_units, tmp_path, flags):
    rate_units.save(tmp_path / "r.npz")
    main(["plot", str(tmp_path / "r.npz"), "--state", NAME, "--out", str(tmp_path / "r.svg"), "--kind", *flags])
    assert NAME in (tmp_path / "r.svg").read_text()


def test_neurons_are_sorted_by_cluster(tmp_path):
    variance = TaskVariance(np.array([[1.0, 4.0], [0.0, 0.0], [2.0, 1.0]]), (NAME, "b"))
    ax = st.plots.task_variance(variance, Clusters(np.array([1, -1, 0]), {}), path=tmp_path / "v.png").axes[0]
    assert ax.images[0].get_array().tolist() == [[1.0, 0.25], [0.5, 1.0]]


def test_lesions_are_compared_task_by_task(tmp_path):
    intact = {NAME: {"loss": 1.0}, "b": {"loss": 2.0}}
    ax = st.plots.lesions(intact, {NAME: {"b": {"loss": 1.5}, NAME: {"loss": 4.0}}}, path=tmp_path / "l.png").axes[0]
    assert ax.images[0].get_array().tolist() == [[3.0], [-0.5]]
    with pytest.raises(st.InputError, match="has the tasks"):
        st.plots.lesions(intact, [{"b": 1.0}])
