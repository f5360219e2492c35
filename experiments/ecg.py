"""Name the part of the heartbeat at every step of an ECG.

The data are the QT Database (Laguna, Mark, Goldberger and Moody), encoded as events by Yin, Corradi and Bohté.
Published scores count the steps that have no label as class 0. ``test_accuracy`` follows them, and
``test_labelled_accuracy`` leaves those steps out. Without --epochs, 36 neurons train for 160 and 96 for 60.
"""

import argparse
from pathlib import Path
from typing import Any

import common
import numpy as np
import optax
from scipy.io import loadmat

import snn_trainer as st

DT = 4.0
BATCH = 16
PUBLISHED_NEURONS = 36
LONGEST_DELAY = 40.0


def load(file: Path, *, labelled_only: bool = False) -> st.Trials:
    with file.open("rb") as stream:
        arrays = loadmat(stream)
    spikes, one_hot = arrays["x"][:, :-1], arrays["y"][:, :-1]  # The last step holds only an end marker.
    mask = one_hot.any(2) if labelled_only else None
    return st.Trials(spikes.astype(np.uint8), one_hot.argmax(2), mask=mask, dt=DT, batch_first=True)


def network(channels: int, neurons: int, dropout: float, seed: int) -> st.Stack:
    cell = st.AdLIF(tau=(8.0, 100.0), surrogate=st.surrogates.Exponential(height=0.5))
    delay = st.Parameter((0.0, LONGEST_DELAY), bounds=(0.0, LONGEST_DELAY))
    return st.Stack(
        st.Spiking(channels, neurons, cell, recurrent=True, recurrent_delay=delay),
        st.Dropout(dropout),
        st.Spiking(neurons, neurons, cell, recurrent=True, recurrent_delay=delay),
        st.Dropout(dropout),
        st.Readout(neurons, 6, tau=st.Parameter(12.0, bounds=(4.0, 60.0))),
        dt=DT,
        seed=seed,
    )


def optimiser(peak_rate: float, updates: int) -> optax.GradientTransformation:
    def matrices(parameters: dict[str, Any]) -> dict[str, bool]:
        return {name: values.ndim == 2 for name, values in parameters.items()}

    schedule = optax.warmup_cosine_decay_schedule(peak_rate / 10, peak_rate, updates // 30, updates)
    return optax.adamw(schedule, weight_decay=0.03, mask=matrices)


def main(args: argparse.Namespace) -> dict[str, Any]:
    folder = args.data or st.readers.fetch("ecg")
    training, validation = load(folder / "QTDB_train.mat").split(0.05, seed=args.seed)
    test = load(folder / "QTDB_test.mat")

    # A small network underfits, so it gets more epochs, larger steps and less dropout.
    size = args.neurons / PUBLISHED_NEURONS
    args.epochs = args.epochs or max(1, round(160 / size))
    net = network(training.channels, args.neurons, dropout=min(0.15, 0.02 * size), seed=args.seed)
    trainer = st.Classifier(
        net,
        optimiser(peak_rate=min(0.04, 0.04 / size), updates=args.epochs * -(-len(training) // BATCH)),
        training,
        batch_size=BATCH,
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
    parser = common.flags("ecg", __doc__, epochs=None, data="QTDB .mat files")
    parser.add_argument(
        "--neurons", type=int, default=96, help="in each of the two layers; 36 in the published network"
    )
    common.run(main, parser)
