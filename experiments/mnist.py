"""MNIST (LeCun, Cortes and Burges) or Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), from the published IDX files.

Each image is held for a few steps, and read by spiking convolutions with batch norm and max pools. With --permuted it
comes one pixel a step, in one fixed shuffled order. With --from-relu, ReLU units are trained, and then converted.
The last 5000 training images pick the epoch, and the 10,000 test images are scored once. It trains for 6 epochs, or
for 10 with --permuted.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax

import snn_trainer as st
from snn_trainer.cells import Arrays

IMAGE = (1, 28, 28)
PIXELS = 784
CLASSES = 10
VALIDATION = 5000
STEPS = 4
CONVERTED_STEPS = 64
SPIKE = st.surrogates.Arctan(width=0.4)


class Resonator(st.Cell):
    """A resonate-and-fire neuron (Izhikevich 2001) with no damping and no reset, so that it forgets nothing.

    Its state (v, w) turns by a fixed angle at each step, and the input is added to v. It fires while the state reaches
    past its threshold in a learned direction. A population's angles are spread evenly from 0 to π.
    """

    state: ClassVar = {"v": 0.0, "w": 0.0}

    def __init__(self, size: int) -> None:
        self.size = size

    def parameters(self, dt: float) -> Mapping[str, st.Parameter]:
        angles = np.pi * (np.arange(self.size) + 0.5) / self.size
        return {
            "angle": st.Parameter(angles, trained=False),
            "phase": st.Parameter(0.0),
            "threshold": st.Parameter(0.5),
        }

    def prepare(self, parameters: Arrays, dt: float) -> Arrays:
        angle, phase = parameters["angle"], parameters["phase"]
        turn = {"cos": jnp.cos(angle), "sin": jnp.sin(angle)}
        return turn | {"along_v": jnp.cos(phase), "along_w": jnp.sin(phase), "threshold": parameters["threshold"]}

    def step(self, constants: Arrays, state: Arrays, current: jax.Array) -> tuple[Arrays, jax.Array]:
        v = constants["cos"] * state["v"] - constants["sin"] * state["w"] + current
        w = constants["sin"] * state["v"] + constants["cos"] * state["w"]
        return {"v": v, "w": w}, SPIKE(constants["along_v"] * v + constants["along_w"] * w - constants["threshold"])


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Images with greys from 0 to 1, and their labels. The files may be packed or not."""
    found = []
    for name in (f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"):
        found.append(st.readers.read_idx(folder / (name if (folder / name).is_file() else f"{name}.gz")))
    return found[0] / np.float32(255), found[1]


def as_trials(images: np.ndarray, labels: np.ndarray, permuted: bool, steps: int = STEPS) -> st.Trials:
    if not permuted:
        return st.Trials.from_static(images, labels, steps=steps, dt=1.0)
    order = np.random.default_rng(0).permutation(PIXELS)
    return st.Trials(images.reshape(-1, PIXELS, 1)[:, order], labels, dt=1.0, batch_first=True)


def convolutional(cell: st.Cell, seed: int) -> st.Stack:
    first = st.Conv(IMAGE, 32, 3, padding="same", cell=cell, norm="batch")
    second = st.Conv((32, 14, 14), 64, 3, padding="same", cell=cell, norm="batch")
    hidden = st.Spiking(64 * 7 * 7, 128, cell, norm="batch")
    layers = first, st.MaxPool(2), second, st.MaxPool(2), st.Dropout(0.2), hidden, st.Readout(128, CLASSES, tau=0)
    return st.Stack(*layers, seed=seed, calibrate=0.15)


def resonating(seed: int) -> st.Stack:
    """The pixels are centred, and scaled so that a resonator's last voltage has a spread of about 1."""
    memory = st.Spiking(1, 512, Resonator(512), weights=np.ones((1, 512)), frozen=("W", "bias"))
    hidden = st.Spiking(512, 256, st.LIF(tau=st.Parameter(0.5, (0.1, 4.0)), surrogate=SPIKE))
    layers = memory, st.Dropout(0.1), hidden, st.Readout(256, CLASSES, tau=0)
    return st.Stack(*layers, seed=seed, calibrate=0.15, input_scaling=(0.2, -0.026))


def classifier(training: st.Trials, args: argparse.Namespace) -> st.Classifier:
    batch_size = 128 if args.permuted else 64
    updates = args.epochs * -(-len(training) // batch_size)
    rate = optax.warmup_cosine_decay_schedule(1e-4, 0.01 if args.permuted else 0.005, updates // 10, updates + 1)
    options: dict[str, Any] = {"batch_size": batch_size, "seed": args.seed}
    if args.permuted:  # The resonators' memory is not trained, so the gradient need not go far back.
        net = resonating(args.seed)
        options |= {"window": st.last(1), "truncate": 16}
    else:
        net = convolutional(st.ReLU() if args.from_relu else st.LIF(tau=2.0, surrogate=SPIKE), args.seed)
        options["augment"] = st.Augment(image_shift=1 if args.shift is None else args.shift)
    return st.Classifier(net, optax.adamw(rate, weight_decay=0.02), training, **options)


def main(args: argparse.Namespace) -> dict[str, Any]:
    if args.permuted and args.shift:
        raise st.InputError("--shift moves images, and --permuted has none.")
    args.epochs = args.epochs or (10 if args.permuted else 6)
    images, labels = read(args.data, "train")
    steps = 1 if args.from_relu else STEPS
    known, test = (as_trials(*part, args.permuted, steps) for part in ((images, labels), read(args.data, "t10k")))
    kept = len(known) - min(VALIDATION, len(known) // 10)
    trainer = classifier(known[:kept], args)
    metrics = common.fit_and_test(trainer, known[kept:], test, args, monitor="val_accuracy")
    if args.from_relu:
        spiking = st.from_relu(trainer.net, as_trials(images[:kept], labels[:kept], False, CONVERTED_STEPS))
        scores = st.Classifier(spiking).evaluate(as_trials(*read(args.data, "t10k"), False, CONVERTED_STEPS))
        metrics["converted_test_accuracy"] = scores["accuracy"]
    return metrics


if __name__ == "__main__":
    parser = common.flags("mnist", __doc__, epochs=None)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="the folder of the four IDX files")
    variants = parser.add_mutually_exclusive_group()
    variants.add_argument("--permuted", action="store_true", help="feed one pixel a step, in a fixed shuffled order")
    variants.add_argument("--from-relu", action="store_true", help="train ReLU units, and convert them to spiking ones")
    parser.add_argument(
        "--shift", type=int, metavar="PIXELS", help="move each training image by up to this; default: 1"
    )
    common.run(main, parser)
