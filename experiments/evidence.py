"""Evidence accumulation (Bellec et al. 2020) with a random delay, under Dale's law and at low firing rates.

The network counts seven cues, waits 0.5 to 1.5 s, and names the side that had more. Of its 100 neurons 80 only excite
and 20 only inhibit. Their slowly adapting thresholds carry the count across the wait.
"""

import argparse
from typing import Any

import brainpy as bp
import common
import jax
import numpy as np

import snn_trainer as st

DT = 5.0
NEURONS = 100
EXCITATORY = 80


class Sparing(st.Classifier):
    def penalty(self, rates: list[jax.Array], batch: st.Batch) -> jax.Array:
        return 1e-3 * st.losses.rate_penalty(rates, high=10.0)


def dale_violations(hidden: st.Spiking, readout: st.Readout) -> int:
    """How many of the neurons' outgoing weights have the wrong sign."""
    outgoing = np.c_[np.asarray(hidden.V), np.asarray(readout.weights)]
    return int((outgoing[:EXCITATORY] < 0).sum() + (outgoing[EXCITATORY:] > 0).sum())


def main(args: argparse.Namespace) -> dict[str, Any]:
    training, validation, test = (
        st.tasks.evidence_accumulation(n, dt=DT, seed=3 * args.seed + part) for part, n in enumerate((4096, 256, 1024))
    )
    cell = st.ALIF(tau=20.0, tau_adapt=2000.0, refractory=5.0, reset="subtract")
    hidden = st.Spiking(40, NEURONS, cell, recurrent=True, excitatory=EXCITATORY / NEURONS, self_connections=False)
    readout = st.Readout(NEURONS, 2, tau=20.0)
    net = st.Stack(hidden, readout, dt=DT, seed=args.seed)
    opt = bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.01, args.epochs))
    trainer = Sparing(net, opt, training, batch_size=32, clip_norm=1.0, rule=args.rule, seed=args.seed)
    metrics = common.fit_and_test(trainer, validation, test, args)

    recording = trainer.record(test)
    (spikes,) = recording.spikes.values()
    st.plots.raster(recording, path=args.out / "raster.png")
    st.plots.rates(recording, path=args.out / "rates.png")
    st.plots.accuracy(recording, path=args.out / "accuracy.png")
    st.plots.trajectories(recording, path=args.out / "trajectories.png")
    return metrics | {
        "test_error": 1 - metrics["test_accuracy"],
        "mean_rate_hz": float(spikes.sum(dtype=float) / NEURONS / (test.lengths.sum() * DT / 1000)),
        "dale_violations": dale_violations(hidden, readout),
    }


if __name__ == "__main__":
    parser = common.flags("evidence", __doc__, epochs=8)
    parser.add_argument("--rule", choices=("bptt", "eprop"), default="bptt", help="default: %(default)s")
    common.run(main, parser)
