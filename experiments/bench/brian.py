"""The models of cortex.py in Brian2's ``cpp_standalone``, on one thread. Only its loop over the steps is timed."""

import tempfile

import brian2 as b2
import numpy as np
from brian2 import Hz, ms, second

from .workloads import SIMULATIONS, Contender


def _with_conductances(size: int) -> b2.NeuronGroup:
    equations = """
    dv/dt = (-60 + 20 - v + ge * (0 - v) + gi * (-80 - v)) / (20 * ms) : 1 (unless refractory)
    dge/dt = -ge / (5 * ms) : 1
    dgi/dt = -gi / (10 * ms) : 1
    """
    return b2.NeuronGroup(size, equations, threshold="v > -50", reset="v = -60", refractory=5 * ms, method="euler")


def _coba() -> list[b2.BrianObject]:
    cells = _with_conductances(4000)
    cells.v = "-60 + 10 * rand()"
    synapses = (
        b2.Synapses(cells[:3200], cells, on_pre="ge += 0.6"),
        b2.Synapses(cells[3200:], cells, on_pre="gi += 6.7"),
    )
    for own in synapses:
        own.connect(p=0.02)
    return [cells, *synapses]


def _brunel() -> list[b2.BrianObject]:
    equation = "dv/dt = -v / (20 * ms) : 1 (unless refractory)"
    cells = b2.NeuronGroup(12_500, equation, threshold="v > 20", reset="v = 10", refractory=2 * ms, method="euler")
    sources = (cells[:10_000], 0.1), (cells[10_000:], -0.5)
    synapses = [b2.Synapses(source, cells, on_pre=f"v_post += {jump}", delay=1.5 * ms) for source, jump in sources]
    for own in synapses:
        own.connect(p=0.1)
    return [cells, *synapses, b2.PoissonInput(cells, "v", 1000, 20 * Hz, 0.1)]


def _vogels() -> list[b2.BrianObject]:
    cells = _with_conductances(10_000)
    cells.v = -60
    excitatory, inhibitory = cells[:8000], cells[8000:]
    traces = "w : 1\ndxpre/dt = -xpre / (20 * ms) : 1 (event-driven)\ndxpost/dt = -xpost / (20 * ms) : 1 (event-driven)"
    on_pre = "gi += w\nxpre += 1\nw = clip(w + 0.001 * (xpost - 0.12), 0, 10)"
    on_post = "xpost += 1\nw = clip(w + 0.001 * xpre, 0, 10)"
    synapses = [
        b2.Synapses(excitatory, cells, on_pre="ge += 0.03"),
        b2.Synapses(inhibitory, inhibitory, on_pre="gi += 0.3"),
        b2.Synapses(inhibitory, excitatory, traces, on_pre=on_pre, on_post=on_post),
    ]
    for own in synapses:
        own.connect(p=0.02)
    return [cells, *synapses]


def build(setup: str, model: str) -> Contender:
    """``setup`` is the type of its numbers."""
    folder = tempfile.TemporaryDirectory()
    b2.prefs.core.default_float_dtype = np.dtype(setup).type
    b2.set_device("cpp_standalone", build_on_run=False)
    b2.defaultclock.dt = 0.1 * ms
    b2.seed(0)
    cells, *others = {"coba": _coba, "brunel": _brunel, "vogels": _vogels}[model]()
    spikes = b2.SpikeMonitor(cells)
    b2.Network(cells, *others, spikes).run(SIMULATIONS[model] * second, namespace={})
    b2.device.build(folder.name, run=False)
    seconds = [0.0]

    def simulate() -> int:
        b2.device.run(folder.name, with_output=False)
        seconds[0] += b2.device._last_run_time
        return SIMULATIONS[model]

    def firing() -> list[float]:
        return [int(spikes.num_spikes) / len(cells) / (SIMULATIONS[model] * 10_000)]

    return Contender(simulate, firing, b2.__version__, lambda: seconds[0])
