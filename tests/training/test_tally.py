"""The sums from which R² and the check against a constant guess are made."""

import numpy as np
import pytest

from snn_trainer.training.tally import moments


@pytest.mark.parametrize("shape", [(), (5, 2), (7, 5, 2)])
def test_moments_are_those_of_the_scored_steps(shape):
    rng = np.random.default_rng(0)
    mask = np.arange(7)[:, None] >= np.array([0, 2, 6, 3, 7])
    outputs = np.where(mask[..., None], rng.normal(size=(7, 5, 2)), np.nan)
    targets = np.array(rng.normal(100, 1, shape))
    if shape:
        targets[..., -1, :] = np.nan  # The last trial has no scored step.
    scored = np.broadcast_to(targets, outputs.shape)[mask]
    expected = [[17, 17], scored.mean(0), 17 * scored.var(0), ((scored - outputs[mask]) ** 2).sum(0)]
    np.testing.assert_allclose(moments(np.float32(outputs), targets, mask), expected, rtol=1e-4, atol=1e-6)
