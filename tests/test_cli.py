"""The train, evaluate and predict commands."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import toys

import snn_trainer as st
from snn_trainer.cli import main

SMALL = ["--hidden", "8", "--quiet"]


def command(*words):
    return main([str(word) for word in words])


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    for name, seed in (("train", 0), ("test", 1)):
        trials = toys.trials(30, classes=2, seed=seed)
        labels = np.array(["left", "right"])[trials.targets]
        st.Trials(trials.inputs, labels, onsets=trials.onsets, lengths=trials.lengths, dt=2.0).save(
            folder / f"{name}.npz"
        )
    st.Trials(trials.inputs, onsets=trials.onsets, lengths=trials.lengths).save(folder / "unlabelled.npz")
    st.Trials(trials.inputs, trials.targets + 5, dt=2.0).save(folder / "other_labels.npz")
    words = ["train", folder / "train.npz", "--test", folder / "test.npz", "--out", folder / "run", "--epochs", 3]
    assert command(*words, *SMALL, "--window", "after.shift(1)") == 0
    return folder


def test_evaluate_and_predict_repeat_the_test_score(files, capsys):
    metrics = read(files / "run/metrics.json")
    capsys.readouterr()
    assert command("evaluate", files / "run", files / "test.npz", "--json", "--backend", "loop") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores == pytest.approx({"loss": metrics["test_loss"], "accuracy": metrics["test_accuracy"]}, rel=1e-5)
    assert command("predict", files / "run", files / "unlabelled.npz", "--out", files / "out.npz") == 0
    saved = np.load(files / "out.npz")
    assert saved["outputs"].shape == (20, 30, 2) and saved["classes"].tolist() == ["left", "right"]
    assert np.mean(saved["predictions"] == np.arange(30) % 2) == pytest.approx(metrics["test_accuracy"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train missing.npz", "no such file"),
        ("train unlabelled.npz", "no targets"),
        ("train train.npz --out run", "already holds a run"),
        ("train train.npz --out run --resume --hidden 9", "size: was 8, is now 9"),
        ("train train.npz --test other_labels.npz", "other_labels.npz: targets: trial 0 has 5"),
        ("train train.npz --window after(go)", "needs the event 'go'"),
        ("train train.npz --epochs 0", "--epochs"),
        ("train train.npz --lr -1", "--lr"),
        ("train train.npz --rank 1", "coordinator"),
        ("train --pool max", "--pool is for class labels"),
        ("evaluate nowhere test.npz", "not a run folder"),
        ("evaluate run unlabelled.npz", "needs labels"),
        ("predict run test.npz --out test.npz", "would overwrite"),
    ],
)
def test_bad_input_exits_2_with_one_message(files, words, message, capsys, monkeypatch):
    monkeypatch.chdir(files)
    assert command(*words.split()) == 2
    assert message in capsys.readouterr().err and not (files / "runs").exists()


def test_ctrl_c_exits_130_and_the_printed_command_resumes(files, tmp_path, capsys):
    words = ["train", str(files / "train.npz"), "--out", str(tmp_path), *SMALL, "--epochs", "200"]
    process = subprocess.Popen([sys.executable, "-m", "snn_trainer", *words], stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "history.npz").exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in errors
    again = errors.split("To continue: snn-trainer ")[1].split()
    assert [command(*again), command(*again)] == [0, 0] and read(tmp_path / "metrics.json")["epochs"] == 200
    assert command(*again, "--epochs", 201) == 0 and "stretched" in capsys.readouterr().err


def test_seeds_report_mean_and_spread_of_a_regression_in_any_unit(tmp_path, capsys):
    trials = toys.trials(30)
    st.Trials(trials.inputs, 5000 + 100 * trials.targets).save(tmp_path / "x.npz")
    words = ["train", tmp_path / "x.npz", "--out", tmp_path / "run", "--epochs", 2, "--cell", "lif", *SMALL]
    assert command(*words, "--seeds", "3-4", "--window", "last(2)") == 0
    each = [read(tmp_path / f"run/seed-{seed}/metrics.json")["val_loss"] for seed in (3, 4)]
    summary = read(tmp_path / "run/metrics.json")
    assert [summary["val_loss"], summary["val_loss_std"]] == pytest.approx([np.mean(each), np.std(each, ddof=1)])
    assert max(each) < 500**2 and "±" in capsys.readouterr().out and (tmp_path / "run/loss.png").exists()


def test_the_built_in_task_is_learned(tmp_path):
    assert command("train", "--out", tmp_path, "--quiet", "--epochs", 3) == 0
    assert read(tmp_path / "metrics.json")["test_relative_error"] < 0.1 and (tmp_path / "loss.png").exists()


def test_real_motor_cortex_spikes_are_decoded(real_data, tmp_path):
    train, test = (real_data / f"alm/lick66_{part}.npz" for part in ("train", "test"))
    assert command("train", train, "--test", test, "--out", tmp_path, "--quiet") == 0
    assert read(tmp_path / "metrics.json")["test_accuracy"] >= 0.94
    assert read(tmp_path / "config.json")["backend"] == "native"


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "snn_trainer", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "evaluate" in result.stdout and "argparse" in imported and not imported & {"numpy", "jax", "brainpy"}
