"""Least squares on a readout, against the textbook's few lines in NumPy."""

import numpy as np
import pytest

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]

RNG = np.random.default_rng(0)
INTO, BACK, FED = (RNG.normal(0, scale, (rows, 20)) for scale, rows in ((1.0, 3), (0.3, 20), (0.5, 2)))
X = RNG.normal(0, 1, (62, 3, 3))
TRIALS = st.Trials(X, np.tanh(X[..., :2].cumsum(0) / 4), onsets=[4, 10, 21], lengths=[62, 50, 62])
ALPHA, KAPPA = np.exp(-1 / 3), np.exp(-1 / 2)


def reservoir(is_fed_back, backend="auto", cell=None):
    populations = {"a": st.Population(20, st.Rate(tau=3.0)), "out": st.Population(2, cell or st.Leaky(tau=2.0))}
    ends = [("input", "a", INTO), ("a", "a", BACK), ("a", "out", 0.0)] + [("out", "a", FED)] * is_fed_back
    return st.Network(3, populations, [st.Projection(a, b, weights=w) for a, b, w in ends], "out", backend=backend)


def by_hand(fed, every, epochs=1):
    """The coefficients, one rank at a time, and the regressors and targets that were seen."""
    w, inverse, seen = np.zeros((21, 2)), np.eye(21) / 0.5, []
    for _ in range(epochs):
        v, r, y = np.zeros((3, 20)), np.zeros((3, 21)), np.zeros((3, 2))
        for t, x in enumerate(X):
            v = ALPHA * v + (1 - ALPHA) * (x @ INTO + np.tanh(v) @ BACK + y @ fed)
            r = KAPPA * r + (1 - KAPPA) * np.column_stack([np.tanh(v), np.ones(3)])
            y = r @ w
            for b in np.flatnonzero((t >= TRIALS.onsets) & (t < TRIALS.lengths) & ((t + 1) % every == 0)):
                gain = inverse @ r[b] / (1 + r[b] @ inverse @ r[b])
                w = w - np.outer(gain, r[b] @ w - TRIALS.targets[t, b])
                inverse = inverse - np.outer(gain, r[b] @ inverse)
                seen.append(np.append(r[b], TRIALS.targets[t, b]))
    return w, np.array(seen)


def coefficients(net):
    return np.vstack([net.projections[2].weights, net.populations["out"].bias])


@pytest.mark.parametrize("backend", ["native", "loop"])
def test_force_equals_numpy_and_resumes(backend, tmp_path):
    trainer = st.Trainer(reservoir(True, backend), st.RLS(0.5, every=3.0), TRIALS, rule="force")
    trainer.fit(1, run=tmp_path, progress=False)
    np.testing.assert_allclose(coefficients(trainer.net), by_hand(FED, 3)[0], atol=2e-4)
    trainer.restart()
    trainer.fit(2, run=tmp_path, resume=True, progress=False)
    np.testing.assert_allclose(coefficients(trainer.net), by_hand(FED, 3, epochs=2)[0], atol=2e-4)
    assert np.array_equal(trainer.net.projections[1].weights, np.float32(BACK))


def test_ridge_regression_equals_its_closed_form():
    regressors, targets = np.split(by_hand(0 * FED, 1)[1], [21], axis=1)
    trainer = st.Trainer(reservoir(False), data=TRIALS, batch_size=2)
    trainer.net.projections[2].weights = 0.3
    trainer.fit_readout(regularisation=0.5)
    expected = np.linalg.solve(regressors.T @ regressors + 0.5 * np.eye(21), regressors.T @ targets)
    np.testing.assert_allclose(coefficients(trainer.net), expected, atol=1e-4)
    with pytest.raises(st.InputError, match='Train it by rule="force"'):
        st.Trainer(reservoir(True)).fit_readout(TRIALS)


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        (st.Rate(tau=2.0), {}, "filters linearly"),
        (st.Leaky(tau=(2.0, 9.0)), {}, "the same for each output"),
        (None, {"clip_norm": 1.0}, "does not go with clip_norm"),
        (None, {"opt": st.RLS(), "rule": "bptt"}, "go together"),
    ],
)
def test_what_force_cannot_do_is_refused(cell, options, message):
    with pytest.raises(st.InputError, match=message):
        st.Trainer(reservoir(True, cell=cell), data=TRIALS, **{"rule": "force"} | options)
