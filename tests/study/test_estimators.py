"""The scikit-learn estimators. `SNN_TRAINER_ALL_CHECKS=1` runs all of scikit-learn's checks, which takes minutes."""

import os
import pickle
import sys
from contextlib import suppress
from importlib.util import find_spec, module_from_spec
from unittest import SkipTest

import numpy as np
import pytest
from joblib import parallel_config
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import estimator_checks_generator

import snn_trainer as st
from snn_trainer.study.recipe import SETTINGS

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]

SIDE = np.arange(32) % 2
COUNTS = np.random.default_rng(0).poisson(0.05 + np.eye(2)[SIDE, None].repeat(3, axis=2), (32, 12, 6))
SMALL = {"hidden": 8, "cell": "lif", "epochs": 6, "lr": 0.05, "backend": "loop"}
WITHOUT_A_FIT = ("estimators_unfitted", "get_params_invariance", "set_params", "requires_y_none", "complex_data")


class HeldForSteps:
    """scikit-learn's checks make two axes, so each row is held for some steps."""

    def _inputs(self, X):
        from sklearn.utils import check_array

        return super()._inputs(check_array(X, estimator=self, input_name="X")[:, None].repeat(12, axis=1))


class FlatClassifier(HeldForSteps, st.SpikingClassifier):
    pass


class FlatRegressor(HeldForSteps, st.SpikingRegressor):
    pass


@pytest.mark.parametrize("kind", [st.SpikingClassifier, st.SpikingRegressor, FlatClassifier, FlatRegressor])
def test_scikit_learns_checks(kind):
    for estimator, check in estimator_checks_generator(kind(hidden=32, epochs=20, recurrent=False)):
        name = getattr(check, "func", check).__name__.removeprefix("check_")
        if os.environ.get("SNN_TRAINER_ALL_CHECKS") or name in WITHOUT_A_FIT:
            with suppress(SkipTest):  # One check that skips itself must not end the others.
                check(estimator)


def test_they_take_trains_flags():
    assert set(SETTINGS) - set(st.SpikingClassifier().get_params()) == {"pieces"}
    with pytest.raises(st.InputError, match=r"\(trials, steps, channels\)"):
        st.SpikingClassifier().fit(COUNTS[:, 0, 0], SIDE)
    with pytest.raises(st.InputError, match="class_weight names 'up'"):
        st.SpikingClassifier(class_weight={"up": 2}).fit(COUNTS, SIDE)


def test_a_classifier_is_searched_in_a_pipeline_and_pickled():
    labels = np.array([45, -45])[SIDE]
    pipeline = make_pipeline(FunctionTransformer(lambda x: x[..., 1:]), st.SpikingClassifier(**SMALL))
    halves = [(np.arange(16), np.arange(16, 32))]
    with parallel_config("threading"):
        search = GridSearchCV(pipeline, {"spikingclassifier__tau": [3.0]}, cv=halves, scoring="roc_auc", n_jobs=2)
        model = search.fit(COUNTS, labels).best_estimator_[-1]
    assert search.best_score_ > 0.9 and np.mean(search.predict(COUNTS) == labels) > 0.9
    again = pickle.loads(pickle.dumps(model)).predict_proba(COUNTS[..., 1:])
    np.testing.assert_allclose(again, search.predict_proba(COUNTS), atol=1e-6)
    np.testing.assert_allclose(again.sum(1), 1)


@pytest.mark.parametrize(("shape", "layers"), [((6,), {}), ((1, 2, 3), {"conv": 4, "downsample": "none"})])
def test_features_and_images_are_held_still(shape, layers):
    X = COUNTS.sum(1).reshape(-1, *shape)
    model = st.SpikingClassifier(steps=4, **SMALL | layers).fit(X[:24], SIDE[:24])
    assert pickle.loads(pickle.dumps(model)).score(X[24:], SIDE[24:]) == 1
    with pytest.raises(st.InputError, match="fitted to still inputs, held for 4 steps"):
        model.set_params(steps=None).predict(COUNTS)


def test_a_regressor_answers_at_each_step_in_the_targets_units():
    y = 1000 + 50 * np.broadcast_to(SIDE[:, None, None], (32, 12, 1))
    model = st.SpikingRegressor(onset=4, **SMALL | {"epochs": 15}).fit(COUNTS, y)
    answers = pickle.loads(pickle.dumps(model)).predict(COUNTS)
    assert model.score(COUNTS, y) == pytest.approx(r2_score(y[:, 4:].ravel(), answers[:, 4:].ravel()), abs=1e-4)
    assert model.score(COUNTS, y) > 0.5


def test_without_scikit_learn_the_extra_is_named(monkeypatch):
    for name in ("sklearn.base", "sklearn.linear_model"):
        monkeypatch.setitem(sys.modules, name, None)
    spec = find_spec("snn_trainer.study.estimators")
    spec.loader.exec_module(without := module_from_spec(spec))
    with pytest.raises(ImportError, match=r"pip install .*study"):
        without.SpikingClassifier(epochs=1)
