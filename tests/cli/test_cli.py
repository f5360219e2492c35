"""The train, evaluate and predict commands."""

import csv
import json
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
import toys
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from pictures import blank_pictures  # noqa: F401

import snn_trainer as st
from snn_trainer.cli import cache, main

pytestmark = [pytest.mark.usefixtures("blank_pictures"), pytest.mark.filterwarnings("ignore:.*constant guess")]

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
        timing = {"onsets": trials.onsets, "lengths": trials.lengths, "dt": 2.0}
        st.Trials(trials.inputs, labels, info={"late": np.arange(30) >= 10}, **timing).save(folder / f"{name}.npz")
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


@pytest.mark.once
def test_scores_by_condition_are_those_of_the_table_of_predictions(files, capsys):
    assert command("predict", files / "run", files / "test.npz", "--out", files / "out.csv") == 0
    rows = list(csv.DictReader((files / "out.csv").read_text().splitlines()))
    capsys.readouterr()
    assert command("evaluate", files / "run", files / "test.npz", "--by", "late", "--cost", "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    for late in ("False", "True"):
        right = [row["network"] == row["true"] for row in rows if row["late"] == late]
        assert scores["by"][late]["accuracy"] == pytest.approx(np.mean(right))
    assert scores["cost"]["synaptic_operations"] > 0


@pytest.mark.once
def test_a_config_file_or_a_run_gives_the_flags_that_are_not_typed(files, tmp_path, capsys):
    (files / "flags.toml").write_text('trials = "train.npz"\nhidden = [8]\nepochs = 9\nwindow = "after.shift(1)"')
    for name, flags in (("typed", [files / "flags.toml", "--epochs", 3]), ("again", [files / "run"])):
        assert command("train", "--quiet", "--out", tmp_path / name, "--config", *flags) == 0
        losses = [np.load(run / "history.npz")["batch_loss"] for run in (tmp_path / name, files / "run")]
        np.testing.assert_array_equal(*losses)
    (files / "flags.toml").write_text("epoch = 9")
    assert command("train", "--config", files / "flags.toml") == 2 and "no flag --epoch" in capsys.readouterr().err


@pytest.mark.once
def test_fine_tuning_starts_from_the_run_and_holds_its_bits_and_zeros(files, tmp_path):
    words = ["train", files / "train.npz", "--start-from", files / "run", "--out", tmp_path, "--epochs", 1, "--quiet"]
    assert command(*words, "--bits", 4, "--prune", 0.5, "--lr", 1e-4) == 0
    old, new = (np.ravel(st.load_network(run).layers[0].weights) for run in (files / "run", tmp_path))
    assert len(np.unique(new)) <= 16 and np.mean(new == 0) >= 0.5 and np.corrcoef(old, new)[0, 1] > 0.85
    assert read(tmp_path / "config.json")["trainer"]["window"] == read(files / "run/config.json")["trainer"]["window"]


@pytest.mark.once
def test_the_shell_makes_recurrence_sparse(files, tmp_path, capsys):
    words = ["train", files / "train.npz", "--out", tmp_path, "--epochs", 1, "--quiet", "--hidden", 100, "--connect"]
    assert command(*words, 0.1, "--no-recurrent") == 2 and "does not go with" in capsys.readouterr().err
    assert command(*words, 0.1) == 0
    assert st.load_network(tmp_path).layers[0].recurrent_weights.nnz == pytest.approx(1000, rel=0.15)


@pytest.mark.once
def test_spiking_outputs_a_nir_file_delays_and_eprop_train_from_the_shell(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["train", files / "train.npz", "--epochs", 1, "--quiet", "--backend", "loop"]
    assert command(*words, "--out", "a", "--hidden", 8, "--cell", "lif", "--pool", "count") == 0
    assert command("export", "a", "--out", "a.nir") == 0
    assert command(*words, "--out", "b", "--start-from", "a.nir") == 0
    assert read(tmp_path / "b/config.json")["trainer"]["pool"] == "count"
    assert command(*words, "--out", "c", "--hidden", 8, "--delays", 6) == 0
    delays = np.asarray(st.load_network("c").layers[0].delay)
    assert 0 <= delays.min() < delays.max() <= 6
    assert command(*words, "--out", "d", "--hidden", 8, "--rule", "eprop") == 0
    assert read(tmp_path / "d/config.json")["trainer"]["rule"] == "eprop"


@pytest.mark.once
def test_time_constants_augmentation_decay_and_class_weights_reach_the_run(files, tmp_path, capsys):
    trials = st.Trials.load(files / "train.npz")
    trials[(trials.targets == 0) | (np.arange(30) < 12)].save(tmp_path / "uneven.npz")
    flags = "--tau 4,8 --readout-tau 30,31 --augment drop=0.4,stretch=0.9:1.1 --weight-decay 0.1 --class-weight right=3"
    words = ["train", tmp_path / "uneven.npz", "--test", tmp_path / "uneven.npz", "--out", tmp_path / "run", *SMALL]
    assert command(*words, *flags.split(), "--epochs", 1, "--cell", "lif", "--backend", "loop", "--latency", 2) == 0
    config, layers = read(tmp_path / "run/config.json"), st.load_network(tmp_path / "run", backend="loop").layers
    assert 4 <= np.min(layers[0].tau) < np.max(layers[0].tau) <= 8 and np.min(layers[-1].tau) >= 30
    trainer = config["trainer"]
    assert (trainer["augment"]["drop"], trainer["augment"]["stretch"]) == (0.4, [0.9, 1.1])
    assert trainer["class_weight"] == [1, 3] and trainer["window"] == repr(st.after().shift(2))
    assert config["optimiser"]["weight_decay"] == pytest.approx(0.1)
    capsys.readouterr()
    assert command("evaluate", tmp_path / "run", tmp_path / "uneven.npz", "--json", "--backend", "loop") == 0
    scores, metrics = json.loads(capsys.readouterr().out), read(tmp_path / "run/metrics.json")
    assert list(scores) == ["loss", "accuracy", "balanced_accuracy", "f1", "auc"]
    assert scores == pytest.approx({name: metrics[f"test_{name}"] for name in scores})


@pytest.mark.once
def test_the_compilation_cache_mends_itself_and_is_off_outside_a_command(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "xla")

    def compile_and_run():
        with cache.compilation_cache():
            assert jax.jit(lambda x: 3 * x)(np.float32(2)) == 6

    users = jax.config.jax_compilation_cache_dir
    try:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path / "own"))
        reset_cache()
        compile_and_run()
        assert not (tmp_path / "xla").exists()
        jax.config.update("jax_compilation_cache_dir", None)
        reset_cache()
        (tmp_path / "xla").write_text("a file where the folder should be")
        compile_and_run()
        (tmp_path / "xla").unlink()
        compile_and_run()
        (entry,) = (tmp_path / "xla").iterdir()
        entry.write_bytes(entry.read_bytes()[:40])
        compile_and_run()
        assert entry.stat().st_size > 40 and not recwarn and jax.config.jax_compilation_cache_dir is None
    finally:
        jax.config.update("jax_compilation_cache_dir", users)
        reset_cache()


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
        ("train train.npz --hidden 100000 --recurrent", "fewer neurons"),
        ("train train.npz --prune 0.5", "--start-from"),
        ("train train.npz --start-from run --hidden 9", "--hidden shapes a new network"),
        ("train train.npz --start-from run --out run --overwrite", "would overwrite"),
        ("train train.npz --config train.npz", "cannot be read"),
        ("train train.npz --test 1.5", "between 0 and 1"),
        ("train train.npz --tau 20,5", "the shortest and the longest"),
        ("train train.npz --pieces 100", "one continuous recording"),
        ("train train.npz --augment jitter=2", "Each option of --augment"),
        ("train train.npz --class-weight up=2", "'left', 'right'"),
        ("crossvalidate train.npz", "--out FOLDER"),
        ("evaluate run test.npz --by side", "late"),
        ("evaluate nowhere test.npz", "not a run folder"),
        ("evaluate run unlabelled.npz", "needs labels"),
        ("predict run test.npz --out test.npz", "would overwrite"),
    ],
)
@pytest.mark.once
def test_bad_input_exits_2_with_one_message(files, words, message, capsys, monkeypatch):
    monkeypatch.chdir(files)
    assert command(*words.split()) == 2
    assert message in capsys.readouterr().err and not (files / "runs").exists()


@pytest.mark.once
def test_ctrl_c_exits_130_and_the_printed_command_resumes(files, tmp_path, capsys):
    words = ["train", str(files / "train.npz"), "--out", str(tmp_path), *SMALL, "--epochs", "40"]
    process = subprocess.Popen([sys.executable, "-m", "snn_trainer", *words], stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "history.npz").exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in errors
    again = errors.split("To continue: snn-trainer ")[1].split()
    assert [command(*again), command(*again)] == [0, 0] and read(tmp_path / "metrics.json")["epochs"] == 40
    assert command(*again, "--epochs", 41) == 0 and "stretched" in capsys.readouterr().err


@pytest.mark.once
def test_seeds_report_mean_and_spread_of_a_regression_in_any_unit(tmp_path, capsys):
    trials = toys.trials(30)
    st.Trials(trials.inputs, 5000 + 100 * trials.targets).save(tmp_path / "x.npz")
    words = ["train", tmp_path / "x.npz", "--out", tmp_path / "run", "--epochs", 2, "--cell", "lif", *SMALL]
    assert command(*words, "--seeds", "3-4", "--window", "last(2)") == 0
    each = [read(tmp_path / f"run/seed-{seed}/metrics.json")["val_loss"] for seed in (3, 4)]
    summary = read(tmp_path / "run/metrics.json")
    assert [summary["val_loss"], summary["val_loss_std"]] == pytest.approx([np.mean(each), np.std(each, ddof=1)])
    assert max(each) < 500**2 and "±" in capsys.readouterr().out and (tmp_path / "run/loss.png").exists()

    def evaluated(run):
        assert command("evaluate", tmp_path / run, tmp_path / "x.npz", "--json") == 0
        return json.loads(capsys.readouterr().out)

    each = [evaluated(f"run/seed-{seed}")["r2"] for seed in (3, 4)]
    summary = evaluated("run")
    assert [summary["r2"], summary["r2_std"]] == pytest.approx([np.mean(each), np.std(each, ddof=1)])


def test_the_built_in_task_is_learned(tmp_path):
    assert command("train", "--out", tmp_path, "--quiet", "--epochs", 3) == 0
    assert read(tmp_path / "metrics.json")["test_relative_error"] < 0.1 and (tmp_path / "loss.png").exists()


@pytest.mark.once
def test_real_motor_cortex_spikes_are_decoded(real_data, tmp_path):
    train, test = (real_data / f"alm/lick66_{part}.npz" for part in ("train", "test"))
    assert command("train", train, "--test", test, "--out", tmp_path, "--quiet") == 0
    assert read(tmp_path / "metrics.json")["test_accuracy"] >= 0.94
    assert read(tmp_path / "config.json")["backend"] == "native"


@pytest.mark.once
def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "snn_trainer", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "evaluate" in result.stdout and "argparse" in imported and not imported & {"numpy", "jax", "brainpy"}
