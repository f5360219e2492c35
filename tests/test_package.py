"""The package's imports, public names and launcher. The order of its packages is in pyproject.toml."""

import ast
import graphlib
import importlib
import inspect
import os
import pkgutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grimp
import pytest

import snn_trainer as st

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[1]


def public_modules():
    """The package, the submodules that it exports, and its subpackages that list exports of their own."""
    exported = [getattr(st, name) for name in st.__all__]
    packages = [f"snn_trainer.{found.name}" for found in pkgutil.iter_modules(st.__path__) if found.ispkg]
    listing = [module for module in map(importlib.import_module, packages) if hasattr(module, "__all__")]
    return {st, *filter(inspect.ismodule, exported), *listing}


def public_functions_and_classes():
    found = {}
    for module in public_modules():
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", own):
            value = getattr(module, name)
            if callable(value) and not name.startswith("_") and value.__module__.startswith("snn_trainer"):
                found[f"{value.__module__}.{name}"] = value
    return found


def private_reads(source):
    """The line of each ``thing._name`` whose thing is not the object itself."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr not in ("_asdict", "_fields", "_replace")
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]


def test_no_modules_import_each_other_in_a_circle():
    # import-linter compares siblings, and so misses a circle through a package's own __init__.py.
    graph = grimp.build_graph("snn_trainer", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "snn_trainer.errors" in imports["snn_trainer.windows"]
    graphlib.TopologicalSorter(imports).prepare()


def test_importing_the_package_loads_no_jax():
    code = "import sys, snn_trainer as st; print('Stack' in dir(st), 'jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]


def test_every_export_exists_and_is_documented():
    assert [name for name in st.__all__ if not getattr(st, name).__doc__] == []
    manual = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    assert [name for name in st.__all__ if f"st.{name}" not in manual] == []


def test_public_functions_and_classes_have_examples():
    public = public_functions_and_classes()
    without = sorted(name for name, value in public.items() if ">>>" not in (value.__doc__ or ""))
    assert len(without) <= 0.2 * len(public), "\n".join(without)


def test_no_class_name_is_used_twice():
    trees = (ast.parse(file.read_text(encoding="utf-8")) for file in ROOT.glob("snn_trainer/**/*.py"))
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert names["Trainer"] == 1 and [name for name, count in names.items() if count > 1] == []


def test_few_objects_read_the_private_attributes_of_another():
    assert private_reads("self._own\nself.other._theirs\nother.__name__") == [2]
    reads = [
        f"{file.relative_to(ROOT)}:{line}"
        for file in sorted(ROOT.glob("snn_trainer/**/*.py"))
        for line in private_reads(file.read_text(encoding="utf-8"))
    ]
    assert len(reads) <= 30, "\n".join(reads)


def launch(tmp_path, python):
    environment = os.environ | {"PYTHON": str(python), "VENV": str(tmp_path / "venv")}
    return subprocess.run([ROOT / "run.sh", "train"], env=environment, capture_output=True, text=True)


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


OLD_PYTHON = f"""[ "$1" = --version ] && echo Python 3.9.2 && exit
exec "{sys.executable}" -c "import sys; sys.version_info = (3, 9, 2); $2"
"""


def test_the_launcher_refuses_an_old_python_and_leaves_nothing(tmp_path):
    refused = launch(tmp_path, script(tmp_path / "old", OLD_PYTHON))
    assert refused.returncode == 1
    assert "needs Python 3.11 or later" in refused.stderr and "Python 3.9.2" in refused.stderr
    assert "is missing" in launch(tmp_path, tmp_path / "none").stderr
    assert not (tmp_path / "venv").exists()

    script(tmp_path / "venv/bin/python", OLD_PYTHON)
    assert f"Delete {tmp_path / 'venv'}" in launch(tmp_path, sys.executable).stderr


def test_the_launcher_removes_an_environment_that_it_could_not_finish(tmp_path):
    without_pip = script(tmp_path / "python", '[ "$1" = -c ] && exit\nmkdir -p "$3/bin"\necho no ensurepip >&2\nexit 1')
    failed = launch(tmp_path, without_pip)
    assert failed.returncode == 1 and "no ensurepip" in failed.stderr
    assert not (tmp_path / "venv").exists()
