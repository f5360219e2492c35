import awkward as ak
import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as some

from snn_trainer import InputError, Trials
from snn_trainer.readers import convert
from snn_trainer.trials.access import like_inputs

pytestmark = pytest.mark.once


def nested(times, start, stop, dt, unit):
    return Trials.from_spike_times([[times]], dt=dt, start=start, stop=stop, time_unit=unit)


def tabled(times, start, stop, dt, unit):
    return convert({"time": times}, {"start": [start], "stop": [stop]}, dt=dt, time_unit=unit, quiet=True)


both_routes = pytest.mark.parametrize("route", [nested, tabled])


@both_routes
def test_bins_start_with_the_trial_and_not_with_its_first_spike(route):
    assert route([100, 900], 0, 1000, 200, "ms").inputs.ravel().tolist() == [1, 0, 0, 0, 1]


@both_routes
def test_a_trial_shorter_than_a_bin_has_one(route):
    assert route([0, 1, 3], 0, 4, 10, "ms").inputs.ravel().tolist() == [3]


@both_routes
@pytest.mark.parametrize(("unit", "scale", "start"), [("ms", 10, 0), ("s", 10**4, 0), ("s", 10**4, 864001234)])
def test_a_time_on_an_edge_opens_its_bin(route, unit, scale, start):
    times = (start + np.arange(1000)) / scale
    assert route(times, start / scale, (start + 1000) / scale, 0.1, unit).inputs.ravel().tolist() == [1] * 1000


@both_routes
def test_float32_times_on_edges_open_their_bins(route):
    times = (np.arange(1000) / 100).astype(np.float32)
    assert route(times, 0, 10, 10, "s").inputs.ravel().tolist() == [1] * 1000


@given(
    spikes=some.lists(some.tuples(some.integers(0, 3), some.integers(0, 6000)), max_size=200),
    spans=some.lists(some.tuples(some.integers(0, 3000), some.integers(1, 3000)), min_size=1, max_size=5),
    width=some.sampled_from([3, 30, 75, 300]),
    origin=some.sampled_from([0, 10**5 + 1, 10**9 + 7]),
)
def test_binning_conserves_spikes_and_agrees_with_integer_arithmetic(spikes, spans, width, origin):
    """Ticks of a 30 kHz clock, handed over as seconds: unsorted, repeated, in trials that overlap."""
    unit, tick = np.array([*spikes, *((unit, spans[0][0]) for unit in range(4)), (0, 6000)]).T
    start, length = np.array(spans).T
    seconds = {"start": start, "cue": start + length // 2, "stop": start + length}
    trials = convert(
        {"unit": unit, "time": (origin + tick) / 30000}, {name: (origin + x) / 30000 for name, x in seconds.items()},
        dt=width / 30, onset="cue", spike_time_unit="s", quiet=True,
    )  # fmt: skip
    expected = np.zeros(trials.inputs.shape, int)
    for trial in range(len(spans)):
        inside = (tick >= start[trial]) & (tick < start[trial] + length[trial])
        np.add.at(expected, ((tick[inside] - start[trial]) // width, trial, unit[inside]), 1)
        assert trials[trial].inputs.sum() == inside.sum()
    np.testing.assert_array_equal(trials.inputs, expected)
    np.testing.assert_array_equal(trials.lengths, -(-length // width))
    np.testing.assert_array_equal(trials.onsets, length // 2 // width)


SPIKES = [[[0.025, 0.001], [0.012]], [[], [0.031, 0.031, 0.005]]]
RECORDS = [[{"unit": unit, "time": t} for unit, train in enumerate(trial) for t in train] for trial in SPIKES]
COUNTS = [[[1, 0], [0, 1], [1, 0], [0, 0]], [[0, 1], [0, 0], [0, 0], [0, 2]]]


@pytest.mark.parametrize(
    ("spikes", "values"),
    [
        (SPIKES, [[[4, 0], [3]], [[], [7, 7, 1]]]),
        (ak.Array(SPIKES), [[[4, 0], [3]], [[], [7, 7, 1]]]),
        (ak.Array(RECORDS), [[4, 0, 3], [7, 7, 1]]),
    ],
)
def test_ragged_spikes_go_in_and_one_value_a_spike_comes_back(spikes, values):
    trials = Trials.from_spike_times(spikes, ["a", "b"], dt=10, onset=[0.01, 0.035])
    assert trials.inputs.swapaxes(0, 1).tolist() == COUNTS
    assert (trials.lengths.tolist(), trials.onsets.tolist()) == ([3, 4], [1, 3])
    cells = np.arange(8.0).reshape(4, 2)
    assert ak.to_list(like_inputs(trials, [cells, cells])) == values
    assert ak.to_list(like_inputs(trials[1], [cells])) == values[1:]


def test_records_name_their_fields():
    records = ak.Array({"units": SPIKES, "side": ["r", "l"], "cue": [0.01, 0.02], "stop": [0.04, 0.04]})
    trials = Trials.from_awkward(records, spikes="units", targets="side", onset="cue", events={"end": "stop"}, dt=10)
    assert trials.inputs.swapaxes(0, 1).tolist() == COUNTS
    assert (trials.targets.tolist(), trials.onsets.tolist(), trials.events["end"].tolist()) == ([1, 0], [1, 2], [4, 4])
    with pytest.raises(InputError, match="no field 'choice'.*side"):
        Trials.from_awkward(records, spikes="units", targets="choice", dt=10)


def test_spikes_outside_their_trial_are_reported_and_get_no_value(caplog):
    with caplog.at_level("INFO", "snn_trainer"):
        trials = Trials.from_spike_times(SPIKES, dt=10, stop=0.03)
    assert "2 of 6 spikes" in caplog.text
    assert like_inputs(trials, [np.ones((3, 2))] * 2)[1][1].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spikes": [[0.1, 0.2]]}, "spikes.trial..unit."),
        ({"spikes": [[[0.1], [0.2]], [[0.1]]]}, "trial 1 has 1 units"),
        ({"spikes": [[[0.1, np.nan]]]}, "not finite"),
        ({"spikes": [[[150.0, 420.0, 800.0]]]}, "look to be in ms"),
        ({"spikes": [[[150.0, 420.0, 800.0]]], "stop": 1}, "look to be in ms"),
        ({"spikes": [[[-0.2, 0.1]]]}, "one at -0.2, before the default start"),
        ({"onset": [2, 3]}, "not steps"),
        ({"stop": [1, 0]}, "trial 1 stops at 0"),
        ({"dt": 0.004, "stop": 1}, "milliseconds"),
        ({"dt": 0.1, "stop": 50}, "limit is 100,000"),
        ({"time_unit": "minutes"}, "30kHz"),
    ],
)
def test_refusals_name_the_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        Trials.from_spike_times(**{"spikes": SPIKES, "dt": 10, **arguments})


@pytest.mark.parametrize("squeezed", [False, True])
def test_a_cell_of_trains_as_scipy_loads_it(tmp_path, squeezed):
    trains = [np.array([[0.005], [0.025]]), np.zeros((0, 0)), np.array([[0.015]]), np.array([[0.001, 0.002]])]
    scipy.io.savemat(tmp_path / "a.mat", {"x": np.fromiter(trains, object).reshape(2, 2), "stop": [[0.03], [0.02]]})
    loaded = scipy.io.loadmat(tmp_path / "a.mat", squeeze_me=squeezed)
    trials = Trials.from_spike_times(loaded["x"], dt=10, stop=loaded["stop"])
    assert trials.inputs.swapaxes(0, 1).tolist() == [[[1, 0], [0, 0], [1, 0]], [[0, 2], [1, 0], [0, 0]]]


class Milliseconds(np.ndarray):
    """An array that knows its unit, as a spike train of Neo does."""

    def rescale(self, unit):
        return np.asarray(self) / {"s": 1000}[unit]


@pytest.mark.parametrize("time_unit", [None, "us"])
def test_times_that_carry_a_unit_are_read_in_it(time_unit):
    trains = [pd.to_timedelta([10, 29], "ms"), np.array([0.0, 20.0]).view(Milliseconds)]
    stop = pd.Series(pd.to_timedelta([30], "ms"))
    trials = Trials.from_spike_times([trains], dt=10, stop=stop, onset=pd.Timedelta("10ms"), time_unit=time_unit)
    assert (trials.inputs[:, 0].tolist(), trials.onsets.tolist()) == ([[0, 1], [1, 0], [1, 1]], [1])
