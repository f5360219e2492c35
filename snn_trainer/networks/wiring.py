"""Which neuron reaches which, in a sparse projection. Nothing here builds an array of from x to."""

import copy
import math
from numbers import Real
from typing import Any, NamedTuple

import brainpy as bp
import numpy as np
from scipy import sparse

from ..errors import InputError

MOST_SYNAPSES = 500_000_000
"""Of one projection. Training takes about 60 bytes for each."""

Sizes = tuple[int, int]
"""(from, to)."""

_AT_ONCE = 2**22  # Synapses that are drawn.


class Wiring(NamedTuple):
    """Synapses in the order of their senders, and then of their receivers. No pair occurs twice."""

    senders: np.ndarray  # int32, as are the next.
    receivers: np.ndarray

    @classmethod
    def at(cls, places: np.ndarray, sizes: Sizes) -> "Wiring":
        """From rising places in the flat (from, to) matrix."""
        senders, receivers = np.divmod(places, sizes[1])
        return cls(senders.astype(np.int32), receivers.astype(np.int32))

    def places(self, sizes: Sizes) -> np.ndarray:
        return self.senders.astype(np.int64) * sizes[1] + self.receivers

    def matrix(self, values: np.ndarray, sizes: Sizes) -> sparse.csr_array:
        starts = np.searchsorted(self.senders, np.arange(sizes[0] + 1, dtype=np.int32)).astype(np.int32)
        return sparse.csr_array((values, self.receivers, starts), shape=sizes, copy=True)

    def chosen(self, kept: np.ndarray) -> "Wiring":
        return Wiring(self.senders[kept], self.receivers[kept])


def is_chance(connect: object) -> bool:
    return isinstance(connect, Real) and not isinstance(connect, bool)


def check(name: str, connect: Any, sizes: Sizes) -> None:
    """Refuse what cannot be wired, before anything is drawn."""
    if is_chance(connect):
        if not 0 < connect <= 1:
            raise InputError(f"{name} is the chance of each synapse, above 0 and at most 1, not {connect}.")
        _check_count(connect * math.prod(sizes))
    elif isinstance(connect, bp.conn.TwoEndConnector):
        if any(own not in (None, size) for own, size in zip((connect.pre_num, connect.post_num), sizes, strict=True)):
            raise InputError(
                f"{name} was made for {connect.pre_num} x {connect.post_num} neurons, but is to join {sizes[0]} to "
                f"{sizes[1]}. Leave out its pre and post."
            )
        _check_count(_foreseen(connect, sizes))
    elif not (isinstance(connect, Wiring | np.ndarray) or sparse.issparse(connect)):
        raise InputError(
            f"{name} takes a chance such as 0.02, a connector of bp.conn, or a (from, to) matrix whose entries are the "
            f"synapses, not {connect!r}."
        )


def by_chance(rng: np.random.Generator, chance: float, sizes: Sizes) -> Wiring:
    """Each pair with that chance. The gaps between synapses are geometric, so only the synapses are drawn."""
    pairs = math.prod(sizes)
    parts = []
    last = -1
    while last < pairs:
        gaps = np.minimum(rng.geometric(chance, min(_AT_ONCE, int(1.05 * chance * pairs) + 64)), pairs + 1)
        places = last + np.cumsum(gaps)
        parts.append(Wiring.at(places[places < pairs], sizes))
        last = places[-1]
    return Wiring(*map(np.concatenate, zip(*parts, strict=True)))


def of_connect(name: str, connect: Any, sizes: Sizes) -> tuple[Wiring, np.ndarray]:
    """The wiring of a connector or a matrix, and how often each pair is joined."""
    if isinstance(connect, Wiring):
        return connect, np.ones(len(connect.senders), np.float32)
    if not isinstance(connect, bp.conn.TwoEndConnector):
        wiring, entries = of_matrix(name, connect, sizes)
        return wiring.chosen(entries != 0), np.ones(np.count_nonzero(entries), np.float32)
    try:
        sized = connect if connect.pre_num and connect.post_num else copy.copy(connect)(*sizes)
        senders, receivers = map(np.asarray, sized.require("coo"))
    except bp.errors.ConnectorError as error:
        raise InputError(f"{name} cannot join {sizes[0]} neurons to {sizes[1]}: {error}") from error
    return of_matrix(name, sparse.coo_array((np.ones(len(senders), np.float32), (senders, receivers)), sizes), sizes)


def of_matrix(name: str, matrix: Any, sizes: Sizes) -> tuple[Wiring, np.ndarray]:
    """The stored entries of a SciPy array, zeros among them, and their values. Entries in one place add up."""
    if matrix.shape != sizes or matrix.dtype.kind not in "biuf":
        raise InputError(f"{name} must be numbers of shape {sizes} (from, to), not {matrix.dtype} {matrix.shape}.")
    _check_count(getattr(matrix, "nnz", 0))
    rows = sparse.csr_array(matrix, copy=True)
    rows.sum_duplicates()
    if not np.isfinite(rows.data).all():
        raise InputError(f"{name} holds values that are not finite.")
    senders = np.repeat(np.arange(sizes[0], dtype=np.int32), np.diff(rows.indptr))
    return Wiring(senders, rows.indices.astype(np.int32)), rows.data


def aligned(wiring: Wiring, entries: Wiring, values: np.ndarray, sizes: Sizes) -> np.ndarray | None:
    """Each synapse's value among these entries, or else zero. None if a value that is not zero has no synapse."""
    own = wiring.places(sizes)
    wanted = entries.places(sizes)[values != 0]
    found = np.searchsorted(own, wanted)
    if (found == len(own)).any() or (own[found] != wanted).any():
        return None
    result = np.zeros(len(own), values.dtype)
    result[found] = values[values != 0]
    return result


def _foreseen(connector: Any, sizes: Sizes) -> float:
    """The number of synapses, for the connectors whose settings say it."""
    if isinstance(connector, bp.conn.All2All | bp.conn.FixedProb):
        return getattr(connector, "prob", 1) * getattr(connector, "pre_ratio", 1) * math.prod(sizes)
    each = {bp.conn.FixedPreNum: sizes[1], bp.conn.FixedPostNum: sizes[0], bp.conn.FixedTotalNum: 1}
    if type(connector) not in each:
        return 0
    return connector.num * (math.prod(sizes) if isinstance(connector.num, float) else each[type(connector)])


def _check_count(synapses: float) -> None:
    if synapses > MOST_SYNAPSES:
        raise InputError(
            f"That wiring has {synapses:,.0f} synapses, and the limit of one projection is {MOST_SYNAPSES:,}. "
            "Use fewer neurons, or a smaller chance."
        )
