"""Neurons that share a cell."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from ..backends.circuit import Block, Port
from ..cells import AdLIF, Cell, Parameter
from ..errors import InputError, one_of, positive
from . import images, weights
from .blocks import CellStep
from .part import Part, Range, batch_size_of
from .projection import Projection


class Population(Part):
    """Neurons of one kind, for a ``Network``. Each is driven by its bias and by the projections that end here.

    Args:
        size: the number of neurons, or an image's (channels, height, width). The neurons of a channel share their bias
            and their parameters, except those that are given with one value a neuron.
        cell: the neuron's equations; ``AdLIF()`` by default. ``Leaky()`` makes a readout.
        excitatory: turns Dale's law on. This share of the neurons or channels, the first ones, only excite and the
            others only inhibit, in every projection that starts here.
        noise: the standard deviation of Gaussian noise on the current at each step, in training or on request.
        frozen: what is not trained, among "bias" and the cell's parameters.
        bias: initial values; 0 by default.

    Attributes:
        parameters: the cell's variables, by name. ``population.tau`` reads one, and may be assigned.
        signs: each neuron's +1 or -1 under Dale's law, else None.
        spiking: whether its firing is counted, recorded and calibrated.

    >>> import snn_trainer as st
    >>> motor = st.Population(5, st.LIF(tau=10.0), excitatory=0.8)
    >>> motor.tau = 20.0
    >>> motor.signs.tolist(), motor.tau.tolist()
    ([1, 1, 1, 1, -1], [20.0, 20.0, 20.0, 20.0, 20.0])
    """

    _also_frozen: tuple[str, ...] = ()

    def __init__(
        self,
        size: Any,
        cell: Cell | None = None,
        *,
        excitatory: float | None = None,
        noise: float = 0.0,
        frozen: Collection[str] | str = (),
        bias: Any = None,
    ) -> None:
        super().__init__()
        cell = AdLIF() if cell is None else cell
        if not isinstance(cell, Cell) or not getattr(cell, "state", None):
            raise InputError(f"cell must be an instance of st.Cell with a state, such as st.LIF(), not {cell!r}.")
        self.cell = cell
        self.shape = images.checked_shape("size", size)
        self.size = math.prod(self.shape)
        self.noise = positive("noise", noise, or_zero=True)
        self.frozen = (frozen,) if isinstance(frozen, str) else tuple(frozen)
        self.built_dt = float(bm.get_dt())
        self.joined = False
        self.signs = None
        if excitatory is not None:
            self.signs = np.repeat(weights.dale_signs(excitatory, self.shape[0]), self.size // self.shape[0])
            self.signs.flags.writeable = False

        specs = self._specs()
        if clash := sorted(set(specs) & {"W", "V", "bias"}):
            raise InputError(f"A cell's parameter cannot be named {clash[0]!r}, which is the layer's own.")
        for name in self.frozen:
            one_of("A name in frozen", name, [*self._also_frozen, "bias", *specs])
        self.bias = self._values_like(bias, "bias" not in self.frozen)
        self.parameters = bm.VarDict(
            {
                name: self._values_like(spec.initial, spec.trained and name not in self.frozen)
                for name, spec in specs.items()
            }
        )
        self.state = bm.VarDict({name: self._batched(rest) for name, rest in cell.state.items()})
        if self.spiking:
            self.spike = self._batched(0.0)
        if bias is not None:
            self._edit("bias", bias)
        self.draw(np.random.default_rng(0), ())
        self._seal(*self._cell_settings())

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("parameters", ()):
            return self.parameters[name].value
        return object.__getattribute__(self, name)

    @property
    def spiking(self) -> bool:
        return self.cell.spiking

    @property
    def last_output(self) -> bm.Variable | None:
        """What ``update`` last returned, where that is kept."""
        return vars(self).get("spike" if self.spiking else "output")

    def per_neuron(self, values: Any) -> jax.Array:
        """(size,) from one value, one a channel, or one a neuron."""
        values = jnp.asarray(values, self._dtype)
        if values.shape == (self.shape[0],) != (self.size,):
            return jnp.repeat(values, self.size // self.shape[0])
        return jnp.broadcast_to(values, self.size)

    def update(self, *currents: Any) -> jax.Array:
        """One step, from a (B, size) current for each of the cell's ports to (B, size) outputs."""
        return self._advance(currents, self.built_dt)

    def reset_state(self, batch_size: Any = 1, **_: Any) -> None:
        shape = (batch_size_of(batch_size), self.size)
        for name, rest in self.cell.state.items():
            self.state[name].value = jnp.full(shape, rest, self._dtype)
        if self.last_output is not None:
            self.last_output.value = jnp.zeros(shape, self._dtype)

    def constrain(self) -> None:
        for variable, bounds in self._bounded():
            variable.value = jnp.clip(variable.value, *bounds)

    def ranges(self) -> list[Range]:
        return [
            (variable, (low, high))
            for variable, (low, high) in self._bounded()
            if low is not None and high is not None and 0 < high - low < math.inf
        ]

    def constants(self, dt: float | None = None) -> dict[str, jax.Array]:
        """What the cell's ``step`` takes, each (size,), in the order of their names."""
        parameters = {name: self.per_neuron(variable.value) for name, variable in self.parameters.items()}
        constants = self.cell.prepare(parameters, dt or self.built_dt)
        return {name: self.per_neuron(constants[name]) for name in sorted(constants)}

    def block(self, outputs: tuple[str, ...], terms: Sequence[tuple]) -> Block:
        """The neurons in a circuit, given each port's terms. A second of ``outputs`` names their voltage."""
        constants = self.constants()
        first, *others = terms
        return Block(
            CellStep.of(self.cell, tuple(constants), voltage=len(outputs) > 1),
            self.size,
            outputs,
            (Port(first, self.per_neuron(self.bias.value)), *map(Port, others)),
            tuple(constants.values()),
            tuple(map(float, self.cell.state.values())),
            f"{type(self.cell).__name__}.step",
        )

    # How a network builds it.

    def prepare(self, dt: float, dtype: np.dtype, fed_back: bool = False) -> None:
        """Take the network's step and type. ``fed_back`` says that its output is read a step late."""
        self._set(built_dt=dt)
        self._widen(dtype)
        if fed_back and self.last_output is None:
            self._set(output=self._batched(0.0))

    def place(self) -> None:
        """Be part of a network, for good."""
        self._set(joined=True)

    def draw(self, rng: np.random.Generator, incoming: Sequence[Projection]) -> None:
        """Draw all that the user has not set. A seed's values depend on this order."""
        for projection in incoming:
            if projection.source != projection.target:
                projection.draw_weights(rng)
        for name, spec in self._specs().items():
            self._redraw(self.parameters[name], spec.draw(name, self.parameters[name].size, rng))
        for projection in incoming:
            if projection.source == projection.target:
                projection.draw_weights(rng)
        for projection in incoming:
            projection.draw_delays(rng)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape if len(self.shape) > 1 else self.size}, {type(self.cell).__name__})"

    def _advance(self, currents: Sequence[Any], dt: float) -> jax.Array:
        current, *others = [*currents, *[0.0] * (len(self.cell.ports) - len(currents))]  # type: ignore[misc]
        state: Mapping[str, Any] = {name: variable.value for name, variable in self.state.items()}
        shape = jnp.broadcast_shapes(*map(jnp.shape, (*currents, *state.values())))

        def full(values: Any) -> jax.Array:
            return jnp.broadcast_to(jnp.asarray(values, self._dtype), shape)

        current = current + self.per_neuron(self.bias.value)
        if self.noise and (bp.share.load("fit", False) or bp.share.load("noise", False)):
            current += self.noise * bm.as_jax(bm.random.normal(size=shape)).astype(self._dtype)
        state, output = self.cell.step(self.constants(dt), state, *map(full, (current, *others)))
        for name, variable in self.state.items():
            variable.value = full(state[name])
        if self.last_output is not None:
            self.last_output.value = full(output)
        return full(output)

    def _edit(self, name: str, value: Any) -> bool:
        if name == "noise":
            self._set(noise=positive("noise", value, or_zero=True))
        elif name == "bias":
            self._give(self.bias, weights.checked_each("bias", value, self.bias.shape))
        elif name in self.parameters and name not in vars(self):
            if isinstance(value, tuple | Parameter):
                raise InputError(f"{name} takes values. Its range, and whether it is trained, are fixed by the cell.")
            variable = self.parameters[name]
            values = weights.checked_each(name, value, variable.shape)
            self._check_bounds(name, values)
            self._give(variable, values)
        else:
            return False
        return True

    def _check_bounds(self, name: str, values: np.ndarray) -> None:
        low, high = self._specs()[name].bounds or (None, None)
        if not np.allclose(np.clip(values, -np.inf if low is None else low, high), values, rtol=1e-6, atol=0):
            raise InputError(
                f"{name} must stay within its bounds, {low} to {high}. For others, build the cell with "
                f"{name}=st.Parameter(..., bounds=...)."
            )

    def _refusal(self, name: str) -> str:
        settable = ", ".join(self.parameters) or "none"
        if name in ("cell", "parameters", *self._cell_settings()):
            return (
                f"The cell of a {type(self).__name__} is fixed once it is built, so {name} cannot be assigned. Build a "
                f"new one, or assign to one of the cell's parameters by name: {settable}."
            )
        return f"{super()._refusal(name)} Its cell's parameters are: {settable}."

    def _cell_settings(self) -> list[str]:
        return [name for name in getattr(self.cell, "__dict__", ()) if not name.startswith("_")]

    def _specs(self) -> Mapping[str, Parameter]:
        return self.cell.parameters(self.built_dt)

    def _bounded(self) -> list[tuple[bm.Variable, tuple[Any, ...]]]:
        return [
            (self.parameters[name], tuple(None if bound is None else float(bound) for bound in spec.bounds))
            for name, spec in self._specs().items()
            if spec.bounds and isinstance(self.parameters[name], bm.TrainVar)
        ]

    def _values_like(self, given: Any, trained: bool) -> bm.Variable:
        """A variable with one value a channel, unless ``given`` has one a neuron."""
        by_neuron = not isinstance(given, tuple) and np.shape(given) == (self.size,)
        return self._variable((self.size if by_neuron else self.shape[0],), trained)

    def _batched(self, value: float) -> bm.Variable:
        return bm.Variable(self._array(np.full((1, self.size), value)), batch_axis=0)
