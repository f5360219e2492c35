import jax
import numpy as np
import pytest
from scipy import signal, special, stats

import snn_trainer as st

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
        lambda x, y, mask: sum(st.losses.cross_entropy(x, LABELS, mask, pool=pool) for pool in POOLED),
    ],
)
def test_nan_outside_the_window_touches_nothing(loss):
    mask = MASK & (np.arange(B) != 3)
    function = jax.jit(jax.value_and_grad(lambda x, y: loss(x, y, mask).sum()))
    clean, dirty = (function(*(np.where(mask[..., None], x, fill) for x in (OUT, OUT**2))) for fill in (0, np.nan))
    assert np.isfinite(dirty[0]) and dirty[0] == clean[0]
    assert np.array_equal(dirty[1], clean[1]) and not dirty[1][:, 3].any()
