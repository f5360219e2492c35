"""What MkDocs adds to this folder: the pages that live elsewhere in the repository, and the API reference."""

import inspect
import posixpath
import re
import textwrap
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
ELSEWHERE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "data/README.md": "recordings.md",
}

# Members that share their name with something else in the manual.
_POOLS = ("SumPool", "MeanPool", "MaxPool")
_OF_PARTS = {"block", "bounds", "draw", "graph", "place", "prepare", "revision", "settings", "spread"}
INTERNAL = dict.fromkeys(
    ("Network", "Stack", "Population", "Projection", "Spiking", "Readout", "Conv", "Residual", "Dropout", *_POOLS),
    _OF_PARTS,
)


def on_config(config: Any) -> None:
    config.nav.append({"Reference": [f"reference/{module.__name__}.md" for module in _public_modules()]})


def on_files(files: Files, config: Any) -> None:
    for source, page in ELSEWHERE.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    for module in _public_modules():
        files.append(File.generated(config, f"reference/{module.__name__}.md", content=_reference(module)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Links are written for the repository, where the README is beside docs/ and not in it."""
    folder = Path(page.file.abs_src_path or ROOT).parent

    def relink(link: re.Match[str]) -> str:
        target = posixpath.relpath((folder / link[1]).resolve().as_posix(), ROOT.as_posix())
        on_site = ELSEWHERE.get(target, target.removeprefix("docs/"))
        return f"]({posixpath.relpath(on_site, posixpath.dirname(page.file.src_uri) or '.')}"

    return re.sub(r"\]\((?!https?:)([^)#]+\.md)", relink, markdown)


def _public_modules() -> list[ModuleType]:
    import snn_trainer

    exports = [getattr(snn_trainer, name) for name in snn_trainer.__all__]
    return [snn_trainer, *filter(inspect.ismodule, exports)]


def _reference(module: ModuleType) -> str:
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    public = [getattr(module, name) for name in getattr(module, "__all__", own) if not name.startswith("_")]
    entries = [_entry(value) for value in public if callable(value)]
    return "\n\n".join([f"# {module.__name__}", _fenced(inspect.getdoc(module) or ""), *entries])


def _entry(value: Any) -> str:
    """All that the reference shows is promised, so a class shows only the members that the manual's pages name."""
    entry = f"::: {value.__module__}.{value.__name__}"
    if not inspect.isclass(value):
        return entry
    pages = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.name != "design.md")]
    shown = set(re.findall(r"(?:[.`]|def )(\w+)", "".join(page.read_text(encoding="utf-8") for page in pages)))
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("snn_trainer")]
    members = {name for kind in ours for name in (*vars(kind), *inspect.get_annotations(kind)) if name[0] != "_"}
    return f"{entry}\n    options:\n      members: {sorted(members & shown - INTERNAL.get(value.__name__, set()))}"


def _fenced(docstring: str) -> str:
    """Markdown would take ``>>>`` for a quotation."""

    def fence(example: re.Match[str]) -> str:
        return f"\n```pycon\n{textwrap.dedent(example[0]).rstrip()}\n```\n"

    return re.sub(r"^ *>>>.*(\n.+)*", fence, docstring, flags=re.MULTILINE)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _fenced(obj.docstring.value)
