"""The CUDA kernels against ``loop``: on the GPU if there is one, else on the CPU through cuda_shim/."""

import shutil
from functools import partial
from pathlib import Path

import brainevent
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.cells import Leaky
from snn_trainer.kernels import build, chunks, cuda, cuda_check, loop, select
from snn_trainer.kernels.chain import Kind, Link, Span
from snn_trainer.kernels.codegen import UnavailableError

SHIM = Path(__file__).with_name("cuda_shim")


class Graded(st.Cell):
    """No constants, a resting value that is not 0, and outputs that are 0 or any positive number."""

    state = {"v": 0.2}

    def step(self, constants, state, current):
        v = 0.7 * state["v"] + 0.3 * jnp.tanh(current)
        return {"v": v}, jnp.maximum(v, 0.0)


class Functions(st.Cell):
    state = {"v": 0.0}

    def step(self, constants, state, current):
        x = jnp.tanh(current + 0.1 * state["v"])
        smooth = (jnp.arctan, jnp.cos, jnp.cosh, jnp.exp, jnp.expm1, jnp.sin, jnp.sinh, jnp.tan, jnp.abs)
        v = sum(f(x) for f in smooth) + jnp.log(2 + x) + jnp.log1p(x * x) + jnp.sqrt(2 + x) + (2 + x) ** x
        return {"v": v}, jnp.where(~(x > 2), 0.1 * v + jnp.floor(x / 4 + 0.5) + jnp.ceil(x / 4 + 0.5), 0.0)


# Between them, the recurrent widths have 1, 2 and 4 groups, cached weights or none, and 1 or 2 neurons a thread.
LAYERS = {
    "AdLIF-33-recurrent": (st.AdLIF(), 33, True),
    "LIF-256-recurrent": (st.LIF(reset="subtract"), 256, True),
    "Graded-1-recurrent": (Graded(), 1, True),
    "Graded-1100-recurrent": (Graded(), 1100, True),
    "ALIF-70": (st.ALIF(refractory=2), 70, False),
    "Functions-5": (Functions(), 5, False),
    "Leaky-1": (Leaky(), 1, False),
}


def make_link(name, inputs=6, **kind):
    cell, size, recurrent = LAYERS[name]
    rng = np.random.default_rng(size)
    drawn = {key: jnp.asarray(p.draw(key, size, rng), jnp.float32) for key, p in cell.parameters(1.0).items()}
    constants = {key: jnp.broadcast_to(value, size) for key, value in cell.prepare(drawn, 1.0).items()}

    def matrix(rows):
        return jnp.asarray(rng.normal(0, rows**-0.5, (rows, size)), jnp.float32)

    gain = 12 if "LIF" in name else 1
    weights, feedback = gain * matrix(inputs), matrix(size) if recurrent else None
    return Link(weights, jnp.full(size, 0.3), feedback, constants, Kind(cell, size, **kind))


def make_span(steps, lengths):
    return Span(0, steps, jnp.array(lengths), jnp.arange(len(lengths), dtype=jnp.uint32))


def compile_for_host(text):
    text = (SHIM / "host.cpp").read_text().replace('#include "kernels.cu"', text)
    signatures = {name: tokens[:-1] for name, tokens in cuda.SIGNATURES.items()}
    options = {"extra_cflags": ["-O1", "-ffp-contract=off"], "extra_include_paths": [str(SHIM)]}
    return build.load(text, lambda name: brainevent.load_cpp_inline(name, text, signatures, **options))


@pytest.fixture(scope="module")
def library():
    layers = tuple(cuda.Layer.of(make_link(name)) for name in LAYERS)
    if jax.default_backend() == "gpu":
        return cuda.Library(cuda._compile(cuda.source(layers)), layers)
    if not shutil.which("c++"):
        pytest.skip("no C++ compiler")
    return cuda.Library(compile_for_host(cuda.source(layers)), layers)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def as_on_gpu(monkeypatch, library):
    """Makes ``select`` take its GPU branch, with the kernels that are already built."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(cuda, "_compile", lambda text: library.name)
    monkeypatch.setattr(cuda, "Library", lambda name, layers: library)
    monkeypatch.setattr(cuda, "_checked", {})
    monkeypatch.setattr(cuda, "_failed", {})
    monkeypatch.setattr(select, "_explained", set())
    return monkeypatch


def gradients(time_loop, links, inputs, span, chunking=None):
    def loss(links, inputs):
        result = chunks.run(partial(loop.run, time_loop=time_loop), links, inputs, span, chunking or chunks.Chunking())
        return jnp.sum((result.outputs - 0.3) ** 2) + jnp.mean(result.counts[0] ** 2), (result.outputs, result.counts)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(links, inputs)


def assert_close(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


def random_inputs(span):
    return np.random.default_rng(0).normal(size=(span.steps, len(span.lengths), 6)).astype(np.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_the_loop(library, name):
    links, span = [make_link(name)], make_span(35, [35, 0, 16, 1, 17])
    found = gradients(library, links, random_inputs(span), span)
    assert_close(found, gradients(loop.scan_cell, links, random_inputs(span), span))
    assert np.count_nonzero(found[1][0]) > 10


def test_state_and_its_gradient_cross_chunks(library):
    links = [
        make_link("AdLIF-33-recurrent", noise=0.3, dropout=0.2),
        make_link("ALIF-70", 33),
        make_link("Leaky-1", 70),
    ]
    arguments = links, random_inputs(span := make_span(37, [37, 8, 20])), span, chunks.Chunking(remat=8, truncate=24)
    assert_close(gradients(library, *arguments), gradients(loop.scan_cell, *arguments))


@pytest.mark.parametrize("name", ["AdLIF-33-recurrent", "ALIF-70"])
def test_nothing_past_a_length_is_read(library, name):
    link, span = make_link(name), make_span(20, [20, 3])

    def results(filling):
        currents = jnp.where(span.alive(), random_inputs(span) @ link.weights, filling)
        values, pull_back = jax.vjp(lambda link, x: library(link, x, link.rest(2), span), link, currents)
        return values, pull_back((values[0], currents))

    jax.tree.map(np.testing.assert_array_equal, results(np.nan), results(0.0))


def test_kernels_that_pass_their_check_are_chosen_even_inside_a_trace(as_on_gpu):
    links, span = [make_link("AdLIF-33-recurrent"), make_link("Leaky-1", 33)], make_span(20, [20, 9])
    rest = [link.rest(2) for link in links]

    @jax.jit
    def run(links):
        backend = select.select("auto", jax.eval_shape(lambda: links))
        assert backend.name == "native"
        return backend.run(links, random_inputs(span), rest, span).outputs

    assert run.lower(links).as_text().count("snn_trainer_") >= len(links)
    assert_close(run(links), loop.run(links, random_inputs(span), rest, span).outputs)


@pytest.mark.parametrize(("requested", "fused"), [("auto", False), ("native", True)])
def test_only_native_insists_on_fusing_a_wide_recurrent_layer(as_on_gpu, requested, fused):
    as_on_gpu.setattr(cuda_check, "verify", lambda *_: None)
    link, span = make_link("Graded-1100-recurrent"), make_span(5, [5])
    run = select.select(requested, [link, make_link("Leaky-1", 1100)]).run
    traced = jax.make_jaxpr(lambda: run([link], random_inputs(span), [link.rest(1)], span))()
    assert ("ffi_call" in str(traced)) == fused


def test_a_wrong_gradient_fails_the_check_once_and_falls_back(as_on_gpu):
    kernel, launches = cuda._Call.kernel, []

    def faulty(self, name, *arguments):
        launches.append(name)
        first, second, third = kernel(self, name, *arguments)
        return first, second, third * (1.01 if name == "backward" else 1)

    as_on_gpu.setattr(cuda._Call, "kernel", faulty)
    links = [make_link("Leaky-1")]
    with pytest.warns(st.TrainingWarning, match=r"1 Leaky neurons failed the check against loop \(gradients differ"):
        assert select.select("auto", links).name == "loop"
    launches.clear()
    with pytest.raises(st.InputError, match="failed the check"):
        select.select("native", links)
    assert not launches


def test_a_kernel_that_cannot_be_launched_fails_the_check():
    link = make_link("Leaky-1")
    with pytest.raises(UnavailableError, match="failed the check"):
        cuda_check.verify(cuda.Library("unregistered", (cuda.Layer.of(link),)), [link])


def test_a_failed_build_falls_back(monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("nvcc not found")

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(brainevent, "load_cuda_inline", no_compiler)
    monkeypatch.setattr(cuda, "_failed", {})
    with pytest.warns(st.TrainingWarning, match="nvcc not found"):
        assert select.select("auto", [make_link("Functions-5")]).name == "loop"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_nvcc_builds_and_brainevent_loads_the_kernels(monkeypatch):
    names = ("AdLIF-33-recurrent", "Graded-1100-recurrent", "Functions-5")
    monkeypatch.setattr(brainevent, "load_cuda_inline", partial(brainevent.load_cuda_inline, compute_capability="9.0"))
    name = cuda._compile(cuda.source([cuda.Layer.of(make_link(name)) for name in names]))
    (built, *_) = Path(brainevent.get_cache_dir()).glob(f"{name}_*/{name}.*")
    assert b"recurrent_backward" in built.read_bytes()
