"""A recurrent network of ``brainpy.state``'s stock parts, trained by ``fit`` and under ``brainstate.transform``."""

from collections.abc import Callable
from typing import Any

import brainpy.state
import brainstate
import braintools
import brainunit as u
import jax
import jax.numpy as jnp

from .workloads import LEARNING_RATE


class Recurrent(brainstate.nn.Module):
    """LIF neurons behind exponential synapses, with weights in mA, and a leaky readout."""

    def __init__(self, inputs: int, size: int, outputs: int) -> None:
        super().__init__()
        weights = braintools.init.KaimingNormal(unit=u.mA)
        self.forward = brainstate.nn.Linear(inputs, size, w_init=weights, b_init=braintools.init.ZeroInit(unit=u.mA))
        self.recurrent = brainstate.nn.Linear(size, size, w_init=weights, b_init=None)
        self.synapses = brainpy.state.Expon(size, tau=5.0 * u.ms, g_initializer=braintools.init.Constant(0.0 * u.mA))
        self.neurons = brainpy.state.LIF(size, tau=20.0 * u.ms, spk_fun=braintools.surrogate.ReluGrad())
        self.readout = brainpy.state.LeakyRateReadout(size, outputs, tau=10.0 * u.ms)

    def update(self, x: jax.Array) -> jax.Array:
        current = self.synapses(self.forward(x) + self.recurrent(self.neurons.get_spike()))
        return self.readout(self.neurons(current))


def plain_update(net: Any, batch: tuple[jax.Array, ...]) -> Callable[[], int]:
    """One compiled step, as brainstate's own examples write it."""
    weights = net.states(brainstate.ParamState)
    opt = braintools.optim.Adam(lr=LEARNING_RATE)
    opt.register_trainable_weights(weights)

    def loss(inputs: jax.Array, targets: jax.Array, onsets: jax.Array) -> jax.Array:
        brainstate.nn.init_all_states(net, batch_size=inputs.shape[1])
        outputs = brainstate.transform.for_loop(net.update, inputs)
        keep = (jnp.arange(len(inputs))[:, None] >= onsets)[..., None]
        return ((jnp.where(keep, outputs - targets, 0) ** 2).mean(2).sum(0) / keep.sum((0, 2))).mean()

    @brainstate.transform.jit
    def step(*batch: jax.Array) -> jax.Array:
        gradients, value = brainstate.transform.grad(loss, weights, return_value=True)(*batch)
        opt.update(gradients)
        return value

    def train() -> int:
        jax.block_until_ready([step(*batch), [state.value for state in weights.values()]])
        return 1

    return train
