"""The experiment scripts, run for an epoch on small data."""

import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import toys
from scipy.io import savemat, wavfile

import snn_trainer as st


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    return import_module


@pytest.fixture
def run(script, monkeypatch, tmp_path):
    def metrics_of(name, *flags):
        file = Path(script(name).__file__)
        monkeypatch.setattr(sys, "argv", [file.name, "--out", str(tmp_path / "run"), "--epochs", "1", *map(str, flags)])
        exec(compile(file.read_text(), file, "exec"), {"__name__": "__main__"})
        assert (tmp_path / "run" / "loss.png").exists()
        return json.loads((tmp_path / "run" / "metrics.json").read_text())

    return metrics_of


def tone(file, hz, *, samples=800, rate=8000, volume=8000):
    wavfile.write(file, rate, (volume * np.sin(2 * np.pi * hz * np.arange(samples) / rate)).astype(np.int16))
    return file


def test_a_tone_lands_in_its_mel_band_at_any_volume_and_sampling_rate(script, tmp_path):
    mel = lambda hz: 2595 * np.log10(1 + hz / 700)  # noqa: E731
    band = round((mel(1000) - mel(20)) / (mel(4000) - mel(20)) * 41) - 1
    for rate, volume in [(8000, 8000), (8000, 200), (16000, 8000)]:
        frames = script("fsdd").log_mel(tone(tmp_path / "a.wav", 1000, samples=rate // 10, rate=rate, volume=volume))
        assert frames.shape == (11, 40)
        assert frames[5].argmax() == band
        assert frames[5, band] == pytest.approx(0, abs=0.05)
    assert np.isfinite(script("fsdd").log_mel(tone(tmp_path / "a.wav", 1000, samples=5, volume=0))).all()


def test_fsdd(script, run, tmp_path):
    for digit in range(3):
        for take in (0, 5, 9, 10, 30, 49):
            tone(tmp_path / f"{digit}_ann_{take}.wav", 400 * (digit + 1), samples=400 + 10 * take)
    assert list(map(len, script("fsdd").Recordings(tmp_path).split())) == [9, 6, 3]
    assert run("fsdd", "--data", tmp_path, "--epochs", 40)["test_accuracy"] == 1


@pytest.mark.once
@pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
@pytest.mark.parametrize(
    ("flag", "score"), [("--from-relu", "converted_test_accuracy"), ("--permuted", "test_accuracy")]
)
def test_mnist(run, tmp_path, flag, score):
    labels = np.uint8(np.arange(40) % 2)
    images = np.random.default_rng(0).integers(0, 256, (2, 28, 28), np.uint8)[labels]
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(toys.idx(images))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(toys.idx(labels))
    metrics = run("mnist", "--data", tmp_path, flag, "--epochs", 8, "--shift", 0)
    assert metrics[score] == 1 and (flag != "--permuted" or metrics["parameters"] <= 160_000)


def test_a_new_speaker_takes_no_part_in_training_or_its_scaling(script, tmp_path):
    for speaker, samples in (("ann", 400), ("bob", 800)):
        for take in (0, 5, 10):
            tone(tmp_path / f"1_{speaker}_{take}.wav", samples + 30 * take, samples=samples)
    training, validation, test = script("fsdd").Recordings(tmp_path).split(new_speaker="bob")
    assert [part.lengths.tolist() for part in (training, validation, test)] == [[6, 6], [6], [11, 11, 11]]
    np.testing.assert_allclose(np.asarray(training.inputs)[:6].mean((0, 1)), 0, atol=1e-4)


def test_the_gru_has_as_many_parameters_as_the_spiking_network(script):
    gru, adlif = (script("common").parameters(script("fsdd").NETWORKS[name](0)) for name in ("gru", "adlif"))
    assert gru == pytest.approx(adlif, rel=0.01)


@pytest.mark.parametrize("name", ["fsdd", "ecg", "yinyang", "lick", "mnist"])
def test_an_empty_data_folder_gives_one_message(run, name, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(name, "--data", tmp_path)
    assert str(tmp_path) in capsys.readouterr().err


def test_ecg_counts_unlabelled_steps_as_class_0_in_one_score_only(run, tmp_path):
    spikes = np.random.default_rng(0).integers(2, size=(20, 41, 4))
    spikes[:, -1] = -1
    one_hot = np.zeros((20, 41, 6), np.uint8)
    one_hot[:, 10:, 4] = 1
    for part in ("train", "test"):
        savemat(tmp_path / f"QTDB_{part}.mat", {"x": spikes, "y": one_hot})
    metrics = run("ecg", "--data", tmp_path, "--neurons", 36, "--epochs", 12)
    assert metrics["parameters"] == 4 * 36 + 3 * 36**2 + 2 * 6 * 36 + 36 * 6 + 2 * 6
    assert (
        0.75 * metrics["test_labelled_accuracy"] - 1e-6 <= metrics["test_accuracy"] < metrics["test_labelled_accuracy"]
    )


def test_yinyang(run, tmp_path):
    points = np.array([[0.1, 0.1], [0.5, 0.9], [0.9, 0.1]])[np.arange(30) % 3]
    for part in ("train", "validation", "test"):
        np.save(tmp_path / f"{part}_samples.npy", np.c_[points, 1 - points])
        np.save(tmp_path / f"{part}_labels.npy", np.arange(30) % 3)
    assert run("yinyang", "--data", tmp_path, "--epochs", 30)["test_accuracy"] == 1


def test_evidence(script, run, monkeypatch):
    task = st.tasks.evidence_accumulation
    monkeypatch.setattr(st.tasks, "evidence_accumulation", lambda n, **options: task(n // 32, cues=1, **options))
    metrics = run("evidence")
    assert metrics["dale_violations"] == 0
    assert 0 < metrics["mean_rate_hz"] < 100
    free = st.Spiking(40, 100, recurrent=True, recurrent_weights=np.ones((100, 100)))
    assert script("evidence").dale_violations(free, st.Readout(100, 2, weights=-np.ones((100, 2)))) == 20 * 100 + 80 * 2


def test_multitask_silences_clusters_only_where_there_is_a_delay(run, monkeypatch, tmp_path):
    tasks = st.tasks.from_neurogym
    monkeypatch.setattr(st.tasks, "from_neurogym", lambda names, n, **options: tasks(names, min(n, 120), **options))
    metrics = run("multitask")
    assert metrics["worst_lesion_accuracy_go"] == metrics["test_accuracy_go"]
    assert metrics["clusters"] > 1 and (tmp_path / "run" / "lesions.png").exists()


def test_lick(script, real_data, monkeypatch, tmp_path):
    lick, trainers = script("lick"), []
    train = lick.train

    def train_once(trials, run, args):  # Four more folds would only compile the same network again.
        if trainers:
            run.symlink_to(run.with_name("fold-0"))
        else:
            trainers.append(train(trials, run, args))
        return trainers[0]

    monkeypatch.setattr(lick, "train", train_once)
    flags = script("common").flags("lick", None, epochs=1, data="NWB files")
    args = flags.parse_args(["--data", str(real_data / "alm"), "--out", str(tmp_path)])
    args.session = "sub-anm369962_ses-20170309.nwb"
    metrics = lick.main(args)
    assert metrics["trials"] == 190
    assert metrics["linear_accuracy"] > 0.8
    assert len(metrics["accuracy_over_time"]) == len(metrics["time_since_cue_ms"])


@pytest.mark.once
def test_the_standard_models_fire_at_their_published_rates(run):
    metrics = run("balanced", "--neurons", 500, "--trials", 40, "--scale", 0.1)
    assert metrics["coba_rate_hz"] == pytest.approx(21.3, rel=0.15) and metrics["coba_cv"] > 1.3
    assert metrics["brunel_rate_hz"] == pytest.approx(37.7, rel=0.1) and metrics["trained_cv"] > 0.7


@pytest.mark.once
def test_force_learns_a_sine(run):
    metrics = run("force", "--neurons", 600, "--seconds", 1.0)
    assert metrics["test_correlation"] > 0.8 and metrics["test_frequency_hz"] == pytest.approx(5, rel=0.05)


@pytest.mark.once
def test_a_pair_to_recall_is_shown_once_and_its_cue_again(script):
    plasticity = script("plasticity")
    trials = plasticity.pairs_to_recall(20, seed=0)
    for inputs, target, length in zip(trials.inputs.swapaxes(0, 1), trials.targets, trials.lengths, strict=True):
        cues, values = np.split(inputs, [plasticity.CUE], axis=1)
        earlier = np.flatnonzero((cues == cues[length - 1]).all(1))[0]
        assert earlier < 45 and not values[45:].any() and np.array_equal(values[earlier], target > 0)
