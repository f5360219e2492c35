"""The seconds from building a small network to the end of its first epoch, and the peak memory, as one line of JSON.

The arguments are the number of populations and their size. One population is recurrent, and several make a chain.
"""

import json
import sys
import time
from itertools import pairwise

import snn_trainer as st

from .worker import megabytes


def first_epoch(count: int, size: int) -> dict[str, float]:
    trials = st.tasks.evidence_accumulation(64, dt=20.0, seed=0)
    classifier = st.Classifier  # Imports BrainPy.
    start = time.perf_counter()
    populations = {f"area{i}": st.Population(size) for i in range(count)} | {"out": st.Population(2, st.Leaky())}
    pairs = [*pairwise(["input", *populations]), *[("area0", "area0")] * (count == 1)]
    net = st.Network(trials.channels, populations, [st.Projection(*pair) for pair in pairs], "out", dt=20.0)
    classifier(net, data=trials).fit(1, progress=False)
    return {"s": time.perf_counter() - start, "peak_mb": megabytes("VmHWM")}


if __name__ == "__main__":
    print(json.dumps(first_epoch(*map(int, sys.argv[1:]))))
