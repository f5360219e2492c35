"""The C++ export against a simulation, and the cost against counts made by hand."""

import ctypes
import subprocess
from dataclasses import replace

import circuits
import jax
import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.backends.circuit import INPUT, Block, Circuit, Port
from snn_trainer.backends.select import select
from snn_trainer.backends.simulate import simulate
from snn_trainer.backends.terms import Dense
from snn_trainer.hardware.cpp import circuit_source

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
    assert kinds == {"Dense", "Convolution", "Route", "Filter", "Uniform", "Normal", "Clock"}
    inputs, span = circuits.random_inputs(1, trials=1)
    expected = jax.jit(lambda: simulate(select("loop", circuit), circuit, inputs, span).outputs)()
    (tmp_path / "net.cpp").write_text(circuit_source(circuit, dt=1.0))
    np.testing.assert_allclose(run_exported(tmp_path / "net.cpp", inputs, expected.shape[2]), expected, atol=1e-4)
    needed = subprocess.check_output(["nm", "-uj", tmp_path / "net.so"], text=True)
    assert "alloc" not in needed and "_Z" not in needed  # No heap, and no C++ library.


def test_names_stay_text_and_nan_is_refused(tmp_path):
    name = 'a */ "{b}" op::c\n#error ??/\\'
    block = Block(circuits.leaky, 1, (name,), (Port((Dense(INPUT, np.ones((1, 1))),)),), (np.zeros(1),), (0.0,))
    (tmp_path / "net.cpp").write_text(circuit_source(Circuit(1, (block,), (name,)), dt=1.0))
    assert run_exported(tmp_path / "net.cpp", np.ones((1, 1, 1)), 1) == pytest.approx(0.3)
    with pytest.raises(st.InputError, match="holds NaN"):
        circuit_source(Circuit(1, (replace(block, constants=(np.full(1, np.nan),)),), (name,)), dt=1.0)
