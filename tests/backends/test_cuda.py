"""The CUDA kernels against ``loop``: on the GPU if there is one, else on the CPU through cuda_shim/."""

import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import brainevent
import brainpy as bp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer import process
from snn_trainer.backends import build, loop, select, staged, timings
from snn_trainer.backends.cuda import check as cuda_check
from snn_trainer.backends.cuda import runner as cuda
from snn_trainer.backends.cuda.launch import Launcher
from snn_trainer.backends.cuda.stage import LoopKernel
from snn_trainer.backends.select import Backend
from snn_trainer.backends.simulate import Chunking, simulate
from snn_trainer.cells import Leaky
from snn_trainer.circuit.core import INPUT, Block, Circuit, Port, Span
from snn_trainer.circuit.terms import Dense, Normal, Route, Uniform
from snn_trainer.networks.mode import Mode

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


def network(populations, *wiring):
    """The first population is driven, and the last is read out."""
    first, *_, last = (*populations, *populations)
    projections = [st.Projection("input", first), st.Projection(last, "out")]
    projections += [st.Projection(source, target, **options) for source, target, options in wiring]
    return st.Network(CHANNELS, populations | {"out": st.Population(2, Leaky())}, projections, "out")


def neurons(size, cell=None, **options):
    return st.Population(size, cell or st.LIF(threshold=0.2), bias=0.15, **options)


NETWORKS = {
    "E/I": lambda: network(
        {"E": neurons(80, excitatory=1.0), "I": neurons(20, st.ALIF(threshold=0.2), excitatory=0.0)},
        *((source, target, {}) for source in "EI" for target in "EI"),
    ),
    "two areas": lambda: network(
        {"a": neurons(33), "b": neurons(70, st.CubaLIF(threshold=0.1))},
        ("a", "a", {}),
        ("a", "b", {"delay": 5.0}),
        ("b", "a", {"delay": 6.0, "connect": 0.3}),
    ),
    "delays": lambda: network(
        {"a": neurons(40)}, ("a", "a", {"delay": 2.0}), ("a", "a", {"delay": st.Parameter((0.0, 2.0), (0.0, 2.0))})
    ),
    "two ports": lambda: network(
        {"a": neurons(50, st.CobaLIF(threshold=0.2))}, *(("a", "a", {"port": port}) for port in st.CobaLIF.ports[-2:])
    ),
}


def circuit_of(name):
    return NETWORKS[name]().graph.circuit(Mode(training=True)) if name in NETWORKS else chain(name)


def kernels_of(names):
    return list(dict.fromkeys(LoopKernel.of(stage) for name in names for stage in staged.time_loops(circuit_of(name))))


def compile_for_host(text):
    text = (SHIM / "host.cpp").read_text().replace('#include "kernels.cu"', text)
    signatures = {name: tokens[:-1] for name, tokens in cuda.SIGNATURES.items()}
    options = {"extra_cflags": ["-O1", "-ffp-contract=off"], "extra_include_paths": [str(SHIM)]}
    return build.load(text, lambda name: brainevent.load_cpp_inline(name, text, signatures, **options))


@pytest.fixture(scope="module")
def launchers():
    on_gpu = jax.default_backend() == "gpu"
    if not on_gpu and not build.compiler():
        pytest.skip("no C++ compiler")
    kernels = kernels_of([*LAYERS, *NETWORKS])
    library = (cuda.compile_kernels if on_gpu else compile_for_host)(cuda.source(kernels))
    return {kernel: Launcher(library, place, kernel) for place, kernel in enumerate(kernels)}


@pytest.fixture
def fused(as_on_gpu, launchers):
    as_on_gpu.setattr(cuda, "_verdicts", launchers)
    return select.select("native", chain("Leaky-1"))


@pytest.fixture
def as_on_gpu(monkeypatch):
    """Makes ``select`` take its GPU branch, as in a new process."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(staged, "_UNROLL", 1)
    monkeypatch.setattr(cuda, "_verdicts", {})
    monkeypatch.setattr(timings, "_measured", {})
    select._explained.clear()
    return monkeypatch


@pytest.fixture
def prebuilt(as_on_gpu, launchers):
    """The same, with the kernels that are already built."""
    as_on_gpu.setattr(cuda, "compile_kernels", lambda text: None)
    as_on_gpu.setattr(cuda, "Launcher", lambda library, place, kernel: launchers[kernel])
    return as_on_gpu


def gradients(backend, circuit, inputs, span, **options):
    def loss(circuit, inputs):
        outputs, counts, _, _ = simulate(backend, circuit, inputs, span, **options)
        return jnp.sum((outputs - 0.3) ** 2) + sum(jnp.mean(x**2) for x in counts.values()), (outputs, counts)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True, allow_int=True))(circuit, inputs)


def launches(backend, circuit, inputs, span):
    return str(jax.make_jaxpr(lambda: simulate(backend, circuit, inputs, span))()).count("ffi_call")


def assert_close(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if theirs.dtype == jax.float0:
            continue
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("name", LAYERS)
def test_a_block_matches_the_loop(fused, name):
    arguments = chain(name), *trials(35, [35, 0, 16, 1, 17])
    found = gradients(fused, *arguments)
    assert_close(found, gradients(LOOP, *arguments))
    assert np.count_nonzero(found[1][0]) > 10
    assert launches(fused, *arguments) == 1


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_runs_in_kernels_alone_and_matches_the_loop(fused, name):
    circuit = circuit_of(name)
    inputs, span = trials(23, [23, 0, 9])
    arguments = circuit, 8 * np.abs(inputs), span
    chunking = Chunking(remat=4, truncate=12) if name == "two areas" else None  # Shorter than its delays.
    found = gradients(fused, *arguments, chunking=chunking)
    assert_close(found, gradients(LOOP, *arguments, chunking=chunking))
    assert all(counts.any() for counts in found[1][1].values())
    assert fused.name == "native" and launches(fused, *arguments) == 2  # The populations' loop, and the readout's.


@pytest.mark.parametrize("name", ["AdLIF-33-recurrent", "ALIF-70"])
def test_nothing_past_a_length_is_read(launchers, name):
    circuit = chain(name)
    ((block,),) = staged.time_loops(circuit)
    inputs, span = trials(20, [20, 3])
    launcher = launchers[LoopKernel.of([block])]

    @jax.jit
    def results(filling):
        currents = jnp.where(span.alive(), inputs @ matrix(CHANNELS, block.width, 12), filling)
        values, pull_back = jax.vjp(
            lambda block, x: launcher((block,), ((x,),), circuit.rest(2), span), block, currents
        )
        return values, pull_back((values[0], {name: currents}))

    jax.tree.map(np.testing.assert_array_equal, results(np.nan), results(0.0))


def test_a_trainer_checks_its_kernels_says_what_runs_each_population_and_trains_as_on_loop(prebuilt):
    def trained(backend):
        inputs = np.random.default_rng(0).poisson(0.5, (12, 4, CHANNELS))
        trainer = st.Classifier(NETWORKS["E/I"](), None, st.Trials(inputs, [0, 1, 0, 1]), batch_size=2, backend=backend)
        first = trainer.net.projections[0].W.value
        losses = trainer.fit(2, progress=False).batch_loss
        assert not np.array_equal(first, trainer.net.projections[0].W.value)  # It was not given away.
        return trainer, losses

    (ours, found), (plain, expected) = trained("native"), trained("loop")
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert (ours.backend, ours.backends) == ("native", dict.fromkeys(["E", "I", "out"], "CUDA kernel"))
    assert set(plain.backends.values()) == {"XLA"}
    with jax.default_device("cpu"):
        assert ours.backends["E"] == "CPU kernel"


@pytest.mark.parametrize("kind", [bp.dyn.ExpIF, bp.dyn.QuaIF])
def test_the_check_can_be_passed_by_neurons_that_overflow(kind):
    with bp.math.training_environment(dt=1.0):
        net = bp.Sequential(bp.dnn.Dense(CHANNELS, 8), kind(8, spk_fun=bp.math.surrogate.Arctan()), bp.dnn.Dense(8, 1))
    trainer = st.Trainer(net, data=st.Trials(np.ones((3, 2, CHANNELS)), np.ones(2), dt=1.0))
    (stage,) = staged.time_loops(trainer.driver.circuit(Mode(training=True)))
    assert cuda_check.fault(staged.scan, stage) is None


@pytest.mark.parametrize("kernel_wins", [False, True])
def test_a_loop_is_timed_once_unless_native_insists(prebuilt, launchers, tmp_path, kernel_wins):
    times = [1.0, 2.0] if kernel_wins else [2.0, 1.0]
    prebuilt.setattr(cuda, "_verdicts", launchers)
    prebuilt.setattr(timings, "seconds", lambda *_: times.pop(0))
    prebuilt.setattr(build, "cache_folder", lambda: tmp_path)
    circuit = chain("graded-1-recurrent", "Leaky-1")
    assert launches(select.select("native", circuit), circuit, *trials(5, [5, 5, 5])) == 2
    assert len(times) == 2
    assert launches(select.select("auto", circuit), circuit, *trials(5, [5, 5, 5])) == 1 + kernel_wins
    prebuilt.setattr(timings, "_measured", {})  # A later process finds the answer on disk: no time is left to pop.
    backend = select.select("auto", circuit)
    assert backend.name == ("native" if kernel_wins else "mixed")
    assert ("proved faster" in backend.runner_of("graded-1-recurrent")) != kernel_wins


def test_the_check_and_the_timing_run_inside_a_trace_and_with_no_cache(prebuilt, tmp_path):
    (tmp_path / "a file").touch()
    prebuilt.setattr(build, "cache_folder", lambda: tmp_path / "a file")
    prebuilt.setattr(cuda_check, "_TIMED_LENGTHS", np.full(2, 5))
    jax.eval_shape(lambda circuit: select.select("auto", circuit).max_events_per_step, chain("graded-1-recurrent"))
    assert [type(verdict) for verdict in cuda._verdicts.values()] == [Launcher]
    assert [lead > 0 for lead in timings._measured.values()] == [True]


def test_a_wrong_kernel_is_found_once_and_alone_falls_back(prebuilt):
    launch = Launcher.launch
    launched = []

    def faulty(self, name, *arguments):
        launched.append(name)
        first, second, third = launch(self, name, *arguments)
        return first, second, third * (1.01 if name == "backward" else 1)  # Only one of the cells has constants.

    prebuilt.setattr(Launcher, "launch", faulty)
    circuit = chain("dropping-9", "Leaky-1")
    with pytest.warns(st.TrainingWarning, match=r"for 'Leaky-1': .* failed the check against loop \(gradients differ"):
        backend = select.select("auto", circuit)
    assert (backend.name, backend.runner_of("dropping-9")) == ("mixed", "CUDA kernel")
    launched.clear()
    with pytest.raises(st.InputError, match="failed the check"):
        select.select("native", circuit)
    assert not launched


def test_a_kernel_that_cannot_be_launched_fails_the_check():
    (stage,) = staged.time_loops(chain("Leaky-1"))
    assert "unregistered" in cuda_check.fault(Launcher("unregistered", 0, LoopKernel.of(stage)), stage)


def test_a_loop_that_no_kernel_fits_is_named(as_on_gpu):
    ports = (Port((Dense(INPUT, matrix(CHANNELS, 13_000)), Route.whole("wide", 13_000, delay=1))),)
    circuit = Circuit(CHANNELS, (Block(graded, 13_000, ("wide",), ports, (), (0.0,)),), ("wide",))
    with pytest.warns(st.TrainingWarning, match="no kernel for 'wide': .* shared memory"):
        assert select.select("native", circuit).name == "loop"


def test_rocm_is_not_taken_for_cuda(as_on_gpu):
    as_on_gpu.setattr(process, "device", lambda: SimpleNamespace(client=SimpleNamespace(platform_version="rocm 70100")))
    with pytest.raises(st.InputError, match="runs ROCm"):
        select.select("native", chain("Leaky-1"))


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
    names = ("dropping-20-recurrent", "graded-1100-recurrent", "functions-5", "two areas")
    monkeypatch.setattr(brainevent, "load_cuda_inline", partial(brainevent.load_cuda_inline, compute_capability="9.0"))
    name = cuda.compile_kernels(cuda.source(kernels_of(names)))
    (built, *_) = build.cache_folder().glob(f"{name}_*/{name}.*")
    assert b"recurrent_backward" in built.read_bytes()
