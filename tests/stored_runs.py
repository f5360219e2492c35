"""The trainings behind fixtures/run_v1_stack and run_v1_own, which version 0.1.0 wrote by running this file.

Never write those folders again: every later version must open them. For a new format, add new ones.
"""

import sys
from pathlib import Path

import brainpy as bp
import numpy as np
import optax
import toys

import snn_trainer as st

TRIALS = toys.trials(8)


def stack():
    return st.Trainer(toys.stack(), bp.optim.Adam(lr=0.01), TRIALS, batch_size=4)


def own():
    with bp.math.training_environment(dt=1.0):
        net = bp.Sequential(toys.Linear(4, 5), bp.dyn.Lif(4, V_rest=0.0, V_reset=0.0, V_th=0.1), toys.Linear(1, 4))
    return st.Trainer(net, optax.adam(0.01), TRIALS, batch_size=4)


if __name__ == "__main__":
    for make in (stack, own):
        folder = Path(sys.argv[1], f"run_v1_{make.__name__}")
        trainer = make()
        trainer.fit(2, run=folder)
        outputs = trainer.predict(TRIALS)
        trainer.fit(2)
        np.savez(
            folder / "expected.npz", outputs=outputs, batch_loss=trainer.history.batch_loss, **toys.weights(trainer.net)
        )
        for name in ("loss.png", "previous.npz", ".lock"):
            (folder / name).unlink(missing_ok=True)
