"""Cross-validation of ``snn-trainer train``'s defaults on a mouse session, beside a tuned linear decoder."""

import argparse
from typing import Any

import common
import lick

import snn_trainer as st


def main(args: argparse.Namespace) -> dict[str, Any]:
    trials = lick.load((args.data or st.readers.fetch("alm")) / args.session)
    result = st.crossvalidate(trials, out=args.out, seed=args.seed, epochs=args.epochs, overwrite=args.overwrite)
    return {"test_accuracy": result.network, "linear_accuracy": result.linear}


if __name__ == "__main__":
    parser = common.flags("lick_defaults", __doc__, epochs=60, data="NWB files")
    parser.add_argument("--session", default="sub-anm372904_ses-20170619.nwb", help="a file in DIR; %(default)s")
    common.run(main, parser)
