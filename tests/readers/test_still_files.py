"""Images and rows of features, from the files in which they are published."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from toys import idx

import snn_trainer as st
from snn_trainer.cli import main

pytestmark = pytest.mark.once

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 2, 3), np.uint8)
LABELS = np.uint8([2, 0, 1, 1, 0, 2])
TABLE = pd.DataFrame(IMAGES.reshape(6, -1)).add_prefix("pixel").assign(Label=LABELS, id=np.arange(6))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    Path("a-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS)))
    Path("cut-idx3-ubyte").write_bytes(idx(IMAGES)[:-1])
    Path("packed-idx3-ubyte").write_bytes(gzip.compress(idx(IMAGES)))
    np.save("images.npy", IMAGES)
    np.save("labels.npy", LABELS)
    np.save("few.npy", LABELS[:5])
    TABLE.to_csv("a.csv", index=False)
    TABLE.astype({"pixel0": float}).to_csv("excel.csv", sep=";", decimal=",", encoding="utf-16")
    TABLE.assign(pixel2="5.1 cm").to_csv("units.csv", index=False)
    TABLE.assign(pixel1=[1, 2, None, 4, 5, 6]).to_csv("gap.csv", index=False)


def convert(words):
    return main(["convert", *words.split(), "--static", "3", "--dt", "1", "--out", "out.npz"])


@pytest.mark.parametrize(
    "words",
    [
        "a-images-idx3-ubyte.gz",
        "images.npy --trials labels.npy",
        "images.npy --trials a.csv --label label",
        "a.csv --label label --image-shape 1,2,3",
        "excel.csv --label label --inputs pixel* --image-shape 1,2,3",
    ],
)
def test_each_kind_of_file_gives_the_same_trials(words):
    assert convert(words) == 0
    trials = st.Trials.load("out.npz")
    assert trials.still and trials.image_shape == (1, 2, 3)
    np.testing.assert_array_equal(trials.inputs, [IMAGES.reshape(6, -1)] * 3)
    np.testing.assert_array_equal(trials.targets, LABELS)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cut-idx3-ubyte", "truncated"),
        ("packed-idx3-ubyte", "must end in .gz"),
        ("images.npy --trials few.npy", "holds 6 inputs"),
        ("gap.csv --label label", "pixel1 is missing"),
        ("units.csv --label label", "pixel2 holds numbers with units"),
        ("a.csv --label label --inputs *", "its own target"),
        ("a.csv --label label --onset 3", "--onset"),
    ],
)
def test_a_faulty_file_is_named_and_nothing_is_written(words, message, capsys):
    assert convert(words) == 2
    assert message in capsys.readouterr().err and not Path("out.npz").exists()
