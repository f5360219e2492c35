"""How the examples in the package's docstrings are run. The tests' own fixtures are in tests/conftest.py."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent / "tests"


def pytest_ignore_collect(collection_path):
    # Looking for examples imports a module, and some of the tests' helpers are scripts.
    is_helper = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    if is_helper and collection_path.is_relative_to(TESTS):
        return True
    return None


@pytest.fixture(autouse=True)
def examples_run_in_an_empty_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
