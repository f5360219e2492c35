"""A stream's weights, noise and state, and new first weights from a seed."""

import pickle

import brainpy as bp
import numpy as np
import pytest
import toys
import twins
from users_networks import NETWORKS, built

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]
TRIALS = twins.TRIALS
INPUTS = TRIALS.inputs[:10]


@pytest.mark.parametrize(("kind", "backend"), [("`Stack`", "native"), ("`Stack`", "loop"), ("`nn.Module`", "native")])
def test_a_stream_takes_up_new_weights_without_a_compile_and_keeps_its_state(kind, backend):
    trainer = twins.trainer(kind, backend=backend)
    stream = trainer.stream()
    stream(INPUTS[0])
    trainer.fit(2, progress=False)
    np.testing.assert_allclose(stream(INPUTS[1]), twins.in_numpy(INPUTS)[0][1], atol=1e-6)
    before = stream.state
    with toys.compiles() as compiled:
        stream.refresh()
        toys.assert_same(stream.state, before)
        stream.reset()
        outputs = [stream(x) for x in INPUTS]
    assert not compiled
    np.testing.assert_allclose(outputs, trainer.predict(TRIALS)[:10], atol=1e-5)


@pytest.mark.parametrize("kind", ["`Stack`", "Unfused"])
def test_a_noisy_stream_draws_as_predict_does_and_anew_in_each_episode(kind):
    trainer = twins.trainer(kind)
    stream = trainer.stream(noise=True, seed=5)
    first = [stream(x) for x in INPUTS]
    np.testing.assert_allclose(first, trainer.predict(TRIALS, noise=True, seed=5)[:10], atol=1e-5)
    stream.reset()
    assert not np.allclose([stream(x) for x in INPUTS], first)


@pytest.mark.parametrize("name", ["conductances", "ring"])
def test_a_saved_state_holds_the_delays_too(name):
    inputs = np.random.default_rng(0).random((30, 3, 8)) < 0.4
    trainer = st.Trainer(built(NETWORKS[name]), backend="native")
    trainer.check(st.Trials(inputs, dt=1.0))
    stream, other = trainer.stream(), trainer.stream()
    for x in inputs[:13]:
        stream(x)
    other.state = pickle.loads(pickle.dumps(stream.state))
    expected = [stream(x) for x in inputs[13:]]
    assert np.ptp(expected) > 0
    np.testing.assert_array_equal([other(x) for x in inputs[13:]], expected)
    with pytest.raises(st.InputError, match="carries no state 'w'"):
        other.state["w"] = 0.0


def drawn(seed):
    hidden = st.Spiking(5, 9, recurrent=True, excitatory=0.7, delay=(0.0, 3.0))
    return st.Stack(hidden, st.Readout(9, 1, bias=[0.5]), seed=seed, backend="loop")


def test_a_restart_with_a_seed_equals_a_network_that_is_built_with_it():
    trainer = st.Trainer(drawn(0), data=TRIALS)
    trainer.fit(2, progress=False)
    with toys.compiles() as compiled:
        trainer.restart(seed=3)
        losses = trainer.fit(2, progress=False).batch_loss
    assert not compiled
    np.testing.assert_array_equal(losses, st.Trainer(drawn(3), data=TRIALS).fit(2, progress=False).batch_loss)
    trainer.restart()
    np.testing.assert_array_equal(trainer.fit(2, progress=False).batch_loss, losses)
    with pytest.raises(st.InputError, match="were given"):
        st.Trainer(twins.stack()).restart(seed=1)


def test_a_restart_keeps_what_was_assigned_or_pruned_before_the_first_update():
    trainer = st.Trainer(drawn(0), data=TRIALS)
    layer = trainer.net.layers[0]
    layer.tau = 10.0
    layer.prune(0.5)
    pruned = np.array(layer.recurrent_weights)
    trainer.fit(1, progress=False)
    trainer.restart(seed=1)
    assert (layer.tau == 10).all() and np.array_equal(layer.recurrent_weights == 0, pruned == 0)
    assert not np.allclose(layer.recurrent_weights, pruned)


def test_a_state_that_is_set_before_the_first_step_holds_for_every_trial():
    stream = st.Trainer(twins.stack(), backend="loop").stream()
    stream.state["layers.0.v"] = 0.8
    nudges = 0.8 * (np.arange(10) == 0)[:, None, None]
    np.testing.assert_allclose([stream(x) for x in INPUTS], twins.in_numpy(INPUTS, nudges=nudges)[0], atol=1e-5)


def test_a_users_network_gets_its_first_values_in_a_new_order():
    def make(initialiser):
        layers = bp.dnn.Dense(5, 30), bp.dyn.Lif(30, V_th=1.0), bp.dnn.Dense(30, 30, initialiser), bp.dnn.Dense(30, 1)
        return bp.Sequential(*layers)

    net = built(lambda: make(bp.init.KaimingNormal()))
    first = np.array(net[2].W.value)
    trainer = st.Trainer(net, data=TRIALS, backend="loop")
    trainer.fit(1, progress=False)
    drawn = []
    with toys.compiles() as compiled:
        for seed in (1, 2, 1):
            trainer.restart(seed=seed)
            drawn.append(np.array(net[2].W.value))
            trainer.fit(1, progress=False)
    assert not compiled and np.array_equal(drawn[0], drawn[2])
    assert abs(np.corrcoef([x.ravel() for x in (first, *drawn[:2])]) - np.eye(3)).max() < 0.15
    np.testing.assert_array_equal(np.sort(drawn[1], None), np.sort(first, None))
    with pytest.raises(st.InputError, match="children.2.W were not drawn one by one"):
        st.Trainer(built(lambda: make(bp.init.Orthogonal())), backend="loop").restart(seed=1)
