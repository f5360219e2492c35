"""How soon training starts, and whether memory stays flat over 20,000 updates. Run nothing else meanwhile."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.worker import megabytes

import snn_trainer as st

COMMAND = [sys.executable, "-m", "snn_trainer"]


def seconds(*command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def one_epoch_beside_the_import(trials: str) -> dict[str, float]:
    """With warm caches. The two take turns, as the machine's speed drifts."""
    with tempfile.TemporaryDirectory() as run:
        train = [*COMMAND, "train", trials, "--epochs", "1", "--out", run, "--overwrite", "--quiet"]
        seconds(*train)
        turns = [(seconds(*train), seconds(sys.executable, "-c", "import brainpy")) for _ in range(5)]
    one_epoch, importing = map(statistics.median, zip(*turns, strict=True))
    return {"one_epoch_s": one_epoch, "import_brainpy_s": importing}


def first_epochs_beside_the_import() -> dict[str, float]:
    """Each in a new process, with the kernels cached and nothing of XLA's. All take turns."""

    def first_epoch(count: int, size: int) -> dict[str, float]:
        command = [sys.executable, "-m", "bench.waiting", str(count), str(size)]
        return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))

    first_epoch(1, 32)
    turns = []
    for width in (48, 72, 100):
        turn = {"import_brainpy_s": seconds(sys.executable, "-c", "import brainpy")}
        turn["new_width_s"] = first_epoch(1, width)["s"]
        for count in (4, 16, 40):
            turn |= {f"{count}_populations_{name}": value for name, value in first_epoch(count, 16).items()}
        turns.append(turn)
    return {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}


def seconds_to_first_update() -> float:
    """Until the checkpoint of the built-in task's first update is on disk."""
    with tempfile.TemporaryDirectory() as run:
        start = time.perf_counter()
        with subprocess.Popen([*COMMAND, "train", "--out", run, "--checkpoint-every", "1", "--quiet"]) as process:
            while not Path(run, "history.npz").exists():
                if process.poll() is not None:
                    raise SystemExit("The command ended before its first update.")
                time.sleep(0.01)
            seconds = time.perf_counter() - start
            process.kill()
        return seconds


def megabytes_by_update() -> dict[int, int]:
    trials, validation = st.tasks.cued_report(1000).split(0.2)
    net = st.Stack(st.Spiking(trials.channels, 32, recurrent=True), st.Dropout(0.1), st.Readout(32, 1), dt=4.0)
    trainer, sizes = st.Trainer(net, data=trials, batch_size=8), {}
    with tempfile.TemporaryDirectory() as run:
        for _ in range(10):
            trainer.fit(20, validation=validation, run=run, progress=False)
            sizes[len(trainer.history.batch_loss)] = round(megabytes("VmRSS"))
    return sizes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", metavar="FILE", help="also time one epoch of train on this trials file")
    trials_file = parser.parse_args().trials
    seconds_to_first_update()  # Fills the caches.
    results = {
        "help_s": statistics.median(seconds(*COMMAND, "--help") for _ in range(5)),
        "first_update_s": statistics.median(seconds_to_first_update() for _ in range(3)),
        **(one_epoch_beside_the_import(trials_file) if trials_file else {}),
        "first_epoch": first_epochs_beside_the_import(),
        "resident_mb_by_update": megabytes_by_update(),
    }
    print(json.dumps(results, indent=2))
