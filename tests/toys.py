"""Small networks, trials and probes that the training tests share."""

from contextlib import contextmanager

import brainpy as bp
import brainpy.math as bm
import jax
import numpy as np

import snn_trainer as st

_compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _compiles.append(event) if "backend_compile" in event else None
)


@contextmanager
def compiles():
    """Yields a list that, after the block, has one entry for each XLA compile in it."""
    first, seen = len(_compiles), []
    yield seen
    seen += _compiles[first:]


def batch(steps=12, size=6, channels=3, seed=0):
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((steps, size, channels)).astype(np.float32)
    return inputs, rng.standard_normal(size).astype(np.float32), rng.integers(0, steps, size)


def trials(count=10, steps=20, channels=5, classes=None, seed=0):
    """Spike inputs of unequal length."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(steps // 2 + 1, steps + 1, count)
    lengths[0] = steps
    targets = rng.standard_normal(count).astype(np.float32) if classes is None else np.arange(count) % classes
    inputs = rng.random((steps, count, channels)) < 0.3
    return st.Trials(inputs, targets, onsets=rng.integers(0, steps // 2, count), lengths=lengths, dt=1.0)


def stack(outputs=1, backend="loop", dropout=0.0, seed=0, **options):
    """Fires without calibration, which saves a compile."""
    weights = np.random.default_rng(seed).uniform(-6, 10, (5, 9))
    hidden = st.Spiking(5, 9, recurrent=True, weights=weights, **options)
    between = [st.Dropout(dropout)] if dropout else []
    return st.Stack(hidden, *between, st.Readout(9, outputs), backend=backend, seed=seed)


class Linear(bp.DynamicalSystem):
    """``x @ w`` at each step, so that losses and gradients have closed forms."""

    def __init__(self, outputs=1, channels=3):
        super().__init__(mode=bm.training_mode)
        self.w = bm.TrainVar(np.linspace(-1, 1, channels * outputs, dtype=np.float32).reshape(channels, outputs) + 0.1)

    def update(self, x):
        return x @ self.w.value


def sgd(lr=1.0):
    return bp.optim.SGD(lr=lr)


def weights(net):
    return {name: np.array(v.value) for name, v in net.train_vars(method="relative").items()}


def gradient(trainer):
    """Of one epoch of one batch under ``sgd()``, read from the weights: (loss, {name: gradient})."""
    trainer._updater.in_ranges = False  # Or a bounded parameter would move by its range squared times its gradient.
    before = weights(trainer.net)
    (loss,) = trainer.fit(1, progress=False).batch_loss
    return loss, {name: before[name] - value for name, value in weights(trainer.net).items()}


def assert_same(ours, theirs, tolerance=0.0):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance, err_msg=name)


def idx(array):
    """The bytes of an IDX file of uint8."""
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
