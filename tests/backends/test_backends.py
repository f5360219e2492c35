"""Every back end on random circuits: against NumPy, and against ``loop``, whose gradients are JAX's own."""

import platform
from dataclasses import replace
from functools import cache

import circuits
import jax
import numpy as np
import pytest

from snn_trainer.backends import build, loop, staged
from snn_trainer.backends.cpu import layout, slabs
from snn_trainer.backends.cpu import runner as cpu
from snn_trainer.backends.select import Backend, select
from snn_trainer.backends.simulate import Chunking, simulate
from snn_trainer.backends.stream import Stream, Streamed
from snn_trainer.circuit.core import INPUT, Block, Circuit, Port
from snn_trainer.circuit.plan import plan
from snn_trainer.circuit.terms import Convolution, Dense, Filter, Maximum, Route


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
    stream = Stream(lambda: lambda shape: Streamed.of(name, circuit, {}))
    for trials in (1, 11, 11):
        streamed = np.where(span.alive()[:, :trials], [stream(x[:trials]) for x in inputs], 0)
        np.testing.assert_allclose(streamed, trace.outputs[:, :trials], atol=1e-4)
        stream.reset()


@pytest.fixture(scope="module")
def case():
    """A circuit with every kind of term, a ragged batch, and what ``loop`` makes of them."""
    circuit = circuits.random_circuit(3)
    inputs, span = circuits.random_inputs(3)
    return circuit, inputs, span, circuits.results(select("loop", circuit), circuit, inputs, span)


def assert_native_agrees(case, **options):
    circuit, inputs, span, reference = case
    assert_agree(circuits.results(select("native", circuit), circuit, inputs, span, **options), reference)


@pytest.mark.once
def test_stage_by_stage_agrees_with_the_loop(case):
    circuit, inputs, span, reference = case
    assert_agree(circuits.results(Backend("loop", staged.run), circuit, inputs, span), reference)


@pytest.mark.once
def test_the_loop_agrees_with_itself_in_stretches(case, monkeypatch):
    circuit, inputs, span, reference = case
    monkeypatch.setattr(loop, "_HUGE", 0)
    assert span.steps % loop._STRETCH
    assert_agree(circuits.results(select("loop", circuit), circuit, inputs, span), reference)


@pytest.mark.once
@pytest.mark.parametrize(("small_matrix", "remat"), [(0, None), (10**9, 7)])
def test_native_agrees_with_the_loop_hoisted_or_not_and_in_chunks(case, monkeypatch, small_matrix, remat):
    monkeypatch.setattr(layout, "_SMALL_MATRIX", small_matrix)
    assert_native_agrees(case, chunking=Chunking(remat))


@pytest.mark.once
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86-64's")
@pytest.mark.parametrize("target", ["x86-64", "haswell"])
def test_registers_of_other_widths_agree(case, monkeypatch, target):
    if target == "haswell" and "avx2" not in build.processor():
        pytest.skip("this processor has no AVX2")
    flags = [flag.replace("native", target).replace("-O2", "-Og") for flag in build.compiler_flags()]
    monkeypatch.setattr(build, "compiler_flags", lambda: flags)
    monkeypatch.setattr(cpu, "runtime", cache(cpu.runtime.__wrapped__))
    monkeypatch.setattr(cpu, "_loaded", set())
    assert_native_agrees(case)
    assert_native_agrees(pooled_case())


@cache
def pooled_case():
    """A convolution of many channels, between max pools."""
    rng = np.random.default_rng(0)
    into, kernels = (np.float32(rng.normal(0, 0.3, shape)) for shape in ((84, 9 * 6 * 38), (17, 9, 3, 2)))
    terms = {
        "a": (Dense(INPUT, into), 9 * 6 * 38),
        "b": (Maximum("a", (9, 6, 38), (2, 2), (2, 2)), 9 * 3 * 19),
        "c": (Convolution("b", kernels, (9, 3, 19), padding=((1, 2), (0, 1))), 17 * 4 * 19),
        "d": (Maximum("c", (17, 4, 19), (2, 3), (1, 2), delay=1), 17 * 3 * 9),
    }
    blocks = (
        Block(circuits.leaky, width, (name,), (Port((term,)),), (np.full(width, 0.5, "f"),), (0.0,))
        for name, (term, width) in terms.items()
    )
    circuit = Circuit(84, tuple(blocks), ("d",))
    inputs, span = circuits.random_inputs(0, steps=6, trials=3)
    return circuit, inputs, span, circuits.results(select("loop", circuit), circuit, inputs, span)


@pytest.mark.once
@pytest.mark.parametrize("remat", [None, 4])
def test_wide_channels_that_never_meet_agree_when_run_in_slabs(remat):
    rng = np.random.default_rng(0)
    image, width = (6, 20, 22), 2640
    factors, leak = np.float32(rng.uniform(0.3, 0.9, (2, width)))
    ports = Port((Filter(INPUT, factors[None]),), factors), Port((Route.whole("z", width, delay=2),))
    pooled = Port((Maximum("z", image, (2, 2), (2, 2)),))
    blocks = (
        Block(circuits.spiking, width, ("z", "v"), ports, (leak,), (leak / 2,)),
        Block(circuits.leaky, width // 4, ("y",), (pooled,), (leak[::4],), (0.0,)),
    )
    circuit = Circuit(width, blocks, ("y",), counted=("z",))
    assert slabs.divided(circuit)[1] == 3
    inputs, span = np.float32(rng.normal(0, 1, (11, 4, width))), circuits.random_inputs(0, steps=11, trials=4)[1]
    reference = circuits.results(select("loop", circuit), circuit, inputs, span)
    assert_native_agrees((circuit, inputs, span, reference), chunking=Chunking(remat))


def recurrent_layer(seed, width=40):
    rng = np.random.default_rng(seed)
    terms = (Dense(INPUT, np.float32(rng.normal(0, 0.3, (84, width)))), Dense("z", -np.eye(width, dtype="f"), 1))
    block = Block(circuits.spiking, width, ("z", "v"), (Port(terms), Port(())), (np.full(width, 0.8, "f"),), (0.0,))
    return Circuit(84, (block,), ("v",))


@pytest.mark.once
def test_the_gradient_is_the_same_with_the_tape_and_without():
    inputs, span = circuits.random_inputs(2, steps=100, density=0.3)
    early = np.float32(np.arange(100) < 40)[:, None, None] * np.ones((100, 11, 40), "f")  # Later tiles are skipped.

    def pull_back(name, circuit):
        return jax.vjp(lambda circuit: simulate(select(name, circuit), circuit, inputs, span).outputs, circuit)[1]

    first = pull_back("native", recurrent_layer(0))
    taped = jax.block_until_ready(first(early))
    again = jax.block_until_ready(first(early))
    jax.block_until_ready(pull_back("native", recurrent_layer(1)))  # Records over the tape.
    for replayed in (again, first(early)):
        jax.tree.map(np.testing.assert_array_equal, replayed, taped)
    assert_agree(taped, pull_back("loop", recurrent_layer(0))(early))


@pytest.mark.once
def test_a_constant_has_its_gradient_when_the_others_have_none():
    inputs, span = circuits.random_inputs(2, density=0.3)
    (block,) = recurrent_layer(0, width=70).blocks

    def scaled(constants, state, ports):
        return circuits.spiking((constants[0] * constants[1],), state, ports)

    def loss(factor, name):
        circuit = Circuit(84, (replace(block, function=scaled, constants=(*block.constants, factor)),), ("v",))
        return (simulate(select(name, circuit), circuit, inputs, span).outputs ** 2).sum()

    native, reference = (jax.grad(loss)(np.full(70, 0.9, "f"), name) for name in ("native", "loop"))
    assert np.all(reference)
    assert_agree(native, reference)
