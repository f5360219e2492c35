"""Each cell of the table in docs/conformance.md, through the calls that users make."""

import ctypes
import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import twins
from scipy.signal import lfilter
from twins import HAND_WRITTEN, KINDS, NAMES, TIMED, TRIALS

import snn_trainer as st

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")]

TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs/conformance.md").read_text(encoding="utf-8")
HEADER, _, *ROWS = ([cell.strip() for cell in line[1:-1].split("|")] for line in PAGE.splitlines() if line[:1] == "|")
REFUSALS = dict(re.findall(r'^(\d)\. "([^"]+)"', PAGE, re.MULTILINE))
ALIVE = (np.arange(TRIALS.steps)[:, None] < TRIALS.lengths)[..., None]
STEPS, GO = np.arange(TRIALS.steps)[:, None, None], TIMED.events["go"][:, None]
OTHER_MODELS = ("Deep", "Plastic")
CHECKS = {}


def row(name):
    return lambda check: CHECKS.setdefault(name, check)


def in_numpy(kind, *arguments, **stimuli):
    return twins.in_numpy(*arguments, kind=kind, **stimuli)


def twin_of(kind):
    return "`DynamicalSystem`" if kind in HAND_WRITTEN else kind if kind in OTHER_MODELS else "`Stack`"


def assert_close(ours, theirs):
    assert np.ptp(theirs) > 0
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


@cache
def shared(kind):
    return twins.trainer(kind)


def untrained(kind):
    """The same Trainer each time, which saves its compiles."""
    shared(kind).restart()
    return shared(kind)


def trained(trainer, epochs=3, **options):
    """Each update's loss, which depends on all the updates before it."""
    trainer.fit(epochs, progress=False, **options)
    return trainer.history.batch_loss


@cache
def on_the_loop(kind, **options):
    return twins.trainer(kind, backend="loop", **options)


def twin(kind, **options):
    trainer = on_the_loop(twin_of(kind), **options)
    trainer.restart()
    return trainer


def assert_recorded(kind, recording, kept=1.0, **stimuli):
    outputs, spikes, voltages = in_numpy(kind, TRIALS.inputs, kept, **stimuli)
    assert_close(recording.outputs, outputs * ALIVE)
    assert_close(*recording.spikes.values(), spikes * ALIVE)
    assert_close(*recording.voltages.values(), voltages * ALIVE)


@row("Fused kernels")
def fused(kind, folder):
    trainer = twins.trainer(kind, backend="native")
    assert (trainer.net if kind == "Plastic" else trainer).backend == "native"


@row("`fit`")
def fit(kind, folder):
    losses = trained(untrained(kind), epochs=6)
    assert_close(losses, trained(twin(kind), epochs=6))
    assert shared(kind).evaluate(TRIALS)["loss"] < untrained(kind).evaluate(TRIALS)["loss"]


@row("Resume")
def resume(kind, folder):
    unbroken = trained(untrained(kind))
    trained(untrained(kind), 1, run=folder)
    assert np.array_equal(trained(untrained(kind), run=folder, resume=True), unbroken)


@row("`restore`")
def restore(kind, folder):
    trained(untrained(kind), 1, run=folder)
    other = twins.trainer(kind)
    other.restore(folder)
    assert np.array_equal(other.predict(TRIALS), shared(kind).predict(TRIALS))
    assert not np.allclose(other.predict(TRIALS), untrained(kind).predict(TRIALS))


@row("`load_network`")
def load_network(kind, folder):
    trained(untrained(kind), 1, run=folder)
    assert_close(st.load_network(folder).run(TRIALS.inputs, TRIALS.lengths), shared(kind).predict(TRIALS))


def share_for(kind):
    """Behind its norm, the deep network cannot fire as often as the others."""
    return 0.15 if kind == "Deep" else 0.3


@cache
def calibrated(kind):
    trainer = twins.trainer(kind, backend="loop")
    trainer.calibrate(share=share_for(kind))
    return trainer


@row("`calibrate`")
def calibrate(kind, folder):
    trainer, reference = twins.trainer(kind), calibrated(kind if kind in OTHER_MODELS else "`Stack`")
    trainer.calibrate(share=share_for(kind))
    (spikes,) = trainer.record(TRIALS).spikes.values()
    assert np.sum(spikes) / 9 / TRIALS.lengths.sum() == pytest.approx(share_for(kind), rel=0.05)
    assert_close(trainer.predict(TRIALS), reference.predict(TRIALS))


@row("`lesion`")
def lesion(kind, folder):
    trainer = untrained(kind)
    (population,) = trainer.record(TRIALS).spikes
    kept = np.arange(9) % 3 > 0
    with trainer.lesion(population, neurons=~kept):
        assert_recorded(kind, trainer.record(TRIALS), kept)
        stream = trainer.stream()
    assert_close([stream(x) for x in TRIALS.inputs], in_numpy(kind, TRIALS.inputs, kept)[0])


@row("`record`")
def record(kind, folder):
    assert_recorded(kind, untrained(kind).record(TRIALS))


@row("`record(states=)`")
def states(kind, folder):
    states = untrained(kind).record(TRIALS, states=True).states
    outputs, _, voltages = in_numpy(kind, TRIALS.inputs)
    assert_close(states[NAMES[kind][1]], voltages * ALIVE)
    assert_close(next(values for values in states.values() if values.shape[2] == 1), outputs * ALIVE)


@row("A lesion and a stimulus in a window")
def timed(kind, folder):
    trainer, (population, voltage) = untrained(kind), NAMES[kind]
    kept = 1 - (TIMED.onsets[:, None] <= STEPS) * (STEPS < GO) * (np.arange(9) % 3 > 0)
    with (
        trainer.lesion(population, np.arange(9) % 3 > 0, window=st.between("onset", "go")),
        trainer.stimulate(voltage, "power", window=st.after("go")),
    ):
        assert_recorded(kind, trainer.record(TIMED), kept, nudges=(STEPS >= GO) * TIMED.info["power"][:, None])


@row("`stimulate` a population")
def stimulate(kind, folder):
    trainer = untrained(kind)
    with trainer.stimulate(NAMES[kind][0], 1.5, neurons=[0, 1], window=st.after("go")):
        assert_recorded(kind, trainer.record(TIMED), currents=1.5 * (STEPS >= GO) * (np.arange(9) < 2))


@row("Noise")
def noise(kind, folder):
    noisy = untrained(kind).predict(TRIALS, noise=True, seed=3)
    assert_close(noisy, twin(kind).predict(TRIALS, noise=True, seed=3))
    assert not np.allclose(noisy, shared(kind).predict(TRIALS, noise=True, seed=4))


@row("`stream`")
def stream(kind, folder):
    step, voltage = untrained(kind).stream(), NAMES[kind][1]
    outputs, _, voltages = in_numpy(kind, TRIALS.inputs, nudges=0.7 * (STEPS == 5))
    first = [step(x) for x in TRIALS.inputs[:5]]
    assert_close(step.state[voltage], voltages[4])
    step.state[voltage] = voltages[4] + 0.7
    assert_close(first + [step(x) for x in TRIALS.inputs[5:]], outputs)


@row("`simulate`")
def simulate(kind, folder):
    trials = st.Trials(TRIALS.inputs, dt=1.0)
    recording = untrained(kind).record(trials, noise=True, seed=3)
    result = st.simulate(KINDS[kind](), float(trials.steps), trials.inputs, seed=3, states=NAMES[kind][1], dt=1.0)
    (spikes,), (voltages,) = recording.spikes.values(), recording.voltages.values()
    assert np.array_equal(result.spike_times(trial=2), np.nonzero(spikes[:, 2]))
    assert_close(*result.states.values(), voltages)
    assert_close(result.outputs, recording.outputs)


@row("`cost`")
def cost(kind, folder):
    spikes = in_numpy(kind, TRIALS.inputs)[1]
    sent = [(TRIALS.inputs, 9), (spikes, 1)]  # Each with the synapses that one of its neurons has.
    if kind == "Deep":
        sent = [(TRIALS.inputs, [2, 3, 3, 3, 2]), (twins.widened(TRIALS.inputs) != 0, 9), (twins.pooled(spikes), 1)]
    operations = 9 * np.sum(spikes[:-1] * ALIVE[1:]) + sum(np.sum(x * ALIVE * synapses) for x, synapses in sent)
    assert untrained(kind).cost(TRIALS)["synaptic_operations"] == operations / len(TRIALS)


@row("`remat`")
def remat(kind, folder):
    assert_close(trained(twins.trainer(kind, remat=6)), trained(twin(kind)))


@row("`micro_batch`")
def micro_batch(kind, folder):
    reference = twin(kind, micro_batch=4) if kind == "Deep" else twin(kind)
    assert_close(trained(twins.trainer(kind, micro_batch=4)), trained(reference))


@row("`substeps`")
def substeps(kind, folder):
    trainer = st.Trainer(KINDS[kind](), substeps=2)
    expected = in_numpy(kind, np.repeat(TRIALS.inputs, 2, axis=0))[0][1::2]
    assert_close(trainer.predict(st.Trials(TRIALS.inputs, dt=2.0)), expected)
    step = trainer.stream()
    assert_close([step(x) for x in TRIALS.inputs], expected)


@row("`masks`")
def masks(kind, folder):
    path = "into" if kind in HAND_WRITTEN else "projections.0.W" if NAMES[kind][0] == "cells" else "layers.0.W"
    path = "layers.1.W" if kind == "Deep" else path
    mask = np.ones(shared(kind).driver.trained[path].shape)
    assert_close(trained(twins.trainer(kind, masks={path: mask})), trained(twin(kind)))


@row("e-prop")
def eprop(kind, folder):
    losses = trained(twins.trainer(kind, rule="eprop"))
    assert_close(losses, trained(twin(kind, rule="eprop")))
    assert not np.allclose(losses, trained(twin(kind)))


@row("`fit_readout`, FORCE")
def least_squares(kind, folder):
    trainer = untrained(kind)
    trainer.fit_readout(regularisation=0.1)
    spikes = in_numpy(kind, TRIALS.inputs)[1]
    filtered = lfilter([1 - twins.KAPPA], [1, -twins.KAPPA], twins.pooled(spikes) if kind == "Deep" else spikes, axis=0)
    weights = twins.OUT[: filtered.shape[2]]
    is_scored = (TRIALS.onsets[:, None] <= STEPS) & ALIVE
    regressors, targets = (
        filtered[is_scored[..., 0]],
        np.broadcast_to(TRIALS.targets.reshape(-1, 1), ALIVE.shape)[is_scored],
    )

    def ridge_around(first):
        gram = regressors.T @ regressors + 0.1 * np.eye(len(weights))
        return (
            filtered @ (first + np.linalg.solve(gram, regressors.T @ (targets[:, None] - regressors @ first))) * ALIVE
        )

    assert_close(trainer.predict(TRIALS), ridge_around(0 * weights))

    forced = st.Trainer(KINDS[kind](), st.RLS(0.1), TRIALS, rule="force")
    forced.net.populations[NAMES[kind][0]].noise = 0.0
    forced.fit(1, progress=False)
    assert_close(forced.predict(TRIALS), ridge_around(weights))


@cache
def on_two_devices():
    code = (
        "import json, snn_trainer as st; st.parallel.use_devices(2); import twins; "
        "fits = {kind: twins.trainer(kind, devices=2).fit(3, progress=False) for kind in twins.KINDS}; "
        "print(json.dumps({kind: fit.batch_loss.tolist() for kind, fit in fits.items()}))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=TESTS))


@row("`devices`")
def devices(kind, folder):
    assert_close(on_two_devices()[kind], trained(twin(kind)))


@row("`crossvalidate`")
def crossvalidate(kind, folder):
    def outputs(trainer):
        result = st.crossvalidate(TRIALS, folds=2, trainer=trainer, epochs=1, validation=0, progress=False)
        trainer.data = TRIALS
        return result.recording.outputs

    assert_close(outputs(untrained(kind)), outputs(twin(kind)))


@row("`to_nir`")
def to_nir(kind, folder):
    again = st.from_nir(st.to_nir(untrained(kind)), dt=1.0)
    assert_close(again.run(TRIALS.inputs), in_numpy(kind, TRIALS.inputs)[0])


@row("`to_cpp`")
def to_cpp(kind, folder):
    st.to_cpp(untrained(kind), folder / "net.cpp")
    subprocess.run(["c++", "-shared", "-fPIC", "net.cpp", "-o", "net.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "net.so"))
    state = ctypes.create_string_buffer(library.snn_state_size())
    inputs, outputs = np.array(TRIALS.inputs[:, 0], np.float32), np.zeros((TRIALS.steps, 1), np.float32)
    library.snn_reset(state)
    for x, y in zip(inputs, outputs, strict=True):
        library.snn_step(state, x.ctypes, y.ctypes)
    assert_close(outputs, in_numpy(kind, TRIALS.inputs)[0][:, 0])


def test_the_table_has_each_kind_and_each_check():
    assert HEADER[1:] == list(KINDS) and [name for name, *_ in ROWS] == list(CHECKS)


@pytest.mark.parametrize(
    ("kind", "name", "cell"), [(kind, name, cells[i]) for i, kind in enumerate(KINDS) for name, *cells in ROWS]
)
def test_a_cell_of_the_table(kind, name, cell, tmp_path):
    if cell == "yes":
        CHECKS[name](kind, tmp_path)
    else:
        with pytest.raises(st.InputError, match=re.escape(REFUSALS[cell])):
            CHECKS[name](kind, tmp_path)
