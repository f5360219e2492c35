"""Spoken digits of unequal length, from WAV files to a test score.

The Free Spoken Digit Dataset (Zohar Jackson and contributors, CC BY-SA 4.0) names its files DIGIT_SPEAKER_TAKE.wav.
Takes 0-4 are its test set; takes 5-9 validate here, and the rest train.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import brainpy as bp
import common
import numpy as np
from scipy.io import wavfile

import snn_trainer as st

BANDS = 40
DT = 10.0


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


def load(folder: Path) -> tuple[st.Trials, st.Trials, st.Trials]:
    """Training, validation and test trials, each band standardised by the training set's mean and deviation."""
    names = [name for file in sorted(folder.glob("*.wav")) if (name := re.fullmatch(r"(\d)_.+_(\d+)\.wav", file.name))]
    digits, takes = (np.array([int(name[part]) for name in names], int) for part in (1, 2))
    training, validation, test = takes >= 10, (takes >= 5) & (takes < 10), takes < 5
    if not (training.any() and validation.any() and test.any()):
        raise st.InputError(f"{folder} must hold DIGIT_SPEAKER_TAKE.wav files of takes 0-4, 5-9, and 10 or more.")
    sounds = [log_mel(folder / name[0]) for name in names]
    seen = np.concatenate([sounds[i] for i in np.flatnonzero(training)])
    mean, deviation = seen.mean(0), seen.std(0)
    trials = st.Trials([((sound - mean) / deviation).astype(np.float32) for sound in sounds], digits, dt=DT)
    return trials[training], trials[validation], trials[test]


def main(args: argparse.Namespace) -> dict[str, Any]:
    training, validation, test = load(args.data or st.readers.fetch("fsdd"))
    net = st.Stack(
        st.Spiking(BANDS, 128, st.AdLIF(), recurrent=True),
        st.Dropout(0.15),
        st.Spiking(128, 128, st.AdLIF(), recurrent=True),
        st.Dropout(0.15),
        st.Readout(128, 10),
        dt=DT,
        seed=args.seed,
    )
    trainer = st.Classifier(
        net,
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


if __name__ == "__main__":
    common.run(main, common.flags("fsdd", __doc__, epochs=80, data="WAV files"))
