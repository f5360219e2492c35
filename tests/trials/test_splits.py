"""What a split promises: no step on both sides, and each class with its share."""

import numpy as np
import pytest

from snn_trainer import InputError, Trials

pytestmark = pytest.mark.once


def numbered(first, steps, *, marked=True):
    """A recording whose input at each step is a number that no other step has."""
    numbers = np.arange(first, first + steps)[:, None] + 0.5
    return Trials.from_continuous(numbers, numbers, dt=5.0) if marked else Trials([numbers], [numbers], dt=5.0)


def steps_of(trials):
    return set(trials.inputs[np.arange(trials.steps)[:, None] < trials.lengths].ravel().tolist())


def sides(trials, rng):
    """The pairs of one way to split, chosen at random."""
    groups = rng.integers(3, size=len(trials)) if rng.random() < 0.2 else None
    if rng.random() < 0.5:
        return [trials.split(rng.uniform(0.1, 0.5), groups=groups, seed=int(rng.integers(9)))]
    return trials.folds(int(rng.integers(2, 4)), groups=groups)


def halved(trials):
    every_other = {name: getattr(trials, name)[::2] for name in ("inputs", "targets")}
    return trials.replace(**every_other, lengths=(trials.lengths + 1) // 2, onsets=None, mask=None, dt=10.0)


def changed(pool, rng, folder):
    """What one operation, chosen at random, makes of the sets in the pool."""
    trials, other = (pool[number] for number in rng.integers(len(pool), size=2))
    path = folder / f"{rng.integers(2**60)}{rng.choice(['.npz', '.h5'])}"
    match rng.integers(9):
        case 0 | 1:
            return trials.pieces(int(rng.integers(4, 20)), stride=int(rng.integers(2, 12)), warmup=int(rng.integers(3)))
        case 2 | 3:
            return Trials.concat([trials, other])
        case 4:
            return trials[rng.integers(len(trials), size=rng.integers(1, len(trials) + 2))]
        case 5:
            trials.save(path)
            return Trials.load(path)
        case 6:
            return Trials.save_parts(path.with_suffix(".h5"), iter([other, trials[::-1]]))
        case 7:
            ways = [{"continuous": True}, {"continuous": False}, {"inputs": trials.inputs}]
            return trials.replace(**ways[rng.integers(len(ways))])
    return sides(trials, rng)[0][rng.integers(2)]


@pytest.mark.parametrize("seed", range(4))
def test_nothing_done_to_recordings_puts_a_step_on_both_sides(seed, tmp_path):
    rng = np.random.default_rng(seed)
    checked = 0
    for _ in range(10):
        pool = [numbered(0, 90), numbered(0, 90, marked=False), numbered(1000, 60, marked=rng.random() < 0.5)]
        for _ in range(20):
            try:
                pool = [*pool[-5:], changed(pool, rng, tmp_path)]
                pairs = sides(pool[-1] if rng.random() < 0.8 else halved(pool[-1]), rng)
            except InputError:  # Such as more folds than there are pieces.
                continue
            assert not any(steps_of(rest) & steps_of(held) for rest, held in pairs)
            checked += 1
    assert checked > 100


def test_joined_pieces_of_one_recording_split_as_they_did_apart(tmp_path):
    pieces = numbered(0, 300).pieces(30, stride=10)
    pieces[1::2].save(tmp_path / "odd.npz")
    joined = Trials.concat([Trials.load(tmp_path / "odd.npz"), pieces[::2]])
    rest, held = joined.split(0.25)
    assert (sorted(rest.starts), sorted(held.starts)) == (list(range(0, 190, 10)), list(range(210, 280, 10)))


def test_different_recordings_lose_nothing_to_each_other():
    joined = Trials.concat([numbered(0, 100).pieces(20, stride=5), numbered(500, 100).pieces(20, stride=5)])
    rest, held = joined.split(0.5)
    assert (steps_of(rest), steps_of(held)) == (steps_of(numbered(0, 100)), steps_of(numbered(500, 100)))


def test_the_copies_of_a_trial_stay_together(tmp_path):
    trials = Trials(np.arange(10.0).reshape(1, 10, 1), np.arange(10) % 2)
    Trials.concat([trials, trials]).save(tmp_path / "twice.npz")
    for rest, held in Trials.load(tmp_path / "twice.npz").folds(5):
        assert (len(rest), len(held), steps_of(rest) & steps_of(held)) == (16, 4, set())


@pytest.mark.parametrize(("classes", "animals", "each"), [(2, 10, 6), (3, 15, 4), (2, 100, 3), (4, 2000, 1)])
def test_held_out_groups_of_one_class_each_keep_the_shares(classes, animals, each):
    animal = np.arange(animals).repeat(each)
    trials = Trials(np.ones((1, len(animal), 1)), animal % classes, info={"animal": animal})
    held = [trials.split(0.2, groups="animal", seed=seed)[1] for seed in range(12)]
    assert {tuple(np.bincount(part.targets)) for part in held} == {(len(animal) // 5 // classes,) * classes}
    assert len({tuple(part.info["animal"]) for part in held}) > 6


def test_groups_that_lean_to_a_class_are_balanced_and_alike_ones_are_drawn_freely():
    session = np.arange(10).repeat(20)
    leaning = Trials(np.ones((1, 200, 1)), (np.arange(200) % 20 < 4) ^ (session < 5))
    assert {leaning.split(0.2, groups=session, seed=seed)[1].targets.mean() for seed in range(20)} == {0.5}
    alike = Trials(np.ones((1, 200, 1)), np.arange(200) % 20 < 9 + session % 3, info={"session": session})
    assert {alike.split(0.1, groups=session, seed=seed)[1].info["session"][0] for seed in range(60)} == set(range(10))
