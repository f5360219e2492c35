"""Cross-validation of ``snn-trainer train``'s defaults on a mouse session, beside lick.py's linear decoder."""

import argparse
import json
import subprocess
import sys
from typing import Any

import common
import lick
import numpy as np

import snn_trainer as st


def main(args: argparse.Namespace) -> dict[str, Any]:
    trials = lick.load((args.data or st.readers.fetch("alm")) / args.session)
    flags = ["--seed", args.seed, "--epochs", args.epochs, "--quiet"]
    flags += ["--resume"] * args.resume + ["--overwrite"] * args.overwrite
    right, linear_right = 0, 0
    for fold, (known, new) in enumerate(trials.folds(5, seed=args.seed)):
        train, test, run = (args.out / f"fold-{fold}{ending}" for ending in ("-train.npz", "-test.npz", ""))
        known.save(train)
        new.save(test)
        command = [sys.executable, "-m", "snn_trainer", "train", train, "--test", test, "--out", run, *flags]
        if status := subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL).returncode:
            sys.exit(status)
        right += round(len(new) * json.loads((run / "metrics.json").read_text())["test_accuracy"])
        (seen,), (unseen,) = (lick.counts(part, [(0, 50)]) for part in (known, new))
        linear_right += int(np.sum(lick.discriminate(seen, known.targets, unseen) == new.targets))
    return {"test_accuracy": right / len(trials), "linear_accuracy": linear_right / len(trials)}


if __name__ == "__main__":
    parser = common.flags("lick_defaults", __doc__, epochs=60, data="NWB files")
    parser.add_argument("--session", default="sub-anm372904_ses-20170619.nwb", help="a file in DIR; %(default)s")
    common.run(main, parser)
