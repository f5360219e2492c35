"""Describe this installation, check its kernels on the hardware at hand, and time an update.

The output is what to paste into a bug report. The exit status is 1 if something that is installed does not work.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from .. import __version__

PACKAGES = ("brainpy", "brainstate", "brainevent", "jax", "jaxlib", "numpy", "optax")
PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")
VARIABLES = ("SNN_TRAINER_", "BRAINEVENT_", "JAX_", "XLA_", "CXX", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES")
GET_A_COMPILER = "Install g++ or clang++ (apt install g++, or xcode-select --install), or name one in CXX."
GET_CUDA = 'pip install "snn_trainer[cuda]" brings JAX for CUDA 13, with nvcc.'
WORK_AROUND = 'Until it is mended, backend="loop" or --backend loop trains without kernels. Please report this output.'


class DoctorReport:
    """Prints each line at once, so that a crash leaves all that came before it."""

    def __init__(self) -> None:
        self.faults = 0

    def section(self, title: str) -> None:
        print(f"\n{title}", flush=True)

    def fact(self, name: str, value: object) -> None:
        print(f"  {name:<26} {value}", flush=True)

    def note(self, what: str, mend: str) -> None:
        print(f"note: {what}\n  {mend}", flush=True)

    def fault(self, what: str, mend: str) -> None:
        self.faults += 1
        print(f"FAULT: {what}\n  {mend}", flush=True)

    @contextmanager
    def trying(self, what: str, mend: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever goes wrong here is what the user came to find.
            self.fault(f"{what}: {type(error).__name__}: {error}", mend)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    report = DoctorReport()
    _versions(report)
    with report.trying("the checks could not go on", "Install again in a new environment, and look at `pip check`."):
        _devices(report)
        has_compiler = _compilers(report)
        _caches(report)
        from .cache import compilation_cache

        with compilation_cache():
            _back_ends(report, has_compiler)
    if report.faults:
        print(f"\nFaults: {report.faults}.")
        sys.exit(1)
    print("\nNo faults.")


def _versions(report: DoctorReport) -> None:
    print("Versions")
    report.fact("snn_trainer", __version__)
    report.fact("Python", f"{platform.python_version()} on {platform.platform()}")
    for name in PACKAGES:
        report.fact(name, _version(name) or "not installed")
    for name in filter(_version, (*PLUGINS, "nvidia-cuda-nvcc")):
        report.fact(name, _version(name))
    for name in sorted(name for name in os.environ if name.startswith(VARIABLES)):
        report.fact(name, os.environ[name])


def _devices(report: DoctorReport) -> None:
    import jax

    from ..backends.cpu import runner as cpu

    report.section("Devices")
    for device in jax.devices():
        report.fact(f"{device.platform}:{device.id}", device.device_kind)
    report.fact("CPU threads", cpu.threads())
    gpus = _output("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader")
    for gpu in gpus:
        report.fact("nvidia-smi", gpu)
    hidden = os.environ.get("JAX_PLATFORMS") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not gpus or hidden or jax.default_backend() == "gpu":
        return
    if any(map(_version, PLUGINS)):
        mend = "Update the driver to one that has the plugin's CUDA, and keep other CUDA libraries off LD_LIBRARY_PATH."
        report.fault("there is a GPU and a CUDA plugin, but JAX does not use them.", mend)
    else:
        report.note("there is a GPU, but this JAX is for the CPU only.", GET_CUDA)


def _compilers(report: DoctorReport) -> bool:
    """Whether there is a C++ compiler that works, which nvcc needs too."""
    import jax

    from ..backends import build

    report.section("Compilers")
    compiler = build.compiler()
    report.fact("C++ compiler", _described(compiler, line=0))
    if jax.default_backend() == "gpu":
        report.fact("nvcc from pip", _version("nvidia-cuda-nvcc") or "not found")
        report.fact("nvcc on the PATH", _described(shutil.which("nvcc"), line=-1))
    if (named := os.environ.get("CXX")) and not shutil.which(named):
        report.fault(f"CXX names {named!r}, which is not a program.", "Correct CXX, or unset it.")
    if compiler is None:
        report.note(
            "without a C++ compiler, a network whose kernels are not cached trains on loop, more slowly.",
            GET_A_COMPILER,
        )
        return False
    # Cached kernels would hide a compiler that has stopped working.
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, *build.compiler_flags(), "-x", "c++", "-", "-o", os.path.join(folder, "probe.so")]
        probe = subprocess.run(command, input="#include <cmath>", capture_output=True, text=True, errors="replace")
    if probe.returncode:
        report.fault(f"the C++ compiler cannot build a library. {probe.stderr[:400]}", GET_A_COMPILER)
    return not probe.returncode


def _caches(report: DoctorReport) -> None:
    import jax

    from ..backends import build
    from . import cache

    report.section("Caches")
    folders = {
        "kernels": (build.cache_folder(), "BRAINEVENT_CACHE_DIR"),
        "XLA": (cache.folder(), "BRAINEVENT_CACHE_DIR"),
    }
    if own := jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        folders["XLA"] = own, "JAX_COMPILATION_CACHE_DIR"
    for name, (folder, variable) in folders.items():
        report.fact(name, folder)
        if "://" in str(folder):
            continue
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"probe")
        except OSError as error:
            what = f"this cache cannot be written ({error.strerror}), so every run compiles anew."
            report.note(what, f"Make room there, or set {variable} to another folder.")


def _back_ends(report: DoctorReport, has_compiler: bool) -> None:
    from ..circuit.core import UnavailableError
    from . import checkup

    report.section("Back end")
    backends = ["loop"]
    try:
        checkup.build_one()
        backends.insert(0, "native")
    except UnavailableError as error:
        if has_compiler:
            report.fault(f"the native back end does not work: {error}.", WORK_AROUND)
    report.fact('backend="auto" takes', backends[0])

    if has_compiler and "native" in backends:
        report.section("Kernels: outputs and gradients against loop")
        for name, network in checkup.networks().items():
            with report.trying(f"the kernels for {name}", WORK_AROUND):
                if difference := checkup.difference(network):
                    report.fault(f"the kernels for {name} are wrong: {difference}.", WORK_AROUND)
                else:
                    report.fact(name, "ok")

    report.section(f"One update through fit: {checkup.WORKLOAD}")
    for backend in backends:
        with report.trying(f"training on {backend}", "Please report this output."):
            report.fact(backend, f"{1000 * checkup.seconds_an_update(backend):.1f} ms")


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _output(*command: str) -> list[str]:
    """The lines that a program prints; none if it is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=30).splitlines()
    return []


def _described(program: str | None, line: int) -> str:
    if program is None:
        return "not found"
    return f"{program}: {(_output(program, '--version') or ['it does not give its version'])[line]}"
