import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

from snn_trainer import InputError
from snn_trainer.encoders import delta, latency, rate

pytestmark = pytest.mark.once


def test_rate_is_in_hertz_and_seeded():
    values = np.tile([0, 0.25, 1], (200, 1))
    spikes = rate(values, 500, max_rate=100, dt=2, seed=1)
    np.testing.assert_allclose(spikes.sum(0).mean(0), [0, 25, 100], rtol=0.04)
    np.testing.assert_array_equal(spikes, rate(np.tile(values, (500, 1, 1)), max_rate=100, dt=2, seed=1))
    assert not np.array_equal(spikes, rate(values, 500, max_rate=100, dt=2, seed=2))


def test_latency_puts_larger_values_first():
    assert np.argwhere(latency([[0, 0.5, 1]], 11)).tolist() == [[0, 0, 2], [5, 0, 1], [10, 0, 0]]
    assert latency([[0, 0.5, 1]], 11, threshold=0).sum(0).tolist() == [[0, 1, 1]]


def test_images_come_out_flat():
    images = np.random.default_rng(0).random((5, 2, 3, 4))
    flat = images.reshape(5, 24)
    np.testing.assert_array_equal(latency(images, 9), latency(flat, 9))
    np.testing.assert_array_equal(rate(images[:, 0], 9, max_rate=500, dt=1), rate(flat[:, :12], 9, max_rate=500, dt=1))
    np.testing.assert_array_equal(delta(images[:, None], 0.1), delta(flat[:, None], 0.1))


def test_delta_counts_every_crossing():
    (spikes,) = delta([np.array([[0], [0.3], [0.35], [0.1]])], 0.1)
    assert spikes.tolist() == [[0, 0], [3, 0], [0, 0], [0, 2]]


@given(some.integers(0, 1000), some.floats(0.05, 2))
def test_delta_can_be_decoded_to_within_a_threshold(seed, threshold):
    signal = np.random.default_rng(seed).normal(size=(40, 3, 2)).cumsum(0)
    up, down = np.split(delta(signal, threshold).astype(int), 2, axis=-1)
    assert np.abs(signal[0] + threshold * (up - down).cumsum(0) - signal).max() < threshold


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda: rate([[0, 255]], 5, max_rate=10, dt=1), r"values\[0, 1\] is 255"),
        (lambda: rate([[1]], 5, max_rate=500, dt=4), "the most is 250"),
        (lambda: rate([[1]], max_rate=10, dt=1), "steps="),
        (lambda: latency([[np.nan]], 5), "finite"),
        (lambda: latency([[1]], 10**10), "limit"),
        (lambda: delta(np.arange(2.0).reshape(2, 1, 1), 0.001), "Raise the threshold"),
    ],
)
def test_refusals_name_the_cause(encode, message):
    with pytest.raises(InputError, match=message):
        encode()
