"""The spikes of a simulation, above its populations' rates."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..errors import InputError, one_of
from ..simulation import Simulation
from .style import PathLike, colours, finish, panels

_MOST_ROWS = 600
_MOST_SPIKES = 200_000  # More would only blacken the picture.
_BINS = 500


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
