"""Neurons that share a cell."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..cells import AdLIF, Cell, Parameter
from ..cells.protocol import driven_ports
from ..circuit import geometry
from ..circuit.core import Block, Port
from ..circuit.terms import Normal, Uniform
from ..errors import InputError, one_of, positive
from . import weights
from .blocks import CellStep, is_built_in
from .drive import PoissonDrive
from .mode import spike_signal, state_signal
from .part import Bounds, Part, batch_size_of
from .projection import Projection

_NEXT_DRAW = 2**20  # From one of a population's random streams to the next.


class Population(Part):
    """Neurons of one kind, for a ``Network``. Each is driven by its bias and by the projections that end here.

    Args:
        size: the number of neurons, an image's (channels, height, width), or (channels, length). The neurons of a
            channel share their bias and their parameters, except those that are given with one value a neuron.
        cell: the neuron's equations; ``AdLIF()`` by default. ``Leaky()`` makes a readout.
        excitatory: turns Dale's law on. This share of the neurons or channels, the first ones, only excite and the
            others only inhibit, in every projection that starts here.
        noise: the standard deviation of Gaussian noise on the current at each step, in training or on request.
        frozen: what is not trained, among "bias" and the cell's parameters.
        bias: initial values; 0 by default.
        poisson: a ``PoissonDrive``, or several.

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
        size: geometry.Sides,
        cell: Cell | None = None,
        *,
        excitatory: float | None = None,
        noise: float = 0.0,
        frozen: Collection[str] | str = (),
        bias: ArrayLike | None = None,
        poisson: PoissonDrive | Sequence[PoissonDrive] = (),
    ) -> None:
        super().__init__()
        cell = AdLIF() if cell is None else cell
        if not isinstance(cell, Cell) or not getattr(cell, "state", None):
            raise InputError(f"cell must be an instance of st.Cell with a state, such as st.LIF(), not {cell!r}.")
        self.cell = cell
        self.shape = geometry.checked_shape("size", size)
        self.size = math.prod(self.shape)
        self.noise = positive("noise", noise, or_zero=True)
        self._edit("poisson", poisson)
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
        setattr(self, "spike" if self.spiking else "output", self._batched(0.0))
        self._fired = self._batched(0.0)
        self._stimuli: list[jax.Array] = []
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
    def last_output(self) -> bm.Variable:
        """What ``update`` last returned."""
        return self.spike if self.spiking else self.output

    @property
    def voltage_name(self) -> str:
        return "v" if "v" in self.cell.state else next(iter(self.cell.state))

    def own_spikes(self) -> bm.Variable | None:
        """Those of the last ``update``, if it sends something else."""
        may_differ = "spike" in self.cell.state or not is_built_in(self.cell)
        return self._fired if may_differ and len(jax.eval_shape(self.try_step)[1]) > 1 else None

    @contextmanager
    def stimulated(self, current: jax.Array) -> Iterator[None]:
        """Add a (B, size) current to the first port in the ``update`` that is made within this."""
        self._stimuli.append(current)
        try:
            yield
            if self._stimuli:
                raise InputError(f"{self!r} does not step through its cell, so no current reaches it. Name a state.")
        finally:
            self._stimuli.clear()

    def per_neuron(self, values: ArrayLike) -> jax.Array:
        """(size,) from one value, one a channel, or one a neuron."""
        values = jnp.asarray(values, self._dtype)
        if values.shape == (self.shape[0],) != (self.size,):
            return jnp.repeat(values, self.size // self.shape[0])
        return jnp.broadcast_to(values, self.size)

    def update(self, *currents: Any) -> jax.Array:
        """One step, from a (B, size) current for each of the cell's ports to (B, size) outputs."""
        return self._advance(currents, self.built_dt)

    def reset_state(self, batch_size: geometry.Sides = 1, **_: Any) -> None:
        shape = (batch_size_of(batch_size), self.size)
        for name, rest in self.cell.state.items():
            self.state[name].value = jnp.full(shape, rest, self._dtype)
        self.last_output.value = self._fired.value = jnp.zeros(shape, self._dtype)

    def bounds(self) -> list[Bounds]:
        return [
            Bounds(self.parameters[name], spec.bounds[0], spec.bounds[1], is_range=True)
            for name, spec in self._specs().items()
            if spec.bounds and isinstance(self.parameters[name], bm.TrainVar)
        ]

    def block(self, name: str, terms: Sequence[tuple], dt: float | None = None, kept: tuple[str, ...] = ()) -> Block:
        """The neurons in a circuit, given each port's terms. They also send the states that are ``kept``."""
        parameters = {name: self.per_neuron(variable.value) for name, variable in self.parameters.items()}
        constants = dict(sorted(self.cell.prepare(parameters, dt or self.built_dt).items()))
        first, *others = terms
        step = CellStep.of(self.cell, tuple(constants), kept, self.spiking)
        return Block(
            step,
            self.size,
            (name, *[spike_signal(name)] * step.adds_spikes, *(state_signal(f"{name}.{state}") for state in kept)),
            (Port(first, self.per_neuron(self.bias.value)), *map(Port, others)),
            tuple(map(self.per_neuron, constants.values())),
            tuple(map(float, self.cell.state.values())),
            f"{type(self.cell).__name__}.step",
        )

    def random_terms(self, stream: int, noisy: bool, dt: float | None = None) -> list[tuple[str, Any]]:
        """The random terms, each with its port. ``stream`` is that of the noise, and the others follow from it."""
        first = self.cell.ports[0]
        terms: list[tuple[str, Any]] = [(first, Normal(stream, self.noise))] if noisy and self.noise else []
        streams = itertools.count(stream + _NEXT_DRAW, _NEXT_DRAW)
        terms += [(port, Uniform(next(streams))) for port in self.cell.draws]
        return terms + [(own.port or first, own.term(next(streams), dt or self.built_dt)) for own in self.poisson]

    def try_step(self) -> tuple:
        """One step of its block, from zeros."""
        block = self.block("", [()] * len(self.cell.ports))
        like = jnp.zeros((2, block.width), self.bias.dtype)
        return block.step((like,) * len(block.rest), (like,) * len(block.ports), like)

    # How a network builds it.

    def prepare(self, dt: float, dtype: np.dtype) -> None:
        """Take the network's step and type."""
        self._set(built_dt=dt)
        self.random_terms(0, False)  # Refuses a drive that is too strong for this step.
        self._widen(dtype)

    def place(self, stream: int) -> None:
        """Be part of a network, for good, and draw noise from this stream."""
        self._set(joined=True, _stream=stream)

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
            projection.draw_rule(rng)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape if len(self.shape) > 1 else self.size}, {type(self.cell).__name__})"

    def _advance(self, currents: Sequence[jax.Array], dt: float) -> jax.Array:
        """The step that its block takes in a circuit, on BrainPy's variables."""
        state = tuple(variable.value for variable in self.state.values())
        like = jnp.zeros(jnp.broadcast_shapes(*map(jnp.shape, (*currents, *state))), self._dtype)
        block = self.block("", [()] * len(self.cell.ports), dt)
        ports: dict[str, Any] = dict.fromkeys(self.cell.ports, 0.0)
        ports.update(zip(self.cell.ports, map(bm.as_jax, currents), strict=False))
        ports[self.cell.ports[0]] += block.ports[0].bias
        for port, term in self.random_terms(0, bp.share.load("fit", False) or bp.share.load("noise", False), dt):
            sampler = jax.random.normal if isinstance(term, Normal) else jax.random.uniform
            ports[port] += term.of_draws(self._sample(sampler, like.shape, term.stream))
        current, *others = ports.values()
        while self._stimuli:
            current += self._stimuli.pop()
        state, outputs = block.step(state, (current, *others), like)
        self.last_output.value = outputs[0]
        if len(outputs) > 1:
            self._fired.value = outputs[1]
        for variable, values in zip(self.state.values(), state, strict=True):
            variable.value = values
        return self.last_output.value

    def _edit(self, name: str, value: Any) -> bool:
        if name == "noise":
            self._set(noise=positive("noise", value, or_zero=True))
        elif name == "poisson":
            self._set(poisson=self._checked_drives(value))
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

    def _checked_drives(self, drive: PoissonDrive | Sequence[PoissonDrive]) -> tuple[PoissonDrive, ...]:
        drives = tuple(drive) if isinstance(drive, list | tuple) else (drive,)
        for own in drives:
            if not isinstance(own, PoissonDrive):
                raise InputError(f"poisson takes a st.PoissonDrive, or a list of them, not {drive!r}.")
            one_of("The port of a PoissonDrive", own.port or self.cell.ports[0], driven_ports(self.cell))
            if own.weight < 0 and own.port in self.cell.conductances:
                raise InputError(
                    f"The port {own.port!r} is a conductance, so the weight of its drive cannot be negative."
                )
        return drives  # type: ignore[return-value]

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

    def _values_like(self, given: Any, trained: bool) -> bm.Variable:
        """A variable with one value a channel, unless ``given`` has one a neuron."""
        by_neuron = not isinstance(given, tuple) and np.shape(given) == (self.size,)
        return self._variable((self.size if by_neuron else self.shape[0],), trained)

    def _batched(self, value: float) -> bm.Variable:
        return bm.Variable(self._array(np.full((1, self.size), value)), batch_axis=0)
