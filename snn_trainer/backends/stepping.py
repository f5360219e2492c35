"""A program advanced from Python, some steps at a time, for streams and simulations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .. import process
from ..circuit.core import Circuit, Program, Span
from . import loop
from .cpu.stepper import NativeStepper
from .select import select


class Stepper(Protocol):
    """Holds the state of some trials, and the number of steps that they have taken."""

    state: Any
    time: int

    def load(self, program: Any) -> None:
        """Take the weights of a program of the same structure."""

    def begin(self, state: Any, keys: np.ndarray) -> None: ...

    def advance(self, inputs: np.ndarray) -> Mapping[str, np.ndarray]:
        """From (steps, B, F) inputs to the outputs' and the recorded signals, which the next call may overwrite."""

    def spikes(self, signal: str, trial: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The step, the neuron and the value wherever a counted signal was not zero in the last ``advance``."""


def is_native(backend: str, program: Program) -> bool:
    return backend == "native" and process.platform() == "cpu" and isinstance(program, Circuit)


def stepper(backend: str, program: Any, trials: int, steps: int = 1, lists_spikes: bool = False) -> Stepper:
    """For up to so many ``steps`` a call."""
    if is_native(backend, program):
        return NativeStepper(program, trials, steps, lists_spikes)
    return JaxStepper(backend, program, steps, tuple(program.no_counts(trials)) if lists_spikes else ())


class JaxStepper:
    """A ``Stepper`` for any program and device."""

    def __init__(self, backend: str, program: Any, steps: int, listed: tuple[str, ...]) -> None:
        kept = tuple(dict.fromkeys([*program.outputs, *program.recorded, *listed]))
        run = select(backend, program).run if steps > 1 and isinstance(program, Circuit) else loop.run_steps
        structure = jax.tree.structure(program)

        def advance(weights: list, state: object, time: jax.Array, keys: jax.Array, inputs: jax.Array) -> tuple:
            own = replace(jax.tree.unflatten(structure, weights), recorded=kept)
            trace = run(own, inputs, state, Span(time, len(inputs), jnp.full(len(keys), time + len(inputs)), keys))
            return trace.state, trace.signals

        self._advance = jax.jit(advance)
        self.load(program)

    def load(self, program: Program) -> None:
        self._weights = jax.device_put(jax.tree.leaves(program))

    def begin(self, state: object, keys: np.ndarray) -> None:
        self.state = state
        self.time = 0
        self._keys = keys

    def advance(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        self.state, signals = self._advance(self._weights, self.state, np.int32(self.time), self._keys, inputs)
        self._first_step = self.time
        self.time += len(inputs)
        self._signals = jax.device_get(signals)
        return self._signals

    def spikes(self, signal: str, trial: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values = self._signals[signal][:, trial]
        steps, neurons = np.nonzero(values)
        return self._first_step + steps, neurons, values[steps, neurons]
