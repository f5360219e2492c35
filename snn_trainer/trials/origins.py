"""Which steps of which recording each trial holds, so that a split can keep a step from both of its sides.

Origins are int64 (N, 3): a recording's identity, the trial's first step in it, and the step after its last. The
identity is a checksum of the inputs, so it is the same wherever and however often a recording is loaded.
"""

from collections import Counter

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from .store import Store


def derived(store: Store, starts: np.ndarray | None) -> np.ndarray:
    """The origins of trials that were never given any: one recording if they have ``starts``, or else one each."""
    rows = np.arange(len(store.lengths))
    digests = [store.digest(row) for row in rows.tolist()]
    if starts is not None:
        return spans([sum(digests)] * len(rows), starts, store.lengths)
    # Two trials may be alike by chance, as silent ones are, and are then still two.
    seen: Counter[int] = Counter()
    identities: dict[tuple[Store, int], int] = {}
    sources = store.sources(rows)
    for source, digest in zip(sources, digests, strict=True):
        if source not in identities:
            identities[source] = digest + seen[digest]
            seen[digest] += 1
    return spans([identities[source] for source in sources], np.zeros(len(rows), np.int64), store.lengths)


def spans(identities: list[int], firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.column_stack([np.array([x % 2**63 for x in identities], np.int64), firsts, firsts + lengths])


def checked_origins(origins: ArrayLike, trials: int) -> np.ndarray:
    array = np.asarray(origins)
    if array.shape != (trials, 3) or array.dtype.kind != "i":
        raise InputError(f"origins should be integers of shape ({trials}, 3), not {array.dtype} of {array.shape}.")
    return array.astype(np.int64)


def narrowed(origins: np.ndarray, lengths: np.ndarray, firsts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The origins of the steps ``firsts`` to ``stops`` of trials that have these ``lengths``.

    A trial whose inputs were resampled no longer counts the recording's steps, so each part of it stands for the whole.
    """
    is_exact = origins[:, 2] - origins[:, 1] == lengths
    parts = np.column_stack([origins[:, 0], origins[:, 1] + firsts, origins[:, 1] + stops])
    return np.where(is_exact[:, None], parts, origins)


def on_one_clock(origins: np.ndarray) -> np.ndarray:
    """(N, 2) first steps and stops, where each recording follows the one that appears before it."""
    _, appears, recording = np.unique(origins[:, 0], return_index=True, return_inverse=True)
    firsts = np.full(len(appears), np.iinfo(np.int64).max)
    stops = np.full(len(appears), np.iinfo(np.int64).min)
    np.minimum.at(firsts, recording, origins[:, 1])
    np.maximum.at(stops, recording, origins[:, 2])
    shifts = np.zeros(len(appears), np.int64)
    end = 0
    for number in appears.argsort():
        shifts[number] = max(0, end - firsts[number])
        end = stops[number] + shifts[number]
    return origins[:, 1:] + shifts[recording, None]


def overlaps(origins: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(N,) how many of the ``others`` share a step with each trial."""
    own, theirs = np.split(on_one_clock(np.concatenate([origins, others])), [len(origins)])
    begun = np.sort(theirs[:, 0]).searchsorted(own[:, 1], side="left")
    return begun - np.sort(theirs[:, 1]).searchsorted(own[:, 0], side="right")
