"""Time a whole training step beside plain BrainPy and whichever peers are installed. Run nothing else meanwhile.

Every contender gets the same network, weights, data and precision, and its own process. Each peer's set-ups are tried
first and the fastest is kept. The contenders then take turns, so that drift in the machine's speed hits all alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from itertools import chain
from pathlib import Path
from typing import Any

from bench import report
from bench.workloads import AGAINST_PEERS, OWN_NETWORKS, SIMULATIONS, WORKLOADS

HERE = Path(__file__).resolve().parent
PEERS = {
    "brainpy": ("stepped", "unrolled"),
    "spyx": ("stepped", "hoisted"),
    "jaxpike": ("hoisted", "unrolled", "remat", "checkpointed"),
    "spikingjelly": ("stepped", "hoisted"),
    "snntorch": ("stepped", "hoisted"),
    "brian2": ("float64", "float32"),  # For the simulations alone.
}
TORCH_PEERS = ("spikingjelly", "snntorch")
CONVNET_SETUPS = ("stepped", "hoisted", "stepped-channels-last", "hoisted-channels-last")
SPARSE_PRODUCTS = ("segment_sum", "BCOO", "brainevent")
# These take their turns with the workload that they are compared with.
SCALED = {"long": ("long-10x-steps", "long-10x-trials"), "sparse": ("sparse-10x-neurons", "sparse-batch-8")}
MOST_TURNS = {"long-20000": 3, "sparse": 2}
# Our own contenders, as (back end, set-up), where they are not just both back ends through fit.
OURS = {
    "speech": [("native", "fit"), ("native", "Network"), ("loop", "fit")],
    "two-areas": [("native", "feedback"), ("loop", "feedback")],
    "eprop": [("native", "ALIF"), ("native", "ALIF-eprop"), ("loop", "ALIF-eprop")],
    "stream": [("native", "stream")],
    **{name: [("native", "simulate")] for name in SIMULATIONS},
    "long-20000": [("native", "fit"), ("native", "remat"), ("loop", "fit"), ("loop", "remat")],
    **{f"own-{name}": [("native", "fit"), ("brainpy", "stepped")] for name in OWN_NETWORKS},
}


class Worker:
    def __init__(
        self, python: str, name: str, setup: str, workload: str, *paths: Path, source: Path | None = None
    ) -> None:
        command = [python, "-m", "bench.worker", name, setup, workload, *map(str, paths)]
        environment = os.environ | ({"PYTHONPATH": str(source.resolve())} if source else {})
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, cwd=HERE, env=environment, stdin=pipe, stdout=pipe, text=True)
        self.row: dict[str, Any] = {"workload": workload, "name": name, "setup": setup, "turns": []}
        self.row |= self._ask(None)

    def turn(self) -> float:
        return self._ask("go")["ms"]

    def finish(self) -> dict[str, Any]:
        self.row |= self._ask("finish")
        self._process.wait()
        return self.row

    def drop(self) -> None:
        self._process.communicate()

    def _ask(self, request: str | None) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        if request:
            print(request, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"{self.row['name']} failed on {self.row['workload']}; its error is above.")
        return json.loads(answer)


def python_with(package: str, pythons: list[str]) -> str | None:
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return next((python for python in pythons if subprocess.run([python, "-c", probe]).returncode == 0), None)


def best_setup(python: str, name: str, workload: str, *weights: Path) -> Worker:
    setups = CONVNET_SETUPS if workload == "convnet" else PEERS[name]
    tried = [Worker(python, name, setup, workload, *weights) for setup in setups]
    rounds = [[worker.turn() for worker in tried] for _ in range(2)]
    times = {worker: min(turns) for worker, turns in zip(tried, zip(*rounds, strict=True), strict=True)}
    best = min(tried, key=times.__getitem__)
    best.row["setups_ms"] = {worker.row["setup"]: ms for worker, ms in times.items()}
    for worker in tried:
        if worker is not best:
            worker.drop()
    return best


def contenders(workload: str, args: argparse.Namespace, peers: dict[str, str]) -> list[Worker]:
    paths: list[Path] = []
    if workload == "fsdd":
        paths = [args.data.resolve(), (args.fsdd_run or args.out / "fsdd").resolve()]
        if args.fsdd_run is None:
            training: list[Any] = [sys.executable, HERE / "fsdd.py", "--data", paths[0], "--out", paths[1], "--resume"]
            subprocess.run(training, check=True, stdout=sys.stderr)
    own = OURS.get(workload, [("native", "fit"), ("loop", "fit")])
    workers = [Worker(sys.executable, name, setup, workload, *paths) for name, setup in own]
    if args.earlier and workload in (*AGAINST_PEERS, "tiny") and not WORKLOADS[workload].images:
        workers.append(Worker(sys.executable, "earlier", "fit", workload, source=args.earlier))
    if workload in SIMULATIONS and "brian2" in peers:
        workers.append(best_setup(peers["brian2"], "brian2", workload))
    if workload == "convnet" and peers.keys() & TORCH_PEERS:
        from bench import convnet

        convnet.save_weights(weights := (args.out / "convnet-weights.npz").resolve())
        workers += [best_setup(peers[name], name, workload, weights) for name in TORCH_PEERS if name in peers]
    if workload in (*AGAINST_PEERS, "sparse") and peers.keys() - {"brian2"}:
        from bench import ours

        weights = (args.out / f"{workload}-weights.npz").resolve()
        ours.save_weights(WORKLOADS[workload], weights)
        if workload == "sparse":
            workers += [Worker(sys.executable, "jax", product, workload, weights) for product in SPARSE_PRODUCTS]
        else:
            workers += [best_setup(python, x, workload, weights) for x, python in peers.items() if x != "brian2"]
    workers += [Worker(sys.executable, "native", "fit", scaled) for scaled in SCALED.get(workload, ())]
    return workers


def main(args: argparse.Namespace) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    found = {name: python_with(name, [*args.python, sys.executable]) for name in args.peers}
    if missing := [name for name, python in found.items() if python is None]:
        print(f"Not installed, and so left out: {', '.join(missing)}", file=sys.stderr)
    rows = []
    for workload in args.workloads:
        workers = contenders(workload, args, {name: python for name, python in found.items() if python})
        for _ in range(min(args.repeats, MOST_TURNS.get(workload, args.repeats))):
            for worker in workers:
                worker.row["turns"].append(worker.turn())
        done = [worker.finish() | {"ms": statistics.median(worker.row["turns"])} for worker in workers]
        print(report.table(done), end="\n\n", file=sys.stderr)
        rows += done
    (args.out / "metrics.json").write_text(json.dumps({"rows": rows}, indent=2) + "\n")
    (args.out / "table.md").write_text(report.table(rows) + "\n", encoding="utf-8")
    report.plot(rows, args.out / "benchmark.png")
    print(report.table(rows))


if __name__ == "__main__":
    names = [
        *AGAINST_PEERS,
        "fsdd",
        *(name for name in WORKLOADS if name not in (*AGAINST_PEERS, *chain(*SCALED.values()))),
    ]
    names += [f"own-{name}" for name in OWN_NETWORKS] + list(SIMULATIONS)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=names, help="default: all; fsdd only with --data")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all that are found")
    parser.add_argument("--python", action="append", default=[], help="another environment's Python, to find peers in")
    parser.add_argument("--earlier", type=Path, metavar="DIR", help="a checkout of an earlier version, to time as well")
    parser.add_argument("--data", type=Path, metavar="DIR", help="FSDD's WAV files")
    parser.add_argument("--fsdd-run", type=Path, metavar="RUN", help="a finished run of fsdd.py; default: train one")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    arguments = parser.parse_args()
    arguments.python = [str(Path(python).absolute()) if "/" in python else python for python in arguments.python]
    arguments.workloads = arguments.workloads or [name for name in names if name != "fsdd" or arguments.data]
    if ("fsdd" in arguments.workloads) != (arguments.data is not None) or arguments.repeats < 1:
        parser.error("The fsdd workload and --data go together, and --repeats must be at least 1.")
    if arguments.earlier and not (arguments.earlier / "snn_trainer").is_dir():
        parser.error(f"--earlier needs a checkout, but {arguments.earlier} has no folder snn_trainer.")
    main(arguments)
