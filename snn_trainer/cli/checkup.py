"""What ``snn-trainer doctor`` runs: small networks on both back ends."""

import warnings
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

import brainpy as bp
import jax
import jax.numpy as jnp
import numpy as np

from ..backends.cuda import check as cuda_check
from ..backends.select import Backend, native, select
from ..backends.simulate import simulate
from ..cells import ALIF, LIF, AdLIF, Cell, CobaLIF, CubaLIF, Leaky, Parameter, TwoCompartmentLIF
from ..circuit.core import Circuit, Span
from ..errors import TrainingWarning
from ..networks import Conv, Dropout, Network, Population, Projection, Readout, Spiking, Stack, SumPool
from ..networks.mode import Mode
from ..training import Classifier, Trainer
from ..trials import Trials


class TimedNetwork(NamedTuple):
    sizes: tuple[int, ...]  # Of the inputs, each layer of LIF neurons, and the outputs.
    recurrent: bool
    steps: int
    batch: int
    density: float

    def __str__(self) -> str:
        layers = " -> ".join(map(str, self.sizes)) + ", recurrent" * self.recurrent
        return f"{layers}, {self.batch} trials of {self.steps} steps"


SMALL = {"small": TimedNetwork((72, 128, 128, 4), True, steps=100, batch=32, density=0.05)}
LARGE = {  # The sizes of docs/speed.md.
    "speech": TimedNetwork((700, 256, 20), True, steps=250, batch=128, density=0.04),
    "ff": TimedNetwork((128, 128, 128, 20), False, steps=256, batch=256, density=0.1),
    "long": TimedNetwork((40, 128, 2), True, steps=1000, batch=64, density=0.03),
}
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


def further_networks() -> dict[str, Network]:
    """The kinds of loop that a GPU's kernels are generated for, and the widths at which their layout changes."""

    def looped(populations: dict[str, Population], *projections: Projection) -> Network:
        ends = [
            *(Projection("input", name) for name in populations),
            *(Projection(name, "out") for name in populations),
        ]
        return Network(_CHANNELS, populations | {"out": Population(3, Leaky())}, [*ends, *projections], "out")

    def own(**options: Any) -> Projection:
        return Projection("a", "a", **options)

    balanced = {"E": Population(80, excitatory=1.0), "I": Population(20, LIF(), excitatory=0.0)}
    return {
        "E/I": looped(balanced, *(Projection(source, target) for source in "EI" for target in "EI")),
        "recurrent delays": looped({"a": Population(50)}, own(delay=3.0), own(delay=Parameter((0.0, 3.0), (0.0, 3.0)))),
        "two ports": looped({"a": Population(50, CobaLIF())}, *(own(port=port) for port in CobaLIF.ports[-2:])),
        "sparse recurrence": looped({"a": Population(300, LIF())}, own(connect=0.1)),
        **{f"{size} recurrent neurons": looped({"a": Population(size, LIF())}, own()) for size in (256, 1100)},
    }


def fuse_own_network() -> str:
    """Fusing compares it with its own steps, and raises if they differ. Returns the back end that it gets."""
    with bp.math.training_environment(dt=1.0):
        neurons = bp.dyn.Lif(128, V_rest=0.0, V_reset=0.0, V_th=1.0, spk_fun=bp.math.surrogate.Arctan())
        net = bp.Sequential(bp.dnn.Dense(_CHANNELS, 128), neurons, bp.dnn.Dense(128, 3), bp.dyn.Leaky(3))
    return Classifier(net, None, Trials(np.ones((5, 3, _CHANNELS)), np.arange(3), dt=1.0), backend="native").backend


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

    gradients, values = jax.grad(loss, has_aux=True, allow_int=True)(circuit)
    return values | {"gradients": [x for x in jax.tree.leaves(gradients) if x.dtype != jax.float0]}


def seconds_an_update(backend: str, work: TimedNetwork) -> float:
    """The mean over the fastest of three epochs, after one that compiles."""
    rng = np.random.default_rng(0)
    inputs = [rng.random((work.steps, work.sizes[0]), np.float32) < work.density for _ in range(work.batch * _UPDATES)]
    onsets = rng.integers(work.steps // 4, 3 * work.steps // 4, len(inputs))
    trials = Trials(np.stack(inputs, 1), rng.random((len(inputs), work.sizes[-1])) / 10, onsets=onsets, dt=1.0)
    layers = [Spiking(*sizes, LIF(tau=10.0), recurrent=work.recurrent) for sizes in pairwise(work.sizes[:-1])]
    net = Stack(*layers, Readout(*work.sizes[-2:]), dt=1.0, backend=backend)
    trainer = Trainer(net, bp.optim.Adam(lr=1e-5), trials, batch_size=work.batch)  # The firing then stays as it is.
    ends: list[float] = []
    with warnings.catch_warnings(action="ignore", category=TrainingWarning):  # It learns nothing, and would say so.
        trainer.fit(4, progress=False, callbacks=[lambda *_: ends.append(perf_counter())])
    return float(np.diff(ends).min()) / _UPDATES
