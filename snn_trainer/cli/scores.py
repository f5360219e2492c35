"""Averaging scores over seeds, and printing them."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def over_seeds(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each score's mean over the seeds, and as ``<score>_std`` its sample standard deviation."""
    summary: dict[str, Any] = {}
    for name, first in runs[0].items():
        values = [run.get(name) for run in runs]
        if isinstance(first, Mapping):
            summary[name] = over_seeds([run.get(name, {}) for run in runs])
        elif len(finite := [x for x in values if isinstance(x, float) and math.isfinite(x)]) == len(runs):
            summary[name] = statistics.fmean(finite)
            if len(runs) > 1:
                summary[f"{name}_std"] = statistics.stdev(finite)
        elif all(value == first for value in values):
            summary[name] = first
    return summary


def lines(scores: Mapping[str, object], indent: str = "") -> Iterator[str]:
    for name, value in scores.items():
        if isinstance(value, Mapping):
            yield f"{indent}{name}:"
            yield from lines(value, indent + "  ")
        elif name.removesuffix("_std").removesuffix("_interval") not in scores.keys() - {name}:
            spread = f" ± {scores[f'{name}_std']:.2g}" if f"{name}_std" in scores else ""
            if isinstance(ends := scores.get(f"{name}_interval"), list):
                spread = f" (95 % interval {' to '.join(map(_shown, ends))})"
            yield f"{indent}{name}: {_shown(value)}{spread}"


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value)


def as_json(scores: object) -> str:
    """With null for a score that is not defined, since JSON has no NaN."""
    return json.dumps(json.loads(json.dumps(scores), parse_constant=lambda _: None))
