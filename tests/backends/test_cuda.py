"""The CUDA kernels against ``loop``: on the GPU if there is one, else on the CPU through cuda_shim/."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import brainevent
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.backends import build, loop, select, staged
from snn_trainer.backends.cuda import check as cuda_check
from snn_trainer.backends.cuda import runner as cuda
from snn_trainer.backends.select import Backend
from snn_trainer.backends.simulate import Chunking, simulate
from snn_trainer.cells import Leaky
from snn_trainer.circuit.core import INPUT, Block, Circuit, Port, Span, UnavailableError
from snn_trainer.circuit.terms import Dense, Normal, Uniform

pytestmark = pytest.mark.once

SHIM = Path(__file__).with_name("cuda_shim")
CHANNELS = 6
LOOP = Backend("loop", loop.run)


def graded(constants, state, ports):
    """No constants, and outputs that are 0 or any positive number."""
    v = 0.7 * state[0] + 0.3 * jnp.tanh(ports[0])
    return [v], [jnp.maximum(v, 0.0)]


def functions(constants, state, ports):
    x = jnp.tanh(ports[0] + 0.1 * state[0])
    smooth = (jnp.arctan, jnp.cos, jnp.cosh, jnp.exp, jnp.expm1, jnp.sin, jnp.sinh, jnp.tan, jnp.abs)
    v = sum(f(x) for f in smooth) + jnp.log(2 + x) + jnp.log1p(x * x) + jnp.sqrt(2 + x) + (2 + x) ** x
    steps = jnp.floor(x / 4 + 0.5) + jnp.ceil(x / 4 + 0.5) + jnp.fmod(x + 7, 5)
    return [v], [jnp.where(~(x > 2), 0.1 * v + steps, 0.0)]


def dropping(constants, state, ports):
    """Its second output comes back into its second port. The first is that output after dropout."""
    draw, current = ports
    v = 0.8 * state[0] + current
    spike = st.surrogates.Arctan()(v - 1)
    return [v - spike], [jnp.where(draw < 0.2, 0.0, spike), spike]


def of_cell(cell, size):
    rng = np.random.default_rng(size)
    drawn = {name: jnp.float32(parameter.draw(name, size, rng)) for name, parameter in cell.parameters(1.0).items()}
    constants = cell.prepare(drawn, 1.0)

    def function(values, state, ports):
        named = dict(zip(constants, values, strict=True))
        state, output = cell.step(named, dict(zip(cell.state, state, strict=True)), *ports)
        return [state[name] for name in cell.state], [output]

    return function, tuple(jnp.broadcast_to(x, size) for x in constants.values()), tuple(cell.state.values())


# Between them, the recurrent widths have 1, 2 and 4 groups, cached weights or none, and 1 or 2 neurons a thread.
LAYERS = {
    "AdLIF-33-recurrent": (st.AdLIF(), 33, True),
    "LIF-256-recurrent": (st.LIF(reset="subtract"), 256, True),
    "graded-1-recurrent": (graded, 1, True),
    "graded-1100-recurrent": (graded, 1100, True),
    "dropping-20-recurrent": (dropping, 20, True),
    "dropping-9": (dropping, 9, False),
    "ALIF-70": (st.ALIF(refractory=2), 70, False),
    "functions-5": (functions, 5, False),
    "Leaky-1": (Leaky(), 1, False),
}


def matrix(rows, columns, gain=1.0):
    return jnp.float32(np.random.default_rng([rows, columns]).normal(0, gain * rows**-0.5, (rows, columns)))


def make_block(name, source, channels):
    cell, size, recurrent = LAYERS[name]
    function, constants, rest = of_cell(cell, size) if isinstance(cell, st.Cell) else (cell, (), (0.2,))
    outputs = (name, f"{name} whole") if cell is dropping else (name,)
    terms = [Dense(source, matrix(channels, size, 12 if "LIF" in name else 1))]
    if recurrent:
        terms.append(Dense(outputs[-1], matrix(size, size), delay=1))
    ports = [Port(tuple(terms), jnp.full(size, 0.3))]
    if cell is dropping:
        ports = [Port((Uniform(0),)), Port((*terms, Normal(1, 0.3)), jnp.full(size, 0.3))]
    return Block(function, size, outputs, tuple(ports), constants, rest, label=name.partition("-")[0])


def chain(*names):
    blocks = [make_block(names[0], INPUT, CHANNELS)]
    for name in names[1:]:
        blocks.append(make_block(name, blocks[-1].outputs[0], blocks[-1].width))
    return Circuit(CHANNELS, tuple(blocks), blocks[-1].outputs, counted=names[:1])


def trials(steps, lengths):
    inputs = np.random.default_rng(0).normal(size=(steps, len(lengths), CHANNELS)).astype(np.float32)
    return inputs, Span(0, steps, jnp.array(lengths), jnp.arange(len(lengths), dtype=jnp.uint32))


def kernels_of(names):
    return [kernel for name in names for kernel in cuda.fitting(chain(name))]


def compile_for_host(text):
    text = (SHIM / "host.cpp").read_text().replace('#include "kernels.cu"', text)
    signatures = {name: tokens[:-1] for name, tokens in cuda.SIGNATURES.items()}
    options = {"extra_cflags": ["-O1", "-ffp-contract=off"], "extra_include_paths": [str(SHIM)]}
    return build.load(text, lambda name: brainevent.load_cpp_inline(name, text, signatures, **options))


@pytest.fixture(scope="module")
def library():
    on_gpu = jax.default_backend() == "gpu"
    if not on_gpu and not build.compiler():
        pytest.skip("no C++ compiler")
    kernels = kernels_of(LAYERS)
    return cuda.Library.of((cuda.compile_kernels if on_gpu else compile_for_host)(cuda.source(kernels)), kernels)


@pytest.fixture
def fused(library):
    return Backend("native", partial(staged.run, time_loop=library))


@pytest.fixture
def as_on_gpu(monkeypatch):
    """Makes ``select`` take its GPU branch, as in a new process."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(staged, "_UNROLL", 1)
    monkeypatch.setattr(cuda, "_checked", {})
    monkeypatch.setattr(cuda, "_failed", {})
    monkeypatch.setattr(cuda_check, "_winners", {})
    monkeypatch.setattr(select, "_explained", set())
    return monkeypatch


@pytest.fixture
def prebuilt(as_on_gpu, library):
    """The same, with the kernels that are already built."""
    as_on_gpu.setattr(cuda, "compile_kernels", lambda text: None)
    as_on_gpu.setattr(cuda.Library, "of", lambda _, kernels: cuda.Library({k: library.launchers[k] for k in kernels}))
    return as_on_gpu


def gradients(backend, circuit, inputs, span, **options):
    def loss(circuit, inputs):
        outputs, counts, _, _ = simulate(backend, circuit, inputs, span, **options)
        return jnp.sum((outputs - 0.3) ** 2) + sum(jnp.mean(x**2) for x in counts.values()), (outputs, counts)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(circuit, inputs)


def launches(backend, circuit, inputs, span):
    return str(jax.make_jaxpr(lambda: simulate(backend, circuit, inputs, span))()).count("ffi_call")


def assert_close(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("name", LAYERS)
def test_a_block_matches_the_loop(fused, name):
    arguments = chain(name), *trials(35, [35, 0, 16, 1, 17])
    found = gradients(fused, *arguments)
    assert_close(found, gradients(LOOP, *arguments))
    assert np.count_nonzero(found[1][0]) > 10
    assert launches(fused, *arguments) == 1


def test_state_and_its_gradient_cross_chunks_and_stages_that_no_kernel_fits(fused):
    circuit = chain("dropping-20-recurrent", "ALIF-70", "graded-1-recurrent", "Leaky-1")
    *before, slow, last = circuit.blocks
    forward, back = slow.ports[0].terms
    slow = replace(slow, ports=(Port((replace(forward, delay=2), replace(back, delay=3))),))
    arguments = replace(circuit, blocks=(*before, slow, last)), *trials(37, [37, 8, 20])
    chunking = Chunking(remat=8, truncate=24)
    assert_close(gradients(fused, *arguments, chunking=chunking), gradients(LOOP, *arguments, chunking=chunking))
    assert launches(fused, *arguments) == 3


@pytest.mark.parametrize("name", ["AdLIF-33-recurrent", "ALIF-70"])
def test_nothing_past_a_length_is_read(library, name):
    circuit = chain(name)
    (block,) = cuda.fitting(circuit).values()
    inputs, span = trials(20, [20, 3])

    @jax.jit
    def results(filling):
        currents = jnp.where(span.alive(), inputs @ matrix(CHANNELS, block.width, 12), filling)
        values, pull_back = jax.vjp(lambda block, x: library((block,), ((x,),), circuit.rest(2), span), block, currents)
        return values, pull_back((values[0], {name: currents}))

    jax.tree.map(np.testing.assert_array_equal, results(np.nan), results(0.0))


def test_kernels_that_pass_their_check_are_chosen_even_inside_a_trace(prebuilt):
    circuit = chain("dropping-20-recurrent", "Leaky-1")
    inputs, span = trials(20, [20, 9])

    @jax.jit
    def run(circuit):
        backend = select.select("auto", jax.eval_shape(lambda: circuit))
        assert backend.name == "native"
        return simulate(backend, circuit, inputs, span).outputs

    assert run.lower(circuit).as_text().count("snn_trainer_") >= len(circuit.blocks)
    assert_close(run(circuit), simulate(LOOP, circuit, inputs, span).outputs)


@pytest.mark.parametrize("kernel_wins", [False, True])
def test_a_wide_recurrent_block_is_timed_once_unless_native_insists(prebuilt, tmp_path, kernel_wins):
    times = [1.0, 2.0] if kernel_wins else [2.0, 1.0]
    prebuilt.setattr(cuda_check, "verify", lambda *_: None)
    prebuilt.setattr(cuda_check, "_seconds", lambda time_loop, case: times.pop(0))
    prebuilt.setattr(build, "cache_folder", lambda: tmp_path)
    circuit = chain("graded-1100-recurrent")
    assert launches(select.select("native", circuit), circuit, *trials(5, [5, 5, 5])) == 1
    assert len(times) == 2
    assert launches(select.select("auto", circuit), circuit, *trials(5, [5, 5, 5])) == kernel_wins
    prebuilt.setattr(cuda_check, "_winners", {})  # A later process finds the answer on disk: no time is left to pop.
    assert launches(select.select("auto", circuit), circuit, *trials(9, [9, 5, 5, 1])) == kernel_wins


def test_the_timing_runs_inside_a_trace_and_with_no_cache(prebuilt, library, tmp_path):
    (tmp_path / "a file").touch()
    prebuilt.setattr(build, "cache_folder", lambda: tmp_path / "a file")
    (block,) = cuda.fitting(chain("graded-1-recurrent")).values()
    jax.eval_shape(lambda block: cuda_check.beats_the_scan(library, block, 2, "graded"), block)
    assert list(cuda_check._winners.values()) in (["kernel"], ["scan"])


def test_a_wrong_gradient_fails_the_check_once_and_falls_back(prebuilt):
    launch = cuda.Launcher.launch
    launched = []

    def faulty(self, name, *arguments):
        launched.append(name)
        first, second, third = launch(self, name, *arguments)
        return first, second, third * (1.01 if name == "backward" else 1)

    prebuilt.setattr(cuda.Launcher, "launch", faulty)
    with pytest.warns(st.TrainingWarning, match=r"Leaky, 1 wide, failed the check against loop \(gradients differ"):
        assert select.select("auto", chain("Leaky-1")).name == "loop"
    launched.clear()
    with pytest.raises(st.InputError, match="failed the check"):
        select.select("native", chain("Leaky-1"))
    assert not launched


def test_a_kernel_that_cannot_be_launched_fails_the_check():
    examples = cuda.fitting(chain("Leaky-1"))
    with pytest.raises(UnavailableError, match="failed the check"):
        cuda_check.verify(cuda.Library.of("unregistered", list(examples)), list(examples.values()))


@pytest.mark.parametrize(
    ("error", "advice"),
    [(brainevent.NvccNotFoundError("no nvcc"), r"snn_trainer\[cuda\]"), (RuntimeError("error: no room"), "no room")],
)
def test_a_failed_build_falls_back_and_says_why(as_on_gpu, error, advice):
    def failing(*_, **__):
        raise error

    as_on_gpu.setattr(brainevent, "load_cuda_inline", failing)
    as_on_gpu.setattr(build, "_failures", {})
    with pytest.warns(st.TrainingWarning, match=advice):
        assert select.select("auto", chain("dropping-9")).name == "loop"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_nvcc_builds_and_brainevent_loads_the_kernels(monkeypatch):
    names = ("dropping-20-recurrent", "graded-1100-recurrent", "functions-5")
    monkeypatch.setattr(brainevent, "load_cuda_inline", partial(brainevent.load_cuda_inline, compute_capability="9.0"))
    name = cuda.compile_kernels(cuda.source(kernels_of(names)))
    (built, *_) = build.cache_folder().glob(f"{name}_*/{name}.*")
    assert b"recurrent_backward" in built.read_bytes()
