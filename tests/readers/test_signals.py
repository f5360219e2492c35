"""Cutting sampled signals, such as EMG, into labelled trials."""

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import snn_trainer as st
from snn_trainer.cli import main

pytestmark = pytest.mark.once

EMG = np.random.default_rng(0).integers(-99, 99, (150, 2))  # At 200 Hz.
GESTURE = np.repeat([1, 2, 0, 1, 2, 0], 25)
TABLE = pd.DataFrame(
    {
        "Time (ms)": 5 * np.arange(150),
        "emg1": EMG[:, 0],
        "emg2": EMG[:, 1],
        "round": np.arange(150) // 75,
        "gesture": GESTURE,
    }
)
KEPT = [EMG[first + at :][:10] for first in (0, 25, 75, 100) for at in (0, 10)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("a.csv", index=False)
    TABLE.assign(**{"Time (ms)": TABLE["Time (ms)"] + 0.5}).to_csv("excel.csv", sep=";", decimal=",", encoding="utf-16")
    savemat("a.mat", {"emg": EMG.T, "gesture": GESTURE})
    np.save("a.npy", EMG)
    with h5py.File("a.nwb", "w") as file:
        file["acquisition/emg/data"], file["acquisition/emg/starting_time"] = EMG, 0.0
        file["acquisition/emg/starting_time"].attrs["rate"] = 200.0
    starts = np.arange(6) * 0.125
    pd.DataFrame({"start": starts, "stop": starts + 0.125, "gesture": GESTURE[::25]}).to_csv("trials.csv", index=False)


@pytest.mark.parametrize(
    "words",
    [
        "a.csv --signal all",
        "excel.csv --signal emg*",
        "a.mat --signal emg --rate 200Hz",
        "a.npy --signal all --rate 200Hz --trials trials.csv",
        "a.nwb --signal emg --trials trials.csv",
    ],
)
def test_every_kind_of_file_gives_the_same_windows_and_a_split_keeps_a_trials_together(words):
    assert main(f"convert {words} --label gesture --keep gesture!=0 --length 50 --dt 5 --out x.npz".split()) == 0
    trials = st.Trials.load("x.npz")
    np.testing.assert_array_equal(trials.inputs.swapaxes(0, 1), KEPT)
    assert trials.classes == ("1", "2") and trials.targets.tolist() == [0, 0, 1, 1] * 2
    for rest, held in trials.folds(2):
        assert len(rest) == len(held) == 4 and not set(rest.info["id"]) & set(held.info["id"])


def test_wider_steps_hold_amplitudes_and_trials_with_a_gap_are_dropped(capsys):
    table = TABLE.assign(emg1=TABLE["emg1"].where(TABLE.index != 30))
    trials = st.readers.convert(table, signal="emg2,emg1", label="gesture", dt=10, rectify=True)
    assert len(trials) == 5 and "dropped 1 that reach into a gap" in capsys.readouterr().out
    amplitude = np.abs(EMG[:24, 1] - np.median(EMG[:, 1]))
    np.testing.assert_allclose(trials.inputs[:, 0, 0], amplitude.reshape(12, 2).mean(1))


def test_a_target_in_time_keeps_its_name_and_unit():
    table = TABLE[["Time (ms)", "emg1"]].assign(force=np.linspace(0, 1, 150))
    trials = st.readers.convert(table, signal="all", targets="force", target_unit="N", dt=5, quiet=True)
    assert trials.continuous and trials.channels == 1
    np.testing.assert_allclose(trials.targets.ravel(), table["force"], atol=1e-6)
    assert {name: column.tolist() for name, column in trials.target_info.items()} == {"name": ["force"], "unit": ["N"]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.npy --signal all", "Give --rate"),
        ("a.mat --signal emg --label gesture", "--rate"),
        ("a.npy --signal all --rate 200", "needs its unit"),
        ("a.npy --signal all --rate 0.2Hz", "--time-unit"),
        ("a.csv --signal emg1,gesture --label gesture", "is a target"),
        ("a.csv --signal all --label gesture --length 12", "whole number of steps"),
        ("a.csv --signal all --label gesture --length 500", "shorter than 500 ms"),
        ("a.csv --length 50", "give --signal"),
        ("a.csv --min-trials 5", "give --join"),
    ],
)
def test_what_cannot_be_cut_is_refused(words, message, capsys):
    assert main(f"convert {words} --dt 5 --out x.npz".split()) == 2
    assert message in capsys.readouterr().err
