"""The rows of docs/migrating.md, against what snnTorch computed in experiments/snntorch_traces.py."""

from pathlib import Path

import jax
import numpy as np
import pytest

import snn_trainer as st

pytestmark = pytest.mark.once

THEIRS = dict(np.load(Path(__file__).parents[1] / "fixtures/snntorch.npz"))
ALPHA, BETA = float(THEIRS["alpha"]), float(THEIRS["beta"])
TAU = -1 / np.log(BETA)
WEIGHTS = np.eye(6) / (1 - BETA)
SPIKES, LABELS = THEIRS["spikes"], THEIRS["labels"]
WHOLE = np.ones(SPIKES.shape[:2], bool)


class LateReset(st.CubaLIF):
    """Our equations, but for the one stated difference: the threshold is subtracted in full, after the leak."""

    def step(self, constants, state, current):
        state, spike = super().step(constants, state, current)
        return state | {"v": state["v"] - spike * (1 / BETA - 1)}, spike


def recurrent(cell, weights):
    return st.Spiking(6, 6, cell, weights=WEIGHTS, recurrent=True, recurrent_weights=weights)


LAYERS = {
    "leaky_zero": lambda: st.Spiking(6, 6, st.LIF(tau=TAU), weights=WEIGHTS),
    "leaky_subtract": lambda: recurrent(st.LIF(tau=TAU, reset="subtract"), -np.eye(6)),
    "leaky_none": lambda: st.Readout(6, 6, tau=TAU, weights=WEIGHTS),
    "synaptic": lambda: st.Spiking(
        6, 6, LateReset(tau=TAU, tau_syn=-1 / np.log(ALPHA), reset="subtract"), weights=WEIGHTS / (1 - ALPHA)
    ),
    "rleaky": lambda: recurrent(st.LIF(tau=TAU, reset="subtract"), THEIRS["recurrent"] / (1 - BETA) - np.eye(6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_neurons(name):
    outputs = st.Stack(LAYERS[name](), dt=1.0, backend="loop").run(THEIRS["currents"])
    assert THEIRS[name].std() > 0.2
    np.testing.assert_allclose(outputs, THEIRS[name], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "surrogate"),
    [("atan", st.surrogates.Arctan(width=1 / np.pi, height=1)), ("fast_sigmoid", st.surrogates.FastSigmoid(1 / 25))],
)
def test_surrogates(name, surrogate):
    np.testing.assert_allclose(jax.grad(lambda x: surrogate(x).sum())(THEIRS["distances"]), THEIRS[name], rtol=1e-5)


LOSSES = {
    "ce_count": lambda: st.losses.cross_entropy(SPIKES, LABELS, WHOLE, pool="count"),
    "ce_population": lambda: st.losses.cross_entropy(SPIKES.reshape(20, 4, 3, 2).sum(-1), LABELS, WHOLE, pool="count"),
    "ce_rate": lambda: st.losses.cross_entropy(SPIKES, LABELS, WHOLE),
    "ce_max_membrane": lambda: st.losses.cross_entropy(THEIRS["currents"], LABELS, WHOLE, pool="max"),
    "ce_temporal": lambda: st.losses.cross_entropy(-st.losses.first_spike_time(SPIKES, WHOLE)[None], LABELS, WHOLE[:1]),
    "mse_count": lambda: 20 * st.losses.squared_error(SPIKES, 0.2 + 0.6 * np.eye(6)[LABELS], WHOLE, pool="mean"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    np.testing.assert_allclose(jax.jit(LOSSES[name])().mean(), THEIRS[name], rtol=1e-5)


def test_encoders():
    rates = st.encoders.rate(THEIRS["values"], 4000, max_rate=1000 * 0.5 / 2, dt=2).mean(0)
    np.testing.assert_allclose(rates, THEIRS["rate"], atol=0.03)
    np.testing.assert_array_equal(st.encoders.latency(THEIRS["values"], 20), THEIRS["latency"])
    # A slow ramp, from 0 to 0.9: theirs never spikes, and ours does at each multiple of the threshold.
    assert (THEIRS["delta"].sum(), st.encoders.delta(THEIRS["signal"], 0.25).sum()) == (0, 3)
