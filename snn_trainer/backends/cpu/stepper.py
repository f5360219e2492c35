"""The CPU's kernels called without JAX, on arrays that last from call to call."""

import ctypes
import weakref

import jax
import numpy as np

from ...circuit.core import Circuit, State
from . import layout, runner
from .layout import Layout

_SPIKE = np.dtype([("step", np.int32), ("neuron", np.int32), ("value", np.float32)])


class _StepperArrays(ctypes.Structure):
    """As in stepper.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("parameters", "tables", "keys", "state", "inputs", "kept")),
        *((name, ctypes.c_int) for name in ("trials", "state_size", "lists_spikes")),
    )


@jax.jit
def _packed(circuit: Circuit) -> tuple[jax.Array, jax.Array]:
    return layout.pack(layout.matrices(circuit)), layout.tables(circuit)


class NativeStepper:
    """A ``Stepper`` for a circuit on the CPU."""

    def __init__(self, circuit: Circuit, trials: int, steps: int, lists_spikes: bool) -> None:
        self._places = places = Layout(circuit, steps, trials)
        threads = runner.threads() if steps > 1 else 1
        self._numbers = places.numbers(runner.load(circuit), threads, [False] * places.matrices)
        self._library, _ = runner.runtime(places.kinds)
        self._library.open_stepper.restype = self._library.advance_stepper.restype = ctypes.c_char_p
        self._library.find_spikes.restype = ctypes.c_int64
        self._lists_spikes = lists_spikes
        # The kernels hold on to these arrays.
        self._parameters, self._tables = map(np.array, _packed(circuit))
        self._keys = np.zeros(trials, np.uint32)
        self._state = np.zeros((trials, places.state_size), np.float32)
        self._inputs = np.empty((steps, trials, circuit.channels), np.float32)
        self._kept = {name: np.empty((steps, trials, places.widths[name]), np.float32) for name in places.kept}
        self._open()

    def load(self, circuit: Circuit) -> None:
        parameters, tables = _packed(circuit)
        self._parameters[:] = parameters
        self._library.refresh_stepper(self._address)
        if not np.array_equal(tables, self._tables):  # The kernels check wiring as they are opened.
            self._tables[:] = tables
            self._close()
            self._open()

    def begin(self, state: State, keys: np.ndarray) -> None:
        self.state = state
        self.time = 0
        self._keys[:] = keys

    @property
    def state(self) -> State:
        return self._places.unpack_state(self._state.copy())  # type: ignore[arg-type]

    @state.setter
    def state(self, state: State) -> None:
        self._state[:, : self._places.carried] = self._places.pack_state(jax.device_get(state), np)

    def advance(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        steps = len(inputs)
        self._inputs[:steps] = inputs
        _check(self._library.advance_stepper(self._address, self.time, steps))
        self.time += steps
        return {name: values[:steps] for name, values in self._kept.items()}

    def spikes(self, signal: str, trial: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        first = ctypes.c_void_p()
        number = list(self._places.widths).index(signal)
        count = self._library.find_spikes(self._address, number, trial, ctypes.byref(first))
        spikes = np.empty(count, _SPIKE)
        ctypes.memmove(spikes.ctypes.data, first, spikes.nbytes)
        return spikes["step"], spikes["neuron"], spikes["value"]

    def _open(self) -> None:
        kept = np.array([array.ctypes.data for array in self._kept.values()], np.uintp)
        arrays = self._parameters, self._tables, self._keys, self._state, self._inputs, kept
        given = _StepperArrays(*(array.ctypes.data for array in arrays), *self._state.shape, self._lists_spikes)
        self._address = ctypes.c_void_p()
        _check(self._library.open_stepper(ctypes.byref(self._address), self._numbers.ctypes, ctypes.byref(given)))
        self._close = weakref.finalize(self, self._library.close_stepper, self._address)


def _check(message: bytes | None) -> None:
    if message:
        raise (MemoryError if b"bad_alloc" in message else RuntimeError)(f"The kernels failed: {message.decode()}")
