"""The doctor command, on one of its networks and with its timing stood in for."""

import jax
import jaxlib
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
    monkeypatch.setattr(checkup, "seconds_an_update", lambda backend, _: {"native": 0.002, "loop": 0.01}[backend])

    def run(*flags):
        try:
            status = main(["doctor", *flags])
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
    assert output.endswith("native 2.00 ms loop 10.00 ms No faults.")


def test_a_full_examination_writes_one_file_and_ends_in_time(examine, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkup, "further_networks", lambda all=checkup.further_networks: {"E/I": all()["E/I"]})
    status, output = examine("--full")
    (report,) = tmp_path.iterdir()
    assert status == 0 and output.startswith(" ".join(report.read_text().split()))
    assert all(fact in output for fact in ("E/I ok", "BrainPy ok, on native", "speech: 700 -> 256 -> 20", "long:"))
    monkeypatch.setattr(doctor, "LAST_START", 0)
    assert "E/I left out, for lack of time" in examine("--full")[1]
    report.write_text("My notes")
    assert examine("--full")[0] == examine("--out", "other")[0] == 2
    assert report.read_text() == "My notes"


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


@pytest.mark.parametrize(
    ("plugin", "ability", "advice"),
    [
        (jaxlib.__version__, 9.0, "Update the driver"),
        (jaxlib.__version__, 7.0, "[cuda12]"),
        ("0.7.2", 9.0, f"jax[cuda13]=={jax.__version__}"),
        (None, 9.0, "[cuda]"),
    ],
)
def test_a_gpu_that_jax_does_not_use_is_explained(examine, monkeypatch, tmp_path, plugin, ability, advice):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\ncase $1 in *cap) echo {ability};; *) echo 'Some GPU, 500.1, 1024 MiB';; esac\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(doctor, "_version", lambda x, real=doctor._version: plugin if "cuda13" in x else real(x))
    status, output = examine()
    assert status == bool(plugin)
    assert "Some GPU" in output
    assert advice in output
