"""One spiking network under Dale's law learns six cognitive tasks, and each cluster of its neurons is then silenced.

python experiments/multitask.py --out runs/multitask

The tasks are NeuroGym's, after Yang et al. (2019). A rule input says which is on. The neurons are clustered by their
task variance, and each cluster is silenced during the delay only. lesions.png shows what that costs in each task.
"""

import argparse
from typing import Any

import brainpy as bp
import common
import jax
import numpy as np

import snn_trainer as st

TASKS = {name: f"yang19.{name}-v0" for name in ("go", "anti", "dlygo", "dlyanti", "dlydm1", "dms")}
DT = 20.0
NEURONS = 256
ANSWER = st.after("decision")
DELAY = st.between("delay", "delay_end")


class Multitask(st.Classifier):
    """It is scored in the answer window. Before that it learns to fixate, and throughout to fire sparingly."""

    def loss(self, outputs: jax.Array, batch: st.Batch) -> jax.Array:
        fixation = st.losses.cross_entropy(outputs, batch.targets, (~ANSWER).mask(batch))
        return super().loss(outputs, batch) + 0.2 * fixation

    def penalty(self, rates: list[jax.Array], batch: st.Batch) -> jax.Array:
        return 1e-3 * st.losses.rate_penalty(rates, high=15.0)


def tasks(count: int, seed: int) -> st.Trials:
    return st.tasks.from_neurogym(TASKS, count, dt=DT, seed=seed)


def cortex(trials: st.Trials, seed: int) -> st.Network:
    cell = st.CubaLIF(tau=(40.0, 200.0), tau_syn=(20.0, 200.0))
    return st.Network(
        trials.channels,
        populations={
            "cortex": st.Population(NEURONS, cell, excitatory=0.8, noise=0.05),
            "choice": st.Population(len(trials.classes or ()), st.Leaky(tau=(40.0, 100.0))),
        },
        projections=[
            st.Projection("input", "cortex"),
            st.Projection("cortex", "cortex", mask=~np.eye(NEURONS, dtype=bool)),
            st.Projection("cortex", "choice"),
        ],
        outputs="choice",
        dt=DT,
        seed=seed,
        calibrate=0.1,
    )


def silence_each_cluster(trainer: st.Trainer, trials: st.Trials, args: argparse.Namespace) -> dict[str, Any]:
    variance = st.analysis.task_variance(trainer.record(trials), "cortex", window=st.after("fixation_end"))
    clusters = st.analysis.cluster_neurons(variance, seed=args.seed)
    st.plots.task_variance(variance, clusters, path=args.out / "task_variance.png")
    intact = trainer.evaluate(trials, by="task")
    lesioned = []
    for neurons in clusters.members:
        with trainer.lesion("cortex", neurons, window=DELAY):
            lesioned.append(trainer.evaluate(trials, by="task"))
    st.plots.lesions(intact, lesioned, path=args.out / "lesions.png")
    worst = {task: min(scores[task]["accuracy"] for scores in lesioned) for task in intact}
    return {
        "clusters": len(lesioned),
        **{f"test_accuracy_{task}": scores["accuracy"] for task, scores in intact.items()},
        **{f"worst_lesion_accuracy_{task}": accuracy for task, accuracy in worst.items()},
    }


def main(args: argparse.Namespace) -> dict[str, Any]:
    training, validation = tasks(args.trials, args.seed).split(0.05, seed=args.seed)
    test = tasks(1800, args.seed + 2**31)
    opt = bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.01, args.epochs))
    trainer = Multitask(
        cortex(training, args.seed), opt, training, window=ANSWER, batch_size=64, clip_norm=1.0, seed=args.seed
    )
    metrics = common.fit_and_test(trainer, validation, test, args)
    return metrics | silence_each_cluster(trainer, test, args)


if __name__ == "__main__":
    parser = common.flags("multitask", __doc__, epochs=20)
    parser.add_argument("--trials", type=int, default=18000, metavar="N", help="for training; default: %(default)s")
    common.run(main, parser)
