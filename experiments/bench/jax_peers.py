"""Spyx and jaxpike, each with its own LIF and surrogate, and optax's Adam."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import optax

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

Forward = Callable[..., jax.Array]  # (parameters, inputs, upto=None): the outputs of the first `upto` modules.


def _spyx(setup: str, work: Workload, weights: list[Weights]) -> tuple[Any, Forward]:
    import spyx
    from flax import nnx

    rngs, modules = nnx.Rngs(0), []
    for w, shape in zip(weights, work.shapes()[1:], strict=True):
        if w.inputs.ndim == 2:
            linear = nnx.Linear(*w.inputs.shape, rngs=rngs)
        else:
            linear = nnx.Conv(*w.inputs.shape[2:], (KERNEL, KERNEL), STRIDE, padding="VALID", rngs=rngs)
        linear.kernel[...] = jnp.asarray(w.inputs)
        if w is weights[-1] and work.images:
            linear = nnx.Sequential(lambda x: x.reshape(*x.shape[:-3], -1), linear)
        if w is weights[-1]:
            neurons = spyx.nn.LI(shape, READOUT_DECAY, rngs=rngs)
        elif w.recurrent is None:
            neurons = spyx.nn.LIF(shape, DECAY, rngs=rngs)
        else:
            neurons = spyx.nn.RLIF(shape, DECAY, rngs=rngs)
            neurons.recurrent_w[...] = jnp.asarray(w.recurrent)
        modules += [linear, neurons]
    graph, parameters = nnx.split(spyx.nn.Sequential(*modules))

    def forward(parameters: Any, x: jax.Array, upto: int | None = None) -> jax.Array:
        layers = list(nnx.merge(graph, parameters).layers)[:upto]
        if setup == "stepped":
            return spyx.nn.run(spyx.nn.Sequential(*layers), x)[0]
        for linear, neurons in zip(layers[::2], layers[1::2], strict=True):
            x = spyx.nn.run(neurons, linear(x))[0]
        return x

    return parameters, forward


def _jaxpike(setup: str, work: Workload, weights: list[Weights]) -> tuple[Any, Forward]:
    import equinox as eqx
    import jaxpike as jp

    def dense(matrix: Any, decay: float) -> Any:
        if matrix.ndim == 4:
            layer = jp.Conv2d(*matrix.shape[2:], KERNEL, stride=STRIDE, padding="VALID", key=jax.random.key(0))
            return eqx.tree_at(lambda layer: layer.weight, layer, jnp.asarray(matrix / (1 - decay)))
        layer = jp.Dense(*matrix.shape, key=jax.random.key(0))
        return eqx.tree_at(lambda layer: layer.weight, layer, jnp.asarray(matrix.T / (1 - decay)))

    modules = []
    for w in weights[:-1]:
        neurons = jp.LIF(TAU)
        if w.recurrent is not None:
            edges = [("input", "lif"), ("lif", "back"), ("back", "lif")]
            neurons = jp.Graph({"lif": neurons, "back": dense(w.recurrent, DECAY)}, edges, "lif")
        modules += [dense(w.inputs, DECAY), neurons]
    if work.images:
        modules.append(jp.Flatten())
    modules += [dense(weights[-1].inputs, READOUT_DECAY), jp.LeakyIntegrator(READOUT_TAU)]
    parameters, rest = eqx.partition(modules, eqx.is_inexact_array)

    def forward(parameters: Any, x: jax.Array, upto: int | None = None) -> jax.Array:
        net = jp.Sequential(*eqx.combine(parameters, rest)[:upto])
        if setup == "checkpointed":
            return jp.unroll_checkpointed(net, x, scan_unroll=1)[0]
        return jp.unroll(net, x, scan_unroll=8 if setup == "unrolled" else 1, remat_step=setup == "remat")[0]

    return parameters, forward


def build(name: str, setup: str, work: Workload, weights: list[Weights]) -> Contender:
    parameters, forward = (_spyx if name == "spyx" else _jaxpike)(setup, work, channels_last(work, weights))
    adam = optax.adam(LEARNING_RATE)
    inputs, targets, onsets = work.data(work.batch)
    batch = jnp.asarray(work.with_channels_last(inputs), jnp.float32), jnp.asarray(targets), jnp.asarray(onsets)
    state = [parameters, adam.init(parameters)]

    def loss(parameters: Any, inputs: jax.Array, targets: jax.Array, onsets: jax.Array) -> jax.Array:
        keep = (jnp.arange(len(inputs))[:, None] >= onsets)[..., None]
        return ((jnp.where(keep, forward(parameters, inputs) - targets, 0) ** 2).sum(0) / keep.sum(0)).mean()

    @jax.jit
    def step(parameters: Any, moments: Any, *batch: jax.Array) -> tuple[Any, Any]:
        updates, moments = adam.update(jax.grad(loss)(parameters, *batch), moments)
        return optax.apply_updates(parameters, updates), moments

    def train() -> int:
        state[:] = jax.block_until_ready(step(*state, *batch))
        return 1

    def firing() -> list[float]:
        return [float(forward(state[0], batch[0], 2 * layers).mean()) for layers in range(1, len(weights))]

    return Contender(train, firing, version(name))
