"""The manual's code runs. Blocks marked ``python`` are run in order, page by page; those marked ``py`` are sketches."""

import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]

OUTCOMES = {
    "README.md": lambda made: made["history"].val_loss[-1] < 0.2 * np.var(made["held_out"].targets),
    "docs/training.md": lambda made: made["scores"]["loss"] == made["history"].val_loss.min(),
    "docs/networks.md": lambda made: made["net"].backend == "native",
    "docs/mistakes.md": lambda made: len(made["history"]["largest_output"]) == 2,
    "docs/scaling.md": lambda made: {trial.state.name for trial in made["study"].trials} == {"COMPLETE", "PRUNED"},
}


@pytest.mark.filterwarnings("error::snn_trainer.TrainingWarning")
@pytest.mark.parametrize("page", OUTCOMES)
def test_the_code_runs_and_does_what_it_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = {"__name__": "manual"}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(block, made)
    assert OUTCOMES[page](made)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
