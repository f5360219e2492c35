"""Turn spike times, binned recordings, sampled signals or still images into a trials file."""

from argparse import ArgumentParser, Namespace

from ..errors import InputError
from .flags import sizes


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "EXPR is a sum of columns, onset and durations: start_time+cue_time, onset+500ms. "
        "CONDITION is column=value, 'column!=a|b', 'column<number' and the like."
    )
    add = parser.add_argument
    add(
        "spikes", nargs="+", metavar="SPIKES",
        help="an NWB or .mat file, a table of spike times (CSV, TSV, text, xlsx, Parquet), a Kilosort/Phy or ALF "
        "folder, files or a folder of files with one unit's times each, or an SHD or SSC file",
    )  # fmt: skip
    add("--trials", metavar="FILE_OR_TABLE", help="the table of trials, or its name in the NWB file (default: trials)")
    add("--out", required=True, metavar="TRIALS", help="the file to write: .npz, or .h5 for large sets")
    add("--dt", required=True, type=float, metavar="MS", help="the width of a step in milliseconds")

    add = parser.add_argument_group("trials").add_argument
    add("--start", metavar="EXPR", help="when a trial starts (default: start_time)")
    add("--onset", metavar="EXPR", help="when its scored window opens (default: at its start)")
    add("--stop", metavar="EXPR", help="when it ends (default: stop_time)")
    add("--event", action="append", default=[], metavar="NAME=EXPR", help="a further event for windows; repeatable")
    add("--keep", action="append", default=[], metavar="CONDITION", help="keep only trials that meet it; repeatable")
    add("--keep-invalid", action="store_true", help="use the times that an NWB file calls invalid or unobserved")
    add("--continuous", action="store_true", help="ignore the file's trials, and make one unbroken recording")

    add = parser.add_argument_group("targets").add_argument
    add("--label", metavar="COLUMN", help="the column of targets; leave it out for trials to predict")
    add("--targets", metavar="NAME", help="an NWB time series, or .mat variables such as 'vel(1:2,:)' or vx,vy")
    add("--classes", metavar="A,B,...", help="the classes in order, so that sessions agree (default: sorted)")
    add("--regression", action="store_true", help="take whole-number labels as values, not classes")
    add("--target-unit", metavar="UNIT", help="that of float targets, such as cm/s, for figures")

    add = parser.add_argument_group("sampled signals, such as EMG").add_argument
    add("--signal", metavar="NAMES", help="all, or columns such as 'emg*' or a,b; a .mat variable; an NWB time series")
    add("--rate", metavar="200Hz", help="the rate of its samples, if the file has no times for them")
    add("--length", type=float, metavar="MS", help="cut each trial into windows of this length")
    add("--rectify", action="store_true", help="average amplitudes, where a step holds several samples")

    add = parser.add_argument_group("still images, and rows of features").add_argument
    add(
        "--static", type=int, metavar="STEPS", help="hold each image of an IDX or .npy file, or row of a table, so long"
    )
    add("--image-shape", type=sizes, metavar="C,H,W", help="that of images which are stored flat")

    add = parser.add_argument_group("neurons that were recorded apart").add_argument
    add("--join", action="store_true", help="join the sessions or trials files in SPIKES into one population")
    add("--join-by", action="append", default=[], metavar="COLUMN", help="match this too, beside the label; repeatable")
    add("--min-trials", type=int, metavar="N", help="leave out recordings with fewer trials of some condition")

    add = parser.add_argument_group("channels").add_argument
    add("--keep-unit", action="append", default=[], metavar="CONDITION", help="keep only such units; repeatable")
    add("--pool", type=int, default=1, metavar="N", help="add up each N neighbouring channels")

    add = parser.add_argument_group("MATLAB files").add_argument
    add(
        "--inputs",
        metavar="NAME",
        help="the variable of binned activity or spike times, such as data.spikes; with --static, columns",
    )
    add("--axes", metavar="trial,time,channel", help="the order of its axes, where shapes do not show it")
    add("--target-times", metavar="NAME|RATE", help="the times of the targets' samples, or their rate, such as 100Hz")

    add = parser.add_argument_group("reading the files").add_argument
    add("--time-unit", metavar="s|ms|us|15kHz", help="the unit of times in the files (default: s)")
    add("--spike-time-unit", metavar="UNIT", help="the spikes' unit, if it is not the trials'")
    add("--unit-column", metavar="COLUMN", help="the spike table's column of units, if its name is unusual")
    add("--time-column", metavar="COLUMN", help="likewise its column of times")
    add("--units-in", choices=("columns", "rows"), help="each unit has a column, or a row, of spike times")
    add("--decimal", metavar="MARK", help="the decimal mark, . or , for a table that does not show it")


def run(args: Namespace) -> None:
    from ..readers import convert

    events = {}
    for event in args.event:
        name, _, expression = (part.strip() for part in event.partition("="))
        if not name or not expression or name in events:
            raise InputError(f"--event takes NAME=EXPR, each name once, as in go=go_time; not {event!r}.")
        events[name] = expression
    convert(
        args.spikes[0] if len(args.spikes) == 1 else args.spikes,
        args.trials,
        dt=args.dt,
        start=args.start,
        onset=args.onset,
        stop=args.stop,
        label=args.label,
        keep=args.keep,
        events=events,
        keep_units=args.keep_unit,
        classes=None if args.classes is None else [name.strip() for name in args.classes.split(",")],
        regression=args.regression,
        keep_invalid=args.keep_invalid,
        inputs=args.inputs,
        targets=args.targets,
        target_times=args.target_times,
        continuous=args.continuous,
        axes=args.axes,
        units_in=args.units_in,
        time_unit=args.time_unit,
        spike_time_unit=args.spike_time_unit,
        unit_column=args.unit_column,
        time_column=args.time_column,
        decimal=args.decimal,
        signal=args.signal,
        rate=args.rate,
        length=args.length,
        rectify=args.rectify,
        static=args.static,
        image_shape=args.image_shape,
        target_unit=args.target_unit,
        join=args.join,
        join_by=args.join_by,
        min_trials=args.min_trials,
        pool=args.pool,
        out=args.out,
    )
