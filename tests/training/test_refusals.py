"""Bad data and settings raise before anything is trained."""

import numpy as np
import optax
import pytest
import toys

import snn_trainer as st

pytestmark = pytest.mark.once

X, Y, ONSET = toys.batch()


def with_third(values, value):
    return np.where(np.arange(6) == 2, value, values)


@pytest.mark.parametrize("onset", [-3, 12, np.nan, 5.5, 0.005, 2**32 + 5])
@pytest.mark.parametrize("route", ["train", "callable"])
def test_bad_onsets_name_the_trial(onset, route):
    bad = (X, Y, with_third(ONSET, onset))
    trainer = st.Trainer(toys.Linear(), data=lambda: [bad])
    with pytest.raises(st.InputError, match="trial 2"):
        trainer.train(*bad) if route == "train" else trainer.fit(1)
    toys.assert_same(toys.weights(trainer.net), toys.weights(toys.Linear()))


@pytest.mark.parametrize("label", [3, 99, -1, 0.5])
def test_bad_labels_name_the_trial(label):
    labels = with_third(np.arange(6) % 3, label)
    with pytest.raises(st.InputError, match="trial 2"):
        st.Classifier(st.Stack(st.Readout(3, 3)), data=st.Trials(X, labels))
    net = toys.Linear(3)  # Its number of outputs is not known until it runs.
    with pytest.raises(st.InputError, match="trial 2"):
        st.Classifier(net, data=st.Trials(X, labels), batch_size=1).fit(1)
    toys.assert_same(toys.weights(net), toys.weights(toys.Linear(3)))


def test_nan_inside_the_window_names_trial_and_step():
    targets = np.zeros((12, 6))
    targets[11, 4] = np.inf
    with pytest.raises(st.InputError, match="trial 4 has inf at step 11"):
        st.Trainer(toys.Linear()).train(X, targets, ONSET)


def test_empty_windows_get_no_weight_and_are_counted():
    onsets, window = np.array([0, 11, 2, 11, 4, 5]), st.after().shift(2)
    with pytest.warns(st.TrainingWarning, match="empty in 2 of 6"):
        trainer = st.Trainer(toys.Linear(), data=st.Trials(X, Y, onsets=onsets), window=window)
    errors = (X @ np.asarray(trainer.net.w.value))[..., 0] - Y
    history = trainer.fit(1, progress=False)
    assert history.batch_loss[0] == pytest.approx(
        np.mean([(errors[onsets[i] + 2 :, i] ** 2).mean() for i in (0, 2, 4, 5)])
    )
    assert history.empty_windows.tolist() == [2]


def test_a_spent_generator_is_refused():
    batches = iter([(X, Y, ONSET)])
    with pytest.raises(st.InputError, match="callable"):
        st.Trainer(toys.Linear(), data=batches)
    with pytest.raises(st.InputError, match="no batches in epoch 2"):
        st.Trainer(toys.Linear(), data=lambda: batches).fit(2, progress=False)


def reused_optimiser():
    opt = toys.sgd()
    st.Trainer(toys.Linear(), opt), st.Trainer(toys.Linear(), opt)


def named(*names):
    return st.Trials(X, np.resize(names, 6))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.Trainer(toys.Linear(), data=st.Trials(X, Y), window=st.before()), "empty in all 6"),
        (lambda: st.Trainer(toys.Linear(), data=lambda: [(X, Y)], window=st.before()).fit(1), "empty in every"),
        (lambda: st.Trainer(toys.Linear()).train(X.swapaxes(0, 1), Y, ONSET), "batch_first"),
        (lambda: st.Trainer(toys.Linear(2)).train(X, Y, ONSET), r"\(6,\).*\(12, 6, 2\)"),
        (lambda: st.Trainer(toys.Linear(), data=lambda: [], batch_size=4), "no effect on a callable"),
        (lambda: st.Trainer(toys.Linear(), data=st.Trials(X)).fit(1), "needs targets"),
        (lambda: st.Trainer(toys.stack(), data=st.Trials(X, Y)), "3 input channels, but the network takes 5"),
        (lambda: st.Trainer(st.Stack(st.Readout(3, 1)), data=st.Trials(X, Y, dt=4.0)), "dt=4 ms.*dt=1 ms"),
        (lambda: st.Classifier(toys.Linear(1)).train(X, np.zeros(6, int)), "at least 2"),
        (lambda: st.Classifier(toys.Linear(2)).train(X, np.eye(2)[np.arange(6) % 2]), "one-hot"),
        (lambda: st.Classifier(toys.Linear(2), pool="max").train(X, np.zeros((12, 6), int)), "a label a step"),
        (lambda: st.Classifier(toys.Linear(2), data=named("a", "b")).evaluate(named("b")), "number their classes"),
        (lambda: st.Trainer(toys.Linear(), reduction="total"), "'mean', 'sum'"),
        (lambda: st.Trainer(toys.Linear(), remat=3, truncate=4), "multiple"),
        (lambda: st.Trainer(toys.Linear(), lr_scale={"tau": 2}), "matches none"),
        (lambda: st.Trainer(toys.Linear(), devices=64), "use_devices"),
        (lambda: st.Trainer(toys.Linear(), data=st.Trials(X, Y)).fit(1, patience=2), "validation"),
        (lambda: st.Trainer(toys.Linear(), data=st.Trials(X, Y)).fit(1, resume=True), "run folder"),
        (lambda: st.Trainer(toys.Linear()).restore_best(), "no best epoch"),
        (lambda: st.Classifier(st.Stack(st.Readout(3, 2)), pool="count").classify(st.Trials(X)), "reads spikes"),
        (lambda: st.Classifier(toys.Linear(5), population=2).classify(st.Trials(X)), "does not divide"),
        (lambda: st.Classifier(toys.Linear(4), population=2).train(X, np.arange(6) % 3), "trial 2 has 2"),
        (lambda: st.Trainer(toys.Linear()).evaluate(st.Trials(X, Y), by="side"), "no column"),
        (lambda: st.Trainer(toys.Linear()).calibrate(), "no data to calibrate"),
        (lambda: st.Trainer(toys.Linear(), rule="eprop"), "needs a Stack"),
        (lambda: st.Trainer(toys.stack()).lesion("motor").__enter__(), "has .'layers.0'"),
        (lambda: st.Trainer(toys.stack()).lesion("layers.0", [9]).__enter__(), "from 0 to 8"),
        (lambda: st.Trainer(toys.Linear(), optax.sgd(0.1)).opt.lr.set_value(1.0), "keeps its rate"),
        (reused_optimiser, "new optimiser"),
    ],
)
def test_misuse_is_named(make, message):
    with pytest.raises(st.InputError, match=message):
        make()


def test_the_advice_on_batches_that_are_trial_first_can_be_followed():
    trial_first = X.swapaxes(0, 1)
    trainer = st.Trainer(toys.Linear(), toys.sgd(0.0), lambda: [(trial_first, Y)])
    with pytest.raises(st.InputError, match=r"X.swapaxes\(0, 1\), or train on st.Trials\(X, Y, batch_first=True\)"):
        trainer.fit(1)
    trainer.data = lambda: [(trial_first.swapaxes(0, 1), Y), st.Trials(trial_first, Y, batch_first=True)]
    expected = np.mean(((X @ np.asarray(trainer.net.w.value))[..., 0] - Y) ** 2)
    np.testing.assert_allclose(trainer.fit(1, progress=False).batch_loss, expected, rtol=1e-5)
