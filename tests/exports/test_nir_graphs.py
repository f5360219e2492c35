"""NIR beyond a dense row, against a node-by-node interpreter in NumPy and SciPy, and exports for other tools."""

import brainpy as bp
import numpy as np
import pytest
from scipy.signal import correlate

import snn_trainer as st

nir = pytest.importorskip("nir")
pytestmark = pytest.mark.once


def convolved(x, weight, stride, padding, dilation, groups):
    """One image (channels, ...), of one or two axes."""
    stride, padding, dilation = (np.broadcast_to(setting, x.ndim - 1) for setting in (stride, padding, dilation))
    spread = np.zeros((*weight.shape[:2], *((np.array(weight.shape[2:]) - 1) * dilation + 1)))
    spread[:, :, *(slice(None, None, step) for step in dilation)] = weight
    parts = np.split(np.pad(x, [(0, 0), *((margin, margin) for margin in padding)]), groups)
    planes = [correlate(parts[i * groups // len(weight)], w, "valid", "direct")[0] for i, w in enumerate(spread)]
    return np.array(planes)[:, *(slice(None, None, step) for step in stride)]


def interpret(graph, inputs, dt, late=()):
    """One trial by Euler's method, in float64. The nodes in ``late`` read their source's value of the step before."""
    history = {name: [] for name in graph.nodes}
    voltages = dict.fromkeys(graph.nodes, 0.0)

    def value(name, t):
        if t < 0:
            return np.zeros(graph.nodes[name].output_type["output"])
        while len(history[name]) <= t:
            history[name].append(step(name, len(history[name])))
        return history[name][t]

    def step(name, t):
        node = graph.nodes[name]

        def received(t):
            return sum(value(source, t - (name in late)) for source, target in graph.edges if target == name)

        if isinstance(node, nir.Input):
            return inputs[t].reshape(node.input_type["input"])
        if isinstance(node, nir.Delay):
            steps = np.rint(node.delay * 1000 / dt).astype(int)
            return sum(np.where(steps == ago, received(t - ago), 0) for ago in np.unique(steps))
        x = received(t)
        match node:
            case nir.Affine() | nir.Linear():
                return node.weight @ x + getattr(node, "bias", 0)
            case nir.Scale():
                return node.scale * x
            case nir.Conv1d() | nir.Conv2d():
                return (
                    convolved(x, node.weight, node.stride, node.padding, node.dilation, node.groups).T + node.bias
                ).T
            case nir.SumPool2d() | nir.AvgPool2d():
                sums = convolved(x, np.ones((len(x), 1, *node.kernel_size)), node.stride, node.padding, 1, len(x))
                return sums / (np.prod(node.kernel_size) if isinstance(node, nir.AvgPool2d) else 1)
            case nir.LIF() | nir.LI():
                v = voltages[name] + dt / 1000 / node.tau * (node.v_leak - voltages[name] + node.r * x)
                fired = v > getattr(node, "v_threshold", np.inf)
                voltages[name] = np.where(fired, 0, v)
                return 1.0 * fired if isinstance(node, nir.LIF) else v
        return x.ravel()

    return np.array([value("output", t) for t in range(len(inputs))])


def lif(*shape):
    return nir.LIF(np.full(shape, 0.003), np.ones(shape), np.zeros(shape), np.ones(shape))


def wired(edges, inputs, outputs, **nodes):
    ends = {"input": nir.Input(np.array(inputs)), "output": nir.Output(np.array([outputs]))}
    return nir.NIRGraph(ends | nodes, [tuple(edge.split(">")) for edge in edges.split()], type_check=False)


def run(net, inputs):
    return np.asarray(net.run(inputs.astype(np.float32)[:, None]))[:, 0]


def imported(graph, dt=1.0):
    return st.from_nir(graph, dt=dt, backend="loop")


def recurrent_nodes(graph):
    return [name for name in graph.nodes if "recurrent" in name]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_convolutions_and_pools_in_any_order(rng):
    def pool(kind, size, stride, padding=0):
        return kind(*(np.full(2, setting) for setting in (size, stride, padding)))

    graph = wired(
        "input>grouped grouped>mean mean>a a>padded padded>b a>sum sum>wide wide>b b>flat flat>dense dense>output",
        (2, 9, 9), 3,
        grouped=nir.Conv2d((9, 9), rng.normal(0.3, 1, (4, 1, 3, 3)), 1, 1, 2, 2, rng.normal(size=4)),
        mean=pool(nir.AvgPool2d, 2, 1), a=lif(4, 6, 6), padded=pool(nir.SumPool2d, 3, 2, 1),
        sum=pool(nir.SumPool2d, 2, 2), wide=nir.Conv2d((3, 3), rng.normal(size=(4, 4, 1, 1)), 1, 0, 1, 1, np.ones(4)),
        b=lif(4, 3, 3), flat=nir.Flatten(np.array([4, 3, 3]), 0), dense=nir.Linear(rng.normal(size=(3, 36))),
    )  # fmt: skip
    inputs = rng.random((25, 162))
    expected = interpret(graph, inputs, 1.0)
    assert len(np.unique(expected[:, 0])) > 15
    net = imported(graph)
    assert net.populations["a"].tau.shape == (4,)  # One a channel.
    np.testing.assert_allclose(run(net, inputs), expected, atol=1e-4)
    np.testing.assert_allclose(interpret(st.to_nir(net), inputs, 1.0), expected, atol=1e-4)


def test_a_convolution_along_one_axis(rng):
    convolution = nir.Conv1d(7, rng.normal(size=(3, 2, 2)), 2, 1, 1, 1, rng.normal(size=3))
    graph = wired("input>c c>output", (2, 7), 12, c=convolution)
    inputs = rng.random((4, 14))
    np.testing.assert_allclose(run(imported(graph), inputs), interpret(graph, inputs, 1.0), atol=1e-5)


def test_branches_delays_and_feedback(rng):
    graph = wired(
        "input>w w>dendrite dendrite>a a>b input>skip skip>b b>axon axon>back back>a a>output b>output", (3,), 4,
        w=nir.Affine(rng.normal(1, 1, (4, 3)), np.full(4, 2.0)), dendrite=nir.Delay(np.array([0, 2, 4, 6]) / 1000),
        a=lif(4), b=lif(4), skip=nir.Linear(rng.normal(1, 1, (4, 3))), axon=nir.Delay(np.full(4, 0.004)),
        back=nir.Linear(rng.normal(0, 2, (4, 4))),
    )  # fmt: skip
    inputs = rng.random((40, 3))
    expected = interpret(graph, inputs, 2.0, late=["back"])
    assert set(expected.ravel()) == {0, 1, 2} and (expected != interpret(graph, inputs, 2.0)).any()
    net = imported(graph, dt=2.0)
    np.testing.assert_array_equal(run(net, inputs), expected)
    exported = st.to_nir(net, reader_is_told=True)
    np.testing.assert_array_equal(interpret(exported, inputs, 2.0, late=recurrent_nodes(exported)), expected)


def test_a_network_keeps_its_outputs_order_and_names_through_a_file(rng, tmp_path):
    def projection(source, target, shape, **options):
        return st.Projection(source, target, weights=rng.normal(1, 2, shape), **options)

    odd = "V1 / L2.3 é"
    net = st.Network(
        3,
        {"late": st.Population(2, st.Leaky()), "z": st.Population(5, st.LIF()), odd: st.Population(4, st.LIF())},
        [
            projection("input", "z", (3, 5), delay=st.Parameter((0.0, 4.0))),
            projection("input", odd, (3, 4)),
            projection("z", odd, (5, 4), bits=3),
            projection(odd, "z", (4, 5), delay=2.0),
            projection("z", "late", (5, 2)),
        ],
        ["late", odd],
        backend="loop",
    )
    inputs = 2 * rng.random((50, 3))
    expected = run(net, inputs)
    assert expected[:, 2:].sum() > 20
    with pytest.raises(st.InputError, match="'z' must step first in its loop"):
        st.to_nir(net)
    st.to_nir(net, tmp_path / "net.nir", reader_is_told=True)
    again = imported(tmp_path / "net.nir")
    assert [name for name, population in again.populations.items() if population.spiking] == ["z", odd]
    np.testing.assert_allclose(run(again, inputs), expected, atol=1e-4)
    graph = st.to_nir(net, for_euler=True, reader_is_told=True)
    np.testing.assert_allclose(interpret(graph, inputs, 1.0, late=recurrent_nodes(graph)), expected, atol=1e-4)


class Integrator(st.Cell):
    state = {"charge": 0.5}

    def step(self, constants, state, current):
        charge = state["charge"] + 0.2 * current + 0.01
        spike = st.surrogates.Arctan()(charge - 2)
        return {"charge": charge * (1 - spike) + 0.25 * spike}, spike


def test_a_cell_of_ones_own_is_exported_by_what_it_does(rng):
    net = st.Stack(st.Spiking(3, 4, Integrator(), weights=rng.normal(1, 1, (3, 4))), backend="loop")
    graph = st.to_nir(net)
    assert isinstance(graph.nodes["neurons0"], nir.IF)
    np.testing.assert_allclose(
        [graph.nodes["neurons0"].v_threshold[0], graph.nodes["neurons0"].v_reset[0]], [1.5, -0.25], 1e-4
    )
    inputs = rng.random((60, 3))
    assert run(net, inputs).sum() > 10
    np.testing.assert_array_equal(run(imported(graph), inputs), run(net, inputs))


class Own(bp.DynamicalSystem):
    def __init__(self, neurons):
        super().__init__()
        self.into = bp.dnn.Dense(3, 6, W_initializer=bp.init.Uniform(0, 3, seed=0), b_initializer=bp.init.Constant(0.1))
        self.back = bp.dnn.Dense(6, 6, W_initializer=bp.init.Uniform(-1, 1, seed=1))
        self.synapse = bp.dyn.Expon(6, tau=3.0)
        self.neurons = neurons()
        self.out = bp.dnn.Dense(6, 2, W_initializer=bp.init.Uniform(-1, 1, seed=2))
        self.readout = bp.dyn.Leaky(2, tau=4.0)

    def update(self, x):
        current = self.synapse(self.into(x) + self.back(self.neurons.spike.value))
        return self.readout(self.out(self.neurons(current)))


def test_a_users_own_network_is_exported_or_refused(rng):
    inputs = rng.random((40, 1, 3)) < 0.3
    trials = st.Trials(inputs, np.zeros((1, 2)), dt=1.0)

    def trainer(neurons):
        with bp.math.training_environment(dt=1.0):
            return st.Trainer(Own(neurons), bp.optim.Adam(1e-3), trials, batch_size=1)

    plain = trainer(lambda: bp.dyn.Lif(6, V_rest=0.2, V_reset=-0.5, V_th=1.0, R=2.0, spk_reset="hard"))
    graph = st.to_nir(plain)
    assert {type(node) for node in graph.nodes.values()} >= {nir.CubaLIF, nir.LI}
    expected = np.asarray(plain.predict(trials))[:, 0]
    assert len(np.unique(expected[:, 0])) > 25
    np.testing.assert_allclose(run(imported(graph), inputs[:, 0]), expected, atol=1e-3)
    with pytest.raises(st.InputError, match="NIR cannot express"):
        st.to_nir(trainer(lambda: bp.dyn.Izhikevich(6)))


def replay_as(target, graph, inputs, dt):
    """A dense row as that tool's importer reads it. experiments/nir_check.py runs the tools themselves."""
    x = inputs
    for node in (graph.nodes[name] for name in sorted(graph.nodes)[1:-1]):
        if isinstance(node, nir.Affine | nir.Linear):
            x = x @ node.weight.T + getattr(node, "bias", 0)
            continue
        threshold = getattr(node, "v_threshold", None)
        if target == "snntorch":
            assert len(set(threshold)) == 1 and np.allclose(node.r * 1e-4 / node.tau, 1)
        decay = {"snntorch": 1 - 1e-4 / node.tau, "sinabs": np.exp(-1 / node.tau), "norse": 1 - dt / 1000 / node.tau}
        v, outputs = 0.0, []
        for current in x:
            v = decay[target] * v + current * (1 - decay[target] if target == "norse" else 1)
            if threshold is None:
                outputs.append(v)
            else:
                outputs.append(np.maximum(v, 0) // threshold if target == "sinabs" else v > threshold)
                v = v - threshold * outputs[-1] if target == "sinabs" else v * ~outputs[-1]
        x = np.array(outputs, float)
    return x


@pytest.mark.parametrize("target", ["snntorch", "sinabs", "norse"])
def test_an_export_for_a_tool_suits_its_equations(target, rng, tmp_path):
    cell = st.SinabsLIF(threshold=0.3) if target == "sinabs" else st.LIF(threshold=(0.2, 0.5))
    first = st.Spiking(3, 6, cell, weights=rng.normal(2, 3, (3, 6)), bias=rng.normal(size=6))
    weights = rng.normal(1, 2, (6, 2))
    last = st.Readout(6, 2, weights=weights) if target == "sinabs" else st.Spiking(6, 2, cell, weights=weights)
    net = st.Stack(first, last, dt=4.0, backend="loop")
    inputs = rng.random((50, 3))
    st.to_nir(net, tmp_path / "net.nir", target=target)
    assert b"v_reset" not in {
        key.encode() for key in pytest.importorskip("h5py").File(tmp_path / "net.nir")["node/nodes/n002_neurons0"]
    }
    expected = run(net, inputs)
    assert expected.any() and st.Trainer(net).record(st.Trials(inputs[:, None])).spikes["layers.0"].max() > (
        target == "sinabs"
    )
    np.testing.assert_allclose(replay_as(target, nir.read(tmp_path / "net.nir"), inputs, 4.0), expected, atol=1e-4)
    with pytest.raises(st.InputError, match=f"written for {target}"):
        imported(tmp_path / "net.nir")


def test_a_readout_for_norse_is_a_linear_loop(rng):
    first = st.Spiking(3, 6, st.LIF(), recurrent=True, weights=rng.normal(2, 3, (3, 6)))
    net = st.Stack(first, st.Readout(6, 2), dt=4.0, backend="loop")
    inputs = rng.random((50, 3))
    graph = st.to_nir(net, target="norse")
    assert not any(isinstance(node, nir.LI) for node in graph.nodes.values())
    np.testing.assert_allclose(interpret(graph, inputs, 4.0, recurrent_nodes(graph)), run(net, inputs), atol=1e-5)


def skipping():
    populations = {name: st.Population(2, st.LIF()) for name in "ab"}
    return st.Network(2, populations, [st.Projection(*ends) for ends in (("input", "a"), "ab", ("input", "b"))], "b")


UNSUITED = {
    "Layer 1 does not spike": ("snntorch", lambda: st.Stack(st.Spiking(2, 2, st.LIF()), st.Readout(2, 2))),
    "Layer 0 is recurrent": ("snntorch", lambda: st.Stack(st.Spiking(2, 2, st.LIF(), recurrent=True))),
    r"several spikes a step .* Train with st.SinabsLIF\(\)": ("sinabs", lambda: st.Stack(st.Spiking(2, 2, st.LIF()))),
    "reset to zero": ("norse", lambda: st.Stack(st.Spiking(2, 2, st.LIF(reset="subtract")))),
    "through a delay": ("norse", lambda: st.Stack(st.Spiking(2, 2, st.LIF(), delay=2.0))),
    "'b' is not fed by the one population before it alone": ("norse", skipping),
    "along a row": ("norse", lambda: st.Stack(st.Conv((1, 4), 1, 2, cell=st.LIF()))),
    "single spikes only": ("sinabs", lambda: st.Stack(st.Conv((1, 3, 3), 1, 2, cell=st.SinabsLIF()), st.MaxPool(2))),
    "target must be one of": ("brian", skipping),
}


@pytest.mark.parametrize("message", UNSUITED)
def test_what_a_tool_would_get_wrong_is_refused(message, tmp_path):
    target, network = UNSUITED[message]
    with pytest.raises(st.InputError, match=message):
        st.to_nir(network(), tmp_path / "net.nir", target=target)
    assert not list(tmp_path.iterdir())


def weights_of(graph, shape):
    return [x.weight for x in graph.nodes.values() if getattr(x, "weight", np.zeros(0)).shape == shape]


def assert_three_bits(weights):
    levels = weights / np.abs(weights).max() * 3
    np.testing.assert_allclose(levels, np.rint(levels), atol=1e-5)


def test_quantised_weights_keep_their_levels_beside_scaling_delays_and_each_other(rng):
    def projection(source, target, shape, **options):
        return st.Projection(source, target, weights=rng.normal(1, 2, shape), bits=3, **options)

    net = st.Network(
        5,
        {"a": st.Population(4, st.LIF()), "out": st.Population(3, st.Leaky())},
        [
            projection("input", "a", (5, 4)),
            projection("input", "a", (5, 4)),
            projection("a", "out", (4, 3), delay=st.Parameter((0.0, 3.0))),
        ],
        "out",
        backend="loop",
        input_scaling=(rng.uniform(0.5, 2, 5), rng.normal(0, 0.2, 5)),
        output_scaling=(rng.uniform(0.5, 2, 3), 1.0),
    )
    graph = st.to_nir(net, for_euler=True)
    found = weights_of(graph, (4, 5)) + weights_of(graph, (3, 4))
    assert len(found) == 4
    for weights in found:
        assert_three_bits(weights)
    inputs = rng.random((30, 5))
    assert len(np.unique(run(net, inputs))) > 50
    np.testing.assert_allclose(interpret(graph, inputs, 1.0), run(net, inputs), atol=1e-4)


def test_a_quantised_convolution_keeps_its_levels(rng):
    layer = st.Conv((2, 4, 4), 3, 3, cell=st.LIF(), bits=3, weights=rng.normal(1, 2, (3, 2, 3, 3)), padding=1)
    net = st.Stack(layer, st.Readout(48, 2), backend="loop", input_scaling=(np.repeat([0.7, 1.9], 16), -0.1))
    graph = st.to_nir(net, for_euler=True)
    assert_three_bits(*weights_of(graph, (3, 2, 3, 3)))
    inputs = rng.random((10, 32))
    np.testing.assert_allclose(interpret(graph, inputs, 1.0), run(net, inputs), atol=1e-4)


def test_a_norm_stays_out_of_quantised_weights(rng):
    layer = st.Spiking(3, 6, st.LIF(), weights=rng.normal(2, 3, (3, 6)), bits=3, norm="batch")
    layer.norm.mean, layer.norm.variance = mean, variance = rng.uniform(0.2, 1, (2, 6))
    factors = 1 / np.sqrt(variance + 1e-5)
    folded = st.Spiking(3, 6, st.LIF(), weights=layer.weights * factors, bias=-mean * factors)
    net, plain = st.Stack(layer, backend="loop"), st.Stack(folded, backend="loop")
    graph, inputs = st.to_nir(net), rng.random((50, 3))
    assert_three_bits(*weights_of(graph, (6, 3)))
    assert run(plain, inputs).sum() > 10
    for same in (net, st.from_nir(graph, dt=1.0, backend="loop")):
        np.testing.assert_array_equal(run(same, inputs), run(plain, inputs))
    costs = [st.Trainer(own).cost(st.Trials(inputs[:, None]))["layers"] for own in (net, plain)]
    assert costs[0]["layers.0"]["synaptic_operations"] == costs[1]["layers.0"]["synaptic_operations"] > 0


def test_a_mean_pool_along_a_row_keeps_its_factor_for_snntorch():
    graph = st.to_nir(
        st.Stack(st.MeanPool(2, inputs=(1, 4)), st.Spiking(2, 1, st.LIF(tau=2.0), weights=1.0)), target="snntorch"
    )
    (pool,), (dense,) = weights_of(graph, (1, 1, 2)), weights_of(graph, (1, 2))
    assert pool[0, 0, 0] * dense[0, 0] == 0.5  # The neurons' own gain goes into their threshold.


def test_a_tools_gains_stay_out_of_quantised_weights(rng):
    layer = st.Spiking(3, 6, st.LIF(), weights=rng.normal(2, 3, (3, 6)), bias=rng.normal(size=6), bits=3)
    net = st.Stack(layer, backend="loop")
    graph = st.to_nir(net, target="snntorch")
    assert_three_bits(*weights_of(graph, (6, 3)))
    inputs = rng.random((50, 3))
    assert run(net, inputs).sum() > 10
    np.testing.assert_array_equal(replay_as("snntorch", graph, inputs, 1.0), run(net, inputs))


@pytest.mark.parametrize(("name", "neurons"), [("layers.0", [0, 2]), ("layers.0", None), ("layers.0->layers.1", [1])])
def test_a_lesion_is_exported(name, neurons, rng):
    first = st.Spiking(3, 5, st.LIF(), recurrent=True, weights=rng.normal(3, 2, (3, 5)))
    trainer = st.Trainer(st.Stack(first, st.Readout(5, 2, bias=[0.1, 0.2]), backend="loop"))
    inputs = rng.random((30, 3))
    with trainer.lesion(name, neurons):
        graph = st.to_nir(trainer, for_euler=True)
        expected = np.asarray(trainer.predict(st.Trials(inputs[:, None])))[:, 0]
    assert not np.allclose(expected, run(trainer.net, inputs))
    np.testing.assert_allclose(interpret(graph, inputs, 1.0, recurrent_nodes(graph)), expected, atol=1e-5)


def leaky(*shape):
    return nir.LI(np.full(shape, 0.003), np.ones(shape), np.zeros(shape))


WIRING = {
    "sum": lambda: ((2, 3, 3), (2, 2, 2), nir.SumPool2d(*np.array([[2, 2], [2, 2], [1, 1]]))),
    "mean": lambda: ((2, 3, 3), (2, 2, 2), nir.AvgPool2d(*np.array([[3, 2], [2, 1], [1, 0]]))),
    "scale": lambda: ((8,), (8,), nir.Scale(np.linspace(1, 2, 8))),
}


@pytest.mark.parametrize("kind", WIRING)
def test_a_node_without_weights_gains_none_in_training_cost_or_export(kind, rng):
    before, after, node = WIRING[kind]()
    graph = wired("input>x x>n n>output", before, 8, x=node, n=leaky(*after))
    trials = st.Trials(rng.random((5, 4, np.prod(before))), rng.random((4, 8)), dt=1.0)
    trainer = st.Trainer(imported(graph), bp.optim.Adam(0.05), trials)
    trainer.fit(1, progress=False)
    exported = st.to_nir(trainer)
    assert not any(hasattr(node, "weight") for node in exported.nodes.values())
    (graph.nodes["n"],) = (node for node in exported.nodes.values() if isinstance(node, nir.LI))  # Its tau has learned.
    inputs = np.asarray(trials.inputs)[:, 0]
    np.testing.assert_allclose(run(trainer.net, inputs), interpret(graph, inputs, 1.0), atol=1e-5)
    np.testing.assert_allclose(interpret(exported, inputs, 1.0), interpret(graph, inputs, 1.0), atol=1e-5)
    cost = trainer.cost(trials)
    assert (cost["synaptic_operations"], cost["dense_operations"], cost["connection_sparsity"]) == (0, 0, None)


@pytest.mark.parametrize("axes", [1, 2])
def test_a_grouped_convolution_counts_only_its_own_weights(axes, rng, tmp_path):
    weights = rng.uniform(0.1, 1, (4, 2, *[3] * axes))
    kind, extent = (nir.Conv1d, 5) if axes == 1 else (nir.Conv2d, (5, 5))
    nodes = {"c": kind(extent, weights, 1, 0, 1, 2, np.zeros(4)), "n": leaky(4, *[3] * axes)}
    net = imported(wired("input>c c>n n>output", (4, *[5] * axes), 4 * 3**axes, **nodes))
    trials = st.Trials(np.ones((6, 2, 4 * 5**axes)), np.zeros((2, 4 * 3**axes)), dt=1.0)
    dense = 6 * weights.size * 3**axes
    whole = st.Trainer(net).cost(trials)
    assert (whole["dense_operations"], whole["synaptic_operations"], whole["connection_sparsity"]) == (dense, dense, 0)
    assert whole["footprint_bytes"] == 4 * (weights.size + 4 * 4 + 4 * 3**axes)  # With bias, tau, r, v_leak; voltages.

    net.prune(0.25)
    st.Trainer(net, bp.optim.Adam(1e-3), trials).fit(1, run=tmp_path / "run", progress=False)
    again = [st.load_network(tmp_path / "run", backend="loop")]
    if axes == 2:  # nir's type check takes every kernel for a square.
        st.to_nir(net, tmp_path / "net.nir")
        nir.read(tmp_path / "net.nir")
        again.append(imported(tmp_path / "net.nir"))
    for cost in (st.Trainer(own).cost(trials) for own in again):
        assert (cost["dense_operations"], cost["synaptic_operations"]) == (dense, 0.75 * dense)
        assert (cost["connection_sparsity"], cost["footprint_bytes"]) == (0.25, whole["footprint_bytes"])
