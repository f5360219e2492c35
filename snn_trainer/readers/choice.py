"""Which trials and units are kept, with an account of those that are not."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import InputError
from ..trials.binning import slack_of
from ..trials.clocks import pace, per_second
from .expressions import Times, failing, named_values, satisfies
from .labels import label_notes, labelled, targets_of
from .request import USUAL_COLUMNS, Request
from .table import ColumnTable, fold, matches, shortlist

_QUALITY_COLUMNS = ("group", "cluster_group", "quality", "cluster_quality", "unit_quality", "label", "KSLabel")


class DropTally:
    """Which of some things are kept, and the first reason for which each other one was dropped."""

    def __init__(self, things: str, count: int) -> None:
        self.things = things
        self.kept = np.ones(count, bool)
        self.reasons: list[str] = []

    def keep(self, good: np.ndarray, otherwise: str) -> None:
        dropped = np.count_nonzero(self.kept & ~good)
        self.kept &= good
        if dropped:
            self.reasons.append(f"{dropped:,} {otherwise}")

    def keep_where(self, table: ColumnTable, conditions: Sequence[str]) -> None:
        for condition in conditions:
            good = satisfies(table, condition)
            self.keep(good, failing(table, condition, self.kept & ~good))

    def require_some(self, advice: str = "") -> None:
        if not self.kept.any():
            reasons = "; ".join(self.reasons) or "there are none"
            raise InputError(f"No {self.things} are left: {reasons}. {advice}".strip())

    def lines(self) -> list[str]:
        head = f"{self.things}: kept {np.count_nonzero(self.kept):,} of {len(self.kept):,}"
        return [head, *(f"  dropped {reason}" for reason in self.reasons)]


def chosen_units(things: str, units: ColumnTable, conditions: Sequence[str]) -> DropTally:
    """The units that meet the conditions. Those labelled noise are kept only if a condition names them."""
    tally = DropTally(things, units.rows)
    tally.keep_where(units, conditions)
    columns = (found for name in _QUALITY_COLUMNS for found in matches(name, units.columns))
    column = next((name for name in columns if units.columns[name].dtype == object), None)
    if column is not None and not any("noise" in map(fold, named_values(units, x)[1]) for x in conditions):
        is_noise = np.array([fold(cell) == "noise" for cell in units.columns[column]], bool)
        advice = f"--keep-unit '{column}={'|'.join(sorted(set(units.columns[column]) - {''}))}' keeps them"
        tally.keep(~is_noise | named_by_id(units, conditions), f"labelled noise ({advice})")
    tally.require_some()
    return tally


def named_by_id(units: ColumnTable, conditions: Sequence[str]) -> np.ndarray:
    """Which units a condition such as ``id=3|7`` asks for one by one."""
    lists = [x for x in conditions if (named := named_values(units, x))[0] == "id" and named[1]]
    return np.any([np.zeros(units.rows, bool), *(satisfies(units, x) for x in lists)], axis=0)


class ChosenTrials:
    """The rows of a table that make a trial: their times in seconds, their labels and their other columns.

    Args:
        defaults: sums for the start and the stop, in place of the usual columns, where the request gives none.
        invalid: (n, 2) intervals in seconds that a trial may not overlap.
    """

    def __init__(
        self, table: ColumnTable, request: Request, defaults: Mapping[str, str], invalid: np.ndarray | None = None
    ) -> None:
        if table.rows == 0:
            raise InputError(f"{table.source} holds no trials.")
        self.table = table
        self.tally = DropTally("trials", table.rows)
        self.tally.keep_where(table, request.keep)
        if request.label is not None:
            self.tally.keep(*labelled(table, request.label, request.classes, self.tally.kept))
        self.tally.require_some()
        self._request = request
        self._all_times = times = self._times({**defaults, **request.sums}, request.time_unit)
        if invalid is not None:
            overlaps = overlapping(invalid, times["start"], times["stop"])
            self.tally.keep(~overlaps, "that overlap the file's invalid_times (--keep-invalid keeps them)")
        self._take_kept()

    def keep(self, good: np.ndarray, otherwise: str, advice: str = "") -> None:
        """Of the trials chosen so far, keep only the ``good`` ones."""
        self.tally.keep(np.isin(np.arange(self.table.rows), self.rows[good]), otherwise)
        self._take_kept(advice)

    def _take_kept(self, advice: str = "") -> None:
        table, request = self.table, self._request
        self.tally.require_some(advice)
        self.rows: np.ndarray = np.flatnonzero(self.tally.kept)
        self.events = {name: at[self.rows] for name, at in self._all_times.items()}
        self.start = self.events.pop("start")
        self.stop = self.events.pop("stop")
        self.info = table.info(self.rows)
        self.targets: np.ndarray | None = None
        self.classes: tuple[str, ...] | None = None
        self.notes = list(table.notes)
        if request.label is not None:
            labels = targets_of(table, request.label, self.tally.kept, request.classes, request.regression)
            self.targets, self.classes = labels
            self.notes += label_notes(request.label, self.classes) if request.classes is None else []

    def _times(self, sums: dict[str, str], time_unit: str | None) -> dict[str, np.ndarray]:
        table, tally = self.table, self.tally
        for edge, names in USUAL_COLUMNS.items():
            column = sums.get(edge) or table.first_of(names)
            if column is None:
                raise InputError(f"{table.source} has no column {names[0]!r}, so --{edge} is needed. {table.listing()}")
            sums[edge] = column
        sheet = Times(table, sums, time_unit, tally.kept)
        times = {name: sheet.of(name) for name in sums}
        for name, at in times.items():
            tally.keep(np.isfinite(at), f"whose {name} ({sums[name]}) is empty or NaN")
        tally.require_some("A time can also be counted from another, as in --stop onset+500ms.")

        times = {name: np.where(tally.kept, at, 0) for name, at in times.items()}
        low, high = times["start"], times["stop"]
        slack = slack_of(low, high)
        example = ", ".join(f"{name} {at[tally.kept][0]:,.6g} s" for name, at in times.items())
        advice = (
            f"The first has {example}. All must be on the session's clock and in one unit: add the start to a time "
            f"that counts from it, as in {sums['start'].partition('+')[0]}+COLUMN."
        )
        spacing = pace(low[tally.kept], high[tally.kept])[1]
        if per_second(time_unit) > 1 and 0 < spacing < 0.02:
            advice += f" Read in {time_unit}, a trial starts every {spacing:.2g} s: the times look to be in s."
        tally.keep(high - low > slack, "that do not stop after they start")
        for name, at in times.items():
            if name not in USUAL_COLUMNS:
                inside = (at >= low - slack) & (at < high - slack if name == "onset" else at <= high + slack)
                tally.keep(inside, f"whose {name} lies outside the trial")
        tally.require_some(advice)
        return times

    def overlong(self) -> str | None:
        """Words for trials that last so much longer than the rest that a time is probably mistyped."""
        durations = self.stop - self.start
        usual = np.sort(durations)[(len(durations) - 1) // 2]
        longest = int(durations.argmax())
        others = (self.start > self.start[longest]) & (self.start < self.stop[longest])
        if durations[longest] <= (5 if others.sum() > 1 else 20) * usual:
            return None
        ids = self.info["id"]
        name = shortlist([ids[longest]])
        leave_out = f", or leave it out with --keep 'id!={name}'" if np.count_nonzero(ids == ids[longest]) == 1 else ""
        return (
            f"trial {name} ({self.table.where(self.rows[longest])}) runs from {self.start[longest]:,.6g} to "
            f"{self.stop[longest]:,.6g} s, though a usual one lasts {usual:.3g} s. If its start or stop time is "
            f"mistyped, correct it{leave_out}"
        )


def overlapping(intervals: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Whether any of the (n, 2) ``intervals`` overlaps each span: one has begun before its stop and is not yet over."""
    slack = slack_of(start, stop)
    begun = np.searchsorted(np.sort(intervals[:, 0]), stop - slack)
    ended = np.searchsorted(np.sort(intervals[:, 1]), start + slack, side="right")
    return begun > ended


def channel_info(units: ColumnTable, rows: np.ndarray, pool: int) -> dict[str, np.ndarray]:
    """The columns of the units at ``rows``. A pooled channel lists its units' values, as in "3+4"."""
    info = units.info(rows)
    if pool == 1:
        return info
    groups = [slice(first, first + pool) for first in range(0, len(rows), pool)]
    return {
        name: np.array(["+".join(dict.fromkeys(values[group].astype(str))) for group in groups])
        for name, values in info.items()
    }
