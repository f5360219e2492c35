"""States, lesions and stimuli against a NumPy simulation, on both back ends, in ragged trials."""

import numpy as np
import pytest
import toys
import twins

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]
TRIALS = twins.TIMED
ALIVE = (np.arange(TRIALS.steps)[:, None] < TRIALS.lengths)[..., None]


@pytest.mark.parametrize("kind", ["`Stack`", "`nn.Module`"])
def test_nested_interventions_on_the_loop_and_with_substeps(kind):
    trainer = st.Trainer(twins.KINDS[kind](), backend="loop", substeps=2)
    name, voltage = twins.NAMES[kind]
    trials = TRIALS.replace(dt=2.0)
    steps = np.arange(2 * TRIALS.steps)[:, None, None] // 2
    early, late = steps < TRIALS.onsets[:, None], steps >= TRIALS.events["go"][:, None]
    kept = 1 - np.maximum(early * (np.arange(9) < 4), np.arange(9) == 8)
    nudges = late * TRIALS.info["power"][:, None] + np.array([0, 0.2, 0, 0, 0, 0, -0.1, 0, 0])
    with (
        trainer.lesion(name, range(4), window=st.before()),
        trainer.stimulate(voltage, "power", window=st.after("go")),
        trainer.lesion(name, [8]),
        trainer.stimulate(voltage, [-0.1, 0.2], neurons=[6, 1]),
    ):
        outputs = trainer.predict(trials)
    expected = twins.in_numpy(np.repeat(TRIALS.inputs, 2, axis=0), kept, nudges=nudges)[0][1::2]
    np.testing.assert_allclose(outputs, expected * ALIVE, atol=1e-5)


def test_a_projection_is_cut_for_a_window():
    trainer = st.Trainer(twins.network())
    with trainer.lesion("input->cells", window=st.after("go")):
        outputs = trainer.predict(TRIALS)
        cost = trainer.cost(TRIALS)
    inputs = TRIALS.inputs * (np.arange(TRIALS.steps)[:, None] < TRIALS.events["go"])[..., None]
    np.testing.assert_allclose(outputs, twins.in_numpy(inputs)[0] * ALIVE, atol=1e-5)
    assert cost["synaptic_operations"] == trainer.cost(TRIALS.replace(inputs=inputs))["synaptic_operations"]


@pytest.mark.parametrize("kind", ["`Network`", "`DynamicalSystem`"])
def test_new_onsets_strengths_and_neurons_compile_nothing(kind):
    trainer = st.Trainer(twins.KINDS[kind](), backend="loop")
    name, voltage = twins.NAMES[kind]

    def run(trials, strength, neurons):
        with (
            trainer.stimulate(voltage, strength, neurons, window=st.after("go")),
            trainer.lesion(name, neurons, window=st.before()),
        ):
            return trainer.predict(trials)

    first = run(TRIALS, 0.3, [0, 1])
    with toys.compiles() as compiled:
        second = run(TRIALS.replace(events={"go": TRIALS.events["go"] - 1}, onsets=TRIALS.onsets // 2), 0.6, [2, 3, 4])
    assert not compiled and not np.allclose(first, second)


def test_training_under_a_timed_stimulus_is_the_same_on_both_back_ends():
    losses = []
    for backend in ("loop", "native"):
        trainer = st.Trainer(twins.stack(), toys.sgd(0.05), TRIALS, backend=backend)
        with (
            trainer.stimulate("layers.0", "power", window=st.after("go")),
            trainer.lesion("layers.0", window=st.before()),
        ):
            losses.append(trainer.fit(3, progress=False).batch_loss)
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_what_cannot_be_perturbed_is_named():
    trainer, own = st.Trainer(twins.network(), backend="loop"), st.Trainer(twins.System(), backend="loop")
    cases = {
        "no state 'cells.w'.*cells.v": lambda: trainer.stimulate("cells.w", 1.0),
        "one for each of its 2 neurons": lambda: trainer.stimulate("cells", [1, 2, 3], neurons=[0, 1]),
        "window must be": lambda: trainer.lesion("cells", window="go").__enter__(),
        "Stimulate one of its states, such as 'V'": lambda: own.stimulate("net", 1.0),
        "no state 'cells.q'": lambda: trainer.record(TRIALS, states=["cells.q"]),
    }
    for message, call in cases.items():
        with pytest.raises(st.InputError, match=message):
            call()
    with trainer.stimulate("cells", "volts"), pytest.raises(st.InputError, match="'volts' is no column"):
        trainer.predict(TRIALS)
    with trainer.stimulate("cells.v", 0.5), pytest.raises(st.InputError, match="NIR cannot add to the state"):
        st.to_nir(trainer)
    with trainer.lesion("cells", window=st.after("go")):
        for call in (trainer.stream, lambda: st.to_cpp(trainer)):
            with pytest.raises(st.InputError, match="has no trials"):
                call()
