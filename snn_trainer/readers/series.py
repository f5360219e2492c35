"""Targets that change within a trial: a sampled signal, resampled onto the bins."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..trials.binning import Bins, slack_of
from ..trials.limits import check_size
from .choice import DropTally
from .labels import targets_of
from .request import Request
from .table import ColumnTable, shortlist

_GAP = 1.75  # Usual intervals between two samples, from which on one is missing between them.
_MOST_STATES = 20  # Distinct whole numbers up to which one target a step is a class.


@dataclass
class Series:
    """(n, K) ``values``, NaN where they were not measured, at (n,) ``times`` in seconds.

    Attributes:
        held: each value lasts until the next, and the last for one usual interval or, if ``endless``, for ever.
        numbers_things: the values stand for images or the like, and so are classes.
        turns: the size of a full turn, for each component that is an angle.
        unit: that of the values, if the file states it.
    """

    name: str
    times: np.ndarray
    values: np.ndarray
    held: bool = False
    endless: bool = False
    numbers_things: bool = False
    turns: dict[int, float] = field(default_factory=dict)
    unit: str = ""

    def __post_init__(self) -> None:
        known = np.isfinite(self.times)
        self.times, self.values = self.times[known], self.values[known]
        steps = np.diff(self.times)
        if not (steps > 0).any():
            raise InputError(f"{self.name} needs samples at two different times at least.")
        if (steps < 0).any():
            at = int((steps < 0).argmax())
            raise InputError(
                f"the times of {self.name} must ascend, but {self.times[at + 1]:g} s follows {self.times[at]:g} s."
            )
        self.interval = float(np.median(steps[steps > 0]))

    @property
    def span(self) -> tuple[float, float]:
        return float(self.times[0]), float(self.times[-1]) + self.interval * (1 - 1e-3)

    @property
    def is_even(self) -> bool:
        """Whether nearly all samples are equally far apart."""
        return bool(np.mean(np.abs(np.diff(self.times) / self.interval - 1) < 0.1) > 0.9)

    def on_the_circle(self) -> "Series":
        """With each angle as its cosine and its sine, which can be averaged and regressed on where angles cannot."""
        columns = []
        for component, column in enumerate(self.values.T):
            turn = self.turns.get(component)
            columns += [column] if turn is None else [part(2 * np.pi * column / turn) for part in (np.cos, np.sin)]
        return replace(self, values=np.column_stack(columns), turns={})

    def resampled(self, start: float, steps: int, dt: float, *, states: bool) -> np.ndarray:
        """(steps, K) values in bins of ``dt`` ms from ``start`` on, NaN in a gap.

        A bin takes the mean of its samples, if it has at least half of those that fit in it. Where samples are
        further apart than bins, it takes the line between the two around its middle. ``states`` are never mixed: a
        bin takes the last one at or before its middle, as it does of a series that is ``held``.
        """
        edges = start + np.arange(steps + 1) * dt / 1000
        middles = edges[:-1] + dt / 2000
        if self.held:
            last = np.searchsorted(self.times, middles + slack_of(middles, middles)) - 1
            known = (last >= 0) & (self.endless | (middles <= self.span[1]))
            return np.where(known[:, None], self.values[last], np.nan)
        after = np.searchsorted(self.times, middles + slack_of(middles, middles)).clip(1, len(self.times) - 1)
        span = self.times[after] - self.times[after - 1]
        share = (middles - self.times[after - 1]) / np.where(span > 0, span, np.inf)
        left, right = self.values[after - 1], self.values[after]
        result = left + share[:, None] * (right - left)
        result[(np.abs(share - 0.5) > 0.5 + 1e-6) | (span > _GAP * self.interval)] = np.nan

        fit = dt / 1000 / self.interval
        if fit > 0.99:
            bounds = np.searchsorted(self.times, edges - slack_of(edges, edges))
            counts = np.diff(bounds)
            filled = np.flatnonzero(counts)
            sums = np.add.reduceat(self.values[: bounds[-1]], bounds[filled]) if len(filled) else result[:0]
            result[filled] = sums / counts[filled, None]
            result[counts < np.floor(fit + 0.01) / 2 - 0.5] = np.nan
        if states:
            result = np.where(np.isnan(result), np.nan, np.where(share[:, None] >= 1, right, left))
        return result


def are_classes(values: np.ndarray, request: Request) -> bool:
    """Whether (n, K) targets, one row a step, are classes: text, one-hot rows, or one of a few whole numbers."""
    if request.classes is not None or values.dtype == object:
        return True
    if request.regression or (values[np.isfinite(values)] % 1 != 0).any():
        return False
    known = values[np.isfinite(values).all(1)]
    return is_one_hot(known) or (values.shape[1] == 1 and len(np.unique(known)) <= _MOST_STATES)


def is_one_hot(values: np.ndarray) -> bool:
    return values.shape[1] > 1 and bool(np.isin(values, (0, 1)).all()) and values.sum(1).max(initial=0) == 1


def step_mask(lengths: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Bool (N, T), from whether each of all trials' steps, end to end, is ``scored``."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask[mask.copy()] = scored
    return mask


def unscored(lengths: np.ndarray, unusable: dict[str, np.ndarray]) -> tuple[np.ndarray | None, list[str]]:
    """The mask of trials without per-step targets, and lines for the report. See ``step_targets``."""
    steps = DropTally("steps to score", int(lengths.sum()))
    for reason, bad in unusable.items():
        steps.keep(~bad, f"{reason}; they stay in the trials, unscored")
    steps.require_some()
    return (None, []) if steps.kept.all() else (step_mask(lengths, steps.kept).T, steps.lines())


def series_targets(
    series: Series, bins: Bins, request: Request, unusable: dict[str, np.ndarray]
) -> tuple[dict[str, Any], list[str]]:
    """``step_targets`` of the series' values in these bins."""
    classes = (series.numbers_things and not request.regression) or are_classes(series.values, request)
    notes = []
    described = [(name, series.unit) for name in component_names(series.name, series.values.shape[1])]
    if series.turns and not classes:
        described = [
            part
            for component, (name, unit) in enumerate(described)
            for part in ([(f"cos {name}", ""), (f"sin {name}", "")] if component in series.turns else [(name, unit)])
        ]
        series = series.on_the_circle()
        notes.append(f"note: each angle of {series.name} becomes two targets, its cosine and its sine")
    values = [
        series.resampled(at, n, request.dt, states=classes) for at, n in zip(bins.start, bins.lengths, strict=True)
    ]
    targets, report = step_targets(values, request, unusable, classes=classes, described=described)
    return targets, report + notes


def component_names(name: str, count: int) -> list[str]:
    listed = [part.strip() for part in re.split(r",(?![^({]*[)}])", name)]
    return listed if len(listed) == count else [f"{name} {number + 1}" for number in range(count)]


def step_targets(
    per_trial: Sequence[np.ndarray],
    request: Request,
    unusable: dict[str, np.ndarray],
    *,
    classes: bool,
    described: Sequence[tuple[str, str]] = (),
) -> tuple[dict[str, Any], list[str]]:
    """The arguments of ``Trials`` for (T_i, K) targets with NaN gaps, and lines for the report.

    ``unusable`` gives further reasons not to score a step, each for all trials' steps end to end. ``described`` has
    each component's name and unit.
    """
    name = str(request.targets)
    values = np.concatenate(per_trial)
    lengths = np.array([len(trial) for trial in per_trial])
    steps = DropTally("steps with a target", len(values))
    if classes and values.shape[1] > 1:
        if not is_one_hot(np.nan_to_num(values)):
            raise InputError(f"--classes needs one target a step, but {name} has {values.shape[1]}.")
        values = np.where(values.sum(1) == 1, values.argmax(1), np.nan)[:, None]
    if not classes and np.isfinite(values).any():  # A component that was never measured is no gap in the others.
        values = np.where(np.isnan(values).all(0), 0, values)
    known = values[:, 0] != "" if values.dtype == object else np.isfinite(values).all(1)
    steps.keep(known, f"in gaps of {name}; they stay in the trials, unscored")
    for reason, bad in unusable.items():
        steps.keep(~bad, f"{reason}; they stay in the trials, unscored")
    steps.require_some(f"Are {name} and the spikes on one clock, and in one unit?")

    lines = steps.lines()
    names = target_info = None
    if classes:
        column = ColumnTable(name, {name: values[:, 0]}, len(values))
        scored, names = targets_of(column, name, steps.kept, request.classes, request.regression)
        lines.append(f"note: {name} is taken as a class at each step; --regression takes numbers as values")
    else:
        scored = values[steps.kept].astype(np.float32)
        constant = np.ptp(scored, axis=0) == 0
        if constant.all():
            raise InputError(f"{name} never changes, so there is nothing to learn.")
        kept = np.array(described or [(part, "") for part in component_names(name, len(constant))])[~constant]
        target_info = {"name": kept[:, 0]} | ({"unit": kept[:, 1]} if any(kept[:, 1]) else {})
        if constant.any():
            scored = scored[:, ~constant]
            which = shortlist(np.flatnonzero(constant) + 1)
            lines.append(f"note: of the {len(constant)} values of {name}, number {which} never changes and is left out")
    check_size("The targets", (lengths.max(), len(lengths), *scored.shape[1:]), np.float32)
    mask = step_mask(lengths, steps.kept)
    targets = np.zeros(mask.shape + scored.shape[1:], scored.dtype)
    targets[mask] = scored
    mask_or_none = None if steps.kept.all() else mask.T
    labels = {"classes": names, "target_info": target_info, "per_step": True}
    return {"targets": targets.swapaxes(0, 1), "mask": mask_or_none, **labels}, lines
