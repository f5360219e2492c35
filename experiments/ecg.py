"""Name the part of the heartbeat at every step of an ECG.

The data are the QT Database (Laguna, Mark, Goldberger and Moody), encoded as events by Yin, Corradi and Bohté.
Published scores count the steps that have no label as class 0. ``test_accuracy`` follows them, and
``test_labelled_accuracy`` leaves those steps out.
"""

import argparse
from pathlib import Path
from typing import Any

import brainpy as bp
import common
import numpy as np
from scipy.io import loadmat

import snn_trainer as st

DT = 4.0


def load(file: Path, *, labelled_only: bool = False) -> st.Trials:
    with file.open("rb") as stream:
        arrays = loadmat(stream)
    spikes, one_hot = arrays["x"][:, :-1], arrays["y"][:, :-1]  # The last step holds only an end marker.
    mask = one_hot.any(2) if labelled_only else None
    return st.Trials(spikes.astype(np.uint8), one_hot.argmax(2), mask=mask, dt=DT, batch_first=True)


def main(args: argparse.Namespace) -> dict[str, Any]:
    folder = args.data or st.readers.fetch("ecg")
    training, validation = load(folder / "QTDB_train.mat").split(0.05, seed=args.seed)
    test = load(folder / "QTDB_test.mat")

    cell = st.AdLIF(tau=(8.0, 100.0), surrogate=st.surrogates.Exponential(height=0.5))
    net = st.Stack(
        st.Spiking(training.channels, args.neurons, cell, recurrent=True),
        st.Dropout(0.05),
        st.Spiking(args.neurons, args.neurons, cell, recurrent=True),
        st.Dropout(0.05),
        st.Readout(args.neurons, 6, tau=12.0),
        dt=DT,
        seed=args.seed,
    )
    trainer = st.Classifier(
        net,
        bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.01, args.epochs)),
        training,
        batch_size=16,
        clip_norm=1.5,
        augment=st.Augment(stretch=(0.9, 1.1)),
        seed=args.seed,
    )
    metrics = common.fit_and_test(trainer, validation, test, args, monitor="val_accuracy")

    labelled = trainer.record(load(folder / "QTDB_test.mat", labelled_only=True), layers=False)
    metrics["test_labelled_accuracy"] = float(np.mean(labelled.predictions == labelled.targets, where=labelled.window))
    st.plots.outputs(labelled, trials=[0], path=args.out / "outputs.png")
    st.plots.confusion(labelled, path=args.out / "confusion.png")
    return metrics


if __name__ == "__main__":
    parser = common.flags("ecg", __doc__, epochs=80, data="QTDB .mat files")
    parser.add_argument(
        "--neurons", type=int, default=96, help="in each of the two layers; 36 in the published network"
    )
    common.run(main, parser)
