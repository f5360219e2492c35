"""Cutting a session's spikes into trials, with an account of what is left out."""

from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..trials.binning import Bins
from ..trials.clocks import check_pace, likely_unit, pace, per_second, spike_intervals, spike_seconds
from ..trials.limits import check_size
from ..trials.store import Events
from .expressions import check_stated_unit, failing, satisfies
from .spikes import Spikes
from .table import Table, shortlist


class Tally:
    """Which of some things are kept, and the first reason for which each other one was dropped."""

    def __init__(self, things: str, count: int) -> None:
        self.things, self.kept = things, np.ones(count, bool)
        self.reasons: list[str] = []

    def keep(self, good: np.ndarray, otherwise: str) -> None:
        dropped = np.count_nonzero(self.kept & ~good)
        self.kept &= good
        if dropped:
            self.reasons.append(f"{dropped:,} {otherwise}")

    def keep_where(self, table: Table, conditions: Sequence[str]) -> None:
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


class Session:
    """The chosen units' spikes, in seconds, with their channels."""

    def __init__(self, spikes: Spikes, conditions: Sequence[str], time_unit: str | None, own_unit: str | None) -> None:
        self.time_unit, self.notes = time_unit, list(spikes.notes)
        self.unit_known = own_unit is not None or spikes.rate is not None
        self.rate = spikes.rate or per_second(own_unit or time_unit)
        if spikes.rate is not None and own_unit is not None and per_second(own_unit) != spikes.rate:
            self.notes.append(f"spike times are read in {own_unit}, though params.py says {spikes.rate:g}Hz")
            self.rate = per_second(own_unit)
        if not self.unit_known:
            advice = "Give --time-unit {}, or --spike-time-unit if the trials' times are in another unit."
            check_stated_unit("The spikes' time", spikes.stated_unit, time_unit, advice)

        self.units = Tally("units", spikes.units.rows)
        self.units.keep_where(spikes.units, conditions)
        self.units.require_some()
        order = spikes.ascending()
        order = order[self.units.kept[order]]
        self.ids = spikes.units.columns["id"][order].tolist()
        self.observed = None if spikes.observed is None else [spikes.observed[row] / self.rate for row in order]
        if "group" in spikes.units.columns:
            noise = np.count_nonzero(spikes.units.columns["group"][order] == "noise")
            self.notes += [f"{noise} of the units are labelled noise; --keep-unit 'group!=noise' drops them"] * bool(
                noise
            )

        self.spikes = Tally("spikes", len(spikes.times))
        self.spikes.keep(self.units.kept[spikes.rows], "of dropped units")
        self.spikes.keep(np.isfinite(spikes.times), "that have no finite time")
        self.spikes.require_some()
        channel_of = np.zeros(spikes.units.rows, np.int32)
        channel_of[order] = np.arange(len(order))
        self.index = np.flatnonzero(self.spikes.kept)
        self.index = self.index[np.argsort(spikes.times[self.index], kind="stable")]
        self.times = spike_seconds(spikes.times[self.index], self.rate)
        self.channels = channel_of[spikes.rows[self.index]]

    def check_clock(self, start: np.ndarray, stop: np.ndarray) -> None:
        """Refuse spikes and trials, both in seconds, that look to be in different units or both in a wrong one."""
        times, channels = self.times[:500_000], self.channels[:500_000]
        intervals = spike_intervals(times[channels == channel] for channel in np.unique(channels)[:200])
        last, end = float(self.times[-1]), float(stop.max())
        ratio = last / end if last > 0 and end > 0 else 1.0
        spans = f"The spikes run to {last:,.6g} s but the trials to {end:,.6g} s."
        slow = len(intervals) == 0 or np.median(intervals) > 1
        outlast = ratio > 10 and np.mean(self.times > end) > 0.85
        if outlast and slow and not self.unit_known:
            raise InputError(
                f"{spans} The spike times look to be in {likely_unit(self.rate * ratio)}: say so with "
                "--time-unit, or with --spike-time-unit if the trials' columns are in another unit."
            )
        duration, spacing = pace(start, stop)
        if self.time_unit is None and duration > max(60, 20 * spacing):
            raise InputError(
                f"A trial lasts {duration:.4g} s though one starts every {spacing:.3g} s, so a column looks to be in "
                "ms: write COLUMN:ms. If the trials really are so long, give --time-unit s."
            )
        too_late = ratio < 0.05 and np.mean(start > last) > 0.5
        rate = per_second(self.time_unit)
        if too_late or (outlast and rate > 1 and len(start) > 1 and min(duration, spacing) < 0.02):
            guess = likely_unit(rate / ratio if too_late else rate * start.max() / last if start.max() > 0 else 1)
            raise InputError(
                f"{spans} The trials' times look to be in {guess}: give "
                "their unit as --time-unit and the spikes' as --spike-time-unit."
                + " Spike times that count from each trial's start need Trials.from_spike_times."
                * bool(too_late)
            )
        check_pace(intervals, start, stop, self.time_unit, "--time-unit")

    def cut(self, bins: Bins, pool: int) -> Events:
        first, after = (np.searchsorted(self.times, bound) for bound in bins.bounds())
        total = int((after - first).sum())
        check_size("The trials' spikes", (total,), np.int32, "Check where the trials start and stop.")
        covered = np.zeros(len(self.times) + 1, np.int32)
        np.add.at(covered, first, 1)
        np.add.at(covered, after, -1)
        inside = np.zeros(len(self.spikes.kept), bool)
        inside[self.index] = np.cumsum(covered[:-1]) > 0
        self.spikes.keep(inside, "that lie outside every kept trial")
        self.spikes.require_some(
            f"The spikes run from {self.times[0]:,.6g} to {self.times[-1]:,.6g} s and the trials from "
            f"{bins.start.min():,.6g} to {bins.stop.max():,.6g} s. Are they on one clock, and in one unit?"
        )
        if total > np.count_nonzero(inside):
            self.notes.append(f"trials overlap and each counts the spikes they share, which makes {total:,} in all")
        if (after == first).any():
            self.notes.append(f"{np.count_nonzero(after == first):,} of the kept trials have no spikes")
        self._note_unobserved(bins)
        spans = enumerate(map(slice, first, after))
        positions = [np.sort(bins.positions(i, self.times[span], self.channels[span] // pool)) for i, span in spans]
        return Events.of(positions, bins.lengths, bins.channels)

    def _note_unobserved(self, bins: Bins) -> None:
        absent = []
        for unit, intervals in zip(self.ids, self.observed or (), strict=False):
            # An interval overlaps a trial unless it starts after it or has ended before it.
            begun = np.searchsorted(np.sort(intervals[:, 0]), bins.stop)
            ended = np.searchsorted(np.sort(intervals[:, 1]), bins.start, side="right")
            absent += [unit] * bool(len(intervals) and (begun <= ended).any())
        if absent:
            self.notes.append(f"by their obs_intervals, units {shortlist(absent)} were not recorded in some trials")

    def lines(self) -> list[str]:
        ids = f"  in channel order: {shortlist(self.ids, 8)}"
        return [*self.units.lines(), ids, *self.spikes.lines(), *(f"note: {note}" for note in self.notes)]
