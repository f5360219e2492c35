import jax.numpy as jnp
import numpy as np
import pytest

from snn_trainer import InputError, Trials
from snn_trainer.trials.access import fingerprint_of, like_inputs

pytestmark = pytest.mark.once

T, N, F = 12, 5, 3
X = np.random.default_rng(0).normal(size=(T, N, F)).astype(np.float32)
Y = np.array([0, 1, 0, 1, 2])
LENGTHS = np.array([12, 7, 9, 3, 12])


def cut(x=X, lengths=LENGTHS):
    return [x[:length, trial] for trial, length in enumerate(lengths)]


@pytest.mark.parametrize("value", [-3, T, np.nan, np.inf, 5.5, 0.005, 2**32 + 5])
def test_a_bad_onset_is_refused_by_trial_and_value(value):
    with pytest.raises(InputError, match=f"onsets: trial 2 has (step )?{value}"):
        Trials(X, Y, onsets=[0, 1, value, 3, 4])


def test_whole_floats_and_columns_are_onsets():
    trials = Trials(X, Y, onsets=np.full((N, 1), 5.0))
    assert trials.onsets.tolist() == [5] * N
    assert trials.onsets.dtype == np.int32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"onsets": [3]}, r"shape \(5,\), not \(1,\)"),
        ({"onsets": [True] * N}, "booleans"),
        ({"onsets": [0, 7, 0, 0, 0], "lengths": LENGTHS}, "trial 1 has step 7 but is 7 steps long"),
        ({"events": {"go": LENGTHS + 1}, "lengths": LENGTHS}, "go.*trial 0 has step 13"),
        ({"events": {"onset": [1] * N}, "onsets": [2] * N}, "differ"),
        ({"lengths": [12, 0, 1, 1, 1]}, "trial 1 has length 0"),
        ({"lengths": [12, 13, 1, 1, 1]}, "trial 1 has length 13"),
        ({"dt": 0}, "dt"),
        ({"mask": np.ones((N, T), bool)}, "mask.T"),
        ({"mask": np.full((T, N), -0.5)}, "weights of at least 0"),
        ({"targets": Y[:4]}, r"not \(4,\)"),
        ({"targets": Y * 2**31}, "trial 1 has 2147483648"),
        ({"targets": Y * 1j}, "complex"),
        ({"targets": np.array(["a", None, "b", "a", "b"], object)}, "trial 1 has None"),
        ({"targets": ["a", "b", np.nan, "a", "b"]}, "trial 2 has nan"),
        ({"inputs": [[[0.1, 0.2], [0.3]]]}, "from_spike_times"),
        ({"targets": list("ababc"), "classes": ["a", "b"]}, "trial 4 has 'c'"),
        ({"targets": Y * 1.0, "classes": ["a", "b", "c"]}, "floats"),
        ({"inputs": X * 1j}, "complex"),
        ({"inputs": X[:, :, 0]}, r"inputs\[:, :, None\]"),
        ({"inputs": X[:, :0]}, "empty"),
        ({"inputs": X.swapaxes(0, 1), "targets": Y}, "batch_first=True"),
        ({"inputs": X.swapaxes(0, 1), "onsets": [0] * N}, "batch_first=True"),
        ({"inputs": [X[:, 0], X[:, 1, :2]]}, "trial 1 has 2 channels"),
        ({"inputs": X[:N], "targets": np.zeros((N, N))}, "could be"),
        ({"inputs": np.ma.masked_less(X, 0)}, "masked"),
        ({"inputs": cut(), "targets": [np.zeros(n) for n in LENGTHS - 1]}, "trial 0 has 11 steps"),
    ],
)
def test_refusals_name_the_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        Trials(**{"inputs": X, **arguments})


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e60])
def test_non_finite_inputs_matter_only_inside_the_length(value):
    x = X.astype(float)
    x[7, 1, 2] = value
    assert not Trials(x, lengths=LENGTHS).inputs[7:, 1].any()
    with pytest.raises(InputError, match="trial 1 has .* at step 7, channel 2"):
        Trials(x)


def test_every_form_of_inputs_gives_the_same_trials():
    import awkward as ak
    import brainpy.math as bm

    steps = np.arange(T * N).reshape(T, N)
    expected = Trials(X, steps, lengths=LENGTHS, mask=steps % 3 > 0)
    forms = [
        Trials(jnp.asarray(X), jnp.asarray(steps), lengths=jnp.asarray(LENGTHS), mask=steps % 3 > 0),
        Trials(bm.asarray(X), bm.asarray(steps), lengths=bm.asarray(LENGTHS), mask=steps % 3 > 0),
        Trials(X.swapaxes(0, 1), steps.T, lengths=LENGTHS, mask=steps.T % 3 > 0, batch_first=True),
        Trials(cut(), cut(steps), mask=cut(steps % 3 > 0)),
        Trials.from_awkward(ak.Array({"inputs": cut(), "y": cut(steps), "mask": cut(steps % 3 > 0)}), targets="y"),
    ]
    for trials in forms:
        assert trials.per_step
        assert fingerprint_of(trials) == fingerprint_of(expected)
        np.testing.assert_array_equal(trials.inputs, X * (np.arange(T)[:, None] < LENGTHS)[..., None])


def test_values_come_back_in_the_shape_of_the_inputs():
    import awkward as ak

    np.testing.assert_array_equal(like_inputs(Trials(X), cut(X, [T] * N)), X)
    assert like_inputs(Trials(X.swapaxes(0, 1), batch_first=True), cut(X, [T] * N)).shape == (N, T, F)
    assert [len(x) for x in like_inputs(Trials(cut())[::-1], cut(X, [T] * N))] == LENGTHS[::-1].tolist()
    assert like_inputs(Trials(ak.Array(cut())), cut()).tolist() == ak.Array(cut()).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("batch_first", [False, True])
def test_trials_do_not_change_with_the_callers_arrays(dtype, batch_first):
    x, y, onsets = np.ones((N, N, F), dtype), Y.astype(np.int32), np.zeros(N, np.int32)
    trials = Trials(x, y, onsets=onsets, batch_first=batch_first)
    before = fingerprint_of(trials)
    x[:], y[:], onsets[:] = 7, 99, -3
    assert fingerprint_of(trials) == before
    with pytest.raises(ValueError, match="read-only"):
        trials.onsets[0] = -3
    with pytest.raises(AttributeError):
        trials.dt = 2


def test_text_targets_are_numbered_in_sorted_or_given_order():
    words = ["right", "left", "right", "up", "left"]
    assert Trials(X, words).targets.tolist() == [1, 0, 1, 2, 0]
    assert Trials(X, words).classes == ("left", "right", "up")
    assert Trials(X, words, classes=["up", "right", "down", "left"]).targets.tolist() == [1, 3, 1, 0, 3]


@pytest.mark.parametrize("which", [3, -1, slice(1, None, 2), [4, 0, 0], Y == 1])
def test_indexing_is_numpys(which):
    rows = np.atleast_1d(np.arange(N)[which])
    chosen = Trials(X, X[..., 0], onsets=np.arange(N), events={"go": LENGTHS}, mask=X[..., 1] > 0)[which]
    np.testing.assert_array_equal(chosen.inputs, X[:, rows])
    np.testing.assert_array_equal(chosen.targets, X[:, rows, 0])
    np.testing.assert_array_equal(chosen.mask, X[:, rows, 1] > 0)
    assert (chosen.onsets.tolist(), chosen.events["go"].tolist()) == (rows.tolist(), LENGTHS[rows].tolist())


@pytest.mark.parametrize("which", [5, [], Y > 9, [True], 1.5, (0, 1), "a"])
def test_bad_indices_are_refused(which):
    with pytest.raises(InputError):
        Trials(X)[which]


def numbered(labels):
    """Trials whose only input is their own number."""
    return Trials(np.arange(len(labels)).reshape(1, -1, 1), labels)


def test_split_keeps_class_shares_and_loses_nothing():
    trials = numbered(np.repeat([0, 1, 2, 3], [50, 30, 19, 1]))
    rest, held = trials.split(0.2, seed=1)
    assert np.bincount(held.targets).tolist() == [10, 6, 4]
    assert sorted([*rest.inputs.flat, *held.inputs.flat]) == list(range(100))
    assert (
        fingerprint_of(trials.split(0.2, seed=1)[1]) == fingerprint_of(held) != fingerprint_of(trials.split(seed=2)[1])
    )


def test_split_by_group_never_shares_a_group():
    speakers = np.array(list("abcde") * 8)
    rest, held = numbered(np.zeros(40)).split(0.4, groups=speakers)
    assert len(held) == 16
    assert not set(speakers[rest.inputs.ravel()]) & set(speakers[held.inputs.ravel()])


def test_folds_hold_each_trial_out_once():
    folds = numbered(np.repeat([0, 1], [20, 10])).folds(5)
    assert sorted(number for _, held in folds for number in held.inputs.flat) == list(range(30))
    assert all(np.bincount(held.targets).tolist() == [4, 2] and len(rest) == 24 for rest, held in folds)


def test_a_fingerprint_names_the_field_that_differs():
    base = fingerprint_of(Trials(X, Y))
    for field, other in {
        "inputs": Trials(-X, Y),
        "targets": Trials(X, Y + 1),
        "onsets": Trials(X, Y, onsets=Y),
    }.items():
        assert [name for name, value in fingerprint_of(other).items() if value != base[name]] == [field]
