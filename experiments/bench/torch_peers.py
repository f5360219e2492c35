"""snnTorch and SpikingJelly, each with its own LIF and surrogate, and PyTorch's Adam."""

from importlib.metadata import version
from typing import Any

import torch

from .workloads import DECAY, KERNEL, LEARNING_RATE, READOUT_DECAY, STRIDE, Contender, Weights, Workload


def _linear(matrix: Any, bias: bool = True) -> Any:
    if matrix.ndim == 4:
        layer = torch.nn.Conv2d(matrix.shape[1], matrix.shape[0], KERNEL, STRIDE)
        layer.weight.data = torch.tensor(matrix)
    else:
        layer = torch.nn.Linear(*matrix.shape, bias=bias)
        layer.weight.data = torch.tensor(matrix.T).contiguous()
    if bias:
        torch.nn.init.zeros_(layer.bias)
    return layer


class Layer(torch.nn.Module):
    def __init__(self, library: str, weights: Weights, shape: tuple[int, ...], spiking: bool) -> None:
        super().__init__()
        self.library = library
        self.shape = shape
        self.spiking = spiking
        self.linear = _linear(weights.inputs)
        self.feedback = None if weights.recurrent is None else _linear(weights.recurrent, bias=False)
        if spiking and library == "snntorch":
            import snntorch

            self.neurons = snntorch.Leaky(DECAY)
        elif spiking:
            from spikingjelly.activation_based import neuron

            self.neurons = neuron.LIFNode(1 / (1 - DECAY), decay_input=False, v_reset=None, detach_reset=True)

    def reset(self, trials: int) -> None:
        self.v = self.output = self.linear.weight.new_zeros(trials, *self.shape)
        if self.spiking and self.library == "spikingjelly":
            self.neurons.reset()

    def current(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x if len(self.shape) == 3 else x.flatten(1))

    def step(self, current: torch.Tensor) -> torch.Tensor:
        if self.feedback is not None:
            current = current + self.feedback(self.output)
        if not self.spiking:
            self.output = torch.add(current, self.output, alpha=READOUT_DECAY)
        elif self.library == "snntorch":
            self.output, self.v = self.neurons(current, self.v)
        else:
            self.output = self.neurons(current)
        return self.output


def build(name: str, setup: str, work: Workload, weights: list[Weights]) -> Contender:
    torch.set_flush_denormal(True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shapes = [*work.images, *work.shapes()[len(work.images) :]]
    layers = [
        Layer(name, w, shape, w is not weights[-1]).to(device) for w, shape in zip(weights, shapes[1:], strict=True)
    ]
    adam = torch.optim.Adam([p for layer in layers for p in layer.parameters()], LEARNING_RATE, fused=True)
    inputs, targets, onsets = (torch.tensor(x, device=device).float() for x in work.data(work.batch))
    inputs = inputs.unflatten(2, shapes[0])
    if work.images:  # The order in memory that PyTorch's convolutions are fastest on.
        inputs = inputs.movedim(2, -1).contiguous().movedim(-1, 2)
    keep = (torch.arange(work.steps, device=device)[:, None] >= onsets)[..., None]

    def forward(layers: list[Layer]) -> torch.Tensor:
        x = inputs
        for layer in layers:
            layer.reset(work.batch)
        if setup == "hoisted":
            for layer in layers:
                currents = layer.current(x.flatten(0, 1)).unflatten(0, x.shape[:2])
                x = torch.stack([layer.step(current) for current in currents.unbind()])
            return x
        outputs = []
        for x in inputs.unbind():
            for layer in layers:
                x = layer.step(layer.current(x))
            outputs.append(x)
        return torch.stack(outputs)

    def train() -> int:
        adam.zero_grad()
        loss = ((torch.where(keep, forward(layers) - targets, 0) ** 2).sum(0) / keep.sum(0)).mean()
        loss.backward()
        adam.step()
        loss.item()
        return 1

    def firing() -> list[float]:
        with torch.no_grad():
            return [forward(layers[:count]).mean().item() for count in range(1, len(layers))]

    return Contender(train, firing, version(name))
