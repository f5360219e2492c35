from dataclasses import replace

import numpy as np
import pytest

from snn_trainer import InputError, Recording

pytestmark = pytest.mark.once


@pytest.fixture
def recording():
    rng = np.random.default_rng(0)
    return Recording(
        outputs=rng.normal(size=(4, 2, 3)).astype(np.float32),
        spikes={name: rng.random((4, 2, 5)) < 0.5 for name in ("net.z", "net.a")},
        voltages={name: rng.normal(size=(4, 2, 5)) for name in ("net.z", "net.a")},
        window=np.ones((4, 2), bool),
        lengths=np.array([4, 3]),
        events={"onset": np.array([2, 0]), "event_go": np.array([1, 1])},
        dt=2.5,
        targets=np.array([0, 2]),
        predictions=np.array([0, 1]),
        classes=("left", "right", "über"),
        info={"side": np.array(["=a", "b"]), "coherence": np.array([0.5, np.nan])},
    )


def test_a_saved_recording_loads_the_same(recording, tmp_path):
    bare = replace(recording, spikes={}, voltages={}, targets=None, predictions=None, classes=None, info={})
    for original in (recording, bare):
        original.save(tmp_path / "r.npz")
        loaded = Recording.load(tmp_path / "r.npz")
        np.testing.assert_equal(vars(loaded), vars(original))
        assert list(loaded.spikes) == list(original.spikes)


def test_numpy_reads_the_file_without_pickle(recording, tmp_path):
    recording.save(tmp_path / "r.npz")
    with np.load(tmp_path / "r.npz", allow_pickle=False) as file:
        assert {"outputs", "predictions", "lengths", "classes", "spikes_net.a", "event_onset"} <= dict(file).keys()


def test_other_files_are_refused(recording, tmp_path):
    with pytest.raises(InputError, match="suffix"):
        recording.save(tmp_path / "r.h5")
    recording.save(tmp_path / "r.npz")
    with np.load(tmp_path / "r.npz") as file:
        np.savez(tmp_path / "newer.npz", **{**file, "format": 3})
    np.savez(tmp_path / "trials.npz", inputs=np.ones(3))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "r.npz").read_bytes()[:500])
    for name, message in {"newer": "format 3", "trials": "not a recording", "cut": "whole", "gone": "no file"}.items():
        with pytest.raises(InputError, match=message):
            Recording.load(tmp_path / f"{name}.npz")


def test_aligned_puts_each_trials_event_at_time_zero(recording):
    times, values = recording.aligned([[1, 5], [2, 6], [3, 7], [4, 8]])
    np.testing.assert_array_equal(times, [-5, -2.5, 0, 2.5, 5])
    np.testing.assert_array_equal(values.T, [[1, 2, 3, 4, np.nan], [np.nan, np.nan, 5, 6, 7]])
    with pytest.raises(InputError, match="'onset', 'event_go'"):
        recording.aligned(recording.outputs, "go")
    with pytest.raises(InputError, match="must start with"):
        recording.aligned(np.ones((2, 4)))
