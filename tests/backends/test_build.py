"""Compiling and caching the CPU kernels."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import snn_trainer as st
from snn_trainer.backends import build
from snn_trainer.backends.codegen import block_source
from snn_trainer.backends.cpu import layout, runner
from snn_trainer.circuit.core import Circuit
from snn_trainer.networks.mode import Mode

pytestmark = pytest.mark.once

SCRIPT = """
import numpy as np, snn_trainer as st
net = st.Stack(st.Readout(1, 1, tau=1.0, weights=[[1.0]]))
print(net.backend, net.backend, f"{net.run(np.ones((1, 1, 1))).item():.4f}")
"""


def answer(number):
    return build.cpu_library(f'extern "C" int answer() {{ return {number}; }}').answer()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setattr(build, "cache_folder", lambda: folder)
    return folder


def test_two_builds_share_a_cache_and_damage_is_rebuilt(cache):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, [1, 1])) == [1, 1]
    (library,) = cache.iterdir()
    whole = library.read_bytes()
    library.unlink()  # This process has the file mapped, so a new one is damaged in its place.
    library.write_bytes(whole[: len(whole) // 2])
    assert answer(1) == 1
    assert [file.stat().st_size for file in cache.iterdir()] == [len(whole)]


def test_a_cached_library_needs_neither_a_compiler_nor_a_writable_cache(cache, monkeypatch):
    answer(2)
    monkeypatch.setattr(build, "compiler", lambda: None)
    monkeypatch.setattr(build, "atomic", None)
    assert answer(2) == 2


def test_a_cache_that_cannot_be_written_costs_time_only(cache):
    cache.write_text("Not a folder, so that even root cannot write in it.")
    assert answer(3) == 3


def test_the_cache_key_knows_the_processor(cache, monkeypatch):
    answer(4)
    monkeypatch.setattr(build, "processor", lambda: "another")
    answer(4)
    assert len(list(cache.iterdir())) == 2


def test_without_a_compiler_auto_says_so_once(tmp_path):
    environment = {**os.environ, "BRAINEVENT_CACHE_DIR": str(tmp_path), "PATH": str(tmp_path), "CXX": ""}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, text=True, capture_output=True)
    assert result.stdout == "loop loop 0.6321\n"
    assert result.stderr.count("TrainingWarning") == 1 and "compiler" in result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets are built from x86-64")
@pytest.mark.parametrize(
    ("compiler", "target"),
    [("g++", "-march=skylake-avx512"), ("clang++", "-march=haswell"), ("aarch64-linux-gnu-g++", "-march=armv8-a")],
)
def test_other_targets_build(compiler, target):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    (block,) = st.Stack(st.Spiking(1, 1)).graph.circuit(Mode()).blocks
    command = [compiler, target, "-std=c++17", "-fsyntax-only", "-isystem", jax.ffi.include_dir(), "-x", "c++", "-"]
    for source in (
        runner.runtime_source(layout.kinds(Circuit(1, (), ()))),
        build.expand("cpu/block.cpp", block_source(block)),
    ):
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


def test_a_compiler_that_has_failed_is_not_asked_again(tmp_path, monkeypatch):
    compiler = tmp_path / "g++"
    compiler.write_text(f"#!/bin/sh\necho called >>'{tmp_path}/calls'\necho 'error: no tools' >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(build, "cache_folder", lambda: tmp_path)

    class Unseen(st.LIF):
        def step(self, constants, state, current):
            return super().step(constants, state, 1.2345 * current)

    trials = st.tasks.cued_report(8)
    net = st.Stack(st.Spiking(trials.channels, 4, Unseen()), dt=trials.dt, calibrate=False)
    with pytest.warns(st.TrainingWarning, match="no tools"):
        for _ in range(2):
            st.Trainer(net).predict(trials)
    assert (tmp_path / "calls").read_text().split() == ["called"]
