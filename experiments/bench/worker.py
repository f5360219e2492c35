"""One contender in its own process. It answers each line on stdin with one line of JSON."""

import ctypes
import json
import resource
import sys
import time
from importlib import import_module
from pathlib import Path

from .workloads import SIMULATIONS, WORKLOADS, Contender, load_weights

MODULES = {"brainpy": "plain", "spyx": "jax_peers", "jaxpike": "jax_peers"}
_TURN_SECONDS = 0.6


def build(name: str, setup: str, workload: str, *paths: str) -> Contender:
    if workload.startswith("own-"):
        return import_module("bench.own_networks").build(name, workload.removeprefix("own-"))
    if workload in SIMULATIONS and name == "brian2":
        return import_module("bench.brian").build(setup, workload)
    if workload in SIMULATIONS:
        return import_module("bench.ours").build_simulation(name, workload)
    if name == "jax":
        return import_module("bench.sparse_peers").build(setup, WORKLOADS[workload], *paths)
    if workload == "convnet" and name not in ("native", "loop"):
        return import_module("bench.torch_convnet").build(name, setup, *paths)
    if name not in ("native", "loop", "earlier"):
        module = import_module(f"bench.{MODULES.get(name, 'torch_peers')}")
        return module.build(name, setup, WORKLOADS[workload], load_weights(paths[0]))
    ours = import_module("bench.ours")
    backend = "loop" if name == "loop" else "native"
    if workload == "fsdd":
        return ours.build_fsdd(backend, *map(Path, paths))
    if workload == "convnet":
        return ours.build_convnet(backend)
    return ours.build(backend, setup, WORKLOADS[workload])


def megabytes(field: str) -> float:
    """VmRSS (now) or VmHWM (peak) on Linux; elsewhere always the peak."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return next(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith(field)) / 1024


def reset_peak() -> None:
    """Have the C library hand back what it holds in reserve, and start counting the peak afresh."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    if (control := Path("/proc/self/clear_refs")).exists():
        control.write_text("5")


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr

    def say(**answer: object) -> None:
        print(json.dumps(answer), file=answers, flush=True)

    contender, start = build(*sys.argv[1:]), time.perf_counter()
    contender.train()
    first = time.perf_counter() - start
    if sys.argv[1] != "jax":  # Those steps take half a minute, and compile once.
        contender.train()  # Plain BrainPy compiles again on its second call.
    reset_peak()  # Making the data and compiling are not the step's memory.
    resting = megabytes("VmRSS")
    say(first_call_s=first, version=contender.version)
    for line in sys.stdin:
        if line.strip() == "finish":
            peak = megabytes("VmHWM")
            say(peak_mb=peak, step_mb=peak - resting, firing=contender.firing())
            return
        updates, start = 0, contender.clock()
        while (elapsed := contender.clock() - start) < _TURN_SECONDS:
            updates += contender.train()
        say(ms=1000 * elapsed / updates)


if __name__ == "__main__":
    main()
