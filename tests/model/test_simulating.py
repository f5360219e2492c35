"""``st.simulate`` on our own networks, and the statistics of its result."""

import numpy as np
import pytest
import twins
from scipy import stats

import snn_trainer as st
from snn_trainer.simulation import Simulation, SpikeTrains

pytestmark = pytest.mark.once


class Tally(st.Cell):
    state = {"v": 0.0}
    spiking = False

    def step(self, constants, state, current):
        return {"v": current}, current


def raster(result, name, trial=0):
    times, neurons = result.spike_times(name, trial)
    counts = np.zeros((result.end_step, result.spikes[name].size))
    np.add.at(counts, (np.rint(times / result.dt).astype(int), neurons), 1)
    return counts


@pytest.mark.parametrize("backend", ["native", "loop"])
def test_timed_lesions_and_stimuli_equal_numpy_however_the_run_is_cut(backend, monkeypatch):
    monkeypatch.setattr("snn_trainer.model.simulating._WORK_A_CALL", 11 * 3 * 33)
    net = twins.network()
    net.populations["cells"].noise = 0.0
    inputs = np.random.default_rng(0).poisson(0.4, (100, 3, 5))
    steps = np.arange(100)[:, None, None]
    kept = 1 - (steps >= 20) * (steps < 45) * (np.arange(9) < 4)
    outputs, spikes, voltages = twins.in_numpy(inputs, kept, 1.5 * (steps >= 60), 0.1 + 0.7 * (steps == 0))
    result = st.simulate(
        net,
        100.0,
        inputs,
        states="cells.v",
        every=3.0,
        initial={"cells.v": 0.7},
        lesions=st.Lesion("cells", range(4), start=20.0, stop=45.0),
        stimuli=[st.Stimulus("cells", 1.5, start=60.0), st.Stimulus("cells.v", 0.1)],
        backend=backend,
    )
    assert result.backend == backend and net.requested_backend == "auto"
    assert spikes.any() and all(np.array_equal(raster(result, "cells", i), spikes[:, i]) for i in range(3))
    assert np.array_equal(result.times, np.arange(2, 100, 3))
    np.testing.assert_allclose(result.states["cells.v"], voltages[2::3], atol=1e-5)
    np.testing.assert_allclose(result.outputs, outputs[2::3], atol=1e-5)
    late = result.between(50.0)
    assert late.times[0] == 50 and np.array_equal(late.outputs, result.outputs[16:])
    np.testing.assert_allclose(late.rates(), spikes[50:].mean((0, 1)) * 1000)


def driven(backend="auto"):
    populations = {
        "few": st.Population(50, Tally(), poisson=st.PoissonDrive(20.0, weight=0.25, sources=100)),
        "many": st.Population(50, Tally(), poisson=[st.PoissonDrive(20.0, sources=5000), st.PoissonDrive(1e5, -1)]),
        "sources": st.Population(50, st.Poisson(rate=np.repeat([15.0, 200.0], 25))),
    }
    return st.Network(0, populations, [], ["few", "many", "sources"], backend=backend)


def test_poisson_input_has_poissons_statistics_and_is_the_same_on_both_back_ends():
    result, on_loop = (st.simulate(driven(name), 2000.0, trials=2, seed=3) for name in ("native", "loop"))
    np.testing.assert_array_equal(result.outputs, on_loop.outputs)
    few, many, _ = np.split(result.outputs, 3, axis=2)
    shares = np.bincount(np.rint(few.ravel() * 4).astype(int)) / few.size
    np.testing.assert_allclose(shares, stats.poisson.pmf(np.arange(len(shares)), 2.0), atol=0.004)
    assert many.mean() == pytest.approx(0, abs=0.15) and many.var() == pytest.approx(200, rel=0.02)
    assert abs(np.corrcoef(few[:, 0].ravel(), few[:, 1].ravel())[0, 1]) < 0.02
    assert result.rates().reshape(2, 25).mean(1) == pytest.approx([15, 200], rel=0.08)
    assert not np.array_equal(result.outputs, st.simulate(driven(), 2000.0, trials=2, seed=4).outputs)


def test_poisson_input_is_kept_by_a_run_and_by_a_subclass(tmp_path):
    def build(kind=st.Population):
        populations = {
            "sources": kind(5, st.Poisson(rate=100.0), poisson=st.PoissonDrive(50.0, 30.0, sources=20)),
            "out": st.Population(1, st.Leaky()),
        }
        return st.Network(
            5, populations, [st.Projection("input", "sources"), st.Projection("sources", "out")], "out", calibrate=False
        )

    class Subclassed(st.Population):
        def update(self, *currents):
            return super().update(*currents)

    trainer = st.Trainer(build(), data=twins.TRIALS)
    np.testing.assert_allclose(
        st.Trainer(build(Subclassed)).predict(twins.TRIALS), trainer.predict(twins.TRIALS), atol=1e-6
    )
    trainer.fit(1, run=tmp_path, progress=False)
    assert np.array_equal(st.Trainer(st.load_network(tmp_path)).predict(twins.TRIALS), trainer.predict(twins.TRIALS))


def made_up(counts, dt=0.5):
    trials = tuple(np.nonzero(counts[:, trial]) for trial in range(counts.shape[1]))
    return Simulation(
        dt, 0, len(counts), len(trials), {"a $b$": SpikeTrains(counts.shape[2], trials)}, {}, None, 1, "loop"
    )


@pytest.mark.parametrize("trials", [1, 4])
def test_the_statistics_equal_their_definitions(trials, tmp_path):
    rng = np.random.default_rng(trials)
    counts = rng.random((810, trials, 6)) < 0.1 * rng.random((810, 1, 1)) * (np.arange(6) > 0)
    made_up(counts).save(tmp_path / "run.npz")
    result = st.Simulation.load(tmp_path / "run.npz")
    binned = counts[:800].reshape(20, 40, trials, 6).sum(1)
    intervals = [np.concatenate([np.diff(np.flatnonzero(x)) for x in counts[..., i].T]) for i in range(1, 6)]
    variance = binned.var(1, ddof=1).mean(0) if trials > 1 else binned.var((0, 1), ddof=1)
    np.testing.assert_allclose(result.rates(), counts.mean((0, 1)) * 2000)
    np.testing.assert_allclose(result.cv(), [np.nan, *(x.std() / x.mean() for x in intervals)])
    np.testing.assert_allclose(result.fano(bin_ms=20.0), [np.nan, *variance[1:] / binned.mean((0, 1))[1:]])
    np.testing.assert_allclose(result.population_rate(bin_ms=20.0)[1], binned.mean(2) * 50)
    assert result.synchrony(bin_ms=20.0) == pytest.approx(np.sqrt(binned.mean(2).var(0).mean() / binned.var(0).mean()))
    assert made_up(counts[..., 1:2].repeat(5, axis=2)).synchrony() == pytest.approx(1)

    above, below = st.plots.raster(result, trial=trials - 1, path=tmp_path / "raster.png").axes
    steps, neurons = np.nonzero(counts[:, -1])
    assert np.array_equal(above.lines[0].get_xydata(), np.column_stack([steps * 0.5, neurons]))
    assert below.patches[0].get_data().values.mean() == pytest.approx(counts[:, -1].mean() * 2000)


@pytest.mark.parametrize(
    ("duration", "options", "message"),
    [
        (10.5, {}, "whole number of steps of 1 ms"),
        (10.0, {"inputs": None}, "takes 5 input channels, but none came"),
        (10.0, {"inputs": np.ones((9, 5))}, "a row for each step"),
        (10.0, {"inputs": np.full(5, np.nan)}, "finite numbers"),
        (10.0, {"inputs": np.ones((10, 2, 5)), "trials": 3}, "disagree on the number of trials"),
        (10.0, {"states": "cells.w"}, "no state 'cells.w'"),
        (10.0, {"lesions": "motor"}, "no population 'motor'"),
        (10.0, {"lesions": st.Lesion("cells", start=10.0)}, "would never be perturbed"),
        (10.0, {"stimuli": 0.5}, "takes st.Stimulus"),
        (10.0, {"dt": 0.5}, "dt=1 ms"),
        (1e9, {"states": True}, "the limit is 8"),
    ],
)
def test_a_simulation_that_cannot_be_is_refused(duration, options, message):
    with pytest.raises(st.InputError, match=message):
        st.simulate(twins.network(), duration, **{"inputs": 1.0} | options)


def test_a_network_without_outputs_is_only_simulated():
    with pytest.raises(st.InputError, match="can only be given to st.simulate"):
        st.Trainer(st.Network(0, {"a": st.Population(2)}, []))
