"""An assignment to a network, or a subclass, takes effect or raises; and layers follow their network's step."""

import dataclasses

import brainpy as bp
import brainpy.math as bm
import jax
import numpy as np
import pytest
import toys

import snn_trainer as st
from snn_trainer.networks import description
from snn_trainer.networks.mode import Mode

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
TRIALS = st.Trials(RNG.poisson(0.5, (20, 4, 5)), dt=1.0)
INTO = RNG.uniform(0.5, 1.5, (5, 8))
OUT = RNG.uniform(0.5, 1.5, (8, 1))

EDITABLE = {
    *("W", "V", "weights", "recurrent_weights", "gain", "bias", "mask", "recurrent_mask", "bits", "noise", "rate"),
    *("delay", "delays", "recurrent_delay", "recurrent_delays", "backend", "input_scaling", "output_scaling"),
    *("scale", "shift", "tau", "tau_syn", "tau_adapt", "threshold", "beta", "a", "b", "tau_excitatory"),
    *("tau_inhibitory", "reversal_excitatory", "reversal_inhibitory"),
}


def stack():
    return st.Stack(
        st.Conv((1, 3, 3), 2, 2, cell=st.CubaLIF(), mask=np.ones((2, 1, 2, 2))),
        st.SumPool(1),
        st.Spiking(8, 3, st.ALIF(), recurrent=True, excitatory=1.0, recurrent_delay=st.Parameter(1.0, (0.0, 4.0))),
        st.Dropout(0.1),
        st.Readout(3, 2),
        backend="loop",
        output_scaling=(2.0, 1.0),
    )


def network():
    populations = {"a": st.Population(3), "b": st.Population(2, st.CobaLIF())}
    projections = [st.Projection("input", "a", delay=(0.0, 4.0)), st.Projection("a", "b", bits=4)]
    return st.Network(9, populations, projections, "b", backend="loop")


def other_values(owner, name):
    """What a user might assign."""
    value = getattr(owner, name, None)
    value = getattr(value, "value", value)
    if isinstance(value, bool | str):
        return ["native" if value == "loop" else not value]
    if isinstance(value, int | float):
        return [value + 1, value / 2 + 0.01]
    if isinstance(value, jax.Array | np.ndarray):
        value = np.asarray(value)
        return [~value] if value.dtype == bool else [value + 0.001]
    masks = [np.zeros(variable.shape) for variable in map(vars(owner).get, "WV") if variable is not None]
    return [*masks, 3, (2.0, 0.0), st.LIF()]


def behaviour(net, driver):
    """What the next step would compute, and what a compiled step would notice."""
    arrays, structure = jax.tree.flatten(net.graph.circuit(Mode(training=True)))
    meaning = structure, [np.asarray(array).tobytes() for array in arrays], net.requested_backend
    return meaning, (driver.fingerprint(), [np.asarray(own.value).tobytes() for own in driver.variables.values()])


@pytest.mark.parametrize("make", [stack, network])
def test_every_public_attribute_takes_effect_or_raises(make):
    net = make()
    trainer = st.Trainer(net)
    trainer.driver.mark_calibrated()  # Which spares a compile.
    trainer.train(np.ones((3, 2, 9)), np.ones((2, 2)))
    driver = trainer.driver
    cells = [population.cell for population in net.populations.values()]
    owners = [net, *net.graph.parts(), *cells, cells[0].surrogate, *filter(None, [net.output_scaling])]
    taken = set()
    for owner in owners:
        names = {*dir(owner), "tau", "threshold", "excitatory", "typo"}
        names |= set(getattr(owner, "parameters", {}) if isinstance(owner, st.Population) else ())
        # BrainPy's label is not part of what is computed.
        for name in sorted(name for name in names - {"name"} if name[0] != "_"):
            for value in other_values(owner, name):
                mark = driver.fingerprint()
                before = behaviour(net, driver) if name in EDITABLE else None
                try:
                    setattr(owner, name, value)
                except (st.InputError, dataclasses.FrozenInstanceError):
                    assert mark == driver.fingerprint(), name
                    continue
                assert before is not None, f"{owner!r}.{name} was accepted"
                after = behaviour(net, driver)
                assert after[0] != before[0] and after[1] != before[1], f"{owner!r}.{name} changed nothing"
                taken.add(name)
                for projection in net.projections:  # So that the next change to a weight shows.
                    projection.mask = projection.bits = None
                    projection.W = RNG.uniform(0.1, 1.0, projection.W.shape)
                break
    assert {"W", "weights", "gain", "mask", "bits", "bias", "tau", "noise", "delay", "backend"} <= taken


def row(kind=st.Spiking, cell=None, into=INTO, out=OUT, **options):
    layers = kind(5, 8, cell or st.LIF(tau=5.0), weights=into, **options), st.Readout(8, 1, weights=out)
    return st.Stack(*layers, backend="loop")


def test_edits_reach_a_compiled_step():
    trainer = st.Trainer(row())
    layer = trainer.net.layers[0]
    mask = np.arange(40).reshape(5, 8) % 3 > 0
    first = trainer.predict(TRIALS)
    layer.tau = 3.0
    layer.mask = mask
    layer.delay = 2.0
    expected = row(cell=st.LIF(tau=3.0), into=INTO * mask, delay=2.0).run(TRIALS.inputs)
    assert np.abs(expected - first).max() > 0.1
    np.testing.assert_allclose(trainer.predict(TRIALS), expected, atol=1e-6)
    with pytest.raises(st.InputError, match="cell's parameters by name: tau"):
        layer.cell = st.LIF(tau=50.0)
    with pytest.raises(st.InputError, match="cannot be replaced"):
        trainer.net.layers[1] = st.Readout(8, 1)


def test_a_misspelt_setting_raises_and_a_subclass_keeps_its_own_attributes():
    class Mine(st.Stack):
        def __init__(self):
            super().__init__(st.Readout(5, 8))
            self.note = "the control"

    assert Mine().note == "the control"
    net = row()
    for owner, name in ((net, "note"), (net.layers[0], "weigths"), (st.Trainer(net), "clipnorm")):
        with pytest.raises(st.InputError, match=f"no setting named '{name}'"):
            setattr(owner, name, 1.0)


def test_a_users_cell_may_change():
    class Steady(st.Cell):
        state = {"v": 0.0}
        level = 1.0

        def step(self, constants, state, current):
            return state, 0 * current + self.level

    cell = Steady()
    trainer = st.Trainer(st.Stack(st.Readout(5, 1, cell=cell)))
    assert trainer.predict(TRIALS).max() == 1
    cell.level = 2.0
    assert trainer.predict(TRIALS).max() == 2


def test_a_layers_own_update_is_run_and_cannot_be_loaded_as_plain():
    kept = np.arange(8, dtype=np.float32) % 2

    class Halved(st.Spiking):
        def update(self, x):
            self.spike = super().update(x) * kept
            return self.spike.value

    net = row(Halved)
    expected = row(out=OUT * kept[:, None]).run(TRIALS.inputs)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(st.Trainer(net).predict(TRIALS), expected, atol=1e-5)
    np.testing.assert_allclose(net.run(TRIALS.inputs), expected, atol=1e-5)
    with pytest.raises(st.InputError, match="Halved.update"):
        description.rebuild(description.describe(net), "loop")


def test_a_run_that_would_be_ignored_is_refused():
    class Doubled:
        def run(self, xs, lengths=None):
            return 2 * super().run(xs, lengths)

    with pytest.raises(st.InputError, match="Rewrite update"):
        row(type("Layer", (Doubled, st.Spiking), {}))
    with pytest.raises(st.InputError, match="Rewrite update"):
        type("Row", (Doubled, st.Stack), {})(st.Readout(5, 1))


def test_a_subclass_that_changes_nothing_trains_as_the_layer_does():
    class Same(st.Spiking):
        def update(self, x):
            return super().update(x)

    def losses(kind):
        first = kind(5, 8, st.LIF(), noise=0.3, delay=st.Parameter(2.0, (0.0, 6.0)))
        net = st.Stack(first, st.Dropout(0.2), st.Dropout(0.1), st.Readout(8, 1), calibrate=0.2, backend="loop")
        trainer = st.Trainer(net, toys.sgd(0.05), toys.trials())
        with trainer.lesion("layers.3"):
            assert not trainer.predict(TRIALS).any()
        return trainer.fit(3, progress=False).batch_loss

    np.testing.assert_allclose(losses(Same), losses(st.Spiking), rtol=1e-4)


class Own(bp.DynamicalSystem):
    dt = 4.0

    def __init__(self, body):
        super().__init__(mode=bm.training_mode)
        self.body = body
        self.out = st.Readout(8, 1, weights=np.abs(OUT))

    def update(self, x):
        return self.out(self.body(x))


def test_a_layer_in_a_users_network_takes_that_networks_step():
    net = Own(st.Spiking(5, 8, st.LIF(), weights=3 * INTO, delay=8.0))
    outputs = st.Trainer(net, backend="loop").predict(st.Trials(TRIALS.inputs, dt=4.0))
    assert 20 <= net.body.tau.min() < net.body.tau.max() <= 100 and net.out.tau.tolist() == [20.0]
    cell = st.LIF(tau=np.array(net.body.tau))
    same = st.Stack(
        st.Spiking(5, 8, cell, weights=3 * INTO, delay=8.0), st.Readout(8, 1, weights=OUT), dt=4.0, backend="loop"
    )
    assert outputs.any()
    np.testing.assert_allclose(outputs, same.run(TRIALS.inputs), atol=1e-5)
    with pytest.raises(st.InputError, match="dt=4 ms.*dt=1 ms"):
        st.Trainer(Own(st.Stack(st.Spiking(5, 8))))


def test_a_layer_that_is_stepped_at_another_dt_says_so():
    layer = st.Spiking(5, 8)
    with bm.environment(dt=4.0), pytest.raises(st.InputError, match="built at dt=0.1 ms but runs at dt=4 ms"):
        layer(np.ones((1, 5)))


def test_dales_law_outside_a_stack_is_refused_and_the_advice_works():
    with pytest.raises(st.InputError, match=r"signs=\{.*net.body.signs"):
        st.Trainer(Own(st.Spiking(5, 8, excitatory=0.75)), backend="loop").predict(st.Trials(TRIALS.inputs))
    net = Own(st.Spiking(5, 8, excitatory=0.75, weights=9 * INTO))
    trainer = st.Trainer(net, toys.sgd(10.0), signs={"out.W": net.body.signs}, backend="loop")
    trainer.train(TRIALS.inputs, np.full(4, -5.0))
    assert net.out.weights[:6].min() == 0 and net.out.weights[6:].max() < 0
