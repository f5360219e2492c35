"""Compiling generated code, with a cache that is safe to share, and that may be damaged, full or read-only."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import brainevent
import jax
import jaxlib
from filelock import FileLock

from ..circuit.core import UnavailableError
from ..errors import CompileInterrupted
from ..files import atomic

_loaded: set[str] = set()
_failures: dict[tuple[str, str | None], str] = {}  # What a compiler said of a source, so that it is not asked again.


def expand(template: str, generated: str = "") -> str:
    """A template of this package as one text, with each header written in once, and ``generated`` for "generated.h"."""
    file = Path(__file__).parent / template
    seen = set()

    def included(match: re.Match[str]) -> str:
        name = match[1]
        if name in seen:
            return ""
        seen.add(name)
        return expanded(name)

    def expanded(name: str) -> str:
        text = generated if name == "generated.h" else file.with_name(name).read_text(encoding="utf-8")
        return re.sub(r'^#include "(\w+\.h)".*$', included, text, flags=re.MULTILINE)

    return expanded(file.name)


def cache_folder() -> Path:
    """brainevent's, which BRAINEVENT_CACHE_DIR moves."""
    return Path(brainevent.get_cache_dir())


def compiler() -> str | None:
    """The path of the C++ compiler."""
    return next(filter(None, map(shutil.which, (os.environ.get("CXX", ""), "g++", "c++", "clang++"))), None)


def compiler_flags() -> list[str]:
    native = "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native"
    # Contraction is off so that the backward pass, which replays the cell, rounds as the forward pass did.
    return ["-std=c++17", "-O2", native, "-ffp-contract=off", "-fno-math-errno", "-pthread", "-shared", "-fPIC"]


@cache
def processor() -> str:
    """What ``-march=native`` depends on. Clusters share one home folder between unlike machines."""
    if platform.system() == "Darwin":
        return subprocess.run(["sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True).stdout
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.node()]
    features = {line for line in lines if line.startswith(("flags", "Features", "model name", "CPU part"))}
    return "\n".join([platform.machine(), *sorted(features or lines)])


def cpu_library(source: str) -> ctypes.CDLL:
    """Compile C++ for this processor, unless it is cached."""
    headers = jaxlib.__version__ if "<xla/" in source else ""
    name = _name(f"{source}{compiler_flags()}{processor()}{headers}")
    # A file's name ends in its checksum: loading a truncated library would kill the process.
    for cached in cache_folder().glob(f"{name}_*.so"):
        with suppress(OSError):
            if cached.stem == f"{name}_{_checksum(cached)}":
                return ctypes.CDLL(str(cached))
            cached.unlink()
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = _compile(source, Path(folder) / f"{name}.so")
            cached = cache_folder() / f"{name}_{_checksum(built)}.so"
            with suppress(OSError):
                with atomic(cached) as scratch:
                    shutil.copyfile(built, scratch)
                return ctypes.CDLL(str(cached))
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise _failure(str(error)) from error


def _compile(source: str, library: Path) -> Path:
    program = compiler()
    if program is None:
        raise UnavailableError("no C++ compiler was found; install g++ or clang++, or name one in CXX")
    command = [program, *compiler_flags(), "-isystem", jax.ffi.include_dir(), "-x", "c++", "-", "-o", str(library)]
    attempt = library.stem, program
    if attempt not in _failures:
        result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
        if not result.returncode:
            return library
        if result.returncode == -signal.SIGINT:  # Ctrl-C reaches the compiler too.
            raise CompileInterrupted
        _failures[attempt] = result.stderr
    raise _failure(_failures[attempt])


def load(identity: str, compile_as: Callable[[str], Any]) -> str:
    """Compile a library through brainevent unless it is cached, and return the name that prefixes its FFI targets.

    ``identity`` is all that the library depends on; ``compile_as(name)`` calls one of brainevent's loaders.
    """
    name = _name(identity)
    if name in _loaded:
        return name
    attempt = name, os.environ.get("CUDA_HOME")
    if attempt in _failures:
        raise _failure(_failures[attempt])
    try:
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):  # Without a lock, two processes may both compile.
                held.enter_context(FileLock(cache_folder() / f"{name}.lock"))
            for library in cache_folder().glob(f"{name}_*/{name}.*"):
                if not _is_sound(library):
                    library.unlink()
            library = Path(compile_as(name).path)
            if not _is_sound(library):
                with suppress(OSError), atomic(library.with_name("sha256")) as scratch:
                    scratch.write_text(_checksum(library))
    except Exception as error:  # brainevent's failures share no base class.
        _failures[attempt] = str(error)
        raise _failure(str(error)) from error
    _loaded.add(name)
    return name


def _name(identity: str) -> str:
    return "snn_trainer_" + hashlib.sha256(identity.encode()).hexdigest()[:20]


def _checksum(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()[:20]


def _is_sound(library: Path) -> bool:
    record = library.with_name("sha256")
    return record.exists() and record.read_bytes() == _checksum(library).encode()


def _failure(output: str) -> UnavailableError:
    lines = [line.strip() for line in output.splitlines() if re.search("[a-z]", line)]
    cause = " ".join(line for line in lines if re.search("error|not found", line))[:400] or " ".join(lines[:2])
    return UnavailableError(f"its kernel could not be compiled ({cause})")
