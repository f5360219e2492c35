"""The built-in task: see a value, stay quiet until a cue that comes at a different time in each trial, then hold it.

python experiments/cued_report.py --out runs/cued_report
"""

import argparse
from typing import Any

import brainpy as bp
import common
import jax
import numpy as np

import snn_trainer as st


class CuedReport(st.Trainer):
    def loss(self, outputs: jax.Array, batch: st.Batch) -> jax.Array:
        answer = st.losses.squared_error(outputs, batch.targets, st.after().mask(batch))
        quiet = st.losses.squared_error(outputs, 0.0, st.before().mask(batch))
        return answer + quiet

    def metrics(self, outputs: jax.Array, batch: st.Batch) -> dict[str, jax.Array]:
        return {"error": st.losses.squared_error(outputs, batch.targets, st.after().mask(batch))}


def main(args: argparse.Namespace) -> dict[str, Any]:
    training, validation = st.tasks.cued_report(2048, seed=args.seed).split(0.1, seed=args.seed)
    test = st.tasks.cued_report(512, seed=args.seed + 2**31)
    assert training.dt is not None and test.targets is not None

    hidden = st.Spiking(training.channels, 128, st.AdLIF(), recurrent=True)
    net = st.Stack(hidden, st.Readout(128, 1), dt=training.dt, seed=args.seed)
    opt = bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.01, args.epochs))
    trainer = CuedReport(net, opt, training, batch_size=32, clip_norm=1.5, seed=args.seed)
    metrics = common.fit_and_test(trainer, validation, test, args)
    st.plots.outputs(trainer.record(test, layers=False), path=args.out / "outputs.png")
    return metrics | {"test_relative_error": metrics["test_error"] / float(np.var(test.targets))}


if __name__ == "__main__":
    common.run(main, common.flags("cued_report", __doc__, epochs=15))
