"""Optimisers, schedules, constraints, and updates that are not finite."""

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import snn_trainer as st
from snn_trainer.training import compiled

X, Y, ONSET = toys.batch()
TRIALS = st.Trials(X, Y, onsets=ONSET)
SCALE = 1.0


class Slope(st.Trainer):
    """The gradient is ``weight`` for each of the weights, so that a step of SGD shows the learning rate."""

    weight = 1.0

    def loss(self, outputs, batch):
        return jnp.full(batch.size, SCALE * bm.as_jax(self.weight) * self.net.w.value.sum())

    def step(self):
        before = float(self.net.w.value[0, 0])
        self.train(X, Y)
        return before - float(self.net.w.value[0, 0])


@pytest.mark.parametrize(
    ("schedule", "rates"),  # Two updates an epoch.
    [
        (lambda: bp.optim.StepLR(0.8, 1, 0.5), [0.8, 0.8, 0.4, 0.4, 0.2, 0.2]),
        (lambda: bp.optim.ExponentialLR(0.8, 0.5), [0.8, 0.8, 0.4, 0.4, 0.2, 0.2]),
        (lambda: bp.optim.MultiStepLR(0.8, [1], 0.5), [0.8, 0.8, 0.8, 0.8, 0.4, 0.4]),
        (lambda: bp.optim.CosineAnnealingLR(0.8, 3), [0.8, 0.8, 0.6, 0.6, 0.2, 0.2]),
        (lambda: bp.optim.ExponentialDecayLR(0.8, 1, 0.5), 0.8 * 0.5 ** np.arange(6)),
        (lambda: bp.optim.InverseTimeDecayLR(0.8, 1, 1.0), 0.8 / np.arange(1, 7)),
        (lambda: bp.optim.PolynomialDecayLR(0.8, 4, 0.0), [0.8, 0.6, 0.4, 0.2, 0, 0]),
        (lambda: bp.optim.PiecewiseConstantLR([2], [0.8, 0.1]), [0.8, 0.8, 0.8, 0.1, 0.1, 0.1]),
        (lambda: bp.optim.CosineAnnealingWarmRestarts(0.8, 2, 1), [0.8, 0.4] * 3),
        (lambda: st.as_scheduler(optax.linear_schedule(0.8, 0.0, 4)), [0.8, 0.6, 0.4, 0.2, 0, 0]),
    ],
)
def test_every_scheduler_advances(schedule, rates):
    trainer = Slope(toys.Linear(channels=3), toys.sgd(schedule()), TRIALS, batch_size=3)
    history = trainer.fit(3, progress=False)
    sums = np.append(history.batch_loss, trainer.net.w.value.sum())
    np.testing.assert_allclose(-np.diff(sums) / 3, rates, atol=1e-5)
    np.testing.assert_allclose(history.lr, rates[::2], atol=1e-6)


def test_changes_take_effect_at_the_next_step(monkeypatch):
    trainer = Slope(toys.Linear(), toys.sgd(0.1))
    assert trainer.step() == pytest.approx(0.1, abs=1e-6)
    with toys.compiles() as seen:
        trainer.opt.lr.set_value(0.2)
        trainer.train(X, Y)
    assert not seen and trainer.step() == pytest.approx(0.2, abs=1e-6)
    monkeypatch.setattr(Slope, "weight", 2.0)
    assert trainer.step() == pytest.approx(0.4, abs=1e-6)
    trainer.weight = np.array(3.0)
    assert trainer.step() == pytest.approx(0.6, abs=1e-6)
    trainer.weight[...] = 4.0
    assert trainer.step() == pytest.approx(0.8, abs=1e-6)
    monkeypatch.setitem(globals(), "SCALE", 0.5)
    assert trainer.step() == pytest.approx(0.4, abs=1e-6)
    trainer.clip_norm = 3**0.5
    assert trainer.step() == pytest.approx(0.2, abs=1e-6)


def test_what_the_step_never_reads_may_change_freely(monkeypatch):
    monkeypatch.setitem(globals(), "size", 0)  # The hook reads batch.size, not this.
    trainer = Slope(toys.Linear())
    trainer.log = [trainer.train(X, Y)]
    with toys.compiles() as seen:
        monkeypatch.setitem(globals(), "size", 1)
        trainer.log.append(trainer.train(X, Y))
        trainer.train(X, Y)
    assert not seen


def test_a_variable_changes_without_a_compile():
    trainer = Slope(toys.Linear(), toys.sgd(0.1))
    trainer.weight = bm.Variable(jnp.asarray(1.0))
    trainer.step()
    with toys.compiles() as seen:
        trainer.weight = 5.0
        step = trainer.step()
    assert step == pytest.approx(0.5, abs=1e-6) and not seen


def test_clipping_is_by_the_global_norm():
    free, clipped = (st.Trainer(toys.stack(), toys.sgd(), toys.trials(), clip_norm=norm) for norm in (None, 0.01))
    (_, gradient), (_, step) = toys.gradient(free), toys.gradient(clipped)
    norm = clipped.history.grad_norm[0]
    assert norm > 0.1 and norm == pytest.approx(np.sqrt(sum((g**2).sum() for g in gradient.values())), rel=0.02)
    for name in ("layers-0.V", "layers-1.W", "layers-1.bias"):
        np.testing.assert_allclose(step[name], gradient[name] * 0.01 / norm, atol=2e-7)


@pytest.mark.parametrize("x64", [False, True])
def test_optax_and_brainpy_agree(x64):
    with jax.enable_x64(x64):
        ours = bp.optim.Adam(lr=bp.optim.ExponentialDecayLR(0.05, 2, 0.5))
        theirs = optax.adam(optax.exponential_decay(0.05, 2, 0.5))
        losses = [st.Trainer(toys.Linear(), opt, TRIALS).f_train(8) for opt in (ours, theirs)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert losses[0][-1] < 0.9 * losses[0][0]


def test_a_float64_schedule_updates_float32_weights():
    with jax.enable_x64():
        opt = bp.optim.SGD(lr=bp.optim.PiecewiseConstantLR([5], np.array([0.5, 0.1])))
        ours, plain = (toys.gradient(st.Trainer(toys.Linear(), o, TRIALS))[1] for o in (opt, toys.sgd(0.5)))
    toys.assert_same(ours, plain, 1e-6)


def test_an_optimiser_that_has_its_variables_already_is_taken():
    net = toys.Linear()
    assert Slope(net, bp.optim.Adam(lr=0.1, train_vars=net.train_vars())).step() == pytest.approx(0.1, abs=1e-5)


def test_learning_rates_by_group():
    plain, scaled = (
        toys.gradient(st.Trainer(toys.stack(), bp.optim.Adam(lr=0.01), toys.trials(), lr_scale=scale))[1]
        for scale in (None, {"layers.1.*": 3, "*.V": 0})
    )
    for name, factor in (("layers-1.W", 3), ("layers-0.V", 0), ("layers-0.bias", 1)):
        assert np.abs(plain[name]).max() > 0.009
        np.testing.assert_allclose(scaled[name], factor * plain[name], atol=1e-6)


@pytest.mark.parametrize("backend", ["native", "loop"])
def test_constraints_are_exact_after_every_update(backend):
    mask = np.random.default_rng(0).random((5, 9)) < 0.7
    net = toys.stack(1, backend, excitatory=2 / 3, mask=mask, self_connections=False, frozen=("bias", "a"))
    hidden, readout = net.layers
    signs, a, first = np.array([1] * 6 + [-1] * 3)[:, None], np.array(hidden.parameters["a"].value), toys.weights(net)

    def check(trainer, row):
        recurrent = np.asarray(hidden.V.value)
        assert (recurrent * signs >= 0).all() and (np.asarray(readout.weights) * signs >= 0).all()
        assert not np.diag(recurrent).any() and not np.asarray(hidden.W.value)[~mask].any()
        assert not np.any(hidden.bias.value) and np.array_equal(hidden.parameters["a"].value, a)
        assert 0 <= hidden.parameters["b"].value.min() <= hidden.parameters["b"].value.max() <= 2

    st.Trainer(net, bp.optim.AdamW(lr=0.5), toys.trials()).fit(8, callbacks=[check], progress=False)
    assert (np.asarray(hidden.V.value) == 0).sum() > (first["layers-0.V"] == 0).sum(), "no weight met its bound"
    assert np.isin(hidden.parameters["b"].value, (0, 2)).any()


class Fragile(st.Trainer):
    def loss(self, outputs, batch):
        # Finite, but with a NaN gradient where the target is 7.
        return super().loss(outputs, batch) + jnp.sqrt(jnp.where(batch.targets == 7, 0, 1) + 0 * outputs[0, :, 0])


def test_a_bad_update_is_skipped_whole_and_counted():
    good, bad = (X, Y, ONSET), (X, np.full(6, 7.0), ONSET)
    clean, rough = (Fragile(toys.Linear(), data=lambda b=b: b) for b in ([good, good], [good, bad, good]))
    clean.fit(1, progress=False)
    with pytest.warns(st.TrainingWarning, match="skipped in epoch 1"):
        history = rough.fit(1, progress=False)
    assert history.skipped_updates.tolist() == [1] and np.isfinite(history.batch_loss).all()
    toys.assert_same(toys.weights(rough.net), toys.weights(clean.net))


@pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
@pytest.mark.parametrize("epochs", [3, 200])
def test_lasting_trouble_names_the_variable(epochs):
    trainer = Fragile(toys.Linear(), data=st.Trials(X, np.full(6, 7.0)))
    with pytest.raises(st.DivergedError, match="of w"):
        trainer.fit(epochs, progress=False)
    assert len(trainer.history.batch_loss) <= 12
    toys.assert_same(toys.weights(trainer.net), toys.weights(toys.Linear()))


@pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
def test_exploding_weights_stay_finite():
    trainer = st.Trainer(toys.Linear(), toys.sgd(1e6), TRIALS)
    with pytest.raises(st.DivergedError):
        trainer.fit(100, progress=False)
    assert np.isfinite(trainer.net.w.value).all()


def test_stopping_rules_and_the_best_epoch():
    def fit(**options):
        trainer = st.Trainer(toys.Linear(), toys.sgd(0.05), TRIALS)
        return trainer, trainer.fit(30, progress=False, **options)

    _, free = fit()
    assert len(fit(tolerance=free.train_loss[4] * 1.0001)[1].train_loss) == 5
    assert len(fit(callbacks=[lambda trainer, row: row["epoch"] == 3])[1].train_loss) == 3
    halfway = st.Trials(X, 0.7 * X @ np.asarray(toys.Linear().w.value))  # Training passes these weights by.
    trainer, history = fit(validation=halfway, patience=4)
    assert 0 < history.val_loss.argmin() == len(history.val_loss) - 5
    assert trainer.evaluate(halfway)["loss"] == history.val_loss[-1]
    trainer.restore_best()
    assert trainer.evaluate(halfway)["loss"] == history.val_loss.min()


@pytest.mark.once
@pytest.mark.parametrize("opt", [lambda: bp.optim.Adam(lr=0.01), lambda: optax.sgd(1e-3)])
def test_a_bounded_parameter_steps_as_its_share_of_the_range_would(opt):
    class Slower(st.Trainer):  # The gradient of each tau is 0.01.
        def loss(self, outputs, batch):
            return jnp.full(batch.size, 0.01 * self.net.layers[0].parameters["tau"].value.sum())

    cell = st.LIF(tau=st.Parameter(20.0, bounds=(10.0, 60.0)))
    net = st.Stack(st.Spiking(3, 2, cell), backend="loop", calibrate=False)
    trainer = Slower(net, opt(), lr_scale={"*tau": 2})
    trainer.train(X, Y)
    of_share = 0.01 if isinstance(trainer.opt, bp.optim.Adam) else 1e-3 * (0.01 * 50)
    np.testing.assert_allclose(net.layers[0].parameters["tau"].value, 20 - 2 * 50 * of_share, rtol=1e-5)


@pytest.mark.once
def test_updates_that_share_a_call_equal_those_that_do_not(monkeypatch):
    def trained():
        opt = bp.optim.Adam(lr=bp.optim.StepLR(0.05, 1, 0.5))
        trainer = st.Trainer(toys.Linear(channels=5), opt, toys.trials(41), batch_size=2, by_length=True)
        return dict(trainer.fit(2, progress=False)) | toys.weights(trainer.net)

    shared = trained()
    monkeypatch.setattr(compiled, "_SMALL_WORK", 0)
    toys.assert_same(shared, trained(), 1e-5)
