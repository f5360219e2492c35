"""Every back end on random circuits: against NumPy, and against ``loop``, whose gradients are JAX's own."""

import circuits
import jax
import numpy as np
import pytest

from snn_trainer.backends import staged
from snn_trainer.backends.circuit import INPUT, Block, Circuit, Port
from snn_trainer.backends.plan import plan
from snn_trainer.backends.select import Backend, select
from snn_trainer.backends.simulate import Chunking, simulate
from snn_trainer.backends.stream import Stream
from snn_trainer.backends.terms import Route


def assert_agree(ours, reference):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(reference), strict=True):
        assert np.linalg.norm(a - b) <= 2e-4 * np.linalg.norm(b)


def test_the_plan_joins_loops_and_leaves_a_chain_apart():
    def block(name, *sources):
        return Block(circuits.leaky, 1, (name,), (Port(tuple(Route.whole(x, 1, delay=1) for x in sources)),))

    chain = (block("a", INPUT, "a"), block("b", "a"), block("c", "b", "c"))
    assert plan(Circuit(1, chain, ("c",))) == [(0,), (1,), (2,)]
    looped = (block("a", "b", "d"), block("b", INPUT), block("c", "a"), block("d", "a"))
    assert plan(Circuit(1, looped, ("c",))) == [(1,), (0, 3), (2,)]


@pytest.mark.parametrize("name", ["loop", "native"])
def test_runs_and_streams_equal_a_numpy_simulation(name):
    circuit = circuits.random_circuit(0, draws=False)
    inputs, span = circuits.random_inputs(0)
    expected = circuits.by_hand(circuit, inputs, span)
    trace = jax.jit(lambda: simulate(select(name, circuit), circuit, inputs, span))()
    assert 0.01 < expected["z1"].mean() < 0.5
    np.testing.assert_array_equal(trace.signals["z1"], expected["z1"])
    np.testing.assert_array_equal(trace.counts["z2"], expected["z2"].sum(0))
    np.testing.assert_allclose(trace.outputs, np.concatenate([expected["y"], expected["v2"]], -1), atol=1e-4)
    stream = Stream(circuit)
    stream(inputs[0, :3])
    stream.reset()
    np.testing.assert_allclose([stream(x[:1]) for x in inputs], trace.outputs[:, :1], atol=1e-4)


def test_stage_by_stage_and_in_chunks_agree_with_the_loop():
    circuit = circuits.random_circuit(1)
    inputs, span = circuits.random_inputs(1)
    reference = circuits.results(select("loop", circuit), circuit, inputs, span)
    by_stage = Backend("loop", staged.run)
    assert_agree(circuits.results(by_stage, circuit, inputs, span, chunking=Chunking(remat=7)), reference)
