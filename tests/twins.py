"""One model, written as each kind of network: recurrent LIF neurons with noise, and a leaky readout."""

import brainpy as bp
import brainpy.math as bm
import brainstate
import jax
import jax.numpy as jnp
import numpy as np
import toys
from scipy import sparse
from scipy.ndimage import correlate1d

import snn_trainer as st

TRIALS = toys.trials(8)
TIMED = TRIALS.replace(events={"go": TRIALS.onsets + 2}, info={"power": np.linspace(-0.3, 0.8, 8)})
_rng = np.random.default_rng(0)
INTO = _rng.uniform(-2, 5, (5, 9)).astype(np.float32)
BACK = _rng.normal(0, 0.7, (9, 9)).astype(np.float32)
OUT = _rng.normal(0, 1, (9, 1)).astype(np.float32)
TAU, READOUT_TAU, NOISE = 5.0, 3.0, 0.5
ALPHA, KAPPA = np.float32(np.exp(-1 / TAU)), np.float32(np.exp(-1 / READOUT_TAU))
SPIKE = st.surrogates.FastSigmoid()
TAPS, MEAN, VARIANCE = np.array([0.2, -0.3, 0.4]), _rng.uniform(-1, 1, 9), _rng.uniform(0.6, 1.5, 9)


def widened(x):
    """What the residual block of the "Deep" kind makes of the inputs."""
    return x + correlate1d(np.asarray(x, float), TAPS, mode="constant")


def pooled(spikes):
    return np.maximum(spikes[..., :-1], spikes[..., 1:])


def in_numpy(inputs, kept=1.0, currents=0.0, nudges=0.0, kind=None):
    """The outputs, spikes and voltages. The other arguments broadcast to (T, N, 9).

    ``kept`` is 0 where a neuron sends nothing. ``nudges`` are added to the voltages before each step.
    """
    by_step = [np.broadcast_to(x, (*inputs.shape[:2], 9)) for x in (kept, currents, nudges)]
    v, sent, y, seen = 0.0, np.zeros((inputs.shape[1], 9)), 0.0, []
    back, x_pre, x_post = BACK + 0 * sent[:, None], 0 * sent, 0 * sent
    for x, kept, current, nudge in zip(np.asarray(inputs, float), *by_step, strict=True):
        drive = (widened(x) @ INTO - MEAN) / np.sqrt(VARIANCE + 1e-5) if kind == "Deep" else x @ INTO
        v = ALPHA * (v + nudge) + (1 - ALPHA) * (drive + np.einsum("bi,bij->bj", sent, back) + current)
        pre, sent = sent, np.where(v > 1, kept, 0.0)
        if kind == "Plastic":
            x_pre, x_post = ALPHA * x_pre, ALPHA * x_post
            back = back + 0.3 * x_pre[..., None] * sent[:, None] - 0.2 * pre[..., None] * x_post[:, None]
            x_pre, x_post = x_pre + pre, x_post + sent
        v = np.where(v > 1, 0, v)
        y = KAPPA * y + (1 - KAPPA) * (pooled(sent) @ OUT[:8] if kind == "Deep" else sent @ OUT)
        seen.append((y, sent, v))
    return [np.stack(values) for values in zip(*seen, strict=True)]


def stack_layer(layer=st.Spiking, **more):
    options = {"weights": INTO, "recurrent_weights": BACK, "noise": NOISE, "frozen": ("bias", "tau")}
    return layer(5, 9, st.LIF(tau=TAU, surrogate=SPIKE), recurrent=True, **options, **more)


def stack(layer=st.Spiking):
    return st.Stack(stack_layer(layer), st.Readout(9, 1, tau=READOUT_TAU, weights=OUT, frozen=("bias", "tau")))


def deep():
    row = st.Conv((1, 5), 1, 3, padding="same", cell=st.Leaky(tau=0), weights=TAPS[None, None], frozen="bias")
    hidden = stack_layer(norm="batch")
    hidden.norm.mean, hidden.norm.variance = MEAN, VARIANCE
    last = st.Readout(8, 1, tau=READOUT_TAU, weights=OUT[:8], frozen=("bias", "tau"))
    return st.Stack(st.Residual(row), hidden, st.MaxPool(2, stride=1, inputs=(1, 9)), last)


def network(form=np.asarray, rule=None):
    populations = {
        "cells": st.Population(9, st.LIF(tau=TAU, surrogate=SPIKE), noise=NOISE, frozen=("bias", "tau")),
        "answer": st.Population(1, st.Leaky(tau=READOUT_TAU), frozen=("bias", "tau")),
    }
    ends = [("input", "cells", INTO), ("cells", "cells", BACK), ("cells", "answer", OUT)]
    projections = [st.Projection(a, b, weights=form(w), plasticity=rule if a == b else None) for a, b, w in ends]
    return st.Network(5, populations, projections, "answer")


class Subclassed(st.Spiking):
    def update(self, x):
        return super().update(x)


def imported():
    net = st.from_nir(st.to_nir(stack()), dt=1.0, surrogate=SPIKE)
    net.layers[0].noise = NOISE
    return net


def _step(net, x, into, back, out, noise):
    current = x @ into + net.spike.value @ back + noise
    v = current + ALPHA * (net.V.value - current)
    net.spike.value = SPIKE(v - 1)
    net.V.value = v * (1 - jax.lax.stop_gradient(net.spike.value))
    net.y.value = KAPPA * net.y.value + (1 - KAPPA) * (net.spike.value @ out)
    return net.y.value


class System(bp.DynamicalSystem):
    def __init__(self):
        super().__init__(mode=bm.training_mode)
        self.into, self.back, self.out = (bm.TrainVar(jnp.asarray(weights)) for weights in (INTO, BACK, OUT))
        self.V, self.spike, self.y = (bm.Variable(jnp.zeros((1, width)), batch_axis=0) for width in (9, 9, 1))

    def reset_state(self, batch_size=1, **_):
        for state in (self.V, self.spike, self.y):
            state.value = jnp.zeros((batch_size, state.shape[1]))

    def update(self, x):
        noise = NOISE * bm.as_jax(bm.random.randn(len(x), 9)) if bp.share.load("fit") else 0.0
        return _step(self, x, self.into.value, self.back.value, self.out.value, noise)


class Module(brainstate.nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.back, self.out = (brainstate.ParamState(jnp.asarray(weights)) for weights in (INTO, BACK, OUT))

    def init_state(self, batch_size=1, **_):
        self.V, self.spike, self.y = (brainstate.HiddenState(jnp.zeros((batch_size, width))) for width in (9, 9, 1))

    def reset_state(self, batch_size=1, **_):
        for state in (self.V, self.spike, self.y):
            state.value = jnp.zeros((batch_size, state.value.shape[1]))

    def get_spike(self):
        return self.spike.value

    def update(self, x):
        noise = NOISE * brainstate.random.randn(len(x), 9) if brainstate.environ.get("fit") else 0.0
        return _step(self, x, self.into.value, self.back.value, self.out.value, noise)


class Unfusable(System):
    def update(self, x):
        return jnp.sort(super().update(x), axis=1)  # Of one output, so it changes nothing.


KINDS = {
    "`Stack`": stack,
    "`Network`": network,
    "Deep": deep,
    "Sparse": lambda: network(sparse.csr_array),
    "Plastic": lambda: network(rule=st.STDP(potentiation=0.3, depression=0.2, tau_pre=TAU, tau_post=TAU)),
    "Subclassed layer": lambda: stack(Subclassed),
    "Imported": imported,
    "`DynamicalSystem`": System,
    "`nn.Module`": Module,
    "Unfused": Unfusable,
}
HAND_WRITTEN = ("`DynamicalSystem`", "`nn.Module`", "Unfused")
NAMES = {kind: ("net", "V") if kind in HAND_WRITTEN else ("layers.0", "layers.0.v") for kind in KINDS}
NAMES["`Network`"] = NAMES["Sparse"] = NAMES["Plastic"] = "cells", "cells.v"
NAMES["Deep"] = "layers.1", "layers.1.v"
"""Of the spiking population, and of its voltage."""


def trainer(kind, **options):
    """Only the weights learn."""
    frozen = {"lr_scale": {"*tau": 0}} if kind == "Imported" else {}
    return st.Trainer(KINDS[kind](), toys.sgd(0.05), TRIALS, **frozen, **options)
