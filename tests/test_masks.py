"""Weights, masks by output and NaN targets, from the trials to the scores."""

import brainpy as bp
import h5py
import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax
from scipy.stats import poisson

import snn_trainer as st
from snn_trainer import InputError, losses
from snn_trainer.cli import main
from snn_trainer.study import baseline, scaling
from snn_trainer.study.rows import Rows
from snn_trainer.trials.access import fingerprint_of

pytestmark = pytest.mark.once

T, N, K = 12, 6, 3
RNG = np.random.default_rng(0)
X, OUTPUTS, TARGETS = RNG.normal(size=(3, T, N, K)).astype(np.float32)
WEIGHTS = (RNG.random((T, N, K)) * (RNG.random((T, N, K)) < 0.7)).astype(np.float32)
GAPPY = np.where(RNG.random((T, N, K)) < 0.2, np.nan, TARGETS)
GAPPY[:, 2] = np.nan
MASKS = {
    "flags": WEIGHTS[..., 0] > 0,
    "weights": WEIGHTS[..., 0],
    "flags by output": WEIGHTS > 0,
    "weights by output": WEIGHTS,
}
each_mask = pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-5)


def entries(mask, targets):
    return np.atleast_3d(mask) * ~np.isnan(targets) * 1.0


def mean_error(outputs, targets, w):
    return np.nansum(w * (outputs - targets) ** 2, (0, 2)) / np.maximum(w.sum((0, 2)), 1e-30)


def r2(outputs, targets, w):
    mean = np.nansum(w * targets, (0, 1)) / w.sum((0, 1))
    return np.mean(1 - np.nansum(w * (outputs - targets) ** 2, (0, 1)) / np.nansum(w * (targets - mean) ** 2, (0, 1)))


def readout():
    return st.Stack(st.Readout(K, K, weights=np.eye(K)), backend="loop")


@each_mask
@pytest.mark.parametrize("targets", [GAPPY, GAPPY[0]], ids=["by step", "by trial"])
def test_squared_error_and_its_gradient(mask, targets):
    w = entries(mask, targets)
    outputs = np.where(w > 0, OUTPUTS, np.nan)
    close(losses.squared_error(outputs, targets, mask), mean_error(OUTPUTS, targets, w))
    summed = losses.squared_error(outputs, targets, mask, over_time="sum")
    close(summed, np.nansum(w * (OUTPUTS - targets) ** 2, (0, 2)) / K)
    slope = jax.grad(lambda x: losses.squared_error(x, targets, mask, over_time="sum").sum())(outputs)
    close(slope, np.nan_to_num(2 * w * (OUTPUTS - targets)) / K)
    close(losses.r2(OUTPUTS, GAPPY, mask), r2(OUTPUTS, GAPPY, entries(mask, GAPPY)))


def test_counts_classes_and_pools_are_weighted():
    counts = np.round(np.abs(GAPPY))
    expected = -np.nansum(WEIGHTS * poisson.logpmf(counts, np.exp(OUTPUTS)), (0, 2)) / K
    close(losses.poisson(OUTPUTS, counts, WEIGHTS, over_time="sum"), expected)
    w, labels = MASKS["weights"], np.arange(N) % K
    surprise = -log_softmax(OUTPUTS, -1)[:, np.arange(N), labels]
    close(losses.cross_entropy(OUTPUTS, labels, w), np.average(surprise, 0, w))
    close(losses.accuracy(OUTPUTS, labels, w), np.average(OUTPUTS.argmax(-1) == labels, 0, w))
    close(losses.pooled(OUTPUTS, WEIGHTS), np.average(OUTPUTS, 0, WEIGHTS))
    close(losses.pooled(OUTPUTS, WEIGHTS > 0, "max"), np.where(WEIGHTS > 0, OUTPUTS, -np.inf).max(0))
    for refused, message in [
        (lambda: losses.cross_entropy(OUTPUTS, labels, WEIGHTS), "classes"),
        (lambda: losses.pooled(OUTPUTS, w, "last"), "picks one step"),
        (lambda: losses.squared_error(OUTPUTS, 0.0, -w), "at least 0"),
        (lambda: st.Trials(X, labels, mask=WEIGHTS), "classes"),
        (lambda: st.Trials(X, TARGETS[..., :2], mask=WEIGHTS), "targets have 2"),
        (lambda: st.Trials(X, mask=w * np.nan), "finite weights"),
    ]:
        with pytest.raises(InputError, match=message):
            refused()


@pytest.mark.parametrize("tau", [None, 5.0])
def test_a_neuron_that_is_left_out_is_as_if_absent_from_the_spike_losses(tau):
    spikes, recorded = (OUTPUTS > 0) * 1.0, (TARGETS > 0) * 1.0
    steps, kept = np.ones((T, N), bool), np.arange(K) < 2
    functions = [lambda *given: losses.van_rossum(*given, tau=3.0, dt=1.0)] + [
        lambda *given, loss=loss: loss(*given, None, tau=tau, dt=10.0)
        for loss in (losses.condition_average_error, losses.variability_error)
    ]
    for function in functions:
        expected = function(spikes[..., :2], recorded[..., :2], steps)
        close(function(spikes, np.where(kept, recorded, np.nan), steps), expected)
        close(function(spikes, recorded, steps[..., None] * kept * 1.0), expected)
    close(losses.van_rossum(np.zeros((2, 1)), [[0], [1]], np.array([[1.0], [3.0]]), tau=3.0, dt=1.0), [1.5])


def test_a_weight_of_two_counts_a_step_twice_in_the_leading_direction():
    twice = np.arange(T) < 4
    weighted = st.analysis.leading_direction(OUTPUTS, np.tile(1.0 + twice[:, None], N))
    close(weighted, st.analysis.leading_direction(np.concatenate([OUTPUTS, OUTPUTS[twice]])))


@pytest.mark.parametrize("mask", [np.ones((T, N), bool), WEIGHTS], ids=["flags", "weights by output"])
def test_a_regressor_scores_what_is_left(mask):
    trials = st.Trials(X, GAPPY, mask=mask, onsets=np.arange(N), info={"day": np.arange(N) // 3})
    trainer = st.Regressor(readout(), batch_size=4)
    recording = trainer.record(trials)
    outputs = recording.outputs
    w = entries(mask, GAPPY) * (np.arange(T)[:, None] >= np.arange(N))[..., None]
    errors = mean_error(outputs, GAPPY, w)
    scores = trainer.evaluate(trials)
    close([scores["loss"], scores["r2"]], [errors.sum() / (N - 1), r2(outputs, GAPPY, w)])
    close(trainer.evaluate(trials, by="day")[0]["loss"], errors[:2].mean())
    close(losses.r2(outputs, recording.targets, recording.weights), scores["r2"])
    titles = [ax.get_title() for ax in st.plots.decoded(recording).axes[1::2]]
    assert titles == [f"R² = {r2(outputs[..., k], GAPPY[..., k], w[..., k]):.3f}" for k in range(K)]
    drawn = st.plots.outputs(recording, trials=[0]).axes[0].get_lines()[K:]
    np.testing.assert_array_equal(np.isfinite([line.get_ydata() for line in drawn]).T, w[:, 0] > 0)


@pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
def test_training_finds_the_weighted_mean_through_a_hook_micro_batches_and_augmentation():
    class Level(st.Trainer):
        def loss(self, outputs, batch):
            return losses.squared_error(outputs, batch.targets, self.window.mask(batch))

    class Constant(bp.DynamicalSystem):
        def __init__(self):
            super().__init__(mode=bp.math.training_mode)
            self.level = bp.math.TrainVar(np.zeros(2, np.float32))

        def update(self, x):
            return 0 * x[:, :1] + self.level

    late = np.broadcast_to(np.arange(T)[:, None, None] >= T // 2, (T, 4, 2))
    targets = late * 1.0
    targets[:, 3] = np.nan
    trials = st.Trials(X[:, :4], targets, mask=np.where(late, [3.0, 0.25], 1.0), dt=1.0)
    net = Constant()
    trainer = Level(net, optax.sgd(0.6), trials, micro_batch=2, augment=st.Augment(shift=2), backend="loop")
    first = trainer.evaluate(trials)["loss"]
    close(first, 3.25 / 5.25)
    trainer.fit(40, progress=False)
    np.testing.assert_allclose(net.level.value, [0.75, 0.2], atol=0.08)  # A shift may drop the first steps.


def test_a_classifier_pools_by_the_weights():
    w, labels = MASKS["weights"], np.arange(N) % K
    trials = st.Trials(X, labels, mask=w)
    trainer = st.Classifier(readout())
    logits = np.average(trainer.predict(trials), 0, np.broadcast_to(w[..., None], X.shape))
    close(trainer.evaluate(trials)["loss"], -log_softmax(logits, -1)[np.arange(N), labels].mean())


def test_infinities_and_targets_that_are_all_nan_are_refused():
    for targets, message in [(np.where(WEIGHTS > 0, TARGETS, np.inf), "finite"), (TARGETS * np.nan, "Every target")]:
        with pytest.raises(InputError, match=message):
            st.Trainer(readout(), data=st.Trials(X, targets))
    st.Trainer(readout(), data=st.Trials(X, np.where(WEIGHTS > 0, TARGETS, np.inf), mask=WEIGHTS))


@each_mask
def test_masks_travel_with_their_trials(mask, tmp_path, capsys):
    trials = st.Trials(X, GAPPY, mask=mask)
    np.testing.assert_array_equal(trials[[4, 1]].mask, mask[:, [4, 1]])
    swapped = st.Trials(X.swapaxes(0, 1), mask=mask.swapaxes(0, 1), batch_first=True)
    np.testing.assert_array_equal(swapped.mask, mask)
    joined = st.Trials.concat([trials, st.Trials(X, GAPPY)]).mask
    np.testing.assert_array_equal(joined, np.concatenate([mask, np.ones_like(mask)], 1))
    pieces = st.Trials.from_continuous(X[:, 0], TARGETS[:, 0], mask=mask[:, 0], length=6)
    np.testing.assert_array_equal(pieces.mask[:, 1], mask[6:, 0])
    for name in ("x.npz", "x.h5"):
        trials.save(tmp_path / name)
        assert fingerprint_of(st.Trials.load(tmp_path / name)) == fingerprint_of(trials)
    with np.load(tmp_path / "x.npz") as small, h5py.File(tmp_path / "x.h5") as large:
        assert small["format"] == large.attrs["format"] == (1 if mask is MASKS["flags"] else 2)
    assert fingerprint_of(trials.replace(mask=mask * 2.0)) != fingerprint_of(trials)
    main(["inspect", str(tmp_path / "x.npz"), "--plot", str(tmp_path / "x.png")])
    text = capsys.readouterr().out
    assert ("weights" in text, "by output" in text, "NaN" in text) == (mask.dtype != bool, mask.ndim == 3, True)


def test_a_recording_leaves_out_only_the_output_that_is_nan():
    targets = np.array([[1.0, np.nan], [np.nan, np.nan], [1.0, 2.0]])
    assert st.Trials.from_continuous(X[:3, 0], targets).mask[:, 0].tolist() == [True, False, True]


@pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
@pytest.mark.parametrize("per_step", [True, False])
def test_a_study_never_sees_what_is_left_out(per_step, tmp_path):
    rng = np.random.default_rng(1)
    inputs = np.tile(rng.normal(size=(40, 2)), (8, 1, 1))
    is_kept = rng.random((40, 2)) < 0.7
    mask = is_kept * rng.uniform(0.5, 2, (8, 40, 2))
    targets = np.where(is_kept, 5 + inputs, 1e6)
    targets[:, ::7, 0] = targets[:, 3] = np.nan
    trials = st.Trials(inputs, targets if per_step else targets[0], mask=mask)
    rows = Rows.of(trials, st.after())
    true = rows.take(trials.targets)
    close(scaling.of_targets(true, rows.weights).centre.round(), [5, 5])
    errors = baseline.fitted(trials, trials, st.after(), 0).answers - true
    assert np.nanmedian(np.abs(errors[rows.weights > 0])) < 0.1
    if per_step:
        settings = {"hidden": [4], "epochs": 1, "backend": "loop", "progress": False}
        result = st.crossvalidate(trials, folds=2, shuffles=1, out=tmp_path, **settings)
        assert result.linear > 0.95 and -0.5 < result.chance <= 0 and -9 < result.shuffled[0] < 0.5
        stored = st.Recording.load(tmp_path / "trials/predictions.npz")
        close(result.network, r2(stored.outputs, targets, entries(mask, targets)))
        np.testing.assert_array_equal(stored.mask, mask)
