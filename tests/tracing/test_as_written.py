"""Networks in the many forms that their authors give them, against their own library's run."""

import brainpy as bp
import brainpy.math as bm
import brainpy.state as bps
import brainstate
import braintools
import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from users_networks import LIF, NETWORKS, built

import snn_trainer as st

pytestmark = pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
once = pytest.mark.once
X = (np.random.default_rng(0).random((30, 4, 6)) < 0.3).astype(np.float32)
TRIALS = st.Trials(X, np.zeros((4, 2)), dt=1.0)


def assert_close(ours, theirs):
    assert np.ptp(theirs) > 0
    np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


def linear(inputs, size, scale, unit=1.0):
    values = np.abs(np.random.default_rng([inputs, size]).normal(0, scale, (inputs, size))).astype(np.float32)
    return brainstate.nn.Linear(inputs, size, w_init=jnp.asarray(values) * unit, b_init=None)


class Circuitry(brainstate.nn.Module):
    """Units, conductances, a refractory period and recurrence. A projection is met before its population."""

    def __init__(self):
        super().__init__()
        self.cells = bps.LIFRef(7, tau=8.0 * u.ms, tau_ref=2.0 * u.ms, spk_fun=braintools.surrogate.ReluGrad())
        self.afferent = bps.AlignPostProj(
            comm=linear(6, 7, 0.6, u.siemens),
            syn=bps.Expon.desc(7, tau=4.0 * u.ms),
            out=bps.COBA.desc(E=4.0 * u.mV),
            post=self.cells,
        )
        self.back = linear(7, 7, 0.5, u.mA)
        self.readout = bps.LeakyRateReadout(7, 2, tau=5.0 * u.ms)

    def update(self, t, x):
        self.afferent(x)
        spikes = self.cells(self.back(self.cells.get_spike()) + 0.2 * u.mA * u.math.sin(t / (3 * u.ms)))
        return {"spikes": spikes, "answer": self.readout(spikes)}


def in_brainstate(net, step, inputs=X):
    def timed(i, x):
        with brainstate.environ.context(i=i, t=i * u.ms):
            return step(i * u.ms, x)

    with brainstate.environ.context(dt=1.0 * u.ms, fit=False):
        brainstate.nn.init_all_states(net, batch_size=inputs.shape[1])
        return brainstate.transform.for_loop(timed, np.arange(len(inputs)), inputs)


def circuitry():
    brainstate.random.seed(0)
    with brainstate.environ.context(dt=1.0 * u.ms):
        return Circuitry()


def test_a_brainpy_state_network_is_fused_and_has_its_librarys_outputs_states_and_gradient():
    twin = circuitry()

    def step(t, x):
        return twin(t, x) | {"V": twin.cells.V.value / u.mV, "g": twin.afferent.syn.g.value / u.mS}

    expected = in_brainstate(twin, step)
    trainer = st.Trainer(circuitry(), toys.sgd(), TRIALS, output="answer", backend="native")
    recording = trainer.record(TRIALS, states=True)
    assert list(recording.spikes) == ["cells"]
    assert_close(recording.outputs, expected["answer"])
    assert_close(recording.spikes["cells"], expected["spikes"])
    assert_close(recording.voltages["cells"], expected["V"])
    assert_close(recording.states["afferent.syn.g"], expected["g"])

    weight = twin.back.weight
    gradient = brainstate.transform.grad(lambda: (in_brainstate(twin, step)["answer"] ** 2).mean(), weight)()
    trainer.fit(1, progress=False)
    assert_close(
        (weight.value["weight"] - trainer.net.back.weight.value["weight"]) / u.mA, u.get_mantissa(gradient["weight"])
    )


@once
def test_a_brainpy_state_network_is_calibrated_lesioned_costed_and_restored(tmp_path):
    trainer = st.Trainer(circuitry(), data=TRIALS, output="answer")
    trainer.calibrate(share=0.1)
    spikes = trainer.record(TRIALS).spikes["cells"]
    assert spikes.mean() == pytest.approx(0.1, rel=0.25)
    assert trainer.cost(TRIALS)["synaptic_operations"] == (7 * X.sum() + 7 * spikes[:-1].sum() + 2 * spikes.sum()) / 4
    with trainer.lesion("cells"):
        assert not trainer.predict(TRIALS).any()
    trainer.fit(1, run=tmp_path, progress=False)
    other = st.Trainer(circuitry(), output="answer")
    other.restore(tmp_path)
    np.testing.assert_array_equal(other.predict(TRIALS), trainer.predict(TRIALS))


class Pair(bp.DynamicalSystem):
    """Its state is made by its first reset, and it keeps a tally that nothing reads."""

    def __init__(self):
        super().__init__()
        self.into = bp.dnn.Dense(6, 2)
        self.tally = bm.Variable(jnp.zeros(()))

    def reset_state(self, batch_size):
        self.h = bm.Variable(jnp.zeros((batch_size, 2)))

    def update(self, t, x):
        self.h.value = 0.5 * self.h + self.into(x)
        self.tally += self.h.sum()
        return t * self.h.value, jax.nn.softmax(self.h.value)


@once
def test_output_chooses_among_results_and_states():
    net = built(Pair)
    h = np.stack([sum(0.5 ** (t - s) * X[s] for s in range(t + 1)) for t in range(30)]) @ np.asarray(net.into.W.value)
    expected = {0: np.arange(30)[:, None, None] * h, -1: jax.nn.softmax(h), "h": h}
    for output, values in expected.items():
        assert_close(st.Trainer(net, output=output, backend="native").predict(TRIALS), values)
    with pytest.raises(st.InputError, match=r"returns a tuple with \[0, 1\].*output=0"):
        st.Trainer(net).predict(TRIALS)
    with pytest.raises(st.InputError, match="names its outputs itself"):
        st.Trainer(toys.stack(), output=0)
    trainer = st.Trainer(net, output=0, backend="loop")
    with trainer.lesion("h", [1], window=st.last(10)):
        silenced = trainer.record(TRIALS, states=True)
    kept = 1 - (np.arange(30) >= 20)[:, None, None] * np.array([0, 1])
    assert_close(silenced.outputs, expected[0] * kept)
    assert_close(silenced.states["h"], h * kept)


@once
def test_images_reach_a_network_in_the_layout_that_it_takes():
    net = built(lambda: bp.Sequential(bp.dnn.Conv2d(2, 3, 3), bp.dnn.Flatten(), bp.dnn.Dense(4 * 5 * 3, 2)))
    images = np.random.default_rng(0).random((3, 4, 4, 5, 2), np.float32)
    expected = np.stack([net(x) for x in images])
    assert_close(st.Trainer(net, backend="loop").predict(st.Trials(images)), expected)
    trainer = st.Trainer(net, backend="native")
    assert_close(trainer.predict(st.Trials(images.transpose(0, 1, 4, 2, 3))), expected)
    assert_close(trainer.stream()(images[0].transpose(0, 3, 1, 2)), expected[0])
    with pytest.raises(st.InputError, match=r"fails on inputs of shape \(\d+, 40\).*image_shape"):
        st.Trainer(net, backend="loop").predict(st.Trials(images.reshape(3, 4, 40)))


def test_a_first_state_is_trained():
    net = built(
        lambda: bp.Sequential(rnn=bp.dyn.RNNCell(6, 3, train_state=True, activation="tanh"), out=bp.dnn.Dense(3, 2))
    )
    trainer = st.Trainer(net, toys.sgd(), st.Trials(X[:1], np.ones((4, 2))), backend="loop")

    def loss(first):
        h = jnp.tanh(X[0] @ net.rnn.Wi.value + first @ net.rnn.Wh.value + net.rnn.b.value)
        return ((net.out(h) - 1) ** 2).mean()

    gradient = jax.grad(loss)(jnp.zeros(3))
    trainer.fit(1, progress=False)
    assert_close(net.rnn.state2train.value, -gradient)
    assert trainer.evaluate(trainer.data)["loss"] == pytest.approx(float(loss(net.rnn.state2train.value)), rel=1e-4)
    assert list(trainer.record(trainer.data, states=True).states) == ["rnn.state"]


class ForOneTrial(brainstate.nn.Module):
    def __init__(self):
        super().__init__()
        self.into = linear(6, 3, 1.0)

    def init_state(self):
        self.h = brainstate.HiddenState(jnp.zeros(3))

    def update(self, x):
        self.h.value = self.into(x) + 0.5 * (self.h.value - self.h.value.mean())
        return self.h.value[:2]


class OnlyInit(ForOneTrial):
    def init_state(self, batch_size=None, **_):
        self.h = brainstate.HiddenState(jnp.zeros((batch_size, 3)))

    def update(self, x):
        self.h.value = self.into(x) + 0.5 * (self.h.value - self.h.value.mean(1, keepdims=True))
        return self.h.value[:, :2]


@pytest.mark.parametrize("kind", [OnlyInit, ForOneTrial])
def test_a_module_needs_neither_a_reset_nor_a_batch_axis(kind):
    twin = OnlyInit()
    expected = in_brainstate(twin, lambda _, x: twin(x))
    trainer = st.Trainer(kind(), backend="native")
    for trials in (slice(4), slice(1, 3)):
        assert_close(trainer.predict(TRIALS[trials]), expected[:, trials])
        st.Trainer(trainer.net)  # It makes the states anew.


def test_a_module_with_a_prefetched_delay_equals_its_run_on_one_trial():
    class Late(brainstate.nn.Module):
        def __init__(self):
            super().__init__()
            self.into = linear(6, 2, 3.0, u.mA)
            self.cells = bps.LIF(2)
            self.earlier = self.cells.prefetch_delay("V", 2 * u.ms)

        def update(self, x):
            self.cells(self.into(x))
            return self.earlier() / u.mV

    with brainstate.environ.context(dt=1.0 * u.ms, t=0.0 * u.ms):
        net, twin = Late(), Late()
        brainstate.nn.init_all_states(twin)
        expected = brainstate.transform.for_loop(twin, X[:, 2])
    assert_close(st.Trainer(net, data=TRIALS).predict(TRIALS)[:, 2], expected)


@once
def test_an_input_can_be_given_a_unit():
    def make():
        with brainstate.environ.context(dt=1.0 * u.ms):
            return brainstate.nn.Sequential(bps.LIF(6, R=3 * u.ohm), linear(6, 2, 1.0))

    twin = make()
    with pytest.raises(st.InputError, match="input_unit=u.mA"):
        st.Trainer(make(), backend="loop").predict(TRIALS)
    outputs = st.Trainer(make(), backend="loop", input_unit=u.mA).predict(TRIALS)
    assert_close(outputs, in_brainstate(twin, lambda _, x: twin(x * u.mA)))


@once
def test_noise_that_all_trials_share_is_fused_and_stays_shared():
    class Shared(toys.Linear):
        def update(self, x):
            return super().update(x) + bm.as_jax(bm.random.randn(2))

    fused, plain = (st.Trainer(Shared(2, 6), backend=name).predict(TRIALS, seed=2) for name in ("native", "loop"))
    assert_close(fused, plain)
    noise = fused - X @ np.asarray(Shared(2, 6).w.value)
    assert np.ptp(noise, axis=1).max() < 1e-5 and noise.std() == pytest.approx(1, abs=0.3)


@once
def test_two_batches_that_pass_through_one_layer_are_fused():
    class Stacked(toys.Linear):
        def update(self, shared, x):
            first, second = jnp.split(jnp.tanh(super().update(jnp.concatenate([x, 1 - x]))), 2)
            return first * second

    weights = np.asarray(Stacked(2, 6).w.value)
    outputs = st.Trainer(Stacked(2, 6), backend="native").predict(TRIALS)
    assert_close(outputs, np.tanh(X @ weights) * np.tanh((1 - X) @ weights))


@once
def test_layers_have_the_names_that_they_were_given():
    net = built(lambda: bp.Sequential(bp.dnn.Dense(6, 2), bp.dyn.Lif(2, **LIF), motor=bp.dyn.Lif(2, **LIF)))
    recording = st.Trainer(net, backend="loop").record(TRIALS, states=True)
    assert list(recording.spikes) == ["children.1", "motor"] and "motor.V" in recording.states
    merged = st.Trainer(built(NETWORKS["conductances"]), backend="loop")
    assert "projections.0.syn.g" in merged.record(st.Trials(np.ones((2, 1, 8)), dt=1.0), states=True).states


@once
def test_a_step_that_cannot_run_gets_one_message():
    class Whole(toys.Linear):
        def update(self, xs, targets):
            return xs

    class Autonomous(toys.Linear):
        def update(self):
            return self.w.value

    with pytest.raises(st.InputError, match=r"update\(xs, targets\) must take one step"):
        st.Trainer(Whole())
    with pytest.raises(st.InputError, match="would ignore these trials"):
        st.Trainer(Autonomous(), data=TRIALS)
    with pytest.raises(st.InputError, match=r"fails on inputs of shape \(\d+, 6\) at .*toys.py, line \d+: TypeError"):
        st.Trainer(toys.Linear(), backend="loop").predict(TRIALS)


class Scaled(bp.DynamicalSystem):
    """Its gradient is scaled by its last output, which the backward rule is given, or else looks up."""

    def __init__(self, looks_up):
        super().__init__()
        self.w = bm.TrainVar(jnp.full((6, 2), 0.1))
        self.reset_state(1)

        def backward(kept, gradient):
            return gradient * (self.last.value if looks_up else kept), None

        self.send = jax.custom_vjp(lambda y, last: y)
        self.send.defvjp(lambda y, last: (y, last), backward)

    def reset_state(self, batch_size=None):
        self.last = bm.Variable(jnp.ones((batch_size, 2)), batch_axis=0)

    def update(self, x):
        self.last.value = self.send(x @ self.w.value, self.last.value)
        return self.last.value


@once
def test_a_backward_rule_must_be_given_the_state_that_it_reads():
    trainer = st.Trainer(built(lambda: Scaled(looks_up=True)), data=TRIALS, backend="loop")
    assert_close(trainer.predict(TRIALS), X @ np.full((6, 2), 0.1))
    with pytest.raises(st.InputError, match="backward rule .* reads one of its states"):
        trainer.fit(1, progress=False)
    losses = st.Trainer(built(lambda: Scaled(looks_up=False)), data=TRIALS).fit(3, progress=False).batch_loss
    assert losses[-1] < losses[0]


@once
def test_large_convolutions_are_checked_and_fused():
    net = built(lambda: bp.Sequential(bp.dnn.Conv2d(32, 32, 3), bp.dnn.Flatten(), bp.dnn.Dense(32 * 14 * 14, 2)))
    images = np.random.default_rng(0).random((2, 2, 14, 14, 32), np.float32)
    with bm.training_environment():
        expected = np.stack([net(bm.asarray(x)) for x in images])
    trials = st.Trials(images.transpose(0, 1, 4, 2, 3), dt=1.0)
    assert_close(st.Trainer(net, backend="native").predict(trials), expected)
