"""Joining neurons that were recorded apart into one population, condition by condition."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError, whole_number
from .contents import Contents, from_arrays
from .joining import united_classes
from .origins import overlaps
from .union import Part, stacked

Condition = tuple[Any, ...]  # A class, and the value in each further column.


def conditions_of(part: Part, by: Sequence[str], name: str) -> dict[Condition, list[int]]:
    """The rows of each condition. Of trials that share steps, only one is taken."""
    data, rows = part
    if data.targets is None or data.per_step or data.targets.dtype.kind != "i" or data.targets[0].size > 1:
        raise InputError(f"Neurons are joined by condition, but {name} has no class for each trial.")
    if missing := [column for column in by if column not in data.info]:
        raise InputError(f"{name} has no column {missing[0]!r} to join by. Its columns are {list(data.info)}.")
    labels = data.targets.ravel().tolist()
    columns = [[data.classes[label] for label in labels] if data.classes else labels]
    columns += [data.info[column].tolist() for column in by]
    found = defaultdict(list)
    taken: list[int] = []
    may_overlap = data.may_overlap(rows)
    for row in rows.tolist():
        if not (may_overlap and taken and overlaps(data.origins[[row]], data.origins[taken])[0]):
            taken.append(row)
            found[tuple(column[row] for column in columns)].append(row)
    return found


def joined(parts: Sequence[Part], by: Sequence[str], seed: int, names: Sequence[str] = ()) -> Contents:
    """``names`` stand for the parts in messages, and in the channels' column "session"."""
    if len(parts) < 2:
        raise InputError(f"A population is joined from at least two recordings, not from {len(parts)}.")
    called = list(names) or [f"part {number}" for number in range(len(parts))]
    first = parts[0][0]
    for (data, _), name in zip(parts, called, strict=True):
        if data.dt != first.dt:
            raise InputError(f"{called[0]} has steps of {first.dt} ms, but {name} of {data.dt} ms.")
        if (data.classes is None) != (first.classes is None):
            raise InputError(f"Of {called[0]} and {name}, only one has names for its classes. Give both classes=.")
    each = [conditions_of(part, by, name) for part, name in zip(parts, called, strict=True)]
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    conditions: list[Condition] = []
    members = []  # For each trial, its row in each part.
    for condition in dict.fromkeys(condition for found in each for condition in found):
        sizes = [len(found.get(condition, ())) for found in each]
        if not min(sizes):
            raise InputError(
                f"{called[sizes.index(0)]} has no trial of the condition {', '.join(map(str, condition))}. Leave out "
                "that recording, or that condition."
            )
        conditions += [condition] * min(sizes)
        members += list(zip(*(rng.permutation(found[condition])[: min(sizes)] for found in each), strict=True))

    inputs, onsets, masks = zip(*(_side_by_side(parts, rows) for rows in members), strict=True)
    labels, *columns = zip(*conditions, strict=True)
    tables = [data.channel_info for data, _ in parts]
    widths = [data.store.channels for data, _ in parts]
    return from_arrays(
        list(inputs),
        targets=np.array(labels),
        classes=united_classes([data.classes or () for data, _ in parts]) or None,
        onsets=onsets,
        mask=None if all(mask.all() for mask in masks) else list(masks),
        dt=first.dt,
        info=dict(zip(by, map(np.array, columns), strict=True)),
        channel_info=stacked(tables, widths) | ({"session": np.repeat(names, widths)} if names else {}),
    )


def _side_by_side(parts: Sequence[Part], rows: Sequence[int]) -> tuple[np.ndarray, int, np.ndarray]:
    """One trial's (T, F) inputs, its onset, and the bool (T,) steps that every part scores."""
    members = [(data, row, int(data.events["onset"][row])) for (data, _), row in zip(parts, rows, strict=True)]
    before = min(onset for _, _, onset in members)
    after = min(int(data.store.lengths[row]) - onset for data, row, onset in members)
    frames = []
    scored = np.ones(before + after, bool)
    for data, row, onset in members:
        shared = slice(onset - before, onset + after)
        frames.append(data.store.frames(row)[shared])
        scored &= True if data.mask is None else data.mask[shared, row] != 0
    return np.hstack(frames), before, scored
