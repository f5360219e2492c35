"""What the tests and the docstrings' examples share. The tests' own fixtures are in tests/conftest.py."""

import gc
import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parent
TESTS = ROOT / "tests"
MOST_OBJECTS = 2_000_000
gc.set_threshold(100_000)

# Tests are small, so most of their time would go into XLA's optimiser. `XLA_FLAGS= pytest` runs with it.
QUICK_XLA = ["--xla_backend_optimization_level=0"]
if version("jaxlib").startswith("0.10."):  # Later versions abort on this flag.
    QUICK_XLA.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_XLA))
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "xla"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """All that JAX has compiled stays alive, and searching it for garbage would take a quarter of the suite's time."""
    is_last_in_file = nextitem is None or nextitem.path != item.path
    if is_last_in_file and "jax" in sys.modules and gc.get_freeze_count() > MOST_OBJECTS:
        sys.modules["jax"].clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()


def pytest_ignore_collect(collection_path):
    # Looking for examples imports a module, and some of the tests' helpers are scripts.
    is_helper = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    if is_helper and collection_path.is_relative_to(TESTS):
        return True
    return None


def pytest_itemcollected(item):
    if isinstance(item, pytest.DoctestItem):
        item.add_marker("once")


@pytest.fixture(autouse=True)
def examples_run_in_an_empty_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
