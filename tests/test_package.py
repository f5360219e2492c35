"""The shape of the package: its levels of imports, and its public names."""

import ast
import graphlib
from pathlib import Path

import snn_trainer as st

LEVELS = [
    "errors files batch windows surrogates recording",
    "cells losses analysis trials encoders",
    "kernels readers tasks plots",
    "layers",
    "networks optim diagnostics runs parallel nir",
    "training",
    "cli __main__",
]
ROOT = Path(st.__file__).parent


def imports_by_part():
    found = {}
    for file in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        place = file.relative_to(ROOT).with_suffix("").parts
        needs = found.setdefault(place[0], set())
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(place):
                needs |= {node.module.split(".")[0]} if node.module else {alias.name for alias in node.names}
    return {part: (needs & found.keys()) - {part} for part, needs in found.items()}


def test_parts_import_only_from_their_level_or_below_and_never_in_a_circle():
    level = {name: number for number, names in enumerate(LEVELS) for name in names.split()}
    imports = imports_by_part()
    assert imports.keys() == level.keys() and "layers" in imports["training"]
    assert [(part, need) for part, needs in imports.items() for need in needs if level[need] > level[part]] == []
    graphlib.TopologicalSorter(imports).prepare()


def test_every_export_exists_and_is_documented():
    assert [name for name in st.__all__ if not getattr(st, name).__doc__] == []
    manual = "".join(page.read_text(encoding="utf-8") for page in Path(__file__).parents[1].glob("docs/*.md"))
    assert [name for name in st.__all__ if f"st.{name}" not in manual] == []
