"""From an NWB file to decoding accuracy over time: which way will the mouse lick?

The spikes are from motor cortex (DANDI 000006, Economo and Svoboda, CC BY 4.0), and the go cue comes at a different
time in each trial. A spiking network and a linear discriminant are scored on the same five folds.
"""

import argparse
from pathlib import Path
from typing import Any

import brainpy as bp
import common
import numpy as np
from matplotlib.figure import Figure

import snn_trainer as st

DT = 10.0
OFFSETS = np.arange(-50, 50)  # The steps around the cue at which both decoders are scored.
RECENT = 20  # The steps whose spikes the linear decoder counts at each of them.


def load(session: Path) -> st.Trials:
    return st.readers.convert(
        session,
        dt=DT,
        start="start_time+5.5s",
        onset="start_time+cue_start_time",
        stop="onset+500ms",
        label="type",
        keep=["response=correct", "is_good=1", "cue_start_time<9"],
    )


def train(trials: st.Trials, run: Path, args: argparse.Namespace) -> st.Classifier:
    hidden = st.Spiking(trials.channels, 64, st.AdLIF(), recurrent=True)
    net = st.Stack(hidden, st.Dropout(0.15), st.Readout(64, 2, tau=100.0), dt=DT, seed=args.seed)
    opt = bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.01, args.epochs))
    trainer = st.Classifier(
        net, opt, trials, pool=None, batch_size=16, clip_norm=1.5, augment=st.Augment(drop=0.1), seed=args.seed
    )
    trainer.fit(args.epochs, run=run, resume=args.resume, overwrite=args.overwrite)
    return trainer


def counts(trials: st.Trials, spans: list[tuple[int, int]]) -> np.ndarray:
    """(spans, N, units) spike counts between steps that are counted from each trial's own cue."""
    so_far = np.pad(trials.inputs.cumsum(0, dtype=float), ((1, 0), (0, 0), (0, 0)))
    edges = np.clip(trials.onsets + np.array(spans)[..., None], 0, trials.lengths)
    return np.diff(so_far[edges, np.arange(len(trials))], axis=1)[:, 0]


def discriminate(known: np.ndarray, labels: Any, new: np.ndarray) -> np.ndarray:
    """Fisher's linear discriminant, with the covariance shrunk a tenth of the way to its diagonal."""
    means = np.array([known[labels == side].mean(0) for side in (0, 1)])
    residuals = known - means[labels]
    covariance = residuals.T @ residuals / len(known)
    direction = np.linalg.pinv(0.9 * covariance + 0.1 * np.diag(covariance.diagonal())) @ (means[1] - means[0])
    return (new - means.mean(0)) @ direction + np.log(labels.mean() / (1 - labels.mean())) > 0


def main(args: argparse.Namespace) -> dict[str, Any]:
    trials = load((args.data or st.readers.fetch("alm")) / args.session)
    spans = [(0, 50), *((offset + 1 - RECENT, offset + 1) for offset in OFFSETS)]
    runs = [args.out / f"fold-{fold}" for fold in range(5)]

    # For each fold, whether each held-out trial is decoded rightly: from the whole window, then at each offset.
    network, linear = [], []
    for run, (known, new) in zip(runs, trials.folds(5, seed=args.seed), strict=True):
        trainer = train(known, run, args)
        steps = np.clip(new.onsets + OFFSETS[:, None], 0, new.lengths - 1)
        by_step = trainer.predict(new).argmax(2)[steps, np.arange(len(new))]
        network.append(np.vstack([trainer.classify(new), by_step]) == new.targets)
        pairs = zip(counts(known, spans), counts(new, spans), strict=True)
        linear.append(np.array([discriminate(a, known.targets, b) for a, b in pairs]) == new.targets)
    ours, theirs = np.hstack(network).mean(1), np.hstack(linear).mean(1)

    st.plots.loss(*runs, path=args.out / "loss.png")
    plot(ours[1:], theirs[1:], args.out / "accuracy.png")
    return {
        "test_accuracy": ours[0],
        "linear_accuracy": theirs[0],
        "trials": len(trials),
        "parameters": common.parameters(trainer.net),
        "time_since_cue_ms": (OFFSETS * DT).tolist(),
        "accuracy_over_time": ours[1:].tolist(),
        "linear_accuracy_over_time": theirs[1:].tolist(),
    }


def plot(network: np.ndarray, linear: np.ndarray, path: Path) -> None:
    figure = Figure(dpi=130, layout="constrained")
    ax = figure.subplots()
    ax.axvspan(0, 500, color="#E4E4E4", label="the network's training window")
    ax.plot(OFFSETS * DT, 100 * network, color="#0072B2", label="spiking network")
    ax.plot(OFFSETS * DT, 100 * linear, "--", color="#D55E00", label=f"linear, on the last {RECENT * DT:g} ms")
    ax.set(xlabel="Time since the go cue (ms)", ylabel="Accuracy on held-out trials (%)", ylim=(30, 101))
    ax.legend(loc="lower right")
    figure.savefig(path)


if __name__ == "__main__":
    parser = common.flags("lick", __doc__, epochs=30, data="NWB files")
    parser.add_argument("--session", default="sub-anm372904_ses-20170619.nwb", help="a file in DIR; %(default)s")
    common.run(main, parser)
