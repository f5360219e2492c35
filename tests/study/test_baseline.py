"""The linear decoder, the scores, and their intervals and paired test, against scikit-learn, SciPy and simulation."""

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter
from sklearn import metrics as reference
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

import snn_trainer as st
from snn_trainer.study import baseline, linear, metrics, recipe, suiting, timescales
from snn_trainer.study.rows import Rows
from snn_trainer.study.uncertainty import Jackknife

pytestmark = pytest.mark.once


def slow_noise(rng, tau, *shape):
    decay = np.exp(-1 / tau)
    return lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=shape), axis=0)


def held_out(trials, **options):
    known, new = trials.split(0.3)
    return baseline.fitted(known, new, st.after(), 0, **options), Rows.of(new, st.after()).take(new.targets)


@pytest.mark.parametrize("width", [5, 60])
def test_the_linear_models_are_scikit_learns(width):
    rng = np.random.default_rng(0)
    x, y, labels, shares = (
        rng.normal(size=(40, width)),
        rng.normal(size=(40, 2)),
        np.arange(40) % 3,
        np.full(40, 1 / 40),
    )
    x -= x.mean(0)
    np.testing.assert_allclose(linear.ridge(x, y, shares, x, [0.3])[0], Ridge(0.3 * 40).fit(x, y).predict(x))
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5).fit(x, labels)
    penalty = np.trace(theirs.covariance_) / width  # Their covariance is half of ours with this penalty.
    ours = linear.discriminant(x, labels, shares, x, [penalty])[0]
    np.testing.assert_allclose(
        2 * (ours - np.log(theirs.priors_)), theirs.decision_function(x) - np.log(theirs.priors_)
    )


def test_the_baseline_finds_amplitudes_and_fine_shapes_and_nothing_in_noise():
    rng = np.random.default_rng(0)
    labels, noise = np.arange(120) % 2, rng.normal(size=(32, 120, 2))
    zigzag = (-1.0) ** np.arange(32)[:, None, None] * (labels[:, None] - 0.5)
    for inputs, words in ((noise * (1 + np.eye(2)[labels]), "amplitudes"), (noise + zigzag, "the samples themselves")):
        found, true = held_out(st.Trials(inputs, labels))
        assert np.mean(found.answers == true) > 0.94 and words in found.words
    found, true = held_out(st.Trials(noise, labels))
    assert stats.binomtest(np.sum(found.answers == true), len(true)).pvalue > 0.05


def test_filters_and_the_networks_memory_follow_a_slow_target():
    rng = np.random.default_rng(0)
    course = slow_noise(rng, 60, 6000, 1)
    counts = rng.poisson(0.1 * np.exp(0.7 * course * [1, -1, 1, -1]))
    counts[:, 3] = 0
    counts[[10, *range(5000, 5040)], 3] = 1  # A unit that wakes up in the held-out part.
    trials = st.Trials.from_continuous(counts, course, dt=50.0)
    assert timescales.of_course(trials, Rows.of(trials, st.after())) == pytest.approx(60, rel=0.3)
    found, true = held_out(trials)
    assert "filtered over" in found.words and reference.r2_score(true, found.answers) > 0.3

    slow = suiting.suited(recipe.choose(trials), trials, (), balance=False)
    assert slow.tau[1] > 1500 and slow.pieces.length > 150
    assert suiting.suited(recipe.choose(trials), trials, ["tau"], balance=False).tau == (25, 200)
    quick = trials.replace(targets=slow_noise(rng, 4, 6000, 1, 1))
    assert suiting.suited(recipe.choose(quick), quick, (), balance=False) == recipe.choose(quick)


def test_a_late_response_moves_the_window_and_noise_does_not():
    rng = np.random.default_rng(0)
    labels, onsets = np.arange(80) % 2, rng.integers(5, size=80)
    late = (np.arange(44)[:, None] >= onsets + 12)[..., None] * np.eye(2)[labels].repeat(4, axis=1)
    for gain, latency in ((0.3, 12), (0, 0)):
        assert timescales.latency_of(st.Trials(rng.poisson(0.2 + gain * late), labels, onsets=onsets)) == latency


def test_the_scores_of_classes_are_scikit_learns():
    rng = np.random.default_rng(0)
    true, weights = rng.choice(3, 200, p=[0.7, 0.2, 0.1]), rng.random(200)
    scores = np.eye(3)[true] + rng.integers(1, 4, (200, 3))
    scores /= scores.sum(1, keepdims=True)
    answers = scores.argmax(1)
    ours = {name: each(weights[:, None]) for name, each in metrics.statistics(true, answers, scores).items()}
    assert ours == pytest.approx(
        {
            "accuracy": reference.accuracy_score(true, answers, sample_weight=weights),
            "balanced_accuracy": reference.balanced_accuracy_score(true, answers, sample_weight=weights),
            "f1": reference.f1_score(true, answers, average="macro", sample_weight=weights),
            "auc": reference.roc_auc_score(true, scores, multi_class="ovr", sample_weight=weights),
        }
    )


@pytest.mark.parametrize("kind", ["trials", "groups", "blocks of time"])
def test_the_paired_test_keeps_its_rate_and_the_interval_its_coverage(kind):
    """Two decoders are equally good, but their errors go together within groups, or from step to step."""
    rng = np.random.default_rng(0)
    count = {"trials": 100, "groups": 300, "blocks of time": 2000}[kind]
    groups = np.arange(count) // 20 if kind == "groups" else None
    true = slow_noise(rng, 8, count, 1) if kind == "blocks of time" else np.zeros(count, int)
    trials = st.Trials.from_continuous(true, true) if true.ndim == 2 else st.Trials(np.ones((1, count, 1)), true)
    jackknife = Jackknife.of(trials, Rows.of(trials, st.after()), np.arange(count) * 5 // count, groups)
    assert jackknife.words.endswith(kind)
    weights = np.ones((count, 1))

    def decoder(worse=1.0):
        if true.ndim == 2:
            return metrics.statistics(true, true + worse * true.std() / 2 * slow_noise(rng, 8, count, 1))["r2"]
        chance = 0.25 if groups is None else rng.beta(2, 6, 15)[groups]
        return metrics.statistics(true, (rng.random(count) < worse * chance).astype(int))["accuracy"]

    rejected = [jackknife.compare(decoder(), decoder(), weights)[1] < 0.1 for _ in range(300)]
    intervals = [jackknife.estimate(decoder(), weights, is_share=true.ndim == 1) for _ in range(60)]
    assert 0.02 < np.mean(rejected) < 0.13
    assert np.mean([low <= 0.75 <= high for _, low, high in intervals]) >= 0.9
    assert np.mean([high - low for _, low, high in intervals]) < 0.3
    assert jackknife.compare(decoder(), decoder(worse=3), weights)[1] < 0.01
