import errno
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from snn_trainer import InputError, Trials
from snn_trainer.cli import main
from snn_trainer.plots.trials import inputs as plot_inputs
from snn_trainer.trials.access import fingerprint_of, holds_counts, make_batch
from snn_trainer.windows import between

pytestmark = pytest.mark.once

FIXTURES = Path(__file__).parents[1] / "fixtures"
RNG = np.random.default_rng(0)


def first_format():
    """What the files in fixtures/ hold. They are never rewritten: every later version must open them."""
    x = np.zeros((6, 3, 4), np.uint8)
    x[0, 0, 1], x[5, 0, 3], x[2, 1, 0], x[4, 2, 2] = 1, 2, 1, 3
    mask = np.arange(18).reshape(6, 3) % 4 > 0
    return Trials(x, ["b", "a", "b"], onsets=[1, 0, 2], lengths=[6, 3, 5], dt=2.5, events={"go": [6, 2, 3]}, mask=mask)


def assert_same(found, expected):
    for name in ("inputs", "targets", "lengths", "events", "mask", "dt", "classes", "per_step"):
        np.testing.assert_equal(getattr(found, name), getattr(expected, name))
    assert fingerprint_of(found) == fingerprint_of(expected)


@pytest.mark.parametrize("name", ["trials_v1.npz", "trials_v1.h5"])
def test_files_of_the_first_format_open(name):
    assert_same(Trials.load(FIXTURES / name), first_format())


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize(
    "trials",
    [
        first_format()[[2, 0]],
        Trials(RNG.normal(size=(5, 3, 2)), RNG.normal(size=(5, 3, 2)), lengths=[5, 1, 2]),
        Trials(RNG.poisson(3, (4, 6, 2)), RNG.integers(3, size=(4, 6)), classes=["é", "二", "c"])[:4],
        Trials(np.zeros((4, 2, 3))),
        Trials.from_spike_times([[[0.001] * 300, []]], dt=10, stop=1),
    ],
    ids=["view", "real", "as many trials as steps", "silent", "past a byte"],
)
def test_round_trip(tmp_path, trials, suffix):
    trials.save(tmp_path / f"x{suffix}")
    assert_same(Trials.load(tmp_path / f"x{suffix}"), trials)


def test_parts_are_joined_and_read_only_when_needed(tmp_path, monkeypatch):
    x = [RNG.poisson(0.05, (length, 20)) for length in RNG.integers(5, 50, 9)]
    y = [RNG.normal(size=len(trial)) for trial in x]
    Trials.save_parts(tmp_path / "x.h5", (Trials(x[i : i + 3], y[i : i + 3]) for i in (0, 3, 6)))
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda data, at: reads.append(data.name) or read(data, at))
    trials = Trials.load(tmp_path / "x.h5")
    fingerprint_of(trials)
    make_batch(trials.split()[0], [0, 1], size=4, steps=50, compact=True)
    assert reads.count("/positions") == 2
    assert_same(trials, Trials(x, y))


@pytest.mark.parametrize(
    ("other", "message"),
    [(Trials(np.zeros((2, 1, 4))), "channels"), (Trials(np.full((2, 1, 3), 0.5)), "same kind"), ("x", "Trials")],
)
def test_parts_that_disagree_leave_no_file(tmp_path, other, message):
    with pytest.raises(InputError, match=message):
        Trials.save_parts(tmp_path / "x.h5", [Trials(np.zeros((2, 1, 3))), other])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["trials_v1.npz", "trials_v1.h5"])
def test_truncated_and_foreign_files_are_refused(tmp_path, name):
    whole = (FIXTURES / name).read_bytes()
    for content in (b"", b"unit,time\n1,0.5\n", whole[:40], whole[: len(whole) // 2], whole[:-10]):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}.*truncated"):
            Trials.load(tmp_path / name)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"targets": np.array([{}, {}], object)}, "pickled"),
        ({"onset": [0, 0]}, "meant to be 'onsets'"),
        ({"onsets": [0, 9]}, "x.npz: onsets: trial 1"),
        ({"format": 4}, "Upgrade"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "x.npz", inputs=np.zeros((3, 2, 1)), **arrays)
    with pytest.raises(InputError, match=message):
        Trials.load(tmp_path / "x.npz")


def test_unknown_arrays_are_reported(tmp_path, capsys):
    np.savez(tmp_path / "x.npz", inputs=np.zeros((3, 2, 1)), speaker=[1, 2])
    assert main(["inspect", str(tmp_path / "x.npz")]) == 0
    assert f"note: {tmp_path / 'x.npz'}: ignoring speaker" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["starts", "start", "channel_count", "info_text"])
def test_an_array_that_only_looks_like_ours_is_reported_and_changes_nothing(tmp_path, name, caplog):
    np.savez(tmp_path / "x.npz", inputs=np.zeros((3, 4, 1)), **{name: [3, 9]})
    with caplog.at_level("INFO", "snn_trainer"):
        trials = Trials.load(tmp_path / "x.npz")
    assert f"ignoring {name}" in caplog.text
    assert (trials.starts, trials.info, trials.channel_info) == (None, {}, {})


def test_a_huge_array_is_refused_by_its_header(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**5,) * 3})
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("inputs.npy", header.getvalue())
    with pytest.raises(InputError, match="limit is 2 GiB"):
        Trials.load(tmp_path / "x.npz")


def test_trials_too_large_to_be_dense_fit_only_hdf5(tmp_path):
    trials = Trials.from_spike_times([[[0.5]] + [[]] * 999] * 50, dt=1, stop=50)
    with pytest.raises(InputError, match=r"save as \.h5"):
        trials.save(tmp_path / "x.npz")
    assert not list(tmp_path.iterdir())
    trials.save(tmp_path / "x.h5")
    assert Trials.load(tmp_path / "x.h5")[7].inputs[500, 0, 0] == 1


@pytest.mark.parametrize("position", [-1, 24, 23])
def test_a_damaged_spike_never_reaches_a_batch(tmp_path, position):
    first_format().save(tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        file["positions"][:2] = [position, 2]
    with pytest.raises(InputError, match="damaged at trial 0"):
        make_batch(Trials.load(tmp_path / "x.h5"), [0], size=1, steps=6, compact=True)


def test_inspect_describes_and_draws(tmp_path, capsys):
    assert main(["inspect", str(FIXTURES / "trials_v1.h5"), "--plot", str(tmp_path / "x.png")]) == 0
    text = capsys.readouterr().out
    # Channel 2 has 3 spikes in 14 steps of 2.5 ms.
    for part in ("trials    3", "channels  4", "to 85.7", "3 to 6 (median 5) steps", "step 0 to 2", "1 b: 2 (66.7 %)"):
        assert part in text
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def test_inspect_takes_real_values_and_labels_at_each_step(tmp_path, capsys):
    Trials(np.full((4, 2, 3), -0.5), np.eye(4, 2, dtype=int), lengths=[4, 1]).save(tmp_path / "x.npz")
    assert main(["inspect", str(tmp_path / "x.npz")]) == 0
    text = capsys.readouterr().out
    assert "mean -0.5" in text
    assert "1: 1 (20.0 %)" in text


def test_the_plot_shades_each_trials_own_window():
    trials = Trials(RNG.normal(size=(10, 2, 3)), onsets=[2, 5], events={"go": [4, 10]}, dt=10)
    figure = plot_inputs(trials, window=between("onset", "go"))
    assert [[(span.get_x(), span.get_width()) for span in ax.patches] for ax in figure.axes] == [[(20, 20)], [(50, 50)]]


def saved_by_hand(folder, **arrays):
    np.savez(folder / "x.npz", **arrays)
    return Trials.load(folder / "x.npz")


def test_vectors_load_as_matlab_saves_them(tmp_path):
    clean = first_format()
    vectors = {"targets": clean.targets, "classes": clean.classes, "lengths": clean.lengths * 1.0, "dt": 2.5}
    vectors |= {"onsets": clean.onsets, "event_go": clean.events["go"]}
    rows = {name: np.atleast_2d(values) for name, values in vectors.items()}
    assert_same(saved_by_hand(tmp_path, inputs=np.asfortranarray(clean.inputs, float), mask=clean.mask, **rows), clean)


def test_the_advice_on_axes_can_be_followed_in_a_file(tmp_path):
    x = RNG.normal(size=(3, 6, 2))
    with pytest.raises(InputError, match="add batch_first=True to np.savez"):
        saved_by_hand(tmp_path, inputs=x, targets=[0, 1, 0])
    assert_same(saved_by_hand(tmp_path, inputs=x, targets=[0, 1, 0], batch_first=True), Trials(list(x), [0, 1, 0]))
    with pytest.raises(InputError, match="add continuous=True to np.savez"):
        saved_by_hand(tmp_path, inputs=x[0], targets=x[1])
    assert_same(saved_by_hand(tmp_path, inputs=x[0], targets=x[1], continuous=True), Trials.from_continuous(x[0], x[1]))


def test_the_advice_on_labels_from_pandas_can_be_followed(tmp_path):
    labels = pd.Series(["01", "1", "null"])
    with pytest.raises(InputError, match=r"np.asarray\(targets, dtype=str\)"):
        saved_by_hand(tmp_path, inputs=np.ones((2, 3, 1)), targets=labels)
    trials = saved_by_hand(tmp_path, inputs=np.ones((2, 3, 1)), targets=np.asarray(labels, dtype=str))
    assert trials.classes == ("01", "1", "null")
    assert Trials(pd.Series([np.ones((n, 1)) for n in (1, 2, 3)]), labels).lengths.tolist() == [1, 2, 3]


@pytest.mark.parametrize("labels", [["left", "nan", "right"], ["left", "Left ", "right"]])
def test_labels_that_look_like_slips_are_refused_unless_listed(labels, recwarn):
    assert len(Trials(np.ones((2, 3, 1)), labels, classes=labels).classes) == 3
    assert not recwarn
    with pytest.raises(InputError, match=f"{labels[1]!r}.*classes="):
        Trials(np.ones((2, 3, 1)), labels)


def test_minus_one_and_one_are_two_classes_in_a_file_written_by_hand(tmp_path):
    trials = saved_by_hand(tmp_path, inputs=np.ones((2, 3, 1)), targets=[1, -1, 1])
    assert (trials.targets.tolist(), trials.classes) == ([1, 0, 1], ("-1", "1"))
    Trials(np.ones((2, 3, 1)), [1, -1, 1]).save(tmp_path / "ours.npz")
    assert Trials.load(tmp_path / "ours.npz").targets.tolist() == [1, -1, 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32, ">f8"])
def test_counts_are_known_by_their_values(tmp_path, dtype):
    assert holds_counts(saved_by_hand(tmp_path, inputs=np.full((2, 3, 1), 255, dtype)))
    assert not holds_counts(Trials(np.full((2, 3, 1), 0.5)))


def test_one_overlong_trial_is_named(tmp_path):
    trials = Trials.from_spike_times([[[0.5]] + [[]] * 999] * 50, dt=1, stop=[1] * 7 + [50] + [1] * 42)
    with pytest.raises(InputError, match="Trial 7 has 50,000 steps"):
        trials.save(tmp_path / "x.npz")


def test_an_hdf5_file_from_a_later_version_says_so(tmp_path):
    first_format().save(tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        file.attrs["format"] = 4
    with pytest.raises(InputError, match="later version"):
        Trials.load(tmp_path / "x.h5")


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_real_valued_files_of_the_first_release_open(suffix):
    x = np.arange(24).reshape(4, 3, 2) / 8
    expected = Trials(x, -x, lengths=[4, 2, 3], dt=0.1)
    assert_same(Trials.load(FIXTURES / f"trials_v1_real{suffix}"), expected)


def test_fingerprints_are_those_that_the_first_release_stored_with_its_runs():
    assert fingerprint_of(first_format()) == json.loads((FIXTURES / "trials_v1.json").read_text())


FILL_THE_DISK = """
import resource, signal, sys
import numpy as np
from snn_trainer import Trials

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
trials = Trials(np.random.default_rng(0).random((50, 200, 10)), info={"name": ["a"] * 200})
trials[:1].save("x.h5")
for room in (10, 2_000, 300_000, 802_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        trials.save("x.h5")
    except OSError as error:
        print(error.errno)
"""


def test_a_full_disk_raises_and_leaves_the_earlier_file(tmp_path):
    done = subprocess.run([sys.executable, "-c", FILL_THE_DISK], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", [str(errno.EFBIG)] * 4)
    assert ([file.name for file in tmp_path.iterdir()], len(Trials.load(tmp_path / "x.h5"))) == (["x.h5"], 1)
