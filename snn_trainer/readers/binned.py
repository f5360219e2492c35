"""Arrays of a MATLAB file that are already in bins: one recording, or trials. Their shapes tell which axis is which."""

from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from ..errors import warn
from ..trials import Trials
from ..trials.binning import Bins
from ..trials.contents import around
from ..trials.core import contents_of, from_contents
from .choice import ChosenTrials, Tally, channel_info
from .matfile import MatFile, as_column, describe, is_vector
from .matlab import axes_of, clocks, read_series, target_names
from .request import Request
from .series import are_classes, is_one_hot, step_targets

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
    if not request.sums and request.target_times is None:
        request.refuse("binned arrays without --onset, --event or --target-times", "time_unit")
    first_time = _check_dt(file, len(x[0]), request)
    classes = None
    if request.target_times is not None:
        series = read_series(file, request, None)
        classes = are_classes(series.values, request)
        y = [series.resampled(first_time, len(x[0]), request.dt, states=classes)]
        lines.append(
            f"note: the first bin is taken to start at {first_time:g} s on the clock of {request.target_times}"
        )

    count, width = len(x), x[0].shape[1]
    units = file.table("channels", width, only_wanted=width in (1, count, len(x[0])))
    units.columns.setdefault("id", np.arange(1, width + 1))
    channels = Tally("channels", width)
    channels.keep_where(units, request.keep_units)
    channels.require_some()
    rest: dict[str, Any] = {"channel_info": channel_info(units, np.flatnonzero(channels.kept), request.pool)}
    x = [trial[:, channels.kept] for trial in x]
    lines += channels.lines()

    if not continuous:
        x = [_without_padding(trial) for trial in x]
        chosen = _choose(file, x, y, request, only_wanted=count in (width, len(x[0])))
        bins = Bins(chosen.start, chosen.stop, request.dt, width)
        x = [x[row] for row in chosen.rows]
        rest |= {"events": {name: bins.steps(at) for name, at in chosen.events.items()}, "info": chosen.info}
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
    if isinstance(y, list):
        gaps = {f"in gaps of {request.inputs}": missing[:, ~missing.all(0)].any(1)}
        classes = are_classes(np.concatenate(y), request) if classes is None else classes
        targets, report = step_targets(y, request, gaps, classes=classes)
        rest |= targets
        lines += report
    if request.pool > 1:
        x = [np.add.reduceat(trial, np.arange(0, trial.shape[1], request.pool), 1, np.float64) for trial in x]
    stored = contents_of(Trials(x, dt=request.dt))[0]
    return from_contents(around(stored.store, stored.steps, dt=request.dt, continuous=continuous, **rest)), lines


def _choose(
    file: MatFile, x: PerTrial, y: PerTrial | np.ndarray | None, request: Request, only_wanted: bool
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
    chosen = ChosenTrials(table, request, {"start": "0", "stop": f"{_DURATION}:s"})
    del chosen.info[_DURATION]
    return chosen


def _without_padding(trial: np.ndarray) -> np.ndarray:
    """A trial without the steps of NaN that pad it to the length of the longest."""
    filled = np.flatnonzero(~np.isnan(trial).all(1))
    return trial[: filled[-1] + 1 if len(filled) else 0]


def _check_dt(file: MatFile, steps: int, request: Request) -> float:
    """Warn if the file's own clock of the bins disagrees with ``dt``. Returns the first bin's time in seconds."""
    for name, times in clocks(file, steps).items():
        spacing = float(np.median(np.diff(times)))
        for rate in (1, 1000):
            if np.isclose(spacing / rate, request.dt / 1000, rtol=0.02):
                if breaks := np.count_nonzero(np.diff(times) > 1.5 * spacing):
                    warn(f"{name} jumps ahead {breaks:,} times, but the bins are taken to follow each other directly.")
                return float(times[0]) / rate
        if spacing != 1:
            warn(
                f"{name} in {file.path} advances by {spacing:.4g} a bin, which is not dt={request.dt:g} ms. "
                "--dt says how wide the bins are; it does not bin them anew."
            )
    return 0.0


def _arrange(
    file: MatFile, inputs: np.ndarray, request: Request
) -> tuple[Axes, PerTrial, PerTrial | np.ndarray | None]:
    """The one order of axes in which inputs and targets fit each other, and both in that order."""
    name = request.inputs
    given = axes_of(request)
    if inputs.dtype != object and inputs.ndim > 2:
        inputs = np.atleast_2d(inputs.squeeze())
    names = [] if request.target_times else target_names(request)
    targets = [file.get(target) for target in names]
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
