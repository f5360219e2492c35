"""Train a recurrent LIF network, export it to NIR, and count how often Norse predicts the same class.

Norse may live in another environment, whose Python is given as --norse-python. It needs: pip install norse
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

DT = 5.0  # ms


def train_and_compare(args: argparse.Namespace) -> None:
    import brainpy as bp

    import snn_trainer as st

    train, test = (
        st.tasks.evidence_accumulation(n, cues=3, delay_ms=(20, 60), dt=DT, seed=2 * args.seed + i)
        for i, n in enumerate((1024, 500))
    )
    net = st.Stack(st.Spiking(40, 64, st.LIF(), recurrent=True), st.Readout(64, 2), dt=DT, seed=args.seed)
    trainer = st.Classifier(net=net, opt=bp.optim.Adam(lr=5e-3), data=train, batch_size=64, seed=args.seed)
    trainer.fit(args.epochs, run=args.out)
    st.to_nir(net, args.out / "net.nir")
    print(f"Test accuracy: {trainer.evaluate(test)['accuracy']:.1%}")

    inputs = np.asarray(test.inputs, np.float32)
    spikes, again = (x.layers[0].run(inputs) for x in (net, st.from_nir(args.out / "net.nir", dt=DT)))
    print(f"Imported again: {int((spikes != again).sum())} of {int(spikes.sum())} spikes differ")

    np.save(args.out / "inputs.npy", inputs)
    steps = np.arange(len(inputs))[:, None]
    window = ((steps >= test.onsets) & (steps < test.lengths))[..., None]
    for for_euler in (False, True):
        st.to_nir(net, args.out / "net.nir", for_euler=for_euler)
        subprocess.run([args.norse_python, __file__, "--replay", "--out", args.out], check=True)
        ours, theirs = ((x * window).sum(0).argmax(1) for x in (trainer.predict(test), np.load(args.out / "norse.npy")))
        print(f"With {for_euler=}, Norse predicts the same class on {(ours == theirs).sum()} of {len(ours)} trials")


def replay_in_norse(folder: Path) -> None:
    import nir
    import nirtorch
    import torch
    from norse.torch import LIBoxCell, LIBoxParameters
    from norse.torch.utils.import_nir import _import_norse_module

    seconds = DT / 1000

    def module(node: Any) -> Any:
        if isinstance(node, nir.LI):  # Norse has this cell, but its importer leaves the node out.
            return LIBoxCell(LIBoxParameters(tau_mem_inv=torch.tensor(1 / node.tau).float()), dt=seconds)
        return _import_norse_module(node, dt=seconds)

    network, state, outputs = nirtorch.load(nir.read(folder / "net.nir"), module), None, []
    with torch.no_grad():
        for x in torch.tensor(np.load(folder / "inputs.npy")):
            output, state = network(x, state)
            outputs.append(output.numpy())
    np.save(folder / "norse.npy", outputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/nir_check"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--norse-python", default=sys.executable)
    parser.add_argument("--replay", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.replay:
        replay_in_norse(args.out)
    else:
        train_and_compare(args)
