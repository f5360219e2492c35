"""Cross-validation, its linear baseline and shuffles, and the decoding of continuous behaviour from the shell."""

import csv
import json

import jax
import numpy as np
import pytest
from pictures import blank_pictures  # noqa: F401
from sklearn import metrics

import snn_trainer as st
from snn_trainer.cli import main
from snn_trainer.study import baseline, recipe, scaling
from snn_trainer.study.folds import divide
from snn_trainer.study.learners import Learner
from snn_trainer.study.shuffles import shuffled

pytestmark = [
    pytest.mark.usefixtures("blank_pictures"),
    pytest.mark.once,
    pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning"),
]

SMALL = {"hidden": [8], "epochs": 4, "folds": 3, "progress": False}


def command(*words):
    return main([str(word) for word in words])


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def session(seed=0):
    """Each class drives its own three channels. Two thirds of the trials are of the second."""
    side = (np.arange(36) % 3 > 0).astype(int)
    counts = np.random.default_rng(seed).poisson(0.05 + np.eye(2)[side].repeat(3, axis=1), (20, 36, 6))
    info = {"day": np.arange(36) // 6, "note": ["@home"] * 36}
    return st.Trials(counts, side, classes=["=SUM(A1)", "-1"], dt=10.0, info=info)


def recording(steps=600):
    """Twelve channels that follow two slow targets of very unlike size, and a dead one."""
    time = np.arange(steps)
    course = np.c_[np.sin(time / 5), np.cos(time / 8)]
    rng = np.random.default_rng(0)
    rates = 40 + 10 * course @ rng.normal(size=(2, 12)) + rng.normal(size=(steps, 12))
    return np.c_[rates, np.zeros(steps)], course * [1000, 0.001] + [5000, 0]


def r2(answers, true):
    return np.mean(1 - np.mean((answers - true) ** 2, axis=0) / true.var(0))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    return out, st.crossvalidate(session(), out=out, shuffles=2, **SMALL)


def test_the_scores_are_those_of_the_out_of_fold_predictions(study):
    out, result = study
    rows = table(out / "trials/predictions.csv")
    assert [int(row["trial"]) for row in rows] == list(range(36))
    assert [int(row["day"]) for row in rows] == session().info["day"].tolist()
    true = [row["true"] for row in rows]
    for name in ("network", "linear"):
        assert getattr(result, name) == pytest.approx(metrics.balanced_accuracy_score(true, [x[name] for x in rows]))
    assert (result.metric, result.linear, result.chance) == ("balanced_accuracy", 1.0, 0.5)
    assert result.linear_model == "a shrunken discriminant on counts in the window"
    scores = {row["metric"]: row for row in table(out / "scores.csv")}
    assert list(scores) == ["accuracy", "balanced_accuracy", "f1", "auc"] and float(scores["auc"]["linear"]) == 1
    assert 0.85 < float(scores["f1"]["linear_low"]) < 0.95 and result.paired_over == "36 trials"
    weights = json.loads((out / "trials/fold-0/config.json").read_text())["trainer"]["class_weight"]
    assert weights == [1.5, 0.75]
    assert result.network > 0.9 > max(result.shuffled) and result.p_value == pytest.approx(1 / 3)
    folds = table(out / "folds.csv")
    assert np.mean([float(row["network"]) for row in folds]) == pytest.approx(result.network)
    assert (out / "scores.png").exists() and (out / "scores.pdf").exists()


def test_each_prediction_comes_from_the_network_of_its_fold(study):
    out, result = study
    held = np.array([row["fold"] == "2" for row in table(out / "trials/predictions.csv")])
    outputs = st.Classifier(st.load_network(out / "trials/fold-2")).predict(session()[held])
    np.testing.assert_allclose(result.recording.outputs[:, held], outputs, atol=1e-5)


def test_text_that_looks_like_a_formula_stays_text_in_a_table(study):
    rows = table(study[0] / "trials/predictions.csv")
    assert {row["true"] for row in rows} == {"'=SUM(A1)", "-1"} and rows[0]["note"] == "'@home"


def test_finished_work_is_kept_and_other_work_is_refused(study, monkeypatch):
    out, result = study
    monkeypatch.setattr(Learner, "learn", lambda *_: pytest.fail("a finished fold was trained again"))
    assert st.crossvalidate(session(), out=out, shuffles=2, **SMALL).summary() == result.summary()
    with pytest.raises(st.InputError, match="other data.*--overwrite"):
        st.crossvalidate(session(seed=1), out=out, **SMALL)
    with pytest.raises(st.InputError, match="other lr"):
        st.crossvalidate(session(), out=out, lr=0.1, **SMALL)


def test_an_interrupted_study_resumes_to_the_same_result_and_later_folds_compile_nothing(study, tmp_path, monkeypatch):
    learn = Learner.learn
    traced = []
    before_each_fold = []

    def listen(event, *_, **__):
        traced.extend([event] if event.endswith("jaxpr_to_mlir_module_duration") else [])

    def until_the_third_fold(self, *arguments):
        before_each_fold.append(len(traced))
        if len(before_each_fold) == 3:
            raise KeyboardInterrupt
        return learn(self, *arguments)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Learner, "learn", until_the_third_fold)
            st.crossvalidate(session(), out=tmp_path, **SMALL)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert before_each_fold[1] == before_each_fold[2] > 0
    # The third fold is now a new Trainer's first, so this also shows that nothing carries over between folds.
    resumed = st.crossvalidate(session(), out=tmp_path, **SMALL)
    np.testing.assert_allclose(resumed.recording.outputs, study[1].recording.outputs, atol=1e-5)


def test_one_bad_file_does_not_lose_the_others(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session().save("good.npz")
    (tmp_path / "bad.npz").write_text("no arrays")
    words = ["crossvalidate", "bad.npz", "good.npz", "--out", "cv", "--json", "--hidden", 8, "--epochs", 1, "--quiet"]
    assert command(*words, "--folds", 3, "--groups", "day") == 2
    printed = capsys.readouterr()
    bad, good = json.loads(printed.out)
    assert bad["network"] is None and "bad.npz" in bad["error"] and "1 of 2 files" in printed.err
    assert list(good)[:6] == ["file", "metric", "network", "linear", "chance", "linear_model"] and good["linear"] == 1
    assert good["paired_over"] == "6 groups" and good["linear_interval"][1] == 1
    assert len({(row["day"], row["fold"]) for row in table(tmp_path / "cv/good/predictions.csv")}) == 6


def test_a_users_own_trainer_is_restarted_for_each_fold(tmp_path):
    def trainer(tau):
        return st.Classifier(st.Stack(st.Readout(6, 2, tau=tau), dt=10.0, backend="loop"))

    options = {"out": tmp_path, "folds": 2, "epochs": 2, "progress": False}
    own = trainer(20.0)
    assert st.crossvalidate(session(), trainer=own, **options).linear == 1 and len(own.history.train_loss) == 2
    with pytest.raises(st.InputError, match="other network"):
        st.crossvalidate(session(), trainer=trainer(30.0), **options)
    with pytest.raises(st.InputError, match="hidden has no effect"):
        st.crossvalidate(session(), trainer=trainer(20.0), hidden=[4], **options)


def test_nothing_that_is_fitted_sees_its_test_block(tmp_path):
    x, y = recording()
    options = {"hidden": [32], "epochs": 15, "folds": 2, "progress": False}
    first = st.crossvalidate(st.Trials.from_continuous(x, y, dt=50.0), out=tmp_path / "a", **options)
    assert first.metric == "r2" and first.network > 0.7 and first.linear > 0.95 and first.chance < 0.01
    assert first.network == pytest.approx(r2(first.recording.outputs[:, 0], y), abs=1e-4)

    # The network is causal, so the last block's first 200 steps may depend on neither change.
    x[500:] *= 3
    y[300:] = -7 * y[300:]
    st.crossvalidate(st.Trials.from_continuous(x, y, dt=50.0), out=tmp_path / "b", **options)
    before, after = (table(tmp_path / name / "trials/predictions.csv")[300:500] for name in "ab")
    for name in ("network_0", "network_1", "linear_0", "linear_1"):
        assert [row[name] for row in before] == [row[name] for row in after]


def test_train_scales_on_the_training_part_and_answers_in_the_original_units(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = recording()
    y[100:120] = np.nan
    st.Trials.from_continuous(x, y, dt=50.0).save("whole.npz")
    assert command("train", "whole.npz", "--test", 0.2, "--out", "run", "--hidden", 32, "--epochs", 15, "--quiet") == 0
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert min(metrics["val_r2"], metrics["test_r2"]) > 0.7 and (tmp_path / "run/decoded.png").exists()
    shift = st.load_network("run").output_scaling.shift.value
    np.testing.assert_allclose(shift[0], np.nanmean(y[:438, 0]), rtol=0.02)

    st.Trials.from_continuous(x[484:], dt=50.0).save("new.npz")  # The last fifth of the 580 steps with a target.
    assert command("predict", "run", "new.npz", "--out", "answers.csv") == 0
    answers = np.array([[row["network_0"], row["network_1"]] for row in table(tmp_path / "answers.csv")], float)
    assert r2(answers, y[484:]) == pytest.approx(metrics["test_r2"], abs=1e-3)


def test_blocks_go_back_to_their_places_in_several_stretches():
    values = [np.arange(50.0), 100 + np.arange(30.0)]
    whole = st.Trials.concat([st.Trials.from_continuous(np.ones((len(y), 1)), y) for y in values])
    rebuilt = np.zeros((50, 2))
    for fold in divide(whole, 3, None, 0):
        fold.place(rebuilt, fold.test.targets)
    np.testing.assert_array_equal(rebuilt, whole.targets)


def test_the_wiener_filter_finds_a_delayed_linear_map():
    x = np.random.default_rng(0).normal(size=(900, 3))
    y = np.roll(x[:, 0], 5) - 2 * x[:, 1]
    known, new = st.Trials.from_continuous(x, y, dt=50.0).split(0.2)
    np.testing.assert_allclose(baseline.fitted(known, new, st.after(), 0).answers[5:, 0], y[725:], atol=0.05)


def test_shuffles_keep_groups_and_the_course_of_a_recording():
    trials = session()
    mixed = shuffled(trials, st.after(), trials.info["day"], np.random.default_rng(0))
    assert (mixed.targets != trials.targets).any() and mixed.classes == trials.classes
    assert (mixed.targets.reshape(6, 6).sum(1) == 4).all()
    ramp = st.Trials.from_continuous(np.ones((100, 1)), np.arange(100.0))
    shifted = shuffled(ramp, st.after(), None, np.random.default_rng(0))
    assert shifted.continuous and 10 <= shifted.targets[0, 0] <= 90
    np.testing.assert_array_equal(shifted.targets[:, 0], (shifted.targets[0, 0] + np.arange(100)) % 100)


def test_scaling_silences_a_dead_channel_and_does_not_blow_up_a_rare_one():
    x = np.c_[np.random.default_rng(0).normal(3, 2, 2000), np.full(2000, 0.1), np.arange(2000) == 7]
    found = scaling.of_inputs(st.Trials([x]))
    np.testing.assert_allclose(found.centre, x.mean(0))
    np.testing.assert_allclose(found.inverse, [1 / x[:, 0].std(), 0, 10], rtol=1e-3)


def test_the_recipe_follows_the_values_of_the_inputs_and_not_their_type():
    trials = session()
    chosen = {recipe.choose(st.Trials(trials.inputs.astype(kind), trials.targets)) for kind in ("u1", "i8", "f4")}
    assert len(chosen) == 1 and not chosen.pop().recurrent
    assert recipe.choose(st.Trials(trials.inputs + 0.5, trials.targets)).scale_inputs
