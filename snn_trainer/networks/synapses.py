"""The weights of a projection: a matrix, a convolution's kernel, or a list of synapses."""

import copy
import math
import zlib
from collections.abc import Callable
from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from ..circuit.geometry import Shape, within_groups
from ..errors import InputError, whole_number
from . import weights as shaping
from . import wiring as wires
from .part import Bounds, Part
from .wiring import Wiring

DENSEST_LISTED = 0.1
"""The largest share of a masked matrix whose synapses any back end would rather have as a list."""
_SMALLEST_LISTED = 2**16  # A smaller matrix stays in the cache.


class Synapses(Part):
    """The part of a ``Projection`` that holds its weights. See there for the arguments and attributes."""

    W: Any = None
    source: str
    target: str

    def __init__(
        self,
        weights: Any,
        connect: Any,
        mask: ArrayLike | None,
        self_connections: bool,
        bits: int | None,
        trained: bool,
        identity: bool,
        groups: int,
    ) -> None:
        super().__init__()
        self.is_sparse = connect is not None or issparse(weights)
        if connect is not None and issparse(weights):
            raise InputError("Sparse weights are the wiring too, so connect has no use. Give one of the two.")
        if self.is_sparse and mask is not None:
            raise InputError("A mask is for a full matrix. Leave those synapses out of the sparse wiring instead.")
        self.identity = bool(identity)
        self.trained = bool(trained) and not identity
        self.groups = whole_number("groups", groups)
        self.bits = shaping.checked_bits(bits)
        self.signs: np.ndarray | None = None
        self.gain: bm.Variable | None = None
        self.mask: bm.Variable | None = None
        self.senders: bm.Variable | None = None
        self.receivers: bm.Variable | None = None
        self._given = weights, connect, mask
        self._self_connections = self_connections
        self._prefix = ""
        self._shape: Shape | None = None  # Of the full weights, once they have a place.
        self._as_wired: Any = None  # W's value just after wiring, where it was given.
        self._unmasked: tuple[Any, Wiring | None, int | None] = None, None, None  # A mask, its synapses, their hash.
        self._on_edit: Callable[[], None] = _nothing

    @property
    def values(self) -> Any:
        """The weights in effect as a JAX array, which for a sparse projection has one value a synapse."""
        self._check_attached()
        if self.identity:
            return None
        masked = self.W.value if self.mask is None else jnp.where(self.mask.value, self.W.value, 0)
        return shaping.quantised(masked if self.gain is None else self.gain.value * masked, self.bits)

    @property
    def weights(self) -> Any:
        values = self.values
        if not self.is_sparse or isinstance(values, jax.core.Tracer):
            return values
        return self.by_trial(np.asarray(values)[None])[0]

    @weights.setter
    def weights(self, values: Any) -> None:
        self._edit("W", values)
        if self.gain is not None:
            self.gain.value = self._array(1.0)

    @property
    def sizes(self) -> Any:
        """The shape that the weights have as a full array."""
        self._check_attached()
        return self._shape

    @property
    def is_fresh(self) -> bool:
        """Whether the weights are still those that were drawn, at a gain of 1."""
        return not self.identity and self._is_as_drawn(self.W) and (self.gain is None or float(self.gain.value) == 1)

    def by_trial(self, values: np.ndarray) -> Any:
        """From a row of flat weights for each trial to (N, from, to), or to a list of sparse arrays."""
        if not self.is_sparse:
            return values.reshape(len(values), *self.sizes)
        kept: Any = slice(None) if self.mask is None else np.asarray(self.mask.value)
        return [self._wiring().chosen(kept).matrix(row[kept], self.sizes) for row in values]

    def mark_fresh(self) -> None:
        self._drawn[id(self.W)] = np.array(self.W.value)

    def prune(self, share: float) -> None:
        """Mask the smallest weights until this share of all is masked. They stay at zero through further training.

        For a sparse projection that is a share of its synapses.
        """
        self._check_weighted()
        allowed = np.ones(self.W.shape, bool) if self.mask is None else np.asarray(self.mask.value)
        kept = self._within_groups()
        kept[kept] = shaping.largest(np.asarray(self.W.value)[kept], allowed[kept], share)
        self._edit("mask", kept)

    def bounds(self) -> list[Bounds]:
        return self._wiring_bounds() if self.trained else []

    def _wiring_bounds(self) -> list[Bounds]:
        found = []
        if self.signs is not None:
            found.append(Bounds(self.W, *shaping.between_signs(self.signs_in_effect()), is_sign=True))
        if self.mask is not None:
            found.append(Bounds(self.W, *shaping.within_mask(self.mask.value)))
        return found

    def signs_in_effect(self) -> Any:
        """Signs that broadcast against ``W``, or None."""
        if self.signs is None or self.senders is None:
            return self.signs
        if (self.signs == self.signs[0]).all():
            return self.signs[0]
        senders = self.senders.value
        return jnp.asarray(self.signs)[senders, 0] if isinstance(senders, jax.core.Tracer) else self.signs[senders, 0]

    def revision(self) -> Any:
        self._survey_mask()
        return super().revision(), self._unmasked[2]

    def unmasked(self, share: float) -> Wiring | None:
        """The synapses that a mask leaves of a large matrix, if they are at most this share of it."""
        self._survey_mask()
        wiring = self._unmasked[1]
        return wiring if wiring is not None and len(wiring.senders) <= share * self.W.size else None

    # How a network or a layer builds it.

    def wire(self, rng: np.random.Generator) -> None:
        """Draw the wiring if it is given as a chance, unless the weights have changed since it was last drawn."""
        is_untouched = self.W is None or self._is_as_drawn(self.W) or self.W.value is self._as_wired
        if wires.is_chance(self._given[1]) and is_untouched and self.mask is None:
            self._wire_as_given(wires.by_chance(rng, self._given[1], self.sizes), None)

    def draw_weights(self, rng: np.random.Generator) -> None:
        """Each neuron's are scaled by its real number of inputs."""
        if self.identity:
            return
        own = copy.deepcopy(rng) if self.is_sparse else rng
        if self.is_sparse:  # So that what is drawn next is as in its masked twin.
            rng.bit_generator.advance(math.prod(self.sizes))  # type: ignore[attr-defined]
        if self._is_as_drawn(self.W) or not self.is_sparse:
            self._redraw(self.W, self._masked_by_hand(self._first_weights(own)))
        self._check_weights(np.asarray(self.W.value))

    def _first_weights(self, rng: np.random.Generator) -> np.ndarray:
        return shaping.balanced(self._unsigned(rng), self.signs_in_effect())

    def _unsigned(self, rng: np.random.Generator) -> np.ndarray:
        shape = self.W.shape
        is_recurrent = self.source == self.target and len(self.sizes) == 2 and len(set(self.sizes)) == 1
        spread = math.sqrt(3) if is_recurrent else 1.0  # Of uniform values, to match an orthogonal matrix's.
        mask = None if self.mask is None else np.asarray(self.mask.value)
        if self.receivers is not None:
            receivers = np.asarray(self.receivers.value)
            return spread * shaping.uniform(rng, np.bincount(receivers, mask)[receivers], shape)
        full = shape[0] if len(shape) == 2 else math.prod(shape[1:])
        inputs = (
            full if mask is None else mask.sum(0 if len(shape) == 2 else (1, 2, 3)[: len(shape) - 1], keepdims=True)
        )
        # Little is left of a matrix's orthogonality under a sparse mask, and drawing a large one is slow.
        if is_recurrent and (mask is None or mask.mean() > DENSEST_LISTED):
            return shaping.orthogonal(rng, full) * np.sqrt(full / np.maximum(inputs, 1))
        return spread * shaping.uniform(rng, inputs, shape)

    def _make_weights(self, shape: Shape) -> None:
        self._shape = shape
        weights, connect, mask = self._given
        if self.source != self.target:
            self._set(gain=bm.Variable(self._array(1.0)))
        if issparse(weights):
            wiring, values = wires.of_matrix(f"{self._prefix}weights", weights, self.sizes)
            self._wire_as_given(wiring, values)
        elif connect is not None:
            wires.check(f"{self._prefix}connect", connect, self.sizes)
            if weights is not None and np.ndim(weights):
                shaping.checked(f"{self._prefix}weights", weights, shape)
            if not wires.is_chance(connect):
                self._wire_as_given(*wires.of_connect(f"{self._prefix}connect", connect, self.sizes))
        else:
            shaping.check_room(shape)
            self._set(W=self._variable(shape, self.trained))
            if not self._self_connections:
                others = ~np.eye(shape[0], shape[1], dtype=np.bool_)
                mask = others if mask is None else others & shaping.checked_mask(f"{self._prefix}mask", mask, shape)
            self._edit("mask", mask)
            if weights is not None:
                self._edit("W", weights)

    def _wire_as_given(self, wiring: Wiring, entries: np.ndarray | None) -> None:
        """``entries`` are a sparse array's values, or how often a connector joins each pair."""
        if not self._self_connections:
            kept = wiring.senders != wiring.receivers
            wiring, entries = wiring.chosen(kept), None if entries is None else entries[kept]
        self._rewire(wiring)
        weights = self._given[0]
        if issparse(weights):
            self._edit("W", entries)
        elif weights is not None:
            self._edit("W", self._by_synapse(weights) * (1 if entries is None else entries))
        self._as_wired = self.W.value

    def _rewire(self, wiring: Wiring) -> None:
        self._drawn.pop(id(self.W), None)
        senders, receivers = (bm.Variable(jax.device_put(ends)) for ends in wiring)
        self._set(W=self._variable(senders.shape, self.trained), senders=senders, receivers=receivers, mask=None)
        self._on_edit()

    def _wiring(self) -> Wiring:
        assert self.senders is not None and self.receivers is not None
        return Wiring(np.asarray(self.senders.value), np.asarray(self.receivers.value))

    def _by_synapse(self, weights: Any) -> np.ndarray:
        """From one number, one a synapse, or a full matrix."""
        name = f"{self._prefix}weights"
        if np.ndim(weights) < 2:
            return shaping.checked_each(name, weights, self.W.shape)
        return shaping.checked(name, weights, self.sizes)[self._wiring()]

    def _assign_sparse(self, matrix: Any) -> None:
        """Entries outside the wiring make the array's own the wiring."""
        entries, values = wires.of_matrix(f"{self._prefix}weights", matrix, self.sizes)
        if (within := wires.aligned(self._wiring(), entries, values, self.sizes)) is None:
            shaping.check_signs(f"{self._prefix}weights", values, self.signs, entries)
            self._rewire(entries)
        self._edit("W", values if within is None else within)

    def _edit(self, name: str, value: Any) -> bool:
        if name not in ("W", "mask", "gain", "bits"):
            return False
        self._check_weighted()
        if name == "W" and self.is_sparse and issparse(value):
            self._assign_sparse(value)
        elif name == "W":
            value = value.toarray() if issparse(value) and value.shape == self.sizes else value
            label = f"{self._prefix}weights"
            values = self._by_synapse(value) if self.is_sparse else shaping.checked_each(label, value, self.W.shape)
            values = self._masked_by_hand(values)
            self._check_weights(values)
            self._give(self.W, values)
        elif name == "gain":
            if self.gain is None:
                return False
            gain = shaping.checked("gain", value, ())
            if gain < 0 and self.signs is not None:
                raise InputError(f"A gain of {gain} would turn the signs of Dale's law round.")
            self.gain.value = self._array(gain)
        elif name == "mask":
            self._set_mask(value)
        else:
            self._set(bits=shaping.checked_bits(value))
        self._on_edit()
        return True

    def _set_mask(self, mask: ArrayLike) -> None:
        if mask is None and self.groups == 1:
            self._set(mask=None)
            return
        given = True if mask is None else shaping.checked_mask(f"{self._prefix}mask", mask, self.W.shape)
        mask = jax.device_put(given & self._within_groups())
        if self.mask is None:
            self._set(mask=bm.Variable(mask))
        else:
            self.mask.value = mask
        masked = self._masked_by_hand(np.asarray(self.W.value))
        self._redraw(self.W, masked)
        self.W.value = self._array(masked)

    def _survey_mask(self) -> None:
        """While a step is traced, the mask is as it was last seen."""
        mask = None if self.mask is None else self.mask.value
        if mask is self._unmasked[0] or isinstance(mask, jax.core.Tracer):
            return
        wiring = None if mask is None else listed(np.asarray(mask))
        self._unmasked = mask, wiring, wiring and zlib.crc32(wiring.places(self.sizes).tobytes())

    def _within_groups(self) -> np.ndarray:
        return within_groups(self.W.shape, self.groups) if self.groups > 1 else np.ones(self.W.shape, bool)

    def _is_as_drawn(self, variable: bm.Variable) -> bool:
        """Weights that a mask holds at zero do not count."""
        if variable is not self.W or id(variable) not in self._drawn:
            return super()._is_as_drawn(variable)
        present, drawn = np.asarray(variable.value), self._drawn[id(variable)]
        return np.array_equal(self._masked_by_hand(present), self._masked_by_hand(drawn))

    def _masked_by_hand(self, weights: np.ndarray) -> np.ndarray:
        """In NumPy, which compiles nothing."""
        return weights if self.mask is None else np.where(np.asarray(self.mask.value), weights, 0)

    def _check_weights(self, values: np.ndarray) -> None:
        shaping.check_signs(f"{self._prefix}weights", values, self.signs, self._wiring() if self.is_sparse else None)

    def _check_attached(self) -> None:
        if "source_shape" not in vars(self):
            raise InputError(f"{self!r} has no weights until it is part of a Network. Give them to its constructor.")

    def _check_weighted(self) -> None:
        self._check_attached()
        if self.identity:
            raise InputError(f"{self!r} has identity=True, and so no weights.")


def listed(mask: np.ndarray) -> Wiring | None:
    """The synapses of a (from, to) mask, where the CPU's kernels would run them faster as a list."""
    if mask.ndim != 2 or mask.size < _SMALLEST_LISTED or not 0 < np.count_nonzero(mask) <= DENSEST_LISTED * mask.size:
        return None
    return Wiring.at(np.flatnonzero(mask), mask.shape)  # type: ignore[arg-type]


def _nothing() -> None:
    pass
