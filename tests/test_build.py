"""Compiling and caching the CPU kernels."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import brainevent
import pytest

import snn_trainer as st
from snn_trainer.kernels import build, cpu
from snn_trainer.kernels.codegen import cell_source

SCRIPT = """
import numpy as np, snn_trainer as st
net = st.Stack(st.Readout(1, 1, tau=1.0, weights=[[1.0]]))
print(net.backend, net.backend, f"{net.run(np.ones((1, 1, 1))).item():.4f}")
"""


def start(cache, **environment):
    environment = {**os.environ, "BRAINEVENT_CACHE_DIR": str(cache), **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, text=True, **pipes)


def test_two_processes_share_a_cache_and_damage_is_rebuilt(tmp_path):
    for process in [start(tmp_path), start(tmp_path)]:
        assert process.communicate()[0] == "native native 0.6321\n"
    (library,) = tmp_path.glob("*/snn_trainer_*")
    size = library.stat().st_size
    os.truncate(library, size // 2)
    assert start(tmp_path).communicate()[0] == "native native 0.6321\n"
    assert library.stat().st_size > 0.9 * size


def test_without_a_compiler_auto_says_so_once(tmp_path):
    out, errors = start(tmp_path, PATH=str(tmp_path), CXX="", CONDA_PREFIX="").communicate()
    assert out == "loop loop 0.6321\n"
    assert errors.count("native back end is not available") == 1 and "compiler" in errors


def test_the_cache_key_knows_the_processor(monkeypatch):
    identities, links = [], st.Stack(st.Readout(1, 1))._links()
    monkeypatch.setattr(build, "load", lambda identity, _: identities.append(identity))
    cpu.load(links)
    monkeypatch.setattr(build, "processor", lambda: "another")
    cpu.load(links)
    assert identities[0] != identities[1]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets are built from x86-64")
@pytest.mark.parametrize(
    ("compiler", "target"),
    [
        ("g++", "-march=x86-64"),
        ("g++", "-march=skylake-avx512"),
        ("clang++", "-march=haswell"),
        ("aarch64-linux-gnu-g++", "-march=armv8-a"),
    ],
)
def test_other_targets_build(compiler, target, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    (link,) = st.Stack(st.Spiking(1, 1))._links()
    file = tmp_path / "kernel.cpp"
    file.write_text(cpu.source([cell_source(link)]) + "\nvoid* used[] = {(void*)forward, (void*)backward};\n")
    include = Path(brainevent.__file__).with_name("include")
    command = [compiler, target, "-std=c++17", "-O1", f"-isystem{include}", "-c", file]
    result = subprocess.run([*command, "-o", tmp_path / "kernel.o"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
