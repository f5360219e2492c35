"""Batch norm, pools, residual blocks and units without a leak, against the same networks written in plain JAX."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]

SPIKE = st.surrogates.FastSigmoid()
LENGTHS = np.array([5, 2, 5, 4, 1])
ALIVE = np.arange(5)[:, None] < LENGTHS
TARGETS = np.linspace(-1, 1, 5, dtype=np.float32)
LINEAR = st.Leaky(tau=0)


def images(shape, still):
    """The trials, and their frames (T, N, *shape)."""
    frames = np.random.default_rng(0).normal(0.3, 1, (5, 5, *shape)).astype(np.float32)
    if still:
        return st.Trials.from_static(frames[0], TARGETS, steps=5, lengths=LENGTHS), frames[[0] * 5]
    return st.Trials(frames.reshape(5, 5, -1), TARGETS, lengths=LENGTHS), frames


def convolved(x, weights, padding="SAME", stride=1):
    y = jax.lax.conv_general_dilated(x.reshape(-1, *x.shape[2:]), weights, (stride,) * (x.ndim - 3), padding)
    return y.reshape(*x.shape[:2], *y.shape[1:])


def per_channel(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 3))


def statistics(x):
    inside = jnp.moveaxis(x[ALIVE], 1, 0).reshape(x.shape[2], -1)
    return inside.mean(1), inside.var(1), inside.shape[1]


def standardised(x, scale, known=None):
    mean, variance = known or statistics(x)[:2]
    return (x - per_channel(mean, x)) * per_channel(scale / jnp.sqrt(variance + 1e-5), x)


def fired(currents, bias):
    v, spikes = 0.0, []
    for current in currents:
        v = v + current + per_channel(bias, currents)
        spikes.append(SPIKE(v - 1))
        v = v * (1 - jax.lax.stop_gradient(spikes[-1]))
    return jnp.stack(spikes)


def largest(x, size, stride=None):
    window, steps = ((1, 1, 1, *np.broadcast_to(n, x.ndim - 3).tolist()) for n in (size, stride or size))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, steps, "VALID")


def read_out(x, own):
    return x.reshape(5, 5, -1) @ own["W"] + own["bias"]


def arrays_of(net):
    def of(layer):
        own = {"W": layer.weights, "bias": layer.bias.value}
        return jax.tree.map(np.array, own | ({} if layer.norm is None else {"scale": layer.norm.scale.value}))

    return [of(layer) for layer in net.populations.values() if hasattr(layer, "projections")]


def assert_trains_as(plain, net, trials):
    """One step of SGD gives the loss and the gradient of ``plain(arrays)``, and that reaches every array."""
    trainer = st.Trainer(net, toys.sgd(), trials)
    before = arrays_of(net)
    gains = [{"W": layer.gain.value**2} for layer in net.populations.values() if hasattr(layer, "gain")]

    def loss(arrays):
        errors = (plain(arrays)[..., 0] - TARGETS) ** 2
        return ((errors * ALIVE).sum(0) / LENGTHS).mean()

    expected, gradients = jax.jit(jax.value_and_grad(loss))(before)
    assert trainer.fit(1, progress=False).batch_loss[0] == pytest.approx(float(expected), rel=1e-4)
    for old, new, wanted, gain in zip(before, arrays_of(net), gradients, gains, strict=True):
        for name, slope in wanted.items():
            step = np.asarray(slope * gain.get(name, 1))
            assert np.abs(step).max() > 1e-6
            np.testing.assert_allclose(old[name] - new[name], step, atol=1e-6 + 3e-4 * np.abs(step).max(), err_msg=name)
    return trainer, before


def normed_convolutions(backend="native"):
    """The first layer is wide enough to run a few channels at a time."""
    options = {"padding": "same", "cell": st.IF(), "norm": "batch"}
    first, second = st.Conv((2, 15, 18), 12, 3, **options), st.Conv((12, 7, 9), 10, 3, **options)
    hidden = st.Spiking(10 * 3 * 4, 7, st.IF(), norm="batch")
    return st.Stack(
        first, st.MaxPool(2), second, st.MaxPool(2), hidden, st.Readout(7, 1, tau=0), backend=backend, calibrate=0.3
    )


def plain_normed_convolutions(x, arrays, known=(None,) * 3):
    for own, given in zip(arrays[:2], known, strict=False):
        x = largest(fired(standardised(convolved(x, own["W"]), own["scale"], given), own["bias"]), 2)
    own = arrays[2]
    return read_out(fired(standardised(x.reshape(5, 5, -1) @ own["W"], own["scale"], known[2]), own["bias"]), arrays[3])


@pytest.mark.parametrize(("backend", "still"), [("native", True), ("native", False), ("loop", True)])
def test_batch_norm_trains_by_the_batch_without_its_padding_and_predicts_by_running_statistics(backend, still):
    trials, frames = images((2, 15, 18), still)
    net = normed_convolutions(backend)
    trainer, before = assert_trains_as(partial(plain_normed_convolutions, frames), net, trials)

    norms = [layer.norm for layer in net.populations.values() if layer.norm]
    mean, variance, count = statistics(convolved(frames, before[0]["W"]))
    np.testing.assert_allclose(norms[0].mean.value, mean, atol=1e-5)
    np.testing.assert_allclose(norms[0].variance.value, variance * count / (count - 1), rtol=1e-4)
    known = [(norm.mean.value, norm.variance.value) for norm in norms]
    expected = plain_normed_convolutions(frames, arrays_of(net), known)
    np.testing.assert_allclose(trainer.predict(trials), expected * ALIVE[..., None], atol=1e-4)


def test_running_statistics_follow_with_pytorchs_momentum_and_are_saved(tmp_path):
    trials, frames = images((3,), still=False)
    net = st.Stack(st.Readout(3, 1, tau=0, weights=np.ones((3, 1)), norm="batch"))
    net.layers[0].norm.mean, net.layers[0].norm.variance = 2.0, 3.0
    trainer = st.Trainer(net, toys.sgd(), trials)
    trainer.fit(1, progress=False, run=tmp_path)
    sums = frames[ALIVE].sum(1)
    for copy in (net, st.load_network(tmp_path), pickle.loads(pickle.dumps(net))):
        norm = copy.layers[0].norm
        expected = [1.8 + 0.1 * sums.mean()], [2.7 + 0.1 * sums.var(ddof=1)]
        np.testing.assert_allclose([norm.mean.value, norm.variance.value], expected, rtol=1e-5)


def test_only_updates_that_are_made_move_the_running_statistics():
    trials, _ = images((3,), still=False)
    net = st.Stack(st.Readout(3, 1, tau=0, weights=np.ones((3, 1)), norm="batch"))
    trainer = st.Trainer(net, toys.sgd(), trials)

    def running():
        norm = net.layers[0].norm
        return [variable.value.item() for variable in (norm.mean, norm.variance, norm.batches)]

    first = running()
    trainer.predict(trials, noise=True)
    trainer.input_gradients(trials)
    assert running() == first
    trainer.fit(1, progress=False)
    trained = running()
    assert trained != first
    trainer.train(np.full((5, 5, 3), 3e38, np.float32), TARGETS)
    assert running() == trained
    trainer.restart()
    assert running() == first


@pytest.mark.parametrize(
    ("image", "channels", "kernel", "padding", "size", "stride"),
    [
        ((9, 11, 37), 19, (3, 5), (2, 1), 2, None),
        ((70, 6, 5), 3, (2, 1), (0, 0), (3, 2), (1, 2)),
        ((8, 41), 33, (13,), (6,), 3, None),
    ],
)
def test_convolutions_and_max_pools_of_any_shape(image, channels, kernel, padding, size, stride):
    trials, frames = images(image, still=False)
    sides = (pair[0] if len(pair) == 1 else pair for pair in (kernel, padding))
    first = st.Conv(image, image[0], 1, cell=st.ReLU())
    second = st.Conv(image, channels, next(sides), padding=next(sides), cell=LINEAR)

    def features(arrays):
        x = jax.nn.relu(convolved(frames, arrays[0]["W"]) + per_channel(arrays[0]["bias"], frames))
        x = convolved(x, arrays[1]["W"], [(side, side) for side in padding])
        return largest(x + per_channel(arrays[1]["bias"], x), size, stride)

    pool = st.MaxPool(size, stride=stride)
    net = st.Stack(first, second, pool, st.Readout(int(np.prod(pool.accept(second.shape))), 1, tau=0), backend="native")
    assert_trains_as(lambda arrays: read_out(features(arrays), arrays[2]), net, trials)


def test_both_kinds_of_residual_block(tmp_path):
    trials, frames = images((2, 12, 12), still=True)
    options = {"padding": 1, "cell": st.IF(), "norm": "batch"}
    shortcut = st.Conv((16, 12, 12), 5, 1, stride=2, cell=LINEAR)
    net = st.Stack(
        st.Conv((2, 12, 12), 16, 3, **options),
        st.Residual(st.Conv((16, 12, 12), 16, 3, **options)),
        st.Residual(st.Conv((16, 12, 12), 5, 3, stride=2, **options), join="current", shortcut=shortcut),
        st.MeanPool(3),
        st.Readout(5 * 2 * 2, 1, tau=0),
        backend="native",
        calibrate=0.3,
    )

    def plain(arrays):
        first, inner, skip, strided, last = arrays

        def current(x, own, stride=1):
            return standardised(convolved(x, own["W"], [(1, 1)] * 2, stride), own["scale"])

        x = fired(current(frames, first), first["bias"])
        x = x + fired(current(x, inner), inner["bias"])
        skipped = convolved(x, skip["W"], "VALID", 2) + per_channel(skip["bias"], x)
        x = fired(current(x, strided, 2) + skipped, strided["bias"])
        return read_out(x.reshape(5, 5, 5, 2, 3, 2, 3).mean((4, 6)), last)

    trainer, _ = assert_trains_as(plain, net, trials)
    trainer.fit(1, progress=False, run=tmp_path)
    expected = trainer.predict(trials)
    inputs = frames.reshape(5, 5, -1)
    np.testing.assert_allclose(st.load_network(tmp_path, backend="loop").run(inputs, LENGTHS), expected, atol=1e-4)
    net.reset(5)
    np.testing.assert_allclose(net.step_run(0, inputs[0]), expected[0], atol=1e-4)


def test_a_pool_between_a_convolution_and_its_neurons(tmp_path):
    trials, frames = images((2, 10, 10), still=True)
    neurons = st.Population((3, 4, 4), st.IF(), frozen="bias")
    net = st.Stack(
        st.Conv((2, 10, 10), 3, 3, cell=LINEAR), st.MaxPool(2), neurons, st.Readout(48, 1, tau=0), calibrate=0.3
    )

    def spikes(own):
        currents = convolved(frames, own["W"], "VALID")
        return fired(largest(currents + per_channel(own["bias"], currents), 2), np.zeros(3))

    trainer, before = assert_trains_as(lambda arrays: read_out(spikes(arrays[0]), arrays[1]), net, trials)
    assert spikes(before[0])[ALIVE].mean() == pytest.approx(0.3, rel=0.05)
    trainer.fit(1, progress=False, run=tmp_path)
    loaded, first = st.load_network(tmp_path), frames[0].reshape(5, -1)
    loaded.reset(5)
    np.testing.assert_allclose(loaded.step_run(0, first), trainer.predict(trials)[0], atol=1e-4)


def test_eprop_through_a_max_pool_of_still_inputs_is_exact_for_one_layer():
    trials, frames = images((2, 6, 6), still=True)
    net = st.Stack(st.Spiking(72, 24, st.IF()), st.MaxPool(2, inputs=(2, 12)), st.Readout(12, 1, tau=0), calibrate=0.3)
    twin = pickle.loads(pickle.dumps(net))
    _, by_traces = toys.gradient(st.Trainer(net, toys.sgd(), trials, rule="eprop"))
    _, exact = toys.gradient(st.Trainer(twin, toys.sgd(), st.Trials(frames, TARGETS, lengths=LENGTHS)))
    toys.assert_same(by_traces, exact, 1e-5)


def test_a_rate_that_a_norm_puts_out_of_reach_does_not_leave_the_layer_silent():
    trials = toys.trials(16)
    net = st.Stack(st.Spiking(5, 9, st.LIF(tau=20.0), norm="batch"), backend="loop", calibrate=0.9)
    (spikes,) = st.Trainer(net, data=trials.replace(targets=np.zeros((16, 9)))).record(trials).spikes.values()
    assert np.sum(spikes) / 9 / trials.lengths.sum() > 0.1


def test_a_max_pool_by_count_has_the_highest_rate_of_its_window():
    spikes = np.random.default_rng(0).random((30, 2, 4)) < [0.6, 0.5, 0.1, 0.3]
    net = st.Stack(st.MaxPool(2, inputs=(1, 4), by="count"), st.Readout(2, 2, tau=0, weights=np.eye(2)))
    np.testing.assert_array_equal(np.cumsum(net.run(spikes), 0), spikes.cumsum(0).reshape(30, 2, 2, 2).max(-1))


def looped():
    populations = {"a": st.Population(3, st.LIF())}
    return st.Network(2, populations, [st.Projection("input", "a"), st.Projection("a", "a", norm="batch")], "a")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (looped, "lies in a loop"),
        (lambda: st.Spiking(2, 3, norm="layer"), "norm must be"),
        (lambda: st.Projection("a", "b", identity=True, norm="batch"), "does not go with identity"),
        (lambda: st.Stack(st.Residual(st.Spiking(2, 3))), "its shortcut cannot add"),
        (lambda: st.Residual(st.Conv((1, 4, 4), 1, 1), st.MaxPool(2), join="current"), "last layer must hold neurons"),
        (lambda: st.Stack(st.Spiking(2, 4), st.MaxPool(2), st.Readout(2, 1)), "4 flat values come"),
        (lambda: setattr(st.Spiking(2, 3, norm="batch").norm, "variance", -1.0), "cannot be negative"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(st.InputError, match=message):
        make()
