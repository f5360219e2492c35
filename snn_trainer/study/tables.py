"""The tables that a study writes."""

import csv
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..files import atomic
from ..recording import Recording
from ..trials import Trials
from .rows import Rows

_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")  # A class may be named -1.


def write_table(path: str | os.PathLike[str], columns: Mapping[str, Iterable[object]]) -> None:
    with atomic(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))


def answer_columns(recording: Recording, rows: Rows, **others: np.ndarray) -> dict[str, Any]:
    """For each row: where it is, its trial's info, the target, the network's answer and those of ``others``."""
    answers = {} if recording.targets is None else {"true": rows.take(recording.targets)}
    answers |= {"network": rows.answers(recording.outputs, recording.predictions), **others}
    place = {"trial": rows.trials, "step": rows.steps} if rows.per_step else {"trial": rows.trials}
    given: dict[str, Any] = {}
    names = dict(enumerate(recording.classes or ()))
    for name, values in answers.items():
        if values.ndim == 2:
            given |= {f"{name}_{k}": column.astype(np.float32) for k, column in enumerate(values.T)}
        else:
            given[name] = values if name == "fold" else [names.get(label, label) for label in values.tolist()]
    trials = place["trial"]
    info = {f"info_{name}" if name in place | given else name: x[trials] for name, x in recording.info.items()}
    return place | info | given


def target_names(trials: Trials) -> list[str] | None:
    """Each float target's name with its unit, as far as the trials know them."""
    known = trials.target_info
    if not known.keys() & {"name", "unit"}:
        return None
    count = len(next(iter(known.values())))
    names, units = known.get("name", [f"Target {k}" for k in range(count)]), known.get("unit", [""] * count)
    return [f"{name} ({unit})" if unit else str(name) for name, unit in zip(names, units, strict=True)]


def _cell(value: object) -> Any:
    """A spreadsheet takes text that starts like a formula for one, unless an apostrophe comes first."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
