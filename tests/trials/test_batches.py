import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

from snn_trainer import Augment, InputError, Trials
from snn_trainer.batch import SpikeList, stored_inputs
from snn_trainer.trials.access import make_batch, max_steps

pytestmark = pytest.mark.once

T, N, F = 30, 6, 10
LENGTHS = np.array([30, 12, 25, 1, 18, 30])
INSIDE = np.arange(T)[:, None] < LENGTHS
RNG = np.random.default_rng(0)
INPUTS = {
    "sparse": RNG.poisson(0.09, (T, N, F)).astype(np.float32),
    "dense": RNG.poisson(2, (T, N, F)),
    "real": RNG.normal(size=(T, N, F)).astype(np.float32),
}


def dense(batch):
    inputs = stored_inputs(batch)
    if not isinstance(inputs, SpikeList):
        return inputs
    assert (np.diff(inputs.positions, axis=1) >= 0).all()
    cells = inputs.steps * F
    return np.stack([np.bincount(row[row < cells], minlength=cells).reshape(-1, F) for row in inputs.positions], 1)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("steps", [25, 40])
def test_a_batch_is_a_padded_numpy_slice(kind, compact, steps):
    x, y = INPUTS[kind], INPUTS["real"][..., :2].astype(float)
    trials = Trials(x, y, lengths=LENGTHS, onsets=LENGTHS - 1, mask=y[..., 0] > 0)
    batch = make_batch(trials, [4, 2], size=3, steps=steps, compact=compact)

    def padded(array):
        return np.pad(array[:, [4, 2]], [(0, 10), (0, 1)] + [(0, 0)] * (array.ndim - 2))[:steps]

    np.testing.assert_array_equal(dense(batch), padded(x * INSIDE[..., None]))
    np.testing.assert_array_equal(batch.targets, padded(y))
    np.testing.assert_array_equal(batch.mask, padded(y[..., 0] > 0))
    assert (batch.lengths.tolist(), batch.onsets.tolist()) == ([18, 25, 0], [17, 24, 0])
    assert batch.targets.dtype == np.float32
    if compact and kind == "sparse":
        np.testing.assert_array_equal(batch.inputs, dense(batch))
    else:
        assert stored_inputs(batch).dtype == (np.float32 if kind == "real" else np.uint8)


def test_all_batches_of_a_set_have_one_shape():
    trials = Trials(RNG.random((100, 8, 50)) < np.linspace(0, 0.1, 8)[:, None])
    batches = [
        make_batch(view, rows, size=2, steps=100, compact=True) for view in (trials, trials[:2]) for rows in ([], [1])
    ]
    assert len({stored_inputs(batch).positions.shape for batch in batches}) == 1


def test_counts_past_a_byte_are_not_wrapped():
    trials = Trials.from_spike_times([[[0.001] * 300]], dt=10)
    assert trials.inputs.item() == stored_inputs(make_batch(trials, [0], size=1, steps=1)).item() == 300


def augmented(trials, augment, rows=range(N), seed=(0,), **options):
    return make_batch(trials, list(rows), size=N, steps=max_steps(augment, T), augment=augment, seed=seed, **options)


@given(some.floats(0.3, 1), some.floats(1, 3), some.integers(0, 20), some.integers(0, 99))
def test_stretch_and_shift_move_onsets_and_labels_with_the_data(low, high, shift, seed):
    onsets = LENGTHS // 2
    after = np.arange(T)[:, None] >= onsets
    trials = Trials(after[..., None] + np.full(F, 0.5), after, onsets=onsets, lengths=LENGTHS, events={"end": LENGTHS})
    batch = augmented(trials, Augment(stretch=(low, high), shift=shift), seed=(seed,))
    t = np.arange(batch.steps)[:, None]
    window = (t >= batch.onsets) & (t < batch.lengths)
    np.testing.assert_array_equal(stored_inputs(batch)[..., 0] > 1, window)
    np.testing.assert_array_equal(batch.targets * (t < batch.lengths), window)
    np.testing.assert_array_equal(batch.events["end"], batch.lengths)
    if shift:
        np.testing.assert_array_equal(batch.mask, stored_inputs(batch)[..., 0] > 0)


@given(some.floats(0.3, 1), some.floats(1, 3), some.sampled_from(["sparse", "dense"]), some.booleans())
def test_stretch_conserves_each_channels_spikes(low, high, kind, compact):
    trials = Trials(INPUTS[kind], lengths=LENGTHS)
    batch = augmented(trials, Augment(stretch=(low, high), shift=4), compact=compact)
    inside = np.arange(batch.steps)[:, None] < batch.lengths
    np.testing.assert_array_equal((dense(batch) * inside[..., None]).sum(0), trials.inputs.sum(0))


@pytest.mark.parametrize("kind", INPUTS)
def test_shifts_are_rigid(kind):
    x = INPUTS[kind]
    batch = augmented(Trials(x, onsets=[10] * N), Augment(shift=5, channel_shift=2))
    assert len(set(batch.onsets)) > 1
    for trial, moved in enumerate(batch.onsets - 10):
        frame = np.pad(x[:, trial], [(5, 10), (2, 2)])[5 - moved :][: T + 5]
        assert any(np.array_equal(stored_inputs(batch)[:, trial], frame[:, roll : roll + F]) for roll in range(5))


def test_drop_noise_and_masks_have_their_stated_size():
    ones = np.ones((T, N, F))
    assert stored_inputs(augmented(Trials(ones), Augment(drop=0.3))).mean() == pytest.approx(0.7, abs=0.04)
    assert stored_inputs(augmented(Trials(ones / 2), Augment(noise=0.2))).std() == pytest.approx(0.2, abs=0.015)
    for x in (ones, ones / 2):
        batches = [stored_inputs(augmented(Trials(x), Augment(mask_channels=3), seed=(seed,))) for seed in range(6)]
        assert set(np.ravel([(batch == 0).all(0).sum(1) for batch in batches])) == {0, 1, 2, 3}


def test_a_trials_draw_depends_only_on_seed_and_index():
    trials, augment = Trials(INPUTS["real"]), Augment(stretch=(0.8, 1.25), noise=0.1)
    draw = stored_inputs(augmented(trials, augment, seed=(3, 1)))[:, 4]
    np.testing.assert_array_equal(stored_inputs(augmented(trials, augment, [4], seed=(3, 1)))[:, 0], draw)
    assert not np.array_equal(stored_inputs(augmented(trials, augment, seed=(3, 2)))[:, 4], draw)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("real", {"drop": 0.1}), ("sparse", {"noise": 0.1}), ("real", {"mask_channels": F}), ("sparse", {"drop": 1}),
        ("real", {"stretch": (2, 1)}), ("real", {"stretch": 1.2}), ("real", {"shift": 0.5}),
    ],
)  # fmt: skip
def test_an_option_that_cannot_apply_is_refused(kind, options):
    with pytest.raises(InputError, match=next(iter(options))):
        augmented(Trials(INPUTS[kind]), Augment(**options))
