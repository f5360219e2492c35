"""A circuit stepped one input at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError
from . import loop
from .circuit import INPUT, Circuit, State
from .draws import Moment


class Stream:
    """``y = stream(x)`` takes one step's (B, F) inputs and gives its (B, K) outputs, as NumPy arrays.

    Args:
        circuit: with the weights that the stream keeps.
        rest: from a number of trials to their first state; the circuit's own by default.
    """

    def __init__(self, circuit: Circuit, rest: Callable[[int], State] | None = None) -> None:
        self._channels = circuit.channels
        self._dtype = circuit.dtype
        self._rest = rest or circuit.rest
        self._weights, structure = jax.tree.flatten(jax.device_put(circuit))

        @jax.jit
        def advance(weights: list, state: State, time: jax.Array, x: jax.Array) -> tuple[State, jax.Array, jax.Array]:
            circuit = jax.tree.unflatten(structure, weights)
            moment = Moment(time, jnp.arange(len(x), dtype=jnp.uint32))
            state, sent = loop.step(circuit.blocks, state, {INPUT: x}, moment, circuit.dtype)
            return state, time + 1, jnp.concatenate([sent[name] for name in circuit.outputs], axis=-1)

        self._advance = advance
        self.reset()

    def reset(self) -> None:
        """Go back to rest. The next input may hold another number of trials."""
        self._trials: int | None = None

    def __call__(self, x: Any) -> np.ndarray:
        x = np.asarray(x, self._dtype)
        if x.ndim != 2 or x.shape[1] != self._channels:
            raise InputError(f"A stream takes one step of shape (trials, {self._channels}), not {x.shape}.")
        if not np.isfinite(x).all():
            raise InputError("This step's inputs are not all finite. The stream is as it was.")
        if self._trials is None:
            self._trials = len(x)
            self._state = self._rest(len(x))
            self._time = jnp.zeros((), jnp.int32)
        if len(x) != self._trials:
            raise InputError(f"This stream runs {self._trials} trials, not {len(x)}. To start others, call reset().")
        self._state, self._time, y = self._advance(self._weights, self._state, self._time, x)
        return np.array(y)
