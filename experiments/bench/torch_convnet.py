"""The network of convnet.py in snnTorch and SpikingJelly. Before it is timed, its outputs are compared with ours."""

import sys
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import nn

from .workloads import CONVNET, CONVNET_TAU, LEARNING_RATE, Contender

_DECAY = float(np.exp(-1 / CONVNET_TAU))
_EQUAL_TRIALS = 0.9  # In the others, rounding has moved one of a trial's 150,000 voltages across its threshold.


class TorchLayer(nn.Module):
    """Weights, batch norm and LIF neurons and, after a convolution, a max pool."""

    def __init__(self, library: str, saved: Any, index: int) -> None:
        super().__init__()
        weights = torch.tensor(saved[f"W{index}"])
        to, source = weights.shape[:2]
        is_image = weights.ndim == 4
        product = nn.Conv2d(source, to, 3, padding=1, bias=False) if is_image else nn.Linear(source, to, bias=False)
        product.weight.data = weights.contiguous()
        norm = (nn.BatchNorm2d if is_image else nn.BatchNorm1d)(to)
        norm.weight.data, norm.running_mean, norm.running_var = (
            torch.tensor(saved[f"{name}{index}"], dtype=torch.float32) for name in ("scale", "mean", "variance")
        )
        self.current = nn.Sequential(*([] if is_image else [nn.Flatten()]), product, norm)
        self.pool = nn.MaxPool2d(2) if is_image else nn.Identity()
        self.library = library
        if library == "snntorch":
            import snntorch

            self.neurons = snntorch.Leaky(_DECAY, reset_mechanism="zero")
        else:
            from spikingjelly.activation_based import neuron

            self.neurons = neuron.LIFNode(1 / (1 - _DECAY), decay_input=False, detach_reset=True)

    def forward(self, currents: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.library == "snntorch":
            v, self.spikes = torch.zeros_like(currents[0]), []
            for current in currents:
                spike, v = self.neurons(current, v)
                self.spikes.append(spike)
        else:
            self.neurons.reset()
            self.spikes = [self.neurons(current) for current in currents]
        return [self.pool(spike) for spike in self.spikes]


def build(name: str, setup: str, file: str) -> Contender:
    """The first product is made once. "hoisted" makes the others for all steps at once, and "stepped" for each."""
    torch.set_flush_denormal(True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    memory_format = torch.channels_last if setup.endswith("channels-last") else torch.contiguous_format
    with np.load(file) as saved:
        first, *others = layers = [TorchLayer(name, saved, index) for index in range(3)]
        readout = nn.Linear(*saved["W3"].shape[::-1])
        readout.weight.data, ours = torch.tensor(saved["W3"]).contiguous(), saved["outputs"]
    nn.init.zeros_(readout.bias)
    net = nn.ModuleList([*layers, readout]).to(device, memory_format=memory_format)
    images, targets = (torch.tensor(x, device=device) for x in CONVNET.stills(CONVNET.batch))
    images = images.to(memory_format=memory_format)

    def forward() -> torch.Tensor:
        sent = first([first.current(images)] * CONVNET.steps)
        for layer in others:
            if setup.startswith("hoisted"):
                sent = layer(list(layer.current(torch.cat(sent)).chunk(CONVNET.steps)))
            else:
                sent = layer([layer.current(x) for x in sent])
        return readout(torch.stack(sent))

    net.eval()
    with torch.no_grad():
        equal = int(np.sum(np.abs(forward().cpu().numpy() - ours).max((0, 2)) < 1e-5))
    print(f"{name}, {setup}: the outputs are ours in {equal} of {CONVNET.batch} trials", file=sys.stderr)
    if equal < _EQUAL_TRIALS * CONVNET.batch:
        raise SystemExit("This is not the same network.")
    net.train()
    adam = torch.optim.Adam(net.parameters(), LEARNING_RATE, fused=True)

    def train() -> int:
        adam.zero_grad()
        loss = ((forward() - targets) ** 2).mean()
        loss.backward()
        adam.step()
        loss.item()
        return 1

    return Contender(train, lambda: [torch.stack(layer.spikes).mean().item() for layer in layers], version(name))
