"""Event cameras, images, and other libraries' data sets."""

from types import SimpleNamespace

import numpy as np
import pytest

from snn_trainer import Augment, InputError, TrainingWarning, Trials
from snn_trainer.trials.access import like_inputs, make_batch
from snn_trainer.trials.loaders import as_source

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
SENSOR = (7, 5, 2)
TONIC = np.dtype([("x", np.int16), ("y", np.int16), ("t", np.int64), ("p", bool)])


def recording(count=300, last=59_999):
    events = np.zeros(count, TONIC)
    for name, size in zip("xytp", (7, 5, last, 2), strict=True):
        events[name] = RNG.integers(size, size=count)
    events["t"][:3] = [0, 10_000, last]
    return events


RECORDINGS = [recording(), recording(200, 30_000), recording(100)]


def frames(events, downsample=1):
    counts = np.zeros((6, 2, -(-5 // downsample), -(-7 // downsample)), int)
    at = (events["t"] // 10_000, events["p"].astype(int), events["y"] // downsample, events["x"] // downsample)
    np.add.at(counts, at, 1)
    return counts


def plain(events, scale=1):
    return np.c_[events["x"], events["y"], events["t"] * scale, 2 * events["p"] - 1]


@pytest.mark.parametrize("downsample", [1, 2])
def test_events_are_counted_in_images(downsample):
    trials = Trials.from_events(RECORDINGS, [3, 1, 4], sensor_size=SENSOR, dt=10.0, downsample=downsample)
    expected = np.stack([frames(events, downsample) for events in RECORDINGS], 1)
    assert (trials.image_shape, trials.lengths.tolist()) == (expected.shape[2:], [6, 4, 6])
    np.testing.assert_array_equal(trials.inputs, expected.reshape(6, 3, -1))


def test_every_form_of_events_gives_the_same_trials():
    events = RECORDINGS[0]
    late = events.copy()
    late["t"] += 1_700_000_000_000_000
    forms = [
        (plain(events), {}),
        (tuple(plain(events).T), {}),
        ({name: events[name] for name in "ptyx"}, {}),
        (plain(events, 1e-6), {"time_unit": "s"}),
        (late, {"from_first_event": True}),
    ]
    for form, options in forms:
        trials = Trials.from_events([form], sensor_size=SENSOR, dt=10, **options)
        np.testing.assert_array_equal(trials.inputs[:, 0], frames(events).reshape(6, -1))
    merged = Trials.from_events([events, events[:0]], sensor_size=(7, 5, 1), dt=10, duration=20)
    np.testing.assert_array_equal(merged.inputs[:, 0], frames(events)[:2].sum(1).reshape(2, -1))
    assert not merged.inputs[:, 1].any()


@pytest.mark.parametrize(("scale", "unit"), [(1e-6, "s"), (1e-3, "ms"), (2000, "ns")])
def test_times_in_another_unit_are_refused_with_advice_that_works(scale, unit):
    events = [plain(RECORDINGS[0], scale)]
    with pytest.raises(InputError, match=f'time_unit="{unit}"'):
        Trials.from_events(events, sensor_size=SENSOR, dt=10)
    assert Trials.from_events(events, sensor_size=SENSOR, dt=10, time_unit=unit).steps in (6, 12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sensor_size": (5, 7, 2)}, "Recording 0 has an event with x=[56], off a sensor"),
        ({"sensor_size": (2, 5, 7)}, "width, height, polarities"),
        ({"sensor_size": None}, "sensor_size="),
        ({"recordings": [plain(RECORDINGS[0])[:, [2, 0, 1, 3]]]}, "columns of a plain array"),
        ({"recordings": [plain(RECORDINGS[0]) - [0, 0, 5, 0]]}, "t=-5"),
        ({"recordings": [plain(RECORDINGS[0]) + np.array([0, 0, 10**15, 0])]}, "from_first_event"),
        ({"recordings": [RECORDINGS[0][["x", "t", "p"]]]}, "lacks the field 'y'"),
        ({"recordings": RECORDINGS[0]}, r"\[events\]"),
        ({"recordings": []}, "no recordings"),
        ({"dt": 10_000}, "dt=10"),
    ],
)
def test_events_that_cannot_be_right_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Trials.from_events(**{"recordings": RECORDINGS, "sensor_size": SENSOR, "dt": 10.0, **arguments})


def test_a_running_clock_that_would_leave_the_later_trials_empty_is_refused():
    recordings = [plain(RECORDINGS[0]) + np.array([0, 0, n * 10**6, 0]) for n in range(3)]
    with pytest.raises(InputError, match="2 of 3 recordings have no event.*from_first_event"):
        Trials.from_events(recordings, sensor_size=SENSOR, dt=10, duration=500)
    trials = Trials.from_events(recordings, sensor_size=SENSOR, dt=10, duration=500, from_first_event=True)
    assert trials.inputs.sum((0, 2)).tolist() == [len(recordings[0])] * 3


def test_a_running_clock_is_noticed():
    with pytest.warns(TrainingWarning, match="from_first_event"):
        Trials.from_events([plain(RECORDINGS[0]) + np.array([0, 0, 10**6, 0])], sensor_size=SENSOR, dt=10)


def test_frames_are_flattened_and_come_back_as_images():
    images = RNG.normal(size=(4, 3, 2, 5, 7))
    for trials in (Trials(images), Trials(list(images.swapaxes(0, 1)))):
        assert trials.image_shape == (2, 5, 7)
        np.testing.assert_array_equal(trials.inputs, images.reshape(4, 3, -1))
    np.testing.assert_array_equal(like_inputs(Trials(images), list(trials.inputs.swapaxes(0, 1))), images)


@pytest.mark.parametrize("scale", [1, 0.5], ids=["counts", "real"])
def test_images_are_moved_and_mirrored_whole(scale):
    images = RNG.poisson(0.1, (3, 2, 5, 7)) * scale
    possible = {
        (flip, dy, dx): np.pad(images[..., ::flip], [(0, 0), (0, 0), (1, 1), (1, 1)])[..., dy : dy + 5, dx : dx + 7]
        for flip in (1, -1)
        for dy in range(3)
        for dx in range(3)
    }
    augment = Augment(image_shift=1, flip_x=True)
    batch = make_batch(Trials([images] * 150), range(150), size=150, steps=3, compact=True, augment=augment, seed=[0])
    seen = np.asarray(batch.inputs).swapaxes(0, 1).reshape(150, *images.shape)
    assert {next(key for key, x in possible.items() if (x == trial).all()) for trial in seen} == set(possible)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (None, {"flip_y": True}, "image_shape="),
        ((2, 5, 7), {"channel_shift": 1}, "image_shift="),
        ((2, 5, 7), {"image_shift": 5}, "5 × 7"),
    ],
)
def test_image_options_need_images(shape, options, message):
    with pytest.raises(InputError, match=message):
        make_batch(Trials(np.ones((3, 1, 70)), image_shape=shape), [0], size=1, steps=3, augment=Augment(**options))


class DataSet:
    """All that a tonic data set offers."""

    sensor_size = SENSOR

    def __init__(self, transform=lambda events: events):
        self.transform = transform

    def __len__(self):
        return len(RECORDINGS)

    def __getitem__(self, index):
        return self.transform(RECORDINGS[index]), index


class Loader:
    """All that a PyTorch DataLoader offers."""

    dataset = DataSet()

    def __init__(self, batches, **collate):
        self.batches = batches
        self.collate_fn = SimpleNamespace(**collate)

    def __iter__(self):
        return iter(self.batches)


FRAMES = np.stack([frames(events) for events in RECORDINGS])


@pytest.mark.parametrize(
    "data",
    [
        DataSet(),
        DataSet(frames),
        Loader([[FRAMES[:2], np.arange(2)], [FRAMES[2:], np.array([2])]]),
        Loader([(FRAMES.swapaxes(0, 1), np.arange(3))], batch_first=False),
        Loader([[DataSet()[index] for index in range(3)]]),
    ],
    ids=["events", "frames", "loader", "time first", "lists of events"],
)
def test_data_sets_and_loaders_give_each_trial_once(data):
    trials = Trials.concat(batch.replace(dt=None) for batch in as_source(data, dt=10.0, batch_size=2)())
    assert sorted(trials.targets) == [0, 1, 2]
    assert trials.image_shape == (2, 5, 7)
    np.testing.assert_array_equal(trials.inputs.swapaxes(0, 1), FRAMES[trials.targets].reshape(3, 6, -1))


def test_a_data_set_can_be_read_whole_and_is_shuffled_by_epoch():
    assert Trials.from_events(DataSet(), dt=10.0).targets.tolist() == [0, 1, 2]
    source = as_source(DataSet(), dt=10.0)
    orders = [tuple(next(source(epoch=epoch)).targets) for epoch in (0, 1, 2, 3, 0)]
    assert len(set(orders)) > 1
    assert orders[0] == orders[-1]


@pytest.mark.parametrize("shape", [(4, 1, 28, 28), (4, 784)])
def test_a_loader_of_still_images_gives_still_trials(shape):
    trials = next(as_source(Loader([(np.ones(shape), np.arange(4))]))())
    assert trials.still and trials.inputs.shape == (8, 4, 784)
