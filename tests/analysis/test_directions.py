import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snn_trainer import InputError
from snn_trainer.analysis import leading_direction

jitted = jax.jit(leading_direction, static_argnames="tol")
gradient = jax.jit(jax.grad(lambda activity, mask, probe: leading_direction(activity, mask) @ probe))


def sample(seed=0, neurons=7):
    rng = np.random.default_rng(seed)
    activity = rng.normal(size=(20, 5, neurons)) @ rng.normal(size=(neurons, neurons)) + 3
    return activity.astype(np.float32), np.arange(20)[:, None] >= rng.integers(0, 15, 5), rng.normal(size=neurons)


def by_svd(activity, mask):
    rows = np.asarray(activity, float)[mask]
    vector = np.linalg.svd(rows - rows.mean(0), full_matrices=False)[2][0]
    return vector * np.sign(vector[np.abs(vector).argmax()])


@pytest.mark.parametrize("neurons", [1, 7, 200])
def test_agrees_with_an_svd_in_value_and_sign(neurons):
    for seed in range(5):
        activity, mask, _ = sample(seed, neurons)
        np.testing.assert_allclose(jitted(activity, mask), by_svd(activity, mask), atol=2e-5)


def test_gradient_agrees_with_finite_differences_of_an_svd():
    activity, mask, probe = sample()
    expected = np.zeros(activity.shape)
    for at in np.ndindex(activity.shape):
        nudge = np.zeros(activity.shape)
        nudge[at] = 1e-5
        expected[at] = (by_svd(activity + nudge, mask) - by_svd(activity - nudge, mask)) @ probe / 2e-5
    np.testing.assert_allclose(gradient(activity, mask, probe), expected, atol=1e-4 * np.abs(expected).max())


def test_close_variances_are_told_apart_and_a_loose_tolerance_stops_sooner():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    axes = np.diag([1, 0.995, 0.5]) @ rotation
    activity, mask = np.r_[axes, -axes][:, None], np.ones((6, 1), bool)
    tight, loose = (np.abs(jitted(activity, mask, tol) - by_svd(activity, mask)).max() for tol in (1e-6, 0.3))
    assert tight < 1e-4 < loose < 0.3


def test_nan_outside_the_mask_touches_neither_value_nor_gradient():
    activity, mask, probe = sample()
    holed = np.where(mask[..., None], activity, np.nan)
    np.testing.assert_array_equal(jitted(holed, mask), jitted(activity, mask))
    np.testing.assert_array_equal(gradient(holed, mask, probe), gradient(activity, mask, probe))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_unit_of_the_activity_does_not_matter(scale):
    activity, mask, _ = sample()
    np.testing.assert_allclose(jitted(activity * np.float32(scale), mask), by_svd(activity, mask), atol=2e-5)


@pytest.mark.parametrize("case", ["silent", "constant", "nothing masked in", "one step", "tie"])
def test_activity_without_one_answer_gives_a_unit_vector_and_no_gradient(case):
    activity, mask, probe = sample()
    if case in ("silent", "constant"):
        activity[:] = 0.1 * (case == "constant")
    else:
        mask[:] = False
    if case == "one step":
        mask[3, 2] = True
    if case == "tie":
        activity[:4, 0], mask[:4, 0] = np.r_[np.eye(2, 7), -np.eye(2, 7)], True
    assert np.linalg.norm(jitted(activity, mask)) == pytest.approx(1)
    np.testing.assert_array_equal(gradient(activity, mask, probe), 0)


def test_takes_boolean_spikes_without_a_mask_under_vmap():
    spikes = np.random.default_rng(0).random((2, 30, 4, 5)) < np.linspace(0.05, 0.5, 5)
    expected = [by_svd(one, np.ones((30, 4), bool)) for one in spikes]
    np.testing.assert_allclose(jax.jit(jax.vmap(leading_direction))(spikes), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((jnp.ones((4, 3, 2)), jnp.ones((3, 4), bool)), r"shape \(4, 3\)"),
        ((jnp.ones((4, 3, 2)), -jnp.ones((4, 3))), "at least 0"),
        ((jnp.ones(4),), "steps, trials, neurons"),
        ((jnp.ones((4, 3, 2)), None, 0), "tol"),
    ],
)
def test_refuses(arguments, message):
    with pytest.raises(InputError, match=message):
        leading_direction(*arguments)
