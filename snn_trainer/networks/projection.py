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

from ..batch import as_floats
from ..cells import Parameter
from ..circuit.geometry import Geometry, Padding, Shape, Sides, within_groups
from ..circuit.terms import Convolution, Dense, Filter, Route
from ..errors import InputError, whole_number
from . import delays
from . import weights as shaping
from .delays import DelaySetting
from .part import Bounds, Part, batch_size_of
from .relays import Relay


class Projection(Part):
    """Weights from ``source``, which is "input" or a population, to the population ``target``.

    What a population sends reaches a later one in the same step, and itself or an earlier one in the next.

    Args:
        weights: initial values, (from, to), or (to, from, height, width) for a convolution. They are never rescaled.
        mask: bool, of the weights' shape; False where there is no connection.
        delay: in ms, on top of the above. A number, or an array with one for each source neuron, must be whole steps.
            A ``Parameter`` is learned, one for each source neuron.
        bits: the weights in effect are rounded to this many bits, sign included, in training too.
        port: which input of the target's cell is driven; its first by default.
        trained: False keeps the weights as they are.
        identity: True for no weights at all: each source neuron drives the target neuron in the same place.
        via: ``SumPool`` and ``Dropout`` layers that the signal passes through first.
        kernel, stride, padding, dilation: make it a convolution between images. Each is one number or (height, width),
            and ``padding`` may be "same".
        groups: splits a convolution's channels into groups that do not meet. The weights between them stay masked.

    Attributes:
        weights: those in effect: ``gain * W``, masked and rounded. Assigning sets ``W``, and ``gain`` to 1.
        W, gain: the variables. Calibration sets ``gain``, which is kept apart so that the optimiser's steps scale with
            it. A projection from a population to itself has none.
        delay: in ms. ``delays`` is the variable behind one that differs from neuron to neuron.
        lag: the steps that the order of the populations adds, 0 or 1.
        source_shape: of what comes, after ``via``.

    >>> import snn_trainer as st
    >>> net = st.Network(3, {"out": st.Population(2)}, [st.Projection("input", "out", delay=4.0)], "out")
    >>> net.projections[0].weights.shape, net.projections[0].delay
    ((3, 2), 4.0)
    """

    W: Any = None
    source_shape: Shape

    def __init__(
        self,
        source: str,
        target: str,
        *,
        weights: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        delay: DelaySetting = 0.0,
        bits: int | None = None,
        port: str | None = None,
        trained: bool = True,
        identity: bool = False,
        via: Sequence[Relay] | Relay = (),
        kernel: Sides | None = None,
        stride: Sides = 1,
        padding: Padding = 0,
        dilation: Sides = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        if not (isinstance(source, str) and isinstance(target, str)):
            raise InputError(f"A Projection joins two names, such as 'input' and 'motor', not {source!r}, {target!r}.")
        if kernel is None and (stride, padding, dilation, groups) != (1, 0, 1, 1):
            raise InputError("stride, padding, dilation and groups belong to a convolution. Give its size: kernel=3.")
        if identity and any(option is not None for option in (weights, mask, bits, kernel)):
            raise InputError("With identity=True there are no weights, so weights, mask, bits and kernel have no use.")
        self.source = source
        self.target = target
        self.port = port
        self.identity = bool(identity)
        self.trained = bool(trained) and not identity
        self.via = tuple(via) if isinstance(via, Sequence) else (via,)
        if not all(isinstance(relay, Relay) for relay in self.via):
            raise InputError(f"via takes st.SumPool and st.Dropout layers, not {via!r}.")
        self.kernel = None if kernel is None else Geometry.of(kernel, stride, padding, dilation)
        self.groups = whole_number("groups", groups)
        self.bits = shaping.checked_bits(bits)
        self.delay_setting: Any = delays.checked("delay", delay)
        self.lag = 0
        self.signs: np.ndarray | None = None
        self.gain: bm.Variable | None = None
        self.mask: bm.Variable | None = None
        self.delays: bm.Variable | None = None
        self.line: bm.Variable | None = None
        self.joined = False
        self._given = weights, mask
        self._on_edit: Callable[[], None] = _nothing
        self._seal("W", "source_shape")

    @property
    def weights(self) -> Any:
        self._check_attached()
        if self.identity:
            return None
        masked = self._masked(self.W.value)
        return shaping.quantised(masked if self.gain is None else self.gain.value * masked, self.bits)

    @weights.setter
    def weights(self, values: ArrayLike) -> None:
        self._edit("W", values)
        if self.gain is not None:
            self.gain.value = self._array(1.0)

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
        """Whether the weights are still those that were drawn, at a gain of 1."""
        return not self.identity and self._is_as_drawn(self.W) and (self.gain is None or float(self.gain.value) == 1)

    @property
    def learns_delays(self) -> bool:
        return isinstance(self.delays, bm.TrainVar)

    def mark_fresh(self) -> None:
        self._drawn[id(self.W)] = np.array(self.W.value)

    def prune(self, share: float) -> None:
        """Mask the smallest weights until this share of all is masked. They stay at zero through further training."""
        self._check_weighted()
        allowed = np.ones(self.W.shape, bool) if self.mask is None else np.asarray(self.mask.value)
        kept = within_groups(self.W.shape, self.groups)
        kept[kept] = shaping.largest(np.asarray(self.W.value)[kept], allowed[kept], share)
        self._edit("mask", kept)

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
        term = self.product("", self.weights if weights is None else weights, 0)
        if term.rest(1) is not None:
            raise InputError(f"A {type(term).__name__} has a state, which a network that rewrites update cannot keep.")
        return term(lambda ago: x, None, self._width)

    def reset_state(self, batch_size: int | bm.Mode = 1, **_: object) -> None:
        if self.line is not None:
            depth, _, width = self.line.shape
            self.line.value = jnp.zeros((depth, batch_size_of(batch_size), width), self._dtype)

    def bounds(self) -> list[Bounds]:
        found = [Bounds(self.delays, *delays.bounds(self.delay_setting))] if self.learns_delays else []
        if self.trained and self.signs is not None:
            found.append(Bounds(self.W, *shaping.between_signs(self.signs), is_sign=True))
        if self.trained and self.mask is not None:
            found.append(Bounds(self.W, *shaping.within_mask(self.mask.value)))
        return found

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
        if self.kernel is None:
            return Dense(source, weights, delay)
        image: Any = self.source_shape
        return Convolution(source, weights, image, *self.kernel[1:], delay, self.groups)

    # How a network or a layer builds it.

    def attach(self, source: Shape, target: Shape, prefix: str = "", on_edit: Callable[[], None] | None = None) -> None:
        """Make the variables. A layer gives ``prefix`` for messages, and hears of new variables by ``on_edit``."""
        self._prefix = prefix
        self._width = math.prod(target)
        self._set(source_shape=source)
        if isinstance(self.delay_setting, Parameter):
            self._set(delays=self._variable((math.prod(source),), self.delay_setting.trained))
        if not self.identity:
            self._make_weights(self._weights_shape(source, target))
        elif math.prod(source) != self._width:
            raise InputError(f"With identity=True, source and target must be as large, not {source} and {target}.")
        self._on_edit = on_edit or self._on_edit

    def place(self, source: str, target: str, port: str, lag: int, via: tuple[Relay, ...]) -> None:
        """Take its place in a network, for good."""
        self._set(source=source, target=target, port=port, lag=lag, via=via, joined=True)
        self._given = None, None

    def prepare(self, dt: float, dtype: np.dtype, signs: np.ndarray | None) -> None:
        """Take the network's step and type, and the signs of the source's neurons or channels."""
        self._dt = dt
        self._widen(dtype)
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

    def draw_weights(self, rng: np.random.Generator) -> None:
        if self.identity:
            return
        shape = self.W.shape
        if self.source == self.target and shape == (self._width, self._width):
            values = shaping.orthogonal(rng, self._width)
        else:
            values = shaping.uniform(rng, shape[0] if self.kernel is None else math.prod(shape[1:]), shape)
        self._redraw(self.W, self._masked_by_hand(shaping.balanced(values, self.signs)))
        shaping.check_signs(f"{self._prefix}weights", np.asarray(self.W.value), self.signs)

    def draw_delays(self, rng: np.random.Generator) -> None:
        if self.delays is not None:
            self._redraw(self.delays, self.delay_setting.draw(f"{self._prefix}delay", self.delays.size, rng))  # type: ignore[union-attr]

    def __repr__(self) -> str:
        return f"Projection({self.source!r}, {self.target!r})"

    def _edit(self, name: str, value: Any) -> bool:
        if name in ("W", "mask", "gain", "bits"):
            self._check_weighted()
        if name == "W":
            label = f"{self._prefix}weights"
            values = self._masked_by_hand(shaping.checked(label, value, self.W.shape))
            shaping.check_signs(label, values, self.signs)
            self._give(self.W, values)
        elif name == "gain" and self.gain is not None:
            gain = shaping.checked("gain", value, ())
            if gain < 0 and self.signs is not None:
                raise InputError(f"A gain of {gain} would turn the signs of Dale's law round.")
            self.gain.value = self._array(gain)
        elif name == "delays" and self.delays is not None:
            self.delay = value
        elif name == "mask":
            self._set_mask(value)
        elif name == "bits":
            self._set(bits=shaping.checked_bits(value))
        else:
            return False
        self._on_edit()
        return True

    def _make_weights(self, shape: Shape) -> None:
        shaping.check_room(shape)
        self._set(W=self._variable(shape, self.trained), mask=None)
        if self.source != self.target:
            self._set(gain=bm.Variable(self._array(1.0)))
        weights, mask = self._given
        self._edit("mask", mask)
        if weights is not None:
            self._edit("W", weights)

    def _set_mask(self, mask: ArrayLike) -> None:
        if mask is None and self.groups == 1:
            self._set(mask=None)
            return
        given = True if mask is None else shaping.checked_mask(f"{self._prefix}mask", mask, self.W.shape)
        mask = jax.device_put(given & within_groups(self.W.shape, self.groups))
        if self.mask is None:
            self._set(mask=bm.Variable(mask))
        else:
            self.mask.value = mask
        masked = self._masked_by_hand(np.asarray(self.W.value))
        self._redraw(self.W, masked)
        self.W.value = self._array(masked)

    def _is_as_drawn(self, variable: bm.Variable) -> bool:
        """Weights that a mask holds at zero do not count."""
        if variable is not self.W or id(variable) not in self._drawn:
            return super()._is_as_drawn(variable)
        present, drawn = np.asarray(variable.value), self._drawn[id(variable)]
        return np.array_equal(self._masked_by_hand(present), self._masked_by_hand(drawn))

    def _masked(self, weights: jax.Array) -> jax.Array:
        return weights if self.mask is None else jnp.where(self.mask.value, weights, 0)

    def _masked_by_hand(self, weights: np.ndarray) -> np.ndarray:
        """In NumPy, which compiles nothing."""
        return weights if self.mask is None else np.where(np.asarray(self.mask.value), weights, 0)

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
        if len(source) != 3:
            raise InputError(
                f"A convolution takes images (channels, height, width), but its source is {source[0]} wide."
            )
        image = self.kernel.result(source, target[0])
        if target != image:
            raise InputError(f"This convolution turns {source} into {image}, so that must be the target, not {target}.")
        return target[0], source[0], *self.kernel.size

    def _signs_of_weights(self, signs: np.ndarray) -> np.ndarray:
        each = np.repeat(signs, math.prod(self.source_shape) // len(signs))
        if self.kernel is None:
            return each[:, None]
        by_channel = each.reshape(self.source_shape[0], -1)
        if (by_channel != by_channel[:, :1]).any():
            raise InputError("Under Dale's law, each channel that a convolution reads must be of one sign.")
        return by_channel[None, :, :1, None]

    def _check_attached(self) -> None:
        if "source_shape" not in vars(self):
            raise InputError(f"{self!r} has no weights until it is part of a Network. Give them to its constructor.")

    def _check_weighted(self) -> None:
        self._check_attached()
        if self.identity:
            raise InputError(f"{self!r} has identity=True, and so no weights.")


def _nothing() -> None:
    pass
