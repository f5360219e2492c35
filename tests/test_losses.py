import jax
import numpy as np
import pytest
from scipy import signal, special, stats
from scipy.optimize import linear_sum_assignment

import snn_trainer as st
from snn_trainer.batch import Tags

pytestmark = pytest.mark.once

rng = np.random.default_rng(0)
T, B, K = 9, 4, 3
OUT = rng.standard_normal((T, B, K)).astype(np.float32)
SPANS = [slice(0, 9), slice(3, 7), slice(8, 9), slice(2, 5)]
MASK = np.stack([np.isin(np.arange(T), np.arange(T)[span]) for span in SPANS], 1)
LABELS = np.array([0, 2, 1, 2])


def each(function):
    return [function(OUT[span, i].astype(float), i) for i, span in enumerate(SPANS)]


def close(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=2e-5, atol=1e-6)


def test_squared_error():
    targets, by_step = rng.standard_normal((B, K)), rng.standard_normal((T, B, K))
    close(st.losses.squared_error(OUT, targets, MASK), each(lambda x, i: ((x - targets[i]) ** 2).mean()))
    close(
        st.losses.squared_error(OUT, by_step, MASK, over_time="sum"),
        each(lambda x, i: ((x - by_step[SPANS[i], i]) ** 2).mean(1).sum()),
    )
    close(st.losses.squared_error(OUT, 1.0, MASK, pool="max"), each(lambda x, i: ((x.max(0) - 1) ** 2).mean()))


@pytest.mark.parametrize("outputs", [OUT[..., 0], OUT[..., :1]])
def test_one_output_pairs_trial_with_trial(outputs):
    targets = np.arange(B, dtype=float)
    close(st.losses.squared_error(outputs, targets, MASK), each(lambda x, i: ((x[:, 0] - i) ** 2).mean()))


@pytest.mark.parametrize("shape", [(B,), (K,), (B, 1), (1, K), (T, B), (B, T, K)])
def test_nothing_is_broadcast(shape):
    with pytest.raises(st.InputError) as error:
        st.losses.squared_error(OUT, np.zeros(shape), MASK)
    assert str(shape) in str(error.value) and str(OUT.shape) in str(error.value)


POOLED = {
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.max(0),
    "last": lambda x: x[-1],
    "softmax": lambda x: special.softmax(x, 1).sum(0),
    "count": lambda x: x.sum(0),
    None: lambda x: x,
}


@pytest.mark.parametrize("pool", POOLED)
def test_cross_entropy_and_accuracy(pool):
    expected = each(lambda x, i: -special.log_softmax(POOLED[pool](x), -1)[..., LABELS[i]].mean())
    close(st.losses.cross_entropy(OUT, LABELS, MASK, pool=pool), expected)
    expected = each(lambda x, i: (POOLED[pool](x).argmax(-1) == LABELS[i]).mean())
    close(st.losses.accuracy(OUT, LABELS, MASK, pool=pool), expected)


def test_a_label_out_of_range_never_lowers_the_loss():
    assert np.isnan(st.losses.cross_entropy(OUT, np.array([3, -1, 99, 0]), MASK)).tolist() == [True, True, True, False]


def test_poisson():
    counts = rng.poisson(2, OUT.shape)
    expected = each(lambda x, i: -stats.poisson.logpmf(counts[SPANS[i], i], np.exp(x)).mean())
    close(st.losses.poisson(OUT, counts, MASK), expected)


def test_van_rossum_has_its_closed_forms():
    ours, theirs = np.zeros((2, 30, 3))
    ours[[29, 5, 5], [0, 1, 2]] = 1
    theirs[[12, 5], [1, 2]] = 1
    distance = st.losses.van_rossum(ours, theirs, np.ones((30, 3), bool), tau=10.0, dt=2.0)
    close(distance, [0.5, 1 - np.exp(-14 / 10), 0])


def test_smooth_is_a_causal_filter_of_unit_area():
    decay = np.exp(-2 / 5)
    close(st.losses.smooth(OUT, tau=5.0, dt=2.0), signal.lfilter([1 - decay], [1, -decay], OUT, axis=0))


def test_penalties():
    rates = [np.array([[0.0, 10.0]]), np.array([[26.0]])]
    close(st.losses.rate_penalty(rates, low=3.0, high=20.0), [(9 + 0 + 36) / 3])
    close(st.losses.weight_penalty([np.array([1.0, -2.0]), np.array([[3.0]])], power=1), 6)


@pytest.mark.parametrize(
    "loss",
    [
        st.losses.squared_error,
        st.losses.poisson,
        lambda x, y, mask: st.losses.van_rossum(x, y, mask, tau=3.0, dt=1.0),
        lambda x, y, mask: sum(st.losses.cross_entropy(x, LABELS, mask, pool=pool) for pool in st.losses.POOLS),
        lambda x, y, mask: st.losses.condition_average_error(x, y, mask, None, tau=3.0, dt=1.0),
        lambda x, y, mask: st.losses.variability_error(x, y, mask, None, tau=None, dt=1.0),
    ],
)
def test_nan_outside_the_window_touches_nothing(loss):
    mask = MASK & (np.arange(B) != 3)
    function = jax.jit(jax.value_and_grad(lambda x, y: loss(x, y, mask).sum()))
    clean, dirty = (function(*(np.where(mask[..., None], x, fill) for x in (OUT, OUT**2))) for fill in (0, np.nan))
    assert np.isfinite(dirty[0]) and dirty[0] == clean[0]
    assert np.array_equal(dirty[1], clean[1]) and not dirty[1][:, 3].any()


SPIKES = (rng.random((T, B, K)) < 0.3).astype(np.float32)


def test_the_first_spike_is_timed_from_each_windows_start():
    expected = [np.r_[SPIKES[span, i], np.ones((1, K))].argmax(0) for i, span in enumerate(SPANS)]
    close(st.losses.first_spike_time(SPIKES, MASK), expected)
    close(np.floor(st.losses.pooled(2 * SPIKES, MASK, "first_spike")), -np.array(expected))


def test_the_earliest_spike_wins_and_the_count_settles_ties():
    trains = np.array([[0, 0, 1, 1, 1, 1], [0, 1, 0, 0, 0, 0], [0, 1, 0, 0, 1, 0], [0] * 6], np.float32).T[:, None]
    assert st.losses.pooled(trains, np.ones((6, 1), bool), "first_spike")[0].argsort().tolist() == [3, 0, 1, 2]


def test_the_first_spikes_slope_is_what_adding_or_removing_one_would_change():
    train = np.array([0, 0, 1, 0, 0, 1, 0], np.float32)[:, None]
    slope = jax.jit(jax.grad(lambda z: st.losses.first_spike_time(z, np.ones((7, 1), bool)).sum()))(train)
    assert slope[:, 0].tolist() == [-2, -1, -3, 0, 0, 0, 0]


def test_spike_times_count_from_each_windows_start():
    spikes = np.zeros((30, 4, 1))
    spikes[[13, 8, 8, 20], [0, 1, 2, 2]] = 1
    mask = np.arange(30)[:, None] >= [10, 5, 5, 0]
    times = np.array([[0.3, np.nan], [0.5, -1], [0.3, 1.55], [1.0, -1]])[:, None]
    close(st.losses.spike_time_error(spikes, times, mask, tau=0.4, dt=0.1), [0, 1 - np.exp(-0.5), 0, 0.5])


def test_r2_is_scikit_learns_on_the_scored_steps():
    from sklearn.metrics import r2_score

    targets = np.where(MASK[..., None], OUT * [1, 5, 9] + rng.standard_normal(OUT.shape), np.nan)
    assert st.losses.r2(OUT, targets, MASK) == pytest.approx(r2_score(targets[MASK], OUT[MASK]))
    with pytest.raises(st.InputError, match="one shape"):
        st.losses.r2(OUT, targets[..., 0], MASK)


def recorded_and_model():
    """Six trials in two conditions, whose windows of 5 steps start at different times, and their rates in Hz."""
    model, recorded = rng.poisson(1, (T, 6, 4)), rng.poisson(2, (T, 6, 2))
    starts = np.array([0, 3, 1, 4, 2, 2])
    elapsed = np.arange(T)[:, None] - starts
    decay = np.exp(-10 / 30)

    def hz(x):
        windows = np.stack([x[start : start + 5, trial] for trial, start in enumerate(starts)], 1)
        return signal.lfilter([1 - decay], [1, -decay], 100.0 * windows, axis=0)

    return (model, recorded, (elapsed >= 0) & (elapsed < 5)), starts, hz(model[..., [3, 1]]), hz(recorded)


@pytest.mark.parametrize("aligned", [False, True])
def test_condition_averages_and_variability_are_numpys(aligned):
    arrays, starts, model, data = recorded_and_model()
    sides = Tags.of(np.array(["left", "right"] * 3))
    options = {"tau": 30.0, "dt": 10.0, "neurons": [3, 1], "align": starts + 2 if aligned else None}
    averages = jax.jit(lambda: st.losses.condition_average_error(*arrays, sides, **options))()
    spreads = jax.jit(lambda: st.losses.variability_error(*arrays, np.arange(6) % 2, **options))()
    for side in (slice(0, 6, 2), slice(1, 6, 2)):
        difference = (model - data)[:, side]
        close(averages[side].mean(), (difference.mean(1) ** 2 - difference.var(1, ddof=1) / 3).mean())
        ours, theirs = (np.sqrt(x[:, side].var(1, ddof=1).mean(0) + 0.01) for x in (model, data))
        close(spreads[side], [((ours - theirs) ** 2).mean()] * 3)


@pytest.mark.parametrize(
    ("options", "message"), [({}, "neurons="), ({"neurons": [0, 4]}, "among the model's 4"), ({"neurons": [0]}, "not")]
)
def test_neurons_must_match_the_recorded_ones(options, message):
    with pytest.raises(st.InputError, match=message):
        st.losses.condition_average_error(*recorded_and_model()[0], None, tau=5.0, dt=1.0, **options)


@pytest.mark.once
def test_trials_are_paired_within_their_condition_as_scipy_pairs_them():
    model, data = np.random.default_rng(0).poisson(2, (2, 4, 9, 3)).astype(float)
    conditions = np.arange(9) % 2
    data[:, conditions == 1, 2] = np.nan  # The second session lacks a unit.
    found = st.losses.trial_matching_error(model, data, np.ones((4, 9), bool), conditions, tau=None, dt=1000.0)
    for condition, units in ((0, 3), (1, 2)):
        ours, theirs = (x[:, conditions == condition, :units].mean((0, 2)) for x in (model, data))
        distances = (ours[:, None] - theirs) ** 2
        assert found[conditions == condition].sum() == pytest.approx(
            distances[linear_sum_assignment(distances)].sum(), rel=1e-4
        )
