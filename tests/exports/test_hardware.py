"""The C++ export against a simulation, and the cost against counts made by hand."""

import ctypes
import subprocess
from dataclasses import replace

import brainpy as bp
import circuits
import jax
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.backends.select import select
from snn_trainer.backends.simulate import simulate
from snn_trainer.circuit.core import INPUT, Block, Circuit, Port
from snn_trainer.circuit.terms import Dense
from snn_trainer.cli import main
from snn_trainer.exports.cpp import circuit_source

pytestmark = pytest.mark.once

STRICT = ["-std=c++11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fno-exceptions", "-fno-rtti"]


def run_exported(source, inputs, width):
    """(T, B, width), with one state a trial, stepped in turn. Each starts as rubbish, and has a guard after it."""
    built = source.with_suffix(".so")
    subprocess.run(["g++", *STRICT, "-shared", "-fPIC", source, "-o", built], check=True)
    library = ctypes.CDLL(str(built))
    library.snn_state_size.restype = ctypes.c_size_t
    states = np.full((inputs.shape[1], library.snn_state_size() + 8), 0xFF, np.uint8)
    inputs = np.ascontiguousarray(inputs, np.float32)
    outputs = np.zeros((*inputs.shape[:2], width), np.float32)
    for state in states:
        library.snn_reset(state.ctypes)
    for step, trial in np.ndindex(inputs.shape[:2]):
        library.snn_step(states[trial].ctypes, inputs[step, trial].ctypes, outputs[step, trial].ctypes)
    assert (states[:, -8:] == 0xFF).all()
    return outputs


def test_every_kind_of_term_in_cpp_equals_the_reference(tmp_path):
    circuit = circuits.random_circuit(1)
    kinds = {type(term).__name__ for block in circuit.blocks for term in block.terms()}
    assert kinds == {"Dense", "Sparse", "Convolution", "Route", "Filter", "Uniform", "Normal", "PoissonCounts", "Clock"}
    inputs, span = circuits.random_inputs(1, trials=1)
    expected = jax.jit(lambda: simulate(select("loop", circuit), circuit, inputs, span).outputs)()
    (tmp_path / "net.cpp").write_text(circuit_source(circuit, dt=1.0))
    np.testing.assert_allclose(run_exported(tmp_path / "net.cpp", inputs, expected.shape[2]), expected, atol=1e-4)
    needed = subprocess.check_output(["nm", "-uj", tmp_path / "net.so"], text=True)
    assert "alloc" not in needed and "_Z" not in needed  # No heap, and no C++ library.


@pytest.mark.parametrize("pool", st.losses.POOLS)
def test_the_exported_decision_is_the_classifiers(pool, tmp_path):
    rng = np.random.default_rng(0)
    trials = st.Trials(rng.normal(0, 1, (9, 20, 12)), onsets=np.full(20, 3))
    first = st.Conv((2, 6), 3, 3, cell=st.IF(), weights=rng.normal(0, 1, (3, 2, 3)), norm="batch")
    first.norm.mean = [-0.3, 0.0, 0.3]
    last = st.Spiking(
        6, 6, st.IF() if pool in ("count", "first_spike") else st.ReLU(), weights=rng.normal(0, 1, (6, 6))
    )
    classifier = st.Classifier(st.Stack(first, st.MaxPool(2), last, backend="loop"), pool=pool, population=2)
    st.to_cpp(classifier, tmp_path / "net.cpp")
    subprocess.run(["g++", *STRICT, "-shared", "-fPIC", "net.cpp", "-o", "net.so"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "net.so"))
    state, outputs, decisions = ctypes.create_string_buffer(library.snn_state_size()), np.zeros(6, np.float32), []
    for inputs in np.ascontiguousarray(np.swapaxes(trials.inputs, 0, 1), np.float32):
        library.snn_reset(state)
        for step, x in enumerate(inputs):
            if step == 3:
                library.snn_open_window(state)
            library.snn_step(state, x.ctypes, outputs.ctypes)
        decisions.append(library.snn_decide(state, None))
    assert decisions == classifier.classify(trials).tolist() and len(set(decisions)) > 1


def test_names_stay_text_and_nan_is_refused(tmp_path):
    name = 'a */ "{b}" op::c\n#error ??/\\'
    block = Block(circuits.leaky, 1, (name,), (Port((Dense(INPUT, np.ones((1, 1))),)),), (np.zeros(1),), (0.0,))
    (tmp_path / "net.cpp").write_text(circuit_source(Circuit(1, (block,), (name,)), dt=1.0))
    assert run_exported(tmp_path / "net.cpp", np.ones((1, 1, 1)), 1) == pytest.approx(0.3)
    with pytest.raises(st.InputError, match="holds NaN"):
        circuit_source(Circuit(1, (replace(block, constants=(np.full(1, np.nan),)),), (name,)), dt=1.0)


@pytest.mark.parametrize("flags", [[], ["--recurrent"]], ids=["counts", "recurrent-and-rescaled"])
def test_the_commands_default_network_in_cpp_agrees_with_predict(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    if flags:
        trials = st.Trials(rng.normal(40, 9, (20, 12, 5)), rng.normal(-70, 8, (20, 12, 2)))
    else:
        trials = st.Trials(rng.random((20, 12, 5)) < 0.4, np.arange(12) % 2)
    trials.save("trials.npz")
    assert main(["train", "trials.npz", "--out", "run", "--epochs", "1", "--hidden", "16", "--quiet", *flags]) == 0
    assert main(["export", "run", "--out", "net.cpp"]) == 0
    inputs = np.asarray(trials.inputs, np.float32)
    expected = np.asarray(st.load_network("run").run(inputs))
    assert expected.std(1).max() > 1e-3
    np.testing.assert_allclose(run_exported(tmp_path / "net.cpp", inputs, 2), expected, rtol=1e-4, atol=1e-5)

    for words in (["net.cpp", "--for-euler"], ["net.h"], ["net.nir", "--target", "Norse", "--for-euler"]):
        assert main(["export", "run", "--out", *words]) == 2
    assert capsys.readouterr().err.count("snn-trainer export: ") == 3


class Own(bp.DynamicalSystem):
    def __init__(self):
        super().__init__()
        self.into = bp.dnn.Dense(3, 6, W_initializer=bp.init.Uniform(0, 9, seed=0))
        self.back = bp.dnn.Dense(6, 6)
        self.neurons = bp.dyn.LifRef(6, V_reset=0.0, V_th=1.0, tau_ref=2.0)
        self.out = bp.dnn.Dense(6, 2)

    def update(self, x):
        return self.out(self.neurons(self.into(x) + self.back(self.neurons.spike.value)))


def test_a_users_own_network_is_exported_and_counted(tmp_path):
    with bp.math.training_environment(dt=1.0):
        net = Own()
    inputs = np.random.default_rng(0).random((20, 4, 3)) < 0.3
    trials = st.Trials(inputs, np.arange(4) % 2, dt=1.0)
    trainer = st.Classifier(net, bp.optim.Adam(1e-3), trials, batch_size=4)
    st.to_cpp(trainer, tmp_path / "net.cpp")
    np.testing.assert_allclose(run_exported(tmp_path / "net.cpp", inputs, 2), trainer.predict(trials), atol=1e-5)
    (spikes,) = map(np.asarray, trainer.record(trials).spikes.values())
    assert spikes.sum() > 20
    by_hand = 6 * inputs.sum() + 6 * spikes[:-1].sum() + 2 * spikes.sum()
    assert trainer.cost(trials)["synaptic_operations"] == by_hand / 4


def test_the_cost_equals_a_count_by_hand():
    # With no memory, a neuron fires exactly when its current is above 1.
    cell = st.LIF(tau=0.01)
    hidden = st.Spiking(
        2, 3, cell, recurrent=True, weights=[[2, 0, 0], [0, 2, 0.5]], recurrent_weights=np.diag([0.1, 0, 0])
    )
    net = st.Stack(hidden, st.Readout(3, 2, weights=[[1, 1], [0, 1], [1, 1]], bits=4), backend="loop")
    inputs = np.zeros((3, 3, 2))
    inputs[:, 0] = [[1, 0], [1, 1], [1, 0]]  # Neuron 0 fires three times, and neuron 1 once.
    inputs[:, 1] = [[0, 1], [1, 0], [1, 1]]  # Each fires once, and the last step is past the end.
    trials = st.Trials(inputs, np.array([0, 1, 0]), lengths=[3, 2, 1])
    cost = st.Classifier(net, batch_size=2).cost(trials)
    first, second = cost.pop("layers").values()
    # 4 inputs meet one weight and 2 meet two. Of neuron 0's 4 spikes, 2 come back before their trial ends.
    assert first["synaptic_operations"] == (4 * 1 + 2 * 2 + 2) / 3
    assert second["synaptic_operations"] == (4 * 2 + 2 * 1) / 3
    assert second["activation_sparsity"] is None
    assert cost == {
        "synaptic_operations": 20 / 3,
        "accumulates": 20 / 3,
        "multiply_accumulates": 0,
        "dense_operations": 6 * (6 + 9 + 6) / 3,
        "activation_sparsity": (18 - 6) / 18,
        "connection_sparsity": (3 + 8 + 1) / 21,
        # Weights; bias, tau and threshold; voltage and last spike. Then 4-bit weights; bias and tau; voltage.
        "footprint_bytes": 4 * (6 + 9 + 3 * 3 + 2 * 3) + 3 + 4 * (2 * 2 + 2),
    }


def test_a_convolution_counts_the_taps_that_stay_on_the_image():
    weights = np.ones((2, 1, 3, 3))
    weights[1, 0, 1, 1] = 0
    convolution = st.Conv((1, 4, 4), 2, 3, padding=1, cell=st.LIF(tau=0.01), weights=weights)
    net = st.Stack(convolution, st.SumPool(2), st.Readout(8, 2), backend="loop")
    inputs = np.zeros((1, 1, 16))
    inputs[0, 0, 0] = 1.5  # A corner, which reaches 4 places of each channel. All lie in one window of the pool.
    first, second = st.Trainer(net).cost(st.Trials(inputs))["layers"].values()
    assert (first["accumulates"], first["multiply_accumulates"]) == (0, 4 + 3)
    assert first["dense_operations"] == 2 * (4 * 4 + 8 * 6 + 4 * 9)
    assert first["activation_sparsity"] == (32 - 7) / 32
    assert first["footprint_bytes"] == 4 * (18 + 2 * 3 + 32)
    assert (second["accumulates"], second["multiply_accumulates"]) == (0, 2 * 2)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_only_the_steps_with_other_values_than_spikes_multiply(batch_size):
    inputs = np.ones((4, 3, 2))
    inputs[1, 0] = [2, 1]
    inputs[2, 2] = [0, -1]
    trainer = st.Trainer(st.Stack(st.Readout(2, 5), backend="loop"), batch_size=batch_size)
    cost = trainer.cost(st.Trials(inputs))
    assert (cost["accumulates"], cost["multiply_accumulates"]) == (21 * 5 / 3, 2 * 5 / 3)


def test_substeps_and_scaling_are_counted():
    net = st.Stack(st.Readout(3, 2), dt=0.25, backend="loop", input_scaling=(2.0, 0.0), output_scaling=(3.0, 1.0))
    cost = st.Trainer(net, substeps=4).cost(st.Trials(np.ones((10, 2, 3)), lengths=[10, 5], dt=1.0))
    assert cost["multiply_accumulates"] == cost["dense_operations"] == 7.5 * 4 * 6
    assert cost["footprint_bytes"] == 4 * (6 + 2 * 3 + 2 * 2 + 2 * 3)  # Weights; both scalings; bias, tau and voltage.


class Drawing(bp.DynamicalSystem):
    def __init__(self):
        super().__init__()
        self.neurons = bp.dyn.Lif(4, V_reset=0.0, V_th=1.0, tau=2.0)
        self.out = bp.dnn.Dense(4, 2)

    def update(self, x):
        return self.out(self.neurons(x + 2 * bp.math.random.uniform(size=x.shape)))


def test_the_cost_of_a_network_that_draws_is_that_of_its_recording():
    with bp.math.training_environment(dt=1.0):
        trainer = st.Trainer(Drawing(), batch_size=2, backend="loop")
    trials = st.Trials(np.zeros((50, 5, 4)), dt=1.0)
    (spikes,) = map(np.asarray, trainer.record(trials).spikes.values())
    assert spikes.sum() > 50
    assert trainer.cost(trials)["synaptic_operations"] == 2 * int(spikes.sum()) / 5


class Depthwise(bp.DynamicalSystem):
    def __init__(self):
        super().__init__()
        self.conv = bp.dnn.Conv1d(4, 4, 3, padding="VALID", groups=4)

    def update(self, x):
        return self.conv(x.reshape(len(x), 5, 4)).reshape(len(x), -1)


def test_a_users_grouped_convolution_counts_only_its_own_weights():
    with bp.math.training_environment(dt=1.0):
        trainer = st.Trainer(Depthwise(), backend="loop")
    cost = trainer.cost(st.Trials(np.ones((2, 1, 20)), dt=1.0))
    assert (cost["dense_operations"], cost["connection_sparsity"]) == (2 * 12 * 3, 0)


class Sliced(bp.DynamicalSystem):
    def __init__(self):
        super().__init__()
        self.first = bp.dnn.Dense(2, 3)
        self.shared = bp.dnn.Dense(3, 4)

    def update(self, x):
        halves = self.shared(x.reshape(len(x), 2, 3)).reshape(len(x), -1)
        return bp.math.concatenate([self.first(x[:, 1:3]), halves], axis=1)


def test_a_users_layer_on_part_of_a_signal_counts_only_its_own_weights():
    with bp.math.training_environment(dt=1.0):
        trainer = st.Trainer(Sliced(), backend="loop")
    cost = trainer.cost(st.Trials(np.ones((1, 1, 6)), dt=1.0))
    assert (cost["dense_operations"], cost["connection_sparsity"]) == (2 * 3 + 2 * 3 * 4, 0)


RIG = """
#include <stdio.h>
extern "C" void snn_reset(void*), snn_step(void*, const float*, float*);
extern "C" void left_reset(void*), left_step(void*, const float*, float*);
int main() {
  float first[99], second[99], x = 1, y, z;
  snn_reset(first), left_reset(second);
  snn_step(first, &x, &y), left_step(second, &x, &z);
  printf("%g %g", y, z);
}
"""


def test_two_exports_are_linked_together(tmp_path):
    nets = [st.Stack(st.Readout(1, 1, tau=1 / np.log(2), weights=[[weight]])) for weight in (4.0, 10.0)]
    st.to_cpp(nets[0], tmp_path / "a.cpp")
    st.to_cpp(nets[1], tmp_path / "b.cpp", prefix="left")
    (tmp_path / "rig.cpp").write_text(RIG)
    subprocess.run(["g++", *STRICT, "a.cpp", "b.cpp", "rig.cpp", "-o", "rig"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "rig"], text=True) == "2 5"
    for prefix in ("", "2nd", "a b", "a\n", "é", "x(){}//", None):
        with pytest.raises(st.InputError, match="C identifier"):
            st.to_cpp(nets[0], prefix=prefix)
