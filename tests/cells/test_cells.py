import brainpy.math as bm
import jax
import numpy as np
import pytest

import snn_trainer as st

DT = 2.0
CURRENT = np.random.default_rng(0).uniform(0, 4, 300)


def spikes_of(cell):
    net = st.Stack(st.Spiking(1, 1, cell, weights=[[1.0]]), dt=DT, backend="loop")
    return np.flatnonzero(net.run(CURRENT.reshape(-1, 1, 1))).tolist()


def decay(tau):
    return np.exp(-DT / tau)


def test_adlif_follows_the_published_equations():
    u, w, expected = 0, 0, []
    for t, current in enumerate(CURRENT):
        h = decay(12) * u + (1 - decay(12)) * (current - w)
        z = h > 1
        u = h * (1 - z)
        w = decay(300) * w + (1 - decay(300)) * 120 * (0.01 * u + 0.2 * z)
        expected += [t] * int(z)
    assert len(expected) > 5
    assert spikes_of(st.AdLIF(tau=12.0, tau_adapt=300.0, a=0.01, b=0.2)) == expected


@pytest.mark.parametrize(
    ("cell", "synapse", "beta", "pause"),
    [
        (st.LIF(tau=10.0), 0, 0, 0),
        (st.LIF(tau=10.0, reset="subtract"), 0, 0, 0),
        (st.CubaLIF(tau=10.0, tau_syn=6.0), decay(6), 0, 0),
        (st.ALIF(tau=10.0, tau_adapt=80.0, beta=0.05, refractory=8.0), 0, 0.05, 4),
    ],
)
def test_lif_family_follows_its_equations(cell, synapse, beta, pause):
    v, i, a, expected = 0, 0, 0, []
    for t, current in enumerate(CURRENT):
        i = synapse * i + (1 - synapse) * current
        v = decay(10) * v + (1 - decay(10)) * i
        z = v > 1 + beta * a and not (expected and t - expected[-1] <= pause)
        v = v - z if cell.reset == "subtract" else v * (1 - z)
        a = decay(80) * a + z
        expected += [t] * int(z)
    assert len(expected) > 5
    assert spikes_of(cell) == expected


def test_decay_is_exponential_not_euler():
    cell = st.LIF()
    state, _ = cell.step(cell.prepare({"tau": 1.0, "threshold": 2.0}, 1.0), {"v": 1.0}, 0.0)
    assert float(state["v"]) == pytest.approx(0.3679, abs=1e-4)


@pytest.mark.parametrize("name", sorted(set(st.surrogates.__all__) - {"Surrogate"}))
def test_surrogates_step_forward_and_stay_finite_backward(name):
    surrogate, x = getattr(st.surrogates, name)(width=0.01, height=0.7), np.float32([-1e4, -0.005, 0, 0.005, 1e4])
    spikes, slopes = jax.jit(jax.vmap(jax.value_and_grad(surrogate)))(x)
    assert spikes.tolist() == [0, 0, 0, 1, 1]
    assert (
        slopes[2] == pytest.approx(0.7) and 0 < slopes[1] == slopes[3] < 0.7 and abs(slopes[0]) + abs(slopes[4]) < 1e-9
    )


def test_stepping_a_stack_equals_running_it():
    net = st.Stack(st.Spiking(1, 7, recurrent=True, weights=np.full((1, 7), 3.0)), st.Readout(7, 2), backend="loop")
    inputs = np.float32(CURRENT[:60].reshape(20, 3, 1))
    net.reset(3)
    stepped = bm.for_loop(net.step_run, (np.arange(20), inputs))
    assert np.abs(stepped).max() > 0.01
    np.testing.assert_allclose(stepped, net.run(inputs), atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.Spiking(2, 3, st.LIF(tau=-1.0)), "above 0"),
        (lambda: st.Spiking(2, 3, st.AdLIF(a=5.0)), "within its bounds"),
        (lambda: st.Spiking(2, 3, st.LIF), "instance of st.Cell"),
        (lambda: st.Spiking(2, 3, self_connections=False), "recurrent=True"),
        (lambda: st.Spiking(2, 3, frozen="tua"), "'tau'"),
        (lambda: st.Spiking(2, 3, weights=np.ones((3, 2))), r"\(2, 3\) \(from, to\)"),
        (lambda: st.Spiking(2, 2, recurrent=True, excitatory=1, recurrent_weights=-np.eye(2)), "is excitatory"),
        (lambda: st.Stack(st.Spiking(2, 3), st.Readout(4, 1)), "3 neurons, but layer 1 takes 4"),
        (lambda: st.Stack(st.Spiking(2, 3, st.ALIF(refractory=2.5))), "whole number of steps"),
        (lambda: st.Stack(st.Spiking(2, 3), backend="fast"), "backend"),
        (lambda: st.Dropout(1.0), "below 1"),
    ],
)
def test_bad_networks_are_refused(make, message):
    with pytest.raises(st.InputError, match=message):
        make()


def driven(cell):
    """Spike times of one neuron whose ports get the columns of PORTS."""
    projections = [
        st.Projection("input", "n", port=port, weights=np.eye(3)[:, [i]]) for i, port in enumerate(cell.ports)
    ]
    net = st.Network(3, {"n": st.Population(1, cell)}, projections, "n", dt=DT, backend="loop")
    return np.flatnonzero(net.run(PORTS[:, None])).tolist()


PORTS = np.random.default_rng(1).uniform(0, 2, (200, 3))


@pytest.mark.once
def test_conductances_pull_towards_their_reversal_potentials():
    v, excitation, inhibition, expected = 0, 0, 0, []
    for t, (current, opening, closing) in enumerate(PORTS):
        excitation = decay(4) * excitation + (1 - decay(4)) * opening
        inhibition = decay(9) * inhibition + (1 - decay(9)) * closing
        for _ in range(2000):
            v += DT / 2000 / 10 * (-v + current + excitation * (4 - v) + inhibition * (-1 - v))
        expected += [t] * int(v > 1)
        v *= v <= 1
    assert len(expected) > 5
    assert driven(st.CobaLIF(tau=10.0, tau_excitatory=4.0, tau_inhibitory=9.0)) == expected


@pytest.mark.once
def test_two_compartments_follow_their_equations():
    v, d, expected = 0, 0, []
    for t, (soma, dendrite, _) in enumerate(PORTS):
        d = decay(30) * d + (1 - decay(30)) * (dendrite + 0.5 * (v - d))
        v = decay(4) * v + (1 - decay(4)) * (soma + 0.5 * (d - v))
        expected += [t] * int(v > 1)
        v *= v <= 1
    assert len(expected) > 5
    assert driven(st.TwoCompartmentLIF(tau=4.0, tau_dendrite=30.0, coupling=0.5)) == expected
