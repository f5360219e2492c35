"""Threads, forked processes, and networks that are copied or sent to another process."""

import copy
import multiprocessing
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import brainpy as bp
import numpy as np
import pytest
import toys

import snn_trainer as st

TRIALS = toys.trials()


def trained(seed):
    net = toys.stack(seed=seed, dropout=0.2)
    st.Trainer(net, data=TRIALS, seed=seed).fit(3, progress=False)
    return toys.weights(net)


def test_trainers_in_several_threads_end_as_they_do_alone():
    with warnings.catch_warnings(action="ignore", category=st.TrainingWarning):
        with ThreadPoolExecutor(3) as pool:
            together = list(pool.map(trained, range(3)))
        for seed, weights in enumerate(together):
            toys.assert_same(weights, trained(seed))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused_before_it_can_hang():
    trainer = st.Trainer(toys.stack(), data=TRIALS)
    context = multiprocessing.get_context("fork")
    messages = context.SimpleQueue()

    def job():
        for call in (toys.stack, lambda: trainer.predict(TRIALS), lambda: trainer.fit(1, progress=False)):
            try:
                call()
            except st.InputError as error:
                messages.put(str(error))

    child = context.Process(target=job, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert all(not messages.empty() and "spawn" in messages.get() for _ in range(3))


def graph():
    populations = {"a": st.Population(6, st.LIF(), excitatory=0.5), "out": st.Population(1, st.Leaky())}
    projections = [
        st.Projection("input", "a", delay=st.Parameter((0.0, 3.0)), via=st.Dropout(0.1)),
        st.Projection("a", "a", mask=~np.eye(6, dtype=bool), bits=4),
        st.Projection("a", "out"),
    ]
    return st.Network(5, populations, projections, "out", backend="loop", input_scaling=(2.0, 0.1))


@pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
@pytest.mark.parametrize(
    "make", [graph, lambda: st.Stack(st.Spiking(5, 9, recurrent=True), st.Readout(9, 1), backend="loop")]
)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_of_a_network_trains_as_the_original_does_and_apart_from_it(make, duplicate):
    net = make()
    twin = duplicate(net)
    first = toys.weights(net)
    twin.prune(0.5)
    copied = st.Trainer(twin, bp.optim.Adam(0.01), TRIALS)  # It is still calibrated, as weights that were drawn are.
    copied.fit(2, progress=False)
    toys.assert_same(toys.weights(net), first)
    net.prune(0.5)
    st.Trainer(net, bp.optim.Adam(0.01), TRIALS).fit(2, progress=False)
    toys.assert_same(toys.weights(twin), toys.weights(net))
    np.testing.assert_array_equal(duplicate(net).run(TRIALS.inputs), net.run(TRIALS.inputs))


def test_a_trainer_says_what_to_pickle_instead():
    with pytest.raises(st.InputError, match="pass trainer.net"):
        pickle.dumps(st.Trainer(toys.stack()))
