"""Simulate two standard models of cortex, then train a balanced network of 10,000 neurons that stays irregular.

python experiments/balanced.py --out runs/balanced

The task: after a wait, two groups of inputs fire for 100 ms, one a little faster than the other. The network says which
after a delay. The wait and the delay differ by trial. All weights are trained, under Dale's law.
"""

import argparse
from typing import Any

import brainpy as bp
import common
import jax
import numpy as np
from bench import cortex

import snn_trainer as st

CHANNELS = 40
SYNAPSES = 100  # That a neuron gets from the others.
STIMULUS, ANSWER = 100, 20  # In steps of 1 ms.
TAU = 20.0
JUMP = 0.1  # Of the voltage at an excitatory spike, in thresholds. An inhibitory one is six times as strong.


def statistics(name: str, result: st.Simulation) -> dict[str, float]:
    """Of the excitatory neurons."""
    return {
        f"{name}_rate_hz": float(result.rates("E").mean()),
        f"{name}_cv": float(np.nanmean(result.cv("E"))),
        f"{name}_fano": float(np.nanmean(result.fano("E"))),
        f"{name}_synchrony": result.synchrony("E"),
    }


def standard_models(args: argparse.Namespace) -> dict[str, float]:
    net, initial = cortex.coba(args.seed)
    coba = st.simulate(net, 10_000.0 * args.scale, seed=args.seed, initial=initial)
    brunel = st.simulate(cortex.brunel(args.seed), 200.0 + 2000.0 * args.scale, seed=args.seed).between(200.0)
    st.plots.raster(coba.between(0.0, 1000.0), path=args.out / "coba.png")
    st.plots.raster(brunel.between(200.0, 400.0), path=args.out / "brunel.png")
    return statistics("coba", coba) | statistics("brunel", brunel)


def task(count: int, seed: int) -> st.Trials:
    rng = np.random.default_rng(seed)
    sides, starts = rng.integers(2, size=count), rng.integers(30, 60, count)
    onsets = starts + STIMULUS + rng.integers(10, 40, count)
    steps = np.arange((onsets + ANSWER).max())[:, None, None]
    is_faster = np.arange(CHANNELS) * 2 // CHANNELS == sides[:, None]
    is_shown = (steps >= starts[:, None]) & (steps < starts[:, None] + STIMULUS)
    hz = np.where(is_shown, np.where(is_faster, 40.0, 20.0), 2.0)
    inputs = rng.random(hz.shape) < hz / 1000
    return st.Trials(inputs, sides, onsets=onsets, lengths=onsets + ANSWER, events={"stimulus": starts}, dt=1.0)


def balanced(neurons: int, seed: int) -> st.Network:
    weight = JUMP / -np.expm1(-1 / TAU)
    cell = st.LIF(
        tau=TAU, surrogate=st.surrogates.FastSigmoid(width=0.1, height=0.5)
    )  # A steeper one lets chaos blow the gradient up.
    background = st.PoissonDrive(rate=10.0, weight=weight, sources=80)
    options: dict[str, Any] = {"poisson": background, "frozen": ("bias", "tau")}
    populations = {
        "E": st.Population(neurons * 4 // 5, cell, excitatory=1.0, **options),
        "I": st.Population(neurons // 5, cell, excitatory=0.0, **options),
        "choice": st.Population(2, st.Leaky(tau=30.0)),
    }
    recurrent = [
        st.Projection(source, target, connect=SYNAPSES / neurons, weights=strength * weight)
        for source, strength in (("E", 1), ("I", -6))
        for target in "EI"
    ]
    # Excitatory neurons cannot lower an output, so the readout starts with none preferred.
    ends = [st.Projection("input", "E", connect=0.1, weights=weight), st.Projection("E", "choice", weights=0.01)]
    return st.Network(CHANNELS, populations, [*recurrent, *ends], "choice", seed=seed)


class Discrimination(st.Classifier):
    def penalty(self, rates: list[jax.Array], batch: st.Batch) -> jax.Array:
        return 1e-4 * st.losses.rate_penalty(rates, high=60.0)


def main(args: argparse.Namespace) -> dict[str, Any]:
    training, validation = task(args.trials, args.seed).split(0.1, seed=args.seed)
    test = task(args.trials // 2, args.seed + 2**31)
    opt = bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.02, args.epochs))
    trainer = Discrimination(
        balanced(args.neurons, args.seed), opt, training, batch_size=16, clip_norm=1.0, seed=args.seed
    )
    metrics = common.fit_and_test(trainer, validation, test, args)

    # Intervals need a longer run than one trial, so the network gets 10 s of test trials, one after another.
    inputs = np.concatenate([test.inputs[:length, i] for i, length in enumerate(test.lengths)])[:10_000]
    trained = st.simulate(trainer, float(len(inputs)), inputs, seed=args.seed).between(100.0)
    st.plots.raster(trained.between(100.0, 1100.0), path=args.out / "trained.png")
    return metrics | statistics("trained", trained) | standard_models(args)


if __name__ == "__main__":
    parser = common.flags("balanced", __doc__, epochs=3)
    parser.add_argument("--neurons", type=int, default=10_000, metavar="N", help="default: %(default)s")
    parser.add_argument("--trials", type=int, default=1200, metavar="N", help="for training; default: %(default)s")
    parser.add_argument("--scale", type=float, default=1.0, help="of the standard models' durations, 10 s and 2 s")
    common.run(main, parser)
