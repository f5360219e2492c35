"""The fields of NWB's schema that change what times and numbers mean, in files that pynwb writes."""

from datetime import UTC, datetime

import h5py
import numpy as np
import pynwb
import pytest
from pynwb.behavior import BehavioralEvents, CompassDirection, SpatialSeries

from snn_trainer import InputError
from snn_trainer.readers import convert

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:.*(deprecated|experimental)")]

AT = np.arange(400) / 100
NORTHWARD = np.where(np.arange(400) % 2, 10.0, 350.0)  # In degrees. Any two neighbours average to due north.
CHANGES = [0.0, 0.3, 2.2, 2.5, 3.9]


def new_file(year=2020):
    nwb = pynwb.NWBFile("made up", "test", datetime(year, 1, 1, tzinfo=UTC))
    nwb.add_trial_column("side", "", enum=True)
    for start, side in enumerate("rllr"):
        nwb.add_trial(float(start), start + 1.0, side=side)
    return nwb


def written(nwb, path):
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(nwb)
    return path


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    nwb = new_file()
    nwb.add_unit(spike_times=AT[::7])
    shank = nwb.create_electrode_group("shank", "", "cortex", nwb.create_device("probe"))
    for _ in range(2):
        nwb.add_electrode(group=shank, location="M1")
    sites = nwb.create_electrode_table_region([0, 1], "")
    values = [0.5, 7.5, -2.5, 1.5, 3.5]
    wheel = pynwb.TimeSeries(name="wheel", data=AT * 50, timestamps=AT, unit="degrees")
    for series in [
        wheel,
        pynwb.TimeSeries(name="late", data=wheel, timestamps=AT + 1, unit="degrees"),
        pynwb.TimeSeries(name="gaze", data=np.radians(NORTHWARD), timestamps=wheel, unit="radians"),
        CompassDirection(SpatialSeries(name="head", data=NORTHWARD + AT / 1e6, timestamps=AT, unit="degrees")),
        pynwb.TimeSeries(name="goal", data=values, timestamps=CHANGES, unit="m", continuity="step"),
        pynwb.TimeSeries(name="drops", data=values, timestamps=CHANGES, unit="l", continuity="instantaneous"),
        BehavioralEvents(pynwb.TimeSeries(name="licks", data=values, timestamps=CHANGES, unit="n/a")),
        pynwb.misc.AbstractFeatureSeries("grating", ["m"], ["size"], np.c_[values], timestamps=CHANGES),
        pynwb.misc.IntervalSeries("running", [1, -1, 2, -2], [0.5, 1.0, 1.0, 2.5]),
        pynwb.misc.IntervalSeries("both", [1, 2, -1, -2], [0.5, 1.0, 1.5, 2.5]),
        pynwb.ecephys.ElectricalSeries(
            "lfp", np.c_[AT, AT], sites, channel_conversion=[1.0, 3.0], conversion=2.0, offset=1.0, timestamps=AT
        ),
    ]:
        nwb.add_acquisition(series)
    nwb.create_processing_module("behavior", "").add(pynwb.behavior.BehavioralTimeSeries(wheel))
    return written(nwb, tmp_path_factory.mktemp("nwb") / "session.nwb")


@pytest.fixture
def path(original, tmp_path):
    (tmp_path / "x.nwb").write_bytes(original.read_bytes())
    return tmp_path / "x.nwb"


def targets(path, name, dt=100, **options):
    """(steps, K) of the four trials end to end, NaN where they are not scored."""
    trials = convert(path, dt=dt, targets=name, **options)
    values = np.atleast_3d(trials.targets).astype(float)
    if trials.mask is not None:
        values[~trials.mask] = np.nan
    return values.swapaxes(0, 1).reshape(-1, values.shape[2])


MEANS = AT.reshape(40, 10).mean(1, keepdims=True)


@pytest.mark.parametrize("name", ["head", "gaze"])
def test_an_angle_that_wraps_becomes_its_cosine_and_sine(path, name):
    with h5py.File(path, "r+") as file:
        data = file["acquisition/gaze/data" if name == "gaze" else "acquisition/CompassDirection/head/data"]
        data[200:] = np.pi / 2 if name == "gaze" else 90
    expected = np.repeat([[np.cos(np.radians(10)), 0], [0, 1]], 20, axis=0)
    np.testing.assert_allclose(targets(path, name), expected, atol=1e-6)


def test_an_angle_that_never_wraps_and_links_to_it(path):
    np.testing.assert_allclose(targets(path, "wheel"), 50 * MEANS, rtol=1e-6)
    np.testing.assert_allclose(targets(path, "late")[10:], 50 * MEANS[:30], rtol=1e-6)


@pytest.mark.parametrize("name", ["goal", "grating"])
def test_values_that_are_held_make_neither_ramps_nor_gaps(path, name):
    assert targets(path, name).ravel().tolist() == [0.5] * 3 + [7.5] * 19 + [-2.5] * 3 + [1.5] * 14 + [3.5]


def test_intervals_are_classes_that_last_from_their_start_to_their_end(path):
    assert targets(path, "running", dt=500).ravel().tolist() == [0, 1, 2, 2, 2, 0, 0, 0]


def test_each_channel_has_its_own_conversion(path):
    np.testing.assert_allclose(targets(path, "lfp"), MEANS * [2, 6] + 1, rtol=1e-6)


def test_an_enumeration_gives_its_words(path):
    trials = convert(path, dt=100, label="side")
    assert (trials.classes, trials.targets.tolist()) == (("l", "r"), [1, 0, 0, 1])


def test_times_that_state_another_unit_are_read_in_it(path):
    expected = convert(path, dt=100).inputs
    with h5py.File(path, "r+") as file:
        for name in ("units/spike_times", "acquisition/wheel/timestamps", "intervals/trials/stop_time"):
            file[name][:] = np.round(file[name][:] * 1000)
            file[name].attrs["unit"] = "milliseconds"
    np.testing.assert_array_equal(convert(path, dt=100).inputs, expected)
    np.testing.assert_allclose(targets(path, "wheel"), 50 * MEANS, rtol=1e-6)


def test_data_in_another_file_are_read_or_missed_by_name(path):
    with h5py.File(path.with_name("raw.h5"), "w") as raw, h5py.File(path, "r+") as file:
        raw["values"] = AT
        del file["acquisition/wheel/data"]
        file["acquisition/wheel/data"] = h5py.ExternalLink("raw.h5", "values")
    np.testing.assert_allclose(targets(path, "wheel"), MEANS, rtol=1e-6)
    path.with_name("raw.h5").unlink()
    with pytest.raises(InputError, match="link to raw.h5, which is missing"):
        targets(path, "wheel")


def test_what_cannot_be_honoured_is_refused(path):
    with h5py.File(path, "r+") as file:
        file["acquisition/CompassDirection/head/data"].attrs["unit"] = "radians"
        del file["acquisition/lfp/data"]
        packed = file.create_dataset("acquisition/lfp/data", (400,), "f4", compression=400, allow_unknown_filter=True)
        packed.id.write_direct_chunk((0,), b"?")
    for name, message in {
        "drops": "instantaneous", "licks": "instantaneous", "both": "overlap in both at 1 s",
        "head": "wrap round at 360", "lfp": "filter 400.*hdf5plugin",
    }.items():  # fmt: skip
        with pytest.raises(InputError, match=message):
            targets(path, name)
    with pytest.raises(InputError, match="count from 2020.*from 2021"):
        convert(path, written(new_file(2021), path.with_name("trials.nwb")), dt=100)


def observed(tmp_path, *intervals):
    nwb = new_file()
    for spans in intervals:
        nwb.add_unit(spike_times=AT[::7], obs_intervals=spans)
    return written(nwb, tmp_path / "observed.nwb")


def test_unobserved_steps_are_not_scored_and_trials_without_others_are_dropped(tmp_path, capsys):
    path = observed(tmp_path, [[0.0, 0.6], [0.6, 1.3], [3.1, 4.0]], [[0.0, 1.3], [3.0, 4.0]])
    trials = convert(path, dt=250)
    assert trials.info["id"].tolist() == [0, 1, 3]
    assert trials.mask.T.astype(int).tolist() == [[1, 1, 1, 1], [1, 0, 0, 0], [0, 1, 1, 1]]
    assert "dropped 1 that lie outside the units' obs_intervals" in capsys.readouterr().out
    assert convert(path, dt=250, onset="start_time+500ms").info["id"].tolist() == [0, 3]
    assert np.flatnonzero(~convert(path, dt=250, continuous=True).mask).tolist() == list(range(5, 13))
    everything = convert(path, dt=250, keep_invalid=True)
    assert (len(everything), everything.mask) == (4, None)


def test_a_unit_that_was_lost_early_is_dropped_unless_it_is_asked_for(tmp_path):
    path = observed(tmp_path, [[0.0, 4.0]], [[0.0, 1.0]], [[0.0, 4.0]])
    trials = convert(path, dt=250)
    assert (trials.channel_info["id"].tolist(), len(trials), trials.mask) == ([0, 2], 4, None)
    trials = convert(path, dt=250, keep_units="id=0|1|2")
    assert (trials.channels, trials.info["id"].tolist()) == (3, [0])
