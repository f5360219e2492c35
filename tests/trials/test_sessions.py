"""Joining sessions with different units, and neurons that were recorded apart."""

import numpy as np
import pytest

import snn_trainer as st
from snn_trainer.trials.access import fingerprint_of, make_batch

pytestmark = pytest.mark.once


def session(units, seed, rate=0.05, **options):
    counts = np.random.default_rng(seed).poisson(rate, (8, 6, len(units)))
    return st.Trials(counts, ["a", "b"] * 3, dt=10.0, channel_info={"id": units}, **options)


@pytest.mark.parametrize(("rate", "suffix"), [(0.05, "h5"), (2.0, "npz")])
def test_each_session_has_channels_of_its_own_unless_they_are_matched(rate, suffix, tmp_path):
    first, second = session([1, 2, 3], 0, rate, info={"rig": ["x"] * 6}), session([7, 2], 1, rate)
    for match, places in ((None, [3, 4]), ("id", [3, 1])):
        both = st.Trials.concat([first, second[2:]], channels="union", match=match)
        expected = np.zeros((8, 10, max(places) + 1), int)
        expected[:, :6, :3] = first.inputs
        expected[:, 6:, places] = second.inputs[:, 2:]
        np.testing.assert_array_equal(make_batch(both, range(10), size=10, steps=8).inputs, expected)
        both.save(tmp_path / f"{match}.{suffix}")
        loaded = st.Trials.load(tmp_path / f"{match}.{suffix}")
        np.testing.assert_array_equal(loaded.inputs, expected)
        assert fingerprint_of(both)["inputs"] == fingerprint_of(st.Trials(expected))["inputs"]
    assert loaded.channel_info["id"].tolist() == [1, 2, 3, 7]
    assert (loaded.info["session"].tolist(), loaded.info["rig"][5:7].tolist()) == ([0] * 6 + [1] * 4, ["x", ""])
    with pytest.raises(st.InputError, match='channels="union"'):
        st.Trials.concat([first, second])


def test_targets_that_a_session_did_not_record_are_missing(tmp_path):
    def fitted(names):
        return st.Trials(np.ones((4, 2, 3)), np.ones((4, 2, len(names))), target_info={"name": names})

    st.Trials.concat([fitted(["u", "v"]), fitted(["w"])], targets="union").save(tmp_path / "both.npz")
    both = st.Trials.load(tmp_path / "both.npz")
    assert both.channels == 3 and both.target_info["name"].tolist() == ["u", "v", "w"]
    np.testing.assert_array_equal(both.targets[0, 1:3], [[1, 1, np.nan], [np.nan, np.nan, 1]])
    assert st.Trials.concat([fitted(["u", "v"]), fitted(["w"])], channels="union").targets.shape == (4, 4, 3)
    with pytest.raises(st.InputError, match="targets are not the same"):
        st.Trials.concat([fitted(["u"]), fitted(["w"])])


def neuron(labels, onset):
    """Each trial has its own number at the onset, and nothing elsewhere."""
    inputs = np.zeros((onset + 3, len(labels), 1), int)
    inputs[onset, :, 0] = 1 + np.arange(len(labels))
    return st.Trials(inputs, labels, onsets=[onset] * len(labels), dt=10.0, info={"side": np.arange(len(labels)) % 2})


def test_a_pseudopopulation_uses_each_recorded_trial_once_in_its_own_condition(tmp_path):
    parts = [neuron(list("aabbaabbaa"), 2), neuron(list("bbbbaaaabbbb"), 4), neuron(list("aab"), 2)]
    for number, part in enumerate(parts):
        part.save(tmp_path / f"{number}.npz")
    joined = st.readers.convert(tmp_path, dt=10, join=True, join_by="side", min_trials=2, quiet=True)
    assert joined.inputs.shape == (5, 8, 2) and set(joined.onsets) == {2}
    for part, numbers in zip(parts, joined.inputs[2].T.astype(int) - 1, strict=False):
        assert len(set(numbers)) == 8
        np.testing.assert_array_equal(part.targets[numbers], joined.targets)
        np.testing.assert_array_equal(part.info["side"][numbers], joined.info["side"])
    with pytest.raises(st.InputError, match="2.npz has no trial of the condition b, 1"):
        st.readers.convert(tmp_path, dt=10, join=True, join_by="side")
    twice = st.Trials.concat([parts[2], parts[2]])
    assert len(st.Trials.pseudopopulation([twice, parts[0]])) == 3
