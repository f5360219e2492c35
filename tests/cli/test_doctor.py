"""The doctor command, on one of its networks and with its timing stood in for."""

import jax
import pytest

from snn_trainer.backends import build
from snn_trainer.backends.cpu import runner as cpu
from snn_trainer.circuit.core import UnavailableError
from snn_trainer.cli import checkup, doctor, main

pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(jax.default_backend() != "cpu" or not build.compiler(), reason="it breaks the CPU's kernels"),
]


@pytest.fixture
def examine(monkeypatch, capsys):
    """Runs the command, and gives its exit status and output."""
    monkeypatch.setattr(checkup, "networks", dict)
    monkeypatch.setattr(checkup, "seconds_an_update", {"native": 0.002, "loop": 0.01}.get)

    def run():
        try:
            status = main(["doctor"])
        except SystemExit as ended:
            status = ended.code
        return status, " ".join(capsys.readouterr().out.split())

    return run


def one_network():
    return {"AdLIF": checkup.side_by_side(checkup.AdLIF())}


def test_a_sound_installation_is_described(examine, monkeypatch):
    monkeypatch.setattr(checkup, "networks", one_network)
    status, output = examine()
    assert status == 0
    facts = [f"jax {jax.__version__}", build.compiler(), str(build.cache_folder()), "cpu:0", "takes native", "AdLIF ok"]
    assert all(fact in output for fact in facts)
    assert output.endswith("native 2.0 ms loop 10.0 ms No faults.")


def test_a_wrong_kernel_is_a_fault(examine, monkeypatch):
    monkeypatch.setattr(checkup, "networks", one_network)
    run = cpu.run
    monkeypatch.setattr(cpu, "run", lambda *given: (trace := run(*given))._replace(outputs=1.01 * trace.outputs))
    status, output = examine()
    assert status == 1
    assert "FAULT: the kernels for AdLIF are wrong: outputs differ by 1.0e-02" in output


def test_a_broken_compiler_is_a_fault_whatever_is_cached(examine, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    status, output = examine()
    assert status == 1
    assert "FAULT: the C++ compiler cannot build" in output


def test_a_kernel_that_cannot_be_built_is_a_fault(examine, monkeypatch):
    def failing(circuit):
        raise UnavailableError("its kernel could not be compiled (no room)")

    monkeypatch.setattr(cpu, "load", failing)
    status, output = examine()
    assert status == 1
    assert "(no room)" in output
    assert "takes loop" in output


def test_what_only_costs_time_is_a_note(examine, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(build, "cache_folder", lambda: tmp_path / "file" / "cache")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(cpu, "_loaded", set())
    status, output = examine()
    assert status == 0
    assert all(advice in output for advice in ("Install g++", "set BRAINEVENT_CACHE_DIR", "takes loop"))


@pytest.mark.parametrize(("plugin", "expected", "advice"), [("jax", 1, "Update the driver"), ("absent", 0, "[cuda]")])
def test_a_gpu_that_jax_does_not_use_is_explained(examine, monkeypatch, tmp_path, plugin, expected, advice):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'Some GPU, 500.1, 1024 MiB'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(doctor, "PLUGINS", (plugin,))
    status, output = examine()
    assert status == expected
    assert "Some GPU" in output
    assert advice in output
