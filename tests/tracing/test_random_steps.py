"""Steps that are put together at random from what users write. Fused, each equals ``bm.for_loop``, or is not fused."""

import warnings

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from users_networks import SPIKE, built, in_plain_brainpy

import snn_trainer as st

STEPS, WIDTH = 600, 5


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def clock(rng):
    edge = float(pick(rng, 0.3, 0.7, 2.0, 5.0, 17.0, 30.0))
    period = int(rng.integers(2, 40))
    return None, pick(
        rng,
        lambda _, x, t, i: (None, x * (t - edge > 0)),
        lambda _, x, t, i: (None, x * (t >= edge)),
        lambda _, x, t, i: (None, x * (t % (10 * edge) < 5 * edge)),
        lambda _, x, t, i: (None, x * (1 + jnp.floor(t / edge) % 2)),
        lambda _, x, t, i: (None, x * (1 + (t / edge).astype(jnp.int32) % 3)),
        lambda _, x, t, i: (None, jnp.where(i % period == 0, 2 * x, x)),
        lambda _, x, t, i: (None, x * ((i - 50) // period % 2 + 0.5)),
        lambda _, x, t, i: (None, x + 0.2 * jnp.sin(t / edge)),
    )


def time_of_an_event(rng):
    wait = float(pick(rng, 0.3, 1.0, 2.0, 5.0))

    def step(last, x, t, i):
        is_ready = t - last > wait
        return jnp.where(is_ready & (x > 0.1), t, last), jnp.where(is_ready, 2 * x, 0.5 * x)

    return np.float32(-1e7), step


def counter(rng):
    dtype = pick(rng, np.int32, np.int32, np.int32, np.uint8, np.int8, np.int16, np.uint32)
    top = int(rng.integers(3, 100))
    count = pick(
        rng,
        lambda n, x: n + 1,
        lambda n, x: (n + 3) % top,
        lambda n, x: jnp.where(x > 0.8, 0, n + 1),
        lambda n, x: jnp.where(x > 0.8, top, jnp.maximum(n - 1, 0)),
        lambda n, x: n * 7 + 1,
        lambda n, x: (n * 5 + 1) % top,
        lambda n, x: n - (x > 0.5),
    )
    return dtype(1), lambda n, x, t, i: (count(n, x).astype(dtype), x * (0.5 + (n % 5 < 2)))


def flag(rng):
    flip = pick(rng, lambda on, x: on ^ (x > 0.7), lambda on, x: (on | (x > 0.9)) & ~(x < 0.1), lambda on, x: ~on)
    return False, lambda on, x, t, i: (flip(on, x), jnp.where(on, x, 0.3 * x))


def branch(rng):
    start = int(rng.integers(30, 400))
    late = pick(
        rng,
        lambda x, i: x + x / (i - start),
        lambda x, i: x * (1 + 0.1 * jnp.log((i - start) * (1 + x * x))),
        lambda x, i: jnp.sqrt((i - start) * (0.1 + x * x)) / 10,
    )
    return None, pick(
        rng,
        lambda _, x, t, i: (None, jax.lax.cond(i > start, late, lambda x, i: x, x, i)),
        lambda _, x, t, i: (None, jax.lax.switch(i % 3, [jnp.tanh, jnp.abs, lambda x: x / (i % 3)], x)),
    )


def neurons(rng, method):
    reset = {"method": method, "spk_fun": SPIKE, "spk_reset": "hard", "detach_spk": True}
    scaled = {"V_rest": 0.0, "V_reset": 0.0, "V_th": 1.0, "tau": 5.0, **reset}
    return pick(
        rng,
        lambda: (bp.dyn.Lif(WIDTH, **scaled), 5.0),
        lambda: (bp.dyn.LifRef(WIDTH, tau_ref=float(pick(rng, 1.0, 2.0, 5.0)), **scaled), 30.0),
        lambda: (bp.dyn.GifRef(WIDTH, tau_ref=2.0, **reset), 20.0),
        lambda: (bp.dyn.QuaIFRef(WIDTH, tau_ref=1.0, V_th=-45.0, **reset), 60.0),
    )()


class Random(bp.DynamicalSystem):
    def __init__(self, seed, method):
        super().__init__()
        rng = np.random.default_rng(seed)
        kinds = rng.permutation([clock, clock, time_of_an_event, counter, flag, branch])[:4]
        self.pieces = [kind(rng) for kind in kinds]
        self.kept = bm.VarList(
            [bm.Variable(jnp.full((1, WIDTH), first or False), batch_axis=0) for first, _ in self.pieces]
        )
        self.into = bp.dnn.Dense(3, WIDTH, W_initializer=jnp.float32(rng.uniform(0, 0.7, (3, WIDTH))))
        self.neurons, self.gain = neurons(rng, method)

    def reset_state(self, batch_size=1, **_):
        for variable, (first, _) in zip(self.kept, self.pieces, strict=True):
            variable.value = jnp.full((batch_size, WIDTH), first or False)

    def update(self, x):
        x = self.into(x)
        for variable, (first, step) in zip(self.kept, self.pieces, strict=True):
            after, x = step(variable.value, x, bp.share["t"], bp.share["i"])
            if first is not None:
                variable.value = after
        return jnp.concatenate([x, self.neurons(self.gain * x)], axis=1)


class Weighted(st.Trainer):
    def loss(self, outputs, batch):
        return (outputs * batch.targets).sum((0, 2))


def compare(seed):
    """Whether the step is fused. If it is, it has been compared."""
    dt = (0.1, 1.0)[seed % 2]
    net = built(lambda: Random(seed, ("exp_auto", "euler", "rk2", "rk4")[seed // 2 % 4]), dt)
    rng = np.random.default_rng(seed)
    inputs = rng.random((STEPS, 2, 3), np.float32)
    weighting = rng.normal(size=(STEPS, 2, 2 * WIDTH)).astype(np.float32)
    trials = st.Trials(inputs, weighting, dt=dt)
    trainer = Weighted(net, bp.optim.SGD(lr=1.0), trials, reduction="sum")
    with warnings.catch_warnings(action="ignore", category=st.TrainingWarning):
        if trainer.backend != "native":
            return False
        outputs, gradients = in_plain_brainpy(net, inputs, weighting, dt)
        np.testing.assert_allclose(trainer.predict(trials), outputs, rtol=1e-4, atol=1e-5)
        before = np.array(net.into.W.value)
        trainer.fit(1, progress=False)
    expected = gradients["into.W"]
    np.testing.assert_allclose(before - net.into.W.value, expected, atol=2e-3 * np.abs(expected).max())
    return True


@pytest.mark.once
def test_a_random_step_equals_plain_brainpy_or_is_not_fused():
    fused = [compare(seed) for seed in range(12)]
    assert 6 <= sum(fused) < 12
