"""The network of mnist.py, for us: still images through convolutions with batch norm and max pools."""

from pathlib import Path

import brainpy as bp
import numpy as np

import snn_trainer as st

from .workloads import CONVNET, CONVNET_TAU, LEARNING_RATE


def trainer(backend: str, trials: int) -> st.Trainer:
    cell = st.LIF(tau=CONVNET_TAU)
    options = {"cell": cell, "norm": "batch", "frozen": "tau"}
    *images, pooled = CONVNET.images
    layers = []
    for image, after in zip(images, CONVNET.images[1:], strict=True):
        layers += [st.Conv(image, after[0], 3, padding="same", **options), st.MaxPool(2)]  # type: ignore[arg-type]
    hidden, outputs = CONVNET.sizes[-2:]
    layers += [st.Spiking(int(np.prod(pooled)), hidden, **options), st.Readout(hidden, outputs, tau=0)]  # type: ignore[arg-type]
    net = st.Stack(*layers, backend=backend, calibrate=CONVNET.firing)  # type: ignore[arg-type]
    data = st.Trials.from_static(*CONVNET.stills(trials), steps=CONVNET.steps, dt=1.0)
    return st.Trainer(net, bp.optim.Adam(lr=LEARNING_RATE), data, batch_size=CONVNET.batch)


def save_weights(file: Path) -> None:
    """Our calibrated weights in PyTorch's layout, for ``v = decay * v + current``, and our outputs for one batch."""
    own = trainer("auto", CONVNET.batch)
    arrays = {"outputs": own.predict(own.data)}  # type: ignore[arg-type]
    for i, layer in enumerate(own.net.populations.values()):
        arrays[f"W{i}"] = np.asarray(layer.weights if layer.weights.ndim == 4 else layer.weights.T)
        if layer.norm is not None:
            arrays[f"scale{i}"] = -np.expm1(-1 / CONVNET_TAU) * np.asarray(layer.norm.scale.value)
            arrays[f"mean{i}"], arrays[f"variance{i}"] = layer.norm.mean.value, layer.norm.variance.value
    np.savez(file, **arrays)  # type: ignore[arg-type]
