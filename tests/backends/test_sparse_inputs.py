"""Wide, sparse inputs on ``loop``, which multiplies them a spike at a time, against the dense products."""

from dataclasses import replace

import brainpy as bp
import circuits
import jax
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.backends import sparse_inputs, timings
from snn_trainer.backends.select import select
from snn_trainer.backends.simulate import Chunking, simulate
from snn_trainer.batch import SpikeList, stored_inputs
from snn_trainer.circuit.core import INPUT, Block, Circuit, Port
from snn_trainer.circuit.terms import Dense, Route
from snn_trainer.trials.access import make_batch

CHANNELS = 300


@pytest.fixture(autouse=True)
def lists_pay_up_to_a_fifth(monkeypatch):
    monkeypatch.setattr(sparse_inputs, "_WORTH_TIMING", 0)
    monkeypatch.setattr(timings, "measured", lambda *_: 0.2)
    monkeypatch.setattr(sparse_inputs, "_SPIKES_AT_ONCE", 500)


def sparse_counts(trials):
    return np.uint8(np.random.default_rng(0).poisson(0.02, (45, trials, CHANNELS)))


def two_readers(delay=0):
    rng = np.random.default_rng(1)
    first, between, second = (np.float32(rng.normal(size=shape)) for shape in [(CHANNELS, 5), (5, 3), (CHANNELS, 3)])
    ports = Port((Dense(INPUT, first),)), Port((Dense("a", between), Dense(INPUT, second, delay)))
    blocks = tuple(
        Block(lambda _, state, ports: ((0.9 * state[0] + ports[0],), state), width, (name,), (port,), (), (0.0,))
        for name, width, port in zip("ab", (5, 3), ports, strict=True)
    )
    return Circuit(CHANNELS, blocks, ("b",))


@pytest.mark.parametrize(("delay", "remat"), [(0, None), (2, None), (0, 7)])
def test_a_list_gives_the_outputs_and_gradient_of_its_array(delay, remat):
    counts = sparse_counts(11)
    listed = stored_inputs(make_batch(st.Trials(counts), np.arange(11), size=11, steps=45, compact=True))
    assert counts.max() > 1 and isinstance(listed, SpikeList)
    circuit, span = two_readers(delay), circuits.random_inputs(0)[1]

    @jax.jit
    def results(inputs):
        def run(circuit):
            return simulate(select("loop", circuit), circuit, inputs, span, chunking=Chunking(remat)).outputs

        outputs, pull_back = jax.vjp(run, circuit)
        return jax.tree.leaves((outputs, pull_back(jax.numpy.sin(np.arange(outputs.size)).reshape(outputs.shape))))

    for ours, dense in zip(results(listed), results(counts), strict=True):
        assert np.linalg.norm(ours - dense) <= 1e-5 * np.linalg.norm(dense)


@pytest.mark.parametrize(("dense", "density"), [(4.0, 1 / 32), (2.0, 0.0)])
def test_the_choice_follows_the_machines_own_times(monkeypatch, dense, density):
    times = iter([dense, 2.0, 4.0])  # The lists take 2 s with no spikes, and 4 s at a density of 1 / 16.
    monkeypatch.setattr(timings, "measured", lambda identity, measure: measure())
    monkeypatch.setattr(timings, "seconds", lambda *given, real=timings.seconds: real(*given) and next(times))
    assert sparse_inputs.break_even(two_readers()) == pytest.approx(density * CHANNELS)


def test_inputs_that_anything_else_reads_are_left_dense():
    circuit = two_readers()
    relay = Block(circuits.leaky, CHANNELS, ("c",), (Port((Route.whole(INPUT, CHANNELS),)),))
    others = [two_readers(2), replace(circuit, counted=(INPUT,)), replace(circuit, blocks=(*circuit.blocks, relay))]
    assert sparse_inputs.break_even(circuit) > 0
    assert [sparse_inputs.break_even(other) for other in others] == [0, 0, 0]


@pytest.mark.once
@pytest.mark.parametrize(("remat", "is_listed"), [(None, True), (9, False)])
def test_training_takes_lists_only_where_they_serve(monkeypatch, remat, is_listed):
    calls = []
    premultiplied = sparse_inputs.premultiplied
    monkeypatch.setattr(sparse_inputs, "premultiplied", lambda *given: calls.append(1) or premultiplied(*given))
    trials = st.Trials(sparse_counts(8), np.ones((8, 2)), onsets=np.arange(8))

    def losses(backend):
        weights = np.random.default_rng(2).normal(size=(CHANNELS, 2))
        net = st.Stack(st.Readout(CHANNELS, 2, weights=weights), backend=backend)
        trainer = st.Trainer(net, bp.optim.SGD(lr=0.1), trials, remat=remat)
        return trainer.fit(1, progress=False).batch_loss

    expected = losses("native")
    np.testing.assert_allclose(losses("loop"), expected, rtol=1e-5)
    assert bool(calls) == is_listed
