"""Using a network through its Trainer: decisions, scores by condition, noise, lesions, streams and folds."""

import numpy as np
import pytest
import toys

import snn_trainer as st

pytestmark = pytest.mark.once

X, Y, ONSET = toys.batch()
INSIDE = np.arange(12)[:, None] >= ONSET


def window_means(net):
    return (X @ np.asarray(net.w.value) * INSIDE[..., None]).sum(0) / INSIDE.sum(0)[:, None]


class Pairs(st.Classifier):
    def decide(self, outputs, batch):
        return super().decide(outputs, batch).reshape(batch.size, 2, -1).mean(-1)


@pytest.mark.parametrize("make", [Pairs, lambda net: st.Classifier(net, population=5)])
def test_the_loss_the_accuracy_and_the_classes_share_one_decision(make):
    labels = np.arange(6) % 2
    trials = st.Trials(X, labels, onsets=ONSET)
    trainer = make(toys.Linear(10))
    logits = window_means(trainer.net).reshape(6, 2, 5).mean(-1)
    surprise = np.log(np.exp(logits).sum(1)) - logits[np.arange(6), labels]
    expected = {"loss": surprise.mean(), "accuracy": np.mean(logits.argmax(1) == labels)}
    assert trainer.evaluate(trials) == pytest.approx(expected, rel=1e-5)
    assert np.array_equal(trainer.classify(trials), logits.argmax(1))


def test_pooling_in_the_loss_alone_is_pointed_to_the_decision():
    class Halfway(st.Classifier):
        def loss(self, outputs, batch):
            return super().loss(outputs.reshape(*outputs.shape[:2], 2, 5).mean(-1), batch)

    trials = st.Trials(X, np.arange(6) % 2)
    with pytest.raises(st.InputError, match="10 outputs for 2 classes.*decide"):
        Halfway(toys.Linear(10), data=trials).classify(trials)


def test_spikes_decide_by_their_count_or_by_the_first():
    spikes = np.zeros((6, 2, 2), np.float32)
    spikes[[0, 2, 3], 0, [0, 1, 1]] = 1
    spikes[[1, 4, 5], 1, [1, 0, 0]] = 1
    net = toys.Linear(2, 2)
    net.w.value = np.eye(2, dtype=np.float32)
    assert st.Classifier(net, pool="count").classify(st.Trials(spikes)).tolist() == [1, 0]
    assert st.Classifier(net, pool="first_spike").classify(st.Trials(spikes)).tolist() == [0, 1]


def test_scores_by_condition_and_info_in_a_hook():
    class Sided(st.Trainer):
        def metrics(self, outputs, batch):
            return {"left": batch.info["side"] == "left", "level": batch.info["level"]}

    sides = np.array(["right", "left", "left", "right", "left", "left"])
    trials = st.Trials(X, Y, onsets=ONSET, info={"side": sides, "level": np.arange(6.0)})
    trainer = Sided(toys.Linear(), batch_size=3)
    each = (((X @ np.asarray(trainer.net.w.value))[..., 0] - Y) ** 2 * INSIDE).sum(0) / INSIDE.sum(0)
    scores = trainer.evaluate(trials, by="side")
    assert list(scores) == ["left", "right"]
    assert scores["left"] == pytest.approx({"loss": each[sides == "left"].mean(), "left": 1, "level": 3}, rel=1e-5)
    assert scores["right"] == pytest.approx({"loss": each[[0, 3]].mean(), "left": 0, "level": 1.5}, rel=1e-5)
    assert trainer.evaluate(trials, by=sides == "left")[True] == scores["left"]


def test_r2_is_pooled_over_the_scored_steps_whatever_the_mean():
    net = toys.Linear(2)
    inputs = X + 1000
    outputs = np.float64(inputs) @ np.asarray(net.w.value)
    targets = (outputs + np.random.default_rng(0).normal(0, 0.5, outputs.shape)).astype(np.float32)
    scored = np.float64(targets[INSIDE])
    expected = np.mean(1 - ((outputs[INSIDE] - scored) ** 2).mean(0) / scored.var(0))
    trials = st.Trials(inputs, np.where(INSIDE[..., None], targets, np.nan), onsets=ONSET)
    trainer = st.Regressor(net, toys.sgd(0.0), trials, batch_size=4, micro_batch=2)
    history = trainer.fit(1, validation=trials, monitor="val_r2", progress=False)
    assert [*history.train_r2, *history.val_r2] == pytest.approx([expected] * 2, abs=1e-3)


@pytest.fixture(scope="module")
def noisy():
    return st.Trainer(toys.stack(noise=0.5, dropout=0.5), batch_size=4)


def test_noise_follows_the_seed_and_is_each_trials_own(noisy):
    same = st.Trials(np.repeat(toys.trials().inputs[:, :1], 10, axis=1))
    quiet = noisy.predict(same)
    first = noisy.predict(same, noise=True, seed=1)
    assert np.ptp(quiet, axis=1).max() == 0
    assert np.array_equal(noisy.predict(same[:6], noise=True, seed=1), first[:, :6])
    assert not np.allclose(noisy.predict(same, noise=True, seed=2), first)
    recording = noisy.record(same, noise=True, seed=1)
    np.testing.assert_allclose(recording.outputs, first, atol=1e-6)
    assert len(np.unique(recording.voltages["layers.0"][-1], axis=0)) == 10


def test_a_lesion_is_a_network_without_those_neurons_and_a_stream_is_the_whole_run(noisy):
    trials = st.Trials(toys.trials().inputs)
    whole = noisy.predict(trials)
    with noisy.lesion("layers.0", [0, 1]), noisy.lesion("layers.0", neurons=np.arange(9) == 5):
        lesioned = noisy.predict(trials)
        stream = noisy.stream()
    assert np.array_equal(noisy.predict(trials), whole) and not np.allclose(lesioned, whole)
    np.testing.assert_allclose([stream(x) for x in trials.inputs], lesioned, atol=1e-5)
    outgoing = [(variable, variable.value) for variable in (noisy.net.layers[0].V, noisy.net.layers[2].W)]
    for variable, value in outgoing:
        variable.value = np.where(np.isin(np.arange(9), [0, 1, 5])[:, None], 0, value)
    np.testing.assert_allclose(noisy.predict(trials), lesioned, atol=1e-5)
    for variable, value in outgoing:
        variable.value = value


def test_a_restart_trains_like_a_new_trainer_and_compiles_nothing():
    def make(trials):
        net = st.Stack(st.Spiking(5, 6), st.Readout(6, 1), backend="loop")
        return st.Trainer(net, data=trials, batch_size=4)

    first = toys.trials(10)
    second = toys.trials(10, seed=1)
    trainer = make(first)
    trainer.fit(1, progress=False)
    new = make(second)
    trainer.restart(second)
    with toys.compiles() as seen:
        trainer.fit(2, progress=False)
    assert not seen
    toys.assert_same(dict(trainer.history), dict(new.fit(2, progress=False)))
    toys.assert_same(toys.weights(trainer.net), toys.weights(new.net))


def test_rasters_come_from_the_run_that_gave_the_outputs(monkeypatch):
    class Counting(st.Trainer):
        def metrics(self, outputs, batch):
            return {"spikes": self.rasters(batch)[0].sum((0, 2))}

    trials = toys.trials()
    trainer = Counting(toys.stack())
    runs = []
    run = trainer.driver.run
    monkeypatch.setattr(trainer.driver, "run", lambda batch, mode: (runs.append(mode.record), run(batch, mode))[1])
    spikes = trainer.evaluate(trials)["spikes"]
    assert runs == [False, True]  # The first trace is dropped as soon as the hook asks.
    assert spikes == pytest.approx(trainer.record(trials).spikes["layers.0"].sum() / len(trials))


def test_cost_counts_the_inputs_that_meet_a_weight():
    trials = toys.trials()
    alive = np.arange(20)[:, None, None] < trials.lengths[:, None]
    cost = st.Trainer(st.Stack(st.Readout(5, 3), backend="loop"), batch_size=4).cost(trials)
    assert cost["synaptic_operations"] == pytest.approx(3 * (trials.inputs * alive).sum() / len(trials))
