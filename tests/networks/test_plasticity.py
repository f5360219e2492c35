"""Each rule against a NumPy simulation, and its gradient against autodiff of the same few lines in JAX."""

import copy

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from scipy import sparse

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]

RNG = np.random.default_rng(0)
STEPS, INPUTS, SIZE, DELAY = 45, 12, 9, 2
X = (RNG.random((STEPS, 3, INPUTS)) < 0.25).astype(np.float32)
WIRING = RNG.random((INPUTS, SIZE)) < 0.7
FIRST = (RNG.uniform(0.2, 1.8, WIRING.shape) * WIRING).astype(np.float32)
BOUNDS = (0.1, 2.0)
ALPHA = np.exp(-1 / 4)
SPIKE = st.surrogates.FastSigmoid()


class Triplet(st.Plasticity):
    """Nearest spikes only, with a slow trace on the receiving side."""

    pre_traces = {"fast": "tau"}
    post_traces = {"slow": "tau_slow", "last": "tau"}
    bounds = BOUNDS

    def parameters(self):
        return {"rate": st.Parameter(0.2), "tau": st.Parameter(6.0), "tau_slow": 15.0}

    def on_pre(self, parameters, synapse):
        return {"w": -0.1 * synapse["last"] * synapse["w"]}

    def on_post(self, parameters, synapse):
        return {"w": parameters["rate"] * synapse["fast"] * synapse["slow"]}

    def trace(self, name, decayed, spikes):
        return decayed + spikes if name == "slow" else decayed * (1 - spikes) + spikes


def pairs(p, w, e, pre, post, third, x, y, slow):
    return w + p["potentiation"] * x * post - p["depression"] * pre * y, e


def soft(p, w, e, pre, post, third, x, y, slow):
    place = (w - 0.1) / 1.9
    return w + p["potentiation"] * (1 - place) * x * post - p["depression"] * place * pre * y, e


def inhibitory(p, w, e, pre, post, third, x, y, slow):
    return w + p["learning_rate"] * (x * post + pre * (y - 2 * p["target_rate"] * p["tau"] / 1000)), e


def rewarded(p, w, e, pre, post, third, x, y, slow):
    e = pairs(p, e * np.e ** (-1 / p["tau_eligibility"]), e, pre, post, third, x, y, slow)[0]
    return w + p["learning_rate"] * third * e, e


def triplet(p, w, e, pre, post, third, x, y, slow):
    return w + p["rate"] * x * slow * post - 0.1 * pre * y * w, e


def learned(**values):
    return {name: st.Parameter(value) for name, value in values.items()}


PAIRS = learned(potentiation=0.12, depression=0.1, tau_pre=8.0, tau_post=5.0) | {"bounds": BOUNDS}
MORE = learned(learning_rate=0.5, tau_eligibility=7.0)
RULES = {
    "additive": (st.STDP(**PAIRS), pairs),
    "weight-dependent": (st.STDP(**PAIRS, exponent=1.0), soft),
    "inhibitory": (
        st.InhibitorySTDP(**learned(learning_rate=0.05, target_rate=200.0, tau=6.0), bounds=BOUNDS),
        inhibitory,
    ),
    "a reward in the input": (st.ThreeFactor(**PAIRS, **MORE, third_factor=("input", 3)), rewarded),
    "each neuron's third factor": (st.ThreeFactor(**PAIRS, **MORE, third_factor="post"), rewarded),
    "written here": (Triplet(), triplet),
}


def by_hand(name, p, first, xp=np):
    """The spikes and the weights after each step. With JAX for ``xp`` it can be differentiated."""
    tau_pre, tau_post = (p.get(own, p.get("tau")) for own in ("tau_pre", "tau_post"))

    def step(state, now):
        (v, w, e, x, y, slow), (pre, channel) = state, now
        v = ALPHA * v + (1 - ALPHA) * xp.einsum("bi,bij->bj", pre, w)
        post = SPIKE(v - 1) if xp is jnp else (v > 1) * 1.0
        v = xp.where(post > 0, 0, v)
        x, y, slow = x * xp.exp(-1 / tau_pre), y * xp.exp(-1 / tau_post), slow * np.exp(-1 / 15)
        third = post if "each" in name else channel
        w, e = RULES[name][1](
            p, w, e, pre[..., None], *(own[:, None] for own in (post, third)), x[..., None], y[:, None], slow[:, None]
        )
        w = xp.clip(w, *BOUNDS) * WIRING
        forgets = name == "written here"
        return (v, w, e, x * (1 - forgets * pre) + pre, y * (1 - forgets * post) + post, slow + post), (post, w)

    sent, neurons = xp.zeros((3, INPUTS)), xp.zeros((3, SIZE))
    state = neurons, first + 0 * neurons[:, None], xp.zeros((3, *WIRING.shape)), sent, neurons, neurons
    inputs = np.concatenate([0 * X[:DELAY], X[:-DELAY]]), X[..., 3:4]
    if xp is jnp:
        return jax.lax.scan(step, state, inputs)[1]
    seen = []
    for now in zip(*inputs, strict=True):
        state, kept = step(state, now)
        seen.append(kept)
    return map(np.stack, zip(*seen, strict=True))


def network(rule, is_sparse, backend="auto"):
    weights = {"weights": sparse.csr_array(FIRST)} if is_sparse else {"weights": FIRST, "mask": WIRING}
    cells = st.Population(SIZE, st.LIF(tau=4.0, surrogate=SPIKE), frozen=("bias", "tau"))
    plastic = st.Projection("input", "post", plasticity=rule, delay=float(DELAY), **weights)
    return st.Network(INPUTS, {"post": cells}, [plastic], "post", backend=backend)


def first_values(name):
    return {key: getattr(x, "initial", x) for key, x in RULES[name][0].parameters().items()}


def dense(weights):
    return weights.toarray() if sparse.issparse(weights) else np.asarray(weights)


@pytest.mark.parametrize("backend", ["native", "loop"])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_a_rule_equals_numpy(name, is_sparse, backend):
    spikes, weights = by_hand(name, first_values(name), FIRST)
    result = st.simulate(network(RULES[name][0], is_sparse, backend), float(STEPS), X)
    assert result.backend == backend and np.abs(weights[-1] - FIRST).max() > 0.5
    assert all(np.array_equal(result.spike_times(trial=i), np.nonzero(spikes[:, i])) for i in range(3))
    np.testing.assert_allclose(list(map(dense, result.weights["input->post"])), weights[-1], atol=2e-5)


@pytest.mark.parametrize(
    ("name", "is_sparse", "backend"),
    [("additive", True, "native"), ("weight-dependent", False, "loop"), ("inhibitory", False, "native"),
     ("a reward in the input", True, "loop"), ("written here", False, "native")],
)  # fmt: skip
def test_gradients_through_a_rule_equal_autodiff(name, is_sparse, backend):
    onsets, targets = np.array([5, 20, 30]), RNG.random((3, SIZE)).astype(np.float32)
    scored = (np.arange(STEPS)[:, None] >= onsets)[..., None]

    def loss(p, first):
        return ((scored * (by_hand(name, p, first, jnp)[0] - targets) ** 2).mean(2).sum(0) / scored.sum((0, 2))).mean()

    values = first_values(name)
    d_rule, d_first = jax.grad(loss, (0, 1))(values, FIRST)
    net = network(RULES[name][0], is_sparse, backend)
    trainer = st.Trainer(net, toys.sgd(0.5), st.Trials(X, targets, onsets=onsets))
    trainer.fit(1, progress=False)
    (projection,) = net.projections
    assert trainer.backend == "loop" and net.backend == backend
    np.testing.assert_allclose(dense(projection.weights), np.clip(FIRST - 0.5 * d_first, *BOUNDS) * WIRING, atol=2e-6)
    for key in values.keys() - {"tau_slow"}:
        assert d_rule[key] != 0
        step = values[key] - float(getattr(projection.plasticity, key))
        assert step == pytest.approx(0.5 * float(d_rule[key]), rel=1e-3, abs=2e-7 * values[key])


def test_weights_are_recorded_streamed_saved_and_plotted(tmp_path):
    name = "a reward in the input"
    spikes, weights = by_hand(name, first_values(name) | {"depression": 0.2}, FIRST)
    net = copy.deepcopy(network(RULES[name][0], is_sparse=True))
    net.projections[0].plasticity.depression = 0.2
    trainer, path = st.Trainer(net), "input->post.weights"
    trials = st.Trials(X, lengths=[45, 30, 45])
    np.testing.assert_array_equal(trainer.predict(trials)[:30], spikes[:30])
    np.testing.assert_allclose(
        trainer.record(trials, states=path).states[path][:30], weights[:30, :, WIRING], atol=2e-5
    )

    stream, other = trainer.stream(), trainer.stream()
    outputs = [stream(x) for x in X[:20]]
    other.state = stream.state
    np.testing.assert_array_equal(outputs + [other(x) for x in X[20:]], spikes)
    np.testing.assert_allclose(other.state[path], weights[-1][:, WIRING], atol=2e-5)

    st.simulate(net, 45.0, X, states=path, every=20.0).save(tmp_path / "run.npz")
    result = st.Simulation.load(tmp_path / "run.npz")
    np.testing.assert_allclose(result.states[path], weights[19::20, :, WIRING], atol=2e-5)
    np.testing.assert_allclose(result.weights["input->post"][2].toarray(), weights[-1, 2], atol=2e-5)
    spread, course = st.plots.weights(result, trial=1).axes
    assert sum(bar.get_height() for bar in spread.patches) == WIRING.sum()
    np.testing.assert_allclose(course.lines[-1].get_ydata(), weights[19::20, 1, WIRING].mean(1), atol=2e-5)
    assert np.array_equal(net.projections[0].weights.toarray(), FIRST)


def test_dales_law_holds_at_every_step_and_a_cut_projection_does_not_learn():
    rule = st.STDP(potentiation=0.5, depression=0.5, bounds=(-1.0, 1.0))
    populations = {
        "a": st.Population(10, st.Poisson(rate=200.0), excitatory=0.5),
        "b": st.Population(4, st.Poisson(rate=200.0)),
    }
    net = st.Network(0, populations, [st.Projection("a", "b", plasticity=rule)])
    weights = st.simulate(net, 100.0, states="a->b.weights").states["a->b.weights"].reshape(100, 10, 4)
    assert (weights[:, :5].min(), weights[:, :5].max(), weights[:, 5:].min(), weights[:, 5:].max()) == (0, 1, -1, 0)
    assert np.array_equal(st.simulate(net, 100.0, lesions="a->b").weights["a->b"][0], net.projections[0].weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plasticity": st.STDP}, "must be an instance of st.Plasticity"),
        ({"plasticity": st.STDP(bounds=(1.0, 0.0))}, "low below high"),
        ({"plasticity": st.STDP(bounds=(0.0, 1.0)), "weights": 2.0}, "outside the rule's bounds"),
        ({"plasticity": st.STDP(tau_pre=0.1)}, "at least half a step"),
        ({"plasticity": st.STDP(), "bits": 4}, "does not go with"),
        ({"plasticity": st.ThreeFactor()}, "needs a third_factor"),
        ({"plasticity": st.ThreeFactor(third_factor="dopamine")}, "must be one of 'input', 'a'"),
        ({"plasticity": st.ThreeFactor(third_factor="input")}, r"from \('input', 0\) to \('input', 2\)"),
    ],
)
def test_a_rule_that_cannot_be_is_refused(options, message):
    with pytest.raises(st.InputError, match=message):
        st.Network(3, {"a": st.Population(2)}, [st.Projection("input", "a", **options)])


class Song(bp.DynSysGroup):
    def __init__(self, comm=None, synapses=None, delay=None, bounds=(0.0, 2.0)):
        super().__init__()
        self.pre = bp.dyn.Lif(INPUTS, V_th=1.0, V_reset=0.0, tau=2.0)
        self.post = bp.dyn.Lif(SIZE, V_th=1.0, V_reset=0.0, tau=4.0)
        first = jnp.asarray(FIRST)
        comm = comm or bp.dnn.Dense(INPUTS, SIZE, W_initializer=first, b_initializer=None, mode=bm.training_mode)
        synapses = synapses or bp.dyn.Expon.desc(SIZE, tau=2.0)
        rule = {"A1": 0.02, "A2": 0.02, "W_min": bounds[0], "W_max": bounds[1]}
        self.link = bp.dyn.STDP_Song2000(self.pre, delay, synapses, comm, bp.dyn.CUBA.desc(), self.post, **rule)

    def update(self, x):
        self.pre(4 * x)
        self.link()
        self.post()
        return self.post.V.value


def sparse_song(layer, **options):
    wiring = bp.conn.FixedProb(0.5, pre=INPUTS, post=SIZE, seed=0)
    return Song(layer(wiring, bp.init.Uniform(0.2, 1.5, seed=0)), **options)


SONGS = {
    "dense, one bound": lambda: Song(bp.dnn.AllToAll(INPUTS, SIZE, jnp.asarray(FIRST)), bounds=(0.1, None)),
    "sparse, delayed": lambda: sparse_song(bp.dnn.EventCSRLinear, delay=3.0),
    "of the senders' synapses": lambda: sparse_song(bp.dnn.CSRLinear, synapses=bp.dyn.AMPA.desc(INPUTS, T=2.0)),
}


@pytest.mark.parametrize("name", SONGS)
def test_brainpys_stdp_runs_in_the_kernels_as_in_brainpy(name):
    with bm.environment(dt=1.0):
        theirs = SONGS[name]()
        first = np.array(theirs.link.comm.weight)
        theirs.link.comm.weight = bm.Variable(first)
        voltages = bm.for_loop(theirs.step_run, (np.arange(STEPS), X[:, 1]))
        result = st.simulate(SONGS[name](), float(STEPS), X, backend="native")
    np.testing.assert_allclose(result.outputs[:, 1], voltages, atol=1e-5)
    np.testing.assert_allclose(result.weights["link.comm.weight"][1], theirs.link.comm.weight.value, atol=1e-5)
    assert np.abs(theirs.link.comm.weight.value - first).max() > 0.05


def test_a_rule_of_ones_own_on_one_side_runs_in_the_kernels_too():
    class Hebb(bp.DynSysGroup):
        def __init__(self):
            super().__init__()
            self.link = bp.dnn.AllToAll(INPUTS, SIZE, bm.Variable(jnp.asarray(FIRST)))
            self.post = bp.dyn.Lif(SIZE, V_th=1.0, V_reset=0.0, tau=4.0)

        def update(self, x):
            self.link.stdp_update(on_post={"spike": self.post.spike.value, "trace": 0.05 * (x - 0.5)}, w_min=0.0)
            self.post(self.link(x))
            return self.post.V.value

    with bm.environment(dt=1.0):
        voltages = bm.for_loop(Hebb().step_run, (np.arange(STEPS), X[:, 1]))
        result = st.simulate(Hebb(), float(STEPS), X, backend="native")
    np.testing.assert_allclose(result.outputs[:, 1], voltages, atol=1e-5)


def test_a_step_that_reads_its_plastic_weights_is_not_fused():
    class Showing(Song):
        def update(self, x):
            return super().update(x) + self.link.comm.W[0]

    with bm.environment(dt=1.0), pytest.raises(st.InputError, match="changes weights that are also read"):
        st.simulate(Showing(), float(STEPS), X, backend="native")


def test_brainpys_stdp_simulates_as_in_brainpy_and_trains_with_each_trials_own_weights():
    with bm.environment(dt=1.0):
        theirs = Song()
        voltages = bm.for_loop(theirs.step_run, (np.arange(STEPS), X[:, 1]))
        result = st.simulate(Song(), float(STEPS), X, states="link.comm.W", backend="native")
        np.testing.assert_allclose(result.states["link.comm.W"][-1, 1], theirs.link.comm.W.value.ravel(), atol=1e-5)
        assert np.abs(theirs.link.comm.W.value - FIRST).max() > 0.1

        def loss(first, x):
            net = Song()
            net.link.comm.W.value = first
            return jnp.mean(bm.for_loop(net.step_run, (np.arange(STEPS), x)) ** 2)

        trials = st.Trials(X, np.zeros((3, SIZE)), dt=1.0)
        trainer = st.Trainer(Song(), toys.sgd(1.0), trials, backend="native")
        np.testing.assert_allclose(trainer.predict(trials)[:, 1], voltages, atol=1e-5)
        trainer.fit(1, progress=False)
        gradient = np.mean([jax.grad(loss)(jnp.asarray(FIRST), X[:, trial]) for trial in range(3)], axis=0)
        np.testing.assert_allclose(FIRST - trainer.net.link.comm.W.value, gradient, atol=1e-5)

        with bm.training_environment():
            trainer = st.Trainer(Song(), toys.sgd(1.0), trials)
        np.testing.assert_allclose(trainer.predict(trials)[:, 1], trainer.predict(trials[1:2])[:, 0], atol=1e-5)
