"""Networks as BrainPy's users write them, trained by ``fit`` on the fused kernels and by a plain BrainPy step."""

from collections.abc import Callable
from typing import Any

import brainpy as bp
import brainpy.math as bm
import brainstate
import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np

import snn_trainer as st

from . import state_network
from .plain import Plain
from .workloads import LEARNING_RATE, Contender, Workload

WORK = Workload(steps=400, batch=60, sizes=(100, 150, 4), recurrent=True, density=0.03, firing=0.02)
SPIKE = bm.surrogate.Arctan()


class Lif(bp.DynamicalSystem):
    """Recurrent neurons with a time constant each, which is trained, and dropout before a leaky readout."""

    def __init__(self, inputs: int, size: int, outputs: int) -> None:
        super().__init__()
        self.forward = bp.dnn.Dense(inputs, size)
        self.recurrent = bp.dnn.Dense(size, size, b_initializer=None)
        tau = bm.TrainVar(jnp.geomspace(5.0, 40.0, size))
        self.neurons = bp.dyn.Lif(size, V_rest=0.0, V_reset=0.0, V_th=1.0, tau=tau, spk_fun=SPIKE)
        self.dropout = bp.dnn.Dropout(0.8)
        self.out = bp.dnn.Dense(size, outputs)
        self.readout = bp.dyn.Leaky(outputs, tau=5.0)

    def update(self, x: jax.Array) -> jax.Array:
        spikes = self.neurons(self.forward(x) + self.recurrent(self.neurons.spike.value))
        return self.readout(self.out(self.dropout(spikes)))


class Synapses(bp.DynamicalSystem):
    """No feedback: dual-exponential synapses into refractory neurons."""

    def __init__(self, inputs: int, size: int, outputs: int) -> None:
        super().__init__()
        self.forward = bp.dnn.Dense(inputs, size)
        self.synapses = bp.dyn.DualExponV2(size, tau_rise=1.5, tau_decay=6.0)
        self.neurons = bp.dyn.LifRef(size, V_rest=0.0, V_reset=0.0, V_th=1.0, tau_ref=2.0, spk_fun=SPIKE)
        self.out = bp.dnn.Dense(size, outputs)
        self.readout = bp.dyn.Expon(outputs, tau=5.0)

    def update(self, x: jax.Array) -> jax.Array:
        return self.readout(self.out(self.neurons(self.synapses(self.forward(x)))))


class Balanced(bp.DynamicalSystem):
    """Excitatory and inhibitory populations in mV, joined all ways by delayed conductances."""

    def __init__(self, inputs: int, size: int, outputs: int) -> None:
        super().__init__()
        sizes = (3 * size // 4, size - 3 * size // 4)
        voltages = {"V_rest": -65.0, "V_reset": -65.0, "V_th": -52.0, "V_initializer": bp.init.Constant(-65.0)}
        self.populations = bm.NodeList([bp.dyn.LifRef(n, tau_ref=2.0, spk_fun=SPIKE, **voltages) for n in sizes])
        self.forward = bm.NodeList([bp.dnn.Dense(inputs, n) for n in sizes])
        self.projections = bm.NodeList()
        for sender, (tau, reversal, delay) in zip(self.populations, [(3.0, 0.0, 3.0), (8.0, -75.0, 2.0)], strict=True):
            for receiver in self.populations:
                weights = bp.init.Uniform(0.0, 1.5 / sender.num)
                matrix = bp.dnn.Dense(sender.num, receiver.num, W_initializer=weights, b_initializer=None)
                synapse = bp.dyn.Expon.desc(receiver.num, tau=tau)
                output = bp.dyn.COBA.desc(E=reversal)
                self.projections.append(bp.dyn.FullProjAlignPostMg(sender, delay, matrix, synapse, output, receiver))
        self.out = bp.dnn.Dense(sizes[0], outputs)
        self.readout = bp.dyn.Leaky(outputs, tau=5.0)

    def update(self, x: jax.Array) -> jax.Array:
        for projection in self.projections:
            projection()
        excitatory, _ = (neurons(dense(x)) for neurons, dense in zip(self.populations, self.forward, strict=True))
        return self.readout(self.out(excitatory))


class Handwritten(bp.DynamicalSystem):
    """Noisy neurons with a synaptic current and an adaptation current, and recurrent weights without self-loops."""

    def __init__(self, inputs: int, size: int, outputs: int) -> None:
        super().__init__()
        self.forward = bp.dnn.Dense(inputs, size)
        self.recurrent = bm.TrainVar(bm.random.normal(0.0, 0.1 / size**0.5, (size, size)))
        self.out = bp.dnn.Dense(size, outputs)
        self.allowed = 1 - jnp.eye(size)
        self.current = bm.Variable(jnp.zeros((1, size)), batch_axis=0)
        self.v = bm.Variable(jnp.zeros((1, size)), batch_axis=0)
        self.adaptation = bm.Variable(jnp.zeros((1, size)), batch_axis=0)
        self.spike = bm.Variable(jnp.zeros((1, size)), batch_axis=0)
        self.readout = bp.dyn.Leaky(outputs, tau=5.0)

    def reset_state(self, batch_size: int = 1, **_: Any) -> None:
        for state in (self.current, self.v, self.adaptation, self.spike):
            state.value = jnp.zeros((batch_size, state.shape[1]))

    def update(self, x: jax.Array) -> jax.Array:
        spikes = self.spike.value
        self.current.value = 0.8 * self.current.value + self.forward(x) + spikes @ (self.recurrent.value * self.allowed)
        self.adaptation.value = 0.99 * self.adaptation.value + 0.05 * spikes
        noise = bm.random.normal(0.0, 0.03, spikes.shape)
        self.v.value = 0.9 * self.v.value * (1 - spikes) + 0.1 * (self.current.value - self.adaptation.value) + noise
        self.spike.value = SPIKE(self.v.value - 1.0)
        return self.readout(self.out(self.spike.value))


NETWORKS = {"lif": Lif, "synapses": Synapses, "ei": Balanced, "handwritten": Handwritten}


def build(name: str, network: str) -> Contender:
    """``name`` is "native", "loop" or "brainpy"."""
    bm.set_dt(1.0)
    bm.random.seed(0)
    if network == "state":
        brainstate.environ.set(dt=1.0 * u.ms)
        return contender(name, state_network.Recurrent(*WORK.sizes))
    with bm.training_environment():
        return contender(name, NETWORKS[network](*WORK.sizes))


def contender(name: str, net: Any) -> Contender:
    """Every contender starts from the same weights, calibrated so that the network fires."""
    inputs, targets, onsets = WORK.data(WORK.batch * WORK.batches)
    trials = st.Trials(inputs, targets, onsets=onsets, dt=1.0)
    opt = bp.optim.Adam(lr=LEARNING_RATE)
    trainer = st.Trainer(net, opt, trials, batch_size=WORK.batch, backend="loop" if name == "brainpy" else name)
    trainer.calibrate(share=WORK.firing)

    def firing() -> list[float]:
        return [float(np.mean(spikes)) for spikes in trainer.record(trials[: WORK.batch]).spikes.values()]

    if name != "brainpy":
        return Contender(lambda: len(trainer.fit(1, progress=False).batch_loss), firing, st.__version__)
    first = slice(WORK.batch)
    batch = jnp.asarray(inputs[:, first], jnp.float32), jnp.asarray(targets[first]), jnp.asarray(onsets[first])
    plain_update = _plain_update if isinstance(net, bp.DynamicalSystem) else state_network.plain_update
    return Contender(plain_update(net, batch), firing, bp.__version__)


class _WithDelays(Plain):
    def loss(self, inputs: jax.Array, targets: jax.Array, onsets: jax.Array) -> jax.Array:
        bp.share.save(fit=True)
        for variable in self.net.vars().unique().values():
            variable.value = variable.value  # A delay's reset would otherwise leak a tracer.
        return super().loss(inputs, targets, onsets)


def _plain_update(net: Any, batch: tuple[jax.Array, ...]) -> Callable[[], int]:
    plain = _WithDelays(net, unroll=1)

    def train() -> int:
        jax.block_until_ready([plain.step(*batch), [weights.value for weights in plain.opt.vars_to_train.values()]])
        return 1

    return train
