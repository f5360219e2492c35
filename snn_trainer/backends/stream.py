"""A circuit stepped one input at a time."""

from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from . import cpu, loop
from .circuit import INPUT, Circuit, State
from .draws import Moment


class Stream:
    """``y = stream(x)`` takes one step's (B, F) inputs and gives its (B, K) outputs, as NumPy arrays.

    Args:
        circuit: with the weights that the stream keeps.
        rest: from a number of trials to their first state; the circuit's own by default.
        backend: "native" steps in the CPU's kernels, where JAX runs on the CPU.
    """

    def __init__(self, circuit: Circuit, rest: Callable[[int], State] | None = None, backend: str = "loop") -> None:
        self._circuit = jax.tree.map(jnp.array, circuit)  # A copy, as training may reuse the weights' memory.
        kind = cpu.Stepper if backend == "native" and jax.default_backend() == "cpu" else _JaxStepper
        own = self._circuit
        # Kept from one reset to the next, which must be quick in a closed loop.
        self._stepper_for = lru_cache(1)(lambda trials: kind(own, (rest or own.rest)(trials), trials))
        self.reset()

    def reset(self) -> None:
        """Go back to rest. The next input may hold another number of trials."""
        self._trials: int | None = None

    def __call__(self, x: ArrayLike) -> np.ndarray:
        x = np.asarray(x, self._circuit.dtype)
        channels = self._circuit.channels
        if x.ndim != 2 or x.shape[1] != channels or len(x) == 0:
            raise InputError(f"A stream takes one step of shape (trials, {channels}), not {x.shape}.")
        if not np.isfinite(x).all():
            raise InputError("This step's inputs are not all finite. The stream is as it was.")
        if self._trials is None:
            self._step = self._stepper_for(len(x))
            self._step.rewind()
            self._trials = len(x)
        if len(x) != self._trials:
            raise InputError(f"This stream runs {self._trials} trials, not {len(x)}. To start others, call reset().")
        return self._step(x)


class _JaxStepper:
    """As ``cpu.Stepper``, for any circuit and device."""

    def __init__(self, circuit: Circuit, state: State, trials: int) -> None:
        weights, structure = jax.tree.flatten(circuit)

        def advance(weights: list, state: State, time: jax.Array, x: jax.Array) -> tuple[State, jax.Array, jax.Array]:
            circuit = jax.tree.unflatten(structure, weights)
            moment = Moment(time, jnp.arange(trials, dtype=jnp.uint32))
            state, sent = loop.step(circuit.blocks, state, {INPUT: x}, moment, circuit.dtype)
            return state, time + 1, jnp.concatenate([sent[name] for name in circuit.outputs], axis=-1)

        self._advance = partial(jax.jit(advance), weights)
        self._first = state
        self.rewind()

    def rewind(self) -> None:
        self._state = self._first
        self._time = jnp.zeros((), jnp.int32)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self._state, self._time, y = self._advance(self._state, self._time, x)
        return np.array(y)
