"""snn_trainer as users meet it: whole epochs of ``fit`` on ``Trials``, batching and diagnostics included."""

from pathlib import Path

import brainpy as bp
import numpy as np

import snn_trainer as st

from .workloads import DECAY, LEARNING_RATE, READOUT_DECAY, READOUT_TAU, TAU, Contender, Workload


def _trainer(work: Workload, backend: str, trials: int, remat: int | None = None) -> st.Trainer:
    inputs, targets, onsets = work.data(trials)
    cell = st.LIF(tau=TAU, reset="subtract")
    # Random weights cancel, and no gain would make half of all steps fire. A bias does.
    bias = {"bias": np.full(work.sizes[1], 5.8)} if work.firing >= 0.5 else {}
    pairs = zip(work.sizes[:-2], work.sizes[1:-1], strict=True)
    layers = [st.Spiking(a, b, cell, recurrent=work.recurrent, **bias) for a, b in pairs]  # type: ignore[arg-type]
    readout = st.Readout(*work.sizes[-2:], tau=READOUT_TAU)
    net = st.Stack(*layers, readout, backend=backend, calibrate=work.firing)
    data = st.Trials(inputs, targets, onsets=onsets, dt=1.0)
    return st.Trainer(net, bp.optim.Adam(lr=LEARNING_RATE), data, batch_size=work.batch, remat=remat)


def _contender(trainer: st.Trainer) -> Contender:
    return Contender(
        lambda: len(trainer.fit(1, progress=False).batch_loss),
        lambda: (trainer.history.rate_hz[-1] * trainer.net.dt / 1000).tolist(),
        st.__version__,
    )


def build(backend: str, setup: str, work: Workload) -> Contender:
    return _contender(_trainer(work, backend, work.batch * work.batches, remat=200 if setup == "remat" else None))


def save_weights(work: Workload, file: Path) -> None:
    """Our calibrated weights, for the peers."""
    layers, arrays = _trainer(work, "auto", work.batch).net.layers, {}
    for i, layer in enumerate(layers):
        leak = 1 - (READOUT_DECAY if layer is layers[-1] else DECAY)
        arrays[f"W{i}"] = leak * np.asarray(layer.weights)
        if layer.V is not None:
            arrays[f"V{i}"] = leak * np.asarray(layer.V.value)
    np.savez(file, **arrays)  # type: ignore[arg-type]


def build_fsdd(backend: str, data: Path, run: Path) -> Contender:
    """The network that fsdd.py trained, going on training on its recordings."""
    import fsdd

    net = st.load_network(run, backend=backend)
    opt = bp.optim.Adam(lr=LEARNING_RATE)
    return _contender(st.Classifier(net, opt, fsdd.load(data)[0], batch_size=64, clip_norm=1.5))
