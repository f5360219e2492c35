"""A sparse recurrent network in JAX, with each of three products. Arrays are (neurons, trials), which suits all."""

from collections.abc import Callable
from typing import Any

import brainevent
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.sparse import BCOO

from .workloads import DECAY, LEARNING_RATE, READOUT_DECAY, Contender, Workload

Product = Callable[[jax.Array, jax.Array], jax.Array]


def _product(setup: str, senders: np.ndarray, receivers: np.ndarray, size: int) -> Product:
    if setup == "segment_sum":
        return lambda values, spikes: jax.ops.segment_sum(values[:, None] * spikes[senders], receivers, size)
    if setup == "BCOO":
        places = jnp.column_stack([receivers, senders])
        return lambda values, spikes: BCOO((values, places), shape=(size, size)) @ spikes
    wiring = jnp.asarray(receivers), jnp.asarray(np.searchsorted(senders, np.arange(size + 1)), jnp.int32)
    return lambda values, spikes: (
        (brainevent.BinaryArray(spikes.T) @ brainevent.CSR((values, *wiring), shape=(size, size))).T
    )


@jax.custom_jvp
def _spike(x: jax.Array) -> jax.Array:
    return (x > 0).astype(x.dtype)


_spike.defjvps(lambda tangent, _, x: tangent / (1 + 10 * jnp.abs(x)) ** 2)


def build(setup: str, work: Workload, file: str) -> Contender:
    saved = np.load(file)
    weights = {name: jnp.asarray(saved[name]) for name in ("W0", "V0", "W1")}
    product = _product(setup, saved["senders"], saved["receivers"], work.sizes[1])
    inputs, targets, onsets = map(jnp.asarray, work.data(work.batch))
    optimiser = optax.adam(LEARNING_RATE)

    def loss(weights: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        def step(state: tuple, x: jax.Array) -> tuple[tuple, tuple]:
            v, spikes, y = state
            v = DECAY * v + weights["W0"].T @ x.T.astype(v.dtype) + product(weights["V0"], spikes)
            spikes = _spike(v - 1)
            y = READOUT_DECAY * y + spikes.T @ weights["W1"]
            return (v - jax.lax.stop_gradient(spikes), spikes, y), (y, spikes.mean())

        rest = jnp.zeros((work.sizes[1], work.batch))
        # Without the checkpoint, a gather keeps a value for each synapse, trial and step, which is 13 GB.
        body: Any = jax.checkpoint(step, prevent_cse=False) if setup == "segment_sum" else step
        _, (outputs, firing) = jax.lax.scan(body, (rest, rest, jnp.zeros_like(targets)), inputs)
        scored = (jnp.arange(work.steps)[:, None] >= onsets)[..., None]
        return jnp.sum(jnp.where(scored, outputs - targets, 0) ** 2) / scored.sum(), firing.mean()

    @jax.jit
    def update(weights: dict[str, jax.Array], moments: optax.OptState) -> tuple:
        gradients, firing = jax.grad(loss, has_aux=True)(weights)
        steps, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(weights, steps), moments, firing

    latest: list[Any] = [weights, optimiser.init(weights), 0.0]

    def train() -> int:
        latest[:] = jax.block_until_ready(update(*latest[:2]))
        return 1

    version = jax.__version__ + f", brainevent {brainevent.__version__}" * (setup == "brainevent")
    return Contender(train, lambda: [float(latest[2])], version)
