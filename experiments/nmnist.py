"""N-MNIST (Orchard, Jayawant, Cohen and Thakor 2015): read a digit from an event camera, with spiking convolutions.

The folder holds either the full set, as Train/CLASS/NUMBER.bin and Test/CLASS/NUMBER.bin, or a selection, as
NUMBER.bs2 files with the lists train1K.txt and test100.txt. The last tenth of the training recordings validates.
"""

import argparse
from pathlib import Path
from typing import Any

import brainpy as bp
import common
import numpy as np

import snn_trainer as st

SENSOR = (34, 34, 2)
DT = 20.0
DURATION = 300.0
CLASSES = 10
FIRST_SACCADE = 100.0  # A first spike counts from its end: one before that rests on too few events.
LISTS = {"Train": "train1K.txt", "Test": "test100.txt"}
OVERFLOW_ROW = 240  # An event in this row is no event: it says that the camera's clock of 13 bits has wrapped.


def read_events(path: Path) -> dict[str, np.ndarray]:
    """An event is five bytes: x, y, then one bit of polarity and 23 of time in µs, most significant first."""
    raw = np.fromfile(path, np.uint8)
    if len(raw) % 5:
        raise st.InputError(f"{path} has {len(raw)} bytes, which is not a whole number of events of 5.")
    x, y, high, middle, low = raw.reshape(-1, 5).astype(np.int64).T
    wrapped = y == OVERFLOW_ROW
    times = ((high & 127) << 16 | middle << 8 | low) + 2**13 * np.cumsum(wrapped)
    return {name: column[~wrapped] for name, column in {"x": x, "y": y, "t": times, "p": high >> 7}.items()}


def listed(folder: Path, part: str) -> list[tuple[Path, int]]:
    """Each recording's file and class, in the order of their numbers."""
    if (folder / LISTS[part]).exists():
        rows = np.loadtxt(folder / LISTS[part], int, ndmin=2).tolist()
        return [(folder / f"{number}.bs2", label) for number, label in rows]
    paths = sorted((folder / part).glob("[0-9]/[0-9]*.bin"), key=lambda path: (len(path.name), path.name, path))
    if not paths:
        raise st.InputError(f"{folder} holds neither {LISTS[part]} nor files such as {part}/0/00002.bin.")
    return [(path, int(path.parent.name)) for path in paths]


def load(folder: Path, part: str, answer: str) -> st.Trials:
    paths, labels = zip(*listed(folder, part), strict=True)
    trials = st.Trials.from_events(map(read_events, paths), labels, sensor_size=SENSOR, dt=DT, duration=DURATION)
    return trials.replace(onsets=np.full(len(trials), round(FIRST_SACCADE / DT))) if answer == "first_spike" else trials


def network(answer: str, bits: int | None, seed: int) -> st.Stack:
    cell = st.LIF(tau=(40.0, 100.0))
    first = st.Conv((2, 34, 34), 16, 5, stride=2, cell=cell, bits=bits)
    second = st.Conv(first.shape, 32, 5, stride=2, cell=cell, bits=bits)
    if answer == "voltage":
        last = st.Readout(second.size, CLASSES, bits=bits)
    else:
        last = st.Spiking(second.size, CLASSES, cell, bits=bits)
    return st.Stack(first, second, last, dt=DT, seed=seed, calibrate=0.05)


def classifier(training: st.Trials, args: argparse.Namespace) -> st.Classifier:
    return st.Classifier(
        network(args.answer, args.bits, args.seed),
        bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.005, args.epochs)),
        training,
        pool="mean" if args.answer == "voltage" else args.answer,
        augment=st.Augment(image_shift=2),
        batch_size=32,
        seed=args.seed,
    )


def main(args: argparse.Namespace) -> dict[str, Any]:
    recordings = load(args.data, "Train", args.answer)
    test = load(args.data, "Test", args.answer)
    kept = len(recordings) * 9 // 10
    trainer = classifier(recordings[:kept], args)
    metrics = common.fit_and_test(trainer, recordings[kept:], test, args)
    st.plots.confusion(trainer.record(test, layers=False), path=args.out / "confusion.png")
    return metrics


if __name__ == "__main__":
    parser = common.flags("nmnist", __doc__, epochs=50)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="the folder of recordings")
    parser.add_argument("--bits", type=int, metavar="N", help="train with weights of this many bits")
    parser.add_argument(
        "--answer", choices=["voltage", "count", "first_spike"], default="voltage", help="what the class is read from"
    )
    common.run(main, parser)
