"""What a study needs of its trials: columns, joining, groups and continuous recordings."""

import jax
import numpy as np
import pandas as pd
import pytest

from snn_trainer import InputError, Trials
from snn_trainer.batch import map_trials
from snn_trainer.trials.access import fingerprint_of, make_batch
from snn_trainer.trials.summary import summary

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
X = RNG.poisson(0.05, (7, 6, 12))
INFO = {
    "coherence": np.linspace(-0.5, 0.5, 6),
    "mouse/day": np.array(["é", "b", "é", "", "b", "01"]),
    "id": 2**40 + np.arange(6),
    "correct": np.arange(6) % 2 == 0,
}
UNITS = {"unit": np.arange(100, 112), "area": np.array(["ALM", "M1"] * 6)}


def described():
    return Trials(X, list("ababab"), dt=2.0, info=INFO, channel_info=UNITS, image_shape=(2, 2, 3))


def assert_describes(trials, rows):
    assert list(trials.info) == list(INFO)
    np.testing.assert_equal(dict(trials.info), {name: column[rows] for name, column in INFO.items()})
    np.testing.assert_equal(dict(trials.channel_info), UNITS)
    np.testing.assert_array_equal(trials.inputs, X[:, rows])
    assert trials.image_shape == (2, 2, 3)


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_columns_survive_indexing_joining_and_saving(tmp_path, suffix):
    trials = described()
    joined = Trials.concat([trials[[4, 1]], Trials.concat([trials[3], trials[5]])])
    joined.save(tmp_path / f"x{suffix}")
    loaded = Trials.load(tmp_path / f"x{suffix}")
    assert_describes(loaded, [4, 1, 3, 5])
    assert_describes(Trials.concat([loaded[2:], trials[0]]), [3, 5, 0])
    assert fingerprint_of(loaded) == fingerprint_of(trials[[4, 1, 3, 5]])
    for part in trials.split(0.5):
        assert_describes(part, part.info["id"] - 2**40)


def test_columns_reach_compiled_code_and_new_text_compiles_nothing():
    traces = []

    @jax.jit
    def hook(batch):
        traces.append(1)
        info = map_trials(lambda x, axis: x[:, :3] if axis else x[:3], batch).info
        return info["coherence"], info["mouse/day"] == "é", info["id"].isin([2**40 + 1]), ~info["correct"]

    found = hook(make_batch(described(), [2, 1], size=4, steps=7))
    np.testing.assert_allclose(found[0], [-0.1, -0.3, 0], rtol=1e-6)
    assert [x.tolist() for x in found[1:]] == [[True, False, False], [False, True, False], [False, True, True]]
    other = described().replace(info=INFO | {"mouse/day": ["some other text"] * 6})
    assert not hook(make_batch(other, [0], size=4, steps=7))[1].any()
    assert len(traces) == 1
    with pytest.raises(InputError, match="no info.'speed'.*coherence"):
        make_batch(other, [0], size=1, steps=7).info["speed"]


def test_the_summary_lists_the_columns():
    text = summary(described())
    for part in ("images of 2 × 2 × 3", 'mouse/day: "", 01, b, é', "unit: 100 to 111", "area: ALM, M1"):
        assert part in text


def test_a_data_frame_with_gaps_gives_columns():
    table = pd.DataFrame({"side": ["l", None, "r"], "rt": [0.2, None, 0.4], "n": pd.array([1, None, 3], "Int64")})
    info = Trials(X[:, :3], info=table.set_index(pd.Index([7, 3, 5]))).info
    assert info["side"].tolist() == ["l", "", "r"]
    np.testing.assert_equal([info["rt"], info["n"]], [[0.2, np.nan, 0.4], [1, np.nan, 3]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"info": {"a": [1, 2]}}, r"info\['a'\] must have one value a trial, shape \(6,\)"),
        ({"info": [1] * 6}, "map names"),
        ({"channel_info": {"a": [1] * 6}}, r"a channel, shape \(12,\)"),
        ({"image_shape": (2, 2, 2)}, "8 values.*12 channels"),
    ],
)
def test_columns_that_do_not_fit_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Trials(X, **arguments)


def test_replace_changes_only_what_is_named():
    trials = described()[[5, 0, 2]]
    with pytest.raises(InputError, match="replace"):
        trials.info["new"] = [1, 2, 3]
    shuffled = trials.replace(targets=trials.targets[::-1], onsets=[1, 2, 3])
    assert_describes(shuffled, [5, 0, 2])
    assert (shuffled.targets.tolist(), shuffled.classes, shuffled.onsets.tolist()) == ([0, 0, 1], ("a", "b"), [1, 2, 3])
    scaled = shuffled.replace(inputs=trials.inputs / 2, targets=[0.5, 1, 2])
    np.testing.assert_array_equal(scaled.inputs, X[:, [5, 0, 2]] / 2)
    assert (scaled.classes, scaled.dt, scaled.onsets.tolist()) == (None, 2.0, [1, 2, 3])
    with pytest.raises(InputError, match="not labels"):
        trials.replace(labels=[1, 2, 3])


def test_concat_matches_classes_by_name_and_pads_steps():
    first = Trials([X[:3, 0]], [["up", "up", "left"]], mask=[[1, 0, 1]])
    second = Trials([X[:, 1] + 0.5, X[:2, 2]], [["down"] * 7, ["up"] * 2])
    both = Trials.concat([first, second])
    assert [[both.classes[k] for k in both.targets[:2, trial]] for trial in range(3)] == [
        ["up", "up"], ["down", "down"], ["up", "up"],
    ]  # fmt: skip
    assert both.mask[:2].tolist() == [[True] * 3, [False, True, True]]
    np.testing.assert_array_equal(both.inputs[:2], X[:2, :3] + np.array([0, 0.5, 0])[:, None])
    assert not both.continuous


@pytest.mark.parametrize(
    "change",
    [{"dt": 1.0}, {"info": None}, {"image_shape": None}, {"channel_info": UNITS | {"unit": np.arange(12)}}],
    ids=lambda change: next(iter(change)),
)
def test_concat_refuses_parts_that_differ_and_its_advice_works(change):
    name = next(iter(change))
    parts = [described(), described().replace(**change)]
    with pytest.raises(InputError, match=f"{name}.*replace"):
        Trials.concat(parts)
    assert len(Trials.concat(part.replace(**{name: None}) for part in parts)) == 12


def test_folds_keep_groups_whole_and_classes_even():
    speaker = np.repeat(np.arange(8), 5)
    trials = Trials(np.ones((2, 40, 1)), speaker % 2, info={"speaker": speaker, "id": np.arange(40)})
    folds = trials.folds(4, groups="speaker", seed=3)
    assert sorted(np.concatenate([held.info["id"] for _, held in folds])) == list(range(40))
    for rest, held in folds:
        assert not set(rest.info["speaker"]) & set(held.info["speaker"])
        assert (len(rest), np.bincount(held.targets).tolist()) == (30, [5, 5])
    with pytest.raises(InputError, match="8 groups cannot make 9 folds"):
        trials.folds(9, groups=speaker)
    with pytest.raises(InputError, match="columns are .'speaker'"):
        trials.split(groups="session")


STEPS = np.arange(200.0)


@pytest.mark.parametrize(
    "x",
    [RNG.normal(size=(200, 3)), RNG.poisson(2, (200, 3)), RNG.poisson(0.05, (200, 3))],
    ids=["real", "dense", "few"],
)
def test_pieces_are_slices_of_the_recording(x):
    pieces = Trials.from_continuous(x, np.c_[STEPS, -STEPS], dt=50.0, length=60, stride=20, warmup=10)
    assert (pieces.starts.tolist(), set(pieces.onsets)) == (list(range(0, 141, 20)), {10})
    for number, start in enumerate(pieces.starts):
        np.testing.assert_array_equal(pieces.inputs[:, number], x[start : start + 60])
        np.testing.assert_array_equal(pieces.targets[:, number, 0], STEPS[start : start + 60])


def steps_in(trials):
    return set(trials.targets[np.arange(trials.steps)[:, None] < trials.lengths].tolist())


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("cut", [{}, {"length": 20, "stride": 5}], ids=["whole", "pieces"])
def test_a_recording_is_split_in_time_and_no_step_is_on_both_sides(tmp_path, suffix, cut):
    Trials.from_continuous(STEPS[:, None], STEPS, **cut).save(tmp_path / f"x{suffix}")
    trials = Trials.load(tmp_path / f"x{suffix}")
    assert trials.continuous == (not cut)
    rest, held = trials.split(0.2)
    assert (steps_in(rest), steps_in(held)) == (set(range(150 if cut else 160)), set(range(150 if cut else 160, 200)))
    for rest, held in trials.folds(4):
        assert steps_in(rest) == set(range(200)) - steps_in(held) or cut
        assert not steps_in(rest.pieces(10, stride=3)) & steps_in(held)
        np.testing.assert_array_equal(rest.inputs[0, :, 0], rest.starts)


def test_gaps_in_the_targets_are_not_scored():
    y = np.where((STEPS >= 45) & (STEPS < 110), np.nan, STEPS)
    whole = Trials.from_continuous(STEPS, y, mask=STEPS != 0)
    np.testing.assert_array_equal(whole.mask[:, 0], np.isfinite(y) & (STEPS != 0))
    pieces = whole.pieces(30, stride=20, warmup=5)
    assert pieces.starts.tolist() == [0, 20, 100, 120, 140, 160]
    assert np.isfinite(pieces.targets[pieces.mask]).all()
    assert [int(held.mask.sum()) for _, held in whole.folds(2)] == [67, 67]
    assert whole.split(0.75)[0].mask.sum() == 34


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": np.ones((2, 200))}, r"targets\.T"),
        ({"inputs": np.ones((3, 200))}, r"inputs\.T"),
        ({"length": 201}, "200 steps"),
        ({"length": 10, "warmup": 10}, "no step"),
        ({"length": 0.5}, "counts steps"),
        ({"stride": 5}, "length="),
    ],
)
def test_a_recording_that_cannot_be_cut_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Trials.from_continuous(**{"inputs": np.ones((200, 3)), "targets": STEPS, **arguments})
