"""Compiling generated code through brainevent, with a cache that is safe to share."""

import hashlib
import platform
import re
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import brainevent
from filelock import FileLock

from ..files import atomic
from .codegen import UnavailableError

TEMPLATES = Path(__file__).with_name("templates")
_loaded: set[str] = set()


def expand(template: str, cells: str) -> str:
    """A template as one source text, with its own headers written in and ``cells`` in place of "cells.h"."""
    seen = set()

    def included(match: re.Match[str]) -> str:
        name = match[1]
        if name in seen:
            return ""
        seen.add(name)
        return cells if name == "cells.h" else expanded(name)

    def expanded(name: str) -> str:
        text = (TEMPLATES / name).read_text(encoding="utf-8").replace("#pragma once\n", "")
        return re.sub(r'^#include "(\w+\.h)".*$', included, text, flags=re.MULTILINE)

    return expanded(template)


@cache
def processor() -> str:
    """What ``-march=native`` depends on. Clusters share one home folder between unlike machines."""
    if platform.system() == "Darwin":
        return subprocess.run(["sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True).stdout
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.node()]
    features = {line for line in lines if line.startswith(("flags", "Features", "model name", "CPU part"))}
    return "\n".join([platform.machine(), *sorted(features or lines)])


def load(identity: str, compile_as: Callable[[str], Any]) -> str:
    """Compile a library unless it is cached, and return the name that prefixes its FFI targets.

    ``identity`` is all that the library depends on; ``compile_as(name)`` calls one of brainevent's loaders.
    """
    name = "snn_trainer_" + hashlib.sha256(identity.encode()).hexdigest()[:20]
    if name in _loaded:
        return name
    try:
        folder = Path(brainevent.get_cache_dir())
        with FileLock(folder / f"{name}.lock"):
            # Loading a truncated library would kill the process, so one without the right checksum is rebuilt.
            for library in folder.glob(f"{name}_*/{name}.*"):
                if not _is_sound(library):
                    library.unlink()
            library = Path(compile_as(name).path)
            if not _is_sound(library):
                with atomic(library.with_name("sha256")) as scratch:
                    scratch.write_bytes(_digest(library))
    except Exception as error:  # brainevent's failures share no base class.
        lines = [line.strip() for line in str(error).splitlines() if re.search("[a-z]", line)]
        cause = " ".join(line for line in lines if re.search("error|not found", line))[:400] or " ".join(lines[:2])
        raise UnavailableError(f"its kernel could not be compiled ({cause})") from error
    _loaded.add(name)
    return name


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_sound(library: Path) -> bool:
    record = library.with_name("sha256")
    return record.exists() and record.read_bytes() == _digest(library)
