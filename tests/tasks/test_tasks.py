"""Each task is solved here by counting its spikes, which shows that targets and events fit the inputs."""

import sys

import numpy as np
import pytest

from snn_trainer import InputError, tasks

pytestmark = pytest.mark.once

GENERATORS = [tasks.cued_report, tasks.evidence_accumulation, tasks.delayed_match_to_sample]


def counts(trials, start, stop, group=10):
    """(N, groups) spikes between each trial's own two steps."""
    t = np.arange(trials.steps)[:, None]
    inside = np.broadcast_to((t >= start) & (t < stop), (trials.steps, len(trials)))
    return (trials.inputs * inside[..., None]).sum(0, dtype=int).reshape(len(trials), -1, group).sum(2)


@pytest.mark.parametrize("task", GENERATORS)
def test_the_seed_fixes_the_trials_and_onsets_vary(task):
    first, again, other = (task(12, seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.inputs, again.inputs)
    assert not np.array_equal(first.onsets, other.onsets)
    assert len(set(first.onsets)) > 5


def test_the_value_can_be_read_early_and_the_cue_starts_at_the_onset():
    trials = tasks.cued_report(200)
    early = counts(trials, 0, trials.events["delay"], group=1)[:, :32]
    decoded = early @ np.linspace(-1.25, 1.25, 32) / early.sum(1)
    assert np.mean((decoded - trials.targets) ** 2) < 0.01 * trials.targets.var()
    assert not counts(trials, trials.events["delay"], trials.onsets).any()
    assert counts(trials, trials.onsets, trials.onsets + 1, group=8)[:, 4].mean() == pytest.approx(4.8, rel=0.1)


@pytest.mark.parametrize("dt", [1.0, 5.0])
def test_the_side_with_more_spikes_is_the_answer_and_rates_are_in_hertz(dt):
    trials = tasks.evidence_accumulation(150, dt=dt)
    left, right, recall, noise = counts(trials, 0, trials.lengths).T
    assert np.mean((right > left) == trials.targets) > 0.97
    assert (left + right).mean() == pytest.approx(7 * 10 * 40 * 0.1, rel=0.03)
    assert noise.sum() / (10 * trials.lengths.sum() * dt / 1000) == pytest.approx(10, rel=0.03)
    np.testing.assert_array_equal(counts(trials, trials.onsets, trials.lengths)[:, 2], recall)
    assert not counts(trials, trials.events["delay"], trials.onsets)[:, :3].any()
    delays = (trials.onsets - trials.events["delay"]) * dt
    np.testing.assert_array_equal(trials.info["delay_ms"], delays)
    assert np.corrcoef(trials.info["evidence"], right - left)[0, 1] > 0.97
    assert 500 <= delays.min() < 600 < 1400 < delays.max() <= 1500
    assert set((trials.lengths - trials.onsets) * dt) == {150}


def test_half_of_the_tests_match_their_sample():
    trials = tasks.delayed_match_to_sample(300, stimuli=5)
    sample = counts(trials, trials.events["sample"], trials.events["delay"]).argmax(1)
    test = counts(trials, trials.events["test"], trials.onsets).argmax(1)
    np.testing.assert_array_equal(sample == test, trials.targets)
    np.testing.assert_array_equal([trials.info["sample"], trials.info["test"]], [sample, test])
    assert trials.targets.mean() == pytest.approx(0.5, abs=0.08)
    assert set(counts(trials, trials.onsets, trials.lengths).argmax(1)) == {5}


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (tasks.cued_report, {"n": 0}, "number of trials"),
        (tasks.cued_report, {"seed": None}, "seed"),
        (tasks.evidence_accumulation, {"cues": 6}, "odd"),
        (tasks.evidence_accumulation, {"delay_ms": 500}, "shortest, longest"),
        (tasks.evidence_accumulation, {"delay_ms": (900, 500)}, "in that order"),
        (tasks.delayed_match_to_sample, {"dt": 100}, "at most 50"),
        (tasks.delayed_match_to_sample, {"stimuli": 1}, "at least 2"),
    ],
)
def test_refuses(task, settings, message):
    with pytest.raises(InputError, match=message):
        task(**{"n": 3, **settings})


@pytest.fixture
def neurogym():
    tasks.from_neurogym("GoNogo-v0", 1)  # Imports it even where PyTorch is missing.
    return sys.modules["neurogym"]


def test_neurogym_trials_are_those_that_its_environment_draws(neurogym):
    settings = {"dt": 20, "timing": {"stimulus": 200, "delay": ("uniform", (0, 400))}}
    trials = tasks.from_neurogym("PerceptualDecisionMaking-v0", 6, seed=3, **settings)
    env = neurogym.envs.native.perceptualdecisionmaking.PerceptualDecisionMaking(**settings)
    env.seed(3)
    assert trials.dt == 20
    assert len(set(trials.onsets)) > 2
    for i, length in enumerate(trials.lengths):
        assert env.new_trial()["coh"] == trials.info["coh"][i]
        np.testing.assert_array_equal(trials.inputs[:length, i], env.ob)
        np.testing.assert_array_equal(trials.targets[:length, i], env.gt)
        assert {name: at[i] for name, at in trials.events.items()} == env.start_ind | {"onset": np.argmax(env.gt > 0)}
    np.testing.assert_array_equal(tasks.from_neurogym(env, 6, seed=3).inputs, trials.inputs)


def test_as_many_neurogym_trials_as_steps():
    square, larger = (tasks.from_neurogym("PerceptualDecisionMaking-v0", n) for n in (22, 23))
    assert (square.steps, square.per_step) == (22, True)
    np.testing.assert_array_equal(square.targets, larger[:22].targets)


def test_a_period_that_some_trials_lack_is_no_event():
    assert "pre_sure" not in tasks.from_neurogym("PostDecisionWager-v0", 20, seed=1).events


def test_neurogym_schedules_are_seeded_and_continuous_actions_are_values():
    first, again = (tasks.from_neurogym("yang19.dm1-v0", 6).inputs for _ in range(2))
    np.testing.assert_array_equal(first, again)
    assert tasks.from_neurogym("ReachingDelayResponse-v0", 3).targets.dtype.kind == "f"


def test_neurogym_refusals(neurogym):
    env = neurogym.envs.native.gonogo.GoNogo()
    for task, settings, message in [
        ("GoNoGo-v0", {}, "GoNogo"),
        ("GoNogo-v0", {"onset": "go"}, "fixation, stimulus"),
        ("GoNogo-v0", {"colour": 1}, "settings"),
        ("Bandit-v0", {}, "no correct action"),
        (env, {"dt": 10}, "already made"),
        (neurogym.wrappers.noise.Noise(env), {}, "step by step"),
        (object(), {}, "TrialEnv"),
    ]:
        with pytest.raises(InputError, match=message):
            tasks.from_neurogym(task, 2, **settings)


@pytest.mark.parametrize("task", ["DualDelayMatchSample-v0", "DelayMatchSampleDistractor1D-v0"])
def test_the_default_onset_comes_before_every_answer_however_few_trials_there_are(task):
    for n in (1, 30):
        trials = tasks.from_neurogym(task, n)
        np.testing.assert_array_equal(trials.onsets, trials.events["test1"])
        assert not trials.targets[np.arange(trials.steps)[:, None] < trials.onsets].any()


def test_the_seed_fixes_blocks_and_a_timing_of_ones_own(neurogym):
    rules = {tuple(tasks.from_neurogym("HierarchicalReasoning-v0", 25).info["rule"]) for _ in range(4)}
    env = neurogym.envs.native.hierarchicalreasoning.HierarchicalReasoning()
    assert rules == {tuple(tasks.from_neurogym(env, 25).info["rule"]) for _ in range(2)}
    assert len(rules) == 1
    timing = {"delay": lambda: np.random.uniform(0, 3000)}
    before = np.random.get_state()[1:3]
    first, again = (tasks.from_neurogym("PerceptualDecisionMaking-v0", 9, timing=timing).lengths for _ in range(2))
    np.testing.assert_equal((first, before), (again, np.random.get_state()[1:3]))


def test_angles_are_not_cut_down_to_classes():
    with pytest.raises(InputError, match="not one of its 3 actions"):
        tasks.from_neurogym("Reaching1D-v0", 2)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tasks.cued_report(10**8),
        lambda: tasks.evidence_accumulation(10**8),
        lambda: tasks.evidence_accumulation(1, delay_ms=(0, 1e12)),
        lambda: tasks.delayed_match_to_sample(1, stimuli=10**9),
        lambda: tasks.from_neurogym("GoNogo-v0", 10**9),
    ],
)
def test_more_than_fits_in_memory_is_refused_at_once(draw):
    with pytest.raises(InputError, match="GiB"):
        draw()
