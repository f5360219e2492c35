"""NIR both ways, against other simulators' traces and a NumPy reading of NIR's equations."""

import brainpy as bp
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.cli import main

nir = pytest.importorskip("nir")
pytestmark = pytest.mark.once


def first_spikes(net, inputs):
    return np.float32(st.Trainer(net).record(st.Trials(inputs)).spikes["layers.0"])


def row(*nodes):
    return nir.NIRGraph.from_list(*nodes, type_check=False)


def wired(edges, inputs=2, outputs=2, **nodes):
    ends = {"in": nir.Input(np.array([inputs])), "out": nir.Output(np.array([outputs]))}
    return nir.NIRGraph(ends | nodes, [tuple(edge.split(">")) for edge in edges.split()], type_check=False)


def node(kind, size=2, **values):
    return getattr(nir, kind)(**{name: np.full(size, value, float) for name, value in values.items()})


def lif(size=2, **values):
    return node("LIF", size, **{"tau": 0.005, "r": 1, "v_leak": 0, "v_threshold": 1} | values)


def run(graph, inputs, dt=1.0, backend="loop", **options):
    """One trial, (T, F)."""
    net = st.from_nir(graph, dt=dt, backend=backend, **options)
    return np.asarray(net.run(np.asarray(inputs, np.float32)[:, None]))[:, 0]


def simulate(neurons, currents, dt, method="euler", reset="zero", recurrent=None):
    """NIR's equations in float64, in seconds."""
    p, seconds = vars(neurons), dt / 1000

    def share(tau):
        return seconds / tau if method == "euler" else 1 - np.exp(-seconds / tau)

    v = i = output = np.zeros(currents.shape[1])
    outputs = []
    for current in currents:
        current = current if recurrent is None else current + recurrent @ output
        if "tau_syn" in p:
            current = i = i + share(p["tau_syn"]) * (p["w_in"] * current - i)
        if "v_leak" in p:
            output = v = v + share(p.get("tau", p.get("tau_mem"))) * (p["v_leak"] - v + p["r"] * current)
        else:
            output = v = v + seconds * p["r"] * current
        if "v_threshold" in p:
            output = v > p["v_threshold"]
            v = np.where(output, p["v_reset"] if reset == "zero" else v - p["v_threshold"], v)
        outputs.append(output)
    return np.array(outputs, float)


def random_neurons(kind, size, rng, **fixed):
    leaky = {"r": (0.5, 3), "v_leak": (-0.3, 0.3)}
    ranges = {"I": {"r": (100, 400)}, "LI": {"tau": (0.002, 0.01), **leaky}}
    ranges["CubaLI"] = {"tau_syn": (0.001, 0.004), "tau_mem": (0.002, 0.01), "w_in": (0.5, 2), **leaky}
    firing = {"v_threshold": (0.4, 1.2), "v_reset": (-0.4, 0.2)} if kind.endswith("F") else {}
    values = {name: rng.uniform(*ends, size) for name, ends in (ranges[kind.removesuffix("F")] | firing).items()}
    return getattr(nir, kind)(**values | {name: np.full(size, value) for name, value in fixed.items()})


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("kind", "method", "reset"),
    [
        ("I", None, None),
        ("IF", None, "subtract"),
        ("LI", "exponential", None),
        ("LIF", None, None),
        ("CubaLI", "euler", None),
        ("CubaLIF", "exponential", "zero"),
    ],
)
def test_neurons_follow_nirs_equations_and_survive_export(kind, method, reset, rng):
    neurons = random_neurons(kind, 5, rng, **{"v_reset": 0.0} if reset == "subtract" else {})
    weight, bias, feedback = rng.normal(0.5, 1, (5, 3)), rng.normal(0, 0.3, 5), rng.normal(0, 0.2, (5, 5))
    graph = wired("in>w w>n n>v v>n n>out", 3, 5, w=nir.Affine(weight, bias), n=neurons, v=nir.Linear(feedback))
    inputs = rng.random((60, 3))
    expected = simulate(neurons, inputs @ weight.T + bias, 0.5, method or "euler", reset or "zero", feedback)
    assert np.count_nonzero(expected) > 10
    exported = st.to_nir(st.from_nir(graph, dt=0.5, method=method, reset=reset), reader_is_told=reset == "subtract")
    assert type(exported.nodes["neurons0"]) is type(neurons)
    np.testing.assert_allclose(run(graph, inputs, 0.5, method=method, reset=reset), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(run(exported, inputs, 0.5), expected, rtol=1e-4, atol=1e-5)


def test_linear_nodes_fold_and_edges_need_no_weights(rng):
    first, second, third = (random_neurons(kind, size, rng) for kind, size in (("LIF", 4), ("CubaLI", 4), ("LIF", 2)))
    a, b, c, d = (rng.normal(0.4, 1, shape) for shape in ((3, 4), (2, 3), (2, 4), (3, 2)))
    graph = wired(
        "in>flat flat>n1 n1>n2 n2>a a>scale scale>b b>n3 n2>c c>n3 n3>d d>out", 4, 3,
        flat=nir.Flatten(np.array([2, 2]), 0), n1=first, n2=second, n3=third, a=nir.Affine(a, np.ones(3)),
        scale=nir.Scale(np.array([1.0, 0.5, 2.0])), b=nir.Linear(b), c=nir.Linear(c), d=nir.Affine(d, np.arange(3.0)),
    )  # fmt: skip
    inputs = 2 * rng.random((60, 4))
    hidden = simulate(second, simulate(first, inputs, 1.0), 1.0)
    spikes = simulate(third, ((hidden @ a.T + 1) * [1, 0.5, 2]) @ b.T + hidden @ c.T, 1.0)
    assert 0 < spikes.mean() < 1
    np.testing.assert_allclose(run(graph, inputs), spikes @ d.T + np.arange(3), atol=1e-6)
    net = st.from_nir(graph, dt=1.0)
    assert [layer.frozen for layer in net.layers] == [("W", "bias"), ("W", "bias"), (), ()]
    np.testing.assert_array_equal(run(st.to_nir(net), inputs), run(graph, inputs))


def test_a_nested_graph_with_one_number_for_all_its_neurons(rng):
    feedback, inputs = rng.normal(size=(2, 2)), 3 * rng.random((40, 2))
    inner = wired("in>n n>v v>n n>out", n=lif(()), v=nir.Linear(feedback))
    expected = simulate(lif(), inputs, 1.0, recurrent=feedback)
    for edges in ("in>inner inner>out", "in>inner.in inner.out>out"):
        np.testing.assert_array_equal(run(wired(edges, inner=inner), inputs), expected)


def test_if_has_no_leak():
    net = st.from_nir(row(node("IF", 1, r=300, v_threshold=1)), dt=1.0)
    net.reset(1)
    steps = [(float(net(np.ones((1, 1)))[0, 0]), float(net.layers[0].state["v"][0, 0])) for _ in range(4)]
    np.testing.assert_allclose(steps, [(0, 0.3), (0, 0.6), (0, 0.9), (1, 0)], rtol=1e-6)


@pytest.mark.parametrize(("method", "kept"), [("exponential", 0.3679), ("euler", 0.0)])
def test_decay_over_one_time_constant(method, kept):
    first, second = run(row(node("LI", 1, tau=0.002, r=1, v_leak=0)), [[1], [0]], dt=2.0, method=method)[:, 0]
    assert second / first == pytest.approx(kept, abs=1e-4)


@pytest.mark.parametrize("dt", [1.0, 0.1])
def test_export_is_in_seconds_and_free_of_dt(dt, tmp_path):
    weights = np.arange(6.0).reshape(2, 3)
    st.to_nir(st.Stack(st.Spiking(2, 3, st.LIF(tau=10.0), weights=weights), dt=dt), tmp_path / "net.nir")
    graph = nir.read(tmp_path / "net.nir")
    assert graph.nodes["neurons0"].tau.tolist() == [0.01] * 3
    assert graph.nodes["neurons0"].r.tolist() == [1.0] * 3
    np.testing.assert_array_equal(graph.nodes["weights0"].weight, weights.T)
    assert graph.metadata == {"method": "exponential", "reset": "zero"}


@pytest.mark.parametrize("cell", [st.LIF(), st.CubaLIF()], ids=["lif", "cuba"])
def test_an_export_for_euler_gives_the_same_spikes_under_eulers_method(cell, rng):
    net = st.Stack(st.Spiking(8, 8, cell, weights=np.eye(8)), dt=2.0, backend="loop")
    currents = rng.uniform(0, 4, (500, 8)).astype(np.float32)
    plain, adjusted = (
        simulate(st.to_nir(net, for_euler=for_euler).nodes["neurons0"], currents, 2.0) for for_euler in (False, True)
    )
    assert np.array_equal(net.run(currents[:, None])[:, 0], adjusted) and not np.array_equal(plain, adjusted)
    assert np.array_equal(run(st.to_nir(net, for_euler=True), currents, 2.0), adjusted)
    with pytest.raises(st.InputError, match="adjusted for Euler steps of 2 ms"):
        st.from_nir(st.to_nir(net, for_euler=True), dt=1.0)


def test_layers_keep_their_own_resets_masks_and_gains(rng, tmp_path):
    first = st.Spiking(3, 9, st.CubaLIF(reset="subtract"), recurrent=True, self_connections=False)
    second = st.Spiking(9, 4, st.LIF(threshold=0.3), mask=rng.random((9, 4)) < 0.7, bias=np.full(4, 0.45))
    net = st.Stack(first, st.Dropout(0.5), second, dt=2.0, backend="loop")
    first.gain.value *= 9
    with pytest.raises(st.InputError, match=r"Layer 0 has reset='subtract'.*reader_is_told=True"):
        st.to_nir(net, tmp_path / "net.nir")
    assert not list(tmp_path.iterdir())
    st.to_nir(net, tmp_path / "net.nir", reader_is_told=True)
    inputs = 2 * rng.random((80, 3), np.float32)
    spikes = np.asarray(net.run(inputs[:, None]))[:, 0]
    assert spikes.sum() > 10
    np.testing.assert_array_equal(run(tmp_path / "net.nir", inputs, 2.0), spikes)
    assert (run(tmp_path / "net.nir", inputs, 2.0, reset="zero") != spikes).any()


def two_rates(rng):
    labels = np.arange(16) % 2
    return st.Trials(rng.random((30, 16, 4)) < np.array([[0.6, 0.6, 0.1, 0.1], [0.1, 0.1, 0.6, 0.6]])[labels], labels)


def test_a_trained_run_exports_imports_and_trains_on(rng, tmp_path):
    trials, inputs = two_rates(rng), (rng.random((30, 5, 4)) < 0.4).astype(np.float32)
    net = st.Stack(st.Spiking(4, 12, st.LIF(), recurrent=True), st.Readout(12, 2), backend="loop", calibrate=0.1)
    st.Classifier(net=net, opt=bp.optim.Adam(lr=0.01), data=trials).fit(2, run=tmp_path / "a")
    assert main(["export", str(tmp_path / "a"), "--out", str(tmp_path / "a.nir")]) == 0
    net, imported = st.load_network(tmp_path / "a"), st.from_nir(tmp_path / "a.nir", dt=1.0, backend="loop")
    spikes = first_spikes(net, inputs)
    assert spikes.sum() > 20
    np.testing.assert_array_equal(first_spikes(imported, inputs), spikes)

    before = [np.array(layer.weights) for layer in imported.layers]
    st.Classifier(net=imported, opt=bp.optim.Adam(lr=1e-3), data=trials).fit(1, run=tmp_path / "b")
    for layer, weights in zip(imported.layers, before, strict=True):  # One step of Adam, and no calibration.
        assert np.abs(layer.weights - weights).max() == pytest.approx(1e-3, rel=0.01)
    np.testing.assert_array_equal(st.load_network(tmp_path / "b", backend="loop").run(inputs), imported.run(inputs))


class Changed(st.LIF):
    def step(self, constants, state, current):
        return super().step(constants, state, current.clip(max=40))


@pytest.mark.parametrize("cell", [st.AdLIF(), st.ALIF(), Changed()], ids=lambda cell: type(cell).__name__)
def test_cells_that_nir_lacks_are_refused_by_name(cell, tmp_path):
    with pytest.raises(st.InputError, match=f"Layer 0 has {type(cell).__name__} neurons"):
        st.to_nir(st.Stack(st.Spiking(2, 3, cell)), tmp_path / "net.nir")
    assert not list(tmp_path.iterdir())


EYE = nir.Linear(np.eye(2))
REFUSED = {
    "Threshold node 'threshold' cannot be imported": (row(lif(), nir.Threshold(np.ones(2))), {}),
    "delay of 1.5 ms, but a delay must be a whole number": (row(lif(), nir.Delay(np.full(2, 0.0015))), {}),
    "needs images, but receives 2 flat": (wired("in>p p>out", p=nir.SumPool2d(*np.ones((3, 2), int))), {}),
    "larger than its images": (wired("in>c c>out", c=nir.Conv1d(2, np.ones((1, 1, 5)), 1, 0, 1, 1, np.zeros(1))), {}),
    "node 'a' is fed by nothing": (wired("a>out", a=lif()), {}),
    "only the data": (wired("in>a a>in a>out", a=lif()), {}),
    "loop with no neurons": (wired("in>w w>v v>w w>out", w=EYE, v=EYE), {}),
    "listed twice": (wired("in>a in>a a>out", a=lif()), {}),
    "names 'b', but": (wired("in>a a>b b>out", a=lif()), {}),
    "one Output node, but has 'out', 'b'": (wired("in>out in>b", b=nir.Output(np.array([2]))), {}),
    "made for 3 values, but receives 2": (wired("in>a a>out", a=lif(3)), {}),
    "'out' is made for 2 values, but receives 3": (wired("in>w w>out", w=nir.Linear(np.ones((3, 2)))), {}),
    "finite numbers for tau": (row(lif(tau=np.inf)), {}),
    "must be above 0": (row(lif(tau=0)), {}),
    "would ignore": (row(lif(v_reset=0.2)), {"reset": "subtract"}),
    "method must be one of": (row(lif()), {"method": "rk4"}),
    "dt must be": (row(lif()), {"dt": 0}),
    "surrogate must be": (row(lif()), {"surrogate": st.surrogates.Arctan}),
    "overshoots": (row(lif(tau=0.0004)), {}),
    "no spiking neurons, so leave out reset": (row(EYE), {"reset": "subtract"}),
    "names 'lost', but": (wired("in>lost lost>out", spare=lif()), {}),
    "lone LIF node": (lif(), {}),
    "no file": ("missing.nir", {}),
    "not a NIR file": (__file__, {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_run_is_refused(message):
    graph, options = REFUSED[message]
    with pytest.raises(st.InputError, match=message):
        st.from_nir(graph, **{"dt": 1.0} | options)


@pytest.mark.filterwarnings("error::snn_trainer.errors.TrainingWarning")
def test_a_time_constant_below_a_step_needs_its_method_named():
    graph = row(node("LI", 1, tau=0.0008, r=1, v_leak=0))
    np.testing.assert_allclose(run(graph, [[1], [0]], method="euler")[:, 0], [1.25, -0.3125], rtol=1e-6)
    net = st.from_nir(graph, dt=1.0, method="exponential")
    with pytest.raises(st.InputError, match="less than a step"):
        st.to_nir(net)
    for options in ({"for_euler": True}, {"reader_is_told": True}):
        assert run(st.to_nir(net, **options), [[1]]) == pytest.approx(1 - np.exp(-1.25))


def test_the_papers_lif_neuron_fires_when_the_exact_solution_does(real_data):
    inputs = np.loadtxt(real_data / "nir/lif_exact.csv", delimiter=",")[:, :1]
    assert np.flatnonzero(run(real_data / "nir/lif_norse.nir", inputs, 0.1)).tolist() == [460, 510, 710, 760]


def test_a_file_that_nirs_type_check_rejects(real_data):
    path, inputs = real_data / "nir/lif_rockpool.nir", np.loadtxt(real_data / "nir/lif_exact.csv", delimiter=",")[:, :1]
    nodes = nir.read(path, type_check=False).nodes
    expected = simulate(nodes["1_LIFNeuronTorch"], inputs * nodes["0_LinearTorch"].weight, 0.1)
    assert expected.sum() == 4
    np.testing.assert_array_equal(run(path, inputs, 0.1), expected)


def test_a_leak_above_threshold_fires_at_the_period_of_the_closed_form(real_data):
    net = st.from_nir(real_data / "nir/two_lif_neurons.nir", dt=0.1, method="exponential")
    steps = np.flatnonzero(first_spikes(net, np.zeros((1000, 1, 1))))
    assert set(np.diff(steps, prepend=-1)) == {np.ceil(100 * np.log(1.2 / 0.2))}


@pytest.mark.parametrize(("suffix", "backend"), [("", "auto"), ("_subgraph", "loop")])
def test_the_braille_network_agrees_with_snntorch(real_data, suffix, backend):
    folder = real_data / "nir"
    path = folder / f"braille_noDelay_noBias_subtract{suffix}.nir"
    net = st.from_nir(path, dt=0.1, reset="subtract", backend=backend)
    sample = np.load(folder / "braille_test_sample0_recovered.npy")[:, None]
    assert np.asarray(net.run(sample)).sum(0).argmax() == 1
    published = np.load(folder / "snntorch_activity_noDelay_noBias_subtract.npy").sum()
    assert float(first_spikes(net, sample).sum()) == pytest.approx(published, rel=0.05)


def test_the_papers_convolutional_network_reads_digits(real_data):
    folder = real_data / "nmnist"
    numbers, labels = np.loadtxt(folder / "test100.txt", int).T
    frames = np.zeros((300, len(labels), 2, 34, 34), np.uint8)
    for trial, number in enumerate(numbers):
        x, y, high, middle, low = np.fromfile(next(folder.glob(f"{number}.b*")), np.uint8).reshape(-1, 5).T.astype(int)
        step = ((high & 127) << 16 | middle << 8 | low) // 1000
        events = np.stack([step, np.full_like(x, trial), high >> 7, y, x])
        np.add.at(frames, tuple(events[:, step < 300]), 1)
    net = st.from_nir(real_data / "nir/cnn_sinabs.nir", dt=1000, backend="native")
    assert [projection.weights.ndim for projection in net.projections] == [4, 4, 4, 2, 2]
    counts = np.concatenate([np.asarray(net.run(part)).sum(0) for part in np.split(frames, 5, axis=1)])
    assert (counts.argmax(1) == labels).sum() >= 99
    assert {type(node).__name__ for node in st.to_nir(net).nodes.values()} >= {"Conv2d", "SumPool2d", "Flatten"}
