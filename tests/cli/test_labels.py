"""Integer labels that do not count from 0, through the commands."""

import csv
import json

import numpy as np
import pytest
from pictures import blank_pictures  # noqa: F401

import snn_trainer as st
from snn_trainer.cli import experiment, main
from snn_trainer.trials.access import split_by_size

pytestmark = [
    pytest.mark.usefixtures("blank_pictures"),
    pytest.mark.once,
    pytest.mark.filterwarnings("error::snn_trainer.TrainingWarning"),
]

ANGLES = np.array([0, 45, 90] * 12)
TRAIN = ["train", "all.npz", "--hidden", "12", "--epochs", "6", "--lr", "0.05", "--backend", "loop", "--quiet"]


@pytest.fixture(autouse=True)
def trials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = np.random.default_rng(0).poisson(np.eye(3)[ANGLES // 45].repeat(4, axis=1), (12, 36, 12))
    trials = st.Trials(inputs, ANGLES, dt=10.0)
    trials.save("all.npz")
    trials[ANGLES > 0].save("oblique.npz")
    return trials


def test_angles_are_three_classes_in_every_command(trials, capsys):
    assert main([*TRAIN, "--validation", "oblique.npz", "--test", "oblique.npz", "--out", "run"]) == 0
    assert st.Classifier(st.load_network("run", backend="loop")).predict(trials[:1]).shape[2] == 3
    assert main([*TRAIN, "--validation", "oblique.npz", "--resume", "--out", "run"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "run", "oblique.npz", "--json", "--backend", "loop"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] > 0.9
    assert main(["predict", "run", "oblique.npz", "--out", "a.csv", "--backend", "loop"]) == 0
    with open("a.csv") as file:
        rows = list(csv.DictReader(file))
    assert ([row["true"] for row in rows[:2]], {row["network"] for row in rows}) == (["45", "90"], {"45", "90"})
    trials.replace(targets=ANGLES + 45).save("other.npz")
    assert main(["evaluate", "run", "other.npz", "--backend", "loop"]) == 2
    assert "135 is not among the network's classes" in capsys.readouterr().err


def test_a_run_whose_labels_number_its_outputs_keeps_them(trials, capsys):
    net = st.Stack(st.Readout(12, 91), dt=10.0, backend="loop")
    trainer = st.Classifier(net, data=trials)
    trainer.fit(1, run="run", progress=False)
    assert main(["evaluate", "run", "all.npz", "--json", "--backend", "loop"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(trainer.evaluate(trials)["loss"], rel=1e-4)


def test_integers_that_hardly_repeat_are_not_taken_for_classes(trials, capsys):
    trials.replace(targets=300 + 7 * np.arange(36)).save("all.npz")
    assert main(TRAIN) == 2
    assert "floats to regress" in capsys.readouterr().err


def test_a_run_that_held_out_groups_by_size_alone_resumes_with_them(trials, monkeypatch):
    trials.replace(info={"animal": np.arange(36) % 12}).save("all.npz")
    words = [*TRAIN, "--groups", "animal", "--validation", "0.25", "--seed", "1", "--epochs", "1"]
    with monkeypatch.context() as earlier:
        earlier.setattr(experiment, "_holds_out_groups_by_class", lambda *_: False)
        assert main([*words, "--out", "run"]) == 0
    assert main([*words, "--out", "run", "--resume"]) == 0
    loaded = st.Trials.load("all.npz")
    assert len(set(split_by_size(loaded, 0.25, 1, "animal")[1].targets)) < 3
