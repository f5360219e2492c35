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
    for unit, count, quality in [(30, 200, "good"), (4, 0, "good"), (12, 90, "poor"), (7, 150, "good")]:
        observed = [[0.0, 4.0 if unit == 7 else 10.0]]
        nwb.add_unit(id=unit, spike_times=rng.uniform(0, 10, count), quality=quality, obs_intervals=observed)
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


def test_columns_of_trials_and_units(session, capsys):
    trials = convert(session, dt=50, label="tags", keep="rewarded=true", keep_units="quality=good")
    np.testing.assert_array_equal(trials.inputs, by_pynwb(session, "trials", 50)[:, [0, 1, 3, 4, 5]][..., [0, 1, 3]])
    assert (trials.targets.tolist(), trials.classes) == ([0, 1, 1, 0, 1], ("x", "y"))
    assert "units 7 were not recorded" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": "stimuli"}, "one of: flashes, trials"),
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
