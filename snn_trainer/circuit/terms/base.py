"""What a kind of term must provide."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from ..draws import Moment
from ..geometry import Shape
from ..maps import Map, Matrix

Past = Callable[[int], jax.Array]
"""From a number of steps ago to the source's values then: (B, width) for one step, or (T, B, width) for many."""

# A GPU would otherwise round products to TF32, which moves spikes.
EXACT = jax.lax.Precision.HIGHEST

KINDS: list[type["Term"]] = []
"""Each subclass of ``Term`` that has been defined."""


class Elementwise(NamedTuple):
    """A function like a block's, with the numbers of its arguments."""

    function: Callable[..., Any]
    constants: int
    states: int
    ports: int


def static(**options: Any) -> Any:
    """A dataclass field that is part of a circuit's structure, not one of its arrays."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(field, static))
class Term(ABC):
    """A subclass is a frozen dataclass and a pytree. ``__call__`` is its meaning, and all that ``loop`` needs.

    Its twins in C++ have its name, and lie beside its file in a header of the same stem: a subclass of the one in
    backends/cpu/term.h and, under ``#ifdef ST_EXPORT``, a function for ``to_cpp``.

    Attributes:
        source: the signal that is read, if any.
        delay: in steps. 0 reads this step's value, so the source must come earlier in the circuit.
        weights: the synapses, if it has any. ``cost`` counts those that are not zero.
        primitive: the operation of JAX, on a signal and on weights, that ``read`` turns into this term.
        gains_from_tiles: whether many steps' products at once are quicker, because they share each fetch of a weight.
        keeps_to_channels: whether ``first_slab`` may succeed.
    """

    primitive: ClassVar[str | None] = None
    gains_from_tiles: ClassVar[bool] = True
    keeps_to_channels: ClassVar[bool] = False

    def __getattr__(self, name: str) -> Any:
        """The value of a field that this kind does not have."""
        defaults = {"source": None, "delay": 0, "weights": None, "shown": None, "changes_first": False}
        return defaults[name] if name in defaults else object.__getattribute__(self, name)

    def __init_subclass__(cls) -> None:
        KINDS.append(jax.tree_util.register_dataclass(dataclass(frozen=True)(cls)))

    @property
    def reach(self) -> int:
        """The furthest step back that is read."""
        return self.delay

    @abstractmethod
    def __call__(self, past: Past, moment: Moment, width: int) -> jax.Array:
        """What is added to a port of ``width`` neurons."""

    # A term may have a state, such as weights that change within a trial.

    def rest(self, trials: int) -> jax.Array | None:
        """The (trials, ...) state before the first step, if there is one."""
        return None

    @property
    def watched(self) -> tuple[str, ...]:
        """The signals besides the source that ``advance`` reads."""
        return ()

    def elementwise(self) -> Elementwise | None:
        """A function for which its twin gets a generated kernel. The CPU's kernels keep no state without one."""
        return None

    def at(self, state: jax.Array) -> "Term":
        """The term that acts in a step which begins in ``state``."""
        return self

    def advance(self, state: jax.Array, past: Past, sent: Mapping[str, jax.Array]) -> jax.Array:
        """The next state, once every block has ``sent`` its signals; or, if it ``changes_first``, before it acts."""
        return state

    # For the C++ twins.

    @classmethod
    def header(cls) -> Path:
        return Path(inspect.getfile(cls)).with_suffix(".h")

    def numbers(self) -> Sequence[int]:
        """The settings that the twins read, in their order."""
        return ()

    def matrix(self) -> jax.Array | None:
        """The weights as the twins read them, in two axes."""
        return self.weights

    def table(self, sources: int, targets: int) -> jax.Array | None:
        """int32 values that are too many for ``numbers``, such as wiring. In an export they follow those."""
        return None

    @property
    def reads_events(self) -> bool:
        """Whether its twin gains from a list of the source's values that are not zero."""
        return bool(jax.tree.leaves(self))

    def first_slab(self, count: int, sources: int, targets: int) -> "Term | None":
        """The term between the first of ``count`` equal parts of source and target, if it joins each pair alike.

        Its ``matrix``, which may differ from part to part, must have a column for each target.
        """
        return None

    def as_products(self) -> "Sequence[Term] | None":
        """``Dense`` and ``Sparse`` terms that add up to this one. Without them, a loop gets no kernel on a GPU."""
        return None

    # For counts, exchange and users' networks. The defaults suit any linear map of one step's signal.

    def synapses(self) -> np.ndarray:
        """True for each of ``weights`` that is a synapse, and not a zero that only fills the array."""
        return np.ones(self.weights.shape, bool)

    def pairs_without_synapse(self, sources: int, targets: int) -> np.ndarray:
        """For each source neuron, the weights that a full matrix would have and ``weights`` leaves out."""
        return np.zeros(sources, int)

    def fan_out(self, present: np.ndarray, sources: int, targets: int) -> np.ndarray:
        """For each source neuron, the number of targets that it reaches through the weights that are ``present``."""
        wiring: Any = replace(self, weights=jnp.asarray(present, jnp.float32))  # type: ignore[type-var]
        reached = jax.grad(lambda x: wiring(lambda _: x, None, targets).sum())(jnp.zeros((1, sources), jnp.float32))
        return np.rint(reached[0]).astype(np.int64)

    def maps(self, shape: Shape, width: int) -> list[tuple[Map, ...]]:
        """Rows of maps from a source of this shape, whose results add up to the term, less its ``delay``."""
        moment: Any = None
        return [(Matrix(np.asarray(self(lambda _: jnp.eye(np.prod(shape)), moment, width), float)),)]

    @classmethod
    def read(cls, params: Mapping[str, Any], shape: Shape, source: str, delay: int, weights: jax.Array) -> "Term":
        """The term for a ``primitive`` with these ``params``, on a signal of this shape in each trial."""
        raise NotImplementedError
