"""Classify the Spiking Heidelberg Digits (Cramer et al.) with the SE-adLIF recipe of Baronig et al.

This script has been run only on generated files of SHD's layout, never on the data set itself.
"""

import argparse
from typing import Any

import brainpy as bp
import common

import snn_trainer as st

DT = 4.0


def main(args: argparse.Namespace) -> dict[str, Any]:
    folder = args.data or st.readers.fetch("shd")
    known, test = (
        st.readers.read_heidelberg(folder / f"shd_{part}.h5", dt=DT, pool=5, min_steps=250)
        for part in ("train", "test")
    )
    # The epoch is chosen on held-out training trials. Choosing it on the test set would add a point or two.
    train, validation = known.split(0.2, seed=args.seed)

    net = st.Stack(
        st.Spiking(train.channels, args.neurons, st.AdLIF(), recurrent=True),
        st.Dropout(0.15),
        st.Spiking(args.neurons, args.neurons, st.AdLIF(), recurrent=True),
        st.Dropout(0.15),
        st.Readout(args.neurons, 20, tau=15 * DT),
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
    return common.fit_and_test(trainer, validation, test, args, monitor="val_accuracy")


if __name__ == "__main__":
    parser = common.flags("shd", __doc__, epochs=300, data="shd_train.h5 and shd_test.h5")
    parser.add_argument("--neurons", type=int, default=360, help="in each of the two layers")
    common.run(main, parser)
