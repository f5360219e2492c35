"""The layers that hold neurons: each is a population together with the projections into it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import brainpy.math as bm
import jax
import numpy as np
from numpy.typing import ArrayLike

from ..cells import Cell, Leaky, Parameter
from ..cells.builtin import Setting
from ..circuit import geometry
from ..circuit.core import INPUT
from ..circuit.geometry import Geometry, Padding, Shape, Sides
from ..errors import InputError, whole_number
from . import delays
from . import weights as shaping
from .delays import DelaySetting
from .norm import BatchNorm
from .part import Bounds
from .population import Population
from .projection import Projection

_OWN = "layer"  # A layer's name for itself, until a Stack gives it one.

# A layer's attributes that belong to one of its projections: the input's (0), or the recurrent one (1).
_SHOWN = {
    "W": (0, "W"),
    "gain": (0, "gain"),
    "mask": (0, "mask"),
    "bits": (0, "bits"),
    "senders": (0, "senders"),
    "receivers": (0, "receivers"),
    "delays": (0, "delays"),
    "line": (0, "line"),
    "norm": (0, "norm"),
    "V": (1, "W"),
    "recurrent_mask": (1, "mask"),
    "recurrent_senders": (1, "senders"),
    "recurrent_receivers": (1, "receivers"),
    "recurrent_delays": (1, "delays"),
    "recurrent_line": (1, "line"),
}


class Layer(Population):
    """Attributes:

    weights, recurrent_weights: those in effect, (from, to). Read and assign these rather than the variables.
    W, gain, V, bias: the variables: ``weights = gain * W``, and ``V`` is None without recurrence.
    delay, recurrent_delay: in ms.
    norm: the ``BatchNorm`` on its input weights, or None.
    projections: the one from the layer's input and, if it is recurrent, the one from itself.
    """

    W: bm.Variable
    V: bm.Variable | None
    gain: bm.Variable
    mask: bm.Variable | None
    recurrent_mask: bm.Variable | None
    bits: int | None
    norm: BatchNorm | None
    inputs: int
    projections: tuple[Projection, ...] = ()

    def _connect(self, inputs: Shape, **options: Any) -> None:
        """Make the projection from the input or, the second time, the recurrent one."""
        is_first = not self.projections
        name = "W" if is_first else "V"
        delay = delays.checked("delay" if is_first else "recurrent_delay", options.pop("delay"))
        if isinstance(delay, Parameter) and "delay" in self.frozen:
            delay = replace(delay, trained=False)
        projection = Projection(
            INPUT if is_first else _OWN, _OWN, trained=name not in self.frozen, delay=delay, **options
        )
        projection.attach(inputs, self.shape, "" if is_first else "recurrent_", self._show_projections)
        self._set(projections=(*self.projections, projection))

    def _finish(self) -> None:
        self._set(inputs=math.prod(self.projections[0].source_shape))
        # NumPy's global generator, because bm.random.seed seeds it too. A Stack draws again from its own seed.
        self._seed = np.random.randint(2**31)
        for index, projection in enumerate(self.projections):
            projection.wire(np.random.default_rng([self._seed, index]))
        self._prepare_alone(self.built_dt)
        self._seal(*self._cell_settings())

    @property
    def weights(self) -> jax.Array:
        return self.projections[0].weights

    @weights.setter
    def weights(self, values: ArrayLike) -> None:
        self.projections[0].weights = values

    @property
    def recurrent_weights(self) -> jax.Array | None:
        return None if self.V is None else self.projections[1].weights

    @recurrent_weights.setter
    def recurrent_weights(self, values: ArrayLike) -> None:
        self._recurrence("recurrent_weights").weights = values

    @property
    def delay(self) -> Any:
        return self.projections[0].delay

    @delay.setter
    def delay(self, delay: DelaySetting) -> None:
        self.projections[0].delay = delay

    @property
    def recurrent_delay(self) -> Any:
        return None if self.V is None else self.projections[1].delay

    @recurrent_delay.setter
    def recurrent_delay(self, delay: DelaySetting) -> None:
        self._recurrence("recurrent_delay").delay = delay

    def update(self, x: ArrayLike) -> jax.Array:
        """One step, from (B, inputs) to (B, size), for use inside any BrainPy network."""
        dt = self.built_dt if self.joined else self._ambient_dt()
        current = self.projections[0].update(x, self.weights)
        if self.V is not None:
            current += self.projections[1].update(self.spike.value, self.recurrent_weights)
        return self._advance([current], dt)

    def prune(self, share: float) -> None:
        """Mask the smallest weights, of ``W`` and of ``V``, until this share of each is masked."""
        for projection in self.projections:
            projection.prune(share)

    def reset_state(self, batch_size: int | bm.Mode = 1, **_: object) -> None:
        super().reset_state(batch_size)
        for projection in self.projections:
            projection.reset_state(batch_size)

    def revision(self) -> Any:
        return super().revision(), [projection.revision() for projection in self.projections]

    def bounds(self) -> list[Bounds]:
        return [*super().bounds(), *(bounds for projection in self.projections for bounds in projection.bounds())]

    def adopt_dt(self, dt: float) -> None:
        if self.joined:
            return
        if dt != self.built_dt:
            self._prepare_alone(dt)
        for projection in self.projections:
            projection.check_delay()

    def _prepare_alone(self, dt: float) -> None:
        self.prepare(dt, self._dtype)
        for projection, signs in zip(self.projections, (None, self.signs), strict=False):
            projection.prepare(dt, self._dtype, signs)
        self.draw(np.random.default_rng(self._seed), self.projections)

    def _ambient_dt(self) -> float:
        """BrainPy's step. Outside a Stack the layer follows it, but what was counted in steps cannot."""
        dt = float(bm.get_dt())
        if not math.isclose(dt, self.built_dt, rel_tol=1e-6):
            problem = (
                f"{self!r} was built at dt={self.built_dt:g} ms but runs at dt={dt:g} ms, which its {{}} do not suit. "
                f"Build and run it inside `with bm.training_environment(dt=...):`, or give your network a dt attribute."
            )
            if any(projection.line is not None for projection in self.projections):
                raise InputError(problem.format("delays"))
            starts = [[spec.initial for spec in self.cell.parameters(step).values()] for step in (dt, self.built_dt)]
            if not all(map(np.array_equal, *starts)):
                raise InputError(problem.format("default time constants"))
        return dt

    def _show_projections(self) -> None:
        """BrainPy and checkpoints name a variable by the attribute that holds it, and these are the layer's."""
        projections = dict(enumerate(self.projections))
        self._set(**{name: getattr(projections.get(index), own, None) for name, (index, own) in _SHOWN.items()})

    def _recurrence(self, name: str) -> Projection:
        if self.V is None:
            raise InputError(f"{name} needs a layer that was built with recurrent=True.")
        return self.projections[1]

    def _edit(self, name: str, value: Any) -> bool:
        if name == "bits":
            for projection in self.projections:
                projection.bits = value
        elif name in _SHOWN:
            index, own = _SHOWN[name]
            setattr(self._recurrence(name) if index else self.projections[0], own, value)
        else:
            return super()._edit(name, value)
        return True

    def _repr(self, *details: object) -> str:
        norm = [] if self.norm is None else ["batch norm"]
        return f"{type(self).__name__}({', '.join(map(str, [*details, *norm]))})"


class Spiking(Layer):
    """Spiking neurons, driven by ``x @ weights + bias`` and, if recurrent, by their own last spikes through ``V``.

    Args:
        inputs, size: the number of input channels, and of neurons.
        cell: the neuron's equations; ``AdLIF()`` by default.
        recurrent: whether the neurons connect to each other.
        excitatory: turns Dale's law on. This share of the neurons, the first ones, only excite and the others only
            inhibit: each other, and in a ``Stack`` the next layer too.
        connect, recurrent_connect: make those weights sparse, as for a ``Projection``: 0.1 joins a tenth of the pairs.
        mask, recurrent_mask: bool (from, to), False where there is no connection.
        self_connections: False keeps the diagonal of ``V`` at zero.
        frozen: what is not trained, among "W", "V", "bias", "delay" and the cell's parameters.
        noise: the standard deviation of Gaussian noise on the current at each step, in training or on request.
        weights, recurrent_weights, bias: initial values, (from, to), dense or SciPy's sparse. They are never rescaled.
        delay, recurrent_delay: in ms. A ``Parameter`` is learned, one for each source neuron.
        bits: the weights in effect are rounded to this many bits, in training too.
        norm: "batch" standardises ``x @ weights`` for each neuron, before the bias and the recurrence are added.

    >>> import snn_trainer as st
    >>> layer = st.Spiking(3, 8, st.LIF(), recurrent=True, self_connections=False)
    >>> layer.weights.shape, bool(np.diag(layer.recurrent_weights).any())
    ((3, 8), False)
    """

    spiking = True

    def __init__(
        self,
        inputs: int,
        size: int,
        cell: Cell | None = None,
        *,
        recurrent: bool = False,
        excitatory: float | None = None,
        connect: Any = None,
        recurrent_connect: Any = None,
        mask: ArrayLike | None = None,
        recurrent_mask: ArrayLike | None = None,
        self_connections: bool = True,
        frozen: Collection[str] | str = (),
        noise: float = 0.0,
        weights: ArrayLike | None = None,
        recurrent_weights: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        delay: DelaySetting = 0.0,
        recurrent_delay: DelaySetting | None = None,
        bits: int | None = None,
        norm: str | None = None,
    ) -> None:
        inputs = whole_number("inputs", inputs)
        size = whole_number("size", size)
        if recurrent not in (False, True):
            raise InputError(f"recurrent is True or False, not {recurrent!r}. recurrent_connect makes it sparse.")
        asked = [x is not None for x in (recurrent_connect, recurrent_mask, recurrent_weights, recurrent_delay)]
        if not recurrent and (any(asked) or not self_connections):
            raise InputError(
                "recurrent_connect, recurrent_mask, recurrent_weights, recurrent_delay and self_connections need "
                "recurrent=True."
            )
        shaping.check_room((inputs, size), connect, weights)
        shaping.check_room((size * recurrent, size), recurrent_connect, recurrent_weights)
        self._also_frozen = ("W", "V", "delay") if recurrent else ("W", "delay")
        super().__init__(size, cell, excitatory=excitatory, noise=noise, frozen=frozen, bias=bias)
        self._connect((inputs,), weights=weights, connect=connect, mask=mask, delay=delay, bits=bits, norm=norm)
        if recurrent:
            wiring = {"connect": recurrent_connect, "mask": recurrent_mask, "self_connections": self_connections}
            delay = 0.0 if recurrent_delay is None else recurrent_delay
            self._connect((size,), weights=recurrent_weights, delay=delay, bits=bits, **wiring)
        self._finish()

    def __repr__(self) -> str:
        return self._repr(self.inputs, self.size, type(self.cell).__name__, *([] if self.V is None else ["recurrent"]))


class Readout(Layer):
    """Leaky integrators, ``v ← κ v + (1 - κ) (x @ weights + bias)``, whose voltages are the network's outputs.

    Args:
        inputs, size: the number of input channels, and of outputs.
        tau: the time constant in ms, from which training starts; 5 steps by default. With 0 the layer is linear.
        cell: other equations, in place of ``tau``.
        connect, mask, frozen, weights, bias, delay, bits, norm: as for ``Spiking``.

    >>> import snn_trainer as st
    >>> st.Readout(8, 2, tau=20.0).tau.tolist()
    [20.0, 20.0]
    """

    spiking = False
    _also_frozen = ("W", "delay")

    def __init__(
        self,
        inputs: int,
        size: int,
        *,
        tau: Setting | None = None,
        cell: Cell | None = None,
        connect: Any = None,
        mask: ArrayLike | None = None,
        frozen: Collection[str] | str = (),
        weights: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        delay: DelaySetting = 0.0,
        bits: int | None = None,
        norm: str | None = None,
    ) -> None:
        if cell is not None and tau is not None:
            raise InputError("Give a Readout either tau or a cell, not both.")
        inputs = whole_number("inputs", inputs)
        super().__init__(whole_number("size", size), Leaky(tau=tau) if cell is None else cell, frozen=frozen, bias=bias)
        self._connect((inputs,), weights=weights, connect=connect, mask=mask, delay=delay, bits=bits, norm=norm)
        self._finish()

    def __repr__(self) -> str:
        return self._repr(self.inputs, self.size)


class Conv(Layer):
    """Neurons in an image, driven by a convolution: a cross-correlation, as in PyTorch and NIR.

    Images come and go flat, in the order (channel, y, x). A channel's neurons share their bias and cell parameters.

    Args:
        inputs: the (channels, height, width) that come; or (channels, length), for a convolution in one dimension.
        channels: the number that go. ``shape`` is the whole image, and ``size`` its number of neurons.
        kernel, stride, padding, dilation: each one number or (height, width). ``padding`` may be "same" and, in one
            dimension, (before, after).
        cell: the neuron's equations; ``AdLIF()`` by default.
        weights, mask: of shape (to, from, height, width), or (to, from, length).
        excitatory, frozen, noise, bias, delay, bits, norm: as for ``Spiking``. Dale's law and the norm go by channel.

    >>> import snn_trainer as st
    >>> layer = st.Conv((2, 34, 34), 16, 5, stride=2, cell=st.LIF())
    >>> layer.shape, layer.size, layer.weights.shape
    ((16, 15, 15), 3600, (16, 2, 5, 5))
    >>> st.Conv((8, 200), 16, 5).shape
    (16, 196)
    """

    _also_frozen = ("W", "delay")

    def __init__(
        self,
        inputs: Sequence[int],
        channels: int,
        kernel: Sides,
        *,
        stride: Sides = 1,
        padding: Padding = 0,
        dilation: Sides = 1,
        cell: Cell | None = None,
        excitatory: float | None = None,
        mask: ArrayLike | None = None,
        frozen: Collection[str] | str = (),
        noise: float = 0.0,
        weights: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        delay: DelaySetting = 0.0,
        bits: int | None = None,
        norm: str | None = None,
    ) -> None:
        image = geometry.checked_image("inputs", inputs)
        window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        sliding = Geometry.of(kernel, stride, padding, dilation, axes=len(image) - 1)
        shape = sliding.result(image, whole_number("channels", channels))
        super().__init__(shape, cell, excitatory=excitatory, noise=noise, frozen=frozen, bias=bias)
        self._connect(image, weights=weights, mask=mask, delay=delay, bits=bits, norm=norm, **window)
        self._finish()

    def __repr__(self) -> str:
        return self._repr(
            self.projections[0].source_shape, *self.W.shape[:1], self.W.shape[2:], type(self.cell).__name__
        )
