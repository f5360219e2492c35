"""Each command once, as a user meets it: in a process of its own, with none of the tests' settings for XLA."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.once

EXAMPLES = Path(__file__).parents[2] / "data/examples"
COLUMNS = "--start start_time --onset cue_time --stop onset+300ms --label side"
SMALL = "--hidden 8 --cell lif --epochs 1"
COMMANDS = {
    "convert": (f"examples/spikes.csv --trials examples/trials.csv {COLUMNS} --dt 20 --out trials.npz", "trials.npz"),
    "inspect": ("trials.npz", None),
    "train": (f"trials.npz {SMALL} --micro-batch 8 --out run", "run/last.npz"),
    "evaluate": ("run trials.npz", None),
    "predict": ("run trials.npz --out answers.csv", "answers.csv"),
    "plot": ("run --out loss.png", "loss.png"),
    "export": ("run --out net.cpp", "net.cpp"),
    "crossvalidate": (f"trials.npz {SMALL} --folds 2 --out folds", "folds/folds.csv"),
    "doctor": ("", None),
}


def test_every_command_runs_in_a_fresh_process(tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_"))}

    def output(*words):
        command = [sys.executable, "-m", "snn_trainer", *words]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout

    assert set(re.findall(r"^    (\w+)\b", output("--help"), re.MULTILINE)) == set(COMMANDS)
    for command, (words, made) in COMMANDS.items():
        printed = output(command, *words.split())
        assert (tmp_path / made).stat().st_size if made else printed
