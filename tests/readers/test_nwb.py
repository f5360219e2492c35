import shlex
import shutil
from datetime import UTC, datetime

import h5py
import numpy as np
import pandas as pd
import pynwb
import pytest

from snn_trainer import InputError, Trials
from snn_trainer.cli import main
from snn_trainer.readers import convert

pytestmark = pytest.mark.once

LICK = (
    "--dt 10 --label type --start start_time+5.5s --onset start_time+cue_start_time --stop onset+500ms "
    "--keep response=correct --keep is_good=1 --keep 'cue_start_time<9'"
)
SESSIONS = {"lick66": "sub-anm372904_ses-20170619.nwb", "lick3": "sub-anm369962_ses-20170309.nwb"}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    rng = np.random.default_rng(0)
    nwb = pynwb.NWBFile("made up", "test", datetime(2020, 1, 1, tzinfo=UTC))
    nwb.add_unit_column("quality", "")
    shank = nwb.create_electrode_group("shank", "", "cortex", nwb.create_device("probe"))
    for area in ("M1", "PMd"):
        nwb.add_electrode(group=shank, location=area)
    at = np.delete(np.arange(1000), range(200, 250)) / 100  # Nothing was measured from 2 to 2.5 s.
    hand = np.column_stack([at * 1000, np.where(at == 4, np.nan, -at * 1000)])
    behavior = nwb.create_processing_module("behavior", "")
    behavior.add(pynwb.TimeSeries(name="hand", data=hand, timestamps=at, unit="m", conversion=0.001, offset=1.0))
    pupil = pynwb.TimeSeries(name="size", data=np.arange(40) / 4 + 0.5, rate=4.0, starting_time=0.5, unit="mm")
    behavior.add(pynwb.behavior.PupilTracking(pupil))
    for unit, count, quality in [(30, 200, "good"), (4, 0, "good"), (12, 90, "poor"), (7, 150, "good")]:
        observed = [[0.0, 10.0]]
        times = rng.uniform(0, 10, count)
        nwb.add_unit(id=unit, spike_times=times, quality=quality, obs_intervals=observed, electrodes=[unit % 2])
    nwb.add_trial_column("side", "")
    nwb.add_trial_column("rewarded", "")
    nwb.add_trial_column("licks", "", index=True)
    flashes = nwb.create_time_intervals("flashes", "")
    for i in range(6):
        nwb.add_trial(1.5 * i, 1.5 * i + 2, side="ab"[i % 2], rewarded=i != 2, licks=[0.1] * i, tags=["xy"[i % 2]])
        flashes.add_interval(i + 0.25, i + 0.5)
    path = tmp_path_factory.mktemp("nwb") / "session.nwb"
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(nwb)
    return path


def by_pynwb(path, table, width):
    """(T, N, F) counts from what pynwb reads, in whole microseconds."""
    with pynwb.NWBHDF5IO(path) as io:
        nwb = io.read()
        trains = [np.rint(nwb.units["spike_times"][row] * 1e6) for row in np.argsort(nwb.units.id[:])]
        spans = np.rint(np.array([nwb.intervals[table][name][:] for name in ("start_time", "stop_time")]).T * 1e6)
    below = [[np.searchsorted(np.sort(t), np.arange(a, b + 1, width * 1000)) for t in trains] for a, b in spans]
    return np.diff(below).transpose(2, 0, 1)


@pytest.mark.parametrize("table", ["trials", "flashes"])
def test_the_reader_agrees_with_pynwb(session, table):
    np.testing.assert_array_equal(convert(session, table, dt=50).inputs, by_pynwb(session, table, 50))


def test_columns_of_trials_and_units(session):
    trials = convert(session, dt=50, label="tags", keep="rewarded=true", keep_units="quality=good")
    np.testing.assert_array_equal(trials.inputs, by_pynwb(session, "trials", 50)[:, [0, 1, 3, 4, 5]][..., [0, 1, 3]])
    assert (trials.targets.tolist(), trials.classes) == ([0, 1, 1, 0, 1], ("x", "y"))
    assert (trials.info["id"].tolist(), trials.info["side"].tolist()) == ([0, 1, 3, 4, 5], list("abbab"))
    assert (trials.channel_info["id"].tolist(), trials.channel_info["area"].tolist()) == (
        [4, 7, 30],
        ["M1", "PMd", "M1"],
    )


def test_the_tables_as_pynwb_gives_them(session):
    with pynwb.NWBHDF5IO(session) as io:
        nwb = io.read()
        for units, table in ((nwb.units.to_dataframe(), nwb.trials.to_dataframe()), (nwb.units, nwb.trials)):
            trials = convert(units, table, dt=50, label="tags", keep_units="quality=good")
            np.testing.assert_array_equal(trials.inputs, by_pynwb(session, "trials", 50)[..., [0, 1, 3]])
            assert (trials.channel_info["id"].tolist(), trials.classes) == ([4, 7, 30], ("x", "y"))
        late = convert(nwb.units.to_dataframe(), dt=500, start="9s", stop="11s")
    assert late.mask[:, 0].tolist() == [True, True, False, False]


def test_trials_that_overlap_in_the_session_stay_on_one_side(session):
    for rest, held in convert(session, dt=50, label="side").folds(6):
        assert set(rest.info["id"]) == {trial for trial in range(6) if abs(trial - held.info["id"][0]) > 1}
    rest, held = convert(session, {"start": np.arange(40) / 5}, dt=50, stop="start+1s").split(0.25)
    assert (rest.info["id"].tolist(), held.info["id"].tolist()) == (list(range(26)), list(range(30, 40)))


def test_inspect_lists_what_can_be_converted(session, capsys):
    assert main(["inspect", str(session)]) == 0
    printed = capsys.readouterr().out
    for part in ("units: 4, with 440 spikes", "area: M1, PMd", "trials: 6 rows", "side: a, b", "hand: (950, 2)"):
        assert part in printed


def test_a_time_series_is_averaged_in_bins_and_its_gaps_are_not_scored(session):
    whole = convert(session, dt=50, targets="hand", continuous=True)
    assert (whole.continuous, whole.steps) == (True, 200)
    assert np.flatnonzero(~whole.mask).tolist() == [*range(40, 50), 80]
    mean = np.arange(200) * 0.05 + 0.02
    np.testing.assert_allclose(whole.targets[whole.mask], np.c_[1 + mean, 1 - mean][whole.mask[:, 0]], atol=1e-5)
    trials = convert(session, dt=50, targets="behavior/hand")
    steps = np.arange(40)[:, None] + 30 * np.arange(6)
    for name in ("inputs", "targets", "mask"):
        np.testing.assert_allclose(getattr(trials, name), getattr(whole, name)[steps, 0], atol=1e-5)


def test_a_slower_series_is_interpolated_and_never_extended(session):
    trials = convert(session, dt=50, targets="PupilTracking")
    middles = np.arange(40)[:, None] * 0.05 + 0.025 + 1.5 * np.arange(6)
    np.testing.assert_array_equal(trials.mask, middles > 0.5)
    np.testing.assert_allclose(trials.targets[trials.mask][:, 0], middles[trials.mask], rtol=1e-6)


def test_invalid_times_are_left_out_unless_asked_for(session, tmp_path, capsys):
    path = shutil.copy(session, tmp_path / "x.nwb")
    with pynwb.NWBHDF5IO(path, "a") as io:
        nwb = io.read()
        nwb.add_invalid_time_interval(5.0, 5.5)
        io.write(nwb)
    assert convert(path, dt=50).info["id"].tolist() == [0, 1, 2, 4, 5]
    assert "1 that overlap the file's invalid_times (--keep-invalid" in capsys.readouterr().out
    assert len(convert(path, dt=50, keep_invalid=True)) == 6
    assert np.flatnonzero(~convert(path, dt=50, targets="hand", continuous=True).mask)[11:].tolist() == [
        *range(100, 110)
    ]


def test_region_references_and_columns_that_are_only_named_like_an_index(session, tmp_path):
    path = shutil.copy(session, tmp_path / "x.nwb")
    with h5py.File(path, "r+") as file:
        for name in ("units/spike_times", "units/electrodes"):
            ends = file.pop(f"{name}_index")[:].tolist()
            regions = [file[name].regionref[a:b] for a, b in zip([0, *ends], ends, strict=False)]
            file[f"{name}_index"] = np.array(regions, h5py.regionref_dtype)
        for name, values in {"block": np.arange(6) + 101, "block_index": np.arange(6)}.items():
            file[f"intervals/trials/{name}"] = values
            file[f"intervals/trials/{name}"].attrs["neurodata_type"] = "VectorData"
    trials = convert(path, dt=50)
    np.testing.assert_array_equal(trials.inputs, by_pynwb(session, "trials", 50))
    assert (trials.info["block"][1], trials.info["block_index"][1], trials.channel_info["area"][1]) == (102, 1, "PMd")


def test_what_is_not_one_nwb_file_gets_advice_that_fits(session, tmp_path):
    (tmp_path / "z.nwb").mkdir()
    (tmp_path / "z.nwb" / ".zgroup").write_text("{}")
    for source, message in [
        ([session, session], "one at a time"),
        ([session, "trials.csv"], "after --trials"),
        (session.parent, "one of the sessions in it: .*session.nwb"),
        (tmp_path / "z.nwb", "Zarr"),
    ]:
        with pytest.raises(InputError, match=message):
            convert(source, dt=50)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": "stimuli"}, "one of: flashes, trials"),
        ({"targets": "eye"}, r"one of: .*behavior/hand \(950, 2\)"),
        ({"targets": "hand", "label": "side"}, "--label does not apply"),
        ({"inputs": "units"}, "--inputs does not apply"),
        ({"label": "choice"}, "side"),
        ({"label": "licks"}, "a list for each row"),
        ({"unit_column": "id"}, "does not apply"),
        ({"time_unit": "ms"}, "look to be in s"),
        ({"time_unit": "ms", "start": "start_time+1s"}, "look to be in s"),
    ],
)
def test_refusals_name_the_cause(session, options, message):
    with pytest.raises(InputError, match=message):
        convert(session, dt=50, **options)


def test_broken_files_are_refused(session, tmp_path):
    path = tmp_path / "x.nwb"
    path.write_bytes(session.read_bytes()[:50000])
    with pytest.raises(InputError, match="truncated"):
        convert(path, dt=50)
    shutil.copy(session, path)
    with h5py.File(path, "r+") as file:
        file["units/spike_times_index"][-1] += 1
    with pytest.raises(InputError, match="damaged"):
        convert(path, dt=50)
    with h5py.File(path, "r+") as file:
        del file["units"]
    with pytest.raises(InputError, match="table of units"):
        convert(path, dt=50)


def assert_is_the_published_pair(path, real_data, name):
    trials = Trials.load(path)
    held_out = np.arange(len(trials)) % 4 == 3
    for part, rows in {"test": held_out, "train": ~held_out}.items():
        for field, expected in np.load(real_data / "alm" / f"{name}_{part}.npz").items():
            np.testing.assert_array_equal(getattr(trials[rows], field), expected)


@pytest.mark.parametrize("name", SESSIONS)
def test_real_sessions_convert_count_for_count(real_data, tmp_path, name):
    out = tmp_path / "lick.npz"
    assert main(["convert", str(real_data / "alm" / SESSIONS[name]), "--out", str(out), *shlex.split(LICK)]) == 0
    assert_is_the_published_pair(out, real_data, name)


def test_a_real_session_as_a_german_spreadsheet(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pynwb.NWBHDF5IO(real_data / "alm" / SESSIONS["lick3"]) as io:
        nwb = io.read()
        spikes = pd.DataFrame({"Time": nwb.units["spike_times"][:], "Unit": nwb.units.id[:]}).explode("Time")
        tables = {"spikes.csv": spikes.astype({"Time": float}), "trials.csv": nwb.trials.to_dataframe()}
    for name, table in tables.items():
        text = table.rename(columns=str.upper).to_csv(sep=";", decimal=",", lineterminator="\r\n", index=False)
        (tmp_path / name).write_bytes(f"Maus 1, Tag 2\r\n\r\n{text}".encode("utf-8-sig"))
    assert main(shlex.split(f"convert spikes.csv --trials trials.csv --out lick.h5 {LICK}")) == 0
    assert_is_the_published_pair("lick.h5", real_data, "lick3")


def test_a_real_session_without_labels(real_data):
    path = real_data / "spike_files" / "mc_maze_small.nwb"
    trials = convert(path, dt=5, onset="move_onset_time")
    np.testing.assert_array_equal(trials.inputs, by_pynwb(path, "trials", 5))
    assert (trials.inputs.sum(), set(trials.onsets), trials.targets) == (32897, {50}, None)
