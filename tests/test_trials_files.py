import io
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from snn_trainer import InputError, TrainingWarning, Trials
from snn_trainer.cli import main
from snn_trainer.plots.trials import inputs as plot_inputs
from snn_trainer.trials.access import fingerprint_of, make_batch
from snn_trainer.windows import between

pytestmark = pytest.mark.once

FIXTURES = Path(__file__).parent / "fixtures"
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
        ({"format": 2}, "Upgrade"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "x.npz", inputs=np.zeros((3, 2, 1)), **arrays)
    with pytest.raises(InputError, match=message):
        Trials.load(tmp_path / "x.npz")


def test_unknown_arrays_are_reported(tmp_path):
    np.savez(tmp_path / "x.npz", inputs=np.zeros((3, 2, 1)), speaker=[1, 2])
    with pytest.warns(TrainingWarning, match="ignoring speaker"):
        Trials.load(tmp_path / "x.npz")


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
