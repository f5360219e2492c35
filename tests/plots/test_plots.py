"""Plots are checked by the numbers that they draw."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from sklearn.metrics import r2_score

from snn_trainer import InputError, Recording, plots
from snn_trainer.cli import main
from snn_trainer.recording import example

pytestmark = pytest.mark.once

PNG = b"\x89PNG"


def write_run(folder, **arrays):
    folder.mkdir(parents=True)
    np.savez(folder / "history.npz", **arrays)
    return folder


@pytest.fixture
def recording():
    """Neuron k fires at every step from the onset on in trials of class k. The answer is right 2 steps later."""
    onsets, lengths, labels = np.array([3, 5, 4, 6]), np.array([9, 11, 10, 12]), np.array([0, 1, 0, 1])
    t = np.arange(12)[:, None]
    window = (t >= onsets) & (t < lengths)
    answers = np.where(t >= onsets + 2, labels, 1 - labels)
    return Recording(
        outputs=np.eye(2)[answers] * (t < lengths)[..., None],
        spikes={"first": np.zeros((12, 4, 2)), "second": np.eye(3)[labels] * window[..., None]},
        voltages={},
        window=window,
        lengths=lengths,
        events={"onset": onsets, "go": np.full(4, 1)},
        dt=10.0,
        targets=labels,
        predictions=np.array([0, 1, 1, 1]),
        classes=("left", "right"),
    )


def test_loss_puts_updates_and_epochs_on_one_axis():
    history = SimpleNamespace(batch_loss=[5, 4, np.nan, 2, 1], epoch_end=[2, 4], train_loss=[4.5, 2], val_loss=[6, 3])
    (ax,) = plots.loss(history).axes
    batches, training, validation = ax.get_lines()
    np.testing.assert_array_equal(batches.get_xdata(), [0.5, 1, 1.5, 2, 2.5])
    np.testing.assert_array_equal(training.get_xydata(), [[1, 4.5], [2, 2]])
    np.testing.assert_array_equal(validation.get_ydata(), [6, 3])


def test_seeds_of_unequal_length_are_a_mean_in_a_band(tmp_path):
    write_run(tmp_path / "seed-0", train_loss=[4, 2, 1], rate_hz=np.ones((3, 2)))
    write_run(tmp_path / "seed-1", train_loss=[2, np.nan], rate_hz=3 * np.ones((2, 2)), val_accuracy=[np.nan] * 2)
    losses, rates = plots.loss(tmp_path).axes
    np.testing.assert_array_equal(losses.get_lines()[0].get_ydata(), [3, 2, 1])
    assert {(1, 2), (1, 4)} <= set(map(tuple, losses.collections[0].get_paths()[0].vertices))
    assert [list(line.get_ydata()) for line in rates.get_lines()] == [[2, 2, 1]] * 2


def test_runs_with_one_name_are_told_apart(tmp_path):
    runs = [write_run(tmp_path / parent / "run", train_loss=[2, 1]) for parent in "ab"]
    assert [text.get_text() for text in plots.loss(*runs).legends[0].get_texts()] == list(map(str, runs))


@pytest.mark.parametrize("values", [[np.nan, np.inf], [0.0], [-1.0, 50.0]])
def test_odd_losses_can_be_drawn(values, tmp_path):
    plots.loss({"batch_loss": values, "train_loss": values}, path=tmp_path / "loss.png")
    assert (tmp_path / "loss.png").read_bytes().startswith(PNG)


def test_outputs_shades_the_window_and_ends_with_the_trial(recording):
    values = replace(recording, outputs=recording.outputs[..., :1], targets=np.arange(4) / 2, predictions=None)
    (ax,) = plots.outputs(values, trials=[1], align="go").axes
    assert (ax.patches[0].get_x(), ax.patches[0].get_width()) == (40, 60)
    output, target, _ = ax.get_lines()
    np.testing.assert_array_equal(output.get_xydata().T, [10 * np.arange(-1, 10), values.outputs[:11, 1, 0]])
    np.testing.assert_array_equal(target.get_ydata(), [np.nan] * 5 + [0.5] * 6)


@pytest.mark.parametrize("shape", [None, (4, 2), (12, 4, 2), (12, 4)])
def test_every_shape_of_target_is_drawn(recording, shape):
    outputs = recording.outputs[..., : 1 if shape == (12, 4) else 2]
    values = replace(recording, outputs=outputs, targets=shape and np.ones(shape), predictions=None)
    assert len(plots.outputs(values).axes) == 4
    plots.rates(values)


def test_accuracy_rises_two_steps_after_each_trials_own_onset(recording):
    times, percent = plots.accuracy(recording).axes[0].get_lines()[0].get_xydata().T
    np.testing.assert_array_equal(times, 10 * np.arange(-6, 6))
    np.testing.assert_array_equal(percent, 100 * (times >= 20))


def test_confusion_has_true_classes_in_rows(recording):
    np.testing.assert_array_equal(plots.confusion(recording).axes[0].images[0].get_array(), [[50, 50], [0, 100]])


def test_labels_for_each_step_count_only_in_the_window(recording):
    targets = np.where(recording.window, recording.targets, -1)
    steps = replace(recording, targets=targets, predictions=recording.outputs.argmax(2))
    assert plots.confusion(steps).axes[0].get_title() == "66.7 % of 24 steps correct"
    percent = plots.accuracy(steps).axes[0].get_lines()[0].get_ydata()
    np.testing.assert_array_equal(percent, [np.nan] * 6 + [0, 0, 100, 100, 100, 100])
    assert len(plots.rates(steps).axes[0].patches) == 2
    plots.outputs(steps)


def test_rasters_show_each_spike_at_its_time(recording):
    one_trial = plots.raster(recording, trial=1, align="go").axes[0].get_lines()[0]
    np.testing.assert_array_equal(one_trial.get_xydata(), [[ms, 1] for ms in range(40, 100, 10)])
    left, right, _ = plots.raster(recording, neuron=1).axes[0].get_lines()
    assert len(left.get_xdata()) == 0
    assert set(map(tuple, right.get_xydata())) == {(ms, row) for ms in range(0, 60, 10) for row in (2, 3)}


def test_rates_are_in_hertz_and_leave_out_padding(recording):
    course, spread = plots.rates(recording, neuron=0, bin_ms=40).axes
    hertz, edges, _ = course.patches[0].get_data()
    np.testing.assert_array_equal(edges, [-80, -40, 0, 40, 80])
    np.testing.assert_array_equal(hertz, [np.nan, 0, 100, 100])
    last_bar = spread.patches[-1]
    assert last_bar.get_x() + last_bar.get_width() == pytest.approx(12 / 0.42)
    assert spread.get_title() == "1 of 3 silent"


def test_trajectories_keep_the_distances_of_activity_that_lies_in_a_plane(recording):
    lines = plots.trajectories(recording, smooth_ms=0.1).axes[0].get_lines()
    left, right = (line.get_xydata() for line in lines if len(line.get_xdata()) > 1)
    np.testing.assert_allclose(left[0], right[0], atol=1e-9)
    assert np.linalg.norm(left[-1] - right[-1]) == pytest.approx(100 * np.sqrt(2))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda r: plots.loss(), "at least one"),
        (lambda r: plots.loss(r), "no batch_loss"),
        (lambda r: plots.loss({"train_loss": [1]}, labels=["a", "b"]), "one name for each"),
        (lambda r: plots.loss({"train_loss": [1]}, {"batch_loss": [1]}), "share an axis"),
        (lambda r: plots.outputs("r.npz"), "Recording.load"),
        (lambda r: plots.outputs(r, trials=[4]), "trials 0 to 3"),
        (lambda r: plots.outputs(r, path="picture"), "must end in"),
        (lambda r: plots.raster(r, align="cue"), "'onset', 'go'"),
        (lambda r: plots.raster(r, layer="third"), "'first', 'second'"),
        (lambda r: plots.raster(r, trial=0, neuron=0), "only one"),
        (lambda r: plots.raster(replace(r, spikes={})), "--record"),
        (lambda r: plots.rates(r, by="side"), "no info"),
        (lambda r: plots.decoded(r), "floats"),
        (lambda r: plots.rates(r, bin_ms=15), "multiple of the step"),
        (lambda r: plots.trajectories(r, layer="first"), "some spikes"),
        (lambda r: plots.confusion(replace(r, predictions=None)), "Classifier"),
    ],
)
def test_refuses(recording, draw, message):
    with pytest.raises(InputError, match=message):
        draw(recording)


@pytest.mark.parametrize("kind", ["outputs", "raster", "rates", "accuracy", "confusion", "trajectories"])
def test_the_command_draws_each_kind(recording, kind, tmp_path):
    recording.save(tmp_path / "r.npz")
    assert main(["plot", str(tmp_path / "r.npz"), "--kind", kind]) == 0
    assert (tmp_path / f"r-{kind}.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "not a run folder"), (["--align", "go"], "does not apply"), (["--kind", "raster"], "predict")],
)
def test_the_command_refuses(options, message, tmp_path, capsys):
    assert main(["plot", str(tmp_path), *options]) == 2
    assert message in capsys.readouterr().err


def test_plotting_a_run_imports_neither_jax_nor_pyplot(tmp_path):
    run = write_run(tmp_path / "run", train_loss=[2, 1])
    script = (
        "import sys; from snn_trainer.cli import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'jax', 'brainpy', 'matplotlib.pyplot'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, "plot", str(run)], check=True)
    assert (run / "loss.png").read_bytes().startswith(PNG)


def test_the_psychometric_curve_has_each_conditions_share_and_interval(recording):
    labelled = replace(recording, info={"coherence": np.array([-0.2, 0.2, -0.2, np.nan])})
    (ax,) = plots.psychometric(labelled, by="coherence").axes
    network, labels = ax.get_lines()
    np.testing.assert_array_equal(network.get_xydata(), [[-0.2, 50], [0.2, 100]])
    np.testing.assert_array_equal(labels.get_ydata(), [0, 100])
    # Wilson's interval for one success in one trial starts at 1 / (1 + z²).
    np.testing.assert_allclose(ax.collections[0].get_segments()[1][:, 1], [100 / (1 + 1.96**2), 100], rtol=1e-4)
    assert list(plots.psychometric(labelled, by="coherence", choice="left").axes[0].lines[0].get_ydata()) == [50, 0]


def test_rates_by_a_column_average_that_columns_trials(recording):
    labelled = replace(recording, info={"day": np.array([20240101, 20240101, 20240101, 20240102])})
    course, _ = plots.rates(labelled, neuron=0, by="day", bin_ms=40).axes
    assert [patch.get_data().values[2] for patch in course.patches] == pytest.approx([200 / 3, 0])
    assert [text.get_text() for text in course.get_legend().get_texts()] == ["day 20240101", "day 20240102"]


@pytest.mark.parametrize("per_step", [True, False])
def test_decoded_scores_only_the_window(recording, per_step):
    true = np.random.default_rng(0).normal(size=(12, 4, 2) if per_step else (4, 2))
    values = replace(recording, targets=true, predictions=None)
    window = recording.window
    if per_step:
        made, true = recording.outputs[window][:, 1], true[window][:, 1]
    else:
        made, true = np.array([recording.outputs[window[:, n], n, 1].mean() for n in range(4)]), true[:, 1]
    *_, trace, scatter = plots.decoded(values).axes
    assert scatter.get_title() == f"R² = {1 - np.sum((made - true) ** 2) / np.sum((true - true.mean()) ** 2):.3f}"
    drawn = trace.get_lines()[0].get_ydata()
    np.testing.assert_allclose(np.sort(drawn[np.isfinite(drawn)]), np.sort(true))


def test_a_trial_without_an_answer_is_not_counted_as_the_last_class(recording):
    unanswered = replace(recording, predictions=np.array([0, 1, -1, 1]))
    assert plots.confusion(unanswered).axes[0].get_title() == "75.0 % of 4 trials correct"


NAMES = ("$5 (50%) or $10", "_target")


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda r, path: plots.outputs(r, trials=[0], align="$go$", path=path), (*NAMES, "$go$")),
        (lambda r, path: plots.confusion(r, path=path), NAMES),
        (lambda r, path: plots.raster(r, neuron=0, path=path), (*NAMES, r"$\area$")),
        (lambda r, path: plots.psychometric(r, by="$x^$", path=path), ("$x^$", "$a$", "$b_$")),
        (lambda r, path: plots.loss(*[{"train_loss": [2, 1]}] * 2, labels=NAMES, path=path), NAMES),
    ],
)
def test_names_are_drawn_as_typed_and_stay_editable(recording, draw, expected, tmp_path):
    named = replace(
        recording,
        classes=NAMES,
        events=recording.events | {"$go$": recording.events["go"]},
        spikes={r"$\area$": recording.spikes["second"]},
        info={"$x^$": np.array(["$a$", "$b_$"] * 2)},
    )
    draw(named, tmp_path / "figure.svg")
    texts = [element.text for element in ElementTree.parse(tmp_path / "figure.svg").findall(".//{*}text")]
    assert [name for name in expected if not any(name in text for text in texts)] == []


def test_a_pdf_holds_a_real_font_and_no_global_setting_changes(tmp_path):
    before = dict(matplotlib.rcParams.copy().find_all("fonttype"))
    plots.loss({"train_loss": [2, 1]}, path=tmp_path / "loss.pdf")
    pdf = (tmp_path / "loss.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert dict(matplotlib.rcParams.find_all("fonttype")) == before


@pytest.mark.parametrize(
    ("kind", "message", "advice"),
    [
        ("psychometric", "--by and a column of the trials' info: ['side']", "--by side"),
        ("raster --by side", "--neuron 0", "--neuron 0"),
    ],
)
def test_the_commands_advice_works(recording, kind, message, advice, tmp_path, capsys):
    replace(recording, info={"side": np.array(list("abab"))}).save(tmp_path / "r.npz")
    words = ["plot", str(tmp_path / "r.npz"), "--kind", *kind.split()]
    assert main(words) == 2 and message in capsys.readouterr().err
    assert main([*words, *advice.split()]) == 0


def test_a_notebook_gets_a_picture_without_pyplot():
    assert plots.loss({"train_loss": [0.9, 0.4]})._repr_png_().startswith(b"\x89PNG")


def test_decoded_names_its_targets_and_shows_the_baseline():
    recording = replace(example(), targets=example().outputs, predictions=None)
    figure = plots.decoded(recording, names=["$x$ (cm)", "y (cm)"], baseline=recording.outputs / 2)
    true = recording.outputs[recording.window][:, 0]
    assert figure.axes[2].get_title() == f"R² = {r2_score(true, true / 2):.3f}"
    assert figure.axes[0].get_ylabel() == "$x$ (cm)" and not figure.axes[0].yaxis.label.get_parse_math()
