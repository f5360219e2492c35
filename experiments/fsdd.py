"""Spoken digits of unequal length, from WAV files to a test score.

The Free Spoken Digit Dataset (Zohar Jackson and contributors, CC BY-SA 4.0) names its files DIGIT_SPEAKER_TAKE.wav.
Takes 0-4 are its test set; takes 5-9 validate here, and the rest train. Those test takes come from the speakers who
were trained on. With --new-speakers, each speaker in turn is left out of training and validation, and tested on.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import brainpy as bp
import brainpy.math as bm
import common
import jax
import numpy as np
from scipy.io import wavfile

import snn_trainer as st

BANDS = 40
DT = 10.0
DROPOUT = 0.15
LONGEST_DELAY = 150.0


def log_mel(file: Path) -> np.ndarray:
    """(frames, bands) log energies of 25 ms frames, relative to the loudest so that the volume does not matter."""
    rate, sound = wavfile.read(file)
    sound = sound.astype(float) if sound.ndim == 1 else sound.mean(1)
    width, hop = round(0.025 * rate), round(DT / 1000 * rate)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound - sound.mean(), width // 2 + 1), width)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(width), 2 * width)) ** 2
    corners = np.geomspace(700 + 20, 700 + 4000, BANDS + 2) - 700  # Even steps on the mel scale.
    hz = np.fft.rfftfreq(2 * width, 1 / rate)
    energy = power @ np.array([np.interp(hz, corners[band : band + 3], [0, 1, 0]) for band in range(BANDS)]).T
    return np.log(energy / (energy.max() or 1) + 1e-7)


class Recordings:
    """A folder's recordings, with the digit, speaker and take of each."""

    def __init__(self, folder: Path) -> None:
        matches = (re.fullmatch(r"(\d)_(.+)_(\d+)\.wav", file.name) for file in sorted(folder.glob("*.wav")))
        names = [name for name in matches if name]
        self.folder = folder
        self.digits = np.array([int(name[1]) for name in names], int)
        self.speakers = np.array([name[2] for name in names], str)
        self.takes = np.array([int(name[3]) for name in names], int)
        self.sounds = [log_mel(folder / name[0]) for name in names]

    def split(self, new_speaker: str | None = None) -> tuple[st.Trials, st.Trials, st.Trials]:
        """Training, validation and test trials, each band standardised by the training set's mean and deviation."""
        test = self.takes < 5 if new_speaker is None else self.speakers == new_speaker
        validation = ~test & (self.takes >= 5) & (self.takes < 10)
        training = ~test & ~validation
        if not (training.any() and validation.any() and test.any()):
            raise st.InputError(f"{self.folder} must hold DIGIT_SPEAKER_TAKE.wav files of takes 0-4, 5-9 and 10 up.")
        seen = np.concatenate([self.sounds[i] for i in np.flatnonzero(training)])
        mean = seen.mean(0)
        deviation = seen.std(0)
        trials = st.Trials([((x - mean) / deviation).astype(np.float32) for x in self.sounds], self.digits, dt=DT)
        return trials[training], trials[validation], trials[test]


def adlif(seed: int) -> st.Stack:
    return st.Stack(
        st.Spiking(BANDS, 128, st.AdLIF(), recurrent=True),
        st.Dropout(DROPOUT),
        st.Spiking(128, 128, st.AdLIF(), recurrent=True),
        st.Dropout(DROPOUT),
        st.Readout(128, 10),
        dt=DT,
        seed=seed,
    )


def lif(seed: int) -> st.Stack:
    return feedforward(seed)


def delays(seed: int) -> st.Stack:
    return feedforward(seed, delay=st.Parameter((0.0, LONGEST_DELAY), bounds=(0.0, LONGEST_DELAY)))


def feedforward(seed: int, **second_layer: Any) -> st.Stack:
    return st.Stack(
        st.Spiking(BANDS, 128, st.LIF()),
        st.Dropout(DROPOUT),
        st.Spiking(128, 128, st.LIF(), **second_layer),
        st.Dropout(DROPOUT),
        st.Readout(128, 10),
        dt=DT,
        seed=seed,
    )


class GRU(bp.DynamicalSystem):
    """Two layers of 72 gated units, which have as many parameters as ``adlif``."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        bm.random.seed(seed)
        self.first = bp.dyn.GRUCell(BANDS, 72, mode=bm.training_mode)
        self.second = bp.dyn.GRUCell(72, 72, mode=bm.training_mode)
        self.dropout = bp.dnn.Dropout(1 - DROPOUT, mode=bm.training_mode)  # BrainPy takes the share that is kept.
        self.readout = bp.dnn.Dense(72, 10, mode=bm.training_mode)

    def update(self, x: jax.Array) -> jax.Array:
        return self.readout(self.dropout(self.second(self.dropout(self.first(x)))))


NETWORKS = {"adlif": adlif, "lif": lif, "delays": delays, "gru": GRU}


def train_and_test(recordings: Recordings, args: argparse.Namespace, new_speaker: str | None = None) -> dict[str, Any]:
    training, validation, test = recordings.split(new_speaker)
    trainer = st.Classifier(
        NETWORKS[args.network](args.seed),
        bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.01, args.epochs)),
        training,
        batch_size=64,
        clip_norm=1.5,
        augment=st.Augment(stretch=(0.8, 1.25), mask_channels=8, noise=0.2),
        seed=args.seed,
    )
    metrics = common.fit_and_test(trainer, validation, test, args)
    st.plots.confusion(trainer.record(test, layers=False), path=args.out / "confusion.png")
    return metrics


def main(args: argparse.Namespace) -> dict[str, Any]:
    recordings = Recordings(args.data or st.readers.fetch("fsdd"))
    if not args.new_speakers:
        return train_and_test(recordings, args)
    speakers = np.unique(recordings.speakers).tolist()
    if len(speakers) < 2:
        raise st.InputError(f"--new-speakers needs two speakers or more, but {recordings.folder} has {len(speakers)}.")
    folds = {}
    for speaker in speakers:
        own = argparse.Namespace(**vars(args) | {"out": args.out / f"without-{speaker}"})
        folds[speaker] = train_and_test(recordings, own, speaker)
    means = {name: float(np.mean([fold[name] for fold in folds.values()])) for name in folds[speakers[0]]}
    return means | {"test_accuracy_by_speaker": {speaker: fold["test_accuracy"] for speaker, fold in folds.items()}}


if __name__ == "__main__":
    parser = common.flags("fsdd", __doc__, epochs=80, data="WAV files")
    parser.add_argument(
        "--network",
        choices=NETWORKS,
        default="adlif",
        help="recurrent AdLIF (the default), feed-forward LIF without or with learned delays, or a GRU",
    )
    parser.add_argument("--new-speakers", action="store_true", help="train once for each speaker, without that speaker")
    common.run(main, parser)
