"""Three things that plastic synapses do: compete, balance a network, and remember by a rule that was tuned by gradient.

python experiments/plasticity.py --out runs/plasticity

The memory task: two pairs of a cue and a value are shown, all new in each trial. After a delay one cue comes back, and
the network gives its value. The rule's amplitudes start at zero. The same network is also trained without the rule.
"""

import argparse
from typing import Any, ClassVar

import brainpy as bp
import common
import jax
import jax.numpy as jnp
import numpy as np
from bench import cortex

import snn_trainer as st
from snn_trainer.cells import Arrays

LIMIT = 0.01  # Of Song's weights, in units of the leak.
CUE, ACTIVE, VALUE, PAIRS = 40, 6, 12, 2  # Channels of a cue, those of them that are on, and channels of a value.
SHOWN, PAUSE = 15, 15  # In steps of 1 ms.
_SPIKE = st.surrogates.FastSigmoid()


class SongNeuron(st.Cell):
    """A leaky neuron with one conductance, which reverses at 0 mV."""

    state: ClassVar = {"v": -60.0, "g": 0.0}

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        g = state["g"] + current
        v = state["v"] + cortex.DT / 10 * (-74 - state["v"] - g * state["v"])
        spike = _SPIKE(v + 54)
        return {"v": jnp.where(spike > 0, -60.0, v), "g": g * (1 - cortex.DT / 5)}, spike


def competition(args: argparse.Namespace) -> dict[str, float]:
    """Song, Miller and Abbott (2000): STDP drives the weights of 1000 inputs to their two bounds."""
    rule = st.STDP(potentiation=1e-4, depression=1.05e-4, tau_pre=20.0, tau_post=20.0, bounds=(0.0, LIMIT))
    populations = {"inputs": st.Population(1000, st.Poisson(rate=15.0)), "cell": st.Population(1, SongNeuron())}
    net = st.Network(0, populations, [st.Projection("inputs", "cell", plasticity=rule)], dt=cortex.DT, seed=args.seed)
    duration = 100_000.0 * args.scale
    result = st.simulate(net, duration, seed=args.seed, states="inputs->cell.weights", every=duration / 200)
    st.plots.weights(result, path=args.out / "song.png")
    weights = result.weights["inputs->cell"] / LIMIT
    return {
        "song_weak_share": float(np.mean(weights < 0.1)),
        "song_strong_share": float(np.mean(weights > 0.9)),
        "song_rate_hz": float(result.between(0.9 * duration).rates("cell")[0]),
    }


def balance(args: argparse.Namespace) -> dict[str, float]:
    duration = 10_000.0 * args.scale
    result = st.simulate(cortex.vogels(args.seed), duration, seed=args.seed)
    st.plots.raster(result, path=args.out / "vogels.png")
    last = result.between(0.8 * duration)
    return {"vogels_rate_hz": float(last.rates("E").mean()), "vogels_cv": float(np.nanmean(last.cv("E")))}


def pairs_to_recall(count: int, seed: int) -> st.Trials:
    """The targets are +1 and -1, for the value's channels that were on and off."""
    rng = np.random.default_rng(seed)
    cues = rng.random((PAIRS, count, CUE)).argsort(2) < ACTIVE
    values = rng.random((PAIRS, count, VALUE)) < 0.5
    asked, starts = rng.integers(PAIRS, size=count), PAIRS * (SHOWN + PAUSE) + rng.integers(5, 30, count)
    inputs = np.zeros((starts.max() + SHOWN, count, CUE + VALUE), np.uint8)
    for pair in range(PAIRS):
        inputs[pair * (SHOWN + PAUSE) :][:SHOWN] = np.concatenate([cues[pair], values[pair]], axis=1)
    for trial, (pair, start) in enumerate(zip(asked, starts, strict=True)):
        inputs[start : start + SHOWN, trial, :CUE] = cues[pair, trial]
    targets = 2.0 * values[asked, np.arange(count)] - 1
    return st.Trials(inputs, targets, onsets=starts + SHOWN - 5, lengths=starts + SHOWN, dt=1.0)


def memory(is_plastic: bool, seed: int) -> st.Network:
    amplitude, tau = st.Parameter(0.0, bounds=(-0.1, 0.1)), st.Parameter(3.0, bounds=(1.0, 10.0))
    rule = st.STDP(potentiation=amplitude, depression=amplitude, tau_pre=tau, tau_post=tau, bounds=(-2.0, 2.0))
    populations = {
        "keys": st.Population(CUE, st.LIF(tau=3.0)),
        "values": st.Population(2 * VALUE, st.LIF(tau=3.0)),
        "answer": st.Population(VALUE, st.Leaky(tau=5.0)),
    }
    is_cue = np.arange(CUE + VALUE)[:, None] < CUE
    projections = [
        st.Projection("input", "keys", mask=is_cue.repeat(CUE, axis=1)),
        st.Projection("input", "values", mask=~is_cue.repeat(2 * VALUE, axis=1)),
        st.Projection("keys", "values", weights=0.0, plasticity=rule if is_plastic else None),
        st.Projection("values", "answer"),
    ]
    return st.Network(CUE + VALUE, populations, projections, "answer", seed=seed, calibrate=0.05)


class Recall(st.Trainer):
    def metrics(self, outputs: jax.Array, batch: st.Batch) -> dict[str, jax.Array]:
        """The share of the value's channels that have the right sign, over the window."""
        answers = st.losses.pooled(outputs, self.window.mask(batch))
        return {"accuracy": (answers * batch.targets > 0).mean(1)}


def recall(is_plastic: bool, args: argparse.Namespace) -> dict[str, Any]:
    training, validation = pairs_to_recall(args.trials, args.seed).split(0.05, seed=args.seed)
    opt = bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.01, args.epochs))
    trainer = Recall(memory(is_plastic, args.seed), opt, training, clip_norm=1.0, seed=args.seed)
    own = argparse.Namespace(**vars(args) | {"out": args.out if is_plastic else args.out / "without_plasticity"})
    metrics = common.fit_and_test(trainer, validation, pairs_to_recall(1000, args.seed + 2**31), own)
    if not is_plastic:
        return {"test_accuracy_without_plasticity": metrics["test_accuracy"]}
    rule = trainer.net.projections[2].plasticity
    trial = validation.inputs[:, 0]
    result = st.simulate(trainer, float(len(trial)), trial, states="keys->values.weights")
    st.plots.weights(result, path=args.out / "memory.png")
    return metrics | {name: float(getattr(rule, name)) for name in rule.parameters()}


def main(args: argparse.Namespace) -> dict[str, Any]:
    return recall(True, args) | recall(False, args) | competition(args) | balance(args)


if __name__ == "__main__":
    parser = common.flags("plasticity", __doc__, epochs=10)
    parser.add_argument("--trials", type=int, default=6000, metavar="N", help="for training; default: %(default)s")
    parser.add_argument("--scale", type=float, default=1.0, help="of the simulations' durations, 100 s and 10 s")
    common.run(main, parser)
