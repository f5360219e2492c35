import re
import shlex
from pathlib import Path

import numpy as np

from snn_trainer.cli import main

TEXT = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


def test_the_tutorial_runs_and_learns_its_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "tutorial.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", TEXT, re.S)))
    names = {"__name__": "tutorial"}
    exec(compile(script.read_text(), script, "exec"), names)

    recording = names["recording"]
    assert np.mean(recording.predictions == recording.targets) > 0.9
    preference = np.abs(np.diff(recording.outputs)[..., 0])
    waiting = np.arange(len(preference))[:, None] < recording.events["onset"]
    assert preference[waiting].mean() < 0.2 * preference[recording.window].mean()

    for command in re.findall(r"^snn-trainer (.*)", TEXT, re.M):
        assert main(shlex.split(command)) == 0
    assert len(list(tmp_path.glob("runs/tutorial/*.png"))) == 8
