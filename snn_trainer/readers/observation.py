"""When units were being recorded, by their ``obs_intervals``. At any other time they are not silent but unknown.

Each unit has (n, 2) intervals in seconds. One that lists none says nothing, and counts as recorded throughout.
"""

from collections.abc import Sequence

import numpy as np

_SAMPLES = 20_000  # The moments, spread evenly through the trials, at which the units are compared.


def unobserved(observed: Sequence[np.ndarray]) -> np.ndarray:
    """(n, 2) intervals in which some unit was not recorded."""
    return np.concatenate([np.zeros((0, 2)), *(_gaps(spans) for spans in observed if len(spans))])


def worth_keeping(observed: Sequence[np.ndarray], start: np.ndarray, stop: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Bool (units,): those that leave most data, counted as units times the trials' time in which all were recorded.

    The units that were recorded least go first, and those that were ``asked`` for never.
    """
    ends = np.cumsum(stop - start)
    elapsed = (np.arange(_SAMPLES) + 0.5) * ends[-1] / _SAMPLES
    trial = ends.searchsorted(elapsed)
    moments = stop[trial] - (ends[trial] - elapsed)
    seen = np.array([_holds(spans, moments) for spans in observed])
    order = np.lexsort((-seen.sum(1), ~asked))
    amounts = np.logical_and.accumulate(seen[order]).sum(1) * np.arange(1, len(order) + 1)
    count = max(len(order) - amounts[::-1].argmax(), np.count_nonzero(asked))
    return np.isin(np.arange(len(order)), order[:count])


def _holds(spans: np.ndarray, moments: np.ndarray) -> np.ndarray:
    begun, ended = (np.sort(edge).searchsorted(moments, side="right") for edge in spans.T)
    return (begun > ended) | (len(spans) == 0)


def _gaps(spans: np.ndarray) -> np.ndarray:
    spans = spans[spans[:, 0].argsort()]
    gaps = np.column_stack([np.append(-np.inf, np.maximum.accumulate(spans[:, 1])), np.append(spans[:, 0], np.inf)])
    return gaps[gaps[:, 1] - gaps[:, 0] > 1e-9]
