"""Still inputs mean what the same frame, repeated, means."""

import h5py
import numpy as np
import pytest
import toys

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]

IMAGES = np.random.default_rng(0).random((12, 1, 6, 4), np.float32)
LABELS = np.arange(12) % 3
TIMES = {"lengths": 3 + np.arange(12) % 4, "onsets": np.arange(12) % 3, "dt": 1.0}
STILL = st.Trials.from_static(IMAGES, LABELS, steps=6, **TIMES)
REPEATED = st.Trials(IMAGES[None].repeat(6, axis=0), LABELS, **TIMES)


def losses(data, backend="native", layer=(), **options):
    hidden = st.Spiking(24, 9, st.LIF(), recurrent=True, **dict(layer))
    net = st.Stack(hidden, st.Readout(9, 3), backend=backend, dt=1 / options.get("substeps", 1))
    return st.Classifier(net, toys.sgd(0.3), data, **options).fit(3, progress=False).batch_loss


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5, "augment": st.Augment(image_shift=1)},
        {"backend": "loop", "micro_batch": 4, "substeps": 2},
        {"remat": 2, "layer": {"delay": 2.0}},
    ],
    ids=["augmented", "in parts", "delayed"],
)
def test_they_train_as_repeated_frames_do(options):
    np.testing.assert_allclose(losses(STILL, **options), losses(REPEATED, **options), rtol=1e-4)


@pytest.mark.parametrize("name", ["stills.npz", "stills.h5"])
def test_a_file_holds_each_frame_once(name, tmp_path):
    STILL[2:].save(tmp_path / name)
    loaded = st.Trials.load(tmp_path / name)
    assert loaded.still and loaded.image_shape == (1, 6, 4)
    for field in ("inputs", "targets", "lengths", "onsets"):
        np.testing.assert_array_equal(getattr(loaded, field), getattr(REPEATED[2:], field))
    with (h5py.File if name.endswith("h5") else np.load)(tmp_path / name) as file:
        assert file["frames" if name.endswith("h5") else "inputs"].size == IMAGES[2:].size


def test_they_stay_still_when_split_and_joined_to_their_like():
    first, second = STILL[:5], STILL[5:]
    assert st.Trials.concat([first, second]).still and first.replace(targets=np.zeros(5)).still
    mixed = st.Trials.concat([first, REPEATED[5:]])
    assert not mixed.still
    np.testing.assert_array_equal(mixed.inputs, REPEATED.inputs)


class Pictures:
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return IMAGES[index], int(LABELS[index])


class Loader:
    dataset, batch_size = Pictures(), 4

    @staticmethod
    def collate_fn(items):
        return [np.stack(column) for column in zip(*items, strict=True)]

    def __iter__(self):
        return (self.collate_fn([self.dataset[i] for i in range(first, first + 4)]) for first in (0, 4, 8))


@pytest.mark.parametrize("source", [Pictures(), Loader()], ids=["data set", "loader"])
def test_pytorchs_data_sets_and_loaders_are_read(source):
    trials = st.Trials.from_static(source, steps=6, **TIMES)
    np.testing.assert_array_equal(trials.inputs, REPEATED.inputs)
    np.testing.assert_array_equal(trials.targets, LABELS)


def test_a_loader_of_images_is_trained_on_as_it_is():
    def evaluated(data):
        return st.Classifier(st.Stack(st.Readout(24, 3))).evaluate(data)["loss"]

    assert evaluated(Loader()) == pytest.approx(evaluated(st.Trials(IMAGES[None].repeat(8, axis=0), LABELS)))
    assert len(losses(Loader())) == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": np.ones(4)}, "shape"),
        ({"inputs": [[1.0, np.nan]]}, "NaN|finite"),
        ({"steps": 0}, "steps"),
        ({"lengths": [9] * 12}, "lengths"),
        ({"batch_first": True}, "no argument batch_first"),
        ({"targets": LABELS[:5]}, "targets"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(st.InputError, match=message):
        st.Trials.from_static(**{"inputs": IMAGES} | options)
