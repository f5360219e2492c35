"""What one update computes, and what does and does not compile."""

import gc
import weakref
from dataclasses import dataclass

import brainpy as bp
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as some

import snn_trainer as st
from snn_trainer.training import resident


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_loss_and_gradient_equal_those_of_slicing(reduction):
    inputs, targets, onsets = toys.batch()
    net = toys.Linear()
    w, loss, gradient = np.float64(net.w.value)[:, 0], 0, 0
    for i, onset in enumerate(onsets):
        x = inputs[onset:, i]
        scale = 1 if reduction == "sum" else 1 / len(x) / len(onsets)
        loss += scale * ((x @ w - targets[i]) ** 2).sum()
        gradient += scale * 2 * (x @ w - targets[i]) @ x
    assert st.Trainer(net, toys.sgd(), reduction=reduction).train(inputs, targets, onsets) == pytest.approx(
        loss, rel=1e-5
    )
    np.testing.assert_allclose(w - net.w.value[:, 0], gradient, rtol=1e-4)


def test_a_stacks_gradient_equals_that_of_slicing():
    trials, net = toys.trials(), toys.stack(backend="native")

    def sliced():
        outputs = net.run(trials.inputs)
        spans = zip(trials.onsets, trials.lengths, trials.targets, strict=True)
        return sum(((outputs[onset:length, i] - y) ** 2).sum() for i, (onset, length, y) in enumerate(spans))

    expected, loss = bp.math.jit(bp.math.grad(sliced, net.train_vars(method="relative"), return_value=True))()
    value, gradient = toys.gradient(st.Trainer(net, toys.sgd(1e-3), trials, reduction="sum"))
    assert value == pytest.approx(float(loss), rel=1e-5)
    for name in ("layers-0.W", "layers-0.V", "layers-1.W"):
        np.testing.assert_allclose(gradient[name] * 1e3, expected[name], atol=2e-3)


def test_new_onsets_a_short_batch_and_later_epochs_compile_nothing():
    trainer = st.Classifier(toys.stack(2, "native", dropout=0.1), data=toys.trials(9, classes=2), batch_size=4)
    other = toys.trials(9, classes=2, seed=1)
    trainer.fit(1, validation=other, progress=False)
    trainer.predict(other)
    with toys.compiles() as seen:
        trainer.fit(2, validation=other, progress=False)
        trainer.data = other
        trainer.fit(1, progress=False)
        for _ in range(30):
            trainer.evaluate(other), trainer.predict(other)
    assert not seen


def test_batches_compile_once_and_lengths_a_few_times():
    trainer = st.Trainer(toys.Linear(), backend="loop")
    with toys.compiles() as seen:
        for seed, size in enumerate([6, 6, 1, 6]):
            trainer.train(*toys.batch(size=size, seed=seed))
    assert len(seen) == 1
    with toys.compiles() as seen:
        for steps in range(10, 70, 3):
            trainer.train(*toys.batch(steps))
    assert len(seen) <= 4


def test_a_last_batch_of_one_counts_once():
    inputs, targets, onsets = toys.batch(size=5)
    trials = st.Trials(inputs, targets, onsets=onsets)
    trainer = st.Trainer(toys.Linear(), toys.sgd(0.0), trials, batch_size=4, reduction="sum")
    w = np.asarray(trainer.net.w.value)[:, 0]
    each = [((inputs[onset:, i] @ w - targets[i]) ** 2).sum() for i, onset in enumerate(onsets)]
    losses = trainer.f_train(1)
    assert losses.sum() == pytest.approx(sum(each), rel=1e-5) and np.isclose(losses[1], each, rtol=1e-5).any()


@pytest.fixture(scope="module", params=["native", "loop"])
def fixed(request):
    trainer, trials = st.Trainer(toys.stack(backend=request.param), batch_size=4, reduction="sum"), toys.trials(12)
    return trainer, trials, trainer.predict(trials)


@settings(max_examples=10)
@given(chosen=some.lists(some.integers(0, 11), min_size=1, max_size=9), padding=some.integers(0, 9))
def test_padding_and_company_change_nothing(fixed, chosen, padding):
    trainer, trials, outputs = fixed
    part = trials[chosen]
    inputs = np.pad(np.float32(part.inputs), [(0, padding), (0, 0), (0, 0)])
    inputs[np.arange(len(inputs))[:, None] >= part.lengths] = np.nan
    padded = st.Trials(inputs, part.targets, onsets=part.onsets, lengths=part.lengths)
    np.testing.assert_allclose(trainer.predict(padded)[:20], outputs[:, chosen], atol=1e-6)
    expected = sum(((outputs[trials.onsets[i] : trials.lengths[i], i] - trials.targets[i]) ** 2).sum() for i in chosen)
    assert trainer.evaluate(padded)["loss"] == pytest.approx(expected, rel=1e-5)


def test_nan_outside_the_window_gives_the_update_of_zeros():
    inputs, _, onsets = toys.batch()
    outcomes = []
    for fill in (0, np.nan):
        targets = np.where(np.arange(12)[:, None] >= onsets, inputs[..., 0], fill)
        outcomes.append(toys.gradient(st.Trainer(toys.Linear(), toys.sgd(), st.Trials(inputs, targets, onsets=onsets))))
    assert outcomes[0][0] == outcomes[1][0]
    toys.assert_same(outcomes[0][1], outcomes[1][1])


def test_accumulation_gives_the_unsplit_update():
    whole, split = (
        toys.gradient(st.Trainer(toys.stack(backend="native", dropout=0.2), toys.sgd(), toys.trials(8), micro_batch=n))
        for n in (None, 3)
    )
    assert split[0] == pytest.approx(whole[0], rel=1e-6)
    toys.assert_same(split[1], whole[1], 2e-6)


def test_truncation_carries_the_state_and_cuts_the_gradient():
    net = st.Stack(st.Readout(1, 1, tau=5.0, weights=[[1.0]]), backend="loop")
    trials = st.Trials(np.full((10, 1, 1), 0.5), [0.0])
    gradients = st.Trainer(net, window=st.last(1), truncate=4).input_gradients(trials).ravel()
    decay = np.exp(-1 / 5)
    np.testing.assert_allclose(gradients, (1 - decay**10) * (1 - decay) * np.array([0] * 8 + [decay, 1]), rtol=1e-5)


def test_input_gradients_come_back_ragged():
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((steps, 3)) for steps in (4, 7)]
    trainer = st.Trainer(toys.Linear(), reduction="sum")
    w = np.asarray(trainer.net.w.value)
    for x, y, onset, ours in zip(
        inputs, [1, 2], [1, 5], trainer.input_gradients(st.Trials(inputs, [1.0, 2.0], onsets=[1, 5])), strict=True
    ):
        np.testing.assert_allclose(ours, 2 * (x @ w - y) * w.T * (np.arange(len(x)) >= onset)[:, None], atol=1e-5)


def test_hooks_see_rates_rasters_and_changed_inputs():
    class Hooked(st.Trainer):
        def forward(self, batch):
            return super().forward(batch.with_inputs(batch.inputs[..., ::-1]))

        def loss(self, outputs, batch):
            return jnp.zeros(batch.size)

        def penalty(self, rates, batch):
            return rates[0].mean(1)

        def metrics(self, outputs, batch):
            return {"spikes": self.rasters(batch)[0].sum((0, 2))}

    trials, net = toys.trials(), toys.stack(backend="native")
    flipped = st.Trainer(net).record(st.Trials(trials.inputs[..., ::-1], lengths=trials.lengths)).spikes["layers.0"]
    expected = {"loss": (1000 * flipped.sum(0).mean(1) / trials.lengths).mean(), "spikes": flipped.sum() / len(trials)}
    assert Hooked(net).evaluate(trials) == pytest.approx(expected) and expected["spikes"] > 1


def test_history_has_rates_silence_and_the_gradient_norm():
    trials = toys.trials()
    trainer = st.Trainer(toys.stack(mask=np.tile(np.arange(9) < 6, (5, 1))), toys.sgd(0.0), trials)
    history, spikes = trainer.fit(2, progress=False), trainer.record(trials).spikes["layers.0"]
    assert history.rate_hz[1, 0] == pytest.approx(1000 * spikes.sum() / 9 / trials.lengths.sum())
    assert history.silent_share[1, 0] == (spikes.sum((0, 1)) == 0).mean() >= 1 / 3
    assert len(trainer.fit(1, progress=False).grad_norm) == 1 and len(trainer.history.grad_norm) == 3


def test_classifier_agrees_with_its_own_outputs():
    trials = toys.trials(11, classes=3)
    trainer = st.Classifier(toys.stack(3), data=trials, batch_size=4)
    outputs = trainer.predict(trials)
    expected = [
        outputs[a:b, i].mean(0).argmax() for i, (a, b) in enumerate(zip(trials.onsets, trials.lengths, strict=True))
    ]
    assert trainer.classify(trials).tolist() == expected
    assert trainer.evaluate(trials)["accuracy"] == pytest.approx(np.mean(expected == trials.targets))


def test_calibration_reaches_its_rate_and_spares_given_weights():
    sparse = st.Trials(np.random.default_rng(0).random((150, 20, 3)) < 0.02, np.zeros(20))
    first, second, given = st.Spiking(3, 30), st.Spiking(30, 20), st.Spiking(20, 5, weights=np.ones((20, 5)))
    trainer = st.Trainer(st.Stack(first, second, given, st.Readout(5, 1), calibrate=0.01), data=sparse)
    shares = [spikes.mean() for spikes in trainer.record(sparse).spikes.values()]
    assert shares[:2] == pytest.approx([0.01, 0.01], rel=0.1)
    assert np.array_equal(given.weights, np.ones((20, 5)))


def test_like_lengths_share_batches_and_every_trial_is_seen_once():
    lengths = np.tile([3, 4, 5, 9, 10, 40], 6)
    trials = st.Trials([np.ones((n, 3)) for n in lengths], np.arange(36.0))
    trainer = st.Trainer(toys.Linear(), data=trials, batch_size=4)
    epochs = [list(trainer._batches.training(epoch, 0, None)) for epoch in range(3)]
    for batches in epochs:
        assert sorted(np.concatenate([b.targets for b in batches])) == list(range(36))
        assert sorted(b.steps for b in batches) == [5] * 4 + [10] * 3 + [40] * 2
        assert all(np.array_equal(b.lengths, lengths[b.targets.astype(int)]) for b in batches)


def test_data_kept_on_the_device_trains_alike(monkeypatch):
    def losses():
        return st.Trainer(toys.Linear(channels=5), data=toys.trials(), batch_size=4, by_length=True).f_train(2)

    streamed = losses()
    monkeypatch.setattr(resident, "room", lambda: 2**20)
    monkeypatch.setattr(resident, "SMALL_BYTES", 0)
    monkeypatch.setattr(resident, "_PIECE_BYTES", 500)
    np.testing.assert_array_equal(losses(), streamed)


def test_dropped_trainers_are_freed():
    @dataclass(init=False)
    class Unhashable(st.Trainer):
        pass

    trainer = Unhashable(toys.stack(backend="native"), data=toys.trials())
    trainer.fit(1, progress=False)
    alive = [weakref.ref(trainer), weakref.ref(trainer.net), weakref.ref(trainer.net.layers[0].W)]
    del trainer
    gc.collect(), gc.collect()
    assert [ref() for ref in alive] == [None] * 3
