"""Train from a generated file of 80,000 trials of SHD's size, and measure memory and the wait for data.

The file takes 2.6 GB and is deleted afterwards. Memory is measured on Linux and macOS.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import brainpy as bp
import numpy as np

import snn_trainer as st

STEPS = 250
CHANNELS = 700
SPIKES = 8000
CLASSES = 20
DT = 4.0
PART = 250


def parts(trials: int, seed: int) -> Iterator[st.Trials]:
    """Random spikes, a tenth of which fall in a band of channels that gives the class away."""
    rng = np.random.default_rng(seed)
    band = CHANNELS // CLASSES
    for first in range(0, trials, PART):
        labels = rng.integers(CLASSES, size=min(PART, trials - first))
        counts = np.zeros((len(labels), STEPS, CHANNELS), np.uint8)
        for trial, label in zip(counts, labels, strict=True):
            channels = rng.integers(CHANNELS, size=SPIKES)
            channels[::10] = label * band + channels[::10] % band
            np.add.at(trial.reshape(-1), rng.integers(STEPS, size=SPIKES) * CHANNELS + channels, np.uint8(1))
        yield st.Trials(counts, labels, dt=DT, batch_first=True)


def evict(path: Path) -> None:
    """Drop the file from the system's cache, so that the first epoch reads the disk."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def sampling_waits() -> Iterator[list[bool]]:
    """Note every 10 ms whether this thread is making a batch or waiting for the thread that does."""
    samples: list[bool] = []
    watched = threading.get_ident()
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            modules = [
                frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._current_frames()[watched])
            ]
            samples.append(
                any(name.startswith(("snn_trainer.training.batches", "snn_trainer.trials")) for name in modules)
            )

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=args.data) as scratch:
        path = Path(scratch) / "trials.h5"
        trials = st.Trials.save_parts(path, parts(args.trials, args.seed))
        net = st.Stack(st.Spiking(CHANNELS, 128, recurrent=True), st.Readout(128, CLASSES), dt=DT, seed=args.seed)
        trainer = st.Classifier(net=net, opt=bp.optim.Adam(lr=2e-3), data=trials[:128], batch_size=128, seed=args.seed)
        trainer.fit(1, progress=False)  # One step, so that compiling does not count as time spent training.
        trainer.data = trials
        evict(path)

        began = time.perf_counter()
        with sampling_waits() as waits:
            trainer.fit(args.epochs)
        seconds = time.perf_counter() - began
        file_bytes = path.stat().st_size

    test = next(parts(PART, args.seed + 1))
    metrics = {
        "trials": len(trials),
        "file_gb": file_bytes / 1e9,
        "train_seconds": seconds,
        "waiting_share": sum(waits) / max(len(waits), 1),
        **{f"test_{name}": value for name, value in trainer.evaluate(test).items()},
        "peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        / (1e9 if sys.platform == "darwin" else 1e9 / 1024),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    print(json.dumps(metrics, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with room for the file (default: the temporary folder)")
    parser.add_argument("--out", type=Path, default=Path("runs/large_file"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--trials", type=int, default=80_000)
    main(parser.parse_args())
