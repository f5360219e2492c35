"""Run folders and checkpoints."""

import errno
import fcntl
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import brainpy as bp
import jax
import numpy as np
import pytest
import stored_runs
import survivor
import toys
from hypothesis import given, settings
from hypothesis import strategies as some
from survivor import fit, make

import snn_trainer as st
from snn_trainer.runs import RunFolder, checkpoint, schema
from snn_trainer.training.compiled import Compiled

EPOCHS = 5


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    fit(make(), EPOCHS, folder)
    return folder


@pytest.fixture
def copied(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken, tmp_path / "run"))


def assert_same_run(folder, reference):
    for name in ("last.npz", "best.npz"):
        ours, theirs = (checkpoint.read(path / name).groups for path in (folder, reference))
        for group in theirs:
            toys.assert_same(ours[group], theirs[group])
    toys.assert_same(*(dict(np.load(path / "history.npz")) for path in (folder, reference)))


def test_the_folder_holds_what_it_should(unbroken):
    config, history = json.loads((unbroken / "config.json").read_text()), np.load(unbroken / "history.npz")
    assert (config["format"], config["backend"]) == (schema.FORMAT, "native")
    assert (len(history["batch_loss"]), len(history["val_loss"])) == (4 * EPOCHS, EPOCHS)
    assert (unbroken / "loss.png").read_bytes().startswith(b"\x89PNG")
    best = st.Classifier(st.load_network(unbroken)).evaluate(survivor.VALIDATION)["loss"]
    assert best == pytest.approx(history["val_loss"].min())
    assert json.loads((unbroken / "metrics.json").read_text())["val_loss"] == history["val_loss"].min()


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_finishes_the_step_saves_and_resumes_exactly(number, raised, unbroken, tmp_path, monkeypatch, capsys):
    def interrupted(compiled, *args, call=Compiled.start, **options):
        if options["label"] == "update 10":
            signal.raise_signal(number)
        return call(compiled, *args, **options)

    monkeypatch.setattr(Compiled, "start", interrupted)
    with pytest.raises(raised):
        fit(make(), EPOCHS, tmp_path)
    assert "resume=True" in capsys.readouterr().err
    assert len(fit(make(), EPOCHS, tmp_path, resume=True).batch_loss) == 4 * EPOCHS - 10
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_does_not_wait_for_a_compile(number, raised, unbroken, tmp_path, monkeypatch, capsys):
    compiles, is_over = itertools.count(), threading.Event()

    def endless_for_validation(program, compile=jax.stages.Lowered.compile):
        if next(compiles):
            os.kill(os.getpid(), number)
            assert is_over.wait(60)
        return compile(program)

    trainer = make()
    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(jax.stages.Lowered, "compile", endless_for_validation)
        fit(trainer, EPOCHS, tmp_path)
    is_over.set()
    assert "Stopped after update 4. Saved" in capsys.readouterr().err
    fit(make(), EPOCHS, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


def test_a_second_ctrl_c_stops_at_once():
    def twice(trainer, row):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        raise AssertionError("still running")

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        st.Trainer(toys.Linear(), data=lambda: [toys.batch()]).fit(2, callbacks=[twice], progress=False)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.once
def test_killed_at_random_moments_ends_like_an_unbroken_run(tmp_path):
    """SNN_TRAINER_KILLS=20 runs it at full length."""
    kills = int(os.environ.get("SNN_TRAINER_KILLS", "1"))
    epochs, rng = 30 * (kills + 1), np.random.default_rng(0)
    environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "xla")}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command, history = [sys.executable, survivor.__file__, tmp_path / "run", str(epochs)], tmp_path / "run/history.npz"
    for _ in range(kills):
        before = history.exists() and history.stat().st_mtime_ns
        process = subprocess.Popen(command, env=environment)
        while (history.exists() and history.stat().st_mtime_ns) == before and process.poll() is None:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert len(np.load(history)["train_loss"]) < epochs
    subprocess.run(command, env=environment, check=True)
    fit(make(), epochs, tmp_path / "unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.once
def test_a_users_network_and_callable_resume_exactly(tmp_path):
    def run(folder, epochs):
        with bp.math.training_environment():
            net = bp.Sequential(bp.dnn.Dropout(0.7), toys.Linear())
        opt = bp.optim.Adam(lr=bp.optim.ExponentialDecayLR(0.1, 3, 0.5))
        trainer = st.Trainer(net, opt, lambda epoch: [toys.batch(seed=3 * epoch + i) for i in range(3)])
        trainer.fit(epochs, run=tmp_path / folder, resume=True, progress=False)
        return dict(trainer.history)

    run("broken", 2)
    toys.assert_same(run("broken", 4), run("unbroken", 4))


def test_a_damaged_last_checkpoint_falls_back(unbroken, copied):
    os.truncate(copied / "last.npz", 1000)
    with pytest.warns(st.TrainingWarning, match="damaged.*previous.npz"):
        assert len(fit(make(), EPOCHS, copied, resume=True).train_loss) == 1
    assert_same_run(copied, unbroken)


def test_a_damaged_last_checkpoint_does_not_load_as_the_one_before(copied):
    (copied / "last.npz").write_bytes(b"PK")
    with pytest.raises(st.InputError, match="delete it to use the earlier weights"):
        make().restore(copied, best=False)


def test_a_full_disk_keeps_the_checkpoint_before(copied, monkeypatch):
    def full(file, _):
        Path(file).write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "write", full)
    with pytest.warns(st.TrainingWarning, match="No space left"), pytest.raises(st.InputError, match="in memory only"):
        fit(make(), EPOCHS + 1, copied, resume=True)
    assert RunFolder(copied).latest().notes["epochs"] == EPOCHS and not list(copied.glob(".partial*"))


@pytest.mark.once
@pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
def test_updates_that_could_not_be_saved_are_saved_once_there_is_room(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = make()
    with monkeypatch.context() as patch, pytest.raises(st.InputError, match="with 0 epochs"):
        patch.setattr(checkpoint, "write", full)
        fit(trainer, 1, tmp_path)
    fit(trainer, 0, tmp_path)
    assert len(fit(make(), 2, tmp_path, resume=True).train_loss) == 1


@settings(max_examples=300)
@given(cut=some.booleans(), where=some.floats(0, 1, exclude_max=True), flip=some.integers(1, 255))
def test_a_changed_checkpoint_loads_whole_or_is_refused(unbroken, cut, where, flip):
    data = bytearray((unbroken / "best.npz").read_bytes())
    original, at = checkpoint.read(io.BytesIO(data)), int(where * len(data))
    data[at] ^= flip
    try:
        loaded = checkpoint.read(io.BytesIO(data[:at] if cut else data))
    except st.InputError as error:
        assert "damaged" in str(error)
    else:
        assert loaded.notes == original.notes
        toys.assert_same(loaded.groups["net"], original.groups["net"])


def test_an_edited_and_resaved_checkpoint_is_refused(copied):
    arrays = dict(np.load(copied / "best.npz"))
    arrays["net/layers.0.W"][0, 0] += 1
    np.savez(copied / "best.npz", **arrays)
    with pytest.raises(st.InputError, match="checksum"):
        checkpoint.read(copied / "best.npz")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            lambda: [st.Spiking(5, 9, recurrent=True), st.Dropout(0.1), st.Readout(9, 3)],
            r"shape \(9, 2\), not \(9, 3\)",
        ),
        (lambda: [st.Spiking(5, 9), st.Dropout(0.1), st.Readout(9, 2)], "layers.0.V has no place"),
        (lambda: [st.Spiking(5, 9, st.ALIF(), recurrent=True)], "is missing"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(unbroken, layers, message):
    trainer = st.Trainer(st.Stack(*layers()))
    before = toys.weights(trainer.net)
    with pytest.raises(st.InputError, match=message):
        trainer.restore(unbroken)
    toys.assert_same(toys.weights(trainer.net), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.5}, "optimiser.lr: was 0.02, is now 0.5"),
        ({"data_seed": 1}, "data.inputs"),
        ({"window": st.last(3)}, r"trainer.window: was after\('onset'\), is now last\(3\)"),
        ({"seed": 1}, "trainer.seed"),
    ],
)
def test_resuming_with_other_settings_names_the_difference(unbroken, options, message):
    with pytest.raises(st.InputError, match=message):
        fit(make(**options), EPOCHS + 1, unbroken, resume=True)


def test_a_run_is_never_overwritten_unasked(unbroken, copied):
    trainer = make()
    with pytest.raises(st.InputError, match="already holds a run"):
        fit(trainer, 1, copied)
    with RunFolder(copied).locked(), pytest.raises(st.InputError, match="Another process"):
        fit(trainer, 1, copied, overwrite=True)
    assert_same_run(copied, unbroken)
    fit(trainer, 2, copied, overwrite=True)
    assert len(np.load(copied / "history.npz")["train_loss"]) == 2
    fit(trainer, EPOCHS - 2, copied)
    assert_same_run(copied, unbroken)


def test_a_newer_format_is_refused(copied):
    config = json.loads((copied / "config.json").read_text())
    (copied / "config.json").write_text(json.dumps(config | {"format": 99}))
    with pytest.raises(st.InputError, match="format 99"):
        st.load_network(copied)


def test_a_run_folder_of_format_1_opens_and_resumes(tmp_path):
    """Made by ``survivor.fit(survivor.make(), 2, folder)``. Never regenerate it: every later version must open it."""
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run_v1", tmp_path / "run"))
    saved = dict(np.load(folder / "history.npz"))
    loss = st.Classifier(st.load_network(folder, best=False)).evaluate(survivor.VALIDATION)["loss"]
    assert loss == pytest.approx(saved["val_loss"][-1], rel=1e-5)
    trainer = make()
    fit(trainer, 3, folder, resume=True)
    assert np.array_equal(trainer.history.batch_loss[:8], saved["batch_loss"]) and int(trainer.opt.step.value) == 12


@pytest.mark.parametrize(
    ("version", "make"), [(n, make) for n, makers in stored_runs.STORED.items() for make in makers]
)
def test_stored_runs_predict_and_go_on_as_their_own_version_did(version, make, tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / f"run_v{version}_{make.__name__}"
    folder = Path(shutil.copytree(stored, tmp_path / "run"))
    expected = np.load(folder / "expected.npz")
    trainer = make()
    trainer.restore(folder)
    np.testing.assert_allclose(trainer.predict(stored_runs.TRIALS), expected["outputs"], atol=1e-5)
    trainer.fit(3, run=folder, resume=True, progress=False)
    assert RunFolder(folder).latest().notes["steps_in_ranges"] is (version > 1)
    trainer.restart()
    trainer.fit(4, run=folder, resume=True, progress=False)
    np.testing.assert_allclose(trainer.history.batch_loss, expected["batch_loss"], rtol=1e-4)
    for name, values in toys.weights(trainer.net).items() if make is not stored_runs.own else ():
        np.testing.assert_allclose(values, expected[name], atol=1e-4, err_msg=name)


@pytest.mark.once
def test_a_checkpoint_of_a_later_version_says_so(copied, monkeypatch):
    stored = checkpoint.read(copied / "last.npz")
    with monkeypatch.context() as later:
        later.setattr(schema, "FORMAT", 99)
        checkpoint.save(copied / "last.npz", stored)
    with pytest.raises(st.InputError, match="later version.*format 99"):
        fit(make(), EPOCHS + 1, copied, resume=True)
    assert (copied / "last.npz").exists()


@pytest.mark.once
def test_a_run_resumes_without_locks_and_after_its_scores_were_emptied(copied, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    scores = RunFolder(copied).metrics()
    (copied / "metrics.json").write_text("")
    monkeypatch.setattr(fcntl, "flock", unsupported)
    with caplog.at_level("INFO", "snn_trainer"):
        fit(make(), EPOCHS, copied, resume=True)
    assert "without locks" in caplog.text and "metrics.json is empty" in caplog.text
    assert RunFolder(copied).metrics() == scores


@pytest.mark.once
def test_notes_and_an_edit_in_mid_fit_are_stored(tmp_path):
    def quantise(trainer, row):
        trainer.net.projections[0].bits = 2

    trials = toys.trials()
    trainer = st.Trainer(st.Stack(st.Readout(5, 1), backend="loop"), data=trials)
    with pytest.raises(st.InputError, match="tolist"):
        trainer.fit(1, run=tmp_path, notes={"scale": np.ones(2)})
    trainer.fit(1, run=tmp_path, notes={"scale": np.ones(2).tolist()}, callbacks=[quantise], progress=False)
    assert RunFolder(tmp_path).config()["notes"] == {"scale": [1.0, 1.0]}
    loaded = st.load_network(tmp_path).projections[0].weights
    assert np.array_equal(loaded, trainer.net.projections[0].weights) and len(np.unique(loaded)) <= 4


@pytest.mark.once
def test_a_loaded_network_is_fine_tuned_from_its_weights(unbroken):
    stored = RunFolder(unbroken).weights(best=True)
    net = st.load_network(unbroken, backend="loop")
    trainer = st.Classifier(net, data=toys.trials(classes=2, seed=5), lr_scale={"layers.0.*": 0})
    trainer.fit(1, progress=False)
    for name in ("W", "V", "gain"):
        assert np.array_equal(getattr(net.layers[0], name).value, stored[f"layers.0.{name}"])
    assert np.abs(net.layers[2].W.value - stored["layers.2.W"]).max() == pytest.approx(2e-3, rel=0.01)
