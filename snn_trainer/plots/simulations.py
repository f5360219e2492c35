"""The spikes of a simulation, above its populations' rates; and its plastic weights."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.sparse import issparse

from ..errors import InputError, one_of
from ..simulation import Simulation
from .selection import index
from .style import PALETTE, PathLike, colours, finish, panels

_MOST_ROWS = 600
_MOST_SPIKES = 200_000  # More would only blacken the picture.
_BINS = 500
_COURSES = 20


def raster_with_rates(simulation: Simulation, trial: int, population: str | None, path: PathLike | None) -> Figure:
    """Of a large network, every so many neurons are drawn. The rates are those of all."""
    if not simulation.spikes:
        raise InputError("A raster shows spikes, and this network has no spiking population.")
    one_of("layer", population, [None, *simulation.spikes])
    sizes = {name: trains.size for name, trains in simulation.spikes.items() if population in (None, name)}
    spikes = {name: simulation.spike_times(name, trial) for name in sizes}
    count = sum(len(times) for times, _ in spikes.values())
    every = int(np.ceil(max(sum(sizes.values()) / _MOST_ROWS, count / _MOST_SPIKES)))
    bin_ms = simulation.dt * -(-(simulation.end_step - simulation.first_step) // _BINS)

    above, below = panels(2, 1, size=(9, 2.6), sharex=True, height_ratios=(3, 1.2))
    first = 0
    tick = float(np.clip(200 * every / sum(sizes.values()), 1, 12))
    shades = colours(len(sizes))
    for (name, (times, neurons)), colour in zip(spikes.items(), shades, strict=True):
        drawn = neurons % every == 0
        above.plot(times[drawn], first + neurons[drawn], "|", color=colour, markersize=tick, rasterized=count > 20_000)
        starts, rates = simulation.population_rate(name, bin_ms)
        below.stairs(rates[:, trial], np.append(starts, starts[-1] + bin_ms), baseline=None, color=colour)
        first += sizes[name]
    above.set(ylabel="Neuron" if every == 1 else f"Neuron (1 in {every} drawn)", ylim=(-every, first))
    labels = [
        f"{name}, {1000 * len(spikes[name][0]) / (size * simulation.duration):.3g} Hz" for name, size in sizes.items()
    ]
    lines = [Line2D([], [], color=colour) for colour in shades]
    above.legend(lines[::-1], labels[::-1], loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    limits = simulation.first_step * simulation.dt, simulation.end_step * simulation.dt
    below.set(xlabel="Time (ms)", ylabel="Rate (Hz)", xlim=limits)
    below.set_ylim(bottom=0)
    return finish(above, path)


def weights(
    simulation: Simulation, projection: str | None = None, *, trial: int = 0, path: PathLike | None = None
) -> Figure:
    """The histogram of a plastic projection's last weights and, if they were kept, the course of some of them.

    Args:
        simulation: from ``st.simulate``, perhaps with ``states="source->target.weights"``.
        projection: as "source->target". Default: the first that is plastic.
        trial: the trial to show.
        path: where to save the figure.

    Example:
        >>> import snn_trainer as st
        >>> plastic = st.Projection("input", "a", plasticity=st.STDP(bounds=(0.0, 1.0)))
        >>> net = st.Network(3, {"a": st.Population(2, st.LIF())}, [plastic])
        >>> weights(st.simulate(net, 20.0, 1.0)).axes[0].get_title()
        'input->a at the end'
    """
    if not isinstance(simulation, Simulation) or not simulation.weights:
        raise InputError("plots.weights draws the result of st.simulate for a network with plasticity=, up to its end.")
    name = next(iter(simulation.weights)) if projection is None else projection
    one_of("projection", name, list(simulation.weights))
    last = simulation.weights[name][index("trial", trial, simulation.trials)]
    course = simulation.states.get(f"{name}.weights", simulation.states.get(name))
    spread, *others = panels(1, 1 + (course is not None), size=(5, 3.6))
    spread.hist(last.data if issparse(last) else last.ravel(), bins=40, color=PALETTE[0])
    spread.set(xlabel="Weight", ylabel="Synapses", title=f"{name} at the end")
    for ax in others if course is not None else ():
        values = course[:, trial]  # type: ignore[index]
        ax.plot(simulation.times, values[:, :: -(-values.shape[1] // _COURSES)], color=PALETTE[0], lw=0.7, alpha=0.6)
        ax.plot(simulation.times, values.mean(1), color="black", label="mean of all")
        ax.set(xlabel="Time (ms)", ylabel="Weight", title="Some of the synapses")
        ax.legend(framealpha=0.9, edgecolor="none")
    return finish(spread, path)
