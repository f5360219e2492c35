"""What a Trainer is given by loaders that pad, and by data sets whose clock is not tonic's."""

import numpy as np
import pytest

import snn_trainer as st

pytestmark = pytest.mark.once


class Loader:
    def __init__(self, dataset, size, collate_fn):
        self.dataset, self.size, self.collate_fn = dataset, size, collate_fn

    def __iter__(self):
        return (self.collate_fn(self.dataset[at : at + self.size]) for at in range(0, len(self.dataset), self.size))


class Measuring(st.Classifier):
    def metrics(self, outputs, batch):
        return {"steps": batch.lengths * 1.0}


def mean_steps(data, channels):
    net = st.Stack(st.Readout(channels, 2), dt=10.0, backend="loop")
    return Measuring(net, None, data).fit(1, progress=False).train_steps[0]


def padding(to=None, axis=0):
    def collate(items):
        items = sorted(items, key=lambda item: -len(item[0]))
        padded = [np.pad(x, [(0, (to or len(items[0][0])) - len(x)), (0, 0)]) for x, _ in items]
        return np.stack(padded, axis), np.array([label for _, label in items])

    return collate


@pytest.mark.parametrize("collate", [padding(), padding(axis=1), padding(to=20)], ids=["longest", "T first", "fixed"])
def test_padding_is_not_counted_and_a_silent_end_is(collate):
    items = [(np.eye(steps, 3), steps % 2) for steps in (5, 13, 7, 7)]
    loader = Loader(items, 2, collate)
    assert mean_steps(loader, 3) == 8
    assert loader.collate_fn is collate


class Camera:
    sensor_size = (2, 2, 1)

    def __init__(self, *lasts):
        self.lasts = lasts

    def __len__(self):
        return len(self.lasts)

    def __getitem__(self, index):
        events = np.zeros(20, [(name, int) for name in "xytp"])
        events["t"] = np.linspace(0, self.lasts[index], 20)
        return events, index % 2


def test_a_data_set_in_milliseconds_is_refused_until_it_says_so():
    camera = Camera(195, 195)
    with pytest.raises(st.InputError, match="look to be in ms.*attribute time_unit"):
        mean_steps(camera, 4)
    camera.time_unit = "ms"
    assert mean_steps(camera, 4) == st.Trials.from_events(camera, dt=10.0).steps == 20


def test_one_short_recording_does_not_condemn_the_clock():
    class FirstAlone(Loader):
        def __iter__(self):
            return (self.collate_fn([self.dataset[index]]) for index in range(2))

    assert mean_steps(FirstAlone(Camera(300, 25_000), 1, list), 4) == 2
