"""Weights from the input or a population to a population."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from ..batch import as_floats
from ..cells import Parameter
from ..circuit.geometry import Geometry, Padding, Shape, Sides, as_image
from ..circuit.terms import Convolution, Dense, Filter, Route, Sparse, Term
from ..errors import InputError, one_of
from ..plasticity import Plasticity
from . import delays
from . import weights as shaping
from .delays import DelaySetting
from .learning import LearningSynapses
from .norm import BatchNorm
from .part import Bounds, FixedList, batch_size_of
from .relays import Relay


class Projection(LearningSynapses):
    """Weights from ``source``, which is "input" or a population, to the population ``target``.

    What a population sends reaches a later one in the same step, and itself or an earlier one in the next.

    Args:
        weights: initial values, which are never rescaled: one number, (from, to), or for a convolution (to, from,
            height, width) or (to, from, length). A SciPy sparse array makes it sparse, with a synapse for each entry.
        connect: makes the projection sparse. The chance that a pair is joined, drawn from the network's seed; a
            connector of ``bp.conn``; or a (from, to) array that is not zero where there is a synapse.
        mask: bool, of the weights' shape; False where there is no connection.
        self_connections: False lets no neuron of a population that projects to itself reach itself.
        plasticity: a rule such as ``STDP``, by which each trial's own copy of the weights changes as it runs.
        delay: in ms, on top of the above. A number, or an array with one for each source neuron, must be whole steps.
            A ``Parameter`` is learned, one for each source neuron.
        bits: the weights in effect are rounded to this many bits, sign included, in training too.
        port: which input of the target's cell is driven; its first by default.
        trained: False keeps the weights as they are.
        identity: True for no weights at all: each source neuron drives the target neuron in the same place.
        norm: "batch" standardises what the weights deliver to each channel of the target. See ``BatchNorm``.
        via: pools and ``Dropout`` layers that the signal passes through first.
        kernel, stride, padding, dilation: make it a convolution between images or rows. Each is one number or (height,
            width), and ``padding`` may be "same".
        groups: splits a convolution's channels into groups that do not meet. The weights between them stay masked.

    Attributes:
        weights: those in effect: ``gain * W``, masked and rounded. Assigning sets ``W``, and ``gain`` to 1.
            For a sparse projection they are a ``scipy.sparse.csr_array``; in a hook, one value a synapse.
        plasticity: the rule, whose parameters are read and assigned by name: ``projection.plasticity.potentiation``.
        senders, receivers: the variables that hold the ends of each synapse of a sparse projection.
        W, gain: the variables. Calibration sets ``gain``, which is kept apart so that the optimiser's steps scale with
            it. A projection from a population to itself has none.
        delay: in ms. ``delays`` is the variable behind one that differs from neuron to neuron.
        norm: its ``BatchNorm``, or None. ``weights`` are those before it.
        lag: the steps that the order of the populations adds, 0 or 1.
        source_shape: of what comes, after ``via``.

    >>> import snn_trainer as st
    >>> net = st.Network(3, {"out": st.Population(2)}, [st.Projection("input", "out", delay=4.0)], "out")
    >>> net.projections[0].weights.shape, net.projections[0].delay
    ((3, 2), 4.0)
    """

    source_shape: Shape

    def __init__(
        self,
        source: str,
        target: str,
        *,
        weights: Any = None,
        connect: Any = None,
        mask: ArrayLike | None = None,
        self_connections: bool = True,
        plasticity: Plasticity | None = None,
        delay: DelaySetting = 0.0,
        bits: int | None = None,
        port: str | None = None,
        trained: bool = True,
        identity: bool = False,
        norm: str | None = None,
        via: Sequence[Relay] | Relay = (),
        kernel: Sides | None = None,
        stride: Sides = 1,
        padding: Padding = 0,
        dilation: Sides = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(weights, connect, mask, self_connections, bits, trained, identity, groups)
        if not (isinstance(source, str) and isinstance(target, str)):
            raise InputError(f"A Projection joins two names, such as 'input' and 'motor', not {source!r}, {target!r}.")
        if kernel is None and (stride, padding, dilation, groups) != (1, 0, 1, 1):
            raise InputError("stride, padding, dilation and groups belong to a convolution. Give its size: kernel=3.")
        if identity and any(option is not None for option in (weights, connect, mask, bits, kernel)):
            raise InputError(
                "With identity=True there are no weights, so weights, connect, mask, bits and kernel have no use."
            )
        if self.is_sparse and kernel is not None:
            raise InputError("A convolution cannot be sparse. Give it a mask, or leave out kernel.")
        if plasticity is not None and (identity or kernel is not None or bits is not None):
            raise InputError(
                "A rule changes a matrix or a list of synapses. It does not go with identity, kernel or bits."
            )
        one_of("norm", norm, (None, "batch"))
        if norm is not None and (identity or plasticity is not None):
            raise InputError("A norm is folded into fixed weights. It does not go with identity or plasticity.")
        self._take_rule(plasticity)
        self._has_norm = norm is not None
        self.norm: BatchNorm | None = None
        if not self_connections and (source != target or identity or kernel is not None):
            raise InputError("self_connections=False is for a matrix from a population to itself.")
        self.source = source
        self.target = target
        self.port = port
        self.via = tuple(via) if isinstance(via, Sequence) else (via,)
        if not all(isinstance(relay, Relay) for relay in self.via):
            raise InputError(f"via takes pools and st.Dropout layers, not {via!r}.")
        self._relays = FixedList(self.via)  # Where BrainPy finds them, to reset those with a state.
        self._window: Any = kernel, stride, padding, dilation
        self.kernel = None if kernel is None else Geometry.of(kernel, stride, padding, dilation)
        self.delay_setting: Any = delays.checked("delay", delay)
        self.lag = 0
        self.delays: bm.Variable | None = None
        self.line: bm.Variable | None = None
        self.joined = False
        self._seal("W", "source_shape")

    @property
    def delay(self) -> Any:
        return self.delay_setting if self.delays is None else self.delays.value

    @delay.setter
    def delay(self, delay: DelaySetting) -> None:
        self._check_attached()
        name = f"{self._prefix}delay"
        if self.delays is not None and not isinstance(delay, Parameter):
            values = shaping.checked_each(name, delay, self.delays.shape)
            low, high = delays.bounds(self.delay_setting)
            if values.min() < np.float32(low) - 1e-6 or values.max() > np.float32(high) + 1e-6:
                raise InputError(f"{name} must stay within the {low:g} to {high:g} ms that it was built for.")
            self._give(self.delays, values)
            return
        setting = delays.checked(name, delay)
        if isinstance(setting, Parameter):
            raise InputError(f"Whether {name} is learned, or differs by neuron, is fixed when the network is built.")
        if self.joined:
            delays.whole_steps(name, setting, self._dt)
        delays.taps(setting, self._dt)
        self._set(delay_setting=setting)
        self._make_line()

    @property
    def is_fresh(self) -> bool:
        return super().is_fresh and (self.norm is None or self.norm.is_fresh)

    @property
    def learns_delays(self) -> bool:
        return isinstance(self.delays, bm.TrainVar)

    def round_delays(self) -> None:
        """Set each learned delay to the nearest whole step within its bounds."""
        if self.delays is not None:
            low, high = np.array(delays.bounds(self.delay_setting)) / self._dt
            steps = np.round(np.asarray(self.delays.value) / self._dt)
            self._give(self.delays, self._dt * np.clip(steps, np.ceil(low - 1e-6), np.floor(high + 1e-6)))

    def update(self, x: ArrayLike, weights: jax.Array | None = None) -> jax.Array:
        """One step, from (B, from) values that have passed ``via`` to (B, to) currents. A layer gives its weights."""
        x = as_floats(bm.as_jax(x)).astype(self._dtype)
        if x.shape[1:] == self.source_shape:
            x = x.reshape(len(x), -1)
        if self.line is not None:
            line = self.line.value
            self.line.value = jnp.concatenate([x[None], line[:-1]])
            spread = self.spread("", getattr(bp.share.load("progress", False), "value", 1.0))
            sent = [x, *line]
            x = sent[self.fixed_steps()] if spread is None else spread(sent.__getitem__, None, x.shape[1])
        if self.norm is not None and bp.share.load("fit", False):
            raise InputError(
                "Batch norm is trained on all the steps of a batch at once, and a network that rewrites update takes "
                "one at a time. Train it as a plain Stack or Network, or use bp.dnn's batch norm in your own step."
            )
        term = self.product("", self.folded(self.values if weights is None or issparse(weights) else weights), 0)
        if term.rest(1) is not None or self.plasticity_rule is not None:
            raise InputError(
                f"A {type(self.plasticity_rule or term).__name__} has a state, which a network that rewrites "
                "update cannot keep."
            )
        current = term(lambda ago: x, None, self._width)
        return current if self.norm is None else current + self.shifts()

    def reset_state(self, batch_size: int | bm.Mode = 1, **_: object) -> None:
        if self.line is not None:
            depth, _, width = self.line.shape
            self.line.value = jnp.zeros((depth, batch_size_of(batch_size), width), self._dtype)

    def bounds(self) -> list[Bounds]:
        own = [Bounds(self.delays, *delays.bounds(self.delay_setting), is_range=True)] if self.learns_delays else []
        if self.norm is not None and self.trained and self.signs is not None:
            own.append(Bounds(self.norm.scale, 0.0, np.inf))
        return own + super().bounds()

    # What a circuit is made of.

    def fixed_steps(self) -> int:
        """The delay that all source neurons share."""
        if self.delays is not None:
            return 0
        return int(delays.whole_steps(f"{self._prefix}delay", self.delay_setting, self._dt))

    def spread(self, source: str, progress: ArrayLike) -> Any:
        """The Filter that gives each source neuron its own delay, if it has one."""
        if self.delays is None:
            return None
        taps = delays.taps(self.delay_setting, self._dt)
        steps = self.delays.value / self._dt
        return Filter(source, delays.kernel(steps, taps, progress if self.learns_delays else 1.0), taps.start)

    def product(self, source: str, weights: jax.Array, delay: int) -> Any:
        if self.identity:
            return Route.whole(source, self._width, delay)
        if self.senders is not None and self.receivers is not None:
            return Sparse(source, weights, self.senders.value, self.receivers.value, delay)
        if self.kernel is None:
            return Dense(source, weights, delay)
        kernels = weights[:, :, None] if weights.ndim == 3 else weights
        return Convolution(source, kernels, as_image(self.source_shape), *self.kernel[1:], delay, self.groups)

    @property
    def folds_norm(self) -> bool:
        """Whether evaluation folds its norm into the weights. Rounded ones would lose their few levels."""
        return self.norm is not None and not self.bits

    def folded(self, weights: jax.Array) -> jax.Array:
        """The weights times the factors of the norm, if there is one, by its running statistics."""
        if self.norm is None:
            return weights
        if self.kernel is not None:
            return weights * jnp.expand_dims(self.norm.affine()[0], range(1, weights.ndim))
        return weights * (self.factors() if self.receivers is None else self.factors()[self.receivers.value])

    def factors(self) -> jax.Array:
        """By which the norm multiplies what each target neuron receives, by its running statistics."""
        assert self.norm is not None
        return jnp.repeat(self.norm.affine()[0], self._width // self.norm.scale.size)

    def shifts(self) -> jax.Array:
        """What the norm adds to each target neuron's bias, by its running statistics."""
        assert self.norm is not None
        return jnp.repeat(self.norm.affine()[1], self._width // self.norm.scale.size)

    def term(self, source: str, delay: int, sparse_below: float, folds_norm: bool) -> Term:
        """Its ``product``, which is a list of synapses too where a mask leaves less than that share of a matrix."""
        weights = self.folded(self.values) if folds_norm else self.values
        term = self.product(source, weights, delay)
        is_plain = type(term) is Dense and term.weights is weights and self.plasticity_rule is None
        if is_plain and (wiring := self.unmasked(sparse_below)):
            senders, receivers = map(jnp.asarray, wiring)
            return Sparse(term.source, weights[tuple(wiring)], senders, receivers, term.delay)
        return term

    # How a network or a layer builds it.

    def attach(self, source: Shape, target: Shape, prefix: str = "", on_edit: Callable[[], None] | None = None) -> None:
        """Make the variables. A layer gives ``prefix`` for messages, and hears of new variables by ``on_edit``."""
        self._prefix = prefix
        self._width = math.prod(target)
        self._set(source_shape=source)
        if isinstance(self.delay_setting, Parameter):
            self._set(delays=self._variable((math.prod(source),), self.delay_setting.trained))
        if self._has_norm:
            self._set(norm=BatchNorm(target[0], self.trained))
        if self.kernel is not None and len(source) == 2:
            self._set(kernel=Geometry.of(*self._window, axes=1))  # type: ignore[misc]
        if not self.identity:
            self._make_weights(self._weights_shape(source, target))
        elif math.prod(source) != self._width:
            raise InputError(f"With identity=True, source and target must be as large, not {source} and {target}.")
        self._on_edit = on_edit or self._on_edit

    def place(self, source: str, target: str, port: str, lag: int, via: tuple[Relay, ...]) -> None:
        """Take its place in a network, for good."""
        self._set(source=source, target=target, port=port, lag=lag, via=via, joined=True)
        self._given = None, None, None

    def prepare(self, dt: float, dtype: np.dtype, signs: np.ndarray | None) -> None:
        """Take the network's step and type, and the signs of the source's neurons or channels."""
        self._dt = dt
        for part in filter(None, (self, self.norm)):
            part._widen(dtype)
        if self.identity and signs is not None and (signs <= 0).any():
            raise InputError(
                "With identity=True every source neuron excites. Under Dale's law, give the target the source's signs."
            )
        if signs is not None:
            signs = self._signs_of_weights(signs)
            signs.flags.writeable = False
        self._set(signs=signs)
        self._make_line()

    def check_delay(self) -> None:
        setting = self.delay_setting
        if not isinstance(setting, Parameter):
            self.fixed_steps()
        elif not setting.trained and not isinstance(setting.initial, tuple):
            delays.whole_steps(f"{self._prefix}delay", setting.initial, self._dt)

    def draw_delays(self, rng: np.random.Generator) -> None:
        if self.delays is not None:
            self._redraw(self.delays, self.delay_setting.draw(f"{self._prefix}delay", self.delays.size, rng))  # type: ignore[union-attr]

    def __repr__(self) -> str:
        return f"Projection({self.source!r}, {self.target!r})"

    def _edit(self, name: str, value: Any) -> bool:
        if name != "delays" or self.delays is None:
            return super()._edit(name, value)
        self.delay = value
        return True

    def _make_line(self) -> None:
        """What stepping by ``update`` remembers of the source: row k was sent k + 1 steps ago."""
        depth = delays.taps(self.delay_setting, self._dt)[-1]
        empty = np.zeros((depth, 1, math.prod(self.source_shape)))
        if depth == 0:
            self._set(line=None)
        elif self.line is None:
            self._set(line=bm.Variable(self._array(empty), batch_axis=1))
        else:
            self.line.restore_value(self._array(empty))
        self._on_edit()

    def _weights_shape(self, source: Shape, target: Shape) -> Shape:
        if self.kernel is None:
            return math.prod(source), math.prod(target)
        if len(source) == 1:
            raise InputError(
                f"A convolution takes images (channels, height, width), or (channels, length), but its source is "
                f"{source[0]} wide."
            )
        image = self.kernel.result(source, target[0])
        if target != image:
            raise InputError(f"This convolution turns {source} into {image}, so that must be the target, not {target}.")
        return target[0], source[0], *self.kernel.size[1 - len(source) :]

    def _signs_of_weights(self, signs: np.ndarray) -> np.ndarray:
        each = np.repeat(signs, math.prod(self.source_shape) // len(signs))
        if self.kernel is None:
            return each[:, None]
        by_channel = each.reshape(self.source_shape[0], -1)
        if (by_channel != by_channel[:, :1]).any():
            raise InputError("Under Dale's law, each channel that a convolution reads must be of one sign.")
        return by_channel[:, 0].reshape(1, -1, *[1] * (len(self.source_shape) - 1))
