"""Whatever is changed between steps takes effect, or raises."""

import os
import types
from functools import partial

import brainpy as bp
import brainpy.math as bm
import jax.numpy as jnp
import numpy as np
import pytest
import toys

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:.*(keeps changing|constant guess)")]

X, Y, ONSET = toys.batch()
TRIALS = st.Trials(X, Y, onsets=ONSET)
GAIN = 1.0


def test_a_hook_sees_a_change_wherever_it_reads_from(monkeypatch):
    settings = types.ModuleType("brain_settings")
    settings.WEIGHT = 1.0
    nested = {"a": [{"b": [{"c": 1.0}]}]}
    table = np.ones(100_000, np.float32)
    monkeypatch.setenv("WEIGHT", "1")

    class Weighted(st.Trainer):
        def loss(self, outputs, batch):
            weight = settings.WEIGHT * nested["a"][0]["b"][0]["c"] * float(os.environ["WEIGHT"])
            return weight * jnp.asarray(table)[7] * super().loss(outputs, batch)

    trainer = Weighted(toys.Linear())
    first = trainer.evaluate(TRIALS)["loss"]
    changes = [
        partial(setattr, settings, "WEIGHT", 2.0),
        partial(nested["a"][0]["b"][0].update, c=2.0),
        partial(monkeypatch.setenv, "WEIGHT", "2"),
        partial(table.fill, 2.0),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert trainer.evaluate(TRIALS)["loss"] == pytest.approx(first * 2**count)


def test_a_network_sees_a_changed_global_and_private_attribute(monkeypatch):
    class Scaled(toys.Linear):
        _factor = 1.0

        def update(self, x):
            return GAIN * self._factor * super().update(x)

    trainer = st.Trainer(Scaled())
    first = trainer.predict(TRIALS)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    np.testing.assert_allclose(trainer.predict(TRIALS), 2 * first)
    trainer.net._factor = 2.0
    np.testing.assert_allclose(trainer.predict(TRIALS), 4 * first)
    with toys.compiles() as seen:
        monkeypatch.setitem(globals(), "UNREAD", 1)
        trainer.predict(TRIALS)
    assert not seen


def test_a_change_by_a_callback_or_a_data_callable_reaches_the_next_update():
    weight = [1.0]

    class Weighted(st.Trainer):
        def loss(self, outputs, batch):
            return weight[0] * super().loss(outputs, batch)

    def batches():
        yield TRIALS
        weight[0] = 3.0
        yield TRIALS

    trainer = Weighted(toys.Linear(), toys.sgd(0.0), batches)
    losses = trainer.fit(2, callbacks=[lambda *_: weight.insert(0, 2.0)], progress=False).batch_loss
    np.testing.assert_allclose(losses / losses[0], [1, 3, 2, 3], rtol=1e-6)


def test_a_schedule_sees_what_it_reads_and_a_number_may_replace_it():
    rate = [0.1]
    trainer = st.Trainer(toys.Linear(), toys.sgd(st.as_scheduler(lambda _: rate[0])), TRIALS)
    trainer.fit(1, progress=False)
    rate[0] = 0.2
    trainer.fit(1, progress=False)
    trainer.opt.lr = 0.3
    trainer.fit(1, progress=False)
    np.testing.assert_allclose(trainer.history.lr, [0.1, 0.2, 0.3], rtol=1e-6)


def test_a_train_var_that_is_added_later_is_refused():
    trainer = st.Trainer(toys.Linear())
    trainer.train(X, Y)
    trainer.net.late = bm.TrainVar(jnp.ones(2))
    with pytest.raises(st.InputError, match="net.late was added"):
        trainer.train(X, Y)


OTHER = {
    "data": toys.trials(classes=2, seed=3),
    "window": st.last(2),
    "batch_size": 5,
    "reduction": "sum",
    "clip_norm": 1e-3,
    "lr_scale": {"*": 2},
    "augment": st.Augment(drop=0.5),
    "seed": 1,
    "truncate": 2,
    "pool": "last",
    "population": 2,
}
# These leave the numbers as they are, so the step must be seen to be run another way.
SAME_NUMBERS = {"remat": 4, "micro_batch": 5, "rule": "eprop", "backend": "native"}


def test_every_public_attribute_takes_effect_or_raises():
    def outcome():
        trainer.restart()
        trainer.fit(1, progress=False)
        return np.concatenate([trainer.history.batch_loss, np.ravel(trainer.net.layers[1].W.value)])

    net = st.Stack(st.Dropout(0.2), st.Readout(5, 4), backend="loop")
    trainer = st.Classifier(net, toys.sgd(0.1), toys.trials(classes=2))
    names = {name for name in dir(trainer) if name[0] != "_"}
    names = {name for name in names if not isinstance(getattr(st.Classifier, name, None), types.FunctionType)}
    last = outcome()
    for name in names - {*OTHER, *SAME_NUMBERS, "by_length", "debug"}:
        with pytest.raises(AttributeError, match=name):
            setattr(trainer, name, None)
    for name in ("signs", "masks"):
        with pytest.raises(AttributeError, match=name):
            setattr(trainer, name, {"*": 1})
    for name, value in SAME_NUMBERS.items():
        before = getattr(trainer, name)
        setattr(trainer, name, value)
        with toys.compiles() as seen:
            np.testing.assert_allclose(outcome(), last, atol=1e-5, err_msg=name)
        assert seen and getattr(trainer, name) == value, name
        setattr(trainer, name, before)
    for name, value in [*OTHER.items(), ("loss", lambda outputs, batch: outputs[0, :, 0])]:
        setattr(trainer, name, value)
        now = outcome()
        assert now.shape != last.shape or not np.allclose(now, last, rtol=0, atol=1e-7), name
        last = now

    seen = []
    trainer.debug = trainer.by_length = True
    trainer.augment = None
    trainer.data = st.Trials([np.ones((steps, 5)) for steps in [2, 8] * 5], [0, 1] * 5)
    trainer.loss = lambda outputs, batch: (seen.append((batch.steps, float(outputs.sum()))), outputs[0, :, 0])[1]
    trainer.truncate = None
    outcome()
    assert sorted(steps for steps, _ in seen) == [2, 8]


def test_an_optimisers_setting_takes_effect():
    trainer = st.Trainer(toys.Linear(), bp.optim.SGD(lr=0.0), TRIALS)
    trainer.fit(1, progress=False)
    trainer.opt.weight_decay = 0.5
    trainer.fit(1, progress=False)
    np.testing.assert_allclose(trainer.net.w.value, toys.Linear().w.value / 2)
