"""Sparse projections, against their masked dense twins and against counts by hand."""

import copy

import brainpy as bp
import jax
import numpy as np
import pytest
import toys
from scipy import sparse

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]

TRIALS = toys.trials(11)


def twins(seed, backend="auto", bits=None):
    """A random graph with delays and Dale's law: sparse, and as masked matrices."""
    rng = np.random.default_rng(seed)
    sizes = {"input": 5, "a": int(rng.integers(20, 60)), "b": int(rng.integers(3, 40)), "out": 1}
    ends = [("input", "a"), ("a", "a"), ("a", "b"), ("b", "a"), ("input", "b"), ("a", "out"), ("b", "out")]
    specs = []
    for source, target in ends:
        mask = rng.random((sizes[source], sizes[target])) < (0.7 if target == "out" else rng.uniform(0.1, 0.5))
        weights = rng.uniform(0.5, 8 if source == "input" else 2, mask.shape) * mask
        weights *= np.where(np.arange(sizes[source]) < round(0.75 * sizes["a"]), 1, -1)[:, None] if source == "a" else 1
        learned = st.Parameter(1.5, bounds=(0.0, 4.0))
        specs.append((source, target, weights, learned if source + target == "ba" else float(rng.choice([0, 1, 5]))))

    def build(is_sparse):
        populations = {
            "a": st.Population(sizes["a"], st.LIF(), excitatory=0.75),
            "b": st.Population(sizes["b"], st.Rate()),
            "out": st.Population(1, st.Leaky()),
        }
        projections = [
            st.Projection(
                *names,
                delay=delay,
                bits=bits,
                **({"weights": sparse.coo_array(w)} if is_sparse else {"weights": w, "mask": w != 0}),
            )
            for *names, w, delay in specs
        ]
        return st.Network(5, populations, projections, "out", backend=backend)

    return build(True), build(False)


def dense(weights):
    return weights.toarray() if sparse.issparse(weights) else np.asarray(weights)


def after_an_update(net, **options):
    """The outputs, and the gradient as one step of SGD shows it."""
    trainer = st.Trainer(net, toys.sgd(0.5), TRIALS, **options)
    before = [dense(own.weights) for own in net.projections]
    results = [trainer.predict(TRIALS)]
    trainer.fit(1, progress=False)
    steps = [dense(own.weights) - first for own, first in zip(net.projections, before, strict=True)]
    return [*results, *steps, *(np.asarray(own.bias) for own in net.populations.values())]


def assert_same(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6 + 1e-3 * np.abs(expected).max())
    assert sum(np.any(expected) for expected in theirs) > len(theirs) - 3


@pytest.mark.parametrize(("seed", "backend", "bits"), [(0, "native", None), (1, "loop", None), (2, "native", 5)])
def test_a_sparse_graph_equals_its_masked_twin_in_outputs_and_gradients(seed, backend, bits):
    net, twin = twins(seed, backend, bits)
    assert_same(after_an_update(net), after_an_update(twin))
    excitatory = round(0.75 * net.populations["a"].size)
    weights = net.projections[1].weights
    assert weights[:excitatory].min() >= 0 >= weights[excitatory:].max()


def layered(**options):
    return st.Stack(st.Spiking(5, 300, st.LIF(), recurrent=True, **options), st.Readout(300, 1))


def test_a_mask_that_leaves_little_runs_as_a_list_and_follows_edits():
    rng = np.random.default_rng(0)
    masks = rng.random((2, 300, 300)) < 0.008
    values = rng.normal(0, 3, (300, 300))
    into = rng.uniform(0, 5, (5, 300))
    net = layered(weights=into, recurrent_weights=values, recurrent_mask=masks[0])
    plain = layered(weights=into, recurrent_weights=values * masks[0])
    trainer = st.Trainer(net)
    circuit = trainer.driver._quickest(st.networks.mode.Mode())
    assert [type(term).__name__ for term in circuit.terms()] == ["Dense", "Sparse", "Dense"]
    first = trainer.predict(TRIALS)
    np.testing.assert_array_equal(first, st.Trainer(plain).predict(TRIALS))

    net.layers[0].recurrent_mask.value = masks[1]
    net.layers[0].V.value = jax.numpy.asarray(values, "float32")
    plain.layers[0].recurrent_weights = values * masks[1]
    np.testing.assert_array_equal(trainer.predict(TRIALS), st.Trainer(plain).predict(TRIALS))
    assert not np.allclose(first, trainer.predict(TRIALS))


def single(sizes, seed=0, **options):
    populations = {"a": st.Population(sizes[1], st.LIF())}
    return st.Network(sizes[0], populations, [st.Projection("input", "a", **options)], "a", seed=seed).projections[0]


def test_a_chance_joins_each_pair_alike_and_follows_from_the_seed():
    weights = single((500, 400), connect=0.05, weights=0.6).weights
    assert isinstance(weights, sparse.csr_array) and weights.shape == (500, 400) and weights.has_canonical_format
    assert weights.nnz == pytest.approx(10_000, abs=400) and np.all(weights.data == np.float32(0.6))
    for axis, pairs in enumerate(weights.shape):
        assert np.var((weights != 0).sum(axis)) == pytest.approx(pairs * 0.05 * 0.95, rel=0.25)
    assert (weights != single((500, 400), connect=0.05, weights=0.6).weights).nnz == 0
    assert (weights != single((500, 400), seed=1, connect=0.05, weights=0.6).weights).nnz > 15_000
    assert single((3, 4), connect=1.0).weights.nnz == 12 and single((3, 4), connect=1e-12).weights.nnz == 0


def test_first_weights_are_scaled_by_each_neurons_own_inputs():
    wiring = np.arange(900)[:, None] < np.repeat([25, 900], 50)
    for options in ({"connect": wiring}, {"mask": wiring}):
        squares = (dense(single((900, 100), **options).weights) ** 2).sum(0)
        assert squares[:50].mean() == pytest.approx(1 / 3, rel=0.1) == squares[50:].mean()


def test_connectors_of_brainpy_give_the_wiring():
    shared = bp.conn.FixedPreNum(7, seed=1)
    for sizes in ((30, 20), (40, 50)):
        assert np.array_equal((single(sizes, connect=shared).weights != 0).sum(0), np.full(sizes[1], 7))
    assert np.array_equal(single((4, 4), connect=bp.conn.One2One(), weights=2.0).weights.toarray(), 2 * np.eye(4))
    twice = bp.conn.IJConn(np.array([2, 0, 2]), np.array([1, 0, 1]))
    assert single((3, 2), connect=twice, weights=0.5).weights.toarray().tolist() == [[0.5, 0], [0, 0], [0, 1]]
    recurrence = layered(recurrent_connect=0.5, self_connections=False).layers[0].recurrent_weights
    assert not recurrence.diagonal().any() and recurrence.nnz == pytest.approx(300 * 299 / 2, rel=0.02)


def test_weights_can_be_assigned_pruned_and_copied():
    net, twin = twins(3)
    projection, trainer = net.projections[0], st.Trainer(net)
    wiring = dense(projection.weights) != 0
    doubled = projection.weights * 2
    projection.weights = doubled
    twin.projections[0].weights = doubled
    np.testing.assert_allclose(trainer.predict(TRIALS), twin.run(TRIALS.inputs, TRIALS.lengths), atol=1e-5)
    projection.prune(0.5)
    assert np.array_equal(np.sort(projection.weights.data), np.sort(doubled.data)[round(doubled.nnz / 2) :])

    projection.weights = sparse.csr_array(~wiring * 3.0)
    assert np.array_equal(copy.deepcopy(net).projections[0].weights.toarray(), ~wiring * 3.0)
    with pytest.raises(st.InputError, match="Make a new Trainer"):
        trainer.predict(TRIALS)
    with pytest.raises(st.InputError, match=r"weights\[0, \d+\] is -1, but neuron 0 is excitatory"):
        net.projections[2].weights = -sparse.csr_array(np.ones(net.projections[2].weights.shape))


def test_a_run_keeps_drawn_wiring(tmp_path):
    def build():
        return layered(recurrent_connect=bp.conn.FixedPostNum(10), connect=0.6, excitatory=0.8)

    trainer, other = st.Trainer(build(), data=TRIALS), st.Trainer(build())
    trainer.net.prune(0.3)
    trainer.fit(1, run=tmp_path, progress=False)
    other.restore(tmp_path)
    assert trainer.record(TRIALS).spikes["layers.0"].sum() / 300 / TRIALS.lengths.sum() == pytest.approx(0.02, rel=0.5)
    for net in (other.net, st.load_network(tmp_path)):
        assert (net.layers[0].recurrent_weights != trainer.net.layers[0].recurrent_weights).nnz == 0
        np.testing.assert_allclose(net.run(TRIALS.inputs, TRIALS.lengths), trainer.predict(TRIALS), atol=1e-6)


def test_cost_counts_as_for_the_masked_twin_but_stores_synapses_alone():
    net, twin = twins(4)
    ours, theirs = (st.Trainer(own).cost(TRIALS) for own in (net, twin))
    for name in ("synaptic_operations", "accumulates", "dense_operations", "connection_sparsity"):
        assert ours[name] == theirs[name] > 0
    saved = sum(4 * own.weights.shape[0] * own.weights.shape[1] - 12 * own.weights.nnz for own in net.projections)
    assert theirs["footprint_bytes"] - ours["footprint_bytes"] == saved


def test_a_million_neurons_need_no_matrix():
    populations = {"a": st.Population(1_000_000, st.LIF(), excitatory=0.8)}
    net = st.Network(0, populations, [st.Projection("a", "a", connect=1e-6)])
    assert "1000000 x 1000000" in repr(net) and net.projections[0].weights.nnz == pytest.approx(1e6, rel=0.01)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((10**6, 10**6), {"connect": 0.01}, "10,000,000,000 synapses, and the limit of one projection is 500,000,000"),
        ((10**6, 10**6), {"connect": bp.conn.FixedProb(0.01)}, "10,000,000,000 synapses"),
        ((10**6, 10**6), {"connect": bp.conn.FixedPreNum(1000)}, "1,000,000,000 synapses"),
        ((10**6, 10**6), {}, "sparse, with connect="),
        ((3, 4), {"weights": sparse.eye_array(4, 3)}, r"shape \(3, 4\) \(from, to\), not float64 \(4, 3\)"),
        ((3, 4), {"weights": np.nan * sparse.eye_array(3, 4)}, "not finite"),
        ((3, 4), {"connect": bp.conn.FixedProb(0.5, pre=4, post=3)}, "made for 4 x 3 neurons, but is to join 3 to 4"),
        ((3, 4), {"connect": bp.conn.One2One()}, "cannot join 3 neurons to 4"),
        ((3, 4), {"connect": bp.conn.IJConn(np.array([5]), np.array([0]))}, "cannot join 3 neurons to 4"),
        ((3, 4), {"connect": 2}, "above 0 and at most 1"),
        ((3, 4), {"connect": "0.1"}, "takes a chance such as 0.02"),
        ((3, 4), {"connect": 0.5, "weights": sparse.eye_array(3, 4)}, "Give one of the two"),
        ((3, 4), {"connect": 0.5, "mask": np.ones((3, 4))}, "A mask is for a full matrix"),
        ((3, 4), {"connect": 0.5, "kernel": 3}, "cannot be sparse"),
    ],
)
def test_wiring_that_cannot_be_is_refused(sizes, options, message):
    with pytest.raises(st.InputError, match=message):
        single(sizes, **options)
