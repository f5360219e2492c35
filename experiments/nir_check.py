"""Train networks, export each for snnTorch, Sinabs or Norse, and count how often that tool gives our answer.

The task is to tell from which side a bar moves into a noisy event camera's view. The tools may live in another
environment, whose Python is given as --torch-python. It needs: pip install snntorch sinabs norse
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

DT = 4.0  # ms
IMAGE = (2, 10, 10)
STEPS = 20
CLASSES = 4
LEAST_AGREEMENT = 0.98


def moving_bars(trials: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Flat events (T, N, F), and each trial's direction. The bar's front edge is one polarity, its back the other."""
    labels = np.arange(trials) % CLASSES
    side = IMAGE[1]
    front = (rng.uniform(0, 3, trials) + np.outer(np.arange(STEPS), rng.uniform(0.1, 0.4, trials))).astype(int)
    edges = np.stack([front, front - 2], axis=-1)
    rates = np.broadcast_to(0.03 + 0.08 * (edges[..., None, None] == np.arange(side)), (STEPS, trials, *IMAGE))
    turned = np.stack([np.rot90(rates[:, n], label, axes=(2, 3)) for n, label in enumerate(labels)], axis=1)
    return (rng.random(turned.shape) < turned).reshape(STEPS, trials, -1), labels


def networks(seed: int, only: tuple[str, ...]) -> dict[str, Any]:
    """By "tool-name"."""
    import snn_trainer as st

    inputs = int(np.prod(IMAGE))

    def convolutions(cell: Any) -> list:
        return [st.Conv(IMAGE, 8, 3, padding=1, cell=cell), st.SumPool(2), st.Conv((8, 5, 5), 8, 3, cell=cell)]

    rows = {
        "snntorch-lif": [st.Spiking(inputs, 64, st.LIF()), st.Spiking(64, CLASSES, st.LIF())],
        "snntorch-cuba": [st.Spiking(inputs, 64, st.CubaLIF()), st.Spiking(64, CLASSES, st.CubaLIF())],
        "snntorch-convolutional": [*convolutions(st.LIF()), st.Spiking(72, CLASSES, st.LIF())],
        "sinabs-lif": [st.Spiking(inputs, 64, st.SinabsLIF()), st.Readout(64, CLASSES)],
        "sinabs-convolutional": [*convolutions(st.SinabsLIF()), st.Readout(72, CLASSES)],
        "norse-recurrent-lif": [st.Spiking(inputs, 64, st.LIF(), recurrent=True), st.Readout(64, CLASSES)],
        "norse-recurrent-cuba": [st.Spiking(inputs, 64, st.CubaLIF(), recurrent=True), st.Readout(64, CLASSES)],
        "norse-convolutional": [*convolutions(st.LIF()), st.Readout(72, CLASSES)],
    }
    options: dict[str, Any] = {"dt": DT, "seed": seed, "calibrate": 0.1}
    made: dict[str, Any] = {name: st.Stack(*row, **options) for name, row in rows.items() if name.startswith(only)}
    if "norse-feedback".startswith(only):
        areas = {name: st.Population(32, st.LIF()) for name in "ab"} | {"out": st.Population(CLASSES, st.Leaky())}
        ends = [("input", "a"), ("a", "b"), ("b", "a"), ("b", "out")]
        made["norse-feedback"] = st.Network(inputs, areas, [st.Projection(*pair) for pair in ends], "out", **options)
    return made


def train_and_compare(args: argparse.Namespace) -> None:
    import brainpy as bp

    import snn_trainer as st

    class RateClassifier(st.Classifier):
        """The right output is to fire on half of the steps, and the others seldom, so that none falls silent."""

        def loss(self, outputs: Any, batch: Any) -> Any:
            rates = 0.05 + 0.45 * (batch.targets[:, None] == np.arange(CLASSES))
            return st.losses.squared_error(outputs, rates, self.window.mask(batch), pool="mean")

    rng = np.random.default_rng(args.seed)
    train = st.Trials(*moving_bars(1024, rng), dt=DT)
    inputs, labels = moving_bars(500, rng)
    args.out.mkdir(parents=True, exist_ok=True)
    np.save(args.out / "inputs.npy", inputs)
    ours = {}
    for name, net in networks(args.seed, tuple(args.only)).items():
        classifier = RateClassifier if net.populations[net.outputs[0]].spiking else st.Classifier
        trainer = classifier(net, bp.optim.Adam(lr=3e-3), train, pool="mean", batch_size=32, seed=args.seed)
        trainer.fit(args.epochs)
        st.to_nir(net, args.out / f"{name}.nir", target=name.partition("-")[0])
        ours[name] = trainer.predict(st.Trials(inputs, labels, dt=DT))
        if np.mean(ours[name].sum(0).argmax(1) == labels) < 2 / CLASSES:
            sys.exit(f"{name} has not learned the task, so that agreement would say little. Try more --epochs.")

    subprocess.run([args.torch_python, __file__, "--out", args.out, "--replay", *ours], check=True)
    print("| Network | Test accuracy | Same class in the tool | Same outputs at every step |\n|---|--:|--:|--:|")
    agreements = []
    for name, outputs in ours.items():
        theirs = np.load(args.out / f"{name}.npy")
        answers = outputs.sum(0).argmax(1)
        agreements.append(np.mean(answers == theirs.sum(0).argmax(1)))
        same = np.isclose(outputs, theirs, rtol=1e-3, atol=1e-3).all(axis=(0, 2)).mean()
        print(f"| {name} | {np.mean(answers == labels):.1%} | {agreements[-1]:.1%} | {same:.1%} |")
    if min(agreements) < LEAST_AGREEMENT:
        sys.exit(f"A tool gives our answer on fewer than {LEAST_AGREEMENT:.0%} of the trials.")


def replay(folder: Path, name: str) -> np.ndarray:
    """(T, B, K) outputs, through the tool's own importer and nothing else."""
    import nir
    import torch

    graph = nir.read(folder / f"{name}.nir")
    inputs = torch.tensor(np.load(folder / "inputs.npy")).float()
    steps, trials, _ = inputs.shape
    inputs = inputs.reshape(steps, trials, *graph.nodes["input"].input_type["input"])
    if name.startswith("sinabs"):
        import sinabs

        outputs, _ = sinabs.from_nir(graph, batch_size=trials)(inputs.transpose(0, 1).flatten(0, 1))
        return outputs.detach().reshape(trials, steps, -1).transpose(0, 1).numpy()
    if name.startswith("snntorch"):
        from snntorch.import_nir import import_from_nir

        network = import_from_nir(graph)
        return np.array([network(x)[0].detach().numpy() for x in inputs])

    import norse.torch

    network = norse.torch.from_nir(graph, dt=DT / 1000)
    state = None
    outputs = []
    for x in inputs:
        output, state = network(x, state)
        outputs.append(output.detach().numpy())
    return np.array(outputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/nir_check"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="the networks whose names start so")
    parser.add_argument("--torch-python", "--norse-python", default=sys.executable)
    parser.add_argument("--replay", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for name in args.replay or ():
        np.save(args.out / f"{name}.npy", replay(args.out, name))
    if not args.replay:
        train_and_compare(args)
