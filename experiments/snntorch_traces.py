"""Record what snnTorch computes for each row of docs/migrating.md. tests/test_migrating.py compares us with it.

Needs torch and snntorch, and not snn_trainer: python experiments/snntorch_traces.py tests/fixtures/snntorch.npz
"""

import sys

import numpy as np
import snntorch as snn
import torch
from snntorch import functional, spikegen, surrogate

ALPHA = 0.6
BETA = 0.8


def neurons(currents: torch.Tensor, recurrent: torch.Tensor) -> dict[str, torch.Tensor]:
    looped = snn.RLeaky(BETA, linear_features=len(recurrent))
    looped.recurrent.weight.data = recurrent.T
    looped.recurrent.bias.data.zero_()
    layers = {
        "leaky_zero": (snn.Leaky(BETA, reset_mechanism="zero"), 0),
        "leaky_subtract": (snn.Leaky(BETA), 0),
        "leaky_none": (snn.Leaky(BETA, reset_mechanism="none"), 1),
        "synaptic": (snn.Synaptic(ALPHA, BETA), 0),
        "rleaky": (looped, 0),
    }
    return {name: torch.stack([layer(x)[part] for x in currents]) for name, (layer, part) in layers.items()}


def slopes(distances: torch.Tensor) -> dict[str, torch.Tensor]:
    distances = distances.clone().requires_grad_()
    spikes = {"atan": surrogate.atan(alpha=2.0), "fast_sigmoid": surrogate.fast_sigmoid(slope=25)}
    return {name: torch.autograd.grad(spike(distances).sum(), distances)[0] for name, spike in spikes.items()}


def losses(spikes: torch.Tensor, voltages: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "ce_count": functional.ce_count_loss()(spikes, labels),
        "ce_population": functional.ce_count_loss(population_code=True, num_classes=3)(spikes, labels),
        "ce_rate": functional.ce_rate_loss()(spikes, labels),
        "ce_max_membrane": functional.ce_max_membrane_loss()(voltages, labels),
        "ce_temporal": functional.ce_temporal_loss()(spikes, labels),
        "mse_count": functional.mse_count_loss(correct_rate=0.8, incorrect_rate=0.2)(spikes, labels),
    }


def encoders(values: torch.Tensor, signal: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "rate": spikegen.rate(values, num_steps=4000, gain=0.5).mean(0),
        "latency": spikegen.latency(values, num_steps=20, linear=True, normalize=True),
        "delta": spikegen.delta(signal, threshold=0.25),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    given = {
        "currents": torch.randn(20, 4, 6) * 0.6 + 0.2,
        "recurrent": torch.randn(6, 6) * 0.3,
        "distances": torch.linspace(-1, 1, 9),
        "spikes": (torch.rand(20, 4, 6) < 0.4).float(),
        "labels": torch.tensor([0, 2, 1, 2]),
        "values": torch.tensor([[0.0, 0.1, 0.4, 0.7, 1.0]]),
        "signal": torch.arange(10.0).reshape(10, 1, 1) / 10,
    }
    found = {
        **neurons(given["currents"], given["recurrent"]),
        **slopes(given["distances"]),
        **losses(given["spikes"], given["currents"], given["labels"]),
        **encoders(given["values"], given["signal"]),
    }
    arrays = {name: tensor.detach().numpy() for name, tensor in (given | found).items()}
    np.savez_compressed(sys.argv[1], version=snn.__version__, alpha=ALPHA, beta=BETA, **arrays)
