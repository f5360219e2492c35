"""Arrays of a MATLAB file that are already in bins: one recording, or trials. Their shapes tell which axis is which."""

from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from ..trials import Trials
from ..trials.binning import Bins
from ..trials.contents import around
from ..trials.core import contents_of, from_contents
from .bin_clock import BinClock, read_clock, widened_inputs, widened_targets
from .choice import ChosenTrials, channel_info, chosen_units
from .expressions import names_in
from .matfile import MatFile, as_column, describe, is_vector
from .matlab import axes_of, clocks, read_series, target_names
from .request import Request
from .series import are_classes, is_one_hot, step_targets, unscored

Axes = tuple[str, ...]
PerTrial = list[np.ndarray]  # One (T_i, width) array a trial.
_DURATION = "length of the trial"


def convert_binned(file: MatFile, inputs: np.ndarray, request: Request) -> tuple[Trials, list[str]]:
    request.allow(
        "arrays that are already binned", "inputs", "targets", "target_times", "axes", "label", "classes",
        "regression", "keep", "keep_units", "onset", "events", "continuous", "time_unit",
    )  # fmt: skip
    axes, x, y = _arrange(file, inputs, request)
    lines = [f"{request.inputs} ({describe(inputs)}) is read as {' x '.join(axes)}"]
    continuous = len(x) == 1
    if continuous:
        request.refuse("one continuous recording", "label", "keep", "onset", "events")
    else:
        request.refuse("arrays that are cut into trials", "continuous", "target_times")
    clock = read_clock(file, len(x[0]), request)
    if not request.sums and request.target_times is None and clock.name is None:
        request.refuse("binned arrays without times, --onset, --event or --target-times", "time_unit")
    if len(clock.firsts) > 1 and not continuous:
        file.refuse(f"{clock.name} jumps ahead after bin {clock.firsts[1]}, but a trial's bins must follow each other.")

    count, width = len(x), x[0].shape[1]
    units = file.table("channels", width, only_wanted=width in (1, count, len(x[0])))
    units.columns.setdefault("id", np.arange(1, width + 1))
    channels = chosen_units("channels", units, request.keep_units)
    rest: dict[str, Any] = {"channel_info": channel_info(units, np.flatnonzero(channels.kept), request.pool)}
    is_ambiguous = count in (width, len(x[0]))
    classes = isinstance(y, list) and are_classes(np.concatenate(y), request)
    x, y, report = _in_steps([trial[:, channels.kept] for trial in x], y, clock, classes)
    lines += [*channels.lines(), *report]
    if continuous:
        times = [at for at, stretch in zip(clock.times, x, strict=True) if len(stretch)]
        y = [y[row] for row, stretch in enumerate(x) if len(stretch)] if isinstance(y, list) else y
        x = [stretch for stretch in x if len(stretch)]
        if not x:
            file.refuse(f"{request.inputs} is shorter than one step of dt={request.dt:g} ms.")
        if request.target_times is not None:
            series = read_series(file, request, None)
            classes = are_classes(series.values, request)
            y = [series.resampled(at, len(part), request.dt, states=classes) for at, part in zip(times, x, strict=True)]
            lines.append(
                f"note: the first bin is taken to start at {times[0]:g} s on the clock of {request.target_times}"
            )

    unmeasured = np.logical_and.reduce([np.isnan(trial).all(0) for trial in x])
    if not continuous:
        x = [_without_padding(trial) for trial in x]
        chosen = _choose(file, x, y, request, clock, only_wanted=is_ambiguous)
        onsets = Bins(chosen.start, chosen.stop, request.dt, width).steps(chosen.events.get("onset", chosen.start))
        whole = [~np.isnan(x[row][at:, ~unmeasured]).any(1) for row, at in zip(chosen.rows, onsets, strict=True)]
        chosen.keep(
            np.array([steps.any() for steps in whole]), f"with NaN in {request.inputs} at every step from the onset on",
            "Leave out the channels that were not recorded with --keep-unit.",
        )  # fmt: skip
        bins = Bins(chosen.start, chosen.stop, request.dt, width)
        x = [x[row] for row in chosen.rows]
        rest |= {"events": {name: bins.steps(at) for name, at in chosen.events.items()}, "info": chosen.info}
        del rest["info"][_DURATION]
        rest |= {"targets": chosen.targets, "classes": chosen.classes, "per_step": False}
        if isinstance(y, list):
            y = [y[row][: len(trial)] for row, trial in zip(chosen.rows, x, strict=True)]
        elif y is not None and chosen.targets is None:
            rest["targets"] = y[chosen.rows].astype(np.float32)
            lines.append(f"note: {request.targets} is taken as {y.shape[1]} values a trial, not as one a step")
        lines += [*chosen.tally.lines(), *(f"note: {note}" for note in chosen.notes)]

    missing = np.concatenate([np.isnan(trial) for trial in x])
    if missing.any():
        lines.append(f"note: {np.count_nonzero(missing):,} values of {request.inputs} are NaN, and are taken as 0")
        x = [np.where(np.isnan(trial), 0, trial) for trial in x]
    gaps = {f"in gaps of {request.inputs}": missing[:, ~missing.all(0)].any(1)}
    if isinstance(y, list):
        targets, report = step_targets(y, request, gaps, classes=classes)
        rest |= targets
    else:
        rest["mask"], report = unscored(np.array([len(trial) for trial in x]), gaps)
    if request.pool > 1:
        x = [np.add.reduceat(trial, np.arange(0, trial.shape[1], request.pool), 1, np.float64) for trial in x]
    stored = contents_of(Trials(x, dt=request.dt))[0]
    contents = around(stored.store, stored.steps, dt=request.dt, continuous=continuous, **rest)
    return from_contents(contents), lines + report


def _in_steps(
    x: PerTrial, y: PerTrial | np.ndarray | None, clock: BinClock, classes: bool
) -> tuple[PerTrial, PerTrial | np.ndarray | None, list[str]]:
    """Inputs and targets in unbroken stretches of steps of ``dt``, and lines for the report."""
    lines = []
    if len(clock.firsts) > 1:
        x = np.split(x[0], clock.firsts[1:])
        y = np.split(y[0], clock.firsts[1:]) if isinstance(y, list) else y
        lines.append(f"note: {clock.name} jumps ahead, so the recording is {len(x):,} unbroken stretches")
    if clock.factor > 1:
        counts = all((np.isnan(trial) | ((trial >= 0) & (trial % 1 == 0))).all() for trial in x)
        lines.append(
            f"note: by {clock.name}, {clock.factor} bins make a step, and are {'added up' if counts else 'averaged'}"
        )
        if spare := sum(len(trial) % clock.factor for trial in x):
            lines.append(f"  dropped {spare:,} last bins that fill no step")
        x = [widened_inputs(trial, clock.factor, counts) for trial in x]
        y = [widened_targets(trial, clock.factor, classes) for trial in y] if isinstance(y, list) else y
    return x, y, lines


def _choose(
    file: MatFile, x: PerTrial, y: PerTrial | np.ndarray | None, request: Request, clock: BinClock, only_wanted: bool
) -> ChosenTrials:
    """The trials to keep. Targets that are one number, word or one-hot row a trial are their label."""
    table = file.table("trials", len(x), request.named, only_wanted=only_wanted).with_ids(first=1)
    if isinstance(y, np.ndarray) and (y.shape[1] == 1 or (is_one_hot(y) and not request.regression)):
        label = y[:, 0] if y.shape[1] == 1 else np.where(y.any(1), y.argmax(1), np.nan)
        name = str(request.targets).rpartition(".")[2]
        table.columns[name] = label
        request = replace(request, label=name, targets=None)
    elif isinstance(y, np.ndarray):
        request.refuse(f"{y.shape[1]} target values a trial", "classes")
    table.columns[_DURATION] = np.array([len(trial) for trial in x]) * request.dt / 1000
    # Where the file's clock starts before 0, it is aligned to an event, and so are the file's other times.
    is_aligned = clock.times[0] < 0 and any(file.has(name) for text in request.sums.values() for name in names_in(text))
    start = f"{clock.times[0]:.9f}s" if is_aligned else "+0"
    table.notes += [f"times are read on the clock of {clock.name}, which starts at {clock.times[0]:g} s"] * is_aligned
    return ChosenTrials(table, request, {"start": start, "stop": f"{_DURATION}:s{start}"})


def _without_padding(trial: np.ndarray) -> np.ndarray:
    """A trial without the steps of NaN that pad it to the length of the longest."""
    filled = np.flatnonzero(~np.isnan(trial).all(1))
    return trial[: filled[-1] + 1 if len(filled) else 0]


def _arrange(
    file: MatFile, inputs: np.ndarray, request: Request
) -> tuple[Axes, PerTrial, PerTrial | np.ndarray | None]:
    """The one order of axes in which inputs and targets fit each other, and both in that order."""
    name = request.inputs
    given = axes_of(request)
    names = [] if request.target_times else target_names(request)
    targets = [file.get(target) for target in names]
    if inputs.dtype != object:
        inputs, given = _with_all_axes(file, inputs, given, request.label or next(iter(names), None))
        if request.label is not None and inputs.ndim == 2:
            file.refuse(
                f"{name} ({describe(inputs)}) would be one recording, which has no --label. If it is one unit's "
                "raster, give --axes trial,time or --axes time,trial."
            )
    if _is_cell_of_channels(inputs, targets):
        inputs = np.column_stack([channel.ravel() for channel in inputs.flat])
    items = list(inputs.ravel("F")) if inputs.dtype == object else [inputs]
    most = 2 if inputs.dtype == object else 3
    if not items or any(x.dtype.kind not in "biuf" or x.ndim > most for x in items) or not any(x.size for x in items):
        file.refuse(f"{name} is a {describe(inputs)}. Inputs are numbers with 2 or 3 axes, or a cell of such matrices.")
    orders = list(permutations(("trial", "time", "channel")[3 - max(inputs.ndim * (most == 3), 2) :]))
    if given is not None and given not in orders:
        file.refuse(f"--axes for {name} is an order of {','.join(orders[0])}, not {request.axes!r}.")

    fits: dict[Axes, tuple[PerTrial, PerTrial | np.ndarray | None]] = {}
    label = None if request.label is None else as_column(file.get(request.label))
    for axes in [given] if given else orders:
        x = _split(inputs, axes)
        if x is None or (label is not None and len(x) > 1 and len(label) != len(x)):
            continue
        parts: list[Any] = [_fitted(y, x, axes, sure=given is not None) for y in targets]
        if all(isinstance(part, list) for part in parts):
            fits[axes] = x, [np.hstack(columns) for columns in zip(*parts, strict=True)] or None
        elif all(isinstance(part, np.ndarray) for part in parts):
            fits[axes] = x, np.hstack(parts)
    if not fits:
        others = [*names, *filter(None, [request.label])]
        shapes = " and ".join(f"{x} ({describe(file.get(x))})" for x in [str(name), *others])
        file.refuse(
            f"the lengths of {shapes} do not fit. Inputs need the same channels throughout, and targets a value for "
            "each of their bins or trials. Cut the longer with an index, as in 'NAME(:,1:end-1)'; give targets on "
            "another clock --target-times; or, if the targets are as wide as they are long, give --axes."
        )
    if len(fits) > 1:
        timed = {axes: fit for axes, fit in fits.items() if clocks(file, len(fit[0][0]))}
        if len(items) == 1 and inputs.ndim == 2:  # A recording has more bins than channels.
            timed = timed or {axes: fit for axes, fit in fits.items() if len(fit[0][0]) > 4 * fit[0][0].shape[1]}
        if len(timed) != 1:
            choices = " or ".join(f"--axes {','.join(axes)}" for axes in fits)
            file.refuse(f"the shape of {name} ({describe(inputs)}) does not show which axis is which. Give {choices}.")
        fits = timed
    ((axes, (x, y)),) = fits.items()
    return axes, x, y


def _with_all_axes(
    file: MatFile, inputs: np.ndarray, given: Axes | None, target: str | None
) -> tuple[np.ndarray, Axes | None]:
    """An array without idle axes; but one unit's raster of trials and bins with an axis for its one channel."""
    if given is not None and len(given) == 3 and inputs.ndim <= 3:  # MATLAB drops a last axis of length 1.
        return np.atleast_3d(inputs), given
    inputs = np.atleast_2d(inputs.squeeze()) if inputs.ndim > 2 else inputs
    if inputs.ndim != 2:
        return inputs, given
    labels = None if given is not None or target is None else as_column(file.get(target))
    if labels is not None and inputs.shape.count(len(labels)) == 1 and not clocks(file, len(labels)):
        axis = inputs.shape.index(len(labels))
        if len(labels) > 1 and clocks(file, inputs.shape[1 - axis]):
            given = ("time", "trial") if axis else ("trial", "time")
    if given is not None and sorted(given) == ["time", "trial"]:
        return inputs[..., None], (*given, "channel")
    return inputs, given


def _is_cell_of_channels(inputs: np.ndarray, targets: list[np.ndarray]) -> bool:
    """Whether a cell holds vectors that are each as long as the targets, and so are channels and not trials."""
    if inputs.dtype != object or not targets or targets[0].dtype == object or inputs.size in targets[0].shape:
        return False
    return inputs.size > 0 and all(is_vector(x) and x.size == max(targets[0].shape) for x in inputs.flat)


def _split(array: np.ndarray, axes: Axes) -> PerTrial | None:
    """An array with these axes as one (T_i, F) array a trial. None if F would differ between trials."""
    order = [axes.index(axis) for axis in ("trial", "time", "channel") if axis in axes]
    if array.dtype != object:
        return list(array.transpose(order)) if array.ndim == 3 else [array.transpose(order)]
    trials = [item.transpose(order) for item in array.ravel("F")]
    widths = {trial.shape[1] for trial in trials if trial.size}
    return [trial.reshape(-1, *widths) for trial in trials] if len(widths) == 1 else None


def _fitted(y: np.ndarray, x: PerTrial, axes: Axes, sure: bool) -> PerTrial | np.ndarray | None:
    """Targets as one (T_i, K) array for each trial of ``x``, or as (N, K). None if their shape allows neither."""
    count = len(x)
    lengths = [len(trial) for trial in x]
    column = as_column(y)
    if column is not None:
        if len(column) != (lengths[0] if count == 1 else count):
            return None
        return [column[:, None]] if count == 1 else column[:, None]
    if any(item.dtype.kind not in "biuf" or item.ndim > 2 for item in y.flat if y.dtype == object):
        return None
    # The inputs' own order comes first, and so decides where several fit.
    within = tuple(axis for axis in axes if axis != "trial")
    if y.dtype == object or count == 1:
        ways = [_split(y, order) for order in (within, within[::-1])] if y.dtype == object or y.ndim == 2 else []
    elif y.ndim == 3:
        ways = [_split(y, order) for order in permutations(axes if len(axes) == 3 else ("trial", *axes))]
    elif y.ndim == 2:
        matrices = (y.T, y) if axes.index("time") == 0 and len(axes) == 3 else (y, y.T)
        ways = [list(matrix[..., None]) for matrix in matrices]
    else:
        return None
    for way in ways:
        if way and [len(trial) for trial in way] == lengths and (sure or way[0].shape[1] < max(lengths)):
            return [trial.astype(np.float64) for trial in way]
    if y.dtype == object:
        rows = [item.ravel() for item in y.ravel("F") if is_vector(item)]
        y = np.array(rows) if len(rows) == y.size == count and len(set(map(len, rows))) == 1 else np.zeros(0)
    if count > 1 and y.ndim == 2 and count in y.shape:
        return (y if len(y) == count else y.T).astype(np.float64)
    return None
