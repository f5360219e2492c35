"""MATLAB files: each layout is written as version 5 by SciPy and as version 7.3 here, and compared with NumPy."""

import io
import re
import shlex
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from snn_trainer import InputError, Trials
from snn_trainer.cli import main
from snn_trainer.readers import convert, matfile

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
X = RNG.poisson(1.0, (60, 5)).astype(float)
Y = RNG.normal(size=(60, 2)).astype(np.float32).astype(float)
CUBE = RNG.poisson(1.0, (6, 10, 4)).astype(float)  # Trial, time, channel.
SIDES = ["left", "right", "right", "left", "right", "left"]
TRAINS = [np.sort(RNG.uniform(0, 3, n)) for n in (90, 0, 70)]
BINNED = np.transpose([np.histogram(train, np.arange(61) * 0.05)[0] for train in TRAINS])


def cell(items, shape=None):
    return np.fromiter(items, object).reshape(shape or (1, -1))


def structs(**fields):
    array = np.empty((1, len(next(iter(fields.values())))), [(name, object) for name in fields])
    for name, values in fields.items():
        array[name] = cell(values)
    return array


def put_v73(group, name, value):
    """As MATLAB does: axes reversed, text as UTF-16, and the items of cells in #refs#."""

    def references(items):
        store = group.file.require_group("#refs#")
        found = [put_v73(store, f"{group.name}/{name}/{len(store)}".replace("/", "_"), x).ref for x in items.flat]
        return np.array(found, h5py.ref_dtype).reshape(items.shape).T

    if isinstance(value, dict):
        node, kind = group.create_group(name), "struct"
        for field, item in value.items():
            put_v73(node, field, item)
    elif scipy.sparse.issparse(value):
        node, kind = group.create_group(name), "double"
        node.update({"data": value.data, "ir": value.indices, "jc": value.indptr})
        node.attrs["MATLAB_sparse"] = value.shape[0]
    elif isinstance(value, str):
        node, kind = group.create_dataset(name, data=np.frombuffer(value.encode("utf-16-le"), "<u2")[:, None]), "char"
    elif (value := np.atleast_2d(value)).dtype.names:
        node, kind = group.create_group(name), "struct"
        node.update({field: references(value[field]) for field in value.dtype.names})
    elif value.dtype == object:
        node, kind = group.create_dataset(name, data=references(value)), "cell"
    elif value.size == 0:
        node, kind = group.create_dataset(name, data=np.zeros(2, np.uint64)), "double"
        node.attrs["MATLAB_empty"] = 1
    else:
        node, kind = group.create_dataset(name, data=value.T), "double"
    node.attrs["MATLAB_class"] = np.bytes_(kind)
    return node


@pytest.fixture(params=["5", "7.3"])
def read(request, tmp_path, monkeypatch):
    """Saves variables, runs the command on them and loads its trials."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(matfile, "_EAGER_VALUES", 200)

    def run(variables, flags="", **options):
        if request.param == "5":
            scipy.io.savemat("a.mat", variables)
        else:
            with h5py.File("a.mat", "w", userblock_size=512) as file:
                for name, value in variables.items():
                    put_v73(file, name, value)
            with open("a.mat", "r+b") as file:
                file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
        if not flags:
            return convert("a.mat", **{"dt": 50, "inputs": "x"} | options)
        assert main(shlex.split(f"convert a.mat --dt 50 --out a.npz {flags}")) == 0
        return Trials.load("a.npz")

    return run


RECORDINGS = {
    "time first": ({"x": X, "y": Y}, "x", "y"),
    "time last": ({"x": X.T, "y": Y.T}, "x", "y"),
    "one each way": ({"x": X.T.astype(np.uint8), "y": Y}, "x", "y"),
    "sparse": ({"x": scipy.sparse.csc_array(X.T), "y": Y}, "x", "y"),
    "nested": ({"data": {"neural": {"x": X}, "hand": {"y": Y.T}, "who": "Jo"}}, "data.neural.x", "data/hand/y"),
    "last names": ({"data": {"neural": {"Spikes": X}, "y": Y}}, "spikes", "y"),
    "a flat third row": ({"x": X.T, "y": np.vstack([Y.T, np.zeros(60)])}, "x", "y"),
    "a third row of NaN": ({"x": X.T, "y": np.vstack([Y.T, np.full(60, np.nan)])}, "x", "y"),
    "indexed": ({"x": np.vstack([X, X[:1]]), "y": np.hstack([Y, Y**2]).T}, "'x(1:end-1,:)'", "'y([1 2], :)'"),
    "two variables": ({"x": X, "vx": Y[:, 0], "vy": Y[:, 1:]}, "x", "vx,vy"),
    "one of two sessions": ({"day": structs(x=[X[:9], X], y=[Y[:9], Y])}, "'day(2).x'", "'day(2).y'"),
    "a cell of binned units": ({"x": cell(X.T), "y": Y}, "x", "y"),
}


@pytest.mark.parametrize("layout", RECORDINGS)
def test_a_binned_recording_in_any_layout(read, layout):
    variables, inputs, targets = RECORDINGS[layout]
    trials = read(variables, f"--inputs {inputs} --targets {targets}")
    np.testing.assert_array_equal(trials.inputs[:, 0], X)
    np.testing.assert_array_equal(trials.targets[:, 0], Y)
    assert (trials.continuous, trials.dt, trials.mask) == (True, 50, None)


def test_gaps_are_not_scored_and_channels_keep_their_columns(read):
    x, y = X.copy(), Y.copy()
    x[3, 1] = y[10:12, 0] = np.nan
    areas = cell(["M1", "M1", "PMd", "M1", "S1"])
    trials = read({"x": x, "y": y, "area": areas}, targets="y", keep_units="area!=S1")
    assert np.flatnonzero(~trials.mask).tolist() == [3, 10, 11]
    np.testing.assert_array_equal(trials.inputs[:, 0], np.nan_to_num(x[:, :4]))
    assert trials.channel_info["area"].tolist() == ["M1", "M1", "PMd", "M1"]
    assert trials.channel_info["id"].tolist() == [1, 2, 3, 4]
    pooled = read({"x": X, "y": Y}, targets="y", pool=3)
    np.testing.assert_array_equal(pooled.inputs[:, 0].T, [X[:, :3].sum(1), X[:, 3:].sum(1)])


def test_few_whole_numbers_are_states_and_many_are_values(read):
    state = np.arange(60) // 20 * 2.0 + 1
    for y in (state, np.eye(3)[np.arange(60) // 20]):
        assert read({"x": X, "y": y}, targets="y").targets[:, 0].tolist() == [0] * 20 + [1] * 20 + [2] * 20
    np.testing.assert_array_equal(read({"x": X, "y": state}, targets="y", regression=True).targets.ravel(), state)
    assert read({"x": X, "y": np.arange(60) ** 2 % 59}, targets="y").targets.dtype.kind == "f"


@pytest.mark.parametrize(
    "clock", [{"time": np.arange(60) * 0.01}, {"t": np.arange(61) * 10 + 40}, {"binSize": 0.01}, {"bin_ms": 10}]
)
def test_narrower_bins_are_added_up(read, clock):
    trials = read({"x": X, "y": Y} | clock, targets="y")
    np.testing.assert_array_equal(trials.inputs[:, 0], X.reshape(12, 5, 5).sum(1))
    np.testing.assert_allclose(trials.targets[:, 0], Y.reshape(12, 5, 2).mean(1), rtol=1e-6)


def test_rates_are_averaged_and_classes_never_are(read):
    trials = read({"x": X + 0.5, "y": np.arange(60) // 13, "time": np.arange(60) * 0.01}, targets="y", dt=70)
    np.testing.assert_allclose(trials.inputs[:, 0], X[:56].reshape(8, 7, 5).mean(1) + 0.5)
    assert trials.targets[:, 0].tolist() == [0, 0, 1, 1, 2, 2, 3, 4]


def test_the_bins_of_trials_are_added_up_by_their_own_clocks(read):
    trial = structs(x=list(CUBE), t=[np.arange(10) * 0.025 - 0.1] * 6, go=[0.05] * 6, side=SIDES)
    trials = read({"trial": trial}, label="side", onset="go", axes="time,channel")
    np.testing.assert_array_equal(trials.inputs, CUBE.reshape(6, 5, 2, 4).sum(2).swapaxes(0, 1))
    assert set(trials.onsets) == {3}


@pytest.mark.parametrize(
    ("spacing", "message"), [(0.02, "lasts 20 ms"), (0.1, "lasts 100 ms"), (1, "--time-unit 20Hz")]
)
def test_bins_that_make_no_step_are_refused(read, spacing, message):
    with pytest.raises(InputError, match=message):
        read({"x": X, "y": Y, "time": np.arange(60) * spacing}, targets="y")


def test_a_clock_that_counts_is_read_as_it_is_named(read):
    variables = {"x": X, "y": Y, "time": np.arange(60)}
    assert [read(variables, targets="y", dt=20, time_unit=unit).steps for unit in ("ms", "50Hz")] == [3, 60]


def test_a_recording_is_broken_where_its_clock_jumps(read):
    trials = read({"x": X, "y": Y, "time": np.r_[0:25, 100:135] * 0.05}, targets="y")
    assert (trials.continuous, trials.lengths.tolist()) == (True, [25, 35])
    np.testing.assert_array_equal(trials.inputs[:, 1], X[25:])
    np.testing.assert_array_equal(trials.targets[:, 1], Y[25:])


def test_steps_of_nan_in_labelled_trials_are_not_scored(read):
    x = CUBE.copy()
    x[1, 4, 0] = x[2, :, 1] = np.nan
    trials = read({"x": x, "side": cell(SIDES)}, label="side", axes="trial,time,channel")
    assert (trials.info["id"].tolist(), np.argwhere(~trials.mask).tolist()) == ([1, 2, 4, 5, 6], [[4, 1]])


def test_the_raster_of_one_unit(read):
    raster, side, time = CUBE[..., 0], cell(SIDES), {"t": np.arange(-2, 8) * 50}
    for variables, options in [
        ({"x": raster} | time, {"label": "side"}),
        ({"x": raster.T} | time, {"targets": "side"}),
        ({"x": raster}, {"label": "side", "axes": "trial,time"}),
        ({"x": raster}, {"label": "side", "axes": "trial,time,channel"}),
    ]:
        np.testing.assert_array_equal(read(variables | {"side": side}, **options).inputs, raster.T[..., None])
    with pytest.raises(InputError, match="--axes trial,time"):
        read({"x": raster, "side": side}, label="side")


def test_units_on_tetrodes(read):
    a, b, c = TRAINS
    nothing = np.zeros((0, 0))
    as_structs = cell([cell([{"time": a}, nothing, {"time": b}]), nothing, cell([{"time": c}])])
    for x, name, clusters in (
        (cell([cell([a, b]), nothing, cell([c])]), "x", [1, 2, 1]),
        (as_structs, "x.time", [1, 3, 1]),
    ):
        trials = read({"x": x}, inputs=name, start="0", stop="3s")
        np.testing.assert_array_equal(trials.inputs[:, 0], BINNED)
        assert [trials.channel_info[name].tolist() for name in ("tetrode", "cluster")] == [[1, 1, 3], clusters]
    square = read({"x": cell([cell([a, c])] * 2), "go": [0, 1, 2]}, start="go", stop="go+1s")
    assert square.inputs.sum((0, 1)).tolist() == [90, 90, 70, 70]


@pytest.mark.parametrize(
    ("first", "second", "counts"),
    [
        ([-0.2, -0.1, 0], [0.1, 0.2], [3, 2]),
        ([-0.2, -0.1, 0], [-0.1, 0.1, 0.2], [3, 3]),
        ([-0.2, 0, np.nan], [0.1, np.nan, np.nan], [2, 1]),
        ([-0.2, -0.1, 0], [0.1, 0, 0], [2, 1]),
    ],
)
def test_a_last_zero_is_a_spike_where_zeros_do_not_pad(read, first, second, counts):
    trials = read({"x": cell([np.array(first), np.array(second)])}, start="-1s", stop="1s")
    assert trials.inputs.sum((0, 1)).tolist() == counts


def test_objects_keep_their_names(tmp_path, capsys):
    def tagged(number, *parts):
        body = b"".join(parts)
        return struct.pack("<2i", number, len(body)) + body.ljust(-(-len(body) // 8) * 8, b"\0")

    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"x": CUBE, "reference": np.ones((1, 1), np.uint32)})
    reference = dict(scipy.io.matlab.varmats_from_mat(io.BytesIO(path.read_bytes())))["reference"].getvalue()[128:]
    with path.open("ab") as file:
        for name, kind in ((b"side", b"string"), (b"behaviour", b"table")):
            words = (tagged(1, word) for word in (name, b"MCOS", kind))
            file.write(tagged(14, tagged(6, struct.pack("<2i", 17, 0)), *words, reference))
    assert main(["inspect", str(path)]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == ["side: MATLAB string", "behaviour: MATLAB table"]
    for label, kind in (("side", "string"), ("behaviour.choice", "table")):
        with pytest.raises(InputError, match=f"{label} is .*MATLAB {kind}, which only MATLAB reads"):
            convert(path, dt=50, inputs="x", label=label)


def test_real_tetrodes(real_data):
    path = real_data / "spike_files" / "track_tetrodes.mat"
    counts = convert(path, dt=1000, inputs="spikes.time", continuous=True).inputs.sum((0, 1))
    assert (np.count_nonzero(counts), counts[0], counts[-1]) == (31, 1748, 1541)


FINE = np.repeat(Y, 5, axis=0)
SPIKE_TIMES = {
    "targets in bins": ({"x": cell(TRAINS), "y": Y.T}, ""),
    "a clock": ({"x": cell(TRAINS, (-1, 1)), "y": FINE, "t": np.arange(300) / 100}, ""),
    "a named unit": ({"x": cell(TRAINS), "y": FINE, "k_ms": np.arange(300) * 10}, "--target-times k_ms"),
    "a rate": ({"x": cell(TRAINS), "y": FINE}, "--target-times 100Hz"),
    "ms": (
        {"x": cell(x * 1e3 for x in TRAINS), "y": FINE, "k": np.arange(300) * 10},
        "--target-times k --time-unit ms",
    ),
    "structs": ({"unit": structs(x=TRAINS, depth=[1.0, 2.0, 3.0]), "y": Y, "startTime": 0}, ""),
    "padded": ({"x": np.array([np.pad(x, (0, 90 - len(x)), constant_values=np.nan) for x in TRAINS]).T, "y": Y}, ""),
}


@pytest.mark.parametrize("layout", SPIKE_TIMES)
def test_spike_times_with_sampled_targets(read, layout):
    variables, flags = SPIKE_TIMES[layout]
    trials = read(variables, f"--inputs x --targets y {flags}")
    np.testing.assert_array_equal(trials.inputs[:, 0], BINNED)
    np.testing.assert_allclose(trials.targets[:, 0], Y, rtol=1e-6)
    assert (trials.continuous, trials.mask) == (True, None)


def test_spike_times_cut_by_other_variables(read):
    variables = {"x": cell(TRAINS), "task": {"go": [0.5, 1.0, 2.0, 2.5], "side": cell("abba"), "rt": [1, 2, 3, 4.5]}}
    flat = {"x": np.concatenate(TRAINS), "clu": np.repeat([4, 9], [90, 70]), "task": variables["task"]}
    cut = "--inputs x --start task.go --stop task.go+100ms"
    for trials, units in (
        (read(variables, f"{cut} --label side"), [0, 1, 2]),
        (read(flat, f"{cut} --targets task.side --unit-column clu"), [0, 2]),
    ):
        np.testing.assert_array_equal(trials.inputs, BINNED[[[10, 20, 40, 50], [11, 21, 41, 51]]][..., units])
        assert (trials.targets.tolist(), trials.info["rt"].tolist()) == ([0, 1, 1, 0], [1, 2, 3, 4.5])


def test_a_cell_of_spike_times_for_each_trial_and_unit(read):
    times = [np.repeat(np.arange(10) * 0.05, n.astype(int)) for trial in CUBE for n in trial.T]
    times = [x + np.linspace(0.001, 0.04, len(x)) for x in times]
    nested = structs(unit=[structs(x=times[i : i + 4]) for i in range(0, 24, 4)])
    for variables in ({"x": cell(times, (6, 4))}, {"x": cell(times, (6, 4)).T}, {"trial": nested}):
        trials = read(variables | {"y": cell(SIDES), "start_time": np.arange(6)}, targets="y")
        np.testing.assert_array_equal(trials.inputs, CUBE.swapaxes(0, 1))
        assert np.take(trials.classes, trials.targets).tolist() == SIDES
    with pytest.raises(InputError, match="x_ms looks to be in ms"):
        read({"x_ms": cell(times, (6, 4)), "y": cell(SIDES)}, inputs="x_ms", targets="y")
    session = {"x": cell([x + i // 4 for i, x in enumerate(times)], (6, 4)), "y": cell(SIDES), "go": np.arange(6)}
    with pytest.raises(InputError, match="--start is needed"):
        read(session, targets="y")
    trials = read(session, targets="y", start="go", stop="go+500ms")
    np.testing.assert_array_equal(trials.inputs, CUBE.swapaxes(0, 1))


def test_targets_on_a_clock_in_another_unit(read):
    variables = {"x": cell(TRAINS), "y": FINE, "t": np.arange(300) * 10}
    with pytest.raises(InputError, match="--time-unit.*--spike-time-unit"):
        read(variables, targets="y")
    np.testing.assert_array_equal(
        read(variables, targets="y", time_unit="ms", spike_time_unit="s").inputs[:, 0], BINNED
    )


def test_an_array_of_structs_with_trials_of_unequal_length(read):
    x = [trial[: 5 + i].T for i, trial in enumerate(CUBE)]
    pos = [RNG.normal(size=(3, 5 + i)) for i in range(6)]
    variables = {"trial": structs(x=x, pos=pos, side=SIDES, go=[0.1] * 6, good=[1, 1, 0, 1, 1, 1])}
    trials = read(variables, "--inputs trial.x --targets 'trial.pos(1:2,:)' --keep good=1 --onset go")
    assert (trials.lengths.tolist(), set(trials.onsets)) == ([5, 6, 8, 9, 10], {2})
    assert trials.info["id"].tolist() == [1, 2, 4, 5, 6]
    np.testing.assert_array_equal(trials.inputs[:8, 2], x[3].T)
    np.testing.assert_allclose(trials.targets[:8, 2], pos[3][:2].T, rtol=1e-6)
    assert read(variables, targets="side").targets.tolist() == [0, 1, 1, 0, 1, 0]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_the_advice_on_three_axes_can_be_followed(read, order):
    variables = {"x": CUBE.transpose(order), "y": [45, 90, 90, 45, 0, 0]}
    axes = "--axes " + ",".join(np.take(["trial", "time", "channel"], order))
    with pytest.raises(InputError, match=axes):
        read(variables, targets="y")
    timed = read(variables | {"time": np.arange(10) * 0.05}, targets="y")
    for trials in (read(variables, f"--inputs x --targets y {axes}"), timed):
        np.testing.assert_array_equal(trials.inputs, CUBE.swapaxes(0, 1))
        assert (trials.targets.tolist(), trials.classes) == ([1, 2, 2, 1, 0, 0], ("0", "45", "90"))


def test_the_advice_on_a_square_array_can_be_followed(read):
    variables = {"x": X[:5].T, "y": Y[:5]}
    with pytest.raises(InputError, match="--axes time,channel or --axes channel,time"):
        read(variables, targets="y")
    np.testing.assert_array_equal(read(variables, targets="y", axes="channel,time").inputs[:, 0], X[:5])


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"y": Y[:59]}, {}, "do not fit"),
        ({"x": X[:, :2].T, "y": Y[:59].T}, {}, "do not fit"),
        ({"y": np.ones((60, 60))}, {}, "do not fit"),
        ({}, {"inputs": "spikes"}, "no variable 'spikes'"),
        ({}, {"inputs": None}, "--inputs"),
        ({}, {"targets": "y(:,0:1)"}, "count from 1"),
        ({"a": {"z": X}, "b": {"z": X}}, {"inputs": "z"}, "any of a.z, b.z"),
        ({"a": {"z": X}}, {"inputs": "a"}, "is a struct"),
        ({"x": "words"}, {}, "Inputs are numbers"),
        ({"x": cell(TRAINS), "y": FINE}, {}, "--target-times"),
    ],
)
def test_an_ambiguous_file_is_refused_with_what_it_holds(read, variables, options, message):
    with pytest.raises(InputError, match=message) as error:
        read({"x": X, "y": Y, "other": np.ones((7, 3))} | variables, **{"targets": "y"} | options)
    assert re.search(r"It holds: .*other \(7x3 array\)", str(error.value))


def test_inspect_lists_the_variables(read, capsys):
    read({"x": X, "hand": {"y": Y.T}}, targets="y", quiet=True)
    assert main(["inspect", "a.mat"]) == 0
    assert sorted(capsys.readouterr().out.splitlines()) == ["hand.y: 2x60 array", "x: 60x5 array"]


def test_broken_files_and_idle_options_are_refused(read):
    with pytest.raises(InputError, match="--start does not apply"):
        read({"x": X, "y": Y}, targets="y", start="1s")
    Path("a.mat").write_bytes(Path("a.mat").read_bytes()[:900])
    with pytest.raises(InputError, match="truncated"):
        convert("a.mat", dt=50, inputs="x")


def test_files_that_matlab_wrote():
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    if not folder.is_dir():
        pytest.skip("SciPy is installed without its sample files")
    for name in ("testhdf5_7.4_GLNX86.mat", "testdouble_7.4_GLNX86.mat", "testdouble_4.2c_SOL2.mat"):
        np.testing.assert_allclose(matfile.MatFile(folder / name).get("testdouble"), [np.arange(9) * np.pi / 4])


def test_a_real_recording(real_data):
    path = real_data / "reach" / "m1_stevenson_2011.mat"
    trials, expected = convert(path, dt=50, inputs="spikes", targets="handVel"), scipy.io.loadmat(path)
    np.testing.assert_array_equal(trials.inputs[:, 0], expected["spikes"].T)
    np.testing.assert_allclose(trials.targets[:, 0], expected["handVel"][:2].T, rtol=1e-6)
