"""Weights into a population of cells: what ``Spiking`` and ``Readout`` share."""

from collections.abc import Collection
from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from ..batch import as_floats
from ..cells import Cell
from ..errors import InputError, one_of, whole_number
from ..kernels import loop
from ..kernels.chain import Kind, Link, Span
from . import wiring


def whole_span(inputs: Any, lengths: Any, channels: int, keys: jax.Array | None = None) -> Span:
    if len(inputs.shape) != 3 or inputs.shape[2] != channels:
        raise InputError(f"The network takes inputs of shape (T, B, {channels}), not {inputs.shape}.")
    steps, size, _ = inputs.shape
    lengths = jnp.full(size, steps) if lengths is None else jnp.asarray(bm.as_jax(lengths))
    if lengths.shape != (size,):
        raise InputError(f"Inputs of shape {inputs.shape} need lengths of shape ({size},), not {lengths.shape}.")
    return Span(0, steps, lengths.astype(jnp.int32), jnp.zeros(size, jnp.uint32) if keys is None else keys)


class CellLayer(bp.DynamicalSystem):
    """Attributes:

    W, V, bias: the raw input weights (inputs, size), recurrent weights (size, size) or None, and bias.
    gain: the factor on ``W`` that calibration found. It is kept apart so that the optimiser's steps scale with it.
    parameters: the cell's, by name, one value a neuron.
    signs: each neuron's +1 or -1 under Dale's law, else None.
    """

    def __init__(
        self,
        inputs: int,
        size: int,
        cell: Cell,
        *,
        recurrent: bool,
        given: dict[str, Any],
        masks: dict[str, Any],
        frozen: Collection[str] | str,
        signs: np.ndarray | None = None,
        noise: float = 0.0,
    ) -> None:
        super().__init__(mode=bm.training_mode)
        self.inputs, self.size = whole_number("inputs", inputs), whole_number("size", size)
        if not isinstance(cell, Cell) or not getattr(cell, "state", None):
            raise InputError(f"cell must be an instance of st.Cell with a state, such as st.LIF(), not {cell!r}.")
        self.cell, self.signs, self.noise = cell, signs, noise
        self.frozen = (frozen,) if isinstance(frozen, str) else tuple(frozen)
        self._dt, self._dtype, self._in_stack = float(bm.get_dt()), np.dtype(np.float32), False
        self._input_signs: np.ndarray | None = None

        shapes = {"W": (inputs, size), "bias": (size,)} | ({"V": (size, size)} if recurrent else {})
        specs = cell.parameters(self._dt)
        if clash := sorted(set(specs) & {"W", "V", "bias"}):
            raise InputError(f"A cell's parameter cannot be named {clash[0]!r}, which is the layer's own.")
        for name in self.frozen:
            one_of("A name in frozen", name, [*shapes, *specs])

        def variable(name: str, shape: tuple[int, ...], trained: bool = True) -> Any:
            return (bm.TrainVar if trained and name not in self.frozen else bm.Variable)(self._array(np.zeros(shape)))

        self.W, self.bias = variable("W", shapes["W"]), variable("bias", shapes["bias"])
        self.V = variable("V", shapes["V"]) if recurrent else None
        self.gain = bm.Variable(self._array(1.0))
        self.parameters = bm.VarDict({name: variable(name, (size,), spec.trained) for name, spec in specs.items()})
        self.mask, self.recurrent_mask = (
            None if masks.get(name) is None else bm.Variable(jax.device_put(masks[name])) for name in ("W", "V")
        )
        self.state = bm.VarDict({name: self._batched(rest) for name, rest in cell.state.items()})

        self._drawn: dict[str, np.ndarray] = {}
        # NumPy's global generator, because bm.random.seed seeds it too. A Stack draws again from its own seed.
        self._draw(np.random.default_rng(np.random.randint(2**31)), list(self._variables()))
        for name, values in given.items():
            if values is not None:
                label = {"W": "weights", "V": "recurrent_weights"}.get(name, name)
                self._variables()[name].value = self._array(wiring.checked(label, values, shapes[name]))
                del self._drawn[name]
        self._check_given()

    @property
    def weights(self) -> jax.Array:
        """The input weights in effect, ``gain * W``. Assigning to it sets ``W``, and ``gain`` to 1."""
        return self.gain.value * wiring.masked(self.W.value, self.mask)

    @weights.setter
    def weights(self, values: Any) -> None:
        values = wiring.checked("weights", values, self.W.shape)
        wiring.check_signs("weights", values, self._input_signs)
        self.W.value, self.gain.value = wiring.masked(self._array(values), self.mask), self._array(1.0)

    def run(self, xs: Any, lengths: Any = None) -> jax.Array:
        """(T, B, size) outputs for whole sequences (T, B, inputs), from rest and without noise."""
        xs, link = bm.as_jax(xs), self._link()
        return loop.run([link], xs, [link.rest(xs.shape[1])], whole_span(xs, lengths, self.inputs)).outputs

    def update(self, x: Any) -> jax.Array:
        """One step, for use inside any BrainPy network."""
        link = self._link(None if self._in_stack else bm.get_dt())
        current = as_floats(bm.as_jax(x)).astype(link.weights.dtype) @ link.weights + link.bias
        if self.noise and bp.share.load("fit", False):
            current += self.noise * bm.as_jax(bm.random.normal(size=current.shape)).astype(current.dtype)
        carried = [*self.state.values(), *([] if self.V is None else [self.spike])]
        state, output = link.step(tuple(variable.value for variable in carried), current)
        for variable, value in zip(carried, state, strict=True):
            variable.value = value
        return output

    def reset_state(self, batch_size: Any = 1, **_: Any) -> None:
        for name, rest in self.cell.state.items():
            self.state[name].value = self._filled(rest, batch_size)

    def _array(self, values: Any) -> jax.Array:
        return jax.device_put(np.array(values, self._dtype))

    def _filled(self, value: float, batch_size: Any) -> jax.Array:
        return jnp.full((getattr(batch_size, "batch_size", batch_size), self.size), value, self._dtype)

    def _batched(self, value: float) -> Any:
        return bm.Variable(self._array(np.full((1, self.size), value)), batch_axis=0)

    def _variables(self) -> dict[str, Any]:
        return {"W": self.W, "bias": self.bias, **({} if self.V is None else {"V": self.V}), **self.parameters}

    def _is_as_drawn(self, name: str) -> bool:
        return name in self._drawn and np.array_equal(self._variables()[name].value, self._drawn[name])

    def _draw(self, rng: np.random.Generator, names: Collection[str]) -> None:
        values = {
            "W": wiring.balanced(wiring.uniform(rng, self.inputs, self.W.shape), self._input_signs),
            "bias": np.zeros(self.size),
            **{name: spec.draw(name, self.size, rng) for name, spec in self.cell.parameters(self._dt).items()},
        }
        if self.V is not None:
            values["V"] = wiring.balanced(wiring.orthogonal(rng, self.size), self.signs)
        masks = {"W": self.mask, "V": self.recurrent_mask}
        for name in names:
            allowed = True if (mask := masks.get(name)) is None else np.asarray(mask.value)
            self._drawn[name] = np.where(allowed, values[name], 0).astype(self.W.dtype)
            self._variables()[name].value = jax.device_put(self._drawn[name].copy())

    def _check_given(self) -> None:
        for label, variable, mask, signs in self._connections():
            if mask is not None:
                variable.value = wiring.masked(variable.value, mask)
            wiring.check_signs(label, np.asarray(variable.value), signs)

    def _connections(self) -> list[tuple[str, Any, Any, np.ndarray | None]]:
        recurrent = [] if self.V is None else [("recurrent_weights", self.V, self.recurrent_mask, self.signs)]
        return [("weights", self.W, self.mask, self._input_signs), *recurrent]

    def _join(self, dt: float, rng: np.random.Generator, input_signs: np.ndarray | None, dtype: np.dtype) -> None:
        """Become part of a Stack. What the user has set is kept; the rest is drawn again."""
        untouched = [name for name in self._variables() if self._is_as_drawn(name)]
        self._dt, self._input_signs, self._in_stack = dt, input_signs, True
        if dtype != self._dtype:
            self._dtype = dtype
            for variable in self.vars().values():
                if variable.dtype != bool:
                    variable.restore_value(self._array(variable.value))
        self._draw(rng, untouched)
        self._check_given()

    def _constrain(self) -> None:
        """Bring trained variables back within their constraints, after an update."""
        for _, variable, mask, signs in self._connections():
            if isinstance(variable, bm.TrainVar):
                variable.value = wiring.signed(wiring.masked(variable.value, mask), signs)
        for name, spec in self.cell.parameters(self._dt).items():
            if spec.bounds and isinstance(self.parameters[name], bm.TrainVar):
                bounds = (None if bound is None else float(bound) for bound in spec.bounds)
                self.parameters[name].value = jnp.clip(self.parameters[name].value, *bounds)

    def _link(self, dt: float | None = None, kind: Kind | None = None) -> Link:
        parameters = {name: variable.value for name, variable in self.parameters.items()}
        constants = {
            name: jnp.broadcast_to(jnp.asarray(value, self.W.dtype), self.size)
            for name, value in self.cell.prepare(parameters, dt or self._dt).items()
        }
        recurrent = None if self.V is None else wiring.masked(self.V.value, self.recurrent_mask)
        return Link(self.weights, self.bias.value, recurrent, constants, kind or Kind(self.cell, 0))
