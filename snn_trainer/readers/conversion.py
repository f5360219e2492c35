"""``convert``: a lab's files become ``Trials``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import InputError, whole_number
from ..files import refuse_overwriting
from ..trials import Trials
from ..trials.binning import bin_width
from ..trials.clocks import per_second
from ..trials.contents import target_count
from ..trials.core import contents_of, from_contents
from ..trials.storage import PathLike, is_hdf5
from . import matlab, nwb, nwb_series
from .apart import join_recordings, recordings_in
from .binned import convert_binned
from .cutting import convert_signal
from .heidelberg import is_heidelberg, read_heidelberg
from .matfile import MatFile, is_vector
from .request import MATLAB_OPTIONS, Request
from .series import component_names
from .session import convert_session
from .signals import read_signal
from .sources import SpikeSource, as_path, is_hdf5_file, is_mat_file, read_spikes, read_trials
from .stills import convert_stills
from .table import ColumnSource, shortlist


def convert(
    spikes: SpikeSource,
    trials: "PathLike | ColumnSource | None" = None,
    *,
    dt: float,
    start: str | None = None,
    onset: str | None = None,
    stop: str | None = None,
    label: str | None = None,
    keep: str | Sequence[str] = (),
    events: Mapping[str, str] | None = None,
    keep_units: str | Sequence[str] = (),
    keep_invalid: bool = False,
    classes: Sequence[str] | None = None,
    regression: bool = False,
    inputs: str | None = None,
    targets: str | None = None,
    target_times: str | None = None,
    continuous: bool = False,
    axes: str | None = None,
    time_unit: str | None = None,
    spike_time_unit: str | None = None,
    unit_column: str | None = None,
    time_column: str | None = None,
    units_in: str | None = None,
    decimal: str | None = None,
    signal: str | None = None,
    rate: str | None = None,
    length: float | None = None,
    rectify: bool = False,
    static: int | None = None,
    image_shape: Sequence[int] | None = None,
    target_unit: str | None = None,
    join: bool = False,
    join_by: str | Sequence[str] = (),
    min_trials: int | None = None,
    pool: int = 1,
    out: PathLike | None = None,
    quiet: bool = False,
) -> Trials:
    """Turn a session into trials, as ``snn-trainer convert`` does, and print what was kept and dropped.

    Step ``k`` of a trial counts the spikes in ``[start + k dt, start + (k + 1) dt)``.

    Args:
        spikes: an NWB or MATLAB file; a table of (unit, time), or of one column or row of times a unit, as a file,
            DataFrame or dict; a Kilosort or ALF folder; a folder or list of files with one unit's times each; or an
            SHD or SSC file.
        trials: a table with a row for each trial, or the name of one in the NWB file (by default "trials").
        dt: milliseconds in a step. For arrays that are already binned, the width that their bins have.
        start: when a trial starts: a sum of columns, ``onset`` and durations, such as "start_time+cue". By default
            the column start_time.
        onset: likewise, when its default window opens. By default at its start.
        stop: likewise, when it ends, such as "onset+500ms". By default the column stop_time.
        label: the column of targets. Text and whole numbers become classes in sorted order.
        keep: conditions that a trial must meet, such as "response=correct" or "rt<0.8".
        events: further times by name, as sums.
        keep_units: conditions on the columns of the units, such as "quality=good". Units labelled noise are kept
            only if one names them, as "group=good|noise" does.
        keep_invalid: use the times that an NWB file lists as invalid, and take unobserved time for silence.
        classes: the classes in the order wanted, so that several sessions number them alike.
        regression: take the targets as values even if they are always whole.
        inputs: a MATLAB file's variable of binned activity or spike times, such as "spikes" or "trial.spikes".
        targets: an NWB time series, or MATLAB variables such as "handVel(1:2,:)" or "vx,vy". Gaps are not scored.
        target_times: the variable that holds the times of the targets' samples, or their rate, such as "100Hz".
        continuous: ignore the file's trials, and make one unbroken recording.
        axes: the order of a MATLAB array's axes where shapes do not show it, such as "trial,time,channel".
        time_unit: "s" (the default), "ms", "us" or a sampling rate such as "30kHz".
        spike_time_unit: the same, for spikes whose unit is not the trials'.
        unit_column: the spike table's column of units, if its name is unusual.
        time_column: likewise its column of times.
        units_in: "columns" or "rows", for a table with one of them a unit whose values do not show which.
        decimal: "." or ",", for a table that does not show which it uses.
        signal: read a sampled signal in place of spikes: "all" columns of a table or a ``.npy`` file, columns such as
            "ch1,ch2" or "emg*", a MATLAB variable, or an NWB time series. Without a table of trials, each run of one
            ``label`` among the samples is a trial.
        rate: that of the signal's samples, such as "200Hz", where the file has no times for them.
        length: cut each trial of a signal into windows of so many ms.
        rectify: take each sample's distance from its channel's median, before a step's samples are averaged.
        static: read still inputs in place of spikes, and hold each for so many steps: the images of an IDX or ``.npy``
            file, whose labels are ``trials``; or the rows of a table, whose columns ``inputs`` may choose.
        image_shape: the (channels, height, width) of still images that are stored flat.
        target_unit: that of float targets, such as "cm/s", for figures.
        join: ``spikes`` lists sessions or trials files, or is their folder, whose neurons were recorded apart. They
            are joined as by ``Trials.pseudopopulation``.
        join_by: columns that make a condition together with the label.
        min_trials: in joining, leave out recordings that have fewer trials of some condition.
        pool: add up this many neighbouring channels.
        out: also save the trials to this ``.npz`` or ``.h5`` file.
        quiet: print nothing.

    Returns:
        Trials with (T, N, F) inputs. ``info`` has each trial's columns and its ``id``, ``channel_info`` each unit's.

    Example:
        >>> spikes = {"unit": [3, 7, 3, 7], "time": [1.01, 1.15, 2.12, 2.13]}
        >>> table = {"start_time": [1.0, 2.0], "side": ["left", "right"], "contrast": [0.5, 1.0]}
        >>> trials = convert(spikes, table, dt=100, stop="start_time+200ms", label="side", quiet=True)
        >>> trials.inputs[:, 0].tolist()
        [[1, 0], [0, 1]]
        >>> trials.info["contrast"].tolist(), trials.channel_info["id"].tolist()
        ([0.5, 1.0], [3, 7])
    """
    request = Request(
        dt=bin_width(dt), pool=whole_number("pool", pool), trials=trials, start=start, onset=onset, stop=stop,
        events=dict(events or {}), keep=_listed(keep), keep_units=_listed(keep_units), keep_invalid=bool(keep_invalid),
        label=label, classes=classes, regression=bool(regression), inputs=inputs, targets=targets,
        target_times=target_times, continuous=bool(continuous), axes=axes, time_unit=time_unit,
        spike_time_unit=spike_time_unit, unit_column=unit_column, time_column=time_column, units_in=units_in,
        decimal=decimal, signal=signal, rate=rate, length=length, rectify=bool(rectify), static=static,
        image_shape=image_shape,
    )  # fmt: skip
    path = as_path(spikes)
    dense = out is not None and not is_hdf5(out)
    if not join and (join_by or min_trials is not None):
        raise InputError(
            f"--{'join-by' if join_by else 'min-trials'} is for neurons that were recorded apart: give --join."
        )
    spikes = recordings_in(spikes) if join else spikes
    if out is not None:
        _check_out(Path(out), [*spikes, trials] if isinstance(spikes, list | tuple) else [spikes, trials])

    if path is not None and not join and _is_heidelberg(path):
        request.allow("an SHD or SSC file, which is already cut into trials")
        if target_unit is not None:
            raise InputError("--target-unit does not apply to an SHD or SSC file, whose targets are classes.")
        result = read_heidelberg(path, dt=dt, pool=pool, out=out)
        report = ["kept every trial and spike"]
    else:
        if join:
            least = None if min_trials is None else whole_number("--min-trials", min_trials)
            read = partial(_to_join, request=request)
            result, report = join_recordings(recordings_in(spikes), read, _listed(join_by), least)
        else:
            result, report = _converted(spikes, request, dense)
        result = _with_target_names(result, label or targets, target_unit)
        if out is not None:
            result.save(out)
    if not quiet:
        print(*report, *_balance(result), f"{out}: {result}" if out else result, sep="\n")
    return result


def _converted(source: SpikeSource, request: Request, dense: bool) -> tuple[Trials, list[str]]:
    path = as_path(source)
    if request.static is not None:
        return convert_stills(source, request)
    if request.signal is not None:
        return convert_signal(read_signal(source, request), request)
    if path is not None and is_mat_file(path):
        return _from_matlab(MatFile(path), request, dense)
    return _from_spike_times(source, request, dense)


def _to_join(file: Path, request: Request) -> Trials:
    if file.suffix.lower() != ".npz":
        return _converted(file, request, dense=False)[0]
    request.allow("a trials file, which is already converted")
    trials = Trials.load(file)
    if trials.dt not in (None, request.dt) or request.pool > 1:
        raise InputError(f"it is already in steps of {trials.dt} ms, which --dt must repeat, and cannot be pooled.")
    return trials.replace(dt=request.dt)


def _with_target_names(trials: Trials, name: str | None, unit: str | None) -> Trials:
    data = contents_of(trials)[0]
    count = target_count(data.targets, data.per_step)
    if not count:
        if unit is not None:
            raise InputError("--target-unit is for float targets, and these trials have none. See --regression.")
        return trials
    known = data.target_info or {"name": np.array(component_names(str(name), count))}
    return from_contents(
        replace(data, target_info=known | ({} if unit is None else {"unit": np.array([unit] * count)}))
    )


def _check_out(out: Path, sources: Sequence[object]) -> None:
    files = [file for file in map(as_path, sources) if file]
    refuse_overwriting([out], files)
    # An HDF5 file may keep its data in others, through links at any depth or virtual data sets.
    if is_hdf5(out) and out.is_file() and any(map(is_hdf5_file, files)):
        try:
            Trials.load(out)
        except InputError:
            raise InputError(
                f"This would overwrite {out}, which is no trials file and may hold data that the session links to. "
                "Delete it, or choose another --out."
            ) from None


def _listed(conditions: str | Sequence[str]) -> list[str]:
    return [conditions] if isinstance(conditions, str) else list(conditions)


def _is_heidelberg(path: Path) -> bool:
    if not is_hdf5_file(path):
        return False
    with nwb.opened(path) as file:
        return is_heidelberg(file)


def _from_spike_times(source: SpikeSource, request: Request, dense: bool) -> tuple[Trials, list[str]]:
    spikes = read_spikes(source, request)
    request.refuse("anything but a .mat file", *MATLAB_OPTIONS)
    path = as_path(source)
    series = None
    session = path if path is not None and is_hdf5_file(path) else None
    if session is None:
        request.refuse("anything but an NWB or .mat file; a column of targets is --label", "targets")
        if spikes.observed is None:
            request.refuse("anything but an NWB file or its units", "keep_invalid")
    elif request.targets is not None:
        series = nwb_series.read_series(session, request.targets, per_second(request.time_unit))
    return convert_session(spikes, read_trials(session, request), series, request, dense)


def _from_matlab(file: MatFile, request: Request, dense: bool) -> tuple[Trials, list[str]]:
    if request.inputs is None:
        file.refuse("name the variable of binned activity or spike times with --inputs, and that of targets too.")
    request.refuse("a .mat file", "time_column", "units_in", "keep_invalid")
    inputs = file.get(request.inputs)
    trains = matlab.spike_trains(inputs, request)
    if trains is None:
        return convert_binned(file, inputs, request)
    axis = matlab.trial_axis(file, trains, request)
    if axis is not None:
        return matlab.convert_trials(file, np.moveaxis(trains, axis, 0), request)

    spikes = matlab.read_spikes(file, inputs, trains, request)
    series = None
    if not is_vector(trains):
        spikes.notes.append(f"each of the {trains.size} cells of {request.inputs} is a unit, column after column")
    table = None if request.continuous else read_trials(None, request) or matlab.read_trials(file, request)
    if request.targets is not None:
        if table is not None and table.rows > 1 and file.get(matlab.target_names(request)[0]).size == table.rows:
            request = replace(request, label=request.targets, targets=None)
            table.columns |= file.table("trials", table.rows, [str(request.label)], only_wanted=True).columns
        else:
            last = np.nanmax(spikes.times, initial=0) / per_second(request.spike_time_unit or request.time_unit)
            series = matlab.read_series(file, request, float(last))
    return convert_session(spikes, table, series, request, dense)


def _balance(trials: Trials) -> list[str]:
    targets = trials.targets
    if trials.classes is None or targets is None:
        return []
    if trials.per_step:
        targets = targets[np.arange(trials.steps)[:, None] < trials.lengths if trials.mask is None else trials.mask]
    sizes = np.bincount(targets, minlength=len(trials.classes))
    return ["classes: " + shortlist(f"{i} = {name} ({sizes[i]})" for i, name in enumerate(trials.classes))]
