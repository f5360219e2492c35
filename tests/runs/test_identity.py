"""What was stored for one network never answers for another."""

import os
import subprocess
import sys
from pathlib import Path

import brainpy as bp
import brainpy.math as bm
import numpy as np
import pytest
import toys

import snn_trainer as st

pytestmark = pytest.mark.filterwarnings("ignore::snn_trainer.TrainingWarning")
TRIALS = toys.trials()
GAINS = np.ones(7, np.float32)


class Wired(bp.DynamicalSystem):
    """Its wiring and time constants are drawn, and are no variables."""

    def __init__(self, seed, threshold=0.5):
        super().__init__()
        bm.random.seed(seed)
        with bm.training_environment(dt=1.0):
            self.into = bp.dnn.MaskedLinear(bp.conn.FixedProb(0.5, pre=5, post=7, seed=seed), bp.init.Normal(3.0))
            self.cells = bp.dyn.Lif(7, tau=bp.init.Uniform(2.0, 9.0), V_reset=0.0, V_th=threshold)
            self.out = bp.dnn.Dense(7, 1)

    def update(self, x):
        return self.out(GAINS * self.cells(self.into(x)))


def trainer(net, **options):
    return st.Trainer(net, bp.optim.Adam(0.01), backend="loop", **options)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    run = tmp_path_factory.mktemp("wired") / "run"
    first = trainer(Wired(0), data=TRIALS)
    first.fit(2, run=run, progress=False)
    outputs = first.predict(TRIALS)
    assert np.ptp(outputs, axis=1).any()
    return run, outputs


def test_drawn_wiring_and_constants_are_restored(stored):
    run, outputs = stored
    second = trainer(Wired(1))
    second.predict(TRIALS)  # Compiled with the other wiring.
    second.restore(run)
    np.testing.assert_array_equal(second.predict(TRIALS), outputs)


def test_they_are_restored_in_another_process(stored, tmp_path):
    run, outputs = stored
    program = (
        "from test_identity import *; own = trainer(Wired(5)); own.restore(sys.argv[1]); "
        "np.save(sys.argv[2], own.predict(TRIALS))"
    )
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here), str(here.parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, "-c", program, run, tmp_path / "outputs.npy"], env=environment, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "outputs.npy"), outputs)


def test_a_resumed_run_goes_on_with_its_own_wiring(stored, tmp_path):
    trainer(Wired(0), data=TRIALS).fit(1, run=tmp_path, progress=False)
    with pytest.raises(st.InputError, match=r"net.cells.V_th: was 0.5, is now 0.7"):
        trainer(Wired(1, 0.7), data=TRIALS).fit(2, run=tmp_path, resume=True, progress=False)
    second = trainer(Wired(1), data=TRIALS)
    second.fit(2, run=tmp_path, resume=True, progress=False)
    np.testing.assert_array_equal(second.predict(TRIALS), stored[1])


def test_another_threshold_is_refused_and_nothing_is_loaded(stored):
    second = trainer(Wired(1, threshold=0.7))
    before = second.predict(TRIALS)
    with pytest.raises(st.InputError, match=r"net.cells.V_th: was 0.5, is now 0.7"):
        second.restore(stored[0])
    np.testing.assert_array_equal(second.predict(TRIALS), before)
    second.restore(stored[0], strict=False)
    np.testing.assert_array_equal(second.net.out.W, np.load(stored[0] / "last.npz")["net/out.W"])


def test_a_constant_from_outside_the_network_is_compared_too(stored, monkeypatch):
    monkeypatch.setitem(globals(), "GAINS", 2 * GAINS)
    with pytest.raises(st.InputError, match="its step's code and constants"):
        trainer(Wired(0)).restore(stored[0])


class Scaled(st.LIF):
    def step(self, constants, state, current):
        return super().step(constants, state, GAINS[0] * current)


def stack(cell=None, dt=1.0, seed=0, **options):
    return st.Stack(st.Spiking(5, 4, cell or st.LIF(), **options), st.Readout(4, 1), dt=dt, seed=seed, calibrate=False)


@pytest.mark.once
def test_a_stack_must_have_the_settings_that_shape_its_answers(tmp_path, monkeypatch):
    trainer(stack(), data=TRIALS).fit(1, run=tmp_path / "plain", progress=False)
    others = {
        "reset": stack(st.LIF(reset="subtract")),
        "delay": stack(delay=2.0),
        "bits": stack(bits=3),
        "dt": stack(dt=2.0),
    }
    for name, other in others.items():
        with pytest.raises(st.InputError, match=f"{name}: was"):
            trainer(other).restore(tmp_path / "plain")
    same = stack(st.LIF(tau=3.0, surrogate=st.surrogates.Arctan()), seed=4, noise=0.3)
    trainer(same).restore(tmp_path / "plain")
    np.testing.assert_array_equal(same.layers[0].tau, st.load_network(tmp_path / "plain").layers[0].tau)

    trainer(stack(Scaled()), data=TRIALS).fit(1, run=tmp_path / "own", progress=False)
    trainer(stack(Scaled())).restore(tmp_path / "own")
    monkeypatch.setitem(globals(), "GAINS", 2 * GAINS)
    with pytest.raises(st.InputError, match="its step's code and constants"):
        trainer(stack(Scaled())).restore(tmp_path / "own")


@pytest.mark.once
@pytest.mark.parametrize("edit", [lambda net: net.prune(0.9), lambda net: setattr(net.layers[0], "bits", 2)])
def test_a_best_epoch_belongs_to_the_network_as_it_was(edit):
    net = toys.stack()
    net.prune(0.1)
    own = trainer(net, data=TRIALS)
    own.fit(20, validation=TRIALS, progress=False)
    edit(net)
    with pytest.raises(st.InputError, match="pruned or edited since its best epoch"):
        own.restore_best()
    later = own.fit(2, validation=TRIALS, progress=False).val_loss
    own.restore_best()
    assert own.evaluate(TRIALS)["loss"] == pytest.approx(later.min()) and own.summary()["best_epoch"] > 20


@pytest.mark.once
def test_a_restart_calibrates_again_on_its_own_data():
    own = trainer(Wired(0, threshold=20.0), data=TRIALS)
    own.calibrate(share=0.1)
    louder = TRIALS.replace(inputs=4.0 * TRIALS.inputs)
    own.restart(louder)
    assert own.record(louder).spikes["cells"].mean(2).sum() / louder.lengths.sum() == pytest.approx(0.1, rel=0.3)
