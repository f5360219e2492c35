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
WIRING = np.ones((300, 300))


def from_an_array():
    return jnp.asarray(WIRING)[7, 7]


def from_the_environment():
    return float(os.environ["GAIN"])


def from_brainpy():
    return bp.share["gain"]


class Scaling(bp.DynamicalSystem):
    calls = 0

    def __init__(self, read):
        super().__init__(mode=bm.training_mode)
        self.read = read

    def update(self, x):
        self.calls += 1
        return self.read() * x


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

    trainer = Weighted(toys.Linear(), backend="loop")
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


@pytest.mark.parametrize("source", ["array", "environment", "closure", "shared"])
def test_train_sees_whatever_a_network_reads_change(source, monkeypatch):
    gain = 1.0
    monkeypatch.setitem(globals(), "WIRING", np.ones((300, 300)))
    monkeypatch.setenv("GAIN", "1")
    bp.share.save(gain=1.0)
    read = {
        "array": from_an_array,
        "environment": from_the_environment,
        "closure": lambda: gain,
        "shared": from_brainpy,
    }
    net = bp.Sequential(toys.Linear(), Scaling(read[source]))
    trainer = st.Trainer(net, toys.sgd(0.0), backend="loop")
    first = trainer.train(X, 0 * Y)
    if source == "array":
        WIRING[:] = 2
    elif source == "environment":
        monkeypatch.setenv("GAIN", "2")
    elif source == "shared":
        bp.share.save(gain=2.0)
    gain = 2.0
    assert trainer.train(X, 0 * Y) == pytest.approx(4 * first)


def test_a_network_is_not_traced_again_while_all_that_it_names_stays():
    net = bp.Sequential(toys.Linear(), Scaling(from_an_array))
    trainer = st.Trainer(net, backend="loop")
    trainer.train(X, Y)
    calls = net[1].calls
    for _ in range(3):
        trainer.train(X, Y)
    assert net[1].calls == calls > 0


def test_a_change_by_a_callback_or_a_data_callable_reaches_the_next_update():
    weight = [1.0]

    class Weighted(st.Trainer):
        def loss(self, outputs, batch):
            return weight[0] * super().loss(outputs, batch)

    def batches():
        yield TRIALS
        weight[0] = 3.0
        yield TRIALS

    trainer = Weighted(toys.Linear(), toys.sgd(0.0), batches, backend="loop")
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


# Cumulative changes, each of which gives other weights.
OTHER = {
    "data": toys.trials(classes=2, seed=3),
    "batch_size": 5,
    "seed": 1,
    "augment": st.Augment(drop=0.5),
    "window": st.last(2),
    "reduction": "sum",
    "clip_norm": 0.01,
    "lr_scale": {"*": 2},
    "pool": "last",
    "population": 2,
    "loss": lambda outputs, batch: outputs[0, :, 0],
}
# These change how the network is run, and not what it computes.
MODES = {"remat": 4, "truncate": 8, "micro_batch": 5, "rule": "eprop", "backend": "native"}


def test_every_public_attribute_takes_effect_or_raises():
    def outcome():
        trainer.restart()
        trainer.fit(1, progress=False)
        return np.asarray(trainer.net.w.value)

    trainer = st.Classifier(toys.Linear(4, 5), toys.sgd(0.1), toys.trials(classes=2), backend="loop")
    last = outcome()
    names = {name for name in dir(trainer) if name[0] != "_"}
    names = {name for name in names if not isinstance(getattr(st.Classifier, name, None), types.FunctionType)}
    for name in (names - {*OTHER, *MODES, "by_length", "debug"}) | {"signs", "masks"}:
        with pytest.raises(AttributeError, match=name):
            setattr(trainer, name, {})
    for name, value in OTHER.items():
        setattr(trainer, name, value)
        before, last = last, outcome()
        assert np.abs(last - before).max() > 1e-6, name

    seen = []
    trainer.debug = trainer.by_length = True
    trainer.augment = None
    trainer.data = st.Trials([np.ones((steps, 5)) for steps in [1, 2] * 5], [0, 1] * 5)
    trainer.loss = lambda outputs, batch: (seen.append((batch.steps, float(outputs.sum()))), outputs[0, :, 0])[1]
    outcome()
    assert sorted(steps for steps, _ in seen) == [1, 2]


def test_settings_of_the_run_reach_the_network(monkeypatch):
    class ReachedError(Exception):
        pass

    def stop(batch, mode):
        raise ReachedError(batch.size, mode.chunking.remat, mode.chunking.truncate, mode.rule == "eprop")

    def reached(**settings):
        for name, value in settings.items():
            setattr(trainer, name, value)
        with pytest.raises(ReachedError) as caught:
            trainer.fit(1, progress=False)
        return caught.value.args

    trainer = st.Trainer(st.Stack(st.Readout(5, 1), backend="loop"), toys.sgd(), toys.trials())
    run = trainer.driver.run
    expected = [(10, 4, None, False), (10, None, 8, False), (5, None, None, False), (10, None, None, True)]
    for name, arguments in zip(MODES, expected, strict=False):
        before = getattr(trainer, name)
        monkeypatch.setattr(trainer.driver, "run", run)
        trainer.fit(1, progress=False)  # There is a compiled step that must not be used.
        monkeypatch.setattr(trainer.driver, "run", stop)
        assert reached(**{name: MODES[name]}) == arguments
        setattr(trainer, name, before)
    trainer.backend = MODES["backend"]
    assert trainer.backend == "native"


def test_an_optimisers_setting_takes_effect():
    trainer = st.Trainer(toys.Linear(), bp.optim.SGD(lr=0.0), TRIALS)
    trainer.fit(1, progress=False)
    trainer.opt.weight_decay = 0.5
    trainer.fit(1, progress=False)
    np.testing.assert_allclose(trainer.net.w.value, toys.Linear().w.value / 2)
