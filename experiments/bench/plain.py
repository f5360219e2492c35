"""Plain BrainPy: ``bp.dnn.Dense`` and ``bp.dyn.Lif`` under one ``bm.for_loop``, with a mask, in ``bm.cls_jit``."""

from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp

from .workloads import (
    DECAY,
    KERNEL,
    LEARNING_RATE,
    READOUT_DECAY,
    READOUT_TAU,
    STRIDE,
    TAU,
    Contender,
    Weights,
    Workload,
    channels_last,
)


class Network(bp.DynamicalSystem):
    def __init__(self, work: Workload, weights: list[Weights]) -> None:
        super().__init__()

        def dense(matrix: Any, scale: float, **options: Any) -> bp.dnn.Dense:
            return bp.dnn.Dense(*matrix.shape, W_initializer=jnp.asarray(matrix * scale), **options)

        def convolution(kernel: Any, scale: float) -> bp.dnn.Conv2d:
            scaled = jnp.asarray(kernel * scale)
            return bp.dnn.Conv2d(*kernel.shape[2:], KERNEL, stride=STRIDE, padding="VALID", w_initializer=scaled)

        *hidden, last = weights
        self.inputs = bm.NodeList([(convolution if work.images else dense)(w.inputs, 1 / (1 - DECAY)) for w in hidden])
        self.recurrent = bm.NodeList(
            [dense(w.recurrent, 1 / (1 - DECAY), b_initializer=None) for w in hidden if w.recurrent is not None]
        )
        options = {"V_rest": 0.0, "V_reset": 0.0, "V_th": 1.0, "tau": TAU}
        self.neurons = bm.NodeList([bp.dyn.Lif(shape, keep_size=True, **options) for shape in work.shapes()[1:-1]])
        self.out = dense(last.inputs, 1 / READOUT_DECAY)
        self.readout = bp.dyn.Leaky(last.inputs.shape[1], tau=READOUT_TAU)

    def update(self, x: jax.Array) -> jax.Array:
        for i, neurons in enumerate(self.neurons):
            current = self.inputs[i](x)
            x = neurons(current + self.recurrent[i](neurons.spike.value) if self.recurrent else current)
        return self.readout(self.out(x.reshape(len(x), -1)))


class Plain:
    def __init__(self, net: Network, unroll: int) -> None:
        self.net, self.unroll = net, unroll
        self.opt = bp.optim.Adam(lr=LEARNING_RATE, train_vars=net.train_vars().unique())

    def loss(self, inputs: jax.Array, targets: jax.Array, onsets: jax.Array) -> jax.Array:
        self.net.reset(inputs.shape[1])
        times = jnp.arange(len(inputs))
        outputs = bm.for_loop(self.net.step_run, (times, inputs), unroll=self.unroll)
        keep = (times[:, None] >= onsets)[..., None]
        return ((jnp.where(keep, outputs - targets, 0) ** 2).sum(0) / keep.sum(0)).mean()

    @bm.cls_jit
    def step(self, *batch: jax.Array) -> jax.Array:
        grads, loss = bm.grad(self.loss, grad_vars=self.opt.vars_to_train, return_value=True)(*batch)
        self.opt.update(grads)
        return loss


def build(_: str, setup: str, work: Workload, weights: list[Weights]) -> Contender:
    bm.set_dt(1.0)
    with bm.training_environment():
        net = Network(work, channels_last(work, weights))
    plain = Plain(net, unroll=8 if setup == "unrolled" else 1)
    inputs, targets, onsets = work.data(work.batch)
    batch = jnp.asarray(work.with_channels_last(inputs), jnp.float32), jnp.asarray(targets), jnp.asarray(onsets)

    def train() -> int:
        jax.block_until_ready([plain.step(*batch), net.out.W.value])
        return 1

    def firing() -> list[float]:
        def step(i: jax.Array, x: jax.Array) -> jax.Array:
            net.step_run(i, x)
            return jnp.stack([neurons.spike.value.mean() for neurons in net.neurons])

        net.reset(work.batch)
        return bm.for_loop(step, (jnp.arange(work.steps), batch[0])).mean(0).tolist()

    return Contender(train, firing, bp.__version__)
