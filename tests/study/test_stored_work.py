"""Stored folds answer only for the study that made them."""

import json
import shutil
from contextlib import nullcontext

import brainpy.math as bm
import numpy as np
import pytest
from pictures import blank_pictures  # noqa: F401

import snn_trainer as st
from snn_trainer.study import labels
from snn_trainer.study.learners import Learner

pytestmark = [
    pytest.mark.usefixtures("blank_pictures"),
    pytest.mark.once,
    pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning"),
]

SIDE = np.arange(24) % 2
SMALL = {"folds": 2, "epochs": 1, "progress": False}
OURS = SMALL | {"hidden": [4], "cell": "lif", "backend": "loop"}
NEW_FLAGS = ("augment", "weight_decay", "class_weight", "latency")


def session(seed=0, targets=SIDE):
    counts = np.random.default_rng(seed).poisson(0.05 + np.eye(2)[SIDE].repeat(3, axis=1), (10, 24, 6))
    return st.Trials(counts, targets, dt=10.0)


def readout(seed=0):
    return st.Stack(st.Readout(6, 2), dt=10.0, seed=seed, backend="loop")


def forbid_training(monkeypatch):
    monkeypatch.setattr(Learner, "learn", lambda *_: pytest.fail("a finished fold was trained again"))


def as_format_2(file):
    study = json.loads(file.read_text())
    added = ("format", "labels_are_names", "start", "division", "suits_data", *NEW_FLAGS)
    study["drop_spikes"] = 0.2 if study["augment"] == "drop=0.2" else 0.0
    file.write_text(json.dumps({name: value for name, value in study.items() if name not in added}))


def test_folds_without_their_description_are_refused_or_replaced(tmp_path):
    st.crossvalidate(session(), out=tmp_path, **OURS)
    (tmp_path / "trials/study.json").unlink()
    (tmp_path / "trials/fold-1-notes.txt").write_text("mine")
    swapped = session(targets=1 - SIDE)
    with pytest.raises(st.InputError, match="study.json is missing.*overwrite"):
        st.crossvalidate(swapped, out=tmp_path, **OURS)
    assert st.crossvalidate(swapped, out=tmp_path, overwrite=True, **OURS).linear == 1
    assert (tmp_path / "trials/fold-1-notes.txt").exists()


def test_a_users_trainer_is_known_by_how_it_begins(tmp_path, monkeypatch):
    def trainer(seed=0, **options):
        net = st.Stack(st.Spiking(6, 4, st.LIF()), st.Readout(4, 2), dt=10.0, backend="loop", seed=seed)
        return st.Classifier(net, **options)

    def study(own):
        return st.crossvalidate(session(), trainer=own, out=tmp_path, **SMALL).recording.outputs

    own = trainer()
    first = study(own)
    forbid_training(monkeypatch)
    own.fit(1, progress=False)
    for same in (own, trainer()):
        np.testing.assert_array_equal(study(same), first)
    with pytest.raises(st.InputError, match="first weights"):
        study(trainer(seed=1))
    with pytest.raises(st.InputError, match="other trainer"):
        study(trainer(masks={"layers.1.W": np.eye(4, 2)}))
    with own.lesion(next(iter(own.driver.spiking)), [0]), pytest.raises(st.InputError, match="first weights"):
        study(own)
    with pytest.raises(st.InputError, match="holds a study with other"):
        st.crossvalidate(session(), out=tmp_path, **OURS)
    as_format_2(tmp_path / "trials/study.json")
    np.testing.assert_array_equal(study(own), first)


def test_other_code_in_a_hook_is_another_study(tmp_path):
    def trainer(weight, held=1.0):
        class Weighted(st.Classifier):
            def loss(self, outputs, batch):
                return weight * super().loss(outputs, batch)

        made = Weighted(readout())
        made.held = bm.Variable(np.float32([held]))
        return made

    for own, is_same in ((trainer(1), True), (trainer(1), True), (trainer(2), False), (trainer(1, 2.0), False)):
        with nullcontext() if is_same else pytest.raises(st.InputError, match="hooks"):
            st.crossvalidate(session(), trainer=own, out=tmp_path, **SMALL)


def test_the_run_that_folds_start_from_counts_by_its_contents_and_must_not_have_seen_them(tmp_path, monkeypatch):
    def pretrain(seed):
        st.Classifier(readout(seed), data=session(1)).fit(1, run=tmp_path / "run", overwrite=True, progress=False)

    options = SMALL | {"start_from": tmp_path / "run", "out": tmp_path / "cv", "backend": "loop"}
    pretrain(0)
    first = st.crossvalidate(session(), **options)
    forbid_training(monkeypatch)
    assert st.crossvalidate(session(), **options).summary() == first.summary()
    with pytest.raises(st.InputError, match="already learned from"):
        st.crossvalidate(session(1), **options | {"out": None})
    fold = {"start_from": tmp_path / "cv/trials/fold-0"}
    for seen in (session(), session(1)):
        with pytest.raises(st.InputError, match="already learned from"):
            st.crossvalidate(seen, **options | fold | {"out": None})
    with pytest.raises(st.InputError, match="would overwrite"):
        st.crossvalidate(session(2), overwrite=True, **options | fold)
    pretrain(1)
    with pytest.raises(st.InputError, match="--start-from contents"):
        st.crossvalidate(session(), **options)


def test_angles_are_classes_except_in_a_study_that_numbered_its_outputs_by_them(tmp_path, monkeypatch):
    angles = session(targets=45 * SIDE)
    result = st.crossvalidate(angles, **OURS)
    assert (result.recording.outputs.shape[2], result.recording.classes, result.linear) == (2, ("0", "45"), 1)

    with monkeypatch.context() as earlier:
        earlier.setattr(labels, "output_names", lambda *_: None)
        old = st.crossvalidate(angles, out=tmp_path, weight_decay=0, **OURS)
    for file in tmp_path.glob("trials/answers/linear-*"):  # An earlier baseline is not trusted, and is fitted again.
        file.unlink()
    as_format_2(tmp_path / "trials/study.json")
    forbid_training(monkeypatch)
    for _ in range(2):
        again = st.crossvalidate(angles, out=tmp_path, **OURS)
        assert again.recording.outputs.shape[2] == 46 and again.summary() == old.summary()

    shutil.copy(tmp_path / "trials/fold-0/config.json", tmp_path / "trials/fold-1")
    with pytest.raises(st.InputError, match="other trials in its folds"):
        st.crossvalidate(angles, out=tmp_path, **OURS)
