"""Any state in a hook, cells that send something other than spikes, and rate units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
import twins

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]
TRIALS = twins.TRIALS
ALIVE = (np.arange(TRIALS.steps)[:, None] < TRIALS.lengths)[..., None]


@pytest.mark.parametrize(("kind", "paths"), [("`Network`", ("cells.v", "answer.v")), ("`nn.Module`", ("V", "y"))])
def test_a_hook_gets_states_with_their_gradient_from_the_kernels(kind, paths):
    class Penalised(st.Trainer):
        def loss(self, outputs, batch):
            return sum((self.recorded(path, batch) ** 2).sum((0, 2)) for path in paths)

    def by_autodiff(into):
        def step(carry, x):
            v, spikes, y = carry
            current = x @ into + spikes @ twins.BACK
            v = current + twins.ALPHA * (v - current)
            spikes = twins.SPIKE(v - 1)
            carry = (
                v * (1 - jax.lax.stop_gradient(spikes)),
                spikes,
                twins.KAPPA * y + (1 - twins.KAPPA) * spikes @ twins.OUT,
            )
            return carry, (carry[0] ** 2).sum(1, keepdims=True) + carry[2] ** 2

        rest = jnp.zeros((8, 9)), jnp.zeros((8, 9)), jnp.zeros((8, 1))
        return (jax.lax.scan(step, rest, jnp.float32(TRIALS.inputs))[1] * ALIVE).sum() / 8

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(twins, "NOISE", 0.0)
        trainer = Penalised(twins.KINDS[kind](), toys.sgd(), TRIALS, backend="native")
        into = next(x for x in trainer.driver.trained.values() if x.shape == (5, 9))
        (loss,) = trainer.fit(1, progress=False).batch_loss
    expected, gradient = jax.value_and_grad(by_autodiff)(twins.INTO)
    assert loss == pytest.approx(float(expected), rel=1e-4)
    np.testing.assert_allclose(twins.INTO - into.value, gradient, atol=1e-4 * np.abs(gradient).max())


@pytest.mark.parametrize("debug", [False, True])
def test_a_hook_gets_the_states_of_the_run_that_gave_the_outputs(debug):
    class Louder(st.Trainer):
        def forward(self, batch):
            return super().forward(batch.with_inputs(2 * batch.inputs))

        def metrics(self, outputs, batch):
            return {"gap": jnp.abs(self.recorded("layers.0.v", batch) - outputs).max((0, 2))}

    assert Louder(st.Stack(st.Readout(5, 1), backend="loop"), debug=debug).evaluate(TRIALS)["gap"] == 0


def tsodyks_in_numpy(inputs):
    v, u, x, seen = 0.0, 0.0, 1.0, []
    for current in inputs @ twins.INTO.astype(float):
        v = twins.ALPHA * v + (1 - twins.ALPHA) * current
        spikes = v > 1
        v = np.where(spikes, 0, v)
        u = u * np.exp(-1 / 30) + 0.2 * (1 - u * np.exp(-1 / 30)) * spikes
        x = 1 - (1 - x) * np.exp(-1 / 50)
        seen.append((u * x * spikes / 0.2, spikes, x * (1 - u * spikes)))
        x = seen[-1][2]
    return [np.stack(values) * ALIVE for values in zip(*seen, strict=True)]


class ByHand(st.Cell):
    """The same, with no word of which value is the spike."""

    state = {"v": 0.0, "u": 0.0, "x": 1.0}

    def step(self, constants, state, current):
        v = current + twins.ALPHA * (state["v"] - current)
        spike = twins.SPIKE(v - 1)
        u = state["u"] * np.exp(-1 / 30)
        u = u + 0.2 * (1 - u) * spike
        x = 1 - (1 - state["x"]) * np.exp(-1 / 50)
        return {"v": v * (1 - spike), "u": u, "x": x - u * x * spike}, u * x * spike / 0.2


BUILT_IN = st.TsodyksLIF(tau=twins.TAU, release=0.2, tau_facilitation=30.0, tau_depression=50.0)


@pytest.mark.parametrize(
    ("cell", "layer", "backend"),
    [(BUILT_IN, st.Spiking, "native"), (ByHand(), st.Spiking, "native"), (ByHand(), twins.Subclassed, "loop")],
)
def test_a_cell_that_sends_its_release_is_counted_and_calibrated_by_its_spikes(cell, layer, backend):
    trainer = st.Trainer(st.Stack(layer(5, 9, cell, weights=twins.INTO)), backend=backend)
    sent, spikes, resources = tsodyks_in_numpy(TRIALS.inputs)
    recording = trainer.record(TRIALS, states="layers.0.x")
    np.testing.assert_allclose(recording.outputs, sent, atol=1e-5)
    np.testing.assert_allclose(recording.states["layers.0.x"], resources, atol=1e-5)
    np.testing.assert_array_equal(recording.spikes["layers.0"], spikes)
    with trainer.lesion("layers.0", [0, 1]):
        silenced = trainer.record(TRIALS)
    np.testing.assert_array_equal(silenced.spikes["layers.0"], spikes * (np.arange(9) > 1))
    np.testing.assert_allclose(silenced.outputs, sent * (np.arange(9) > 1), atol=1e-5)
    trainer.calibrate(TRIALS, share=0.3)
    assert (trainer.predict(TRIALS) > 0).sum() / 9 / ALIVE.sum() == pytest.approx(0.3, rel=0.05)


def test_a_cell_that_gates_its_spikes_is_counted_by_those_that_pass():
    class Alternating(st.Cell):
        state = {"v": 0.0, "ready": 1.0}

        def step(self, constants, state, current):
            return {"v": current, "ready": 1 - state["ready"]}, twins.SPIKE(current - 1) * state["ready"]

    trainer = st.Trainer(st.Stack(st.Spiking(1, 1, Alternating(), weights=[[2.0]]), backend="loop"))
    assert trainer.record(st.Trials(np.ones((4, 1, 1)))).spikes["layers.0"].ravel().tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(("activation", "function"), [("tanh", np.tanh), ("softplus", lambda v: np.log1p(np.exp(v)))])
def test_rate_units_are_recorded_lesioned_and_penalised(activation, function):
    class Penalised(st.Trainer):
        def loss(self, outputs, batch):
            return 0 * outputs.sum((0, 2))

        def penalty(self, rates, batch):
            return rates[0].mean(1)

    projections = [
        st.Projection("input", "units", weights=twins.INTO),
        st.Projection("units", "units", weights=twins.BACK),
    ]
    population = st.Population(9, st.Rate(tau=twins.TAU, activation=activation))
    trainer = Penalised(st.Network(5, {"units": population}, projections, "units"), backend="native")
    v, seen = 0.0, [np.zeros((8, 9))]
    for x in TRIALS.inputs:
        v = twins.ALPHA * v + (1 - twins.ALPHA) * (x @ twins.INTO + seen[-1] @ twins.BACK)
        seen.append(function(v) * (np.arange(9) != 4))
    rates = np.stack(seen[1:]) * ALIVE
    with trainer.lesion("units", [4]):
        np.testing.assert_allclose(trainer.record(TRIALS).spikes["units"], rates, rtol=1e-4, atol=1e-5)
        assert trainer.evaluate(TRIALS)["loss"] == pytest.approx(
            1000 * np.mean(rates.sum(0).mean(1) / TRIALS.lengths), rel=1e-4
        )


def test_a_relay_under_dales_law_passes_the_signs_on():
    populations = {
        name: st.Population(5, cell, excitatory=0.6) for name, cell in [("a", st.LIF()), ("relay", st.Leaky())]
    }
    projections = [st.Projection("input", "a"), st.Projection("a", "relay", identity=True), st.Projection("relay", "a")]
    net = st.Network(3, populations, projections, "a")
    assert np.sign(net.projections[2].weights).mean(1).tolist() == [1, 1, 1, -1, -1]
