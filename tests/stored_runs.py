"""The trainings behind the run folders in fixtures/, which a release of each format wrote by running this file.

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


def masked():
    options = {"masks": {"layers.0.W": np.arange(45).reshape(5, 9) % 4 > 0}, "augment": st.Augment(drop=0.1)}
    return st.Trainer(toys.stack(), bp.optim.Adam(lr=0.01), TRIALS, batch_size=4, **options)


def graph():
    populations = {"a": st.Population(6, st.LIF()), "out": st.Population(1, st.Leaky())}
    projections = [st.Projection("input", "a", bits=6), st.Projection("a", "a", delay=2.0), st.Projection("a", "out")]
    net = st.Network(5, populations, projections, "out", backend="loop", calibrate=0.2, input_scaling=(2.0, 0.0))
    return st.Trainer(net, bp.optim.Adam(lr=0.01), TRIALS, batch_size=4)


STORED = {1: (stack, own), 2: (stack, own, masked, graph)}

if __name__ == "__main__":
    from snn_trainer.runs.schema import FORMAT

    for make in STORED[FORMAT]:
        folder = Path(sys.argv[1], f"run_v{FORMAT}_{make.__name__}")
        trainer = make()
        trainer.fit(2, run=folder)
        outputs = trainer.predict(TRIALS)
        trainer.fit(2)
        np.savez(
            folder / "expected.npz", outputs=outputs, batch_loss=trainer.history.batch_loss, **toys.weights(trainer.net)
        )
        for name in ("loss.png", "previous.npz", ".lock"):
            (folder / name).unlink(missing_ok=True)
