"""Cutting a session's spikes into trials, with an account of what is left out."""

from typing import Any

import numpy as np

from ..errors import InputError
from ..trials import Trials
from ..trials.binning import Bins
from ..trials.clocks import check_pace, likely_unit, pace, per_second, spike_intervals, spike_seconds
from ..trials.contents import around
from ..trials.core import from_contents
from ..trials.limits import MAX_BINS, check_size
from ..trials.origins import spans
from ..trials.store import Events
from .choice import ChosenTrials, DropTally, channel_info, chosen_units, named_by_id, overlapping
from .expressions import check_stated_unit
from .observation import unobserved, worth_keeping
from .request import Request
from .series import Series, series_targets, step_mask, unscored
from .spikes import Spikes
from .table import ColumnTable, shortlist

MAX_CONTINUOUS_BINS = 20_000_000
_SILENCE = 10.0  # Seconds before the first spike and after the last one, beyond which nothing was being recorded.
_UNOBSERVED = "outside the units' obs_intervals (--keep-invalid takes that time for silence)"


def convert_session(
    spikes: Spikes, table: ColumnTable | None, series: Series | None, request: Request, dense: bool
) -> tuple[Trials, list[str]]:
    """The table's trials or, without a table, one recording. ``dense`` says that they will be saved as a .npz."""
    session = Session(spikes, request)
    continuous = request.continuous or (table is None and series is not None)
    span = {}
    if continuous:
        request.refuse("one continuous recording", "keep", "onset", "events")
        first, last = (min(session.times[0], 0), session.times[-1] + 1e-6) if series is None else series.span
        if series is not None and last - first > 100 * max(np.ptp(session.times), 1) and not request.sums:
            raise InputError(
                f"The spikes run to {session.times[-1]:,.6g} s but {request.targets} to {last:,.6g} s. Give the unit "
                "of its times as --time-unit and the spikes' as --spike-time-unit, or a part with --start and --stop."
            )
        span = {"start": f"{first:.17g}s", "stop": f"{last:.17g}s"}
    table = (table or ColumnTable("A session without --trials", {}, 1)).with_ids()
    invalid = None if spikes.invalid is None or request.keep_invalid else spikes.invalid / per_second(request.time_unit)
    chosen = ChosenTrials(table, request, span, None if continuous else invalid)
    start, stop = chosen.start, chosen.stop
    if spikes.has_trial_column and len(start) > 1 and np.ptp(start) < np.min(stop - start) / 2:
        raise InputError(
            "The spike table has a trial column and the trials all start together, so each would get the spikes "
            "of all. For times that count from each trial's start, use Trials.from_spike_times."
        )
    overlong = chosen.overlong()
    try:
        session.check_clock(start, stop)
        limit = MAX_CONTINUOUS_BINS if continuous else MAX_BINS
        if session.observed is not None:
            session.keep_observed(start, stop)
            _keep_observed(chosen, session, Bins(start, stop, request.dt, 1, limit))
            start, stop = chosen.start, chosen.stop
        channels = -(-len(session.ids) // request.pool)
        bins = Bins(start, stop, request.dt, channels, limit)
        longest = int(bins.lengths.max())
        if dense:
            check_size("Dense inputs", (longest, len(start), channels), np.uint8, "Take wider bins, or save as .h5.")
        store = session.cut(bins, request.pool)
    except InputError:
        if overlong is None:
            raise
        raise InputError(f"The trials cannot be binned: {overlong}.") from None

    rest: dict[str, Any] = {"targets": chosen.targets, "classes": chosen.classes}
    lines = [*([] if continuous else chosen.tally.lines()), *session.lines()]
    unusable = session.unobserved_steps(bins) | (session.unrecorded_steps(bins, invalid) if continuous else {})
    if series is None:
        rest["mask"], report = unscored(bins.lengths, unusable)
    else:
        rest, report = series_targets(series, bins, request, unusable)
    lines += report
    if continuous:
        lines.append(f"note: this is one continuous recording, from {start[0]:,.6g} to {stop[0]:,.6g} s")
    else:
        rest |= {
            "events": {name: bins.steps(at) for name, at in chosen.events.items()},
            "info": chosen.info,
            "origins": _origins(bins, store),
        }
    contents = around(store, longest, dt=request.dt, channel_info=session.channel_info, continuous=continuous, **rest)
    return from_contents(contents), lines + [f"note: {note}" for note in [*chosen.notes, overlong] if note]


def _keep_observed(chosen: ChosenTrials, session: "Session", bins: Bins) -> None:
    """Drop the trials in which no step from the onset on was recorded."""
    observed = step_mask(bins.lengths, ~session.unobserved_steps(bins)[_UNOBSERVED])
    onsets = bins.steps(chosen.events.get("onset", bins.start))
    chosen.keep((observed & (np.arange(observed.shape[1]) >= onsets[:, None])).any(1), f"that lie {_UNOBSERVED}")


def _origins(bins: Bins, store: Events) -> np.ndarray | None:
    """Where in the session each trial lies, if some overlap, so that a split can keep those apart."""
    order = bins.start.argsort()
    if not (bins.start[order][1:] < (bins.stop - bins.slack)[order][:-1]).any():
        return None
    firsts = np.floor((bins.start - bins.start.min() + bins.slack) / bins.width).astype(np.int64)
    return spans([sum(map(store.digest, range(len(order))))] * len(order), firsts, bins.lengths)


def _edges(bins: Bins) -> tuple[np.ndarray, np.ndarray]:
    """When each of all trials' steps, end to end, starts and stops."""
    check_size("The trials' steps", (int(bins.lengths.sum()),), np.float64, "Take wider bins.")
    start = np.concatenate([at + np.arange(n) * bins.width for at, n in zip(bins.start, bins.lengths, strict=True)])
    return start, np.minimum(start + bins.width, bins.stop.repeat(bins.lengths))


class Session:
    """The chosen units' spikes, in seconds, with their channels."""

    def __init__(self, spikes: Spikes, request: Request) -> None:
        time_unit, own_unit = request.time_unit, request.spike_time_unit
        self.time_unit = time_unit
        self.notes = list(spikes.notes)
        self.unit_known = own_unit is not None or spikes.rate is not None
        self.rate = spikes.rate or per_second(own_unit or time_unit)
        if spikes.rate is not None and own_unit is not None and per_second(own_unit) != spikes.rate:
            self.notes.append(f"spike times are read in {own_unit}, though the files say {spikes.rate:g}Hz")
            self.rate = per_second(own_unit)
        if not self.unit_known:
            advice = "Give --time-unit {}, or --spike-time-unit if the trials' times are in another unit."
            check_stated_unit("The spikes' time", spikes.stated_unit, time_unit, advice)

        self._source = spikes
        self._request = request
        self.units = chosen_units("units", spikes.units, request.keep_units)
        self._take_kept()

    def _take_kept(self) -> None:
        spikes = self._source
        order = spikes.ascending()
        self._order = order = order[self.units.kept[order]]
        self.ids = spikes.units.columns["id"][order].tolist()
        self.observed: list[np.ndarray] | None = None
        if spikes.observed is not None and not self._request.keep_invalid:
            self.observed = [spikes.observed[row] / self.rate for row in order]
        self.channel_info = channel_info(spikes.units, order, self._request.pool)
        self.spikes = DropTally("spikes", len(spikes.times))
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
                + (" Spike times that count from each trial's start need Trials.from_spike_times." if too_late else "")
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
            self.notes.append(
                f"trials overlap and each counts the spikes they share, which makes {total:,} in all; "
                "a split trains on none that overlaps a held-out one"
            )
        if (after == first).any():
            self.notes.append(f"{np.count_nonzero(after == first):,} of the kept trials have no spikes")
        parts = enumerate(map(slice, first, after))
        positions = [np.sort(bins.positions(i, self.times[part], self.channels[part] // pool)) for i, part in parts]
        return Events.of(positions, bins.lengths, bins.channels)

    def keep_observed(self, start: np.ndarray, stop: np.ndarray) -> None:
        """Drop the units that would cost more of the trials' time than they are worth."""
        assert self.observed is not None
        asked = named_by_id(self._source.units, self._request.keep_units)[self._order]
        worth = worth_keeping(self.observed, start, stop, asked)
        if not worth.all():
            names = shortlist(unit for unit, kept in zip(self.ids, worth, strict=True) if not kept)
            good = np.isin(np.arange(len(self.units.kept)), self._order[worth])
            self.units.keep(good, f"whose obs_intervals miss much of the trials ({names})")
            self._take_kept()

    def unobserved_steps(self, bins: Bins) -> dict[str, np.ndarray]:
        """Of all trials' steps, end to end, those in which some unit was not recorded, under that reason."""
        return {} if self.observed is None else {_UNOBSERVED: overlapping(unobserved(self.observed), *_edges(bins))}

    def unrecorded_steps(self, bins: Bins, invalid: np.ndarray | None) -> dict[str, np.ndarray]:
        """Likewise the other steps of a continuous recording whose spikes cannot be trusted, by reason."""
        start, stop = _edges(bins)
        reasons = {
            "long before or after all spikes": (stop < self.times[0] - _SILENCE) | (start > self.times[-1] + _SILENCE)
        }
        if invalid is not None:
            reasons["in the file's invalid_times (--keep-invalid scores them)"] = overlapping(invalid, start, stop)
        return reasons

    def lines(self) -> list[str]:
        ids = f"  in channel order: {shortlist(self.ids, 8)}"
        return [*self.units.lines(), ids, *self.spikes.lines(), *(f"note: {note}" for note in self.notes)]
