"""``snn-trainer export`` writes the network that answered in the run, and harms none of the run's files."""

from pathlib import Path

import brainpy as bp
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.cli import main

pytest.importorskip("nir")
pytestmark = pytest.mark.once

TRIALS = st.Trials(np.random.default_rng(0).random((6, 8, 3)) < 0.5, np.arange(8) % 2, dt=1.0)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(kind=st.Classifier, reset="zero", substeps=1):
    layers = st.Spiking(3, 4, st.LIF(reset=reset)), st.Readout(4, 2)
    net = st.Stack(*layers, dt=1 / substeps, backend="loop", calibrate=False)
    trainer = kind(net, bp.optim.Adam(1e-3), TRIALS, substeps=substeps)
    trainer.fit(1, run="run", progress=False)
    return trainer


def export(*words):
    return main(["export", "run", "--out", *words])


def test_no_file_of_the_run_is_overwritten():
    trained()
    Path("alias").symlink_to("run")
    Path("link.nir").symlink_to("run/last.npz")
    Path("run/config.json").rename("kept.cpp")
    Path("run/config.json").symlink_to("../kept.cpp")
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    for out in ("run/last.npz", "alias/history.npz", "run/x/../last.npz", "link.nir", "kept.cpp", "run/best.npz"):
        assert export(out) == 2
    assert {file: file.read_bytes() for file in Path("run").iterdir()} == before
    assert export("run/net.nir") == export("run/net.nir") == 0


def test_nor_is_the_file_that_it_started_from(capsys):
    TRIALS.save("trials.npz")
    st.to_nir(st.Stack(st.Spiking(3, 4, st.LIF()), st.Readout(4, 2)), "first.nir")
    words = ["--out", "run", "--start-from", "first.nir", "--epochs", "1", "--backend", "loop", "--quiet"]
    assert main(["train", "trials.npz", *words]) == 0
    assert export("first.nir") == export("trials.npz") == 2
    assert capsys.readouterr().err.count("belongs to the run") == 2


class Louder(st.Classifier):
    def forward(self, batch):
        return super().forward(batch.with_inputs(10.0 * batch.inputs))


@pytest.mark.parametrize(("options", "cause"), [({"kind": Louder}, "forward"), ({"substeps": 2}, "substeps=2")])
def test_a_trainer_that_does_more_than_its_network_is_refused(options, cause, capsys):
    trainer = trained(**options)
    for write, out in ((st.to_cpp, "net.cpp"), (st.to_nir, "net.nir")):
        with pytest.raises(st.InputError, match=cause):
            write(trainer, out)
        assert export(out) == 2 and cause in capsys.readouterr().err
        assert not Path(out).exists()
        write(st.Trainer(trainer.net), out)


def test_each_flag_acts_or_is_refused(capsys):
    trained(reset="subtract")
    assert export("net.nir") == 2 and "--reader-is-told" in capsys.readouterr().err
    assert export("net.nir", "--reader-is-told") == 0 and "reset='subtract'" in capsys.readouterr().err
    assert st.from_nir("net.nir", dt=1.0).layers[0].cell.reset == "subtract"
    assert export("net.cpp", "--prefix", "left") == 0
    assert "void left_step(" in Path("net.cpp").read_text() and "snn_step" not in Path("net.cpp").read_text()
    assert export("net.cpp", "--prefix", "") == export("net.cpp", "--reader-is-told") == 2
    assert export("net.nir", "--reader-is-told", "--prefix", "left") == 2
