"""What ``snn-trainer doctor`` runs: small networks on both back ends."""

from functools import partial
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..backends.cuda import check as cuda_check
from ..backends.select import Backend, native, select
from ..backends.simulate import simulate
from ..cells import ALIF, LIF, AdLIF, Cell, CobaLIF, CubaLIF, Leaky, Parameter, TwoCompartmentLIF
from ..circuit.core import Circuit, Span
from ..networks import Conv, Dropout, Network, Population, Projection, Readout, Spiking, Stack, SumPool
from ..networks.mode import Mode
from ..training import Classifier
from ..trials import Trials

WORKLOAD = "2 x 128 recurrent AdLIF neurons, 32 trials of 100 steps"
_IMAGE = (2, 6, 6)
_CHANNELS = 72
_LENGTHS = (40, 17, 0, 33)
_UPDATES = 8


def networks() -> dict[str, Network]:
    """Between them: each built-in cell, with and without recurrence, and each kind of projection."""
    cells = [AdLIF(), LIF(), CubaLIF(), ALIF(refractory=2.0), CobaLIF(), TwoCompartmentLIF()]
    areas = Network(
        inputs=_CHANNELS,
        populations={"first": Population(40, noise=0.1), "second": Population(24), "out": Population(3, Leaky())},
        projections=[
            Projection("input", "first", delay=Parameter((0.0, 5.0), bounds=(0.0, 6.0))),
            Projection("input", "second"),
            Projection("first", "second", delay=2.0),
            Projection("second", "first"),
            Projection("second", "out"),
        ],
        outputs="out",
    )
    images = Stack(Conv(_IMAGE, 4, 3, cell=LIF()), SumPool(2), Dropout(0.2), Readout(16, 3), dt=1.0)
    return {
        **{type(cell).__name__: side_by_side(cell) for cell in cells},
        "feedback, delays, noise": areas,
        "convolution, dropout": images,
    }


def side_by_side(cell: Cell) -> Network:
    populations = {"recurrent": Population(40, cell), "feedforward": Population(24, cell)}
    return Network(
        inputs=_CHANNELS,
        populations={**populations, "out": Population(3, Leaky())},
        projections=[
            *(Projection("input", name, port=port) for name in populations for port in cell.ports),
            Projection("recurrent", "recurrent"),
            *(Projection(name, "out") for name in populations),
        ],
        outputs="out",
    )


def build_one() -> None:
    """Raise ``UnavailableError`` unless the default cell's kernels can be had."""
    native("native", side_by_side(AdLIF()).graph.circuit(Mode(training=True)))


def difference(network: Network) -> str | None:
    """How native differs from loop, if it does in three attempts. Rounding may flip a spike in one."""
    circuit = network.graph.circuit(Mode(training=True))
    ours, reference = (jax.jit(partial(_results, select(name, circuit))) for name in ("native", "loop"))
    for seed in range(3):
        inputs = 15 * np.random.default_rng(seed).poisson(0.5, (max(_LENGTHS), len(_LENGTHS), _CHANNELS))
        found, expected = jax.device_get([run(circuit, inputs.astype(np.float32)) for run in (ours, reference)])
        fault = cuda_check.difference(found, expected)
        if not all(count.any() for count in expected["spike counts"].values()):
            fault = "a population is silent, so nothing was compared"
        if fault is None:
            break
    return fault


def _results(backend: Backend, circuit: Circuit, inputs: jax.Array) -> dict[str, Any]:
    span = Span(0, len(inputs), jnp.array(_LENGTHS, jnp.int32), jnp.arange(len(_LENGTHS), dtype=jnp.uint32))

    def loss(circuit: Circuit) -> tuple[jax.Array, dict[str, Any]]:
        outputs, counts, _, _ = simulate(backend, circuit, inputs, span)
        total = jnp.sum((outputs - 1) ** 2) + sum(jnp.mean(count**2) for count in counts.values())
        return total, {"outputs": outputs, "spike counts": counts}

    gradients, values = jax.grad(loss, has_aux=True)(circuit)
    return values | {"gradients": gradients}


def seconds_an_update(backend: str) -> float:
    """The mean over the fastest of three epochs, after one that compiles."""
    rng = np.random.default_rng(0)
    spikes = rng.poisson(0.05, (100, 32 * _UPDATES, _CHANNELS)).astype(np.uint8)
    layers = Spiking(_CHANNELS, 128, recurrent=True), Spiking(128, 128, recurrent=True), Readout(128, 4)
    trainer = Classifier(
        Stack(*layers, dt=1.0, backend=backend), None, Trials(spikes, np.arange(32 * _UPDATES) % 4, dt=1.0)
    )
    ends: list[float] = []
    trainer.fit(4, progress=False, callbacks=[lambda *_: ends.append(perf_counter())])
    return float(np.diff(ends).min()) / _UPDATES
