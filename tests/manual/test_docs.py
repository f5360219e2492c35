"""The manual's code runs.

A page's Python and shell blocks run in order, in one empty folder that holds only data/examples. A block inside an
HTML comment runs too, unseen by readers: it can make the files that the next one needs, or check a result. A block
that needs outside data, other hardware or an installation is preceded by the line ``<!-- not run: the reason -->``.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from snn_trainer.cli import main

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TESTED_ELSEWHERE = {"docs/tutorial.md"}
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\s*)?^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)

OUTCOMES = {
    "README.md": lambda made: made["history"].val_loss[-1] < 0.2 * np.var(made["held_out"].targets),
    "docs/training.md": lambda made: made["scores"]["loss"] == made["history"].val_loss.min(),
    "docs/tutorial-state.md": lambda made: (
        made["trainer"].backend == "native"
        and min(scores["accuracy"] for scores in made["intact"].values()) > 0.8
        and max(scores["dlygo"]["loss"] for scores in made["lesioned"]) > 2 * made["intact"]["dlygo"]["loss"]
    ),
    "docs/tutorial-snntorch.md": lambda made: (
        made["scores"]["accuracy"] > 0.9 and made["after"]["accuracy"] > max(0.9, made["before"]["accuracy"] - 0.02)
    ),
    "docs/networks.md": lambda made: made["net"].backend == "native",
    "docs/mistakes.md": lambda made: len(made["history"]["largest_output"]) == 2,
    "docs/scaling.md": lambda made: {trial.state.name for trial in made["study"].trials} == {"COMPLETE", "PRUNED"},
}


def blocks_to_run(page):
    """The language and the code of each block."""
    found = BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))
    return [
        (language, textwrap.dedent(code))
        for excuse, language, code in found
        if not excuse and language in ("python", "py", "bash", "sh", "shell")
    ]


def run_shell(code):
    commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    commands = [words for words in commands if words]
    needs_a_shell = re.search(r"[|<>*$;&]", code) or any(words[0] != "snn-trainer" for words in commands)
    if needs_a_shell:
        # Nothing may be installed into the environment that is being tested.
        assert not re.search(r"pip install|run\.sh|pytest", code), f"mark this block as not run:\n{code}"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True, env=os.environ | {"PATH": path})
        return
    # In this process, a command need not import JAX again.
    for words in commands:
        assert main(words[1:]) == 0, shlex.join(words)


@pytest.mark.filterwarnings("error::snn_trainer.TrainingWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_to_run(page) and page not in TESTED_ELSEWHERE])
def test_the_code_runs_and_does_what_it_says(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data/examples", tmp_path / "data/examples")
    monkeypatch.chdir(tmp_path)
    made = {"__name__": "manual"}
    for language, code in blocks_to_run(page):
        if language in ("python", "py"):
            exec(compile(code, page, "exec"), made)
        else:
            run_shell(code)
    if page in OUTCOMES:
        assert OUTCOMES[page](made)


def test_pages_with_an_outcome_have_code_to_run():
    assert all(blocks_to_run(page) for page in [*OUTCOMES, *TESTED_ELSEWHERE])


def test_links_lead_somewhere():
    for page in PAGES:
        prose = BLOCK.sub("", (ROOT / page).read_text(encoding="utf-8"))
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
            assert ((ROOT / page).parent / target).exists(), f"{page} links to {target}"
