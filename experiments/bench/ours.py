"""snn_trainer as users meet it: whole epochs of ``fit`` on ``Trials``, batching and diagnostics included."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import brainpy as bp
import numpy as np

import snn_trainer as st

from .workloads import (
    CONVNET,
    DECAY,
    KERNEL,
    LEARNING_RATE,
    READOUT_DECAY,
    READOUT_TAU,
    SIMULATIONS,
    STRIDE,
    TAU,
    Contender,
    Workload,
)


def _stack(work: Workload, backend: str, setup: str) -> st.Stack:
    cell = (st.ALIF if setup.startswith("ALIF") else st.LIF)(tau=TAU, reset="subtract")
    layers: list[Any]
    if work.images:
        layers = [st.Conv(image, to[0], KERNEL, stride=STRIDE, cell=cell) for image, to in pairwise(work.images)]
    else:
        # Random weights cancel, and no gain would make half of all steps fire. A bias does.
        options: dict[str, Any] = {"bias": np.full(work.sizes[1], 5.8)} if work.firing >= 0.5 else {}
        options |= {"recurrent_connect": work.synapses / work.sizes[1]} if work.synapses else {}
        layers = [st.Spiking(a, b, cell, recurrent=work.recurrent, **options) for a, b in pairwise(work.sizes[:-1])]
    return st.Stack(*layers, st.Readout(*work.sizes[-2:], tau=READOUT_TAU), backend=backend, calibrate=work.firing)


def _network(work: Workload, backend: str, feedback: bool) -> "st.Network":
    """The same chain as a ``Network``. With ``feedback``, its two areas reach each other after 5 and 8 ms."""
    areas = [f"area{i}" for i in range(len(work.sizes) - 2)]
    cell = st.LIF(tau=TAU, reset="subtract")
    populations = {name: st.Population(size, cell) for name, size in zip(areas, work.sizes[1:], strict=False)}
    populations["out"] = st.Population(work.sizes[-1], st.Leaky(tau=READOUT_TAU))
    delays = {("area0", "area1"): 5.0, ("area1", "area0"): 8.0} if feedback else {}
    pairs = [*pairwise(["input", *populations]), *((name, name) for name in areas if work.recurrent), *delays]
    projections = [st.Projection(*pair, delay=delays.get(pair, 0.0)) for pair in dict.fromkeys(pairs)]
    return st.Network(work.sizes[0], populations, projections, outputs="out", backend=backend, calibrate=work.firing)


def _trainer(work: Workload, backend: str, trials: int, setup: str = "fit") -> st.Trainer:
    inputs, targets, onsets = work.data(trials)
    net = (
        _network(work, backend, setup == "feedback")
        if setup in ("Network", "feedback")
        else _stack(work, backend, setup)
    )
    data = st.Trials(inputs, targets, onsets=onsets, dt=1.0)
    remat = 200 if setup == "remat" else None
    rule: dict[str, Any] = {"rule": "eprop"} if setup.endswith("eprop") else {}
    return st.Trainer(net, bp.optim.Adam(lr=LEARNING_RATE), data, batch_size=work.batch, remat=remat, **rule)


def _streaming(work: Workload, trainer: st.Trainer) -> Contender:
    """Each of one trial's steps counts as an update would."""
    trained = _contender(trainer)
    trained.train()
    stream = trainer.stream()
    steps = work.data(1)[0]
    return trained._replace(train=lambda: len([stream(x) for x in steps]))


def _contender(trainer: st.Trainer) -> Contender:
    return Contender(
        lambda: len(trainer.fit(1, progress=False).batch_loss),
        lambda: (trainer.history.rate_hz[-1] * trainer.net.dt / 1000).tolist(),
        st.__version__,
    )


def build(backend: str, setup: str, work: Workload) -> Contender:
    trainer = _trainer(work, backend, work.batch * work.batches, setup)
    return _streaming(work, trainer) if setup == "stream" else _contender(trainer)


def build_convnet(backend: str) -> Contender:
    from . import convnet  # An earlier version, which this module also serves, lacks what that one uses.

    return _contender(convnet.trainer(backend, CONVNET.batch * CONVNET.batches))


def save_weights(work: Workload, file: Path) -> None:
    """Our calibrated weights, for the peers."""
    layers = _trainer(work, "auto", work.batch).net.layers
    arrays = {}
    for i, layer in enumerate(layers):
        leak = 1 - (READOUT_DECAY if layer is layers[-1] else DECAY)
        arrays[f"W{i}"] = leak * np.asarray(layer.weights)
        if work.recurrent and layer is not layers[-1]:
            arrays[f"V{i}"] = leak * np.asarray(layer.V.value)
        if work.synapses and layer is not layers[-1]:
            arrays["senders"], arrays["receivers"] = layer.recurrent_weights.tocoo().coords
    np.savez(file, **arrays)  # type: ignore[arg-type]


def build_simulation(backend: str, model: str) -> Contender:
    """Each turn is a whole call of ``simulate``, and each simulated second counts as an update would."""
    from . import cortex  # An earlier version, which this module also serves, lacks what that one uses.

    net, initial = cortex.coba() if model == "coba" else (getattr(cortex, model)(), {})
    rates: list[float] = []

    def simulate() -> int:
        result = st.simulate(net, 1000.0 * SIMULATIONS[model], initial=initial, backend=backend, progress=False)
        rates[:] = (result.rates(name).mean() * cortex.DT / 1000 for name in result.spikes)
        return SIMULATIONS[model]

    return Contender(simulate, lambda: rates, st.__version__)


def build_fsdd(backend: str, data: Path, run: Path) -> Contender:
    """The network that fsdd.py trained, going on training on its recordings."""
    import fsdd

    net = st.load_network(run, backend=backend)
    opt = bp.optim.Adam(lr=LEARNING_RATE)
    return _contender(st.Classifier(net, opt, fsdd.Recordings(data).split()[0], batch_size=64, clip_norm=1.5))
