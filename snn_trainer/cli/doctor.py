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
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import TextIO

from .. import __version__
from ..errors import InputError

PACKAGES = ("brainpy", "brainstate", "brainevent", "jax", "jaxlib", "numpy", "optax")
PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")
BEFORE_CUDA_13 = ("5.0", "5.2", "5.3", "6.0", "6.1", "6.2", "7.0", "7.2")  # Compute capabilities.
VARIABLES = ("SNN_TRAINER_", "BRAINEVENT_", "JAX_", "XLA_", "CXX", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES")
GET_A_COMPILER = "Install g++ or clang++ (apt install g++, or xcode-select --install), or name one in CXX."
GET_CUDA = 'pip install "snn_trainer[cuda]" brings JAX for CUDA 13, with nvcc.'
REPORT = Path("snn-trainer-doctor.txt")
LAST_START = 480  # Seconds into a full examination. Nothing new begins later, so that it ends within ten minutes.
WORK_AROUND = 'Until it is mended, backend="loop" or --backend loop trains without kernels. Please report this output.'


class DoctorReport:
    """Prints and writes each line at once, so that a crash leaves all that came before it."""

    def __init__(self, file: TextIO | None = None) -> None:
        self.faults = 0
        self._file = file
        self._began = time.monotonic()

    def say(self, text: str) -> None:
        for stream in filter(None, (sys.stdout, self._file)):
            print(text, file=stream, flush=True)

    def section(self, title: str) -> None:
        self.say(f"\n{title}")

    def fact(self, name: str, value: object) -> None:
        self.say(f"  {name:<26} {value}")

    def note(self, what: str, mend: str) -> None:
        self.say(f"note: {what}\n  {mend}")

    def fault(self, what: str, mend: str) -> None:
        self.faults += 1
        self.say(f"FAULT: {what}\n  {mend}")

    def has_time_for(self, name: str) -> bool:
        if is_late := time.monotonic() - self._began > LAST_START:
            self.fact(name, "left out, for lack of time. A second run finds its kernels cached")
        return not is_late

    @contextmanager
    def trying(self, what: str, mend: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever goes wrong here is what the user came to find.
            self.fault(f"{what}: {type(error).__name__}: {error}", mend)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--full", action="store_true", help="also check more networks, time three large ones, and write a report"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"the report of --full; default {REPORT}")


def run(args: argparse.Namespace) -> None:
    if args.out and not args.full:
        raise InputError("--out names the report of --full. Add --full, or leave it out.")
    path = args.out or REPORT
    if args.full and path.is_file() and path.stat().st_size and not path.read_bytes().startswith(b"Versions"):
        raise InputError(f"{path} is not an earlier report, and would be lost. Give --out another file.")
    with path.open("w", encoding="utf-8") if args.full else nullcontext() as file:
        report = DoctorReport(file)
        _versions(report)
        with report.trying("the checks could not go on", "Install again in a new environment, and run `pip check`."):
            _devices(report)
            has_compiler = _compilers(report)
            _caches(report)
            from .cache import compilation_cache

            with compilation_cache():
                _back_ends(report, has_compiler, args.full)
        report.section(f"Faults: {report.faults}." if report.faults else "No faults.")
    if args.full:
        print(f"The report to send is {path}.")
    if report.faults:
        sys.exit(1)


def _versions(report: DoctorReport) -> None:
    report.say("Versions")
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
    plugins = {name: version for name in PLUGINS if (version := _version(name))}
    abilities = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader") if gpus else []
    if not hidden and PLUGINS[0] in plugins and any(x.strip() in BEFORE_CUDA_13 for x in abilities):
        mend = f'pip uninstall {PLUGINS[0]} jax-cuda13-pjrt; pip install "snn_trainer[cuda12]"; and set CUDA_HOME.'
        report.fault("CUDA 13 no longer serves this GPU, as it does no V100.", mend)
    elif not gpus or hidden or jax.default_backend() == "gpu":
        return
    elif stale := [name for name, version in plugins.items() if version != _version("jaxlib")]:
        what = f"{stale[0]} is {plugins[stale[0]]}, but jaxlib is {_version('jaxlib')}, so JAX does not use the GPU."
        report.fault(what, f'pip install "jax[{stale[0].split("-")[1]}]=={_version("jax")}" brings the one that fits.')
    elif plugins:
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


def _back_ends(report: DoctorReport, has_compiler: bool, full: bool) -> None:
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
        networks = checkup.networks() | (checkup.further_networks() if full else {})
        for name in filter(report.has_time_for, networks):
            with report.trying(f"the kernels for {name}", WORK_AROUND):
                if difference := checkup.difference(networks[name]):
                    report.fault(f"the kernels for {name} are wrong: {difference}.", WORK_AROUND)
                else:
                    report.fact(name, "ok")
        if full and report.has_time_for(name := "a network in plain BrainPy"):
            with report.trying(f"fusing {name}", WORK_AROUND):
                report.fact(name, f"ok, on {checkup.fuse_own_network()}")

    for name, workload in (checkup.SMALL | (checkup.LARGE if full else {})).items():
        report.section(f"One update through fit, {name}: {workload}")
        for backend in filter(report.has_time_for, backends):
            with report.trying(f"training on {backend}", "Please report this output."):
                report.fact(backend, f"{1000 * checkup.seconds_an_update(backend, workload):.2f} ms")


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
