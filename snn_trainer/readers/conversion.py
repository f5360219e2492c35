"""``convert``: spike times and a table of trials become ``Trials``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, one_of, whole_number
from ..trials import Trials
from ..trials.binning import Bins, bin_width, slack_of
from ..trials.clocks import pace, per_second
from ..trials.contents import around
from ..trials.storage import PathLike, is_hdf5
from .expressions import Times, names_in
from .heidelberg import is_heidelberg, read_heidelberg
from .labels import has_label, targets_of
from .nwb import opened
from .session import Session, Tally
from .sources import as_path, is_hdf5_file, read_spikes, read_trials, refuse_unused
from .table import Table, shortlist

_USUAL = {"start": ("start_time", "start"), "stop": ("stop_time", "stop", "end_time", "end")}


def convert(
    spikes: Any,
    trials: Any = None,
    *,
    dt: float,
    start: str | None = None,
    onset: str | None = None,
    stop: str | None = None,
    label: str | None = None,
    keep: str | Sequence[str] = (),
    events: Mapping[str, str] | None = None,
    keep_units: str | Sequence[str] = (),
    classes: Sequence[str] | None = None,
    regression: bool = False,
    time_unit: str | None = None,
    spike_time_unit: str | None = None,
    unit_column: str | None = None,
    time_column: str | None = None,
    decimal: str | None = None,
    pool: int = 1,
    out: PathLike | None = None,
    quiet: bool = False,
) -> Trials:
    """Bin a session's spikes into trials, as ``snn-trainer convert`` does, and print what was kept and dropped.

    Args:
        spikes: an NWB file; a table of (unit, time) as a file, DataFrame or dict; a Kilosort folder; a folder or
            list of files with one unit's times each; or an SHD or SSC file.
        trials: a table with a row for each trial, or the name of one in the NWB file (by default "trials").
        dt: milliseconds in a step.
        start, onset, stop: sums of columns, ``onset`` and durations, such as "start_time+cue" or "onset+500ms".
            By default the columns start_time and stop_time, with the onset at the start.
        label: the column of targets. Text and whole numbers become classes in sorted order.
        keep: conditions that a trial must meet, such as "response=correct" or "rt<0.8".
        events: further times by name, as sums.
        keep_units: conditions on the columns of the units, such as "quality=good".
        classes: the classes in the order wanted, so that several sessions number them alike.
        regression: take the label as a value even if it is always whole.
        time_unit: "s" (the default), "ms", "us" or a sampling rate such as "30kHz".
        spike_time_unit: the same, for spikes whose unit is not the trials'.
        unit_column, time_column: the spike table's columns, if their names are unusual.
        decimal: "." or ",", for a table that does not show which it uses.
        pool: add up this many neighbouring channels.
        out: also save the trials to this ``.npz`` or ``.h5`` file.
        quiet: print nothing.
    """
    dt, pool = bin_width(dt), whole_number("pool", pool)
    keep, keep_units = ([x] if isinstance(x, str) else list(x) for x in (keep, keep_units))
    for unit in (time_unit, spike_time_unit):
        per_second(unit)
    one_of("decimal", decimal, (None, ".", ","))
    if label is None:
        refuse_unused("trials without --label", classes=classes, regression=regression or None)
    if regression:
        refuse_unused("--regression", classes=classes)
    if out is not None:
        is_hdf5(out)
        if any(path and path.resolve() == Path(out).resolve() for path in map(as_path, (spikes, trials))):
            raise InputError(f"{out} is a file being read. Write to another.")

    if _is_heidelberg(as_path(spikes)):
        refuse_unused(
            "an SHD or SSC file, which is already cut into trials", trials=trials, start=start, onset=onset, stop=stop,
            label=label, keep=keep or None, event=events or None, keep_unit=keep_units or None, time_unit=time_unit,
            spike_time_unit=spike_time_unit, unit_column=unit_column, time_column=time_column, decimal=decimal,
        )  # fmt: skip
        result, report = read_heidelberg(spikes, dt=dt, pool=pool, out=out), ["kept every trial and spike"]
    else:
        sums = _sums(start, onset, stop, events)
        wanted = [name for text in (*sums.values(), *keep) for name in names_in(text)] + [label or ""]
        wanted += [name for edge, names in _USUAL.items() if edge not in sums for name in names]
        recorded = read_spikes(spikes, trials, unit_column, time_column, decimal)
        table = read_trials(trials, spikes, wanted, decimal)
        if table.rows == 0:
            raise InputError(f"{table.source} holds no trials.")
        session = Session(recorded, keep_units, time_unit, spike_time_unit)
        tally, times = _choose_trials(table, _with_defaults(sums, table), keep, label, time_unit)
        begin, end = times.pop("start"), times.pop("stop")
        if recorded.has_trial_column and len(begin) > 1 and np.ptp(begin) < np.min(end - begin) / 2:
            raise InputError(
                "The spike table has a trial column and the trials all start together, so each would get the spikes "
                "of all. For times that count from each trial's start, use Trials.from_spike_times."
            )
        session.check_clock(begin, end)
        bins = Bins(begin, end, dt, -(-len(session.ids) // pool))
        targets, names = (None, None) if label is None else targets_of(table, label, tally.kept, classes, regression)
        steps = {name: bins.steps(at) for name, at in times.items()}
        store, longest = session.cut(bins, pool), int(bins.lengths.max())
        result = Trials._of(around(store, longest, dt=dt, targets=targets, events=steps, classes=names))
        report = [*tally.lines(), *session.lines()]
        if out is not None:
            result.save(out)
    if not quiet:
        print(*report, *_balance(result), f"{f'{out}: ' if out else ''}{result}", sep="\n")
    return result


def _is_heidelberg(path: Path | None) -> bool:
    if path is None or not is_hdf5_file(path):
        return False
    with opened(path) as file:
        return is_heidelberg(file)


def _sums(start: Any, onset: Any, stop: Any, events: Mapping[str, str] | None) -> dict[str, str]:
    sums = {"start": start, "onset": onset, "stop": stop}
    for name in events or {}:
        if name in sums:
            raise InputError(f"An event cannot be named {name}, which has an option of its own.")
    sums = {name: text for name, text in (sums | dict(events or {})).items() if text is not None}
    for name, text in sums.items():
        if not isinstance(text, str) and text != 0:
            raise InputError(f'{name} must be text such as "start_time" or "onset+500ms", not {text!r}.')
    return {name: str(text) for name, text in sums.items()}


def _with_defaults(sums: dict[str, str], table: Table) -> dict[str, str]:
    sums = dict(sums)
    for edge, names in _USUAL.items():
        column = sums.get(edge) or table.first_of(names)
        if column is None:
            raise InputError(f"{table.source} has no column {names[0]!r}, so --{edge} is needed. {table.listing()}")
        sums[edge] = column
    return sums


def _choose_trials(
    table: Table, sums: dict[str, str], keep: Sequence[str], label: str | None, time_unit: str | None
) -> tuple[Tally, dict[str, np.ndarray]]:
    """Which rows make a trial, and those rows' times in seconds."""
    tally = Tally("trials", table.rows)
    tally.keep_where(table, keep)
    if label is not None:
        tally.keep(has_label(table, label), f"that have no {label}")
    tally.require_some()
    sheet = Times(table, sums, time_unit, tally.kept)
    times = {name: sheet.of(name) for name in sums}
    for name, at in times.items():
        tally.keep(np.isfinite(at), f"whose {name} ({sums[name]}) is empty or NaN")
    tally.require_some("A time can also be counted from another, as in --stop onset+500ms.")

    times = {name: np.where(tally.kept, at, 0) for name, at in times.items()}
    example = ", ".join(f"{name} {at[tally.kept][0]:,.6g} s" for name, at in times.items())
    low, high, slack = times["start"], times["stop"], slack_of(times["start"], times["stop"])
    spacing = pace(low[tally.kept], high[tally.kept])[1]
    hasty = per_second(time_unit) > 1 and 0 < spacing < 0.02
    tally.keep(high - low > slack, "that do not stop after they start")
    for name, at in times.items():
        if name not in _USUAL:
            inside = (at >= low - slack) & (at < high - slack if name == "onset" else at <= high + slack)
            tally.keep(inside, f"whose {name} lies outside the trial")
    tally.require_some(
        f"The first has {example}. All must be on the session's clock and in one unit: add the start to a time "
        f"that counts from it, as in {sums['start'].partition('+')[0]}+COLUMN."
        + f" Read in {time_unit}, a trial starts every {spacing:.2g} s: the times look to be in s."
        * hasty
    )
    return tally, {name: at[tally.kept] for name, at in times.items()}


def _balance(trials: Trials) -> list[str]:
    if trials.classes is None or trials.targets is None:
        return []
    sizes = np.bincount(trials.targets, minlength=len(trials.classes))
    return ["classes: " + shortlist(f"{i} = {name} ({sizes[i]})" for i, name in enumerate(trials.classes))]
