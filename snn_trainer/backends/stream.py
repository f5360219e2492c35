"""A program stepped one input at a time."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from ..circuit import named_state
from ..circuit.core import Circuit, Program
from ..circuit.named_state import Names
from ..errors import InputError, whole_number
from ..process import prepare_thread
from .simulate import check_length
from .stepping import stepper

_STEP = "step"


class Streamed(NamedTuple):
    """What a stream runs: a program with the weights to keep.

    Attributes:
        rest: from the trials' keys to the first state, which differs with them only if it ``is_random``.
        signals: where the program has its own name for one of the network's signals: that, and each neuron's place.
    """

    backend: str
    program: Program
    rest: Callable[[np.ndarray], Any]
    names: Names
    is_random: bool = False
    exact_steps: float = math.inf
    signals: Mapping[str, tuple[str, np.ndarray]] = MappingProxyType({})

    @classmethod
    def of(cls, backend: str, circuit: Circuit, places: Mapping[str, tuple[int, int]]) -> "Streamed":
        """``places`` gives the block and the place in it of each state that has a path."""
        return cls(backend, circuit, lambda keys: circuit.rest(len(keys)), named_state.of_circuit(circuit, places))


class Stream:
    """``y = stream(x)`` takes one step's (B, F) inputs and gives its (B, K) outputs, as NumPy arrays.

    Args:
        source: takes the network's present weights, and gives a function from the inputs' shape to what is run.
        channels: F, where it is known beforehand.
        substeps: how many of the program's steps each input lasts.
        seed: of the draws. Each episode, from one ``reset`` to the next, has its own.
    """

    def __init__(
        self,
        source: Callable[[], Callable[[tuple[int, ...]], Streamed]],
        channels: int | None = None,
        substeps: int = 1,
        seed: int = 0,
    ) -> None:
        self._source = source
        self._prepare = source()
        self._channels = channels
        self._substeps = substeps
        self._random = np.random.default_rng(whole_number("seed", seed, least=0))
        self._streamed: Any = None
        self._rest: Any = None
        self._shape: tuple[int, ...] | None = None  # Kept from one episode to the next, for a quick reset.
        self.reset()

    def __call__(self, x: ArrayLike) -> np.ndarray:
        x = np.asarray(x, float)
        width = math.prod(x.shape[1:])
        if x.ndim not in (2, 4) or width != (self._channels or width) or len(x) == 0:
            raise InputError(
                f"A stream takes one step of shape (trials, {self._channels or 'channels'}), not {x.shape}."
            )
        if not np.isfinite(x).all():
            raise InputError("This step's inputs are not all finite. The stream is as it was.")
        if not self._has_begun:
            self._begin(x.shape)
        x = x.reshape(len(x), width)
        if x.shape != self._flat:
            raise InputError(f"This stream runs steps of shape {self._flat}, not {x.shape}. For others, call reset().")
        check_length(self._stepper.time + self._substeps, self._streamed.exact_steps)
        for _ in range(self._substeps):
            signals = self._stepper.advance(x[None])
        return np.concatenate([signals[name][0] for name in self._streamed.program.outputs], axis=-1)

    def reset(self) -> None:
        """Go back to rest. The next input may hold another number of trials."""
        self._has_begun = False
        self._assigned: dict[str, np.ndarray] = {}  # To every trial, before their number is known.

    def refresh(self) -> None:
        """Take up the network's present weights, and go on from the present state. Nothing is compiled."""
        self._prepare = self._source()
        if self._shape is None:
            return
        streamed = self._prepare(self._shape)
        if _outline(streamed.program) == _outline(self._streamed.program):
            self._streamed = streamed
            self._rest = None
            self._stepper.load(streamed.program)
            return
        before = self.state if self._has_begun else {}
        self._open(streamed)
        if before:
            self._stepper.begin(streamed.rest(self._keys), self._keys)
            self.state = {
                path: before[path] for path, x in self.state.items() if np.shape(before.get(path, ())) == x.shape
            }

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of all that is carried on: (B, H) arrays by path, and "step". It may be assigned, in part too."""
        if self._has_begun:
            state, time = self._stepper.state, self._stepper.time
        else:
            return _State(self, self._first_state(self._assigned), 0)
        return _State(self, named_state.read(self._streamed.names, state), time)

    @state.setter
    def state(self, given: Mapping[str, ArrayLike]) -> None:
        arrays = {path: np.asarray(values, float) for path, values in given.items() if path != _STEP}
        time = whole_number(_STEP, np.asarray(given.get(_STEP, 0)).item(), least=0)
        if not self._has_begun:
            trials = max((len(x) for x in arrays.values() if x.ndim == 2), default=1)
            if trials == 1 and time == 0:
                self._first_state(arrays)  # Checks them.
                self._assigned |= arrays
                return
            self._begin(self._shape_for(trials))
        self._stepper.state = named_state.written(self._streamed.names, self._stepper.state, arrays)
        if _STEP in given:
            self._stepper.time = time

    def _first_state(self, assigned: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One trial's state at rest, with these arrays in their places."""
        streamed = self._prepare(self._shape_for(1))
        state = named_state.written(streamed.names, streamed.rest(np.zeros(1, np.uint32)), assigned)
        return named_state.read(streamed.names, state)

    def _shape_for(self, trials: int) -> tuple[int, ...]:
        if self._shape is None and self._channels is None:
            raise InputError("This network has seen no input yet, so its state is not known. Take one step first.")
        return trials, *(self._shape or (0, self._channels or 0))[1:]

    def _begin(self, shape: tuple[int, ...]) -> None:
        if shape != self._shape:
            prepare_thread()
            streamed = self._prepare(shape)
            self._shape = shape
            self._flat = shape[0], math.prod(shape[1:])
            self._open(streamed)
        self._keys = self._random.integers(2**32, size=shape[0], dtype=np.uint32)
        if self._rest is None or self._streamed.is_random:
            self._rest = self._streamed.rest(self._keys)
        first = named_state.written(self._streamed.names, self._rest, self._assigned) if self._assigned else self._rest
        self._stepper.begin(first, self._keys)
        self._has_begun = True

    def _open(self, streamed: Streamed) -> None:
        self._stepper = stepper(streamed.backend, streamed.program, self._flat[0])
        self._streamed = streamed
        self._rest = None


def _outline(program: Program) -> tuple:
    leaves, structure = jax.tree.flatten(program)
    return structure, list(map(np.shape, leaves))


class _State(dict):
    """A stream's state. An item that is assigned reaches the stream too, and the arrays cannot be edited."""

    def __init__(self, stream: Stream, arrays: dict[str, np.ndarray], time: int) -> None:
        super().__init__(arrays | {_STEP: np.array(time)})
        self._stream = stream
        for values in self.values():
            values.flags.writeable = False

    def __setitem__(self, path: str, values: ArrayLike) -> None:
        self._stream.state = {path: values}
        super().__setitem__(path, self._stream.state[path])

    def update(self, given: Mapping[str, ArrayLike]) -> None:  # type: ignore[override]
        for path, values in given.items():
            self[path] = values

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)
