import sys

import numpy as np
import pytest

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("error::UserWarning")]

draw = st.tasks.from_neurogym


def test_yang19_tasks_share_their_rings_and_have_a_rule_and_a_delay():
    tasks = {name: f"yang19.{name}-v0" for name in ("go", "dlyanti", "dm2", "dlydm1", "dms")}
    trials = draw(tasks, 50, dt=50)
    x, every = trials.inputs, np.arange(50)
    assert trials.info["task"].tolist() == list(tasks) * 10 and trials.channels == 33 + 5 and len(trials.classes) == 17
    steps = np.arange(trials.steps)[:, None]
    np.testing.assert_array_equal(x[..., 33:], (steps < trials.lengths)[..., None] * np.eye(5)[every % 5])
    delay = st.between("delay", "delay_end").covers(steps, trials.events, trials.lengths)
    assert delay.sum(0).tolist() == [0, 10, 0, 20, 20] * 10 and not x[delay][:, 1:33].any()
    np.testing.assert_array_equal(trials.onsets, trials.events["decision"])

    rings = x[trials.events["stimulus"].clip(max=trials.steps - 1), every, 1:33].argmax(1)
    answers = trials.targets[trials.onsets, every] - 1
    np.testing.assert_array_equal(answers[::5], rings[::5] % 16)
    np.testing.assert_array_equal(answers[1::5], (rings[1::5] + 8) % 16)
    assert set(rings[::5] // 16) == {0, 1} and (answers[::10] != answers[5::10]).any()
    np.testing.assert_array_equal(draw(tasks, 50, dt=50).inputs, x)
    assert not np.array_equal(draw(tasks, 50, dt=50, seed=1).targets[:30], trials.targets[:30])


def test_ordinary_tasks_are_lined_up_by_name():
    trials = draw(["PerceptualDecisionMaking-v0", ("GoNogo-v0", {"timing": {"delay": 300}})], 20, dt=100)
    assert trials.channel_info["name"][:5].tolist() == ["fixation", "stimulus 0", "stimulus 1", "nogo", "go"]
    assert trials.classes == ("fixation", "choice 0", "choice 1", "go")
    second = trials[trials.info["task"] == "GoNogo-v0"]
    assert not second.inputs[..., 1:3].any() and set(second.events["delay_end"] - second.events["delay"]) == {3}
    np.testing.assert_array_equal(second.targets.max(0), 3 * second.inputs[..., 4].any(0))


def test_the_values_of_another_task_are_not_scored():
    draw("GoNogo-v0", 1)
    make = sys.modules["neurogym"].envs.native.reachingdelayresponse.ReachingDelayResponse
    near, far = make(), make()
    near.action_space.name, far.action_space.name = {"go": 0, "near": 1}, {"go": 0, "far": 1}
    trials = draw({"near": near, "far": far}, 2)
    assert np.isnan(trials.targets[0]).tolist() == [[False, False, True], [False, True, False]]


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ([], {}, "empty"),
        (["GoNogo-v0"] * 2, {}, "Two tasks are called"),
        (["GoNogo-v0", "MotorTiming-v0"], {"dt": 100}, "does not name its observations"),
        (["GoNogo-v0", ("yang19.go-v0", {"dt": 20})], {}, "differ in their dt"),
        (["GoNogo-v0", "ReachingDelayResponse-v0"], {}, "kind of action"),
        (["GoNogo-v0", "yang19.rtgo-v0"], {"onset": "delay"}, "every trial of yang19.rtgo-v0"),
    ],
)
def test_refusals(tasks, options, message):
    with pytest.raises(st.InputError, match=message):
        draw(tasks, 4, **options)
