"""Cutting a sampled signal into trials, with an account of what is left out."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..trials import Trials
from ..trials.binning import Bins
from ..trials.contents import around
from ..trials.core import contents_of, from_contents
from ..trials.limits import MAX_BINS, check_size
from ..trials.origins import spans
from .choice import ChosenTrials, DropTally
from .request import Request
from .series import Series, series_targets, unscored
from .session import MAX_CONTINUOUS_BINS
from .signals import Sampled
from .table import ColumnTable, shortlist


def convert_signal(sampled: Sampled, request: Request) -> tuple[Trials, list[str]]:
    """The table's trials, perhaps cut into windows; or, without a table, one recording."""
    signal, lines = _prepared(sampled, request)
    continuous = sampled.trials is None and (request.continuous or sampled.targets is not None)
    if continuous:
        request.refuse("one continuous recording", "keep", "onset", "events", "length")
    whole = {"start": f"{signal.span[0]:.17g}s", "stop": f"{signal.times[-1] + signal.interval:.17g}s"}
    table = (sampled.trials or ColumnTable("A signal without --trials", {}, 1)).with_ids()
    chosen = ChosenTrials(table, request, whole if sampled.trials is None else {})
    width = request.dt / 1000
    steps = _window_steps(request)
    chosen.keep(
        chosen.stop - chosen.start > (steps or 1) * width * (1 - 1e-6), f"shorter than {(steps or 1) * request.dt:g} ms"
    )

    # Only whole steps are taken, so that none holds a sample of what follows its trial.
    lengths = np.floor((chosen.stop - chosen.start) / width + 1e-6).astype(int)
    check_size("The signal", (int(lengths.sum()), len(sampled.channels)), np.float32, "Take wider steps.")
    counts = np.ones_like(lengths) if steps is None else lengths // steps
    source = np.arange(len(lengths)).repeat(counts)  # For each trial to be made, the chosen one that it is cut from.
    firsts = (np.arange(len(source)) - (counts.cumsum() - counts)[source]) * (steps or 0)
    starts, sizes = chosen.start[source] + firsts * width, lengths if steps is None else np.full(len(source), steps)
    limit = MAX_CONTINUOUS_BINS if continuous else MAX_BINS
    Bins(starts, starts + sizes * width, request.dt, len(sampled.channels), limit)  # It refuses what is too long.
    x = [signal.resampled(at, n, request.dt, states=False) for at, n in zip(starts, sizes, strict=True)]

    tally = DropTally("trials with a signal" if steps is None else f"windows of {request.length:g} ms", len(x))
    if not continuous:
        tally.keep(np.array([np.isfinite(part).all() for part in x]), "that reach into a gap or past the signal's ends")
        tally.require_some(
            f"The signal runs from {signal.span[0]:,.6g} to {signal.span[1]:,.6g} s and the trials from "
            f"{chosen.start.min():,.6g} to {chosen.stop.max():,.6g} s. Are they on one clock, and in one unit?"
        )
        lines += chosen.tally.lines() + (tally.lines() if steps is not None or not tally.kept.all() else [])
    x = [part for part, kept in zip(x, tally.kept, strict=True) if kept]
    source, starts, sizes = source[tally.kept], starts[tally.kept], sizes[tally.kept]
    bins = Bins(starts, starts + sizes * width, request.dt, len(sampled.channels), limit)
    gaps = {"in gaps of the signal": ~np.isfinite(np.concatenate(x)).all(1)}
    stored = contents_of(Trials([np.where(np.isfinite(part), part, 0).astype(np.float32) for part in x]))[0]

    rest: dict[str, Any] = {"channel_info": {"id": sampled.channels}}
    if sampled.targets is not None:
        targets, report = series_targets(sampled.targets, bins, request, gaps)
        rest |= targets
    else:
        rest["mask"], report = unscored(bins.lengths, gaps)
        rest |= {"targets": None if chosen.targets is None else chosen.targets[source], "classes": chosen.classes}
    if not continuous:
        rest["events"] = {name: bins.steps(at[source]) for name, at in chosen.events.items()}
        rest["info"] = {name: column[source] for name, column in chosen.info.items()}
        # A window stands for the whole of its trial, so that a split keeps a trial's windows together.
        places = np.floor((chosen.start - chosen.start.min()) / width + 1e-6).astype(np.int64)
        identity = sum(map(stored.store.digest, range(len(x))))
        stops = np.floor((chosen.stop - chosen.start.min()) / width + 1e-6).astype(np.int64)
        rest["origins"] = spans([identity] * len(x), places[source], np.maximum(stops - places, 1)[source])
    contents = around(stored.store, stored.steps, dt=request.dt, continuous=continuous, **rest)
    return from_contents(contents), [*lines, *report, *(f"note: {note}" for note in chosen.notes)]


def _prepared(sampled: Sampled, request: Request) -> tuple[Series, list[str]]:
    signal = sampled.signal
    samples_a_step = request.dt / 1000 / signal.interval
    if samples_a_step < 0.1:
        raise InputError(
            f"The samples are {signal.interval * 1000:.6g} ms apart, which is over ten steps of --dt {request.dt:g}. "
            "If their times are not in seconds, give --time-unit; otherwise take wider steps."
        )
    lines = [
        f"signal: {len(signal.times):,} samples at {1 / signal.interval:.6g} Hz",
        f"  in channel order: {shortlist(sampled.channels, 16)}",
    ]
    if request.rectify:
        return replace(signal, values=np.abs(signal.values - np.nanmedian(signal.values, axis=0))), lines
    if samples_a_step > 1.5:
        lines.append(
            f"note: each step is the mean of {samples_a_step:.3g} samples, in which a signal around zero, such as EMG, "
            f"cancels out; to keep it, give --rectify or --dt {signal.interval * 1000:.6g}"
        )
    return signal, lines


def _window_steps(request: Request) -> int | None:
    if request.length is None:
        return None
    request.refuse("the windows of --length", "onset", "events")
    steps = round(request.length / request.dt)
    if steps < 1 or not np.isclose(steps * request.dt, request.length, rtol=1e-3):
        raise InputError(f"--length {request.length:g} ms must be a whole number of steps of --dt {request.dt:g} ms.")
    return steps
