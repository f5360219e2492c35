"""Classify the Spiking Heidelberg Digits (Cramer et al.) with the SE-adLIF recipe of Baronig et al.

This script has been run only on generated files of SHD's layout, never on the data set itself.
"""

import argparse
import json
from pathlib import Path

import brainpy as bp

import snn_trainer as st

DT = 4.0


def main(args: argparse.Namespace) -> None:
    folder = args.data or st.readers.fetch("shd")
    known, test = (
        st.readers.read_heidelberg(folder / f"shd_{part}.h5", dt=DT, pool=5, min_steps=250)
        for part in ("train", "test")
    )
    # The epoch is chosen on held-out training trials. Choosing it on the test set would add a point or two.
    train, validation = known.split(0.2, seed=args.seed)

    net = st.Stack(
        st.Spiking(train.channels, args.size, st.AdLIF(), recurrent=True),
        st.Dropout(0.15),
        st.Spiking(args.size, args.size, st.AdLIF(), recurrent=True),
        st.Dropout(0.15),
        st.Readout(args.size, 20, tau=15 * DT),
        dt=DT,
        seed=args.seed,
    )
    trainer = st.Classifier(
        net=net,
        opt=bp.optim.Adam(lr=0.01),
        data=train,
        window=st.after().shift(10),
        pool="softmax",
        batch_size=256,
        clip_norm=1.5,
        seed=args.seed,
    )
    trainer.fit(args.epochs, validation=validation, monitor="val_accuracy", run=args.out, overwrite=True)
    trainer.restore_best()

    metrics = {f"test_{name}": value for name, value in trainer.evaluate(test).items()}
    (args.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    print(f"Test accuracy: {metrics['test_accuracy']:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of shd_train.h5 and shd_test.h5 (default: download)")
    parser.add_argument("--out", type=Path, default=Path("runs/shd"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=300)
    parser.add_argument("--size", type=int, default=360, help="neurons in each of the two layers")
    main(parser.parse_args())
