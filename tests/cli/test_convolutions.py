"""Convolutional networks from the shell, and networks that must suit NIR."""

import json
from pathlib import Path

import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.cli import main

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]


@pytest.fixture(autouse=True)
def bars(tmp_path, monkeypatch):
    """Images with a row or a column lit."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 60, (60, 6, 6)), np.arange(60) % 2
    for image, label in zip(images, labels, strict=True):
        (image.T if label else image)[rng.integers(6)] = 255
    trials = st.Trials.from_static(images, labels, steps=4, dt=1.0)
    trials.save("bars.npz")
    return trials


def train(flags):
    return main(["train", "bars.npz", "--out", "run", "--quiet", *flags.split()])


def test_a_convolutional_network_learns_and_means_the_same_in_nir(bars):
    pytest.importorskip("nir")
    assert train("--conv 8 --for-nir --epochs 25 --lr 0.02") == 0
    net = st.load_network("run")
    assert [type(layer) for layer in net.layers] == [st.Conv, st.MaxPool, st.Dropout, st.Readout]
    assert net.layers[0].norm.batches.value > 0
    assert json.loads(Path("run/metrics.json").read_text())["val_accuracy"] > 0.9
    assert main(["export", "run", "--out", "net.nir"]) == 0
    np.testing.assert_allclose(st.from_nir("net.nir", dt=1.0).run(bars.inputs), net.run(bars.inputs), atol=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--for-nir --cell adlif", "so it is not trained"),
        ("--kernel 5", "Ask for some with --conv"),
        ("--conv 4,4,4", "cannot be halved again"),
        ("--conv 4 --recurrent", "none after --conv"),
        ("--cell if --tau 5", "does not leak"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_training(flags, message, capsys):
    pytest.importorskip("nir")
    assert train(flags) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()
