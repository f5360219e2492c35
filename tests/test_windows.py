import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import snn_trainer as st
from snn_trainer import windows
from snn_trainer.trials.access import make_batch

pytestmark = pytest.mark.once

STEPS = 14


def sliced(start, stop):
    """The steps of ``[start:stop]``, on a time axis that is open at both ends."""
    return set(range(-99, 99)[slice(None if start is None else start + 99, None if stop is None else stop + 99)])


# Each is a window with a function from (onset, go, length) to its steps.
leaves = some.sampled_from(
    [
        (st.after(), lambda onset, go, n: sliced(onset, None)),
        (st.before("go"), lambda onset, go, n: sliced(None, go)),
        (st.between("onset", "go"), lambda onset, go, n: sliced(onset, go)),
        (st.last(3), lambda onset, go, n: sliced(n - 3, n)),
        (st.whole(), lambda onset, go, n: sliced(0, n)),
    ]
)


def combined(inner):
    return some.one_of(
        some.builds(lambda a, b: (a[0] & b[0], lambda *x: a[1](*x) & b[1](*x)), inner, inner),
        some.builds(lambda a, b: (a[0] | b[0], lambda *x: a[1](*x) | b[1](*x)), inner, inner),
        some.builds(lambda a: (~a[0], lambda *x: sliced(None, None) - a[1](*x)), inner),
        some.builds(lambda a, k: (a[0].shift(k), lambda *x: {t + k for t in a[1](*x)}), inner, some.integers(-4, 4)),
    )


def as_batch(onsets, lengths, steps=STEPS, **options):
    trials = st.Trials(np.zeros((steps, len(onsets), 1)), onsets=onsets, lengths=lengths, **options)
    return make_batch(trials, np.arange(len(trials)), size=len(trials), steps=steps)


@given(some.recursive(leaves, combined, max_leaves=5), some.integers(0, 1000))
def test_algebra_matches_slices(pair, seed):
    window, expected = pair
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, STEPS + 1, 5)
    onsets, go = rng.integers(0, lengths), rng.integers(0, lengths + 1)
    mask = np.asarray(window.mask(as_batch(onsets, lengths, events={"go": go})))
    for i, length in enumerate(lengths):
        assert set(np.flatnonzero(mask[:, i])) == expected(onsets[i], go[i], length) & set(range(length))
    assert windows.parse(repr(window)) == window


def test_shifted_window_opens_three_steps_after_its_event():
    assert np.flatnonzero(st.after().shift(3).mask(as_batch([10], [20], steps=20))).tolist() == list(range(13, 20))


def test_unlabelled_steps_are_outside_every_window():
    labelled = (np.arange(STEPS) % 2 == 0)[:, None]
    assert np.flatnonzero((~st.after()).mask(as_batch([5], [9], mask=labelled))).tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.after("go").mask(as_batch([1], [4])), "needs the event 'go'"),
        (lambda: st.after(5), "event's name"),
        (lambda: st.last(0), "whole number"),
        (lambda: st.after().shift(1.5), "whole number"),
        (lambda: st.after() and st.before(), "combine with &"),
        (lambda: windows.parse("open('x')"), "not a window"),
    ],
)
def test_misuse_is_named(make, message):
    with pytest.raises(st.InputError, match=message):
        make()
