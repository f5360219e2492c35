"""Public data sets. The SHD files here are generated in SHD's layout, and downloads come from loopback."""

import hashlib
import json
import runpy
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py
import numpy as np
import pytest

from snn_trainer import InputError, Trials
from snn_trainer.cli import main
from snn_trainer.readers import downloads, fetch, heidelberg, read_heidelberg

pytestmark = pytest.mark.once


def write_like_shd(path, recordings=12, seed=0, scale=1):
    """Each of two classes fires in its own half of the channels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(recordings) % 2
    times = [(np.sort(rng.uniform(0, rng.uniform(0.2, 0.6), 400)) * scale).astype(np.float16) for _ in labels]
    units = [rng.integers(350, size=400) + 350 * label for label in labels]
    with h5py.File(path, "w") as file:
        for name, dtype, arrays in (("times", np.float16, times), ("units", np.uint16, units)):
            dataset = file.create_dataset(f"spikes/{name}", (recordings,), h5py.vlen_dtype(dtype))
            for row, array in enumerate(arrays):
                dataset[row] = array.astype(dtype)
        file["labels"], file["extra/keys"] = labels.astype(np.uint16), [b"zero", b"eins"]
        file["extra/speaker"] = np.arange(recordings) % 3
    return times, units


@pytest.mark.parametrize("out", [None, "x.h5", "x.npz"])
def test_heidelberg_files_are_binned_and_pooled_exactly(tmp_path, monkeypatch, out):
    monkeypatch.setattr(heidelberg, "_PART", 5)
    times, units = write_like_shd(tmp_path / "shd.h5")
    trials = read_heidelberg(tmp_path / "shd.h5", dt=4, pool=5, min_steps=100, out=out and tmp_path / out)
    # A float16 is a whole number of 2**-24 seconds.
    steps = [(at.astype(float) * 2**24).astype(int) * 250 // 2**24 for at in times]
    expected = np.zeros((trials.steps, 12, 140), int)
    for trial in range(12):
        np.add.at(expected, (steps[trial], trial, units[trial] // 5), 1)
    np.testing.assert_array_equal(trials.inputs, expected)
    assert trials.lengths.tolist() == [max(at.max() + 1, 100) for at in steps]
    assert (trials.targets.tolist(), trials.classes) == ([0, 1] * 6, ("zero", "eins"))
    assert trials.info["speaker"].tolist() == [0, 1, 2] * 4


def test_the_command_takes_heidelberg_files(tmp_path, capsys):
    write_like_shd(tmp_path / "shd.h5")
    command = ["convert", str(tmp_path / "shd.h5"), "--dt", "4", "--out", str(tmp_path / "x.h5")]
    assert main([*command, "--label", "digit"]) == 2
    assert main([*command, "--pool", "5"]) == 0
    assert Trials.load(tmp_path / "x.h5").inputs.sum() == 12 * 400
    write_like_shd(tmp_path / "shd.h5", scale=1000)
    assert main(command) == 2
    assert "look to be in ms" in capsys.readouterr().err


def run_experiment(name, monkeypatch, out, *flags):
    monkeypatch.setattr(sys, "argv", [name, "--out", str(out), *map(str, flags)])
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[2] / "experiments")
    runpy.run_path(str(folder / name), run_name="__main__")
    return json.loads((out / "metrics.json").read_text())


def test_the_shd_recipe_learns_a_generated_file(tmp_path, monkeypatch):
    write_like_shd(tmp_path / "shd_train.h5", 40)
    write_like_shd(tmp_path / "shd_test.h5", 20, seed=1)
    words = ["shd.py", monkeypatch, tmp_path / "run", "--data", tmp_path, "--epochs", 8, "--neurons", 32]
    assert run_experiment(*words)["test_accuracy"] >= 0.9
    with pytest.raises(SystemExit, match="2"):  # The folder holds a run now.
        run_experiment(*words)


def test_the_scale_experiment_trains_from_a_file(tmp_path, monkeypatch):
    metrics = run_experiment("large_file.py", monkeypatch, tmp_path / "run", "--trials", 40, "--data", tmp_path)
    assert metrics["trials"] == 40
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The folder of a loopback server that stands in for every data set's host."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    folder = tmp_path / "host"
    folder.mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "_BASES", dict.fromkeys(downloads._BASES, f"http://127.0.0.1:{server.server_port}/"))
    yield folder
    server.shutdown()
    server.server_close()


def serve(host, path, content):
    (host / path).parent.mkdir(parents=True, exist_ok=True)
    (host / path).write_bytes(content)


def test_a_download_is_checked_unpacked_and_made_once(host, tmp_path, monkeypatch):
    with zipfile.ZipFile(host / "shd_test.h5.zip", "w") as archive:
        archive.writestr("shd_test.h5", b"spikes")
    with pytest.raises(InputError, match="does not match"):
        fetch("shd", tmp_path)
    assert not list((tmp_path / "shd").iterdir())
    checksum = "md5:" + hashlib.md5((host / "shd_test.h5.zip").read_bytes()).hexdigest()
    monkeypatch.setitem(downloads._CHECKSUMS, "shd", {"shd_test.h5.zip": checksum})
    assert [(file.name, file.read_bytes()) for file in fetch("shd", tmp_path).iterdir()] == [("shd_test.h5", b"spikes")]
    (host / "shd_test.h5.zip").unlink()
    assert fetch("shd", tmp_path) == tmp_path / "shd"


def test_failures_say_what_to_do(host, tmp_path):
    with pytest.raises(InputError, match="(?s)404.*by hand"):
        fetch("ecg", tmp_path)
    with pytest.raises(InputError, match="'fsdd'"):
        fetch("mnist", tmp_path)
    with zipfile.ZipFile(host / "26eb9aa.zip", "w") as archive:
        archive.writestr("x/recordings/0_george_0.wav", b"other")
    with pytest.raises(InputError, match="checksum"):
        fetch("fsdd", tmp_path)
    assert not (tmp_path / "fsdd").exists()


def test_the_default_folder_is_a_clones_data_or_the_cache(tmp_path, monkeypatch):
    import pooch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(downloads, "__file__", str(tmp_path / "site/snn_trainer/readers/downloads.py"))
    assert downloads._default_root(pooch) == pooch.os_cache("snn_trainer")
    serve(tmp_path, "data/README.md", b"")
    Path("snn_trainer").mkdir()
    assert downloads._default_root(pooch) == tmp_path / "data"


@pytest.mark.parametrize("name", ["alm", "ecg", "fsdd", "yinyang"])
def test_the_checksums_are_those_of_the_real_files(host, tmp_path, real_data, name):
    files = [file for file in (real_data / name).iterdir() if file.suffix in (".nwb", ".mat", ".wav", ".npy")]
    if name == "fsdd":
        with zipfile.ZipFile(host / "26eb9aa.zip", "w") as archive:
            archive.writestr("top/recordings/0_george_49.wav", b"a take that is not used")
            for file in files:
                archive.write(file, f"top/recordings/{file.name}")
    elif name == "alm":
        assets = [{"path": f"{file.name[:13]}/{file.name}", "asset_id": file.stem} for file in files]
        serve(host, "dandisets/000006/versions/draft/assets/index.html", json.dumps({"results": assets}).encode())
        for file in files:
            serve(host, f"assets/{file.stem}/download/index.html", file.read_bytes())
    else:
        for file in files:
            serve(host, file.name, file.read_bytes())
    assert sorted(file.name for file in fetch(name, tmp_path).iterdir()) == sorted(file.name for file in files)
