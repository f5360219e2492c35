"""Keeping what XLA compiles on disk, so that a second run of the same shapes compiles nothing."""

import hashlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_TROUBLE = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '(.*?)'")


def folder() -> Path:
    """Beside the kernels. Unlike machines may share a home folder, so each kind of processor has its own."""
    from ..backends.build import cache_folder, processor

    return cache_folder() / f"snn_trainer_xla_{hashlib.sha256(processor().encode()).hexdigest()[:12]}"


@contextmanager
def compilation_cache() -> Iterator[None]:
    """Use the cache inside the block, unless the user has set their own. Enter it once the devices are chosen."""
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    if jax.config.jax_compilation_cache_dir is not None or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        yield
        return
    entries = folder()
    ours = {"jax_compilation_cache_dir": os.fspath(entries), "jax_persistent_cache_min_compile_time_secs": 0.0}
    ours["jax_persistent_cache_enable_xla_caches"] = "none"  # On a GPU, an error in writing those is fatal.
    theirs = {name: getattr(jax.config, name) for name in ours}
    show = warnings.showwarning

    def mend_or_show(message: Warning | str, *where: Any, **more: Any) -> None:
        if not (trouble := _TROUBLE.match(str(message))):
            return show(message, *where, **more)
        # JAX compiles in its place, but would never replace a damaged or half-written entry.
        with suppress(OSError):
            for entry in entries.iterdir():
                if entry.name.startswith(f"{trouble[1]}-"):
                    entry.unlink()

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _TROUBLE.pattern)
        warnings.showwarning = mend_or_show
        try:
            _configure(ours)
            yield
        finally:
            _configure(theirs)
            reset_cache()


def _configure(settings: Mapping[str, object]) -> None:
    import jax

    for name, value in settings.items():
        jax.config.update(name, value)
