"""Users' own networks."""

import brainpy as bp
import brainpy.math as bm
import brainstate
import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys

import snn_trainer as st
from snn_trainer.model.drivers import driver_for
from snn_trainer.networks.mode import Mode
from snn_trainer.trials.access import make_batch


def lif(size):
    return bp.dyn.Lif(size, V_rest=0.0, V_reset=0.0, V_th=1.0, tau=5.0, spk_fun=bm.surrogate.Arctan())


def dense(inputs, size, scale=1.0):
    return bp.dnn.Dense(
        inputs, size, W_initializer=jnp.asarray(np.random.default_rng(0).normal(0.3, 1, (inputs, size)) * scale)
    )


class Recurrent(bp.DynamicalSystem):
    """A delayed projection, dropout, and layers in a Sequential."""

    def __init__(self):
        super().__init__()
        self.into, self.neurons = dense(5, 8, 4.0), lif(8)
        self.feedback = bp.dyn.FullProjAlignPostMg(
            self.neurons, 2.0, dense(8, 8, 0.3), bp.dyn.Expon.desc(8, tau=3.0), bp.dyn.CUBA.desc(), self.neurons
        )
        self.out = bp.Sequential(bp.dnn.Dropout(0.8), dense(8, 1, 0.1), bp.dyn.Leaky(1, tau=4.0))

    def update(self, x):
        self.feedback()
        return self.out(self.neurons(self.into(x)))


def built(kind, *args):
    with bm.training_environment(dt=1.0):
        return kind(*args)


def test_delays_projections_and_dropout_train_with_one_compile():
    trials = toys.trials(9)
    trainer = st.Trainer(built(Recurrent), bp.optim.Adam(lr=0.02), trials, batch_size=4)
    first, key = toys.weights(trainer.net), bm.random.DEFAULT.value
    trainer.opt.lr.step_epoch()
    assert trainer.backend == "native"
    with toys.compiles() as seen:
        history = trainer.fit(15, progress=False)
    assert len(seen) == 1 and bm.random.DEFAULT.value is key and bm.get_dt() == 0.1
    assert history.train_loss[-1] < 0.7 * history.train_loss[0] and history.rate_hz.min() > 10
    assert all((first[name] != value).any() for name, value in toys.weights(trainer.net).items())
    together = trainer.predict(trials)
    for i in (0, 5, 8):
        np.testing.assert_allclose(trainer.predict(trials[i])[:, 0], together[:, i], atol=1e-6)
    assert trainer.record(trials).spikes["neurons"].shape == (20, 9, 8)


def test_rematerialising_gives_the_same_gradient():
    def gradient(**options):
        trainer = st.Trainer(built(Recurrent), toys.sgd(), toys.trials(), backend="loop", **options)
        return dict(enumerate(toys.gradient(trainer)[1].values()))

    plain = gradient()
    toys.assert_same(gradient(remat=6), plain, 1e-5)
    assert not np.allclose(gradient(truncate=6)[0], plain[0], atol=1e-4)


def test_an_impulse_at_the_last_step_never_reaches_the_next_batch():
    class Delayed(toys.Linear):
        def __init__(self):
            super().__init__(channels=1)
            self.x = bm.Variable(jnp.zeros((1, 1)), batch_axis=0)
            self.register_local_delay("x", "late", delay_time=2.0)

        def reset_state(self, size):
            self.x.value = jnp.zeros((size, 1))

        def update(self, x):
            self.x.value = x
            return self.get_local_delay("x", "late") * self.w.value

    impulses = np.zeros((6, 4, 1))
    impulses[[0, 5]] = 1
    outputs = st.Trainer(built(Delayed), batch_size=2).predict(st.Trials(impulses, dt=1.0))
    assert np.array_equal(outputs[..., 0] != 0, np.tile(np.arange(6)[:, None] == 2, 4))


def test_dropout_is_on_in_training_only():
    inputs, targets, _ = toys.batch()
    trainer = st.Trainer(built(lambda: bp.Sequential(bp.dnn.Dropout(0.5), toys.Linear())), toys.sgd(0.0))
    exact = ((inputs @ np.asarray(toys.Linear().w.value) - targets[:, None]) ** 2).mean()
    assert trainer.evaluate(st.Trials(inputs, targets))["loss"] == pytest.approx(exact)
    losses = [trainer.train(inputs, targets) for _ in range(3)]
    assert len({round(loss, 4) for loss in [exact, *losses]}) == 4


def test_the_step_of_a_training_environment_is_remembered():
    with bm.training_environment(dt=2.0):
        trainer = st.Trainer(bp.Sequential(toys.Linear(channels=1), bp.dyn.Leaky(1, tau=4.0)))
    outputs = trainer.predict(st.Trials(np.array([1.0, 0.0]).reshape(2, 1, 1))).ravel()
    assert outputs[1] / outputs[0] == pytest.approx(np.exp(-2 / 4), rel=1e-5)
    with pytest.raises(st.InputError, match="dt=1 ms.*dt=2 ms"):
        trainer.predict(st.Trials(np.ones((2, 1, 1)), dt=1.0))


def test_running_statistics_are_saved_and_evaluation_leaves_them_alone(tmp_path):
    class Normalised(toys.Linear):
        def __init__(self):
            super().__init__()
            self.norm = bp.dnn.BatchNorm1d(3)

        def update(self, x):
            return super().update(self.norm(x[:, None])[:, 0])

    inputs, targets, _ = toys.batch()
    trials = st.Trials(inputs + 5, targets)
    trainer, other = (st.Trainer(built(Normalised), data=trials, backend="loop") for _ in range(2))
    trainer.fit(3, run=tmp_path, progress=False)
    mean, scores = np.array(trainer.net.norm.running_mean.value), trainer.evaluate(trials)
    assert mean.min() > 1 and np.array_equal(trainer.net.norm.running_mean.value, mean)
    other.restore(tmp_path)
    assert other.evaluate(trials) == scores


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_a_neuron_trains_under_any_integrator(method):
    def losses(backend):
        neurons = built(lambda: bp.dyn.Lif(4, V_rest=0.0, V_reset=0.0, V_th=1.0, method=method))
        trainer = st.Trainer(built(lambda: bp.Sequential(dense(5, 4, 4.0), neurons, dense(4, 1))), backend=backend)
        return [trainer.train(trials.inputs, trials.targets) for _ in range(3)]

    trials = toys.trials()
    fused = losses("native")
    assert len(set(fused)) == 3
    np.testing.assert_allclose(fused, losses("loop"), rtol=1e-4)


def test_a_changed_threshold_takes_effect():
    trials, net = toys.trials(), built(lambda: bp.Sequential(dense(5, 4, 4.0), lif(4)))
    trainer = st.Trainer(net)
    assert trainer.predict(trials).any()
    net[1].V_th = 1e6
    assert not trainer.predict(trials).any()


def test_paths_do_not_depend_on_what_was_built_before():
    first, second = (list(driver_for(built(Recurrent)).variables) for _ in range(2))
    assert first == second and {"into.W", "feedback.comm.W", "out.children.1.W"} <= set(first)


class Listed(toys.Linear):
    def __init__(self):
        super().__init__()
        self.more = [dense(3, 3)]


class Forgetful(toys.Linear):
    def __init__(self, batch_axis):
        super().__init__()
        self.v = bm.Variable(jnp.zeros((6, 1)), batch_axis=batch_axis)

    def update(self, x):
        self.v.value += super().update(x)
        return self.v.value


@pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bp.Sequential(dense(3, 2), lif(2)), "training_environment"),
        (lambda: bp.Sequential(dense(3, 2)), "no train vars"),
        (lambda: bp.Sequential(toys.Linear(), lif(1)), r"children.1 \(Lif\) was built outside training mode"),
        (lambda: built(Listed), r"net.more.0.W is held in a plain list"),
        (lambda: Forgetful(0), "reset_state"),
        (lambda: len, "must be a Stack"),
    ],
)
def test_networks_that_would_fail_silently_are_refused(make, message):
    with pytest.raises(st.InputError, match=message):
        st.Trainer(make())


def test_state_that_is_never_reset_is_refused():
    with pytest.raises(st.InputError, match="net.v changes"):
        st.Trainer(Forgetful(None), backend="loop").train(*toys.batch())


def test_a_nan_gradient_under_a_finite_loss_never_reaches_the_weights():
    net = built(lambda: bp.Sequential(dense(5, 4, 500.0), bp.dyn.ExpIF(4), dense(4, 1)))
    trainer = st.Trainer(net, data=toys.trials(), backend="loop")
    with pytest.raises(st.DivergedError, match=r"children\.0\.W"), pytest.warns(st.TrainingWarning):
        trainer.fit(20, progress=False)
    assert all(np.isfinite(value).all() for value in toys.weights(net).values())


class Module(brainstate.nn.Module):
    def __init__(self):
        super().__init__()
        self.into = brainstate.nn.Linear(5, 8, w_init=jnp.asarray(np.random.default_rng(0).normal(2, 4, (5, 8))))
        self.neurons = bp.state.LIF(8, tau=5.0 * u.ms, V_th=1.0 * u.mV, V_rest=0.0 * u.mV, V_reset=0.0 * u.mV)
        self.out = brainstate.nn.Linear(8, 1, w_init=jnp.full((8, 1), 0.1))

    def update(self, x):
        return self.out(self.neurons(self.into(x) * u.mA))


def test_a_brainpy_state_network_trains_in_place(tmp_path):
    trials, net = toys.trials(9), Module()
    trainer = st.Trainer(net, bp.optim.Adam(lr=0.03), trials, batch_size=4)
    first = np.array(net.into.weight.value["weight"])
    history = trainer.fit(15, run=tmp_path, progress=False)
    assert history.train_loss[-1] < history.train_loss[0] and history.rate_hz.min() > 10
    assert (net.into.weight.value["weight"] != first).any()

    with brainstate.environ.context(dt=1.0 * u.ms):
        brainstate.nn.reset_all_states(net, batch_size=1)
        by_hand = brainstate.transform.for_loop(net, jnp.asarray(trials[0].inputs, jnp.float32))
    other = st.Trainer(Module())
    other.restore(tmp_path)
    np.testing.assert_allclose(other.predict(trials[0]), by_hand, atol=1e-5)


def test_a_users_products_are_as_exact_as_ours_on_any_device():
    """Otherwise a GPU would round them to TF32, and the trial run would refuse a sound network."""
    trials = toys.trials()
    driver = st.Trainer(toys.Linear(channels=5), data=trials, backend="loop").driver
    batch = make_batch(trials, [0], size=1, steps=trials.steps)
    program = str(jax.make_jaxpr(lambda: driver.run(batch, Mode()).outputs)())
    assert program.count("precision=(Precision.HIGHEST") == program.count("dot_general") > 0
