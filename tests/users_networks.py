"""Networks as BrainPy's users write them, each with 8 inputs, and a way to run them in plain BrainPy."""

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

import snn_trainer as st

INPUTS = 8
SPIKE = bm.surrogate.Arctan()
LIF = {"V_rest": 0.0, "V_reset": 0.0, "V_th": 1.0, "tau": 5.0, "spk_fun": SPIKE}


def built(make, dt=1.0):
    bm.random.seed(0)
    with bm.training_environment(dt=dt):
        return make()


def weights(*shape, mean=0.3, scale=1.0):
    return jnp.asarray(np.random.default_rng(sum(shape)).normal(mean, 1, shape) * scale, jnp.float32)


def dense(inputs, size, scale=1.0, **options):
    return bp.dnn.Dense(inputs, size, W_initializer=weights(inputs, size, scale=scale), **options)


def chain(neurons, scale):
    return lambda: bp.Sequential(dense(INPUTS, 6, scale), neurons(), dense(6, 2), bp.dyn.Leaky(2, tau=4.0))


class Projected(bp.DynamicalSystem):
    """Two populations with a refractory period, and whatever ``connect`` makes between them."""

    def __init__(self, connect):
        super().__init__()
        self.into = dense(INPUTS, 6, 4.0)
        self.a = bp.dyn.LifRef(6, tau_ref=2.0, **LIF)
        self.b = bp.dyn.LifRef(5, tau_ref=1.0, V_initializer=bp.init.Constant(0.2), **LIF)
        self.projections = bm.NodeList(connect(self.a, self.b))
        self.out = dense(5, 2)

    def update(self, x):
        for projection in self.projections:
            projection()
        self.a(self.into(x))
        return self.out(self.b(1.3))


def conductances(a, b):
    def project(pre, post, delay, synapse, reversal):
        comm = dense(pre.num, post.num, 0.3, b_initializer=None)
        return bp.dyn.FullProjAlignPostMg(pre, delay, comm, synapse, bp.dyn.COBA.desc(E=reversal), post)

    return [
        project(a, b, 3.0, bp.dyn.Expon.desc(5, tau=3.0), 4.0),
        project(b, a, 1.0, bp.dyn.DualExponV2.desc(6, tau_rise=1.0, tau_decay=4.0), -1.0),
        project(a, a, None, bp.dyn.Expon.desc(6, tau=2.0), 2.0),
    ]


def presynaptic(a, b):
    return [
        bp.dyn.FullProjAlignPreSD(a, bp.dyn.Alpha(6, tau_decay=3.0), 2.0, dense(6, 5), bp.dyn.CUBA(), b),
        bp.dyn.FullProjAlignPreDS(b, 1.0, bp.dyn.STP(5, U=0.3), dense(5, 6), bp.dyn.CUBA(), a),
        bp.dyn.FullProjAlignPreSD(a, bp.dyn.STD(6), None, dense(6, 5, 0.2), bp.dyn.CUBA(), b),
        bp.dyn.FullProjAlignPreSD(a, bp.dyn.DualExpon(6), 1.0, dense(6, 6, 0.1), bp.dyn.MgBlock(E=2.0), a),
    ]


class ByHand(bp.DynamicalSystem):
    """Subclasses list their ``states`` as (a trial's shape, first value), and write ``update``."""

    states = {"v": ((6,), 0.0), "spike": ((6,), 0.0)}

    def __init__(self):
        super().__init__()
        self.W = bm.TrainVar(weights(INPUTS, 6, scale=0.6))
        self.R = bm.TrainVar(weights(6, 6, mean=0, scale=0.4))
        self.O = bm.TrainVar(weights(6, 2))
        for name, (shape, value) in self.states.items():
            setattr(self, name, bm.Variable(jnp.full((1, *shape), value), batch_axis=0))

    def reset_state(self, batch_size=1, **_):
        for name, (shape, value) in self.states.items():
            getattr(self, name).value = jnp.full((batch_size, *shape), value)

    def fire(self, current, spike=SPIKE):
        self.v.value = 0.8 * self.v.value + current - self.spike.value
        self.spike.value = spike(self.v.value - 1.0)
        return self.spike.value

    def update(self, x):
        return self.fire(x @ self.W.value + self.spike.value @ self.R.value) @ self.O.value


@jax.custom_vjp
def superspike(x):
    return (x > 0).astype(x.dtype)


superspike.defvjp(lambda x: (superspike(x), x), lambda x, g: (g / (1 + 5 * jnp.abs(x)) ** 2,))


class Joined(ByHand):
    """A concatenation before a product, slices, a sum over neurons, the time and a surrogate of its own."""

    def update(self, x):
        both = jnp.concatenate([x, self.spike.value, jnp.ones((len(x), 1))], axis=1)
        matrix = jnp.concatenate([self.W.value, self.R.value, self.O.value[:, :1].T])
        rhythm = 0.3 * jnp.sin(bp.share["t"] * jnp.arange(6) / 5)
        spikes = self.fire(both @ matrix + rhythm - 0.5 * self.spike.value.mean(1, keepdims=True), superspike)
        return jnp.concatenate([spikes[:, :4] @ self.O.value[:4], jax.nn.relu(self.v.value[:, ::-2])], axis=1)


class Counting(ByHand):
    """Integer and boolean states, a branch, an inner loop, and a buffer that does not start empty."""

    states = ByHand.states | {"wait": ((6,), 0), "tired": ((6,), False), "past": ((3, 6), 0.25)}

    def update(self, x):
        drive = jnp.einsum("io,bi->bo", self.W.value, x) + self.past.value[:, -1] @ self.R.value
        drive = jax.lax.cond(bp.share["i"] % 4 == 0, lambda: 2 * drive, lambda: drive)
        drive = jax.lax.fori_loop(0, 3, lambda _, y: y + 0.1 * jnp.tanh(y), drive)
        spikes = self.fire(jnp.where(self.wait.value > 0, 0, drive), st.surrogates.FastSigmoid())
        self.wait.value = jnp.where(spikes > 0, 2, jnp.maximum(self.wait.value - 1, 0))
        self.past.value = jnp.roll(self.past.value, 1, axis=1).at[:, 0].set(spikes)
        output = self.tired.value.astype(jnp.float32) @ self.O.value + spikes @ self.O.value
        self.tired.value = (spikes > 0) & ~self.tired.value
        return output


class Ring(ByHand):
    """Two ring buffers: BrainPy's, and one with a pointer and a delay for each neuron."""

    states = ByHand.states | {"ring": ((4, 6), 0.0)}

    def __init__(self):
        super().__init__()
        self.line = bp.VarDelay(self.spike, entries={"late": 3.0}, method="rotation")
        self.pointer = bm.Variable(jnp.zeros((), jnp.int32))

    def reset_state(self, batch_size=1, **_):
        super().reset_state(batch_size)
        self.pointer.value = jnp.zeros((), jnp.int32)

    def update(self, x):
        spikes = self.fire(x @ self.W.value + self.line.at("late") @ self.R.value)
        self.line()
        self.ring.value = self.ring.value.at[:, self.pointer.value].set(spikes)
        late = self.ring.value[:, (self.pointer.value - np.array([0, 1, 2, 3, 1, 2])) % 4, np.arange(6)]
        self.pointer.value = (self.pointer.value + 1) % 4
        return late @ self.O.value


class Sparse(ByHand):
    """Synapses as lists of senders and receivers, a skip, and a first state that is trained."""

    def reset_state(self, batch_size=1, **_):
        super().reset_state(batch_size)
        self.v.value = self.v.value + self.O.value[:, 0]

    def update(self, x):
        sent = self.spike.value[:, np.array([0, 0, 3, 5, 2, 2])] * self.R.value[0]
        spikes = self.fire((x @ self.W.value).at[:, np.array([1, 4, 4, 0, 5, 1])].add(sent))
        return (spikes + jnp.tanh(spikes @ self.R.value)) @ self.O.value


class Convolutional(bp.DynamicalSystem):
    def __init__(self):
        super().__init__()
        self.into = dense(INPUTS, 72, 0.5)
        self.layers = bp.Sequential(
            bp.dnn.Conv2d(2, 4, 3, padding="SAME", w_initializer=weights(3, 3, 2, 4, mean=0.1)),
            bp.dyn.Lif((6, 6, 4), keep_size=True, **LIF),
            bp.dnn.MaxPool2d(2, 2, channel_axis=-1),
            bp.dnn.Conv2d(4, 2, 2, groups=2, padding=((1, 1), (1, 1)), w_initializer=weights(2, 2, 2, 2, mean=1)),
            bp.dyn.Lif((4, 4, 2), keep_size=True, **LIF),
            bp.dnn.AvgPool2d(2, 2, channel_axis=-1),
            bp.dnn.Flatten(),
            dense(8, 2),
        )

    def update(self, x):
        return self.layers(self.into(x).reshape(-1, 6, 6, 2))


def our_layers():
    hidden = st.Spiking(INPUTS, 6, recurrent=True, weights=np.asarray(weights(INPUTS, 6, scale=12.0)))
    return bp.Sequential(hidden, st.Readout(6, 2))


def _trained_tau():
    return bm.TrainVar(jnp.linspace(3.0, 9.0, 6))


NETWORKS = {
    "conductances": lambda: Projected(conductances),
    "presynaptic": lambda: Projected(presynaptic),
    "joined": Joined,
    "counting": Counting,
    "ring": Ring,
    "sparse": Sparse,
    "convolutional": Convolutional,
    "our layers": our_layers,
    "trained tau": chain(lambda: bp.dyn.Gif(6, tau=_trained_tau(), A2=-0.6, spk_fun=SPIKE), 1.0),
    "rk4": chain(lambda: bp.dyn.Izhikevich(6, method="rk4", spk_reset="hard", spk_fun=SPIKE), 3.0),
}


def in_plain_brainpy(net, inputs, weighting, dt=1.0):
    """The outputs, and by attribute path the gradient of their weighted sum."""
    trained = {path: x for path, x in st.networks.paths.variables(net).items() if isinstance(x, bm.TrainVar)}

    def score():
        for variable in net.vars().unique().values():
            variable.value = variable.value
        net.reset(inputs.shape[1])
        outputs = bm.for_loop(net.step_run, (np.arange(len(inputs)), inputs))
        return (outputs * weighting[..., : outputs.shape[-1]]).sum(), outputs

    # Without its optimiser, XLA makes one operation of i * dt - t_last, and BrainPy's refractory periods go wrong.
    options = None if dt == 1 else {"xla_backend_optimization_level": 3}
    with bm.environment(dt=dt):
        bp.share.save(fit=False)
        net.reset(inputs.shape[1])
        gradients, outputs = bm.jit(bm.grad(score, grad_vars=trained, has_aux=True), compiler_options=options)()
    return outputs, gradients
