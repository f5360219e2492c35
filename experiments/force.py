"""FORCE teaches a chaotic network of spiking neurons to produce a sine of 5 Hz, after Nicola and Clopath (2017).

python experiments/force.py --out runs/force

It is one trial: 5 s to settle, 5 s in which the readout learns while its output is fed back, and 5 s without learning.
The phase drifts, so the correlation is that of the first second after training. The frequency is that of all five.
"""

import argparse
from typing import Any, ClassVar

import brainpy.math as bm
import common
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy import sparse

import snn_trainer as st
from snn_trainer.cells import Arrays

DT = 0.05
HZ = 5.0
RISE, DECAY = 2.0, 20.0  # Of the synapses, in ms.
CHANCE = 0.1
_SPIKE = st.surrogates.FastSigmoid()


def synapse(state: Arrays, spikes: jax.Array) -> dict[str, jax.Array]:
    """Two exponentials in a row, which turn spikes into a rate in Hz."""
    rate = state["rate"] * np.exp(-DT / RISE) + state["rise"] * DT
    return {"rate": rate, "rise": state["rise"] * np.exp(-DT / DECAY) + spikes * (1000 / (RISE * DECAY))}


class Neuron(st.Cell):
    """Leaky, and biased to its threshold of -40 mV. It rests for 2 ms after a spike."""

    state: ClassVar = {"v": -65.0, "wait": 0.0, "rate": 0.0, "rise": 0.0}
    ports: ClassVar = ("current", "synapses")

    def step(self, constants: Arrays, state: Arrays, current: jax.Array, *more: jax.Array) -> tuple[Arrays, jax.Array]:
        v = state["v"] + jnp.where(state["wait"] > 0, 0.0, DT / 10 * (-40 + current + state["rate"] - state["v"]))
        spike = _SPIKE(v + 40)
        wait = jnp.where(spike > 0, round(2 / DT), state["wait"] - 1)
        return {"v": jnp.where(spike > 0, -65.0, v), "wait": wait, **synapse(state, more[0])}, spike


class Output(st.Cell):
    state: ClassVar = {"rate": 0.0, "rise": 0.0}
    spiking = False

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        after = synapse(state, current)
        return after, after["rate"]


def reservoir(neurons: int, seed: int) -> st.Network:
    rng = np.random.default_rng(seed)
    recurrent = sparse.random_array((neurons, neurons), density=CHANCE, rng=rng, data_sampler=rng.standard_normal)
    receivers = recurrent.coords[1]
    recurrent.data -= (np.bincount(receivers, recurrent.data) / np.bincount(receivers))[receivers]
    projections = [
        st.Projection("input", "cells", weights=rng.uniform(0, 100, (1, neurons))),
        st.Projection("cells", "cells", weights=0.04 * recurrent / (CHANCE * np.sqrt(neurons)), port="synapses"),
        st.Projection("cells", "out", weights=0.0),
        st.Projection("out", "cells", weights=rng.uniform(-10, 10, (1, neurons))),
    ]
    populations = {"cells": st.Population(neurons, Neuron()), "out": st.Population(1, Output(), frozen="bias")}
    return st.Network(1, populations, projections, "out", dt=DT)


class Keeping(st.Trainer):
    """Keeps the outputs of the run in which it learns, which goes on past its window."""

    outputs: bm.Variable

    def metrics(self, outputs: jax.Array, batch: st.Batch) -> dict[str, jax.Array]:
        self.outputs.value = outputs[: len(self.outputs), 0, 0]
        return {}


def frequency(signal: np.ndarray) -> float:
    """Of the spectrum's peak, in Hz. Zeros after the signal make the spectrum finer than 0.01 Hz."""
    coarse = signal[::20] - signal.mean()
    return float(np.fft.rfftfreq(2**18, 20 * DT / 1000)[np.abs(np.fft.rfft(coarse, 2**18)).argmax()])


def draw(seconds: np.ndarray, outputs: np.ndarray, target: np.ndarray, phase: int, args: argparse.Namespace) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    second = round(1000 / DT)
    parts = {"Learning begins": phase, "Learning ends": 2 * phase}
    for ax, (title, step) in zip(figure.subplots(2), parts.items(), strict=True):
        shown = slice(max(step - second, 0), step + second, 20)
        ax.plot(seconds[shown], target[shown], color="#999999", label="target")
        ax.plot(seconds[shown], outputs[shown], color="#0072B2", label="output")
        ax.axvline(seconds[step], color="black", linestyle=":")
        ax.set(title=title, xlabel="Time (s)", ylabel="Output")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(args.out / "force.png", dpi=130)


def main(args: argparse.Namespace) -> dict[str, Any]:
    phase = round(1000 * args.seconds / DT)
    seconds = np.arange(3 * phase) * DT / 1000
    target = np.sin(2 * np.pi * HZ * seconds)
    kick = seconds < 0.01  # Without one, no neuron would ever leave its rest.
    trial = st.Trials(kick[:, None, None], target[:, None, None], onsets=[phase], events={"end": [2 * phase]}, dt=DT)

    opt = st.RLS(regularisation=2e5, every=2.5)
    trainer = Keeping(reservoir(args.neurons, args.seed), opt, trial, rule="force", window=st.between("onset", "end"))
    trainer.outputs = bm.Variable(jnp.zeros(3 * phase))
    history = trainer.fit(args.epochs, run=args.out, resume=args.resume, overwrite=args.overwrite)
    outputs = np.asarray(trainer.outputs.value)
    draw(seconds, outputs, target, phase, args)
    first_second = slice(2 * phase, 2 * phase + round(1000 / DT))
    return {
        "test_correlation": float(np.corrcoef(outputs[first_second], target[first_second])[0, 1]),
        "test_frequency_hz": frequency(outputs[2 * phase :]),
        "train_loss": float(history.train_loss[-1]),
        "rate_hz": float(history.rate_hz[-1][0]),
    }


if __name__ == "__main__":
    parser = common.flags("force", __doc__, epochs=1)
    parser.add_argument("--neurons", type=int, default=2000, metavar="N", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=5.0, help="of each of the three phases; default: %(default)s")
    common.run(main, parser)
