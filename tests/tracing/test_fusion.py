"""Users' own networks on the fused kernels: the same results as in plain BrainPy, or the loop and a reason."""

import re

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from users_networks import INPUTS, LIF, NETWORKS, SPIKE, ByHand, Projected, built, conductances, dense, in_plain_brainpy

import snn_trainer as st
from snn_trainer.batch import Batch
from snn_trainer.circuit.terms import Dense
from snn_trainer.model.drivers import driver_for
from snn_trainer.networks.mode import Mode

once = pytest.mark.once
STEPS = 30
SPIKES = (np.random.default_rng(0).random((STEPS, 4, INPUTS)) < 0.3).astype(np.float32)
TRIALS = st.Trials(SPIKES, np.zeros((4, 2)), lengths=[30, 21, 30, 9], dt=1.0)
WEIGHTING = np.random.default_rng(1).normal(size=(STEPS, 4, 5)).astype(np.float32)


def assert_close(ours, theirs, name="", tolerance=2e-4):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max() + 1e-7, err_msg=name)


def outputs_and_gradients(driver):
    def score():
        outputs = driver.run(Batch(SPIKES, None, np.full(4, STEPS), {}), Mode()).outputs
        return (outputs * WEIGHTING[..., : outputs.shape[-1]]).sum(), outputs

    driver.accept_dt(1.0)
    gradients, outputs = bm.jit(bm.grad(score, grad_vars=driver.trained, has_aux=True))()
    return outputs, gradients


@pytest.mark.parametrize(
    "name", [name if name in ("conductances", "counting") else pytest.param(name, marks=once) for name in NETWORKS]
)
def test_a_fused_network_agrees_with_plain_brainpy(name):
    net = built(NETWORKS[name])
    outputs, gradients = outputs_and_gradients(driver_for(net, "native"))
    expected, expected_gradients = in_plain_brainpy(net, SPIKES, WEIGHTING)
    assert np.ptp(expected, axis=1).any(), "The input never reaches the output."
    assert_close(outputs, expected)
    for path, gradient in expected_gradients.items():
        assert np.any(gradient), path
        # The upswing of an Izhikevich neuron magnifies rounding.
        assert_close(gradients[path], gradient, path, 5e-3 if name == "rk4" else 2e-4)


@once
def test_each_population_is_one_block_whose_products_read_spikes_from_delay_lines():
    trainer = st.Trainer(built(lambda: Projected(conductances)), data=TRIALS)
    circuit = trainer.driver.circuit(Mode())
    reads = {
        block.outputs: {(t.source, t.delay) for t in block.terms() if isinstance(t, Dense)} for block in circuit.blocks
    }
    assert reads == {("a",): {("input", 0), ("b", 1), ("a", 1)}, ("b",): {("a", 3)}, ("output",): {("b", 0)}}


class Noisy(ByHand):
    def __init__(self):
        super().__init__()
        self.dropout = bp.dnn.Dropout(0.7)
        self.generator = bm.random.RandomState(3)

    def reset_state(self, batch_size=1, **_):
        super().reset_state(batch_size)
        self.v.value = bm.random.uniform(0.0, 0.9, (batch_size, 6))

    def update(self, x):
        noise = self.generator.normal(0.0, 0.3, size=(len(x), 6))
        return self.dropout(self.fire(x @ self.W.value + noise)) @ self.O.value


@pytest.fixture(scope="module")
def noisy():
    return {
        backend: st.Trainer(built(Noisy), toys.sgd(0.01), TRIALS, backend=backend) for backend in ("native", "loop")
    }


def test_draws_and_updates_are_the_same_on_both_back_ends(noisy):
    native, loop = (trainer.fit(2, progress=False).batch_loss for trainer in noisy.values())
    assert [trainer.backend for trainer in noisy.values()] == ["native", "loop"]
    assert_close(native, loop)
    toys.assert_same(*(toys.weights(trainer.net) for trainer in noisy.values()), 1e-4)


@once
def test_records_and_lesions_are_the_same_on_both_back_ends(noisy):
    records = []
    for trainer in noisy.values():
        with trainer.lesion("net", neurons=[0, 4]):
            records.append(trainer.record(TRIALS, noise=True, seed=5))
    native, loop = records
    spikes = np.asarray(native.spikes["net"], np.float32)
    assert np.array_equal(spikes.any((0, 1)), [False, True, True, True, False, True])
    assert np.array_equal(spikes, loop.spikes["net"]) and not spikes[9:, 3].any()
    assert_close(native.voltages["net"], loop.voltages["net"])
    assert_close(native.outputs, spikes @ np.asarray(noisy["native"].net.O.value))


class Background(toys.Linear):
    """Returns its draws."""

    def update(self, x):
        shape = (len(x), 1)
        draws = [bm.random.normal(2.0, 3.0, shape), bm.random.bernoulli(0.2, shape), bm.random.poisson(4.0, shape)]
        return jnp.concatenate([0 * super().update(x), *map(bm.as_jax, draws)], axis=1)


def test_every_trial_has_its_own_draws_and_they_follow_the_seed():
    trials = st.Trials(np.zeros((100, 40, 3)), dt=1.0)
    trainer = st.Trainer(Background(), batch_size=4, backend="loop")
    draws = trainer.predict(trials)[..., 1:]
    np.testing.assert_allclose(draws.mean((0, 1)), [2, 0.2, 4], rtol=0.08)
    np.testing.assert_allclose(draws.var((0, 1)), [9, 0.16, 4], rtol=0.08)
    assert all(len(np.unique(kind, axis=0)) == 40 for kind in draws.T)
    assert np.array_equal(trainer.predict(trials, noise=True, seed=1), trainer.predict(trials, noise=True, seed=1))
    assert not np.array_equal(trainer.predict(trials, noise=True, seed=1)[..., 1:], draws)


@once
def test_a_resumed_run_repeats_the_draws_of_a_generator_of_the_networks_own(tmp_path):
    whole, first, second = (st.Trainer(built(Noisy), data=TRIALS, backend="loop") for _ in range(3))
    whole.fit(3, progress=False)
    first.fit(1, run=tmp_path, progress=False)
    second.fit(3, run=tmp_path, resume=True, progress=False)
    toys.assert_same(toys.weights(second.net), toys.weights(whole.net))


class Sorting(ByHand):
    def update(self, x):
        return jnp.sort(super().update(x), axis=1)  # The line to name.


class Centred(ByHand):
    def update(self, x):
        return super().update(x - x.sum(0))  # The line to name.


class Plastic(ByHand):
    def update(self, x):
        return super().update(x) @ (self.O.value[:2] * (1 + bp.share["t"]))  # The line to name.


class Counts(ByHand):
    def update(self, x):
        return super().update(x + bm.random.poisson(2.0, x.shape))  # The line to name.


@jax.custom_vjp
def clipping(x):
    return x


clipping.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


class Clipped(ByHand):
    def update(self, x):
        return clipping(super().update(x))  # The line to name.


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Sorting, "'sort'"),
        (Centred, "'reduce_sum'.* sums over trials"),
        (Plastic, "'dot_general'.* weights that change"),
        (Counts, "a kind of draw that is not fused|has no fused form"),
        (Clipped, "'custom_vjp_call'"),
    ],
)
def test_what_cannot_be_fused_is_named_with_its_line(kind, cause):
    with pytest.raises(st.InputError, match=cause) as refusal:
        st.Trainer(built(kind), data=TRIALS, backend="native")
    line = re.search(r"test_fusion.py, line (\d+)", str(refusal.value))[1]
    assert int(line) == kind.update.__code__.co_firstlineno + 1


@once
def test_it_then_runs_on_the_loop_with_one_warning():
    with pytest.warns(st.TrainingWarning) as caught:
        trainer = st.Trainer(built(Sorting), data=TRIALS)
        trainer.fit(1, progress=False)
        outputs = trainer.predict(TRIALS)
    assert trainer.backend == "loop" and sum("cannot be fused" in str(w.message) for w in caught) == 1
    assert_close(outputs[:, 0], in_plain_brainpy(trainer.net, SPIKES, WEIGHTING)[0][:, 0])


@once
def test_the_first_use_catches_a_step_that_depends_on_the_number_of_trials():
    class Scaled(toys.Linear):
        def update(self, x):
            return super().update(x) / len(x)

    inputs, _, _ = toys.batch()
    with pytest.warns(st.TrainingWarning, match="outputs differed"):
        outputs = st.Trainer(Scaled(), batch_size=6).predict(st.Trials(inputs))
    assert_close(outputs, inputs @ np.asarray(Scaled().w.value) / 6)


@once
def test_running_statistics_leave_out_fillers_and_padding():
    trials = st.Trials(SPIKES[:, :3] + 5, np.zeros(3), lengths=[30, 12, 25], dt=1.0)
    norm = built(lambda: bp.dnn.BatchNorm1d(INPUTS, momentum=0.9))
    net = built(lambda: bp.Sequential(lambda x: x[:, None], norm, lambda x: x[:, 0], dense(INPUTS, 1)))
    st.Trainer(net, data=trials, batch_size=8, backend="loop").fit(1, progress=False)
    mean, variance = np.zeros(INPUTS), np.ones(INPUTS)
    for step, x in enumerate(SPIKES[:, :3] + 5):
        x = x[step < np.array([30, 12, 25])]
        mean = 0.9 * mean + 0.1 * x.mean(0)
        variance = 0.9 * variance + 0.1 * x.var(0, ddof=min(1, len(x) - 1))
    assert_close(norm.running_mean.value, mean)
    assert_close(norm.running_var.value, variance)


class Late(ByHand):
    def __init__(self):
        super().__init__()
        self.line = bp.VarDelay(self.v, entries={"late": 5.0})

    def update(self, x):
        self.v.value = x[:, :6] * self.W.value[0]
        late = self.line.at("late")
        self.line()
        return late


@once
def test_a_delay_built_for_another_step_is_refused_and_the_advice_works():
    impulses = st.Trials(np.arange(12)[:, None, None] == np.zeros((2, INPUTS)), dt=1.0)
    with pytest.raises(st.InputError, match=r"built for dt=0.1 ms, and would last 50 ms at dt=1 ms.*substeps=10"):
        st.Trainer(built(Late, dt=0.1)).predict(impulses)
    trainer = st.Trainer(built(Late, dt=0.1), substeps=10)
    outputs = trainer.predict(impulses)
    assert trainer.backend == "native" and np.flatnonzero(outputs.any((1, 2))).tolist() == [5]
    stream = trainer.stream()
    assert np.array_equal([stream(x) for x in impulses.inputs], outputs)


@once
def test_a_stream_equals_the_whole_run_and_keeps_its_weights():
    trainer = st.Trainer(built(lambda: Projected(conductances)))
    whole = trainer.predict(st.Trials(SPIKES, dt=1.0))
    stream = trainer.stream()
    trainer.net.out.W.value *= 2
    for _ in range(2):
        assert_close(np.stack([stream(x) for x in SPIKES]), whole)
        stream.reset()
    with pytest.raises(st.InputError, match="not all finite"):
        stream(SPIKES[0] * np.nan)


@once
def test_calibration_wakes_a_silent_population_and_calms_a_saturated_one():
    def make():
        layers = [dense(INPUTS, 30, 0.01), bp.dyn.Lif(30, **LIF), dense(30, 20, 300.0), bp.dyn.Lif(20, **LIF)]
        return bp.Sequential(*layers, dense(20, 2))

    trainer = st.Trainer(built(make), data=TRIALS, backend="loop")
    readout = np.array(trainer.net[4].W.value)
    trainer.calibrate(share=0.1)
    shares = [np.sum(spikes) / spikes.shape[2] / 90 for spikes in trainer.record(TRIALS).spikes.values()]
    np.testing.assert_allclose(shares, 0.1, rtol=0.25)
    assert np.array_equal(trainer.net[4].W.value, readout)


@once
def test_signs_and_masks_hold_on_a_users_weights():
    signs = np.array([1, 1, 1, 1, -1, -1])
    mask = ~np.eye(6, dtype=bool)
    net = built(ByHand)
    first = np.array(net.R.value)
    trainer = st.Trainer(net, bp.optim.Adam(lr=0.2), TRIALS, signs={"R": signs}, masks={"R": mask}, backend="loop")
    assert np.array_equal(net.R.value, np.abs(first) * signs[:, None] * mask)
    trainer.fit(2, progress=False)
    trained = np.asarray(net.R.value)
    assert (trained * signs[:, None] >= 0).all() and not trained[~mask].any() and (trained[mask] == 0).any()
    with pytest.raises(st.InputError, match="matches no train var. There are W, R, O"):
        st.Trainer(net, signs={"rec": 1})
    with pytest.raises(st.InputError, match=r"shape \(8, 6\), not \(6, 6\)"):
        st.Trainer(net, masks={"W": mask})


@once
def test_calibration_finds_spikes_under_any_name():
    class Unnamed(ByHand):
        states = {"u": ((6,), 0.0)}

        def update(self, x):
            self.u.value = 0.8 * self.u.value + x @ (0.001 * self.W.value)
            fired = SPIKE(self.u.value - 1.0)
            self.u.value -= fired
            return fired

    trainer = st.Trainer(built(Unnamed), backend="loop")
    trials = st.Trials(SPIKES, dt=1.0)
    trainer.calibrate(trials, share=0.1)
    assert trainer.predict(trials).mean() == pytest.approx(0.1, rel=0.25)


def test_an_integrator_built_for_another_step_is_refused():
    class Integrating(toys.Linear):
        def __init__(self):
            super().__init__(channels=INPUTS, outputs=2)
            self.solve = bp.odeint(lambda v, t: -v, method="euler")

        def update(self, x):
            return self.solve(super().update(x), 0.0, **self.options)

    net = built(Integrating, dt=0.1)
    net.options = {}
    with pytest.raises(st.InputError, match="integrator net.solve was built for dt=0.1 ms"):
        st.Trainer(net, backend="loop").predict(TRIALS)
    net.options = {"dt": 0.5}
    assert_close(st.Trainer(net, backend="loop").predict(TRIALS)[:9], 0.5 * SPIKES[:9] @ np.asarray(net.w.value))


@once
def test_a_lesion_reaches_spikes_that_are_stored_as_booleans():
    class Flagged(ByHand):
        states = {"spike": ((6,), False)}

        def update(self, x):
            fired = SPIKE(x @ self.W.value)
            self.spike.value = fired > 0
            return fired

    trainer = st.Trainer(built(Flagged), backend="loop")
    with trainer.lesion("net", neurons=[2]):
        outputs = trainer.predict(st.Trials(SPIKES, dt=1.0))
    assert np.flatnonzero(~outputs.any((0, 1))).tolist() == [2]
