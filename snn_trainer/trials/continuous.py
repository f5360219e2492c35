"""One unbroken recording: reading it from arrays, and cutting it in time."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, positive, whole_number
from ..masks import labelled_steps, within
from .checks import as_array, as_numbers, as_vector
from .contents import Contents, around, from_arrays
from .limits import check_size
from .origins import narrowed, overlaps

Span = tuple[int, int, int]  # A row, its first step to keep, and the step after its last.


def recording(
    inputs: ArrayLike, targets: ArrayLike | None = None, mask: ArrayLike | None = None, **rest: Any
) -> Contents:
    """(T, F) inputs as one trial. A step whose targets are all NaN, or hold an infinity, is a gap."""
    inputs = as_numbers("inputs", inputs)
    if rest.get("batch_first"):
        raise InputError("batch_first has no meaning for one recording, whose inputs are (T, F).")
    if inputs.ndim == 1:
        inputs = inputs[:, None]
    if inputs.ndim != 2:
        raise InputError(f"The inputs of a recording must be (T, F): steps, channels. Their shape is {inputs.shape}.")
    steps = len(inputs)
    if targets is not None:
        targets = as_array("targets", targets)
        if targets.shape == (1, steps):
            targets = targets.T
        if targets.ndim not in (1, 2) or len(targets) != steps:
            hint = ""
            if targets.shape[-1:] == (steps,):
                hint = " Time comes first: pass targets.T."
            elif inputs.shape[1] in targets.shape:
                hint = " Time comes first: pass inputs.T, and likewise the targets if they need it."
            raise InputError(
                f"targets must have a row for each step of the inputs, which are {inputs.shape}, "
                f"but they are {targets.shape}.{hint}"
            )
        targets = targets[:, None]
    if mask is not None:
        mask = as_vector(as_numbers("mask", mask), steps)
        if mask.shape[:1] != (steps,) or mask.ndim > 2:
            raise InputError(f"mask must have one value a step, shape ({steps},) or ({steps}, K), not {mask.shape}.")
        mask = mask[:, None]
    if targets is not None and targets.dtype.kind == "f":
        values = targets.reshape(steps, 1, -1)
        known = np.isfinite(values).any(2) & ~np.isinf(values).any(2)
        if not known.any():
            raise InputError("No step has finite targets, so nothing could be scored.")
        if not known.all():
            mask = known if mask is None else within(mask, known)
    rest |= {"per_step": True, "continuous": True}
    return from_arrays(inputs[:, None], targets=targets, mask=mask, **rest)


def pieces(data: Contents, rows: np.ndarray, length: int, stride: int | None, warmup: int) -> Contents:
    """Pieces of ``length`` steps, one every ``stride``, each scored from ``warmup`` on."""
    length = whole_number("length, which counts steps,", length)
    warmup = whole_number("warmup, which counts steps,", warmup, least=0)
    if warmup >= length:
        raise InputError(f"warmup={warmup} leaves no step of length={length} to score. Both count steps.")
    stride = length - warmup if stride is None else whole_number("stride, which counts steps,", stride)
    lengths = data.store.lengths[rows]
    if length > lengths.max():
        raise InputError(f"length={length} is more than the {lengths.max()} steps to cut from. It counts steps.")
    count = int((np.maximum(lengths - length, 0) // stride + 1).sum())
    check_size("The pieces", (length, count, data.store.channels), data.store.frame_dtype, "Take a longer stride.")

    spans = []
    for row, steps in zip(rows.tolist(), lengths.tolist(), strict=True):
        for first in range(0, max(steps - length, 0) + 1, stride):
            stop = min(first + length, steps)
            scored_from = max(first + warmup, int(data.events["onset"][row]))
            if scored_from < stop and (data.mask is None or data.mask[scored_from:stop, row].any()):
                spans.append((row, first, stop))
    if not spans:
        raise InputError(f"No piece has a step with a label after its warmup of {warmup}.")
    return cut(data, spans, warmup=warmup, continuous=False)


def split(data: Contents, rows: np.ndarray, fraction: float) -> tuple[Contents, Contents]:
    """The earlier part, and the later one that has ``fraction`` of the steps with a label."""
    if positive("fraction", fraction) >= 1:
        raise InputError(f"fraction is the share of steps to hold out and must be below 1, not {fraction}.")
    scored, total = _scored_steps(data, rows)
    if len(scored) < 2:
        raise InputError("A recording needs at least two steps with a label to be split.")
    held = min(max(round(fraction * len(scored)), 1), len(scored) - 1)
    return _without(data, rows, scored[-held], total)


def blocks(data: Contents, rows: np.ndarray, k: int) -> list[tuple[Contents, Contents]]:
    """``(rest, held_out)`` for ``k`` blocks that tile the recording, each with as many steps that have a label."""
    scored, total = _scored_steps(data, rows)
    if whole_number("k", k, least=2) > len(scored):
        raise InputError(f"{len(scored)} steps with a label cannot make {k} folds.")
    edges = [0, *(scored[len(scored) * fold // k] for fold in range(1, k)), total]
    return [_without(data, rows, first, stop) for first, stop in pairwise(edges)]


def _scored_steps(data: Contents, rows: np.ndarray) -> tuple[np.ndarray, int]:
    """The steps that have a label, counted through all the rows, and the number of all steps."""
    lengths = data.store.lengths[rows]
    total = int(lengths.sum())
    if data.mask is None:
        return np.arange(total), total
    return np.flatnonzero(labelled_steps(data.mask[:, rows]).T[np.arange(data.steps) < lengths[:, None]]), total


def _without(data: Contents, rows: np.ndarray, first: int, stop: int) -> tuple[Contents, Contents]:
    """What lies outside these steps, counted through all the rows, and what lies inside."""
    lengths = data.store.lengths[rows].tolist()
    offsets = (np.cumsum(lengths) - lengths).tolist()

    def spans(low: int, high: int) -> list[Span]:
        clipped = zip(rows.tolist(), offsets, lengths, strict=True)
        found = [(row, max(low - offset, 0), min(high - offset, length)) for row, offset, length in clipped]
        return [(row, begin, end) for row, begin, end in found if begin < end]

    held = cut(data, spans(first, stop))
    rest = _clear_of(data, spans(0, first) + spans(stop, sum(lengths)), held.origins)
    if not rest:
        raise InputError("These stretches repeat the same steps of a recording, and all of those are held out.")
    return cut(data, rest), held


def _clear_of(data: Contents, spans: list[Span], held: np.ndarray) -> list[Span]:
    """What remains of the spans without the steps of the origins ``held``, which several stretches may have."""
    origins = _origins(data, spans)
    clear = []
    for (row, first, stop), (recording, low, high), shared in zip(spans, origins, overlaps(origins, held), strict=True):
        if not shared:
            clear.append((row, first, stop))
        elif data.origins[row, 2] - data.origins[row, 1] == data.store.lengths[row]:
            free = np.ones(high - low, bool)
            for begin, end in np.maximum(held[held[:, 0] == recording, 1:] - low, 0):
                free[begin:end] = False
            edges = first + np.flatnonzero(np.diff(free, prepend=False, append=False))
            clear += [(row, begin, end) for begin, end in edges.reshape(-1, 2).tolist()]
    return clear


def _origins(data: Contents, spans: Sequence[Span]) -> np.ndarray:
    rows, firsts, stops = np.array(spans, np.int64).reshape(-1, 3).T
    return narrowed(data.origins[rows], data.store.lengths[rows], firsts, stops)


def cut(data: Contents, spans: Sequence[Span], *, warmup: int = 0, continuous: bool = True) -> Contents:
    """A trial of each span. Events before a span move to its start, and those after it to its end."""
    rows, firsts, stops = np.array(spans).T
    lengths = (stops - firsts).astype(np.int32)
    steps = int(lengths.max())
    inside = np.arange(steps)[:, None] < lengths
    sources = np.minimum(firsts + np.arange(steps)[:, None], data.steps - 1)

    def per_step(array: np.ndarray) -> np.ndarray:
        check_size("The pieces' targets", (*inside.shape, *array.shape[2:]), array.dtype, "Take a longer stride.")
        taken = array[sources, rows]
        taken[~inside] = 0
        return taken

    labels = data.labels(rows, with_steps=False)
    if data.per_step and data.targets is not None:
        labels["targets"] = per_step(data.targets)
    if data.mask is not None:
        labels["mask"] = per_step(data.mask)
    events = {name: np.clip(at - firsts, 0, lengths) for name, at in labels["events"].items()}
    unreached = events["onset"] == lengths
    if unreached.any():  # An onset must lie inside its trial, so the mask says that nothing is scored.
        labels["mask"] = within(inside if data.mask is None else labels["mask"], ~unreached[None])
    events["onset"] = np.minimum(np.maximum(events["onset"], warmup), lengths - 1)
    whole = data.store.lengths.astype(np.int64)
    starts = (np.cumsum(whole) - whole if data.starts is None else data.starts)[rows] + firsts
    labels |= {"events": events, "starts": starts, "origins": _origins(data, spans), "continuous": continuous}
    return around(data.store.cut(spans), steps, **labels)
