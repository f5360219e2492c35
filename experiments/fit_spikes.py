"""One noisy spiking network under Dale's law, fitted to the spikes of two sessions in mouse motor cortex.

The spikes are from DANDI 000006 (Economo and Svoboda, CC BY 4.0): 66 units of one mouse and 3 of another. The network
is told the side of the lick and the time since the go cue, and never sees a recorded spike. Each unit has a neuron of
its own, which is trained to match its rate in each condition and its variability. Each simulated trial is also paired
with a recorded one of its session, after Sourmpis et al. (2023). Every score is of spikes sampled with the noise on.
"""

import argparse
from pathlib import Path
from typing import Any

import brainpy as bp
import common
import jax
import lick
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment

import snn_trainer as st

DT = lick.DT
BEFORE = 50  # The steps that are scored before the go cue,
AFTER = 50  # and from it on.
BIN = 5  # The steps in a bin of the averages.
PHASES = 8  # The bumps that tell the time since the cue.
NEURONS = 150
REPEATS = 10  # How often each held-out trial is simulated.
SESSIONS = ("sub-anm372904_ses-20170619.nwb", "sub-anm369962_ses-20170309.nwb")
SIDES = {"left": "#0072B2", "right": "#D55E00"}


class SpikeModel(st.Trainer):
    """The targets are the recorded spike counts, NaN for other sessions' units. The outputs are the model's spikes."""

    pairing = 1.0  # The weight of the distance between paired trials.

    def loss(self, outputs: jax.Array, batch: st.Batch) -> jax.Array:
        conditions = 2 * batch.info["session"] + batch.info["side"]
        compared = (outputs, batch.targets, self.window.mask(batch), conditions)
        recorded: dict[str, Any] = {"dt": DT, "neurons": np.arange(batch.targets.shape[2])}
        averages = st.losses.condition_average_error(*compared, tau=20.0, **recorded)
        variability = st.losses.variability_error(*compared, tau=None, **recorded)
        paired = st.losses.trial_matching_error(*compared, tau=100.0, **recorded)
        # Each term is a mean over a session's units, so a session counts by its share of them.
        return batch.info["share"] * (averages + 2 * variability + self.pairing * paired)

    def penalty(self, rates: list[jax.Array], batch: st.Batch) -> jax.Array:
        return 1e-2 * st.losses.rate_penalty(rates, high=40.0)


def as_task(session: st.Trials) -> st.Trials:
    """For each side: a channel that is on throughout, and bumps that follow the cue."""
    since_cue = np.arange(session.steps)[:, None, None] - session.onsets[:, None]
    spacing = AFTER / (PHASES - 1)
    bumps = np.exp(-((since_cue / spacing - np.arange(PHASES)) ** 2)) * (since_cue >= 0)
    course = np.concatenate([np.ones_like(since_cue), bumps], axis=-1)
    inputs = np.concatenate([course * (np.asarray(session.targets) == side)[:, None] for side in (0, 1)], axis=-1)
    return st.Trials(
        inputs.astype(np.float32),
        session.inputs.astype(np.float32),
        onsets=session.onsets,
        lengths=session.lengths,
        dt=DT,
        info={"side": np.asarray(session.targets)},
    )


def network(channels: int, seed: int) -> st.Network:
    """Noise on each neuron makes its spikes irregular. The slow, shared noise of "state" makes whole trials differ."""
    return st.Network(
        inputs=channels,
        populations={
            "state": st.Population(12, st.Leaky(tau=(300.0, 1500.0)), noise=10.0, frozen="bias"),
            "cortex": st.Population(NEURONS, st.LIF(tau=(10.0, 60.0)), excitatory=0.8, noise=1.0),
        },
        projections=[
            st.Projection("input", "cortex"),
            st.Projection("state", "cortex"),
            st.Projection("cortex", "cortex", mask=~np.eye(NEURONS, dtype=bool)),
        ],
        outputs="cortex",
        dt=DT,
        seed=seed,
        calibrate=False,  # The noise makes it fire.
    )


def around_cue(spikes: np.ndarray, trials: st.Trials) -> np.ndarray:
    """(BEFORE + AFTER, N, units) from (T, N, units)."""
    return spikes[trials.onsets + np.arange(-BEFORE, AFTER)[:, None], np.arange(len(trials))]


def averages(spikes: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """(sides, bins, units) in Hz."""
    binned = spikes.reshape(-1, BIN, *spikes.shape[1:]).mean(1) * 1000 / DT
    return np.array([binned[:, sides == side].mean(1) for side in (0, 1)])


def fano_factor(spikes: np.ndarray, sides: np.ndarray) -> float:
    """The variance of a trial's count over its mean, averaged over the units and sides with a spike a trial or more."""
    counts = [spikes[:, sides == side].sum(0) for side in (0, 1)]
    means = np.array([count.mean(0) for count in counts])
    variances = np.array([count.var(0, ddof=1) for count in counts])
    return float(np.mean(variances[means >= 1] / means[means >= 1]))


def explained(model: np.ndarray, data: np.ndarray, baseline: Any) -> float:
    return float(1 - np.sum((model - data) ** 2) / np.sum((data - baseline) ** 2))


def paired_distance(model: np.ndarray, data: np.ndarray, model_sides: np.ndarray, sides: np.ndarray) -> float:
    """The root mean square in Hz between the population rates of trials that are paired one to one within a side."""
    rates = [spikes.reshape(-1, BIN, *spikes.shape[1:]).mean((1, 3)).T * 1000 / DT for spikes in (model, data)]
    left = []
    for side in (0, 1):
        count = min(np.sum(model_sides == side), np.sum(sides == side))
        distances = np.mean((rates[0][model_sides == side][:count, None] - rates[1][sides == side]) ** 2, axis=2)
        left += list(distances[linear_sum_assignment(distances)])
    return float(np.sqrt(np.mean(left)))


def main(args: argparse.Namespace) -> dict[str, Any]:
    folder = args.data or st.readers.fetch("alm")
    sessions = [lick.load(folder / name) for name in args.session or SESSIONS]
    tasks = [as_task(one[(one.onsets >= BEFORE) & (one.lengths >= one.onsets + AFTER)]) for one in sessions]
    task = st.Trials.concat(tasks, targets="union")
    units = task.target_info["session"]
    task = task.replace(
        info=task.info | {"share": (np.bincount(units) / len(units) * len(tasks))[task.info["session"]]}
    )
    training, test = task.split(0.25, seed=args.seed)
    net = network(task.channels, args.seed)
    opt = bp.optim.Adam(lr=bp.optim.CosineAnnealingLR(0.03, args.epochs))
    trainer = SpikeModel(
        net,
        opt,
        training,
        window=st.after().shift(-BEFORE),
        batch_size=-(-len(training) // 3),
        lr_scale={"projections.2.*": 0.2},
        seed=args.seed,
    )
    trainer.pairing = args.pairing
    trainer.fit(args.epochs, run=args.out, resume=args.resume, overwrite=args.overwrite)

    scores: dict[str, Any] = {}
    for number in range(len(tasks)):
        known, new = (trials[trials.info["session"] == number] for trials in (training, test))
        suffix = f"_{number}" if number else ""
        found = scored(trainer, known, new, np.flatnonzero(units == number), args.out / f"spikes{suffix}.png")
        scores |= {name + suffix: value for name, value in found.items()}
    signs = np.asarray(net.populations["cortex"].signs)
    return scores | {
        "dale_violations": int(np.sum(np.asarray(net.projections[2].weights) * signs[:, None] < 0)),
        "parameters": common.parameters(net),
    }


def scored(
    trainer: st.Trainer, training: st.Trials, test: st.Trials, units: np.ndarray, path: Path
) -> dict[str, float]:
    """The scores and the plot of one session, beside what its own training trials achieve."""
    samples = [around_cue(trainer.predict(test, noise=True, seed=seed)[..., units], test) for seed in range(REPEATS)]
    model = np.concatenate(samples, axis=1)
    data, seen = (around_cue(np.asarray(trials.targets)[..., units], trials) for trials in (test, training))
    sides = test.info["side"]
    model_sides = np.tile(sides, REPEATS)
    ours = averages(model, model_sides)
    theirs = averages(data, sides)
    known = averages(seen, training.info["side"])
    plot({"Recorded": (data, sides), "Model": (model, model_sides)}, known, path)

    unit_means = theirs.mean((0, 1))
    drawn = [np.random.default_rng(seed).permutation(len(training)) for seed in range(REPEATS)]
    return {
        "test_r2": explained(ours, theirs, theirs.mean()),
        "test_r2_within_units": explained(ours, theirs, unit_means),
        "train_r2": explained(ours, known, known.mean()),
        "training_averages_r2": explained(known, theirs, theirs.mean()),
        "training_averages_r2_within_units": explained(known, theirs, unit_means),
        "fano_factor": fano_factor(model, model_sides),
        "data_fano_factor": fano_factor(data, sides),
        "population_fano_factor": fano_factor(model.sum(2, keepdims=True), model_sides),
        "data_population_fano_factor": fano_factor(data.sum(2, keepdims=True), sides),
        "paired_distance": float(np.mean([paired_distance(sample, data, sides, sides) for sample in samples])),
        "training_trials_paired_distance": float(
            np.mean([paired_distance(seen[:, order], data, training.info["side"][order], sides) for order in drawn])
        ),
    }


def plot(sources: dict[str, tuple[np.ndarray, np.ndarray]], known: np.ndarray, path: Path) -> None:
    """Rasters and averages of up to four units whose rates change most in the training trials."""
    units = np.argsort(-known.var((0, 1)))[:4]
    trials = len(sources["Recorded"][1])
    times = np.arange(-BEFORE, AFTER) * DT
    figure = Figure(figsize=(12, 7), dpi=130, layout="constrained")
    for unit, (*rasters, rates) in zip(
        units, figure.subplots(3, len(units), sharex=True, squeeze=False).T, strict=True
    ):
        for ax, style, (name, (spikes, sides)) in zip(rasters, ("-", "--"), sources.items(), strict=True):
            order = np.argsort(sides[:trials], kind="stable")
            steps, rows = np.nonzero(spikes[:, order, unit])
            ax.scatter(times[steps], rows, 8, np.array(list(SIDES.values()))[sides[order][rows]], marker="|", lw=0.8)
            ax.set(title=f"{name}, unit {unit}", ylim=(-1, trials), ylabel="Held-out trial")
            for (side, colour), hz in zip(SIDES.items(), averages(spikes, sides)[..., unit], strict=True):
                rates.plot(times[::BIN] + BIN * DT / 2, hz, style, color=colour, label=f"{name.lower()}, {side}")
        rates.set(xlabel="Time since the go cue (ms)", ylabel="Rate (Hz)")
    figure.legend(*rates.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = common.flags("fit_spikes", __doc__, epochs=60, data="NWB files")
    parser.add_argument("--session", action="append", help="a file in DIR; repeatable; default: both")
    parser.add_argument(
        "--pairing", type=float, default=SpikeModel.pairing, help="the weight of the paired trials' loss"
    )
    common.run(main, parser)
