"""Yin-Yang (Kriener, Göltz and Petrovici): tell a point's region from the times of five spikes.

Each of x, y, 1 - x and 1 - y is one spike within 30 ms, and a fifth spike marks time 0. The answer is read from the
steps that follow.
"""

import argparse
from pathlib import Path
from typing import Any

import brainpy as bp
import common
import numpy as np

import snn_trainer as st

DT = 0.3
SHOWN = 101  # Steps.
ANSWERED = 20


def load(folder: Path, part: str) -> st.Trials:
    points, labels = (np.load(folder / f"{part}_{name}.npy") for name in ("samples", "labels"))
    spikes = st.encoders.latency(np.c_[points, np.ones(len(points))], SHOWN)
    inputs = np.pad(spikes, ((0, ANSWERED), (0, 0), (0, 0)))
    return st.Trials(inputs, labels, onsets=np.full(len(labels), SHOWN), dt=DT)


def main(args: argparse.Namespace) -> dict[str, Any]:
    folder = args.data or st.readers.fetch("yinyang")
    training, validation, test = (load(folder, part) for part in ("train", "validation", "test"))
    net = st.Stack(st.Spiking(5, 96, st.AdLIF(), recurrent=True), st.Readout(96, 3, tau=10.0), dt=DT, seed=args.seed)
    trainer = st.Classifier(
        net,
        bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.01, args.epochs)),
        training,
        batch_size=64,
        clip_norm=1.5,
        lr_scale={"layers.1.W": 5},  # Sharp borders need large readout weights.
        seed=args.seed,
    )
    metrics = common.fit_and_test(trainer, validation, test, args)
    st.plots.confusion(trainer.record(test, layers=False), path=args.out / "confusion.png")
    return metrics


if __name__ == "__main__":
    common.run(main, common.flags("yinyang", __doc__, epochs=60, data=".npy files"))
