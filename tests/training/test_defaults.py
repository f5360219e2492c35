"""Cases that would pass in silence: each gives the right result, or a refusal that names the cause."""

import brainpy as bp
import brainpy.math as bm
import brainstate
import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from users_networks import ByHand, built, in_plain_brainpy

import snn_trainer as st

pytestmark = pytest.mark.filterwarnings("ignore:.*constant guess")
once = pytest.mark.once
EIGHT = st.Trials(np.random.default_rng(0).random((12, 4, 8)) < 0.4, np.zeros((4, 2)), dt=1.0)


def test_optax_accumulates_over_several_batches():
    first, second = toys.batch(seed=0), toys.batch(seed=1)
    slopes = [toys.gradient(st.Trainer(toys.Linear(), toys.sgd(), lambda b=b: [b]))[1]["w"] for b in (first, second)]
    net = toys.Linear()
    start = np.array(net.w.value)
    trainer = st.Trainer(net, optax.MultiSteps(optax.sgd(0.1), 2))
    trainer.train(*first)
    np.testing.assert_array_equal(net.w.value, start)
    trainer.train(*second)
    np.testing.assert_allclose(net.w.value, start - 0.1 * np.mean(slopes, 0), rtol=1e-5)


def test_optax_is_given_the_loss_and_one_that_needs_more_is_refused():
    by_loss = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda grads, state, _, *, value: (jax.tree.map(lambda g: 0 * g + value, grads), state)
    )
    net = toys.Linear()
    start = np.array(net.w.value)
    loss = st.Trainer(net, by_loss).train(*toys.batch())
    np.testing.assert_allclose(net.w.value, start + loss, rtol=1e-6)
    with pytest.raises(st.InputError, match="line search"):
        st.Trainer(toys.Linear(), optax.lbfgs())


def test_a_network_runs_at_the_step_that_it_was_built_with_whatever_brainpy_is_set_to():
    net = built(lambda: bp.Sequential(bp.dnn.Dense(8, 2), bp.dyn.Leaky(2, tau=9.0)), dt=4.0)
    inputs = EIGHT.inputs.astype(np.float32)
    with bm.environment(dt=1.0):
        outputs = st.Trainer(net, backend="loop").predict(st.Trials(inputs, dt=4.0))
    np.testing.assert_allclose(outputs, in_plain_brainpy(net, inputs, np.ones((12, 4, 2)), dt=4.0)[0], atol=1e-6)


class Late(brainstate.nn.Module):
    def __init__(self, dt):
        super().__init__()
        self.gain = brainstate.ParamState(jnp.ones(1))
        with brainstate.environ.context(dt=dt * u.ms):
            self.line = brainstate.nn.Delay(jax.ShapeDtypeStruct((1,), jnp.float32), time=4.0 * u.ms)
            self.line.register_entry("out", 4.0 * u.ms)

    def update(self, x):
        self.line(x * self.gain.value)
        return self.line.at("out")


def test_a_brainstate_delay_lasts_its_time_or_is_refused():
    pulse = st.Trials(np.eye(9)[:, :1, None], dt=2.0)
    assert st.Trainer(Late(2.0), backend="loop").predict(pulse).argmax() == 2
    with pytest.raises(st.InputError, match=r"4 ms in net.line .* built for dt=0.5 ms, and would last 16 ms"):
        st.Trainer(Late(0.5), backend="loop").predict(pulse)


@once
def test_a_refractory_period_has_brainpys_own_steps_at_its_default_dt():
    def make():
        drive = bp.dnn.Dense(1, 4, W_initializer=bp.init.Constant(900.0))
        return bp.Sequential(drive, bp.dyn.LifRef(4, V_reset=0.0, V_th=1.0, tau_ref=1.5, spk_reset="hard"))

    net, inputs = built(make, dt=0.1), np.ones((2000, 2, 1), np.float32)
    fused = st.Trainer(net, backend="native").predict(st.Trials(inputs, dt=0.1))
    np.testing.assert_array_equal(fused, in_plain_brainpy(net, inputs, np.ones((2000, 2, 4)), dt=0.1)[0])


@once
@pytest.mark.parametrize("backend", ["loop", "native"])
def test_exponential_euler_has_its_true_gradient_near_a_fixed_point(backend):
    """BrainPy divides exp(x) - 1 by a tiny x there, and its own derivative of that is rounding error."""

    class Tiny(toys.Linear):
        def update(self, x):
            return bm.exprel(1e-4 * super().update(x))

    trials = st.Trials(np.ones((1, 1, 3)), [0.0])
    _, gradient = toys.gradient(st.Trainer(Tiny(), toys.sgd(), trials, backend=backend))
    np.testing.assert_allclose(gradient["w"], 2 * 0.5 * 1e-4, rtol=5e-3)


@once
def test_an_integer_that_would_wrap_round_keeps_a_network_off_the_kernels():
    class Phased(ByHand):
        states = ByHand.states | {"phase": ((1,), np.uint8(0))}

        def update(self, x):
            self.phase.value = self.phase.value + 1
            return super().update(x) * (self.phase.value < 20)

    with pytest.raises(st.InputError, match=r"'add' at .* is in uint8, and may leave the range"):
        st.Trainer(built(Phased), data=EIGHT, backend="native")


@once
def test_dales_law_on_a_layer_in_a_users_network_holds_or_is_refused():
    def make():
        return bp.Sequential(cells=st.Spiking(8, 6, recurrent=True, excitatory=0.5), out=bp.dnn.Dense(6, 2))

    with pytest.raises(st.InputError, match=r'signs=\{"children.out.W": net.cells.signs\}'):
        st.Trainer(built(make), data=EIGHT, backend="loop", signs={"children.cells.W": 1}).fit(1)
    net = built(make)
    st.Trainer(net, data=EIGHT, backend="loop", signs={"children.out.W": net["cells"].signs}).train(
        *toys.batch(channels=8)[:1], np.ones((6, 2))
    )
    assert (net["out"].W.value * net["cells"].signs[:, None] >= 0).all()


@once
def test_outputs_that_never_fire_are_no_answer():
    inputs = np.zeros((6, 4, 2))
    inputs[:, 3, 0] = 9
    trials = st.Trials(inputs, [0, 0, 1, 0])
    net = st.Stack(st.Spiking(2, 2, st.LIF(tau=2.0), weights=np.eye(2)), backend="loop")
    for pool in ("count", "first_spike", "mean"):
        trainer = st.Classifier(net, pool=pool)
        assert trainer.classify(trials).tolist() == [-1, -1, -1, 0]
        assert trainer.evaluate(trials)["accuracy"] == 0.25
    axes = st.plots.confusion(trainer.record(trials)).axes[0]
    assert axes.get_title() == "25.0 % of 4 trials correct" and axes.get_xticklabels()[-1].get_text() == "none"


@once
def test_a_spike_time_outside_the_window_is_refused():
    class Timed(st.Trainer):
        def loss(self, outputs, batch):
            return st.losses.spike_time_error(outputs, batch.targets, self.window.mask(batch), tau=3.0, dt=1.0)

    with pytest.raises(st.InputError, match="outside its trial's window"):
        st.losses.spike_time_error(np.zeros((5, 1, 1)), [[5.0]], np.ones((5, 1), bool), tau=3.0, dt=1.0)
    trials = st.Trials(np.ones((10, 3, 2)), [[2.0], [7.0], [-1.0]], onsets=[0, 4, 0], dt=1.0)
    trainer = Timed(st.Stack(st.Spiking(2, 1, st.LIF()), backend="loop"), data=trials)
    before = toys.weights(trainer.net)
    for call in (lambda: trainer.fit(3), lambda: trainer.evaluate(trials)):
        with pytest.raises(st.InputError, match="outside its trial's window"):
            call()
    toys.assert_same(toys.weights(trainer.net), before)
    assert np.isfinite(trainer.evaluate(trials[[0, 2]])["loss"])


class DataSet:
    def __init__(self, trials):
        self.trials = trials

    def __len__(self):
        return len(self.trials)

    def __getitem__(self, index):
        return self.trials.inputs[: self.trials.lengths[index], index], self.trials.targets[index]


@once
@pytest.mark.parametrize("source", [DataSet, lambda trials: lambda: [trials[:25], trials[25:]]])
def test_every_call_takes_what_fit_takes(source):
    trials = toys.trials(40, classes=2).replace(onsets=None)
    data = source(trials)
    trainer = st.Classifier(toys.stack(2))
    trainer.check(data)
    trainer.calibrate(data)
    for call in (trainer.predict, trainer.classify, trainer.input_gradients, lambda x: trainer.record(x).outputs):
        np.testing.assert_array_equal(call(data), call(trials))
    folds = [st.crossvalidate(x, trainer=trainer, folds=2, epochs=1, progress=False) for x in (data, trials)]
    np.testing.assert_array_equal(folds[0].recording.outputs, folds[1].recording.outputs)
    assert trainer.cost(data) == trainer.cost(trials)
    assert trainer.evaluate(data, by=trials.targets) == trainer.evaluate(trials, by=trials.targets)
