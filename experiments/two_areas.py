"""A delayed decision in two areas of excitatory and inhibitory neurons, and then a lesion of the feedback between them.

python experiments/two_areas.py --out runs/two_areas

Cues come on the left and on the right. After a wait, the network must name the side that had more. The cues reach the
sensory area, the choice is read from the frontal area, and only excitatory neurons project from one to the other.
"""

import argparse
from typing import Any

import brainpy as bp
import common
import jax
import numpy as np

import snn_trainer as st

NEURONS = 60
EXCITATORY = 0.8
DT = 10.0
FEEDBACK = "frontal->sensory"


class Sparing(st.Classifier):
    """Two areas that excite each other would otherwise drift to rates that no cortex has."""

    def penalty(self, rates: list[jax.Array], batch: st.Batch) -> jax.Array:
        return 1e-3 * st.losses.rate_penalty(rates, high=20.0)


def task(count: int, seed: int) -> st.Trials:
    return st.tasks.evidence_accumulation(count, cues=3, delay_ms=(100, 300), dt=DT, seed=seed)


def two_areas(inputs: int, seed: int) -> st.Network:
    long_range = np.zeros((NEURONS, NEURONS), bool)
    long_range[: round(EXCITATORY * NEURONS)] = True
    local = ~np.eye(NEURONS, dtype=bool)
    return st.Network(
        inputs,
        populations={
            "sensory": st.Population(NEURONS, st.AdLIF(), excitatory=EXCITATORY, noise=0.1),
            "frontal": st.Population(NEURONS, st.AdLIF(), excitatory=EXCITATORY, noise=0.1),
            "choice": st.Population(2, st.Leaky()),
        },
        projections=[
            st.Projection("input", "sensory"),
            st.Projection("sensory", "sensory", mask=local),
            st.Projection("sensory", "frontal", mask=long_range, delay=10.0),
            st.Projection("frontal", "frontal", mask=local),
            st.Projection("frontal", "sensory", mask=long_range, delay=20.0),
            st.Projection("frontal", "choice"),
        ],
        outputs="choice",
        dt=DT,
        seed=seed,
        calibrate=0.05,
    )


def draw(trainer: st.Classifier, trials: st.Trials, args: argparse.Namespace, state: str) -> None:
    recording = trainer.record(trials)
    st.plots.raster(recording, trial=0, path=args.out / f"raster_{state}.png")
    st.plots.rates(recording, path=args.out / f"rates_{state}.png")
    st.plots.outputs(recording, path=args.out / f"outputs_{state}.png")


def main(args: argparse.Namespace) -> dict[str, Any]:
    training, validation = task(1024, args.seed).split(0.1, seed=args.seed)
    test = task(512, args.seed + 2**31)
    net = two_areas(training.channels, args.seed)
    print(net)

    opt = bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.01, args.epochs))
    trainer = Sparing(net, opt, training, batch_size=32, clip_norm=1.5, seed=args.seed)
    metrics = common.fit_and_test(trainer, validation, test, args)
    draw(trainer, test[:64], args, "intact")
    with trainer.lesion(FEEDBACK):
        metrics["test_accuracy_without_feedback"] = trainer.evaluate(test)["accuracy"]
        draw(trainer, test[:64], args, "lesioned")
    return metrics


if __name__ == "__main__":
    common.run(main, common.flags("two_areas", __doc__, epochs=10))
