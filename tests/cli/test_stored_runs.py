"""The commands lose nothing that they read or make, and no stored run answers for another."""

import errno
import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.cli import main

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]

SIDE = np.arange(24) % 2
QUICK = "--epochs 1 --backend loop --quiet"
NEW = f"--hidden 4 --cell lif {QUICK}"


def command(line):
    return main(line.split())


def session(seed, names=("left", "right"), **options):
    counts = np.random.default_rng(seed).poisson(0.05 + np.eye(2)[SIDE].repeat(3, axis=1), (10, 24, 6))
    return st.Trials(counts, np.array(names)[SIDE], dt=10.0, **options)


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    for seed, name in enumerate("ab"):
        session(seed).save(folder / f"{name}.npz")
    assert command(f"train {folder}/a.npz --test 0.25 --validation 0 --out {folder}/run {NEW}") == 0
    (folder / "spikes.csv").write_text("unit,time\n1,0.1\n2,0.25\n")
    return folder


@pytest.fixture(autouse=True)
def folder(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "predict run a.npz --out run/last.npz",
        "predict run a.npz --out run/best.npz",
        "predict run a.npz --out run/../a.npz",
        "plot run --out run/last.npz",
        "plot run seeds/seed-1 --out run/loss.png",
        "plot seeds --out seeds/seed-1/loss.png",
        "inspect a.npz --plot a.npz",
        "convert session.h5 --dt 10 --out session.h5",
        "convert session.h5 --dt 10 --out linked.h5",
        "train data/last.npz --out data --overwrite",
        "train a.npz --test data/last.npz --out data --overwrite",
        "train --config run --out run --overwrite",
        "train b.npz --start-from seeds/seed-1 --seeds 0-1 --out seeds --overwrite",
        "train b.npz --start-from run --seeds 0-1 --out run",
        "train b.npz --seeds 0-1 --out run --overwrite",
        "crossvalidate predictions/predictions.npz --out .",
    ],
)
def test_no_command_overwrites_what_it_reads(line, capsys):
    shutil.copytree("run", "seeds/seed-1")
    for file in ("data/last.npz", "predictions/predictions.npz"):
        session(0).save(file)
    with h5py.File("linked.h5", "w") as linked, h5py.File("session.h5", "w") as file:
        linked["times"] = [0.1]
        file["units/spike_times"] = h5py.ExternalLink("linked.h5", "times")
    before = contents()
    assert command(line) == 2 and contents() == before
    cause = "must end in" if "plot" in line and "png" not in line else "would"
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("predict run a.npz --backend loop --out answers.csv", "answers.csv"),
        ("plot run --out curves.png", "curves.png"),
        ("inspect a.npz --plot raster.png", "raster.png"),
        ("convert spikes.csv --dt 100 --start 0 --stop 1s --out c.npz", "c.npz"),
        (f"train a.npz --out new {NEW}", "metrics.json"),
        (f"crossvalidate a.npz b.npz --folds 2 --out cv {NEW}", "fold-0.npz"),
    ],
)
def test_a_full_disk_is_a_failure(line, file, monkeypatch, capsys):
    replace = Path.replace

    def fail(scratch, target):
        if Path(target).name == file:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(scratch, target)

    monkeypatch.setattr(Path, "replace", fail)
    assert command(line) == 2 and os.strerror(errno.ENOSPC) in capsys.readouterr().err


def test_a_resumed_run_must_have_begun_with_the_same_network(capsys):
    tune = f"train b.npz --out tuned --resume {QUICK}"
    assert [command(f"{tune} --start-from run --prune 0.5"), command(tune)] == [0, 0]
    assert command(f"{tune} --prune 0.7") == 2 and "another --prune" in capsys.readouterr().err
    assert command(f"train a.npz --out run --overwrite --seed 1 {NEW}") == 0
    assert command(tune) == 2 and "another network in --start-from" in capsys.readouterr().err


def test_trials_that_the_first_network_learned_from_are_not_scored(capsys):
    assert command(f"train a.npz --start-from run --test 0.25 --out same {QUICK}") == 0
    session(0)[6:].save("part.npz")
    for line in (
        "train a.npz --start-from run --test 0.25 --seed 1 --out other",
        "train b.npz --start-from run --test part.npz --out other",
        "crossvalidate a.npz --start-from run --out cv",
        "crossvalidate part.npz --start-from same --out cv",
    ):
        assert command(line) == 2 and "already learned from" in capsys.readouterr().err


def test_seeds_of_two_experiments_are_not_averaged(capsys):
    assert command(f"train a.npz --seeds 0 --out seeds {NEW}") == 0
    assert command(f"train a.npz --seeds 1 --out seeds {NEW}") == 0
    assert command(f"train b.npz --seeds 0 --out seeds --overwrite {NEW}") == 2
    assert "differ in trials" in capsys.readouterr().err
    shutil.copytree("run", "seeds/seed-2")
    assert command("evaluate seeds b.npz") == 2 and "not seeds of one experiment" in capsys.readouterr().err


def test_classes_are_matched_to_a_runs_outputs_by_name(capsys):
    def scores(file):
        capsys.readouterr()
        assert command(f"evaluate run {file} --json --backend loop") == 0
        return json.loads(capsys.readouterr().out)

    session(1, classes=["right", "left"]).save("turned.npz")
    assert scores("turned.npz") == scores("b.npz")
    for name in ("b", "turned"):
        assert command(f"train {name}.npz --start-from run --out {name} {QUICK}") == 0
    np.testing.assert_array_equal(*(np.load(f"{name}/history.npz")["batch_loss"] for name in ("b", "turned")))
    session(1, ("up", "down"), classes=["up", "down", "none"]).save("three.npz")
    assert command("train three.npz --start-from run --out three") == 2
    assert "cannot stand for the 3 classes" in capsys.readouterr().err


def test_a_run_made_in_python_gets_its_own_scores_or_none(capsys):
    class Doubled(st.Classifier):
        def loss(self, outputs, batch):
            return 2 * super().loss(outputs, batch)

    Doubled(st.Stack(st.Readout(6, 2), dt=10.0, backend="loop"), data=session(0)).fit(1, run="own", progress=False)
    assert command("evaluate own a.npz") == 2 and "loss() only its own code has" in capsys.readouterr().err
    assert command("predict own a.npz --backend loop --out answers.csv") == 0

    fine = st.Classifier(st.Stack(st.Readout(6, 2), dt=5.0, backend="loop"), data=session(0), substeps=2)
    fine.fit(1, run="fine", progress=False)
    capsys.readouterr()
    assert command("evaluate fine b.npz --json --backend loop") == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(fine.evaluate(session(1)))
