"""Users' sparse networks, against their dense twins and against their own library's run."""

import sys
from functools import cache

import brainevent
import brainpy as bp
import brainpy.math as bm
import brainstate
import braintools
import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
import twins
from brainpy import state as bps
from jax.experimental.sparse import BCOO

import snn_trainer as st

pytestmark = pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")

SIZE = 12
RNG = np.random.default_rng(0)
TARGETS = np.sort([RNG.choice(SIZE, 4, replace=False) for _ in range(SIZE)])
SENDERS, RECEIVERS = np.arange(SIZE).repeat(4), TARGETS.ravel()
VALUES = RNG.normal(0, 1.5, SENDERS.size).astype(np.float32)


def rows(product, transpose=True):
    arrays = jnp.asarray(RECEIVERS), jnp.arange(0, SENDERS.size + 1, 4)
    return lambda w, z: jax.vmap(lambda x: product(w, *arrays, x, shape=(SIZE, SIZE), transpose=transpose))(z)


def fixed_number(kind):
    conn = kind(SIZE, SIZE, 4, jnp.ones((SIZE, 4))).conn
    conn = type(conn)((conn.data, jnp.asarray(TARGETS)), shape=conn.shape)
    events = brainevent.BinaryArray if "Event" in kind.__name__ else jnp.asarray
    return lambda w, z: events(z) @ conn.with_data(w.reshape(SIZE, 4))


def matrix(w):
    return jnp.zeros((SIZE, SIZE)).at[SENDERS, RECEIVERS].set(w)


PRODUCTS = {
    "csr": (lambda: rows(bm.sparse.csrmv), False),
    "events by columns": (lambda: rows(bm.event.csrmv, transpose=False), True),
    "fixed number": (lambda: fixed_number(brainstate.nn.FixedNumConn), False),
    "fixed number of events": (lambda: fixed_number(brainstate.nn.EventFixedProb), False),
    "BCOO": (lambda: lambda w, z: z @ BCOO((w, np.column_stack([SENDERS, RECEIVERS])), shape=(SIZE, SIZE)), False),
    "segment_sum": (lambda: lambda w, z: jax.ops.segment_sum((z[:, SENDERS] * w).T, RECEIVERS, SIZE).T, False),
}


class Recurrent(bp.DynamicalSystem):
    def __init__(self, product):
        super().__init__(mode=bm.training_mode)
        self.product = product
        self.into = bm.TrainVar(jnp.asarray(np.random.default_rng(1).uniform(-1, 5, (5, SIZE)), "float32"))
        self.back = bm.TrainVar(jnp.asarray(VALUES))
        self.V, self.spike = (bm.Variable(jnp.zeros((1, SIZE)), batch_axis=0) for _ in range(2))

    def reset_state(self, batch_size=1, **_):
        self.V.value = self.spike.value = jnp.zeros((batch_size, SIZE))

    def update(self, x):
        v = 0.8 * self.V.value + 0.2 * (x @ self.into.value + self.product(self.back.value, self.spike.value))
        self.spike.value = twins.SPIKE(v - 1)
        self.V.value = v - jax.lax.stop_gradient(self.spike.value)
        return self.V.value[:, :1] + self.V.value[:, -1:]


def updated(product, backend):
    trainer = st.Trainer(Recurrent(product), toys.sgd(0.5), twins.TRIALS, backend=backend)
    loss = trainer.fit(1, progress=False).batch_loss
    return trainer, np.concatenate([loss, trainer.net.back.value - VALUES])


@cache
def of_the_dense_twin(is_transposed):
    return updated(lambda w, z: z @ (matrix(w).T if is_transposed else matrix(w)), "loop")[1]


@pytest.mark.parametrize(("name", "backend"), [*((name, "native") for name in PRODUCTS), ("csr", "loop")])
def test_a_sparse_product_trains_as_its_dense_twin_and_needs_no_numba(name, backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    product, is_transposed = PRODUCTS[name]
    trainer, results = updated(product(), backend)
    assert np.count_nonzero(results) > 20
    np.testing.assert_allclose(results, of_the_dense_twin(is_transposed), atol=2e-6)
    assert trainer.cost(twins.TRIALS)["connection_sparsity"] == pytest.approx(96 / (144 + 60))


class Balanced(bp.DynSysGroup):
    """For one trial, with no input, no output and no reset of its own."""

    def __init__(self, layer):
        super().__init__()
        start = bp.init.Uniform(-60.0, -50.0)
        self.cells = bp.dyn.LifRef(
            50, V_rest=-60.0, V_th=-50.0, V_reset=-60.0, tau=20.0, tau_ref=2.05, V_initializer=start
        )
        self.drive = bm.Variable(bm.zeros(1))
        self.delay = bp.VarDelay(self.cells.spike, entries={"late": 0.5})
        self.excite = bp.dyn.HalfProjAlignPost(
            layer(40, 0.6), bp.dyn.Expon(50, tau=5.0), bp.dyn.COBA(E=0.0), self.cells
        )
        self.inhibit = bp.dyn.HalfProjAlignPost(
            layer(10, 3.0), bp.dyn.Expon(50, tau=10.0), bp.dyn.COBA(E=-80.0), self.cells
        )

    def update(self):
        spikes = self.delay.at("late")
        self.excite(spikes[:40])
        self.inhibit(spikes[40:])
        self.delay(self.cells(self.drive.value))


def by_rows(senders, weight):
    pairs = np.nonzero(np.random.default_rng(senders).random((senders, 50)) < 0.2)
    return bp.dnn.EventCSRLinear(bp.conn.IJConn(*pairs)(senders, 50), weight)


def drawn_each_step(senders, weight):
    return bp.dnn.EventJitFPUniformLinear(senders, 50, 0.2, weight / 2, weight, seed=1)


def assert_same_spikes(result, theirs, dt=0.1):
    steps, neurons = np.nonzero(np.asarray(theirs))
    assert len(steps) > 50 and result.backend == "native" and result.outputs is None
    np.testing.assert_allclose(result.spike_times(), (steps * dt, neurons))


@pytest.mark.parametrize("layer", [by_rows, drawn_each_step])
def test_a_network_for_one_trial_simulates_from_its_own_state_as_in_brainpy(layer):
    bm.random.seed(0)
    net = Balanced(layer)
    net.cells.V[:5] = -50.001
    drive = np.linspace(20, 40, 400, dtype=np.float32)
    result = st.simulate(net, 40.0, {"drive": drive}, states="cells.V")

    def step(i, current):
        net.drive[0] = current
        net.step_run(i)
        return net.cells.spike.value, net.cells.V.value

    spikes, voltages = bm.for_loop(step, (np.arange(400), drive))
    assert_same_spikes(result, spikes)
    np.testing.assert_allclose(result.states["cells.V"][:, 0], voltages, atol=1e-2)


def test_a_lesion_of_a_network_for_one_trial_is_a_cut_of_its_weights():
    def build(inhibition):
        bm.random.seed(0)
        return Balanced(lambda senders, weight: by_rows(senders, weight * (senders == 40 or inhibition)))

    lesioned = st.simulate(build(1), 30.0, {"drive": 30.0}, lesions=st.Lesion("cells", range(40, 50)))
    times, neurons = st.simulate(build(0), 30.0, {"drive": 30.0}).spike_times()
    assert (neurons >= 40).any() and np.array_equal(
        lesioned.spike_times(), (times[neurons < 40], neurons[neurons < 40])
    )


def test_layers_that_need_numba_name_the_extra(monkeypatch):
    net = Balanced(lambda senders, weight: bp.dnn.EventJitFPHomoLinear(senders, 50, 0.1, weight, seed=2))
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(st.InputError, match=r'pip install ".\[numba\]"'):
        st.simulate(net, 1.0)


class BalancedModule(brainstate.nn.Module):
    def __init__(self):
        super().__init__()
        voltages = {"V_rest": -60 * u.mV, "V_th": -50 * u.mV, "V_reset": -60 * u.mV}
        start = braintools.init.Uniform(-60 * u.mV, -50 * u.mV)
        self.cells = bps.LIFRef(50, tau=20 * u.ms, tau_ref=2.05 * u.ms, V_initializer=start, **voltages)
        comm = brainstate.nn.EventFixedProb(40, 50, 0.2, 0.3 * u.mS, seed=0)
        self.excite = bps.AlignPostProj(
            comm=comm, syn=bps.Expon.desc(50, tau=5 * u.ms), out=bps.COBA.desc(E=0 * u.mV), post=self.cells
        )

    def update(self, t, current):
        with brainstate.environ.context(t=t):
            self.excite((self.cells.get_spike() != 0)[:40])
            self.cells(current)
            return self.cells.get_spike()


def test_a_module_for_one_trial_simulates_as_in_brainstate_and_is_left_as_it_was():
    net = BalancedModule()
    brainstate.random.seed(0)
    brainstate.nn.init_all_states(net)
    result = st.simulate(net, 20 * u.ms, 20 * u.mA, dt=0.1 * u.ms)
    with brainstate.environ.context(dt=0.1 * u.ms):
        spikes = brainstate.transform.for_loop(
            lambda i: net(i * 0.1 * u.ms, 20 * u.mA), np.arange(200, dtype=np.float32)
        )
    assert_same_spikes(result, spikes)


def test_each_trial_of_a_network_for_one_trial_has_its_own_draws():
    net = bp.DynSysGroup(sources=bp.dyn.PoissonGroup(200, freqs=100.0))
    result = st.simulate(net, 100.0, trials=2)
    first, second = (result.spike_times(trial=trial) for trial in range(2))
    assert result.rates().mean() == pytest.approx(100, rel=0.1)
    assert not np.array_equal(first[1][:50], second[1][:50])
    with pytest.raises(st.InputError, match="does nothing with its input"):
        st.simulate(net, 1.0, 20.0)
